"""All the stages of all the replicas, and how they come to one verdict."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from commlib import Communicator, MismatchError, PeerError
from commlib.pipeline.stage import Stage


class Grid:
    """A rank that fails keeps its error until the next `agree`, where every rank raises."""

    def __init__(self, stages: Communicator, replicas: Communicator | None) -> None:
        self.stage = Stage(stages)
        self.stages = stages
        several = isinstance(replicas, Communicator) and replicas.world_size > 1
        self.replicas = replicas if several else None
        self.replica = self.replicas.rank if self.replicas else 0
        self.name = f"stage {stages.rank}" + f" of replica {self.replica}" * several
        self._failure: tuple[Exception, str] | None = None

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def forget(self) -> None:
        """Drops a failure that an interruption kept from being shared."""
        self._failure = None

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._failure is None:
                error.add_note(f"raised on pipeline {self.name}, in {doing}")
                report = f"pipeline {self.name} raised in {doing}: {type(error).__name__}: {error}"
                self._failure = error, report

    def agree(self, call: str, value: Any = None) -> list[list[Any]]:
        """Every rank's value, by replica and then stage. Raises if any rank has failed."""
        error, report = self._failure or (None, None)
        self._failure = None
        row = self.stages.all_gather((call, report, value if error is None else None))
        rows = self.replicas.all_gather(row) if self.replicas else [row]
        if error is not None:
            raise error
        cells = [cell for row in rows for cell in row]
        for _, report, _ in cells:
            if report is not None:
                raise PeerError(f"{self.name}: {report}")
        if others := sorted({theirs for theirs, _, _ in cells} - {call}):
            raise MismatchError(
                f"{self.name} called {call} while another called {others[0]}; "
                "the stages must all make one call"
            )
        return [[value for _, _, value in row] for row in rows]

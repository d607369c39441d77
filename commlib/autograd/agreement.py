"""Making one rank's bad input every rank's error. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from commlib import Communicator, MismatchError, UsageError


class _Unreadable(Mapping[str, None]):
    """A message that raises when a collective reads it, which the collective tells every rank."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _fail(self, *_: object) -> NoReturn:
        raise self._error

    __getitem__ = __iter__ = __len__ = _fail


@contextmanager
def refusing_together(comm: Communicator) -> Iterator[None]:
    """Goes around what precedes a collective. If that raises, the ranks in the collective do."""
    if not isinstance(comm, Communicator):
        raise UsageError(f"the first argument must be a Communicator, not a {type(comm).__name__}")
    try:
        yield
    except Exception as error:
        comm.all_gather(_Unreadable(error))
        raise


def require_same(comm: Communicator, told: Sequence[str | None], advice: str = "") -> None:
    """Raises unless all ranks told the same, apart from those that told None."""
    first = {text: rank for rank, text in reversed(list(enumerate(told))) if text is not None}
    if len(first) > 1:
        lines = [f"\n  rank {rank}: {told[rank]}" for rank in sorted(first.values())[:16]]
        raise MismatchError(f"rank {comm.rank}: ranks disagree.{''.join(lines)}\n{advice}".strip())

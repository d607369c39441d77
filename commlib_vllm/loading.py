"""Writes a staged version into vLLM's model, while a reload is open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch

from commlib.arrays import adapter_named
from commlib.arrays.dtypes import Array, dtype_named
from commlib.communicator import Communicator
from commlib.errors import CommError
from commlib.reshard import runs
from commlib.reshard.claims import Piece
from commlib.weights.staging import Copy
from commlib_vllm.fitting import Fit
from commlib_vllm.reloading import Model

_wrap = adapter_named("torch").wrap


class PlanFailed(Exception):
    """vLLM has no plan for the live model, or another than it had for the hollow one."""


class _Moves:
    """How one staged copy reaches the live tensors. It holds for every version in that copy."""

    def __init__(self, copy: Copy, live: dict[int, torch.Tensor], fit: Fit) -> None:
        self.pieces: dict[int, list[tuple[Piece, Array]]] = defaultdict(list)  # by claim
        for piece, values in copy.pieces:
            self.pieces[piece.number].append((piece, values))
        self.targets: list[torch.Tensor] = []  # views of the live tensors
        self.sources: list[torch.Tensor] = []
        self.assembled: list[int] = []  # the claims whose pieces have no such views
        for number, tensor in live.items():
            pieces = self.pieces[number]
            if tensor.shape == _shape(fit, number) and all(
                runs.is_view(piece.cut, False) for piece, _ in pieces
            ):
                self.targets += [tensor[runs.subscript(piece.cut, False)] for piece, _ in pieces]
                self.sources += [_wrap(values) for _, values in pieces]
            else:
                self.assembled.append(number)


def _shape(fit: Fit, number: int) -> tuple[int, ...]:
    return tuple(map(runs.count, fit.claims[number].cuts[0] or ()))


class Loader:
    def __init__(self, model: Model, fit: Fit, workers: Communicator) -> None:
        self._model, self.fit, self._workers = model, fit, workers
        self._live: dict[int, torch.Tensor] | None = None  # by claim
        self._filled: set[str] = set()  # the parameters that those tensors are views of
        self._moves = WeakKeyDictionary[Copy, _Moves]()

    def _plan(self) -> dict[int, torch.Tensor]:
        fit, live = self.fit, dict[int, torch.Tensor]()
        try:
            places = self._model.places(fit.arrays) if fit.boxes else {}
        except RuntimeError as error:
            raise PlanFailed(error) from error
        for name, boxes in fit.boxes.items():
            pairs, parameters = places[name]
            if pairs is None or [box for box, _ in pairs] != boxes:
                raise PlanFailed(f"vLLM's load plan for {name} has changed")
            live.update(zip(fit.numbers[name], [tensor for _, tensor in pairs]))
            self._filled.update(parameters)
        return live

    def write_boxes(self, copy: Copy) -> None:
        """Copies as vLLM's loaders do, so casts and transfers to a GPU are torch's."""
        if self._live is None:
            self._live = self._plan()
        if copy not in self._moves:
            self._moves[copy] = _Moves(copy, self._live, self.fit)
        moves = self._moves[copy]
        if moves.targets:
            torch._foreach_copy_(moves.targets, moves.sources)
        for number in moves.assembled:
            target = self._live[number]
            target.copy_(self._assemble(copy, number).view(target.shape))
        self._model.note_written(self._filled)

    def _assemble(self, copy: Copy, number: int) -> torch.Tensor:
        whole = np.empty(_shape(self.fit, number), dtype_named(self.fit.claims[number].dtype))
        for piece, values in self._moves[copy].pieces[number]:
            whole[runs.subscript(piece.cut, True)] = values
            copy.release(values)
        tensor: torch.Tensor = _wrap(whole)
        return tensor

    def load_wholes(self, copy: Copy) -> None:
        """Streams whole arrays to `load_weights`, one at a time. Every worker calls it."""
        if not self.fit.owners:
            return
        wholes = self._wholes(copy)
        try:
            self._model.load(pair for pair in wholes)  # which a loader may close
        finally:
            with suppress(CommError):
                for _ in wholes:  # the other workers need the rest, even if this loader failed
                    pass

    def _wholes(self, copy: Copy) -> Iterator[tuple[str, torch.Tensor]]:
        workers = self._workers
        for name, owner in self.fit.owners.items():
            own = None
            try:
                if owner == workers.rank:
                    own = self._assemble(copy, self.fit.numbers[name][0])
            except Exception as error:
                workers.abort(f"worker {owner} cannot read {name}: {error!r}")
                raise
            yield name, workers.broadcast(own, root=owner)

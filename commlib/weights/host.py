"""Copies between the caller's arrays, wherever they are, and host memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array, dtype_named
from commlib.communicator import Communicator
from commlib.reshard import casts, runs
from commlib.reshard.claims import Claim, Piece
from commlib.reshard.leaves import Local
from commlib.reshard.pieces import Arrays


def host_framework(claim: Claim) -> str:
    """Names the framework that holds and casts a host copy of this part."""
    return "numpy" if (name := claim.framework_name) == "cupy" else name


def as_target(values: Array, piece: Piece, claim: Claim) -> Array:
    """Converts a piece from the wire's dtype to its target's, as that framework does."""
    if claim.dtype in (piece.dtype, ""):
        return values
    return casts.on_host(values, claim.dtype, host_framework(claim))


class Copier:
    """Reads or writes one tree's parts.

    A GPU array crosses to the host and back as a message from this rank to itself on `private`,
    which orders the copy with the stream that the caller has chosen on `comm`.
    """

    def __init__(
        self, parts: list[Local], is_out: bool, comm: Communicator, private: Communicator
    ) -> None:
        self._parts, self._private, self._stream = parts, private, comm._view.choice.stream
        self.arrays = Arrays(parts, is_out, self._stream)

    def _cross(self, values: Any, room: Any) -> None:
        with self._private.using(self._stream, direct=False):
            self._private.sendrecv([values], self._private.rank, self._private.rank, out=[room])

    def save(self, part: Local, room: Array, dtype: str) -> None:
        """Copies all of a part into `room`, in one pass, casting as the part's framework does."""
        assert part.adapter is not None
        if part.claim.on_gpu:
            room = np.expand_dims(room, part.dropped)
            piece = Piece(part.claim.number, runs.whole(room.shape), dtype, room.nbytes)
            self._cross(self.arrays.read(piece)[0], room)
        elif dtype == part.claim.dtype or part.adapter.name == "numpy":
            with np.errstate(all="ignore"):
                np.copyto(room, casts.castable(part.adapter.read(part.value), room.dtype), "unsafe")
        elif part.adapter.name == "torch":
            with sys.modules["torch"].no_grad():
                part.adapter.wrap(room).copy_(part.value)
        else:
            np.copyto(room, part.adapter.read(part.value.astype(room.dtype)))

    def read(self, piece: Piece) -> Array:
        values: Array = self.arrays.read(piece)[0]
        if not self._parts[piece.number].claim.on_gpu:
            return values
        self._cross(values, room := np.empty(runs.shape_of(piece.cut), dtype_named(piece.dtype)))
        return room

    def write(self, piece: Piece, values: Array) -> None:
        """Takes a piece in its target's dtype."""
        if not self._parts[piece.number].claim.on_gpu:
            return self.arrays.put(piece, values)
        room, is_view = self.arrays.room(piece)
        self._cross(values, room)
        if not is_view:
            self.arrays.put(piece, room)

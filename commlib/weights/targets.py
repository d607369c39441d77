"""Writes a staged version into the caller's `out`, and checks `out` against one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from commlib.arrays.dtypes import BY_NAME, Array
from commlib.communicator import Communicator
from commlib.errors import MismatchError, UsageError
from commlib.objects import classes
from commlib.reshard import leaves
from commlib.reshard.claims import SCALAR, Claim, Piece
from commlib.reshard.fsdp import GatheredCopies
from commlib.reshard.modules import is_a
from commlib.weights import deltas
from commlib.weights.host import Copier, as_target
from commlib.weights.staging import Copy, Receipt
from commlib.weights.walks import Walker


def is_function(out: Any) -> bool:
    """True for something that makes the target, and not for a model that can be called."""
    is_tree = classes.own_recipe(type(out)) is not None
    return callable(out) and not (is_tree or is_a(out, "torch.nn", "Module"))


def _retyped(piece: Piece, claim: Claim) -> Piece:
    """Gives the piece in its target's dtype."""
    is_same = claim.dtype in (piece.dtype, SCALAR)
    return piece if is_same else Piece(piece.number, piece.cut, claim.dtype, piece.nbytes)


def _scalars(receipt: Receipt) -> Iterator[tuple[int | Piece, Any]]:
    """Gives each target that a published scalar fills, with the value in the target's form."""
    for path, target in receipt.pulls.scalars:
        value = leaves.unpacked_for(path, receipt.offer.scalars[path])
        yield target, np.array(value, BY_NAME[target.dtype]) if isinstance(target, Piece) else value


class Target:
    """`out` as it is now. Making this changes no weight, and raises if `out` cannot be filled."""

    def __init__(self, out: Any, walker: Walker) -> None:
        self._tree, self.digest = walker.walk(out)
        for path in self._tree.optimizers:
            raise UsageError(
                f"out{path} is an optimizer, which a subscriber cannot fill. Give it a tree of "
                "arrays for that state, or use reshard"
            )
        self._gathered = GatheredCopies(self._tree.parts, self._tree.parameters())
        self.claims = [part.claim for part in self._tree.parts]

    def prepare(self, copy: Copy, comm: Communicator, private: Communicator) -> None:
        """Does all that may fail before the first write."""
        assert copy.receipt is not None
        self._copier = Copier(self._tree.parts, True, comm, private)
        self._pieces, self._scalars = copy.pieces, list(_scalars(copy.receipt))

    def write(self) -> None:
        """Writes every piece. Calling it again does no harm."""
        copier, claims = self._copier, self.claims
        copier.arrays.mark_changed()
        for piece, values in self._pieces:
            claim = claims[piece.number]
            copier.write(_retyped(piece, claim), as_target(values, piece, claim))
        for target, value in self._scalars:
            if isinstance(target, Piece):
                copier.write(target, value)
            else:
                self._tree.parts[target].value = value
        self._gathered.drop()
        self.result = self._tree.result()


def verify(out: Any, receipt: Receipt, comm: Communicator, private: Communicator) -> None:
    """Raises MismatchError unless this rank's `out` holds exactly the receipt's version."""
    parts = leaves.Tree(out, "obj", comm.rank, comm._view.engine.limit).parts
    copier, claims = Copier(parts, False, comm, private), receipt.pulls.claims
    # A JAX array may list its shards in another order than its template did.
    places: dict[object, list[int]] = {}
    for part in parts[::-1]:
        claim = part.claim
        places.setdefault((claim.path, claim.dtype, *claim.cuts), []).append(claim.number)
    alike = [places.get((claim.path, claim.dtype, *claim.cuts)) for claim in claims]
    numbers = [each.pop() if each else None for each in alike]
    wrong = {claim.path for claim, number in zip(claims, numbers) if number is None}

    def held(piece: Piece) -> Array | None:
        if (number := numbers[piece.number]) is None:
            return None
        own = _retyped(piece, claims[piece.number])
        return copier.read(msgspec.structs.replace(own, number=number))

    def compare(piece: Piece, digest: int) -> None:
        if (values := held(piece)) is not None and deltas.hash_of(values) != digest:
            wrong.add(claims[piece.number].path)

    for chunk, hashes in zip(receipt.pulls.chunks, receipt.hashes):
        for piece, digest in zip(chunk.targets, hashes):
            compare(piece, digest)
    for target, value in _scalars(receipt):
        if isinstance(target, Piece):
            compare(target, deltas.hash_of(value))
        elif (number := numbers[target]) is not None:
            own = parts[number].value
            is_same_set = type(own) is type(value) is set and own == value
            if not is_same_set and leaves.packed(own) != leaves.packed(value):
                wrong.add(claims[target].path)
    if wrong:
        more = f", nor do {len(wrong) - 1} more paths" * (len(wrong) > 1)
        raise MismatchError(
            f"on rank {comm.rank}, out{min(wrong)} does not hold what was published as version "
            f"{receipt.version}{more}. The next update writes every weight again"
        )

"""Collectives on flat host arrays, over messages. Each costs log P steps, or a ring's P."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from commlib.arrays.dtypes import Array
from commlib.collectives.task import Steps, Task


def split_counts(total: int, parts: int) -> list[int]:
    """The lengths that numpy.array_split gives."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def blocks(array: Array, counts: Sequence[int]) -> list[Array]:
    return [array[end - count : end] for count, end in zip(counts, accumulate(counts))]


def _tree(task: Task, root: int) -> tuple[int | None, list[int]]:
    """This rank's parent and children in a binomial tree, nearest child first."""
    place = (task.rank - root) % task.size
    reach = place & -place or task.size
    steps = [1 << k for k in range(reach.bit_length()) if 1 << k < min(reach, task.size - place)]
    return task.rank - reach if place else None, [task.rank + step for step in steps]


def broadcast(task: Task, arrays: Sequence[Array], root: int) -> Steps[None]:
    parent, children = _tree(task, root)
    receives = [] if parent is None else [task.receive(parent, array) for array in arrays]
    sends = []
    for position, array in enumerate(arrays):
        yield receives[position : position + 1]
        sends += [task.send(array, child) for child in reversed(children)]
    yield sends


def reduce_scatter(
    task: Task, data: Array, into: Array, counts: Sequence[int], ufunc: np.ufunc
) -> Steps[None]:
    rank, size, own = task.rank, task.size, blocks(data, counts)
    partial = own[(rank - 1) % size]
    for step in range(2, size + 1):
        _, partial = yield [task.send(partial, rank + 1), task.receive(rank - 1)]
        last = step == size
        with np.errstate(all="ignore"):
            ufunc(partial, own[(rank - step) % size], out=into if last else partial)
    if size == 1:
        into[...] = data


def all_gather(task: Task, parts: Sequence[Array]) -> Steps[None]:
    rank, size = task.rank, task.size
    for step in range(size - 1):
        out, coming = parts[(rank - step) % size], parts[(rank - step - 1) % size]
        operations = [task.receive(rank - 1, coming)] if len(coming) else []
        yield operations + ([task.send(out, rank + 1)] if len(out) else [])


def all_to_all(task: Task, outgoing: Sequence[Array], incoming: Sequence[Array]) -> Steps[None]:
    rank, size = task.rank, task.size
    incoming[rank][...] = outgoing[rank]
    sources = [(rank - step) % size for step in range(1, size)]
    receives = [task.receive(src, incoming[src]) for src in sources if len(incoming[src])]
    yield receives + [task.send(outgoing[dst], dst) for dst in sources[::-1] if len(outgoing[dst])]

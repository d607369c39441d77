"""Finds the arrays that may share memory, in O(n log n) and without reading that memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import BYTE, Array

GPU_ADDRESSES = 1 << 64  # added to a GPU's addresses, to keep them apart from the host's

Axes = list[tuple[int, int]]  # (stride, length), by rising stride
_Box = tuple[int, int, Axes, int]  # lowest address, bytes of each run, axes over the runs, number


class Footprint(NamedTuple):
    """The bytes that an array covers. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def footprint_of(adapter: Adapter, array: Any, shape: tuple[int, ...], itemsize: int) -> Footprint:
    address, strides = adapter.place(array)
    on_gpu = adapter.describe(array)[3]
    # The stride of an axis of one entry means nothing, and differs between equal views.
    strides = tuple([stride if length > 1 else 0 for stride, length in zip(strides, shape)])
    return Footprint(address + GPU_ADDRESSES * on_gpu, shape, strides, itemsize)


def _box(footprint: Footprint, number: int) -> _Box:
    start, shape, strides, run = footprint
    start += sum([(length - 1) * stride for length, stride in zip(shape, strides) if stride < 0])
    axes = sorted([(abs(stride), length) for length, stride in zip(shape, strides) if length > 1])
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    return start, run, axes, number


def _reach(run: int, axes: Axes) -> int:
    return run + sum([stride * (length - 1) for stride, length in axes])


def bounds(footprint: Footprint) -> tuple[int, int]:
    start, run, axes, _ = _box(footprint, 0)
    return start, start + _reach(run, axes)


def _may_cross_itself(box: _Box) -> bool:
    _, run, axes, _ = box
    return any(stride < _reach(run, axes[:place]) for place, (stride, _) in enumerate(axes))


def _touching(boxes: list[_Box]) -> list[list[_Box]]:
    """Groups the boxes whose ranges of addresses meet."""
    groups: list[list[_Box]] = []
    end = -1
    for box in sorted(boxes):
        if box[0] >= end:
            groups.append([])
        groups[-1].append(box)
        end = max(end, box[0] + _reach(box[1], box[2]))
    return groups


def _separated(group: list[_Box]) -> list[list[_Box]]:
    """Splits a group further, where its boxes interleave as a matrix's columns do.

    Boxes that repeat with one period can share a byte only if they meet within the period.
    """
    period = gcd(*[axes[-1][0] for _, _, axes, _ in group if axes])
    if len(group) == 1 or not period:
        return [group]
    folded = [
        ((start - group[0][0]) % period, run, [axis for axis in axes if axis[0] % period], number)
        for start, run, axes, number in group
    ]
    if any(start + _reach(run, axes) > period for start, run, axes, _ in folded):
        return [group]
    return [part for each in _touching(folded) for part in _separated(each)]


def clusters(footprints: Sequence[Footprint]) -> list[list[int]]:
    """Groups the numbers of the arrays that may share memory, with each other or with themselves.

    An array that is in no group shares none.
    """
    boxes = [_box(each, number) for number, each in enumerate(footprints) if 0 not in each.shape]
    crossing = {box[3] for box in boxes if _may_cross_itself(box)}
    groups = [part for group in _touching(boxes) for part in _separated(group)]
    numbers = [sorted([box[3] for box in group]) for group in groups]
    return sorted([group for group in numbers if len(group) > 1 or group[0] in crossing])


def geometry(footprints: Sequence[Footprint]) -> list[Footprint]:
    """Gives what two clusters have in common if their arrays overlap in the same way."""
    return [each._replace(address=each.address - footprints[0].address) for each in footprints]


def first_spoilt(footprints: Sequence[Footprint], values: Sequence[Array]) -> int | None:
    """Writes the values to a model of the arrays' memory, and finds one that does not read back."""
    starts, ends = zip(*map(bounds, footprints))
    low = min(starts)
    model, views = np.empty(max(ends) - low, BYTE), []
    for (address, shape, strides, itemsize), data in zip(footprints, values):
        view: Array = np.ndarray((*shape, itemsize), BYTE, model, address - low, (*strides, 1))
        view[...] = data.reshape(view.shape)
        views.append(view)
    wrong = (
        not np.array_equal(view, data.reshape(view.shape)) for view, data in zip(views, values)
    )
    return next((number for number, is_wrong in enumerate(wrong) if is_wrong), None)

"""Arrays of `out` that share memory, with each other or with a call's input.

Overlapping targets are allowed if the values agree wherever they overlap, as a tied weight's do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from commlib._kernel import are_apart
from commlib.arrays.dtypes import Array
from commlib.arrays.overlap import Footprint, clusters, first_spoilt, footprint_of, geometry
from commlib.errors import MismatchError
from commlib.trees.flat import Flat
from commlib.trees.layout import Layout

Cluster = list[tuple[int, Footprint]]  # each target's place, and which array of the message it gets


class Conflict(MismatchError):
    """`out` cannot hold a message's values, and has not been changed."""


def _of_targets(layout: Layout, targets: Sequence[Any], indices: Iterable[int]) -> Cluster:
    found = []
    for index in indices:
        leaf, first = layout.leaves[index], targets[index]
        for each in (first, *first.tied):
            place = footprint_of(each.adapter, each.array, leaf.shape, leaf.format.itemsize)
            found.append((index, place))
    return found


def _of_inputs(flat: Flat, indices: Iterable[int]) -> Cluster:
    found = []
    for index in indices:
        leaf, array = flat.leaves[index], flat.arrays[index]
        assert leaf.adapter is not None
        found.append((index, footprint_of(leaf.adapter, array, leaf.shape, leaf.format.itemsize)))
    return found


def _clustered(places: Cluster) -> list[Cluster]:
    groups = clusters([place for _, place in places])
    return [[places[number] for number in group] for group in groups]


class Sharing:
    """The groups of targets that may overlap."""

    def __init__(self, layout: Layout, groups: list[Cluster]) -> None:
        self._layout, self.groups = layout, groups
        self.indices = {index for group in groups for index, _ in group}

    def check(self, values: Mapping[int, Array], who: str = "") -> None:
        """Raises unless every target will read back its own bytes once all are written."""
        for group in self.groups:
            indices, places = zip(*group)
            spoilt = first_spoilt(places, [values[index] for index in indices])
            if spoilt is not None:
                path, *others = [
                    self._layout.path_of(index, "out")
                    for index in list(dict.fromkeys([indices[spoilt], *indices]))[:4]
                ]
                raise Conflict(
                    f"{who}{path} shares memory with {' or '.join(others) or 'itself'}, but the "
                    "values for it differ where they overlap, so out was not changed"
                )

    def as_inputs_do(self, flat: Flat) -> str | None:
        """Describes the overlaps if the inputs overlap in the same way, element on element.

        A reduction of inputs that overlap so on every rank agrees there, but for rounding.
        """
        lines = []
        for group in self.groups:
            group = sorted(group, key=lambda each: each[1])
            indices, places = zip(*group)
            shape = geometry(places)
            size, dtypes = places[0].itemsize, {flat.leaves[i].format.name for i in indices}
            steps = [step for each in shape for step in (each.address, *each.strides)]
            if len(dtypes) > 1 or any(step % size for step in steps):
                return None
            if geometry([place for _, place in _of_inputs(flat, indices)]) != shape:
                return None
            lines.append((indices, shape))
        paths = self._layout.first_paths("")
        return repr(sorted([sorted(zip(map(paths.get, each), shape)) for each, shape in lines]))


def _are_plainly_apart(targets: Sequence[Any]) -> bool:
    """True if the targets are contiguous and share no byte, as nearly all are."""
    for target in targets:
        if target.data is None or target.tied:
            return False
    return len(targets) < 2 or are_apart([target.data for target in targets])


def sharing_of(layout: Layout, targets: Sequence[Any]) -> Sharing | None:
    if _are_plainly_apart(targets):
        return None
    groups = _clustered(_of_targets(layout, targets, range(len(targets))))
    return Sharing(layout, groups) if groups else None


def check_parts(
    parts: Sequence[tuple[Layout, Sequence[Any]]], values_of: Callable[[int], Mapping[int, Array]]
) -> None:
    """Raises if arrays in an `out` for several messages overlap, unless their values agree there.

    A part is a message's layout and its targets. `values_of` lacks those that are on a GPU.
    """
    if _are_plainly_apart([target for _, targets in parts for target in targets]):
        return
    found = [
        (part, index, place)
        for part, (layout, targets) in enumerate(parts)
        for index, place in _of_targets(layout, targets, range(len(targets)))
    ]
    values_of = cache(values_of)
    for group in clusters([place for *_, place in found]):
        owners, indices, places = zip(*[found[number] for number in group])
        values = [values_of(part).get(index) for part, index in zip(owners, indices)]
        known = [each for each in values if each is not None]
        if len(known) == len(values):
            is_spoilt = first_spoilt(places, known) is not None
        else:  # one message's own GPU arrays are compared as it is delivered
            is_spoilt = owners[0] != owners[-1]
        if is_spoilt:
            first, last = [
                parts[owners[at]][0].path_of(indices[at], f"out[{owners[at]}]") for at in (0, -1)
            ]
            raise Conflict(
                f"{first} shares memory with {'itself' if last == first else last}, so it cannot "
                "hold its own values, and out was not changed"
            )


def crossed(flat: Flat, layout: Layout, targets: Sequence[Any], indices: Sequence[int]) -> set[int]:
    """Lists the arrays whose input or target may share memory with another one's."""
    places = _of_inputs(flat, indices) + _of_targets(layout, targets, indices)
    groups = [{index for index, _ in group} for group in _clustered(places)]
    return {index for group in groups if len(group) > 1 for index in group}

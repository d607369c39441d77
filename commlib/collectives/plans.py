"""How a tree is reduced: which arrays are fused, and what the ranks must agree on."""

from __future__ import annotations

from commlib.arrays.adapter import show
from commlib.collectives.agreement import Signature
from commlib.collectives.arithmetic import Method, check_meaning, native_method
from commlib.collectives.buckets import Rider
from commlib.collectives.task import Shared
from commlib.wire.layout import Layout
from commlib.wire.outline import paths, statics

_ALONE_FROM = 1 << 20  # copying an array this large costs more than a call of its own
_BUCKET_BYTES = 16 << 20
# Each rank gets and adds every rank's riders. One more addition costs as much as some more bytes.
_MOST_RIDING, _COST_OF_A_RANK = 132 << 10, 512
_CACHED_PLANS, _CACHED_HEADER_BYTES = 32, 1 << 20


class Plan:
    """A tree's buckets. They follow sorted paths, so the order of a dict's keys does not matter."""

    def __init__(
        self, layout: Layout, call: str, op: str, on_link: frozenset[str] | None, ranks: int
    ) -> None:
        self.buckets: list[tuple[list[int], Method | None]] = []  # None: on the host
        self.empty: list[int] = []
        self.scalars: list[tuple[str, int]] = []
        self.lines = [call]
        first_paths: dict[int, str] = {}
        frameworks: dict[str, int] = {}
        filling: dict[tuple[str, int | None], tuple[list[int], int]] = {}
        for path, leaf in sorted(paths(layout.outline().tree, "obj")):
            if leaf < 0:
                self.scalars.append((path, ~leaf))
                continue
            if first_paths.setdefault(leaf, path) != path:
                self.lines.append(f"{path}\ttied to {first_paths[leaf]}")
                continue
            framework, dtype, _, on_gpu = spec = layout.leaves[leaf].spec
            check_meaning(dtype, op, path)
            method = native_method(dtype, op, on_link, True) if on_gpu and on_link else None
            # One framework fuses a GPU bucket, but ranks need not all use the same one.
            side = frameworks.setdefault(framework, len(frameworks)) if method else None
            where = " on a GPU" + (f" (framework {side})" if side else "" if method else ", staged")
            self.lines.append(f"{path}\t{show(spec)}{where * on_gpu}")
            size = layout.leaves[leaf].nbytes
            members, total = filling.get((dtype, side), ([], _BUCKET_BYTES))
            if not size:
                self.empty.append(leaf)
                continue
            if size >= _ALONE_FROM or total + size > _BUCKET_BYTES:
                members, total = [], 0
                self.buckets.append((members, method))
            members.append(leaf)
            if size < _ALONE_FROM:
                filling[dtype, side] = (members, total + size)
        for path, static in sorted(statics(layout.outline().tree, "obj")):
            self.lines.append(f"the static fields {static} in {path}")
        self.signature = Signature(*self.lines)
        self.riders = self._seat(layout, op, ranks)
        self.riding_bytes = sum([rider.nbytes for rider in self.riders])
        self.has_host_buckets = not all([method for _, method in self.buckets])

    def _seat(self, layout: Layout, op: str, ranks: int) -> list[Rider]:
        """Lays the host buckets out in a note, or gives none if they are not to ride."""
        riders, start = [], 0
        for members in [members for members, method in self.buckets if method is None]:
            nbytes = sum([layout.leaves[index].nbytes for index in members])
            dtype = layout.leaves[members[0]].format.name
            if op == "prod" and "complex" in dtype:  # processors round this each in its own way
                return []
            riders.append(Rider(start, nbytes, dtype, op))
            start += nbytes
        return riders if ranks * (start + _COST_OF_A_RANK) <= _MOST_RIDING else []


def plan_for(
    shared: Shared, layout: Layout, call: str, op: str, on_link: frozenset[str] | None
) -> Plan:
    """Keeps a group's latest plans, and always the very latest, however large its tree."""
    plans, key = shared.plans, (layout.header(), call, op, on_link)
    plan: Plan | None = plans.pop(key, None)
    if plan is None:
        plan = Plan(layout, call, op, on_link, shared.view.size)
        held = len(key[0]) + sum([len(other[0]) for other in plans])
        while plans and (len(plans) >= _CACHED_PLANS or held > _CACHED_HEADER_BYTES):
            oldest = next(iter(plans))
            held -= len(oldest[0])
            del plans[oldest]
    plans[key] = plan
    return plan

"""How a tree is reduced: which arrays are fused, and what the ranks must agree on."""

from __future__ import annotations

from typing import Any

import numpy as np

from commlib import _kernel as kernel
from commlib._kernel import Arithmetic
from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.collectives.agreement import Signature
from commlib.collectives.arithmetic import (
    UFUNCS,
    Method,
    arithmetic,
    check_meaning,
    host_work,
    native_method,
)
from commlib.collectives.buckets import HostBucket
from commlib.collectives.task import Steps, Task
from commlib.runtime.view import GroupView
from commlib.trees.layout import Layout
from commlib.wire.outline import paths, statics

_ALONE_FROM = 1 << 20  # copying an array this large costs more than a call of its own
_BUCKET_BYTES = 16 << 20
# Each rank gets and adds every rank's riders. One more addition costs as much as some more bytes.
_MOST_RIDING, _COST_OF_A_RANK = 132 << 10, 512
_CACHED_PLANS, _CACHED_HEADER_BYTES = 32, 1 << 20


class Plan(kernel.Plan):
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
        for path, leaf in sorted(paths(layout.tree, "obj")):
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
        for path, static in sorted(statics(layout.tree, "obj")):
            self.lines.append(f"the static fields {static} in {path}")
        self.signature: Signature = Signature(*self.lines)
        self.op, self.digest = op, self.signature.digest
        self.has_host_buckets = not all(method for _, method in self.buckets)
        self._plan_host_buckets(layout, op, ranks)

    def _plan_host_buckets(self, layout: Layout, op: str, ranks: int) -> None:
        """Decides whether they ride on the agreement, and lists them as the kernel's runs."""
        runs: list[tuple[list[int], Arithmetic]] = []
        self.divisions: list[tuple[Arithmetic, Array]] = []  # for each run of a mean
        self._dtypes: list[str] = []  # of each run
        riding_bytes, may_ride, is_widened = 0, True, False
        for members in [members for members, method in self.buckets if method is None]:
            format = layout.leaves[members[0]].format
            work = host_work(format.name)
            count = sum([layout.leaves[index].nbytes for index in members]) // format.itemsize
            riding_bytes += -(-count * BY_NAME[work].itemsize // 16) * 16
            may_ride &= not (op == "prod" and "complex" in work)  # processors round that unalike
            is_widened |= work != format.name
            self._dtypes.append(format.name)
            runs.append((members, arithmetic(UFUNCS[op], work)))
            if op == "mean":
                self.divisions.append((arithmetic(np.divide, work), np.array(ranks, work)))
        self.rides = (
            bool(runs) and may_ride and ranks * (riding_bytes + _COST_OF_A_RANK) <= _MOST_RIDING
        )
        self.runs, self.is_plain = runs, not (is_widened or self.scalars or layout.on_gpu)

    def reduce_natively(self, task: Task, runs: list[tuple[Any, Any]]) -> Steps[list[Array]]:
        """Reduces a plain tree's runs, each of which is (its values, any buffer for its result)."""
        buckets, flights = [], []
        for dtype, (values, into) in zip(self._dtypes, runs):
            data = np.frombuffer(values, BY_NAME[dtype])
            target = None if into is None else np.frombuffer(into, data.dtype)
            buckets.append(HostBucket(data, dtype, self.op, into is None, target))
            flights += yield from buckets[-1].reduce(task, None)
        yield flights
        return [bucket.result(task.size) for bucket in buckets]


def plan_for(
    view: GroupView, layout: Layout, call: str, op: str, on_link: frozenset[str] | None
) -> Plan:
    """Keeps a group's latest plans, and always the very latest, however large its tree.

    `call` is the call's name, with any root.
    """
    plans, key = view.plans, (layout.header, op, call, on_link)
    plan: Plan | None = plans.pop(key, None)
    if plan is None:
        name, _, root = call.partition(" ")
        plan = Plan(layout, f"{name}(op={op}{root and ', '}{root})", op, on_link, view.size)
        plan.header = layout.header if plan.is_plain and call == "all_reduce" else None
        held = len(key[0]) + sum([len(other[0]) for other in plans])
        while plans and (len(plans) >= _CACHED_PLANS or held > _CACHED_HEADER_BYTES):
            oldest = next(iter(plans))
            held -= len(oldest[0])
            del plans[oldest]
    plans[key] = plan
    return plan

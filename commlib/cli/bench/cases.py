"""The cases, and the goals that commlib is held to in each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from commlib.cli.bench import contestants as ours
from commlib.cli.bench import messages, peers
from commlib.cli.bench.contestants import COMMLIB, OUT, Field
from commlib.cli.bench.record import Measure, Score, Timing
from commlib.cli.bench.rounds import Contestant
from commlib.config import nearest
from commlib.errors import UsageError

KIB, MIB = 1 << 10, 1 << 20
_BEST = "best shape-free"
SHARED = "shared memory"
_MPI, _TORCH, _SHARED, _APART = ("mpi",), ("torch",), (SHARED,), ("mpi", "torch")
_SLOWEST, _FASTEST = "slowest form", "fastest form"


@dataclass(frozen=True)
class Goal:
    """With no limits, it is a ratio shown for reference."""

    subject: str
    measure: Measure
    against: str | None
    must: float | None = None
    aim: float | None = None
    settings: tuple[str, ...] = (*_APART, SHARED)  # the backends alone, or any with shared memory

    def score(self, timings: Sequence[Timing], backend: str, shared: bool) -> Score | None:
        """None if the goal is another setting's, or this run lacks its peer."""
        by_name = {timing.name: timing for timing in timings}
        if (SHARED if shared else backend) not in self.settings:
            return None
        if self.subject == _SLOWEST:
            fast, *_, slow = sorted((by_name[form] for form in ours.FORMS), key=lambda t: t.median)
            names = f"{_SLOWEST}: {slow.name}", f"{_FASTEST}: {fast.name}"
            return Score(*names, self.measure, slow.median / fast.median, self.must, self.aim)
        subject, against = by_name[self.subject], self.against
        if against is None:
            if subject.extra_bytes is None:
                return None
            return Score(self.subject, None, self.measure, subject.extra_bytes / MIB, self.must)
        own_transport = {"mpi": peers.RAW_MPI, "torch": peers.RAW_GLOO}.get(backend)
        if against == own_transport and against not in by_name:
            against = peers.RAW
        if against == _BEST:
            rivals = [timing for timing in timings if timing.role == "shape-free"]
            if not rivals:
                return None
            peer = min(rivals, key=lambda timing: timing.median)
            against = f"{_BEST}: {peer.name}"
        elif against in by_name:
            peer = by_name[against]
        else:
            return None
        ratio = subject.median / peer.median
        value = ratio if self.measure == "time" else 1 / ratio
        return Score(self.subject, against, self.measure, value, self.must, self.aim)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    kind: str
    nbytes: int
    build: Callable[[Field], list[Contestant]]
    goals: Sequence[Goal] = ()
    needs_torch: bool = False


def _array(nbytes: int, field: Field, framework: str = "numpy") -> list[Contestant]:
    length = nbytes // 4
    entries = field.exchanges(messages.array((length,), framework))
    if nbytes in (KIB, MIB, 64 * MIB):
        entries.insert(1, field.new_shapes(messages.new_shapes(length, framework)))
    if nbytes == KIB and framework == "numpy":
        entries[1:1] = field.forms(messages.array((length,), framework))
    return entries


def _layers(count: int, framework: str = "numpy") -> dict[str, object]:
    return messages.tree({f"layer{n}.weight": (KIB // 4,) for n in range(count)}, framework)


def _tree(field: Field) -> list[Contestant]:
    tree, pool = _layers(100), messages.new_shapes(KIB // 4, "numpy")
    trees = [dict(zip(tree, pool[n : n + 100] + pool[:100])) for n in range(len(pool))]
    entries = field.exchanges(tree)
    entries.insert(1, field.new_shapes(trees))
    return entries


def _against_mpi(subject: str, must: float, aim: float) -> Goal:
    return Goal(subject, "time", peers.RAW_MPI, must, aim, _SHARED)


def _all_reduce(size: str, *goals: Goal) -> Case:
    nbytes = _SIZES[size]
    return Case(
        f"all_reduce-{size.replace(' ', '')}",
        f"all_reduce of {size}",
        "collective",
        nbytes,
        lambda field: field.all_reduces(messages.array((nbytes // 4,), "numpy")),
        goals,
    )


_BEATS_ALL = Goal(COMMLIB, "speedup", _BEST, 1, 2)
_NEW_SHAPES = Goal(ours.NEW_SHAPES, "time", COMMLIB, 1.5)
_MIDDLING = [_against_mpi(COMMLIB, 0.9, 0.5), Goal(OUT, "time", peers.RAW_MPI)]
_ARRAY_GOALS = {
    KIB: [
        *(_against_mpi(form, 0.8, 0.4) for form in ours.FORMS),
        *(Goal(form, "time", peers.RAW, 1.8, 1.2, _MPI) for form in ours.FORMS),
        *(Goal(form, "time", peers.RAW, 1.4, 1.1, _TORCH) for form in ours.FORMS),
        Goal(_SLOWEST, "time", _FASTEST, 1.5, 1.2),
        Goal(COMMLIB, "time", peers.PREPARED),
        Goal(ours.CHANNEL_OUT, "time", peers.RAW, 1.7, 1.2, _MPI),
        Goal(ours.CHANNEL_OUT, "time", peers.PREPARED),
        Goal(COMMLIB, "speedup", ours.PICKLE, 1),
        Goal(COMMLIB, "speedup", peers.HANDSHAKE, 2, None, _TORCH),
        _NEW_SHAPES,
    ],
    **dict.fromkeys((16 * KIB, 64 * KIB, 256 * KIB), _MIDDLING),
    MIB: [
        _against_mpi(COMMLIB, 0.9, 0.4),
        _against_mpi(OUT, 0.8, 0.5),
        Goal(COMMLIB, "time", peers.RAW, 1.25, 1.05, _MPI),
        Goal(OUT, "time", peers.RAW, 1.15, 1.05, _MPI),
        *(Goal(form, "time", peers.RAW, 1.4, 1.1, _TORCH) for form in (COMMLIB, OUT)),
        _NEW_SHAPES,
    ],
    64 * MIB: [
        _against_mpi(OUT, 0.8, 0.5),
        Goal(OUT, "time", peers.RAW, 1.1, 1.0, _APART),
        Goal(OUT, "memory", None, 32),  # well short of a second copy
        Goal(COMMLIB, "time", peers.FRESH, 1.0, 0.7),
        _NEW_SHAPES,
    ],
}
_SIZES = {
    "8 B": 8,
    "1 KiB": KIB,
    "16 KiB": 16 * KIB,
    "64 KiB": 64 * KIB,
    "256 KiB": 256 * KIB,
    "1 MiB": MIB,
    "16 MiB": 16 * MIB,
    "64 MiB": 64 * MIB,
    "256 MiB": 256 * MIB,
}

CASES = [
    *(
        Case(
            size.replace(" ", ""),
            f"{size} round trip",
            "array",
            nbytes,
            partial(_array, nbytes),
            [*_ARRAY_GOALS.get(nbytes, []), _BEATS_ALL],
        )
        for size, nbytes in _SIZES.items()
    ),
    Case(
        "tensor",
        "1 KiB torch tensor round trip",
        "tensor",
        KIB,
        lambda field: _array(KIB, field, "torch"),
        [
            _against_mpi(COMMLIB, 1.1, 0.7),
            Goal(COMMLIB, "speedup", peers.RAW_GLOO, 8, 20, _SHARED),
            Goal(COMMLIB, "speedup", "pkl5", 15, 30),
            _NEW_SHAPES,
            _BEATS_ALL,
        ],
        needs_torch=True,
    ),
    Case(
        "tree",
        "dict of 100 x 1 KiB round trip",
        "tree",
        100 * KIB,
        _tree,
        [
            Goal(COMMLIB, "time", ours.PICKLE, 0.14, 0.08, _SHARED),
            Goal(COMMLIB, "speedup", ours.PICKLE, 1.5, 3, _MPI),
            Goal(COMMLIB, "speedup", peers.ONE_EACH, 10, 20, _TORCH),
            _NEW_SHAPES,
            _BEATS_ALL,
        ],
    ),
    Case(
        "tensor-tree",
        "dict of 100 x 1 KiB torch tensors round trip",
        "tree",
        100 * KIB,
        lambda field: field.exchanges(_layers(100, "torch")),
        [Goal(OUT, "speedup", peers.TENSORDICT), _BEATS_ALL],
        needs_torch=True,
    ),
    Case(
        "state-dict",
        "distilgpt2 state dict (312 MiB) round trip",
        "tree",
        327_650_304,
        lambda field: field.exchanges(messages.distilgpt2("numpy"), in_place_only=True),
        [Goal(OUT, "time", peers.AT_ONCE, 1.2), Goal(OUT, "memory", None, 32)],
    ),
    Case(
        "rate",
        "1 KiB messages one way",
        "rate",
        KIB,
        lambda field: field.exchanges(messages.array((KIB // 4,), "numpy"), burst=True),
        [Goal(COMMLIB, "time", peers.RAW), _BEATS_ALL],
    ),
    _all_reduce(
        "1 KiB",
        _against_mpi(OUT, 0.8, 0.3),
        Goal(OUT, "time", peers.RAW, 2, 1.2, _MPI),
        Goal(OUT, "time", peers.RAW, 1, 0.5, _TORCH),
    ),
    _all_reduce(
        "1 MiB", _against_mpi(OUT, 0.9, 0.6), Goal(OUT, "time", peers.RAW, settings=_APART)
    ),
    _all_reduce(
        "16 MiB", _against_mpi(OUT, 0.9, 0.6), Goal(OUT, "time", peers.RAW, 1.15, None, _APART)
    ),
    Case(
        "all_reduce-tree",
        "all_reduce of a dict of 200 x 1 KiB",
        "collective",
        200 * KIB,
        lambda field: field.all_reduces(_layers(200)),
        [Goal(OUT, "speedup", ours.COMMLIB_EACH, 5), Goal(OUT, "speedup", ours.RAW_EACH, 5)],
    ),
    Case(
        "all_gather",
        "ragged all_gather of 1 MiB per rank",
        "collective",
        MIB,
        lambda field: field.all_gathers(MIB // 4),
        [Goal(COMMLIB, "speedup", peers.GATHER_OBJECT, 2), Goal(COMMLIB, "speedup", "pkl5")],
    ),
    Case(
        "broadcast",
        "broadcast of 16 MiB",
        "collective",
        16 * MIB,
        lambda field: field.broadcasts(messages.array((4 * MIB,), "numpy")),
        [Goal(OUT, "time", peers.RAW)],
    ),
]


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that match any of these names or globs. No pattern gives them all."""
    names, chosen = [case.name for case in CASES], set()
    for pattern in (part.strip() for given in patterns for part in given.split(",")):
        matches = {name for name in names if fnmatchcase(name.lower(), pattern.lower())}
        if not matches:
            raise UsageError(f"no case is named {pattern!r}{nearest(pattern, names)}")
        chosen |= matches
    return [case for case in CASES if case.name in chosen or not patterns]

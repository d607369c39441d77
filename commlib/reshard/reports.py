"""The texts about paths that are missing, unwanted or different between ranks, and `strict`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from heapq import nsmallest

from commlib.errors import UsageError
from commlib.reshard.claims import path_name

_MOST_SHOWN, _MOST_NEAR = 10, 3


def _trigrams(path: str) -> set[str]:
    return {path[at : at + 3] for at in range(len(path))}


def nearest(path: str, offered: Iterable[str]) -> list[str]:
    """Gives the few paths that are most like this one, the likest first."""
    own = _trigrams(path)

    def distance(other: str) -> tuple[float, str]:
        theirs = _trigrams(other)
        return len(own ^ theirs) / max(len(own | theirs), 1), other

    return nsmallest(_MOST_NEAR, set(offered), key=distance)


def missing(path: str, rank: int, others: int, offered: list[str]) -> str:
    text = f"rank {rank} wants {path_name(path)}, but no rank has it"
    if others:
        text += f", nor {others} more of the wanted paths"
    if not offered:
        return f"{text}. No rank offers anything; pass the sources as `obj`"
    near = [each or "the whole of `obj`" for each in nearest(path, offered)]
    return f"{text}. The nearest on offer: {', '.join(near)}"


def _listed(paths: Iterable[str]) -> str:
    """Names some of the paths, preferring those that end differently."""
    endings: Counter[str] = Counter()
    ranked = []
    for path in sorted(set(paths)):
        ending = path.rstrip("[]0123456789").rpartition("[")[2].rpartition(".")[2]
        endings[ending] += 1
        ranked.append((endings[ending], '["param_groups"]' in path, path))
    shown = [path or "`obj`" for *_, path in sorted(ranked)[:_MOST_SHOWN]]
    more = len(ranked) - len(shown)
    return ", ".join(shown) + f" and {more} more" * bool(more)


def unwanted(paths: Iterable[str]) -> str:
    return f"no rank's `out` wants {_listed(paths)}"


def differing(paths: Iterable[str]) -> str:
    return f"ranks have different values for {_listed(paths)}"


def check_strict(strict: object) -> None:
    if not isinstance(strict, bool | None):
        raise UsageError(f"strict must be None, True or False, not {strict!r}")


def refusal(finding: str) -> str:
    return f"{finding}. Pass strict=False on every rank if that is meant"


def warning(caller: str, finding: str) -> str:
    return f"{caller}: {finding}. Pass strict=False if that is meant"

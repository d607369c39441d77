"""The results file.

A file holds its own goals and titles, so it reads the same whatever the cases become. Every
version of commlib must read format 1: add fields only with defaults, and never change a meaning.
"""

from __future__ import annotations

from pathlib import Path
from statistics import median, quantiles
from typing import Annotated, Literal

import msgspec

from commlib.errors import UsageError

FORMAT = 1

Role = Literal["commlib", "raw", "shape-free"]
Measure = Literal["time", "speedup", "memory"]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Timing(msgspec.Struct):
    name: str
    role: Role
    seconds: Annotated[list[_Seconds], msgspec.Meta(min_length=2)]  # per operation, by round
    extra_bytes: int | None = None

    @property
    def median(self) -> float:
        return median(self.seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        low, _, high = quantiles(self.seconds, method="inclusive")
        return low, high


class Score(msgspec.Struct):
    """`value` is a ratio of medians, or MiB for "memory". Only for "speedup" is more better."""

    subject: str
    against: str | None
    measure: Measure
    value: float
    must: float | None = None
    aim: float | None = None

    def meets(self, limit: float) -> bool:
        return self.value >= limit if self.measure == "speedup" else self.value <= limit


class Result(msgspec.Struct):
    name: str
    title: str
    kind: str  # "array", "tensor", "tree", "rate" or "collective"
    nbytes: int
    timings: Annotated[list[Timing], msgspec.Meta(min_length=1)]
    scores: list[Score]


class Record(msgspec.Struct):
    format: int
    date: str
    backend: str
    launcher: str
    ranks: int
    seconds_per_case: float
    hardware: dict[str, str]
    versions: dict[str, str]
    results: list[Result]
    shared_memory: bool = False  # whether it carried the traffic between ranks 0 and 1


class _Versioned(msgspec.Struct):
    format: int


def save(record: Record, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")


def load(path: Path) -> Record:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise ValueError(f"it has format {version}, and this commlib reads up to {FORMAT}")
        return msgspec.json.decode(text, type=Record)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read {path} as a file from `commlib bench`: {error}") from None

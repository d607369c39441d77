"""A record as tables, for the terminal or as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from commlib.cli.bench.record import Record, Result, Score, Timing


@dataclass
class _Table:
    columns: Sequence[str]
    sections: list[list[list[str]]]  # the rows of each case


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _duration(seconds: float, scale_of: float) -> str:
    return _figure(seconds * (1e6 if scale_of < 1e-3 else 1e3))


def _timing_row(result: Result, timing: Timing) -> list[str]:
    median, (low, high) = timing.median, timing.quartiles
    text = f"{_duration(median, median)} {'µs' if median < 1e-3 else 'ms'}"
    if result.kind == "rate":
        text += f" ({_figure(1e-3 / median)}k/s)"
    extra = "" if timing.extra_bytes is None else f"{timing.extra_bytes / 2**20:,.1f} MiB"
    spread = f"{_duration(low, median)} to {_duration(high, median)}"
    return [timing.name, text, spread, str(len(timing.seconds)), extra]


def _score_row(score: Score) -> list[str]:
    unit = {"time": "x", "speedup": "x faster", "memory": " MiB"}[score.measure]
    verdicts = [
        "" if limit is None else f"{limit:g}{unit}: {'met' if score.meets(limit) else 'missed'}"
        for limit in (score.must, score.aim)
    ]
    measured = f"{score.value:.2f}{unit}"
    if score.measure == "speedup" and 0 < score.value < 1:
        measured = f"{1 / score.value:.2f}x slower"
    return [score.subject, score.against or "(extra memory)", measured, *verdicts]


def _tables(record: Record) -> Iterator[_Table]:
    def titled(result: Result, rows: list[list[str]]) -> list[list[str]]:
        return [["" if n else result.title, *row] for n, row in enumerate(rows)]

    yield _Table(
        ("case", "contestant", "median", "quartiles", "rounds", "extra memory"),
        [titled(r, [_timing_row(r, timing) for timing in r.timings]) for r in record.results],
    )
    scores = [titled(r, list(map(_score_row, r.scores))) for r in record.results if r.scores]
    if scores:
        yield _Table(("case", "contestant", "against", "measured", "must reach", "aim"), scores)


def _heading(record: Record) -> str:
    sharing = ", through shared memory" * record.shared_memory
    return f"{record.backend}, {record.ranks} ranks under {record.launcher}{sharing}"


def _setting(record: Record) -> str:
    hardware = ", ".join(f"{key}: {value}" for key, value in record.hardware.items())
    versions = ", ".join(f"{key} {value}" for key, value in record.versions.items())
    return f"Measured on {record.date}. {hardware}. {versions}."


def _summary(record: Record) -> str:
    scores = [score for result in record.results for score in result.scores]
    musts = [score.meets(score.must) for score in scores if score.must is not None]
    aims = [score.meets(score.aim) for score in scores if score.aim is not None]
    if not musts:
        return "These cases have no goals on this backend."
    return f"Met {sum(musts)} of {len(musts)} goals, and {sum(aims)} of {len(aims)} aims."


def show(record: Record) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log is better wide than wrapped
    console.print(_heading(record), style="bold")
    console.print(_setting(record))
    for content in _tables(record):
        columns = [Column(name, overflow="fold") for name in content.columns]
        table = Table(*columns, box=box.HORIZONTALS, collapse_padding=True, pad_edge=False)
        for section in content.sections:
            for row in section:
                cells = [Text(cell) for cell in row]
                for cell in cells:
                    cell.highlight_regex(r"(?P<green>\bmet$)|(?P<red>\bmissed$)")
                table.add_row(*cells)
            table.add_section()
        console.print(table)
    console.print(_summary(record))


def markdown(record: Record) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*|<>\[\]&]|\b_", r"\\\g<0>", " ".join(text.split()))

    blocks = [f"### {escaped(_heading(record))}", escaped(_setting(record)), _summary(record)]
    for table in reversed(list(_tables(record))):
        rule = ["---"] * len(table.columns)
        rows = [table.columns, rule, *(row for section in table.sections for row in section)]
        blocks.append("\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows))
    return "\n\n".join(blocks) + "\n"

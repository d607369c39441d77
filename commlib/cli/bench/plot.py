"""Records as one picture: a row for each, with the array sizes left and the other cases right."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from commlib.cli.bench.record import Record, Result, Timing

# Each contestant keeps its colour in every panel. Those not named here are left to the tables.
_COLOURS = {
    "commlib": "#0072b2",
    "commlib, out=": "#56b4e9",
    "raw": "#000000",
    "raw MPI": "#cc79a7",
    "raw, prepared buffer": "#888888",
    "three-message handshake": "#009e73",
    "pickle": "#d55e00",
    "send_object_list": "#d55e00",
    "pkl5": "#e69f00",
}
_ROLES = {"commlib": "#0072b2", "raw": "#000000", "shape-free": "#d55e00"}


def _ratio_axis(axis: Any, marks: tuple[int, ...] = (1, 2, 5)) -> None:
    axis.set_major_locator(LogLocator(subs=marks))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axis.set_minor_formatter(NullFormatter())


def _sizes(axes: Any, results: Sequence[Result]) -> None:
    rows = [{timing.name: timing for timing in result.timings} for result in results]
    base = "raw" if all("raw" in row for row in rows) else "commlib"
    for name, colour in _COLOURS.items():
        points = [
            (
                result.nbytes,
                *(t / row[base].median for t in (row[name].median, *row[name].quartiles)),
            )
            for result, row in zip(results, rows)
            if name in row and base in row
        ]
        if points:
            sizes, medians, lows, highs = zip(*points)
            width = 2.5 if name == "commlib" else 1.3
            axes.plot(sizes, medians, "o-", color=colour, label=name, linewidth=width, markersize=4)
            axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
    axes.set(xscale="log", yscale="log", ylabel=f"round trip time, relative to {base}")
    axes.set_xticks([r.nbytes for r in results], [r.name for r in results], rotation=45, ha="right")
    axes.set_xticks([], minor=True)
    _ratio_axis(axes.yaxis)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False)


def _others(axes: Any, results: Sequence[Result]) -> None:
    for role, colour in _ROLES.items():
        points = []
        for row, result in enumerate(results):
            ours = result.timings[0]
            rivals: list[Timing] = [t for t in result.timings if t.role == role]
            if rivals:
                best = ours.median if role == "commlib" else min(t.median for t in rivals)
                points.append((best / ours.median, row))
        if points:
            label = role if role == "commlib" else f"best {role} peer"
            axes.plot(*zip(*points), "o", color=colour, label=label)
    axes.set(xscale="log", xlabel="time, relative to commlib")
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.invert_yaxis()
    _ratio_axis(axes.xaxis, (1,))
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.2), ncols=3, frameon=False)


def draw(records: Sequence[Record], path: Path) -> None:
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(12, 4 * len(records)), layout="constrained")
        for record, row in zip(records, figure.subplots(len(records), 2, squeeze=False)):
            arrays = [result for result in record.results if result.kind == "array"]
            others = [result for result in record.results if result.kind != "array"]
            panels = ((_sizes, arrays, "one array"), (_others, others, "other cases"))
            for axes, (fill, results, title) in zip(row, panels):
                if not results:
                    axes.remove()
                    continue
                fill(axes, results)
                way = f"{record.backend}, {'with' if record.shared_memory else 'no'} shared memory"
                axes.set_title(f"{way}: {title}", loc="left")
                axes.grid(color="#e6e6e6")
                axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)

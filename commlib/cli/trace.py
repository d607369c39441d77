"""`commlib trace`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from commlib.cli import trace_files
from commlib.cli.trace_files import Event
from commlib.config import nearest
from commlib.errors import UsageError
from commlib.runtime.trace import CLOSED

_MOST_LINES = 50
_MOST_SHAPES = 3
_STATUS = {"done": "", "timeout": " timed out", "failed": " failed", "pending": " still waiting"}


def _who(event: Event) -> str:
    args, text = event.args, f"rank {event.pid}"
    if args.direction is not None:
        peer = "any rank" if args.peer is None else f"rank {args.peer}"
        tag = "a channel" if args.tag == "channel" else f"tag {args.tag}"
        text += f" {'->' if args.direction == 'out' else '<-'} {peer}, {tag}"
    if args.group != "0":
        text += f", in group {args.group}"
    return f"{text}: {event.name}{_STATUS.get(args.status or 'done', '')}"


def _list(title: str, events: Iterable[Event], origin: float) -> None:
    alike: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        alike[_who(event)].append(event)
    print(f"\n{title}: {sum(map(len, alike.values())) or 'none'}")
    for who, (first, *more) in list(alike.items())[:_MOST_LINES]:
        shapes = first.args.shapes or []
        shown = shapes[:_MOST_SHAPES] + ["..."] * (len(shapes) > _MOST_SHAPES)
        parts = [who, *shown, f"begun at {(first.ts - origin) / 1e6:.3f} s"]
        print(f"  {', '.join(parts)}" + (f", and {len(more):,} more" if more else ""))
    if len(alike) > _MOST_LINES:
        print(f"  and {len(alike) - _MOST_LINES:,} more kinds")


def _chosen(folder: Path, job: str | None) -> tuple[str, dict[int, Path]]:
    jobs = trace_files.jobs_in(folder)
    if not jobs:
        raise UsageError(
            f"{folder} is not a folder with traces in it. Run the job with COMMLIB_TRACE=FOLDER, "
            "or with trace in its config, and give that folder"
        )
    if job is None:
        *older, job = jobs
        if older:
            print(f"This is the newest job. Choose another with --job: {', '.join(older[-10:])}")
    elif job not in jobs:
        raise UsageError(f"{folder} holds no job {job!r}{nearest(job, jobs)}")
    return job, jobs[job]


def trace(
    folder: Annotated[Path, Argument(help="The config's trace folder.")] = Path("commlib-trace"),
    job: Annotated[str | None, Option(help="Default: the newest in the folder.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: JOB.json in the folder.")
    ] = None,
) -> None:
    """Merge a job's traces into one file for Perfetto, and list what was left unmatched."""
    job, files = _chosen(folder, job)
    output = output or folder / f"{job}.json"
    if output.resolve() in [path.resolve() for path in files.values()]:
        raise UsageError(f"--output would overwrite a rank's own trace, {output}")
    events = [event for path in files.values() for event in trace_files.read(path)]
    events.sort(key=lambda event: event.ts)
    origin = next((event.ts for event in events if event.ts > 0), 0.0)
    merged = [msgspec.structs.replace(e, ts=e.ts - origin) if e.ts > 0 else e for e in events]
    try:
        output.write_bytes(msgspec.json.encode({"traceEvents": merged}))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    print(f"Merged {len(files)} ranks into {output}. Open it at https://ui.perfetto.dev")

    peers = {event.args.peer for event in events if event.args.peer is not None}
    absent = (peers | set(range(max(files)))) - set(files)
    for rank in sorted(absent):
        print(f"Rank {rank} has no file here, so the sends to it are not checked.")
    for rank in sorted(set(files) - {event.pid for event in events if event.name == CLOSED}):
        print(f"Rank {rank} was killed or still runs, so its last half second may be missing.")
    sends = (event for event in trace_files.unreceived(events) if event.args.peer not in absent)
    _list("Sends with no receive", sends, origin)
    _list("Receives with no message", trace_files.unanswered(events), origin)
    _list("Other calls that did not finish", trace_files.unfinished(events), origin)

"""Reading the ranks' trace files, and pairing their sends with their receives."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from commlib.errors import UsageError


class Details(msgspec.Struct, omit_defaults=True):
    name: str | None = None
    status: str | None = None
    group: str | None = None
    direction: str | None = None
    started: bool | None = None
    peer: int | None = None
    tag: int | str | None = None
    shapes: list[str] | None = None
    bytes: int | None = None


class Event(msgspec.Struct, omit_defaults=True):
    name: str
    ph: str
    pid: int
    tid: int | None = None
    cat: str | None = None
    id2: dict[str, str] | None = None
    ts: float = -1.0  # a rank's name has no time
    dur: float | None = None
    args: Details = msgspec.field(default_factory=Details)


def jobs_in(folder: Path) -> dict[str, dict[int, Path]]:
    """Each job's files by rank, with the newest job last."""
    jobs: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in folder.glob("*.json"):
        if name := re.fullmatch(r"(.+)-rank([0-9]+)\.json", path.name):
            jobs[name[1]][int(name[2])] = path

    def age(job: str) -> tuple[str, float]:
        """A name is the starting second, and then a random part."""
        return job.rpartition("-")[0], max(path.stat().st_mtime for path in jobs[job].values())

    return {job: dict(sorted(jobs[job].items())) for job in sorted(jobs, key=age)}


def read(path: Path) -> list[Event]:
    try:
        text = path.read_bytes()
        return msgspec.json.decode(text, type=list[Event])
    except (OSError, msgspec.ValidationError) as error:
        raise UsageError(f"cannot read {path} as a commlib trace: {error}") from None
    except msgspec.DecodeError as error:
        # The rank was killed as it wrote. Each line is one event, and the first whole ones hold.
        events = []
        with suppress(msgspec.DecodeError):
            for line in text.splitlines():
                events.append(msgspec.json.decode(line.strip(b"[],"), type=Event))
                if line.endswith(b"]"):
                    break
        if text and not events:
            raise UsageError(f"cannot read {path} as a commlib trace: {error}") from None
        return events


def _takes_message(event: Event) -> bool:
    return event.args.direction == "in" and bool(event.args.started) and event.name != "probe"


def unreceived(events: Sequence[Event]) -> Iterator[Event]:
    """Sends with no receive. Messages on one route are received in order, so these come last."""
    received: dict[object, int] = defaultdict(int)
    for event in filter(_takes_message, events):
        received[event.args.group, event.args.peer, event.pid, event.args.tag] += 1
    for event in events:
        args = event.args
        if args.direction == "out":
            route = args.group, event.pid, args.peer, args.tag
            if args.started and received[route]:
                received[route] -= 1
            else:
                yield event


def unanswered(events: Sequence[Event]) -> Iterator[Event]:
    """Receives that found no message, less those that timed out and were tried again with luck."""
    last_taken: dict[object, float] = defaultdict(float)
    for event in filter(_takes_message, events):
        for peer in (event.args.peer, None):
            last_taken[event.args.group, peer, event.pid, event.args.tag] = event.ts
    for event in events:
        args = event.args
        if args.direction == "in" and not args.started:
            route = args.group, args.peer, event.pid, args.tag
            if args.status == "pending" or last_taken[route] < event.ts:
                yield event


def unfinished(events: Sequence[Event]) -> Iterator[Event]:
    """Collectives that did not end well, and receives that were cut off in mid-transfer."""
    for event in events:
        args = event.args
        if args.status not in (None, "done") and (args.direction is None or _takes_message(event)):
            yield event

"""A rank's operations in Chrome's trace format, which Perfetto opens.

The file is valid JSON after every flush. Operations still in progress come last, marked as
pending, and the next flush overwrites them.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from itertools import count
from pathlib import Path
from typing import Any

from commlib._kernel import Operation, Receive, Send, State
from commlib.arrays.adapter import show
from commlib.errors import CommTimeout, ConfigError
from commlib.interrupts import release_if_held
from commlib.wire.frames import MAX_TAG

CLOSED = "closed"

_MOST_SHAPES = 16

_Start = tuple[float, int, int]  # microseconds since 1970, thread, number


def _started(op: Operation) -> bool:
    """True if the send has put out its message, or the receive has claimed one."""
    return op.state in (State.TRANSFERRING, State.DONE) or (isinstance(op, Send) and op.serial > 0)


class Trace:
    def __init__(self, folder: str, rank: int, job: str) -> None:
        path = Path(folder).expanduser() / f"{job}-rank{rank}.json"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise ConfigError(f"trace={folder!r} must be a folder to write in: {error}") from None
        self._rank = rank
        self._numbers = count()
        self._open: dict[Operation, _Start] = {}
        self._ended: deque[list[dict[str, Any]]] = deque()
        self._lock = threading.RLock()
        name = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}}
        self._kept = self._file.write(b"[" + json.dumps(name).encode())
        self.flush()

    def begin(self, op: Operation) -> None:
        if len(self._ended) > 10_000:
            self.flush()
        op.observe(self._end)
        self._open[op] = (time.time() * 1e6, threading.get_native_id(), next(self._numbers))

    def _end(self, op: Operation) -> None:
        """Runs under the engine's lock, and so writes nothing."""
        if (start := self._open.pop(op, None)) is not None:
            error = op.error
            status = "timeout" if isinstance(error, CommTimeout) else "failed" if error else "done"
            self._ended.append(self._events(op, start, status))

    def _events(self, op: Operation, start: _Start, status: str) -> list[dict[str, Any]]:
        began, thread, number = start
        now = time.time() * 1e6
        args: dict[str, Any] = {"status": status, "group": f"{op.group.id:x}"}
        if isinstance(op, Send | Receive):
            args |= {"direction": "out" if isinstance(op, Send) else "in", "started": _started(op)}
            if op.peer is not None:
                args["peer"] = op.peer.rank
            args["tag"] = op.tag if op.tag <= MAX_TAG else "channel"
        if op.layout is not None:
            args["shapes"] = [show(leaf.spec) for leaf in op.layout.leaves[:_MOST_SHAPES]]
            args["bytes"] = op.layout.nbytes
        event = {"name": op.name, "cat": "commlib", "pid": self._rank, "tid": thread, "ts": began}
        if op.blocking and op.name != "sendrecv":  # the others may overlap on a thread
            return [event | {"ph": "X", "dur": now - began, "args": args}]
        event["id2"] = {"local": f"{number:#x}"}
        return [event | {"ph": "b", "args": args}, event | {"ph": "e", "ts": now}]

    def flush(self) -> None:
        try:
            self._flush()
        finally:
            release_if_held(self._lock)

    def _flush(self) -> None:
        def text(groups: list[list[dict[str, Any]]]) -> bytes:
            return "".join(",\n" + json.dumps(e) for events in groups for e in events).encode()

        with self._lock:
            if self._file.closed:
                return
            ended = text([self._ended.popleft() for _ in range(len(self._ended))])
            waiting = self._open.copy().items()
            pending = text([self._events(op, start, "pending") for op, start in waiting])
            self._file.seek(self._kept)
            self._file.write(ended + pending + b"]\n")
            self._file.truncate()
            self._kept += len(ended)

    def close(self) -> None:
        # By this mark a reader tells a whole trace from that of a rank that was killed.
        mark = {"name": CLOSED, "ph": "i", "pid": self._rank, "tid": threading.get_native_id()}
        self._ended.append([mark | {"ts": time.time() * 1e6}])
        self.flush()
        with self._lock:
            self._file.close()

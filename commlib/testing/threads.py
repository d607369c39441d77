"""Running ranks as threads of this process."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import commlib
from commlib.start import launch

T = TypeVar("T")

_STRAGGLER_SECONDS = 10.0


def run_ranks(
    function: Callable[[commlib.Communicator], T],
    world_size: int,
    *,
    deadline: float = 600.0,
    **options: Any,
) -> list[T]:
    """Calls `function(comm)` on `world_size` threads, and returns a list of the results by rank.

    `options` go to `init`. Raises the first exception of any rank. If ranks still run after
    `deadline` seconds, raises `CommTimeout` with their stacks.
    """
    if type(world_size) is not int or world_size < 1:
        raise commlib.UsageError(f"world_size must be a positive integer, not {world_size!r}")
    shared: dict[Any, Any] = {}
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        launch.THREAD.launch = launch.Launch("threads", rank, world_size, rank, shared=shared)
        try:
            with commlib.init(**{"backend": "auto", **options}) as comm:
                results[rank] = function(comm)
        except BaseException as error:
            error.add_note(f"raised on rank {rank} of {world_size}")
            errors.append(error)

    threads = [threading.Thread(target=run, args=(r,), daemon=True) for r in range(world_size)]
    for thread in threads:
        thread.start()
    end = monotonic() + deadline
    for thread in threads:
        while thread.is_alive() and monotonic() < end:
            thread.join(0.05)
            if errors:
                end = min(end, monotonic() + _STRAGGLER_SECONDS)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, commlib.PeerError))
    frames = sys._current_frames()
    stuck = [
        f"\nrank {rank} is at:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for rank, thread in enumerate(threads)
        if thread.ident in frames and thread.is_alive()
    ]
    if stuck:
        raise commlib.CommTimeout(f"ranks still run after {deadline:g} s.{''.join(stuck)}")
    return [results[rank] for rank in range(world_size)]

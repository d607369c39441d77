"""`spawn`: ranks as child processes of this one."""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from commlib._kernel import read_frame
from commlib.arrays.memory import memory_of
from commlib.communicator import Communicator
from commlib.config import Config, resolve
from commlib.errors import CommError, PeerError, UsageError
from commlib.interrupts import ignoring
from commlib.network.addresses import LOOPBACK
from commlib.network.blocking import pause
from commlib.network.descriptors import closed_on_fork
from commlib.runtime.view import integer
from commlib.start import launch, registry
from commlib.start.launch import Launch
from commlib.start.startup import backends_for, init
from commlib.trees.flat import Flat
from commlib.trees.layout import read_message
from commlib.trees.packing import PackedMessage
from commlib.trees.unpacking import Destination
from commlib.wire.frames import VAST

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

_CAUSE_SECONDS = 3.0  # after a PeerError, for the failure that caused it to be reported
_EXIT_SECONDS = 30.0  # for a rank's exit handlers, once it has given its result
_TRACKER_SECONDS = 1.0


def spawn(
    function: Callable[..., Any], world_size: int, *, args: Iterable[Any] = (), **options: Any
) -> list[Any]:
    """Runs `function(comm, *args)` in `world_size` new processes, and returns their results.

    The results are a list by rank, and each must be a message. `function` and `args` reach the
    processes as in `multiprocessing`, so the script needs a `__main__` guard. `options` are
    `init`'s. Raises the first failure of any rank, with its traceback, and leaves no process
    behind.
    """
    import multiprocessing

    if (size := integer(world_size, "world_size")) < 1:
        raise UsageError(f"world_size must be at least 1, not {size}")
    settings = resolve(options.pop("config", None), options)
    registry.check_name(backends_for(settings, "address")[0], "backend")
    context, args = multiprocessing.get_context("spawn"), tuple(args)
    with ExitStack() as stack:
        stack.enter_context(_own_tracker())
        ranks: dict[Connection, BaseProcess] = {}
        for rank in range(size):
            ends = *context.Pipe(), *context.Pipe(duplex=False)
            here, there, lifeline, _ = (stack.enter_context(closed_on_fork(end)) for end in ends)
            place = Launch("address", rank, size, rank, False)
            process = context.Process(
                target=_be_rank, args=(there, lifeline, place, settings, function, args)
            )
            process.start()
            stack.callback(_end, process)
            there.close()
            ranks[here] = process
        results = _collect(ranks)
        _wait_for_exits(ranks.values(), _EXIT_SECONDS)
    return results


def _wait_for_exits(processes: Iterable[BaseProcess], seconds: float) -> None:
    """`join` with a timeout would wait for a pipe, which a rank's own children hold open."""
    start = time.monotonic()
    for process in processes:
        while process.is_alive() and time.monotonic() - start < seconds:
            pause(start)


@contextmanager
def _own_tracker() -> Iterator[None]:
    """multiprocessing starts a helper process, which would stay until this one ends."""
    from multiprocessing import resource_tracker

    tracker: Any = resource_tracker._resource_tracker
    is_own = tracker._fd is None
    try:
        yield
    finally:
        if is_own and tracker._pid is not None:
            with tracker._lock:
                os.close(tracker._fd)
                pid, tracker._fd, tracker._pid = tracker._pid, None, None
            # It ends with its last user, which may be a process that a rank has set loose.
            reaper = threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True)
            reaper.start()
            reaper.join(_TRACKER_SECONDS)


def _end(process: BaseProcess) -> None:
    assert process.pid is not None
    process.kill()
    with ignoring(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # such as a data loader's workers
    process.join()


def _collect(ranks: dict[Connection, BaseProcess]) -> list[Any]:
    from multiprocessing.connection import wait

    pipes = list(ranks)
    results: list[Any] = [None] * len(pipes)
    running, echo, end = set(pipes), None, float("inf")
    while running and time.monotonic() < end:
        # A rank's own children may hold its pipe open after its death.
        dead = [pipe for pipe in running if not ranks[pipe].is_alive()]
        for pipe in sorted({*wait(running, 0.1), *dead}, key=pipes.index):  # type: ignore[arg-type]
            assert not isinstance(pipe, int) and pipe in ranks
            rank = pipes.index(pipe)
            kind, value = _report_of(pipe, ranks[pipe], rank)
            if kind == "port":
                for other in pipes[1:]:
                    with ignoring(OSError):
                        other.send(value)
                continue
            running.remove(pipe)
            if kind == "result":
                results[rank] = _unpacked(*value)
            elif kind == "echo":
                echo, end = echo or value, min(end, time.monotonic() + _CAUSE_SECONDS)
            else:
                raise value
    if echo is not None:
        raise echo
    return results


def _report_of(pipe: Connection, process: BaseProcess, rank: int) -> tuple[str, Any]:
    with ignoring(EOFError, OSError):
        if pipe.poll():
            report: tuple[str, Any] = pipe.recv()
            return report
    _wait_for_exits([process], _CAUSE_SECONDS)
    code = process.exitcode or 0
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return "failure", PeerError(f"rank {rank} ended with {how}, and gave no result", rank=rank)


def _packed(comm: Communicator, result: Any) -> tuple[bytes, list[bytes]]:
    flat = Flat(result, "the result")
    if flat.on_gpu:
        flat = Flat(comm.sendrecv(result, comm.rank, comm.rank, device="cpu"))
    frame, payloads = PackedMessage(flat, VAST).frame()
    return bytes(frame), list(map(bytes, payloads))


def _unpacked(frame: bytes, payloads: list[bytes]) -> Any:
    layout, scalars = read_message(read_frame(frame, VAST))
    destination = Destination(layout, None, None)
    buffers = destination.host_buffers()
    for buffer, payload in zip(buffers, payloads):
        memory_of(buffer)[:] = payload
    return destination.deliver(frame, scalars, buffers, ())


def _portable(error: BaseException, rank: int) -> BaseException:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = CommError(f"rank {rank} raised {error!r}")
    copy.add_note(f"raised on rank {rank}:\n{text}")
    return copy


def _end_with_parent(lifeline: Connection) -> None:
    """Has the system kill this process group once the parent's end of the pipe closes.

    No thread could do that while the rank is in a long call that holds the GIL.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os.killpg(0, signal.SIGKILL)


def _be_rank(
    pipe: Connection,
    lifeline: Connection,
    here: Launch,
    settings: Config,
    function: Any,
    args: tuple[Any, ...],
) -> None:
    os.setsid()
    _end_with_parent(lifeline)
    os.dup(lifeline.fileno())  # which stays open through the exit handlers
    os.set_inheritable(closed_on_fork(pipe).fileno(), False)
    try:
        server = None if here.rank else registry.meeting_place("torch", host=LOOPBACK)
        if server is not None:
            pipe.send(("port", server.port))
        port = pipe.recv() if server is None else server.port
        launch.SPAWNED.append(replace(here, address=(LOOPBACK, port)))
        with init(**msgspec.structs.asdict(settings)) as comm:
            report: tuple[str, Any] = "result", _packed(comm, function(comm, *args))
    except BaseException as error:
        if pipe.closed:  # this is a child that the rank has forked
            raise
        report = "echo" if isinstance(error, PeerError) else "failure", _portable(error, here.rank)
    sys.stdout.flush()
    sys.stderr.flush()
    if not pipe.closed:
        pipe.send(report)

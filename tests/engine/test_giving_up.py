"""A receive that is given up loses no message, and nothing writes to its arrays afterwards."""

import asyncio
import ctypes
import fcntl
import itertools
import mmap
import os
import platform
import signal
import struct
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import commlib
from commlib.runtime import closing, deadlines
from commlib.testing.conformance.samples import MIB, assert_same, noise

PROCESSES = ["mpi", "torch"]
HOSTS = ["local", *PROCESSES]
SIZES = [8, 8, 100_000, 4 * MIB]


def started(comm, **options):
    """Gives a new communicator, whose ranks have settled whether they share memory."""
    other = commlib.init(comm.backend, timeout=30, **options)
    for _ in range(3):
        other.barrier()
    comm.barrier()  # or a rank that stops at once might keep its last frame in gloo's queue
    return other


def impatiently(receive):
    """Repeats a receive with timeouts that grow from 0, so some end at each stage of a transfer."""
    for attempt in itertools.count():
        with suppress(commlib.CommTimeout, TimeoutError):
            return receive(min(attempt**2 * 1e-5, 1))


def cancelled_by_wait_for(start):
    async def wait(seconds):
        return await asyncio.wait_for(start(), seconds)

    return lambda seconds: asyncio.run(wait(seconds))


def cancelled_by_timeout(start):
    async def wait(seconds):
        async with asyncio.timeout(seconds):
            return await start()

    return lambda seconds: asyncio.run(wait(seconds))


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.ranks(2, backends=HOSTS)
def test_polling_with_timeouts_gets_each_message_once_and_fails_nothing(comm, shared_memory):
    with started(comm, shared_memory=shared_memory) as pair:
        for number, size in enumerate(SIZES):
            out = np.zeros(size, np.uint8)
            channel = pair.recv_channel(0) if comm.rank else pair.send_channel(1, like=out)
            for at, receive in enumerate(ways_to_poll(pair, channel, out)):
                x = noise([number, at], size)
                if comm.rank:
                    pair.send(None, 0)
                    got = impatiently(receive)
                    assert_same(got[1] if isinstance(got, tuple) else got, x)
                else:
                    pair.recv(1)
                    channel.send(x) if at < 2 else pair.send(x, 1)
        assert pair.sendrecv("last", 1 - comm.rank, 1 - comm.rank) == "last"


def ways_to_poll(comm, channel, out):
    starts = [lambda: comm.irecv(0), lambda: comm.irecv(0, out=out), comm.irecv_any]
    return [
        lambda seconds: channel.recv(timeout=seconds),
        lambda seconds: channel.recv(out=out, timeout=seconds),
        lambda seconds: comm.recv(0, timeout=seconds),
        lambda seconds: comm.recv(0, out=out, timeout=seconds),
        lambda seconds: comm.recv(0, framework="numpy", timeout=seconds),
        lambda seconds: comm.recv_any(timeout=seconds),
        *map(cancelled_by_wait_for, starts),
        *map(cancelled_by_timeout, starts),
    ]


@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.ranks(2, backends=HOSTS)
def test_messages_that_from_tree_changes_and_refuses_come_back_whole_and_in_order(comm, size):
    class Box:
        def __init__(self, values):
            self.values = values

    def build(values):
        if is_fussy:
            values[:] = 0
            raise KeyError("not ready")
        return Box(values)

    # Ranks may be threads, which share the register, so each rank sends to itself alone there.
    name, peer = (
        (f"box {comm.rank}", comm.rank) if comm.backend == "local" else ("box", 1 - comm.rank)
    )
    commlib.register(Box, to_tree=lambda box: box.values, from_tree=build, name=f"{name} {size}")
    for order in itertools.permutations(range(3)):
        is_fussy, sent = True, [noise([number, *order], size) for number in range(4)]
        requests = [comm.irecv(peer) for _ in range(3)]
        sends = [comm.isend(Box(values), peer) for values in sent]
        commlib.wait_all(sends)
        comm.barrier()
        for at in order:
            with pytest.raises(KeyError, match="still waiting"):
                requests[at].wait()
        is_fussy = False
        assert_same([comm.recv(peer).values for _ in sent], sent)
        comm.barrier()


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(deadlines, "_LEAST_STALL_SECONDS", 0.1)
    monkeypatch.setattr(closing, "_GRACE_SECONDS", 0.02)


@pytest.mark.parametrize("on_peer_loss", ["fail", "isolate"])
@pytest.mark.parametrize("form", ["recv", "sendrecv", "recv_any"])
@pytest.mark.ranks(2, backends=["torch"])
def test_a_sender_that_wakes_late_writes_nothing_by_the_backend(
    comm, little_patience, form, on_peer_loss
):
    pid, out = comm.all_gather(os.getpid())[0], np.full(16 * MIB, 1 - comm.rank, np.uint8)
    pair = started(comm, shared_memory=False, on_peer_loss=on_peer_loss)
    with suppress(commlib.CommError), pair:
        if comm.rank == 0:
            # These take every lane, so the next payload moves only once this rank has woken.
            _backlog = [pair.isend(np.ones(70_000, np.uint8), 1, tag=5) for _ in range(20)]
            request = pair.isend(out, 1)
            os.kill(pid, signal.SIGSTOP)
            request.wait()
        else:
            while not is_stopped(pid):
                time.sleep(0.001)
            try:
                with suppress(commlib.CommTimeout):  # unless the message has got through before
                    arguments = {"recv": [0], "sendrecv": [None, 0, 0], "recv_any": []}[form]
                    getattr(pair, form)(*arguments, out=out, timeout=0.1)
                out[:] = 9
            finally:
                os.kill(pid, signal.SIGCONT)
            time.sleep(0.3)  # closing would cut the transport
    comm.barrier()
    assert (out == (9 if comm.rank else 1)).all()


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("form", ["channel", "broadcast", "all_reduce"])
@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_sender_stopped_in_mid_array_writes_nothing_later_unless_the_error_says_so(
    comm, little_patience, form, shared_memory
):
    pid, x = comm.all_gather(os.getpid())[0], np.ones(48 * MIB, np.uint8)
    out, is_over, error = np.zeros_like(x), False, None

    def stop_the_sender():
        while not (out[:: MIB // 4].any() or is_over):
            time.sleep(0.0001)
        os.kill(pid, signal.SIGSTOP)

    with suppress(commlib.CommError), started(comm, shared_memory=shared_memory) as pair:
        channel = pair.recv_channel(0) if comm.rank else pair.send_channel(1, like=x)
        send, receive = {
            "channel": (lambda: channel.send(x), lambda **options: channel.recv(**options)),
            "broadcast": (partial(pair.broadcast, x), pair.broadcast),
            "all_reduce": (partial(pair.all_reduce, x), partial(pair.all_reduce, x)),
        }[form]
        if comm.rank == 0:
            send()
        else:
            (stopper := threading.Thread(target=stop_the_sender)).start()
            try:
                receive(out=out, timeout=0.5)
            except commlib.CommError as raised:
                error = raised
            finally:
                is_over = True
                stopper.join()
                out[:] = 9
                os.kill(pid, signal.SIGCONT)
            time.sleep(0.2)  # closing would cut the transport
    comm.barrier()
    is_lent = "out stays lent" in str(error)
    assert not is_lent or (comm.backend, shared_memory) == ("mpi", False)
    assert comm.rank == 0 or is_lent or (out == 9).all()


def slow_at_its_end(size, slow):
    """Gives an array whose last pages wait, as if for a disk, until a descriptor is closed."""
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    array[: -2 * slow] = 1
    userfaultfd = {"x86_64": 323, "aarch64": 282}.get(platform.machine(), -1)
    if (disk := ctypes.CDLL(None).syscall(userfaultfd, os.O_CLOEXEC)) >= 0:
        fcntl.ioctl(disk, 0xC018AA3F, struct.pack("3Q", 0xAA, 0, 0))  # UFFDIO_API
        missing = struct.pack("4Q", array[-slow:].ctypes.data, slow, 1, 0)
        fcntl.ioctl(disk, 0xC020AA00, missing)  # UFFDIO_REGISTER
    return array, disk


@pytest.mark.parametrize("on_peer_loss", ["fail", "isolate"])
@pytest.mark.ranks(2, backends=["torch"])
def test_a_sender_that_waits_for_a_disk_writes_nothing_later(comm, little_patience, on_peer_loss):
    array, disk = slow_at_its_end(128 * MIB, 2 * MIB)
    if min(comm.all_gather(disk)) < 0:
        pytest.skip("needs the right to use userfaultfd")
    out = np.full(len(array), 5, np.uint8) if comm.rank else None

    def finish_paging():
        with suppress(commlib.CommTimeout):  # a receiver that got to those pages first waits too
            comm.recv(1, timeout=1)
        os.close(disk)

    with suppress(commlib.CommError), started(comm, on_peer_loss=on_peer_loss) as pair:
        if comm.rank == 0:
            threading.Thread(target=finish_paging).start()
            pair.send(array, 1)
        else:
            os.close(disk)
            pair.probe(0)
            try:
                pair.recv(0, out=out, timeout=0.1)
            finally:
                out[:] = 9
                comm.send(None, 0)
    comm.barrier()
    assert comm.rank == 0 or (out == 9).all()

"""Whatever goes wrong in a call, its error is true, and no message is lost or changed."""

import dataclasses
import gc
import itertools
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import commlib
from commlib.start import registry
from commlib.testing import run_ranks
from commlib.testing.conformance.samples import MIB, assert_same, noise
from commlib_backends import local

PROCESSES = ["mpi", "torch"]
HOSTS = ["local", *PROCESSES]


@pytest.mark.parametrize("form", ["send", "channel", "sendrecv"])
@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_send_that_gave_up_is_never_received_with_later_bytes(comm, form):
    pids = comm.all_gather(os.getpid())
    for size in (100_000, 100_000, 4 * MIB):
        x = np.ones(size, np.uint8)
        with suppress(commlib.PeerError), commlib.init(comm.backend, timeout=20) as trial:
            channel = trial.recv_channel(0) if comm.rank else trial.send_channel(1, like=x)
            comm.barrier()
            if comm.rank:
                assert (channel.recv() if form == "channel" else trial.recv(0)).max() == 1
                continue
            time.sleep(0.03)
            os.kill(pids[1], signal.SIGSTOP)
            try:
                time.sleep(0.01)
                with suppress(commlib.CommTimeout):
                    if form == "channel":
                        channel.send(x, timeout=0.03)
                    else:
                        getattr(trial, form)(x, *[1] * (1 + (form == "sendrecv")), timeout=0.03)
                x[:] = 2
            finally:
                os.kill(pids[1], signal.SIGCONT)


@pytest.mark.parametrize("size", [3, MIB])
@pytest.mark.ranks(2, backends=HOSTS, max_buffered_bytes=0)
def test_a_sendrecv_whose_send_times_out_has_received_nothing(comm, size):
    with commlib.init(comm.backend, timeout=60) as beside:
        if comm.rank == 0:
            backlog, x = [comm.isend(noise(0, 60_000), 1, tag=1) for _ in range(80)], noise(0, size)
            with pytest.raises(commlib.CommTimeout, match="not sent. Nothing was received\\."):
                comm.sendrecv(x, 1, 1, out=x, timeout=0.3)
            assert_same(x, noise(0, size))
            beside.barrier()
            assert_same(comm.sendrecv(x, 1, 1), noise(1, size))
            commlib.wait_all(backlog)
        else:
            comm.send(noise(1, size), 0)
            beside.barrier()
            for _ in range(80):
                comm.recv(0, tag=1)
            assert_same(comm.recv(0), noise(0, size))
        comm.barrier()
        with pytest.raises(commlib.CommTimeout):
            comm.recv(1 - comm.rank, timeout=0)
        comm.barrier()


@pytest.mark.ranks(3, backends=HOSTS, max_buffered_bytes=0)
def test_a_sendrecv_says_what_became_of_its_other_half(comm):
    if comm.rank == 1:
        comm.send(noise(1, MIB), 0)
        assert [comm.recv(0), comm.recv(0), comm.recv(0)] == ["refused", "late", "closed"]
    elif comm.rank == 2:
        comm.probe(0)
    else:
        with pytest.raises(commlib.MismatchError, match="still waiting.*Its message was sent"):
            comm.sendrecv("refused", 1, 1, out=np.zeros(2))
        with pytest.raises(commlib.CommTimeout, match="was sent. Nothing was received"):
            comm.sendrecv("late", 1, 2, timeout=0.05)
        for _ in range(2):  # first rank 2 closes in mid-call, and then it has closed
            with pytest.raises(commlib.PeerError, match="2 closed.*not sent. Nothing was received"):
                comm.sendrecv(noise(0, MIB), 2, 1)
        assert_same(comm.recv(1), noise(1, MIB))
        with pytest.raises(commlib.PeerError, match="no message will come.*was sent"):
            comm.sendrecv("closed", 1, 2)


@pytest.mark.parametrize("size", [60_000, MIB])
@pytest.mark.ranks(2, backends=HOSTS, max_buffered_bytes=0)
def test_a_stalled_channel_holds_up_no_other_traffic(comm, size):
    x = noise(1, size)
    if comm.rank == 0:
        stalled, flowing = comm.send_channel(1, like=x), comm.send_channel(1, like=x)
        thread = threading.Thread(target=lambda: [stalled.send(x) for _ in range(50)])
        thread.start()
        time.sleep(0.1)
        for _ in range(50):
            flowing.send(x)
        comm.send("plain", 1)
        thread.join()
    else:
        stalled, flowing = comm.recv_channel(0), comm.recv_channel(0)
        assert_same([flowing.recv() for _ in range(50)], [x] * 50)
        assert comm.recv(0) == "plain"
        assert_same([stalled.recv() for _ in range(50)], [x] * 50)


@pytest.mark.ranks(2, backends=HOSTS, timeout=5)
def test_unread_channel_messages_never_hold_up_close(comm):
    for size, count in ((8, 30), (60_000, 30), (MIB, 1)):
        channel = comm.send_channel(1 - comm.rank, like=noise(0, size))
        for _ in range(count):
            channel.send(noise(0, size))
    comm.barrier()
    comm.close()
    assert "closed" in repr(comm)


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_channel_refuses_once_its_peer_has_left_the_group(comm):
    with comm.split(0) as group:
        if comm.rank == 0:
            channel = group.send_channel(1, like=np.ones(2))
            with pytest.raises(commlib.PeerError, match="closed this sub-group"):
                group.recv(1)
            for timeout in (None, 1):
                with pytest.raises(commlib.PeerError, match="closed this sub-group"):
                    channel.send(np.ones(2), timeout=timeout)
        else:
            group.recv_channel(0)


@pytest.mark.ranks(2, backends=HOSTS)
def test_recv_any_finds_its_own_message_once_the_others_have_closed(comm):
    if comm.rank == 0:
        with pytest.raises(commlib.PeerError, match="every other rank has closed"):
            comm.recv_any()
        for message in ("own", noise(0, MIB)):
            comm.isend(message, 0)
            assert_same(comm.recv_any(), (0, message))


@commlib.register
@dataclasses.dataclass
class Batch:
    x: np.ndarray


@pytest.mark.ranks(2, backends=HOSTS)
def test_an_error_in_the_users_out_is_raised_as_itself(comm):
    comm.send(Batch(np.ones(3)), 1 - comm.rank)
    for receive in (comm.recv, lambda *args, out: comm.irecv(*args, out=out).wait()):
        with pytest.raises(AttributeError, match="still waiting"):
            receive(1 - comm.rank, out=Batch.__new__(Batch))
    assert comm.recv(1 - comm.rank).x.all()


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_scalar_in_out_gives_way_to_the_messages(comm):
    peer = 1 - comm.rank
    for wrap in (lambda x: x, lambda x: [x], lambda x: (x,), lambda x: ({"x": x}, np.ones(2))):
        for new, old in itertools.product([5, 2.5, "new", b"new", True, None], [0, 0.5, "", b""]):
            comm.send(wrap(new), peer)
            assert_same(comm.recv(peer, out=wrap(old)), wrap(new))
            comm.send(wrap(new), peer)
            assert_same(comm.irecv(peer, out=wrap(old)).wait(), wrap(new))
            assert_same(comm.sendrecv(wrap(new), peer, peer, out=wrap(old)), wrap(new))


@contextmanager
def memory_limited(room):
    gc.collect()  # or an earlier test's arrays could be freed later, and make more room
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_receiver_without_memory_refuses_or_tells_the_sender(comm):
    big = np.zeros(600 * MIB, np.uint8)
    if comm.rank == 0:
        comm.recv(1)
        comm.send(big, 1)
        with pytest.raises(commlib.PeerError, match="rank 1 failed.*parking.*MemoryError"):
            comm.send(big, 1)
        return
    with memory_limited(300 * MIB):
        request = comm.irecv(0)
        comm.send(None, 0)
        with pytest.raises(MemoryError, match="still waiting"):
            request.wait()
        with pytest.raises(commlib.CommTimeout):
            comm.recv(0, tag=1, timeout=0.1)
        assert comm.recv(0, out=big) is big
        with pytest.raises((MemoryError, commlib.CommError), match="(?i)allocate"):
            comm.recv(0, tag=1)


@pytest.mark.parametrize("method", ["isend", "irecv"])
@pytest.mark.parametrize(
    "shortage",
    [OSError(24, "Too many open files"), MemoryError("of buffers"), commlib.CommError("of slots")],
    ids=["files", "memory", "own-words"],
)
def test_a_transport_that_runs_out_names_it_and_blames_no_peer(monkeypatch, method, shortage):
    def start(job):
        backend = local.start(job)
        call = getattr(backend, method)

        def failing(data, peer, lane):
            if job.rank == 0 and len(data) == MIB:
                raise shortage
            return call(data, peer, lane)

        setattr(backend, method, failing)
        return backend

    started = threading.Barrier(2)  # or rank 1 may hear of the failure while still in `init`

    def work(comm):
        started.wait(30)
        with pytest.raises(commlib.CommError, match=str(shortage.args[-1])) as caught:
            comm.sendrecv(noise(0, MIB), 1 - comm.rank, 1 - comm.rank)
            comm.barrier()
        assert "died" not in str(caught.value)
        assert isinstance(caught.value, commlib.PeerError) == bool(comm.rank)

    monkeypatch.setitem(registry.installed(), "vendor", SimpleNamespace(load=lambda: start))
    run_ranks(work, 2, backend="vendor", deadline=60)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_an_array_that_is_made_ahead_never_shows(comm):
    """A waiting receive makes its array early, if the last two were alike."""
    torch = pytest.importorskip("torch")
    kinds = [((2, 3), "float32"), ((3, 2), "float32"), ((3, 2), "int32"), ((6,), "int32")]
    kinds += [((), "int32"), ((0, 2), "int32")]
    arrays = [
        np.full(shape, 7 * n + i, dtype) for n, (shape, dtype) in enumerate(kinds) for i in range(3)
    ]
    sent = [*arrays, *map(torch.tensor, arrays[::-1]), *map(torch.tensor, arrays[:3])]
    got = []
    for number, message in enumerate(sent):
        if comm.rank == 0:
            comm.recv(1)
            comm.send(message, 1)
            continue
        with torch.inference_mode(number % 2 == 0), pytest.raises(commlib.CommTimeout):
            comm.recv(0, timeout=0)
        comm.send(None, 0)
        with torch.inference_mode(number % 2 == 1):
            got.append(comm.irecv(0).wait() if number % 5 == 0 else comm.recv(0))
        assert not torch.is_tensor(message) or got[-1].is_inference() == number % 2
    for message, each in zip(sent, got):
        assert (type(each), each.dtype, each.shape) == (type(message), message.dtype, message.shape)
        assert (each == message).all()

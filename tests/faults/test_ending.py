"""`abort`, and `close` with a timeout."""

import math
import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import commlib

isolated = {"backends": ["local", "torch"], "on_peer_loss": "isolate"}


def aborted(rank, call, *arguments, **options):
    with pytest.raises(commlib.PeerError, match="aborted: bad batch") as raised:
        call(*arguments, **options)
    assert raised.value.rank == rank


@contextmanager
def frozen(comm, rank):
    """Rank 0 stops that rank's process for the length of the block."""
    pid = comm.all_gather(os.getpid())[rank]
    if comm.rank == rank:
        comm.send("idle", 0)
    if comm.rank == 0:
        comm.recv(rank)
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if comm.rank == 0:
            os.kill(pid, signal.SIGCONT)
    comm.barrier()


@pytest.mark.ranks(3)
def test_abort_fails_every_call_here_and_on_the_peers(comm):
    backwards = comm.split(0, -comm.rank)
    pending = comm.irecv_any(tag=1)
    with pytest.raises(commlib.UsageError, match="reason must be a str"):
        comm.abort(KeyError())
    if comm.rank:
        comm.send("ready", 0)
    else:
        comm.recv(1), comm.recv(2)
        comm.abort("bad batch")
        comm.abort("again")
    aborted(0, pending.wait)
    aborted(0, comm.barrier)
    aborted(2, backwards.send, 1, 0)
    comm.close()
    comm.abort()
    with pytest.raises(commlib.UsageError, match="closed"):
        comm.barrier()


WAITS = {
    "recv": lambda group: group.recv_any(),
    "barrier": lambda group: group.barrier(),
    "iall_reduce": lambda group: commlib.wait_all([group.iall_reduce(1.0) for _ in range(3)]),
}


def check_a_sub_group_goes_alone(comm):
    for wait in WAITS.values():
        group, sibling = comm.split(0, -comm.rank), comm.split(0)
        inner = group.split(0)
        if comm.rank == 0:
            timer = threading.Timer(0.05, group.abort, ["bad batch"])
            timer.start()
            aborted(2, wait, group)
            timer.join()
        else:
            aborted(2, group.recv, 2)
        aborted(2, inner.recv, 2)
        assert comm.all_reduce(1) == sibling.all_reduce(1) == 3 and not comm.lost
        group.close()


@pytest.mark.ranks(3)
def test_aborting_a_sub_group_ends_its_own_sub_groups_and_nothing_else(comm):
    check_a_sub_group_goes_alone(comm)


@pytest.mark.ranks(3, **isolated)
def test_so_it_does_where_losses_are_isolated(comm):
    check_a_sub_group_goes_alone(comm)


@pytest.mark.ranks(3)
def test_abort_frees_peers_that_wait_in_a_collective(comm):
    group = comm.split(0)
    if comm.rank == 1:
        time.sleep(0.05)
        group.abort("bad batch")
    aborted(1, group.all_reduce, np.ones(100_000))
    assert comm.all_reduce(1) == 3


@pytest.mark.ranks(2, max_buffered_bytes=0)
def test_a_transfer_that_cannot_be_stopped_takes_the_parent_along(comm):
    group = comm.split(0)
    if comm.rank == 0:
        comm.recv(1)
        sending = group.isend(np.ones(1_000_000), 1)
        group.abort("bad batch")
        aborted(0, sending.wait)
    else:
        comm.send("ready", 0)
    aborted(0, comm.recv, 1 - comm.rank)


@pytest.mark.ranks(2, backends=["mpi", "torch"])
def test_a_signal_handler_can_abort_the_call_that_it_interrupts(comm):
    group = comm.split(0)
    before = signal.signal(signal.SIGUSR1, lambda *_: group.abort("bad batch"))
    if comm.rank == 0:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    aborted(0, group.recv, 1 - comm.rank, timeout=20)
    signal.signal(signal.SIGUSR1, before)
    assert comm.all_reduce(1) == 2


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("how", ["idle", "sending", "abort"])
@pytest.mark.ranks(2, backends=["torch"])
def test_a_frozen_peer_holds_up_neither_close_nor_abort(comm, how, shared):
    threads = threading.active_count()
    other = commlib.init("torch", shared_memory=shared, timeout=60)
    with frozen(comm, 1):
        if comm.rank == 0:
            start = time.monotonic()
            if how != "idle":
                other.isend(np.ones(5_000_000), 1)
            if how == "abort":
                other.abort("bad batch")
                other.close()
            else:
                with pytest.raises(commlib.CommTimeout, match="close timed out after 0.3 s"):
                    other.close(timeout=0.3)
            assert time.monotonic() - start < 10 and "closed" in repr(other)
            assert threading.active_count() <= threads + 2
    if comm.rank == 1:
        with pytest.raises(commlib.PeerError):
            other.recv(0, tag=1)
        other.close()


@pytest.mark.ranks(3, **isolated, max_buffered_bytes=0)
def test_a_sub_group_that_times_out_in_close_costs_only_the_silent_peer(comm):
    group = comm.split(0)
    comm.barrier()
    if comm.rank == 0:
        group.isend(np.ones(1_000_000), 2)
        with pytest.raises(commlib.CommTimeout, match="close timed out after 0.1 s"):
            group.close(timeout=0.1)
        assert comm.lost == {2}
    if comm.rank == 2:
        with pytest.raises(commlib.PeerError, match="gave up rank 2"):
            comm.recv(0)
    else:
        assert comm.sendrecv(comm.rank, 1 - comm.rank, 1 - comm.rank) == 1 - comm.rank


@pytest.mark.ranks(2)
def test_close_checks_its_timeout_and_delivers_within_it(comm):
    with pytest.raises(commlib.UsageError, match="timeout must be"):
        comm.close(timeout=-1)
    if comm.rank == 0:
        comm.isend(np.arange(1_000_000), 1)
    else:
        assert comm.recv(0)[-1] == 999_999
    comm.close(timeout=math.inf if comm.rank else 30)


@pytest.mark.ranks(2)
def test_a_receive_from_any_rank_names_the_reason_for_an_abort(comm):
    group = comm.split(0)
    if comm.rank == 0:
        group.abort("bad batch")
    else:
        with pytest.raises(commlib.PeerError, match="rank 0 aborted: bad batch"):
            group.recv_any()
    comm.barrier()


@pytest.mark.parametrize("how", ["close", "abort"])
@pytest.mark.ranks(2, max_buffered_bytes=0)
def test_a_sub_group_does_not_wait_for_a_sibling_that_another_thread_closes(comm, how):
    slow, quick = comm.split(0), comm.split(0)
    if comm.rank == 0:
        slow.isend(np.arange(1_000_000), 1)
        closer = threading.Thread(target=slow.close)
        closer.start()
        time.sleep(0.05)
        if how == "abort":
            quick.abort()
        quick.close(timeout=0)
        comm.send("now", 1)
        closer.join()
    else:
        comm.recv(0)
        assert slow.recv(0)[-1] == 999_999
    assert comm.all_reduce(1) == 2


@pytest.mark.parametrize("how", ["timeout", "exception"])
@pytest.mark.ranks(2, backends=["torch"])
def test_a_close_that_waits_on_another_thread_holds_up_no_second_one(comm, how):
    other = commlib.init("torch", timeout=60)
    with frozen(comm, 1):
        if comm.rank == 0:
            closer = threading.Thread(target=other.close)
            closer.start()
            with pytest.raises(commlib.CommError):  # which the other thread's close ends
                other.recv(0)
            start = time.monotonic()
            if how == "timeout":
                with pytest.raises(commlib.CommTimeout, match="close timed out after 0.1 s"):
                    other.close(timeout=0.1)
            else:
                with pytest.raises(KeyError), other:
                    raise KeyError
            closer.join()
            assert time.monotonic() - start < 10
    other.abort()
    other.close()


@pytest.mark.ranks(2, backends=["torch"])
def test_after_abort_close_waits_for_no_frozen_peer_of_a_joined_communicator(comm):
    alone = comm.split(comm.rank)
    if comm.rank == 0:
        with alone.listen("127.0.0.1:0", timeout=60) as listener:
            comm.send(listener.address, 1)
            both = listener.accept()
    else:
        both = alone.connect(comm.recv(0))
    with frozen(comm, 1):
        if comm.rank == 0:
            start = time.monotonic()
            alone.abort()
            alone.close()
            assert time.monotonic() - start < 10 and "closed" in repr(both)

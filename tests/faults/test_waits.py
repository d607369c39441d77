"""Every wait answers Ctrl-C and has a deadline."""

import math
import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import commlib

PROCESSES = ["mpi", "torch"]


@contextmanager
def interrupted():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_ctrl_c_ends_a_receive_and_loses_nothing(comm):
    if comm.rank == 1:
        channel = comm.send_channel(0, like=np.ones(2))
        comm.recv(0)
        channel.send(np.ones(2))
        comm.send("plain", 0)
        comm.send("request", 0, tag=1)
        return
    channel, request = comm.recv_channel(1), comm.irecv(1, tag=1)
    for wait in (
        lambda: comm.recv(1),
        lambda: comm.recv_any(timeout=math.inf),
        lambda: comm.probe(1),
        request.wait,
        lambda: commlib.wait_any([request]),
        channel.recv,
    ):
        with interrupted():
            wait()
    comm.send("go", 1)
    assert (comm.recv(1), request.wait(), channel.recv().sum()) == ("plain", "request", 2)


@pytest.mark.parametrize("call", ["send", "barrier", "close"])
@pytest.mark.ranks(2, backends=PROCESSES, max_buffered_bytes=0)
def test_ctrl_c_in_mid_transfer_fails_the_communicator_everywhere(comm, call):
    if comm.rank == 1:
        with pytest.raises(commlib.PeerError, match="rank 0 .*[iI]nterrupt"):
            comm.recv(0, tag=1)
        return
    big = np.ones(100_000)
    if call == "close":
        comm.isend(big, 1)
    with interrupted():
        getattr(comm, call)(*([big, 1] if call == "send" else []))
    with pytest.raises(commlib.UsageError, match="interrupted|closed"):
        comm.send(1, 1)


@pytest.mark.ranks(2, max_buffered_bytes=0)
def test_a_send_that_times_out_in_mid_transfer_fails_the_communicator(comm):
    if comm.rank == 1:
        with pytest.raises(commlib.PeerError, match="rank 0 failed with CommTimeout"):
            comm.recv(0, tag=1)
        return
    for call in (lambda: comm.send(np.ones(100_000), 1, tag=7, timeout=0.1), comm.barrier):
        with pytest.raises(commlib.CommTimeout, match=r"(?s)rank 0 -> rank 1, tag 7.*max_buffered"):
            call()


@pytest.mark.ranks(2, backends=PROCESSES)
def test_an_abandoned_channel_message_is_never_handed_over(comm):
    big = np.ones(100_000)
    if comm.rank == 0:
        channel = comm.send_channel(1, like=big)
        with interrupted():
            channel.send(big)
        big.fill(2)
    else:
        channel = comm.recv_channel(0)
        with pytest.raises(commlib.PeerError, match="rank 0 .*[iI]nterrupt"):
            comm.recv(0)
    with pytest.raises(commlib.CommError, match="interrupted"):
        channel.recv() if comm.rank else channel.send(big)


@pytest.mark.ranks(4)
def test_a_collectives_timeout_names_the_rank_that_is_elsewhere(comm):
    with pytest.raises(commlib.CommError, match=r"(?s)barrier timed out.*collective: rank 2\."):
        comm.recv(0) if comm.rank == 2 else comm.barrier(timeout=1)


@pytest.mark.ranks(2, backends=["mpi"])
def test_a_wrap_that_one_rank_skips_times_out(comm):
    from mpi4py import MPI

    group = MPI.COMM_WORLD.Dup()
    if comm.rank == 0:
        with pytest.raises(commlib.CommTimeout, match="start-up timed out"):
            commlib.wrap(group, timeout=0.2)
    comm.barrier()
    if comm.rank == 1:
        group.Idup()[1].Wait()  # MPI cannot cancel rank 0's half
    comm.barrier()


@pytest.mark.ranks(2, max_buffered_bytes=0)
def test_a_send_that_a_closing_peer_never_took_is_an_error(comm):
    big = np.ones(100_000)
    if comm.rank == 0:
        request = comm.isend({"big": big}, 1, tag=1)
        for call in (lambda: comm.send(big, 1), request.wait):
            with pytest.raises(commlib.PeerError, match="not received, as rank 1 closed"):
                call()
    else:
        comm.probe(0)


@pytest.mark.parametrize("length", [3, 100_000])
@pytest.mark.ranks(2, backends=["local", *PROCESSES])
def test_a_wrong_tag_shows_even_if_the_sender_has_closed(comm, length):
    if comm.rank == 0:
        return comm.send({"hidden": np.ones(length, np.float32)}, 1, tag=5)
    listed = rf'Arrived but unclaimed:\n  from rank 0, tag 5: \["hidden"\] float32\[{length}\]'
    for receive in (lambda: comm.recv(0, tag=6), lambda: comm.probe(0), comm.recv_any):
        with pytest.raises(commlib.PeerError, match=f"(?s)no message will come.*{listed}"):
            receive()
    assert comm.recv(0, tag=5)["hidden"].sum() == length
    with pytest.raises(commlib.PeerError, match="as rank 0 closed$"):
        comm.recv(0, tag=5)

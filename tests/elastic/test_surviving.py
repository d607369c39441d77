"""on_peer_loss="isolate", and shrink."""

import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import jobs
import numpy as np
import pytest

import commlib

HERE = Path(__file__).parent
isolated = {"backends": ["local", "torch"], "on_peer_loss": "isolate"}
isolated_gpus = isolated | {"backends": ["nccl"], "host_backend": "torch"}


def crash(comm):
    comm.__exit__(KeyError, KeyError("the cause"), None)


def blames(rank, call, *arguments, **options):
    with pytest.raises(commlib.PeerError, match="the cause") as raised:
        call(*arguments, **options)
    assert raised.value.rank == rank


@pytest.mark.job
def test_kills_and_stops_at_random_moments():
    count = 100 if os.environ.get("SOAK") else 9
    result = jobs.run([jobs.WARM, HERE / "chaos.py", 0, count], deadline=60 + 20 * count)
    assert result.code == 0 and "all well" in result.output, result.output


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.ranks(4, **isolated)
def test_only_what_needs_a_lost_rank_fails(comm, victim):
    rest, backwards = comm.split(comm.rank != victim), comm.split(0, -comm.rank)
    pending = comm.irecv_any(tag=9)
    if comm.rank == victim:
        for rank in range(4):
            comm.send("last words", rank, tag=1)
    comm.barrier()
    if comm.rank == victim:
        return crash(comm)
    blames(victim, pending.wait)
    blames(victim, comm.recv, victim)
    blames(victim, comm.send, 1, victim)
    blames(victim, comm.barrier)
    blames(3 - victim, backwards.all_reduce, np.ones(500_000))
    blames(3 - victim, backwards.recv_any)
    assert (comm.lost, backwards.lost, rest.lost) == ({victim}, {3 - victim}, set())
    assert comm.recv(victim, tag=1) == "last words"
    assert (rest.all_reduce(np.ones(500_000)) == 3).all()
    survivors = [rank for rank in range(4) if rank != victim]
    comm.send(np.ones(100_000), survivors[rest.rank - 1])
    assert comm.recv_any()[0] == survivors[(rest.rank + 1) % 3]
    shrunk = comm.shrink()
    assert shrunk.all_gather(comm.rank) == shrunk.previous_ranks == survivors
    assert (shrunk.backend, shrunk.local_rank) == (comm.backend, comm.local_rank)
    comm.close()
    assert "closed" in repr(shrunk)


@pytest.mark.ranks(3, **isolated, max_buffered_bytes=0)
def test_transfers_that_a_loss_cuts_short_fail_and_the_rest_keep_their_order(comm):
    big = np.ones(100_000)
    requests = [comm.isend(big, 2) for _ in range(20 * (comm.rank == 0))]
    if comm.rank == 2:
        for message in ("whole", big, "behind it"):
            comm.isend(message, 1)
    comm.barrier()
    if comm.rank == 2:
        return crash(comm)
    blames(2, comm.recv, 2, tag=5)
    for request in requests:
        blames(2, request.wait)
    if comm.rank == 1:
        assert comm.recv(2) == "whole"
        blames(2, comm.recv, 2)
    assert comm.sendrecv(big, 1 - comm.rank, 1 - comm.rank).all()


@pytest.mark.ranks(2, backends=["local"], on_peer_loss="isolate")
def test_a_send_that_is_the_first_to_find_its_peer_gone_fails(comm):
    def refuse(*_):
        raise ConnectionError("the cause")

    comm.barrier()
    if comm.rank == 0:
        mailbox = comm._view.engine.backend._mailboxes[1]
        sends, mailbox.sends = mailbox.sends, SimpleNamespace(setdefault=refuse)
        blames(1, comm.send, "small", 1, timeout=5)
        mailbox.sends = sends
    else:
        time.sleep(0.5)
        crash(comm)


@pytest.mark.ranks(3, **isolated)
def test_shrink_after_a_timeout_keeps_a_late_rank_or_leaves_it_out(comm):
    if comm.rank < 2:
        with pytest.raises(commlib.CommError, match="all_reduce timed out"):
            comm.all_reduce(np.ones(100_000), timeout=0.2)
        comm.send("now", 2)
    else:
        comm.recv(0), comm.recv(1)
    same = comm.shrink()
    assert same.all_gather(comm.rank) == [0, 1, 2] and not comm.lost
    if comm.rank < 2:
        assert same.shrink(timeout=1).all_gather(comm.rank) == [0, 1]
        assert same.lost == comm.lost == {2}
        return
    while len(same.lost) < 2:
        time.sleep(0.01)
    with pytest.raises(commlib.PeerError, match="left out|are left"):
        same.shrink()
    with pytest.raises(commlib.PeerError, match="shrink left it out"):
        same.recv(0)


@pytest.mark.ranks(4, **isolated)
def test_half_goes_on_only_if_it_asks_to(comm):
    comm.barrier()
    if comm.rank % 2 == 0:
        return comm.close() if comm.rank else crash(comm)
    with pytest.raises(commlib.PeerError, match="min_size is 3"):
        comm.shrink()
    with pytest.raises(commlib.UsageError, match="min_size must be from 1 to 4"):
        comm.shrink(min_size=0)
    assert comm.shrink(min_size=2).all_gather(comm.rank) == [1, 3] and comm.lost == {0}


@pytest.mark.ranks(3)
def test_by_default_a_loss_fails_everything_and_names_the_rank(comm):
    backwards = comm.split(0, -comm.rank)
    with pytest.raises(commlib.UsageError, match='on_peer_loss="isolate"'):
        comm.shrink()
    if comm.rank == 0:
        comm.recv(1), comm.recv(2)
        return crash(comm)
    comm.send("ready", 0)
    blames(2, backwards.recv, 0)
    blames(0, comm.send, 1, 1)
    assert comm.lost == {0}


@pytest.mark.ranks(2, backends=["mpi"])
def test_mpi_cannot_isolate(comm):
    for options in ({"backend": "mpi"}, {"backend": "nccl", "host_backend": "mpi"}):
        with pytest.raises(commlib.ConfigError, match="which 'mpi' cannot"):
            commlib.init(on_peer_loss="isolate", **options)


@pytest.mark.gpu
@pytest.mark.ranks(3, **isolated_gpus)
def test_a_loss_fails_every_gpu_transfer_until_shrink(comm):
    import cupy

    x, peer = cupy.ones(100_000), 1 - comm.rank
    assert comm.all_reduce(x).get()[0] == 3
    unclaimed = comm.isend(x, peer, tag=3) if comm.rank < 2 else None
    comm.barrier()
    if comm.rank == 2:
        return crash(comm)
    blames(2, comm.recv, 2)
    blames(2, comm.send, x, peer)
    blames(2, comm.recv, peer, tag=3)
    assert unclaimed is not None and comm.sendrecv("host", peer, peer) == "host"
    shrunk = comm.shrink()
    assert shrunk.device == comm.device
    assert shrunk.all_reduce(x).get()[0] == 2 and shrunk.sendrecv(x, peer, peer).get().all()


RECEIVES = {
    "recv": lambda comm, x: comm.recv(1),
    "recv into out": lambda comm, x: comm.recv(1, out=x),
    "recv_any": lambda comm, x: comm.recv_any(),
    "irecv": lambda comm, x: comm.irecv(1).wait(),
    "irecv into out": lambda comm, x: comm.irecv(1, out=x).wait(),
    "sendrecv": lambda comm, x: comm.sendrecv("host", 1, 1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("how", RECEIVES)
@pytest.mark.ranks(3, **isolated_gpus, max_buffered_bytes=100_000)
def test_a_gpu_message_that_a_loss_cut_off_does_not_fail_its_receiver(comm, how):
    import cupy

    x = cupy.ones(100_000)  # too large to be parked
    unclaimed = comm.isend(x, 0) if comm.rank == 1 else None
    comm.barrier()
    if comm.rank == 2:
        return crash(comm)
    blames(2, comm.recv, 2)
    if unclaimed is None:
        blames(2, RECEIVES[how], comm, x)
    assert comm.shrink().all_reduce(cupy.ones(4)).get().tolist() == [2] * 4


WAITS = {
    "send": lambda comm, x: comm.send(x, 1),
    "isend": lambda comm, x: comm.isend(x, 1).wait(),
    "sendrecv": lambda comm, x: comm.sendrecv(x, 1, 1),
    "all_reduce": lambda comm, x: comm.all_reduce(x),
    "broadcast": lambda comm, x: comm.broadcast(x),
    "reshard": lambda comm, x: comm.reshard({"x": x}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("how", WAITS)
@pytest.mark.ranks(3, **isolated_gpus, max_buffered_bytes=100_000)
def test_a_loss_ends_a_waiting_gpu_call_and_its_rank_can_shrink(comm, how):
    import cupy

    comm.barrier()
    if comm.rank == 2:
        time.sleep(0.3)
        return crash(comm)
    if comm.rank == 0:
        blames(2, WAITS[how], comm, cupy.ones(100_000))
    else:
        blames(2, comm.recv, 2)
    assert comm.shrink().all_reduce(cupy.ones(4)).get().tolist() == [2] * 4


@pytest.mark.job
def test_keep_going_leaves_the_survivors_running(tmp_path):
    source = """
        import time, commlib
        comm = commlib.init(on_peer_loss="isolate")
        1 / comm.rank
        comm = comm.shrink()
        time.sleep(5)
        print("left:", comm.all_reduce(1))
    """
    command = [jobs.WARM, "-m", "commlib", "run", "-n3", "--keep-going"]
    result = jobs.run([*command, jobs.script(tmp_path, source)])
    assert result.code == 1 and result.output.count("left: 2") == 2, result.output
    assert "rank 0 failed first" in result.output


def run_example(ranks, name, *arguments):
    command = [jobs.WARM, "-m", "commlib", "run", "-n", ranks, "--keep-going"]
    return jobs.start([*command, jobs.ROOT / "examples" / name, *arguments])


@pytest.mark.job
def test_training_loses_rank_0_and_takes_a_replacement():
    output = jobs.finish(run_example(4, "elastic_training.py", "--victim", 0)).output
    assert re.findall(r"(\d) ranks at step", output) == ["4", "3", "4"], output
    assert float(re.search(r"4 ranks end with equal weights, (\S+) from", output)[1]) < 1e-6


@pytest.mark.job
def test_a_learner_outlives_an_actor():
    job = run_example(3, "learner_actors.py", "--isolate", "--updates", 1000)
    found = next(
        filter(None, (re.search(r"Actor 1 is process (\d+)", line) for line in job.stdout))
    )
    os.kill(int(found[1]), signal.SIGKILL)
    output = jobs.finish(job).output
    assert "Actor 1 is lost" in output and "at last; the best is 6" in output, output

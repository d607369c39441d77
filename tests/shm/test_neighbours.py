"""Ranks that share memory: what it costs them, and what one that stops or forks can do."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import commlib
from commlib.cli.checkup import neighbours_of
from commlib.testing.conformance.samples import MIB

PROCESSES = ["mpi", "torch"]


def segments():
    """Gives the bytes of each segment that this process has open, by name."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if (name := os.readlink(path)).startswith("/memfd:commlib"):
                sizes[name] = path.stat().st_blocks * 512
    return sizes


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def sharing(comm):
    pair = commlib.init(comm.backend, timeout=30)
    for _ in range(100):  # until each has answered the other's hello
        if all(pair.all_gather(neighbours_of(pair).is_shared_with(1 - comm.rank))):
            return pair
    raise AssertionError(neighbours_of(pair).describe())


def stop_once(pid, has_begun):
    while not has_begun():
        time.sleep(0.0001)
    os.kill(pid, signal.SIGSTOP)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_stopped_sender_writes_nothing_once_its_receiver_has_given_up(comm):
    pid, big = comm.all_gather(os.getpid())[1], np.ones(128 * MIB, np.uint8)
    for _ in range(3):
        with suppress(commlib.CommError), sharing(comm) as pair:
            if comm.rank:
                pair.send(big, 0)
            else:
                big.fill(0)
                has_ended = threading.Event()  # on a busy machine, before any byte has come
                begun = [pid, lambda ended=has_ended: big[-1] or big[0] or ended.is_set()]
                (stopper := threading.Thread(target=stop_once, args=begun)).start()
                try:
                    pair.probe(1)
                    assert pair.recv(1, out=big, timeout=0.5).all()
                finally:
                    has_ended.set()
                    stopper.join()
                    big.fill(7)
                    os.kill(pid, signal.SIGCONT)
        comm.barrier()
        assert (big == (1 if comm.rank else 7)).all()


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_stopped_receiver_takes_nothing_that_its_sender_wrote_after_giving_up(comm):
    pid, big = comm.all_gather(os.getpid())[1], np.ones(128 * MIB, np.uint8)
    for _ in range(3):
        big.fill(1 - comm.rank)
        with suppress(commlib.CommError), sharing(comm) as pair:
            if comm.rank:
                threading.Thread(target=stop_once, args=[pid, lambda: big[0]]).start()
                assert (pair.recv(0, out=big) == 1).all()
            else:
                try:
                    pair.send(big, 1, timeout=0.5)
                finally:
                    big.fill(2)
                    while not is_stopped(pid):
                        time.sleep(0.001)
                    os.kill(pid, signal.SIGCONT)
        comm.barrier()


@pytest.mark.ranks(8, backends=["mpi"])
def test_memory_grows_with_the_peers_in_contact_and_goes_at_close(comm):
    for _ in range(2):  # so that `comm` has all of its own segments
        comm.all_to_all([None] * 8)
    before, x = segments(), np.ones(MIB, np.uint8)

    def total():
        own = {name: size for name, size in segments().items() if name not in before}
        return sum({k: v for each in comm.all_gather(own) for k, v in each.items()}.values())

    with commlib.init("mpi") as other:
        few = total()
        assert all(part.all() for part in other.all_to_all([x] * 8))
        other.barrier()
        assert few < total() < 32e6
    assert segments().keys() == before.keys()


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_forked_child_leaves_the_parents_link_alone(comm):
    peer, x = 1 - comm.rank, np.arange(MIB)
    request = comm.isend(x, peer)
    if not (child := os.fork()):
        try:
            comm.close()
            comm.recv(peer)
        except commlib.UsageError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (comm.recv(peer) == x).all() and (comm.all_reduce(x) == 2 * x).all()
    request.wait()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.ranks(3, 4, backends=PROCESSES)
def test_every_rank_gets_the_same_bits_whichever_way_a_reduction_goes(comm, dtype):
    for count in (1, 256, 5000, 40_000, 1_500_000):
        rngs = [np.random.default_rng([count, rank]) for rank in range(comm.world_size)]
        parts = [rng.normal(size=count).astype(dtype) for rng in rngs]
        total = comm.all_reduce(parts[comm.rank])
        assert len({each.tobytes() for each in comm.all_gather(total)}) == 1
        assert np.allclose(total, np.sum(parts, 0, float), atol=20 * np.finfo(dtype).eps)


@pytest.mark.ranks(2, backends=["mpi"])
def test_the_programs_own_mpi_transfers_go_on_while_it_waits_in_commlib(comm):
    from mpi4py import MPI

    x = np.full((MIB, 2), comm.rank)
    strided = MPI.INT64_T.Create_vector(MIB, 1, 2).Commit()  # which its sender must pack
    if comm.rank:
        request = MPI.COMM_WORLD.Isend([x, 1, strided], 0)
        comm.barrier()
        request.Wait()
    else:
        MPI.COMM_WORLD.Recv([x, 1, strided], 1)
        comm.barrier()
    assert x[:, 0].all()

"""Traffic that would deadlock on NCCL if transfers were launched in the order of the calls."""

import random
import time

import pytest
from devices import DIRECT, LARGE, busy, cp, forbid, late, same, values

import commlib

pytestmark = pytest.mark.gpu


def random_traffic(comm, seed, count=40, blocking=True):
    """Every rank sends all its messages first, and receives in a shuffled order."""
    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
    ranks = range(comm.world_size)
    plan = [
        (tag, shared.choice(ranks), shared.choice(ranks), shared.choice([1, 300, LARGE, 150_000]))
        for tag in range(count)
    ]
    sends = []
    for tag, src, dst, length in plan:
        if src == comm.rank:
            busy(own.choice([0, 0, 0.003]))
            send = comm.send if blocking and own.random() < 0.5 else comm.isend
            sends.append(send([cp.asarray(values(tag, length)), tag], dst, tag=tag))
    coming = [message for message in plan if message[2] == comm.rank]
    own.shuffle(coming)
    arrivals = []
    for tag, src, _, length in coming:
        time.sleep(own.choice([0, 0, 0.004]))
        out = own.choice([None, [cp.zeros(length, "f4"), None]])
        arrivals.append(own.choice([comm.recv, comm.irecv])(src, tag=tag, out=out))
    for arrival, (tag, _, _, length) in zip(arrivals, coming):
        array, number = arrival if isinstance(arrival, list) else arrival.wait()
        same(array, values(tag, length))
        assert number == tag
    commlib.wait_all(filter(None, sends))


@pytest.mark.ranks(3, 4, backends=DIRECT, deadline=120)
def test_random_traffic(comm):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    with forbid("cold"):  # the warm-up has made every connection
        comm.send(late(values(comm.rank)), after)
        same(comm.recv(before), values(before))
        random_traffic(comm, 1)
        total = comm.all_reduce(late(values(0)), check=False)  # so that transfers are gated
        random_traffic(comm, 2)
    same(total, values(0) * comm.world_size)


@pytest.mark.ranks(3, 4, backends=DIRECT, deadline=120)
def test_random_traffic_on_cold_connections(request, monkeypatch):
    monkeypatch.setattr("commlib.gpu.trial.Trial._warm", lambda *_: None)
    with commlib.init(request.getfixturevalue("_commlib_world").backend, timeout=60) as comm:
        random_traffic(comm, 3)


@pytest.mark.ranks(3, backends=DIRECT, deadline=120, max_buffered_bytes=100_000)
def test_a_receiver_over_its_budget_holds_no_one_else_up(comm):
    if comm.rank == 0:
        declined = comm.isend(cp.asarray(values(0, 150_000)), 1)
        comm.send(cp.asarray(values(1)), 2)
        comm.recv(2)
        assert not declined.done()
        comm.send(None, 1, tag=1)
        declined.wait()
    elif comm.rank == 1:
        comm.recv(0, tag=1)
        same(comm.recv(0), values(0, 150_000))
    else:
        same(comm.recv(0), values(1))
        comm.send(None, 0)
    comm.barrier()
    random_traffic(comm, 4, blocking=False)


@pytest.mark.parametrize("call", ["channel", "all_reduce", "checked all_reduce"])
@pytest.mark.ranks(3, backends=DIRECT, deadline=60, timeout=20)
def test_a_message_behind_an_unfinished_call_blocks_no_other(comm, call):
    """Rank 0's message waits for the call, and rank 1's part in the call waits for rank 2's."""
    x = cp.asarray(values(0))
    if call == "channel":
        rx = comm.recv_channel(1) if comm.rank == 0 else None
        tx = comm.send_channel(0, like=x) if comm.rank == 1 else None
        join = [lambda x: rx.recv(), lambda x: tx.send(x), lambda x: None][comm.rank]
    else:
        pair = comm.split(comm.rank // 2)
        pair.all_reduce(x).get()

        def join(x):
            return pair.all_reduce(x, check=call != "all_reduce")

    comm.barrier()
    if comm.rank == 0:
        comm.send(join(x), 1)
        comm.send(None, 2)
    elif comm.rank == 1:
        join(comm.recv(2))
        same(comm.recv(0), values(0) * (1 if call == "channel" else 2))
    else:
        if call != "checked all_reduce":
            comm.recv(0)
            time.sleep(0.05)  # rank 1 parks rank 0's message meanwhile
        comm.send(x, 1)
        if call == "checked all_reduce":
            comm.recv(0)
    comm.barrier()

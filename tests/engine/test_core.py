"""The protocol alone, under seeded schedules: reordering, cancellation, closing and failure."""

import os

import pytest
from simulator import Simulator, number_of

from commlib.core import state
from commlib.wire.frames import FIRST_CHANNEL_TAG

SEEDS = range(20_000 if os.environ.get("SOAK") else 150)
TAGS = [0, 0, 1, FIRST_CHANNEL_TAG, FIRST_CHANNEL_TAG + 1]


def traffic(sim, count, closes=0.0):
    rng, size = sim.random, len(sim.nodes)
    for _ in range(count):
        sim.run_some(rng.choice([0, 0, 1, 3, 10]))
        node, choice = rng.choice(sim.nodes), rng.random()
        if not (groups := sim.open_groups(node)):
            continue
        group, tag = rng.choice(groups), rng.choice(TAGS)
        if rng.random() < closes:
            sim.close(node, group)
        elif choice < 0.45:
            for _ in range(rng.choice([1, 1, 1, 1, 1, 12])):
                sim.send(node, group, rng.randrange(size), tag)
        elif choice < 0.85:
            src = None if tag < 2 and rng.random() < 0.3 else rng.randrange(size)
            sim.receive(node, group, src, tag, refuses=rng.random() < 0.15)
        elif choice < 0.95 and node.sends + node.receives:
            sim.cancel(node, rng.choice((node.sends + node.receives)[-6:] + node.sends[-3:]))
        elif node.receives and node.receives[-1].group in groups:
            sim.put_back(node, node.receives[-1])


def received(sim):
    """The numbers of the messages that were handed over, each of which must be whole."""
    numbers = []
    for node in sim.nodes:
        for receive in node.receives:
            if receive.state is state.DONE:
                message, send = receive.message, sim.sent[number_of(receive.message)]
                parts = ["gpu"] * (send.slot is not None) + ["host"] * bool(send.host_bytes)
                assert sorted(message.room or []) == parts
                assert (send.key, send.peer.rank) == (receive.key, node.rank)
                numbers.append(send.number)
    assert len(numbers) == len(set(numbers))
    return set(numbers)


def close_all(sim):
    for node in sim.random.sample(sim.nodes, len(sim.nodes)):
        sim.close(node, node.groups[0])
        sim.run_some(sim.random.choice([0, 5, 50]))
    sim.settle()
    for node in sim.nodes:
        assert node.core.failure is None and len(node.closed) == 2
        assert all(request.finished for request in node.sends + node.receives)
        others = [peer for peer in node.core.peers.values() if peer.rank != node.rank]
        assert [peer.state for peer in others] == [state.CLOSED] * (len(sim.nodes) - 1)
        assert not (node.outgoing or node.launches or any(node.incoming.values()))
    assert not any(any(lane) for lane in sim.lanes.values()), "the transport still holds transfers"


def each_seed(scenario):
    for seed in SEEDS:
        try:
            scenario(Simulator(seed))
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise


def test_every_message_that_was_not_cancelled_arrives_once_and_in_order():
    def scenario(sim):
        traffic(sim, 60)
        for node in sim.nodes:
            for receive in node.receives:
                sim.cancel(node, receive)
        sim.settle()
        taken = received(sim)
        for number, send in sim.sent.items():
            if send.state is not state.CANCELLED and number not in taken:
                node = sim.nodes[send.peer.rank]
                src = next(each.rank for each in sim.nodes if send in each.sends)
                sim.receive(node, node.groups[bool(send.group.id)], src, send.tag)
        sim.settle()
        wanted = {n for n, send in sim.sent.items() if send.state is not state.CANCELLED}
        assert received(sim) == wanted
        assert all(sim.sent[number].state is state.DONE for number in wanted)
        for node in sim.nodes:
            loans = sum(
                flow.advance
                for peer in node.core.peers.values()
                for flow in (peer.flow, *peer.channel_flows.values())
            )
            assert node.core.budget.used == loans and not node.core.budget.held
        close_all(sim)

    each_seed(scenario)


def test_ranks_and_sub_groups_close_at_any_moment():
    def scenario(sim):
        traffic(sim, 60, closes=0.06)
        close_all(sim)
        assert all(sim.sent[number].state is state.DONE for number in received(sim))
        for node in sim.nodes:
            assert set(node.core.departures.closing) == {0} and not node.core.departures.notices

    each_seed(scenario)


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_every_rank_learns_the_cause_of_a_failure(fault):
    def scenario(sim):
        traffic(sim, sim.random.randrange(40))
        culprit = sim.random.choice(sim.nodes)
        getattr(sim, fault)(culprit)
        traffic(sim, 10)
        sim.settle()
        received(sim)
        cause = "the cause" if fault == "fail" else f"rank {culprit.rank} died"
        assert all(cause in str(node.core.failure) for node in sim.nodes if not node.dead)

    each_seed(scenario)


def test_an_illegal_move_raises():
    request, peer = state.Request(state.Group(0, (0,), 0), 0), state.Peer(1)
    request.move(state.TRANSFERRING)
    peer.move(state.CLOSING)
    for record, move in ((request, state.CANCELLED), (peer, state.OPEN)):
        with pytest.raises(state.IllegalMove, match=f"to {move}"):
            record.move(move)

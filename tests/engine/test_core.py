"""The kernel's protocol under seeded schedules: reordering, cancelling, closing and failure."""

import os
from collections import Counter

import pytest
from simulator import Simulator

from commlib._kernel import State
from commlib.errors import PeerError
from commlib.wire.frames import FIRST_CHANNEL_TAG

SEEDS = range(int(os.environ.get("SEEDS", 20_000 if os.environ.get("SOAK") else 100)))
TAGS = [0, 0, 0, 1, FIRST_CHANNEL_TAG, FIRST_CHANNEL_TAG + 1]


def operations(records):
    return [each.operation for each in records]


def traffic(sim, count, closes=0.0):
    rng, size = sim.random, len(sim.nodes)
    for _ in range(count):
        sim.run_some(rng.choice([0, 0, 1, 3, 10, 25]))
        node, choice = rng.choice(sim.nodes), rng.random()
        if not (groups := sim.open_groups(node)):
            continue
        group, tag, peer = rng.choice(groups), rng.choice(TAGS), rng.randrange(size)
        if rng.random() < closes:
            sim.close(node, group)
        elif choice < 0.33:
            for _ in range(rng.choice([1, 1, 1, 1, 1, 1, 3, 3, 20])):
                sim.send(node, group, peer, tag)
        elif choice < 0.73:
            routes = [key for key, line in sim.unclaimed.items() if line and key[1] == node.rank]
            if routes and rng.random() < 0.7:
                peer, _, group_id, tag = rng.choice(routes)
                group = next((each for each in groups if each.id == group_id), group)
            for _ in range(rng.choice([1, 1, 1, 4])):
                src = None if tag < 2 and rng.random() < 0.3 else peer
                sim.receive(node, group, src, tag, fussy=rng.random() < 0.25)
        elif choice < 0.83 and node.sends + node.receives:
            sim.cancel(node, rng.choice(node.receives[-5:] + node.sends[-4:]).operation)
        elif choice < 0.99:
            claimed = [each.operation for each in node.receives if each.sent is not None]
            for receive in rng.sample(claimed, min(len(claimed), rng.choice([1, 3]))):
                if receive.group in groups:
                    sim.put_back(node, receive)
        else:
            sim.refuse_copies()


def receive_the_rest(sim, nodes):
    """Every message between these ranks arrives, unless its send was cancelled."""
    for node in nodes:
        for receive in operations(node.receives):
            sim.cancel(node, receive)
    sim.settle()
    ranks = {node.rank for node in nodes}
    for (src, dst, group, tag), line in list(sim.unclaimed.items()):
        for _ in range(len(line) if {src, dst} <= ranks else 0):
            sim.receive(sim.nodes[dst], sim.nodes[dst].groups[bool(group)], src, tag)
    sim.settle()
    between = {sent for sent in sim.sent if set(sent.route[:2]) <= ranks}
    wanted = {sent for sent in between if sent.operation.state != State.CANCELLED}
    if len(nodes) < len(sim.nodes):  # no GPU transfer works after a loss
        between = wanted = {sent for sent in wanted if not sent.on_gpu}
    assert sim.received() & between == wanted
    assert all(sent.operation.state == State.DONE for sent in wanted)


def close_all(sim, nodes):
    for node in sim.random.sample(nodes, len(nodes)):
        sim.close(node, node.groups[0])
        sim.run_some(sim.random.choice([0, 5, 50]))
    sim.settle()
    for node in nodes:
        assert node.engine.failure is None and len(node.closed) == 2 and node.gone
        assert all(each.finished for each in operations(node.sends + node.receives))
        others = [node.engine.peers[each.rank] for each in nodes if each is not node]
        assert all(peer.state == State.CLOSED for peer in others)
        routes = [route for peer in others for route in (peer.backend, peer.ring) if route]
        assert not node.gpu.launches and not any(r.outgoing or r.incoming for r in routes)
    assert sim.network.dead or sim.network.is_empty(), "the transport still holds transfers"


def each_seed(scenario, **options):
    """Gives a count of the situations that were reached."""
    seen = Counter()
    for seed in SEEDS:
        try:
            scenario(sim := Simulator(seed, **options))
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
        seen += sim.seen
    return seen


def test_every_message_that_was_not_cancelled_arrives_once_and_in_order():
    def scenario(sim):
        traffic(sim, 60)
        receive_the_rest(sim, sim.nodes)
        for node in sim.nodes:
            engine = node.engine
            assert engine.buffered == node.loans()
            assert not (engine.held or engine.senders or engine.unfinished or engine.deferred)
        close_all(sim, sim.nodes)

    seen = each_seed(scenario)
    ways = ["copied", "refused", "other", "parked", "claimed", "gpu", "loan"]
    assert all(seen[way] > 5 for way in [*ways, "put back whole", "put back arriving"]), seen


def test_ranks_and_sub_groups_close_at_any_moment():
    def scenario(sim):
        traffic(sim, 60, closes=0.06)
        close_all(sim, sim.nodes)
        assert all(sent.operation.state == State.DONE for sent in sim.received())
        for node in sim.nodes:
            assert set(node.engine.closing) == {0} and not node.engine.notices

    each_seed(scenario)


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_every_rank_learns_the_cause_of_a_failure(fault):
    def scenario(sim):
        traffic(sim, sim.random.randrange(40))
        culprit = sim.random.choice(sim.nodes)
        getattr(sim, fault)(culprit)
        traffic(sim, 10)
        sim.notice_deaths()
        sim.settle()
        sim.received()
        cause = "the cause" if fault == "fail" else f"rank {culprit.rank} died"
        assert all(cause in str(node.engine.failure) for node in sim.nodes if not node.gone)

    each_seed(scenario, watches=fault == "kill")


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_isolating_a_lost_peer_ends_what_needs_it_and_nothing_else(fault):
    def scenario(sim):
        traffic(sim, sim.random.randrange(50))
        culprit = sim.random.choice(sim.nodes)
        survivors = [node for node in sim.nodes if node is not culprit]
        getattr(sim, fault)(culprit)
        traffic(sim, 10)
        sim.notice_deaths()
        traffic(sim, 10)
        sim.settle()
        for node in survivors:
            assert node.engine.failure is None and node.engine.lost == {culprit.rank}
            for each in operations(node.sends + node.receives):
                assert each.finished or each.peer is None or each.peer.rank != culprit.rank
                if isinstance(each.error, PeerError) and each.error.rank is not None:
                    assert each.group.members[each.error.rank] == culprit.rank
        receive_the_rest(sim, survivors)
        sim.network.dead.add(culprit.rank)
        close_all(sim, survivors)

    each_seed(scenario, isolates=True)


def test_an_illegal_move_raises():
    sim = Simulator(0, isolates=True)
    node = sim.nodes[0]
    sim.receive(node, node.groups[0], 1, 0)
    with pytest.raises(AssertionError, match=f"from state {State.POSTED} to state {State.POSTED}"):
        node.receives[0].operation.post()
    engine = sim.nodes[1].engine
    engine.lose(engine.peer(0))
    with pytest.raises(AssertionError, match=f"from state {State.LOST} to state {State.LOST}"):
        engine.lose(engine.peer(0))

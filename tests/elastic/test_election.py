"""The survivors' election alone. A seed picks each step, and who dies, stops or is cut off when."""

import os
import random
from collections import defaultdict, deque

import pytest

from commlib.peers.election import Election

TIMEOUT = 8


def simulate(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 6)
    ranks = [Election(rank, size, size // 2 + 1, TIMEOUT, 0) for rank in range(size)]
    wires, built, building = defaultdict(deque), defaultdict(set), {}
    dead, asleep_until, now = set(), {}, 0
    faults = {rng.randrange(12 * size * size): rng.choice("ddsc") for _ in range(rng.randrange(4))}
    happened = []

    def awake(rank):
        return rank not in dead and asleep_until.get(rank, 0) <= now

    for step in range(100_000):
        victim, other = rng.randrange(size), rng.randrange(size)
        if step in faults:
            happened.append(faults[step])
        if faults.get(step) == "d":
            dead.add(victim)  # with part of its outbox unsent
        elif faults.get(step) == "s":
            asleep_until[victim] = now + rng.choice([3, 12, 40])
        elif faults.get(step) == "c" and victim != other:
            ranks[victim].suspect(other)
        live = [rank for rank in range(size) if awake(rank)]
        moves = [("send", r) for r in live if ranks[r].outbox]
        moves += [("hear", pair) for pair, wire in wires.items() if wire and pair[1] in live]
        busy = [r for r in live if not ranks[r].is_over]
        moves += [("invite", r) for r in busy if ranks[r].needs_place]
        moves += [("begin", r) for r in busy if ranks[r].invited]
        moves += [
            ("build", r)
            for r, roster in building.items()
            if r in busy and all(awake(m) or m in dead for m in roster.members)
        ]
        if not moves:
            if all(election.is_over for r, election in enumerate(ranks) if r not in dead):
                return ranks, dead, built, happened
            now += 1
            for rank in busy:
                ranks[rank].suspect(*[each for each in dead if rng.random() < 0.5])
                ranks[rank].tick(now)
            continue
        match rng.choice(moves):
            case "send", rank:
                target, vote = ranks[rank].outbox.pop(0)
                wires[rank, target].append(vote)
            case "hear", (source, rank):
                ranks[rank].hear(source, wires[source, rank].popleft())
            case "invite", rank:
                ranks[rank].invite("host", step)
            case "begin", rank:
                building[rank], ranks[rank].invited = ranks[rank].invited, None
            case "build", rank:
                roster = building.pop(rank)
                fails = dead.intersection(roster.members) and rng.random() < 0.7
                if fails:  # which is also how a transport shows a death
                    ranks[rank].suspect(*dead)
                else:
                    built[roster].add(rank)
                ranks[rank].built(roster, "a member has gone" if fails else None)
    pytest.fail(f"seed {seed} never ends")


@pytest.mark.parametrize("block", range(100 if os.environ.get("SOAK") else 4))
def test_every_decision_is_the_same_and_all_its_members_have_built_it(block):
    for seed in range(500 * block, 500 * block + 500):
        ranks, dead, built, faults = simulate(seed)
        decisions = {election.decided for election in ranks} - {None}
        assert len(decisions) <= 1, seed
        for roster in decisions:
            assert built[roster] == set(roster.members) and 2 * len(built[roster]) > len(ranks), (
                seed
            )
        survivors = set(range(len(ranks))) - dead
        if set(faults) <= {"d"} and 2 * len(survivors) > len(ranks):
            assert all(survivors <= set(ranks[rank].decided.members) for rank in survivors), seed

"""A learner sends its weights in place to actors, and takes rollouts from whichever is ready.

    commlib run -n 3 --keep-going examples/learner_actors.py --isolate
    commlib run -n 3 examples/learner_actors.py

Rank 0 learns, by REINFORCE, to walk to the end of a corridor. The other ranks do the walking.
Their rollouts differ in length, and a slow actor holds nobody up.
With --isolate, neither does a dead one: try `kill -9` on an actor.
"""

import argparse
import os
import sys
from collections import Counter
from contextlib import suppress

import torch
from torch import nn

import commlib

LEARNER = 0
CORRIDOR, PATIENCE = 6, 40  # the shortest walk, and the longest


def new_policy(device):
    """From a place in the corridor to the logits of a step back and a step ahead."""
    return nn.Sequential(nn.Embedding(CORRIDOR, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)


@torch.no_grad()
def walk(policy, generator, device):
    ahead = policy(torch.arange(CORRIDOR, device=device)).softmax(-1)[:, 1].tolist()
    place, places, actions = 0, [], []
    while place < CORRIDOR and len(places) < PATIENCE:
        places.append(place)
        actions.append(int(torch.rand((), generator=generator) < ahead[place]))
        place = max(0, place + 2 * actions[-1] - 1)
    return {"places": torch.tensor(places), "actions": torch.tensor(actions)}


class Learner:
    def __init__(self, policy):
        self.policy = policy
        self.optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
        self.usual_length = PATIENCE

    def update(self, rollout):
        """Makes a walk likelier if it was shorter than usual."""
        length = len(rollout["places"])
        surprise = nn.functional.cross_entropy(self.policy(rollout["places"]), rollout["actions"])
        loss = surprise * (self.usual_length - length) / PATIENCE
        self.usual_length += 0.2 * (length - self.usual_length)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def learn(comm, policy, updates):
    """Gives (actor, the rollout's length, loss) for each update."""
    learner, history = Learner(policy), []
    weights = policy.state_dict()  # views of the parameters, so always the latest
    actors = set(range(1, comm.world_size))

    def tell(actor, go_on):
        with suppress(commlib.PeerError):  # `recv_any` reports the loss too
            comm.send(go_on, dst=actor)
            if go_on:
                comm.send(weights, dst=actor)

    for actor in actors:
        tell(actor, True)
    while actors:
        try:
            actor, rollout = comm.recv_any(device=comm.device)
        except commlib.PeerError as error:
            if error.rank not in actors or (actors == {error.rank} and len(history) < updates):
                raise
            print(f"Actor {error.rank} is lost; going on without it.")
            actors.remove(error.rank)
            continue
        go_on = len(history) < updates  # each actor ends with a spare rollout
        if go_on:
            history.append((actor, len(rollout["places"]), learner.update(rollout)))
        else:
            actors.discard(actor)
        tell(actor, go_on)
    return history


def act(comm, policy):
    print(f"Actor {comm.rank} is process {os.getpid()}.", flush=True)
    generator = torch.Generator().manual_seed(comm.rank)
    while comm.recv(src=LEARNER):
        comm.recv(src=LEARNER, out=policy.state_dict())  # straight into the parameters
        comm.send(walk(policy, generator, comm.device), dst=LEARNER)


def main(comm, updates):
    if comm.world_size < 2 or updates < 1:
        return "This needs at least one update, and a learner and an actor: use `commlib run -n 3`."
    torch.manual_seed(comm.rank)
    policy = new_policy(comm.device)
    if comm.rank != LEARNER:
        return act(comm, policy)
    actors, lengths, _ = zip(*learn(comm, policy, updates))
    early, late = (sum(some) / len(some) for some in (lengths[:10], lengths[-10:]))
    print(f"Rollouts by actor: {dict(sorted(Counter(actors).items()))}")
    print(f"A walk took {early:.1f} steps at first and {late:.1f} at last; the best is {CORRIDOR}.")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--config", help="a TOML, JSON or YAML file of commlib's options")
    parser.add_argument("--isolate", action="store_true", help="outlive lost actors")
    args = parser.parse_args()
    with commlib.init(config=args.config, on_peer_loss="isolate" if args.isolate else None) as comm:
        problem = main(comm, args.updates)
    sys.exit(problem)

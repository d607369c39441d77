"""A learner sends its weights in place to actors, and takes rollouts from whichever is ready.

    mpirun -n 3 python examples/learner_actors.py

Rank 0 learns, by REINFORCE, to walk to the end of a corridor. The other ranks do the walking.
Their rollouts differ in length, and a slow actor holds nobody up.
"""

import argparse
import sys
from collections import Counter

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
    for actor in range(1, comm.world_size):
        comm.send(True, dst=actor)  # whether to go on
        comm.send(weights, dst=actor)
    for update in range(updates + comm.world_size - 1):  # each actor ends with a spare rollout
        actor, rollout = comm.recv_any(device=comm.device)
        comm.send(update < updates, dst=actor)
        if update < updates:
            history.append((actor, len(rollout["places"]), learner.update(rollout)))
            comm.send(weights, dst=actor)
    return history


def act(comm, policy):
    generator = torch.Generator().manual_seed(comm.rank)
    while comm.recv(src=LEARNER):
        comm.recv(src=LEARNER, out=policy.state_dict())  # straight into the parameters
        comm.send(walk(policy, generator, comm.device), dst=LEARNER)


def main(comm, updates):
    if comm.world_size < 2 or updates < 1:
        return "This needs at least one update, and a learner and an actor: run it under mpirun."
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
    args = parser.parse_args()
    with commlib.init(config=args.config) as comm:
        problem = main(comm, args.updates)
    sys.exit(problem)

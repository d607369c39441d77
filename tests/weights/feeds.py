"""What the tests of the feed share: jobs of one rank in this process, and trees of known bits."""

import time
from contextlib import ExitStack, contextmanager

import numpy as np

import commlib
from commlib import weights

LOOPBACK = "127.0.0.1:0"


class Jobs:
    """Makes publishers and subscribers, each a job of its own."""

    def __init__(self, stack):
        self._stack = stack

    def comm(self):
        return self._stack.enter_context(commlib.init("local", timeout=30, device="cpu"))

    def publisher(self, address=LOOPBACK, **options):
        return self._stack.enter_context(weights.Publisher(self.comm(), address, **options))

    def subscriber(self, publisher, **options):
        address = getattr(publisher, "address", publisher)
        return self._stack.enter_context(weights.Subscriber(self.comm(), address, **options))


@contextmanager
def jobs_in_this_process():
    with ExitStack() as stack:
        yield Jobs(stack)


@contextmanager
def two_jobs(comm, trainers, **options):
    """Splits the ranks. Gives this rank's job, the trainer's publisher, and its address."""
    with ExitStack() as stack:
        own, publisher = stack.enter_context(comm.split(int(comm.rank >= trainers))), None
        if comm.rank < trainers:
            publisher = stack.enter_context(weights.Publisher(own, LOOPBACK, **options))
        yield own, publisher, comm.broadcast(None if comm.rank else publisher.address)
        comm.barrier()


def until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.005)
    return result


def model(version, length=300_000, share=0.01):
    """Gives a version's weights, which differ from any other's in about twice this share."""
    tree = {}
    for seed, (name, size) in enumerate([("large", length), ("small", 100), ("last", length // 3)]):
        tree[name] = np.random.default_rng(seed).integers(0, 2**16, size, np.uint16)
        tree[name][np.random.default_rng([seed, version]).random(size) < share] += 1
        tree[name][0] = version
    return tree


def blank(tree):
    return {name: np.zeros_like(array) for name, array in tree.items()}


def equal(tree, other):
    return tree.keys() == other.keys() and all(np.array_equal(tree[k], other[k]) for k in tree)

"""A pytest plug-in that hands each test a joined or a shrunk communicator, as REGROUP says."""

import os

import pytest

import commlib


def joined(comm):
    if comm.world_size == 1:
        return comm
    half = comm.split(comm.rank > 0)
    listener = half.listen("127.0.0.1:0") if comm.rank == 0 else None
    address = comm.broadcast(listener and listener.address)
    return half.connect(address) if comm.rank else listener.accept()


@pytest.fixture
def comm(_commlib_world):
    shrinks, world = os.environ["REGROUP"] == "shrunk", _commlib_world
    policy = "isolate" if shrinks else "fail"
    with commlib.init(world.backend, on_peer_loss=policy, **world.options) as parent:
        yield parent.shrink() if shrinks else joined(parent)

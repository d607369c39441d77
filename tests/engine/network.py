"""A made-up transport and GPU for engines in one thread. Nothing moves until it is told to."""

import os
from collections import defaultdict, deque
from functools import partial

import numpy as np

from commlib._kernel import RING_BYTES, Neighbour, Region, Ring
from commlib.peers.gpu_order import Slot
from commlib.protocol import ANY_SOURCE

FRAME_LANE, HELLO_LANE = 0, 1


class Transfer:
    def __init__(self, backend, peer, data, watches=False):
        self.backend, self.peer, self.data, self.watches = backend, peer, data, watches
        self.ended = False

    def done(self):
        # The engine asks about a watching receive by the real clock, which no seed could repeat.
        if not self.ended and not self.watches and self.peer in self.backend.unreachable:
            raise ConnectionError("reset")
        return self.ended


class Backend:
    def __init__(self, network, rank, size, pull_from):
        self.network, self.rank, self.world_size, self.pull_from = network, rank, size, pull_from
        self.unreachable, self.greeted_by = set(), set()

    def isend(self, data, dst, lane):
        assert dst != self.rank and len(data)
        transfer = Transfer(self, dst, bytes(data) if self.network.eager else data)
        transfer.ended = self.network.eager
        self.network.sends[self.rank, dst, lane].append(transfer)
        return transfer

    def irecv(self, into, src, lane):
        transfer = Transfer(self, src, into, lane == HELLO_LANE and src in self.greeted_by)
        self.network.receives[src, self.rank, lane].append(transfer)
        return transfer

    def idle(self, seconds):
        raise AssertionError("nothing may wait here")


class Network:
    """An `eager` one buffers every send by itself."""

    def __init__(self, eager):
        self.eager, self.dead = eager, set()
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)  # by (src, dst, lane)

    def moves(self):
        moves = []
        for (src, dst, lane), sends in self.sends.items():
            if sends and src not in self.dead and dst not in self.dead:
                receives = self.receives[src, dst, lane] or self.receives[ANY_SOURCE, dst, lane]
                moves += [partial(self.move, sends, receives, lane)] * bool(receives)
        return moves

    def move(self, sends, receives, lane):
        send, receive = sends.popleft(), receives.popleft()
        assert lane <= HELLO_LANE or len(receive.data) == len(send.data), "payloads were mixed up"
        receive.data[: len(send.data)] = send.data
        send.ended = receive.ended = True
        send.data = receive.data = None
        if lane == HELLO_LANE:
            receive.backend.greeted_by.add(send.backend.rank)

    def is_empty(self):
        """True if it holds no send, and no receive of a payload."""
        posted = [line for (*_, lane), line in self.receives.items() if lane > HELLO_LANE]
        return not any(self.sends.values()) and not any(posted)


class SharedMemory:
    """The rings between two engines. Copies are refused while the proof is not 1."""

    def __init__(self):
        self.regions = [Region(-1, 0, RING_BYTES) for _ in range(2)]
        self.proof = np.ones(1, np.uint64)

    def ring(self, side):
        neighbour = Neighbour(os.getpid(), self.proof.ctypes.data, 1, -1)
        return Ring(self.regions[side], self.regions[1 - side], Region(-1, 0, 4096), neighbour)


class Gpu:
    """Runs its transfers one after another, as NCCL does."""

    def __init__(self):
        self.launches = deque()

    def make_room(self, room, sizes, destination, early):
        room.slot = Slot(False, sum(sizes))

    def launch(self, slot):
        self.launches.append(slot)

    def peers_in_use(self):
        return {slot.peer.rank for slot in self.launches}

    def is_busy(self):
        return False

    def is_quiet(self, link):
        return not self.launches

    def abort(self, error):
        self.launches.clear()

    def check_delivered(self):
        pass

    def receive_streams(self, choice, name, early_out):
        return None

"""A real engine as rank 0, whose rank 1 is a mock that says whatever bytes a test gives it."""

import struct
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

from commlib._kernel import RING_BYTES, Receive, Region, Ring
from commlib.runtime.engine import Engine
from commlib.runtime.guard import guarded
from commlib.runtime.view import GroupView
from commlib.wire import frames

# As docs/wire-format.md says.
HEAD = struct.Struct("<QBBHIQQ")  # length, kind, flags, lanes, credit, group, tag
MESSAGE, NOTE, CONTROL, LONG, PIECE, CREDIT, ASK, LOAN, PULL, SEAL = range(1, 11)
TAKEN, WANTED, ATTACHED, SWITCH = range(11, 15)
FRAME_LANE, HELLO_LANE, PULL_LANE = range(3)
WRITTEN_AT, PREVIEW_AT, RECORDS_AT, RING = 128, 136, 4096, 384 << 10
DISTANCE_AT = 2048

LIMIT = 1 << 20
PAYLOAD = np.random.default_rng(0).bytes(2 * LIMIT)


def signal(kind, value=0, data=b"", group=0):
    return HEAD.pack(40 + len(data), kind, 0, 0, 0, group, 0) + struct.pack("<Q", value) + data


class MockPeer:
    """It is the engine's backend too. Every payload on that is the start of PAYLOAD."""

    rank, world_size = 0, 2

    def __init__(self):
        self.said, self.coming, self.written = defaultdict(deque), None, 0
        self.engine = engine = Engine(self, 60, LIMIT, LIMIT)
        engine.gpu = SimpleNamespace(abort=id, peers_in_use=set)
        self.group, self.peer = GroupView(engine, 0, (0, 1)), engine.contact(1)
        self.said[HELLO_LANE].append(frames.hello(1, None))
        engine.step(True)

    def isend(self, data, dst, lane):
        return SimpleNamespace(done=lambda: True)

    def irecv(self, into, src, lane):
        def done():
            if lane <= HELLO_LANE and not self.said[lane]:
                return False
            data = PAYLOAD[: len(into)] if lane > HELLO_LANE else self.said[lane].popleft()
            into[: len(data)] = data
            return True

        return SimpleNamespace(done=done)

    def share_memory(self, neighbour):
        """Moves both directions to rings, which `going` and `coming` then show as bytes."""
        going, coming = Region(-1, 0, RING_BYTES), Region(-1, 0, RING_BYTES)
        self.engine.attach(self.peer, Ring(going, coming, Region(-1, 0, 4096), neighbour))
        self.say(signal(ATTACHED))
        self.say(signal(SWITCH))
        self.engine.step(True)
        self.going, self.coming = going.memory(), coming.memory()

    def say(self, frame):
        if self.coming is None:
            self.said[FRAME_LANE].append(frame)
            return
        at = RECORDS_AT + self.written % RING
        self.coming[at : at + len(frame)] = frame
        self.written += -(-len(frame) // 64) * 64
        struct.pack_into("<Q", self.coming, WRITTEN_AT, self.written)

    def post(self, out=None, needs_python=False):
        receive = Receive(self.group, "recv", self.peer, 0, False)
        receive.out, receive.needs_python = out, needs_python
        guarded(receive.start)
        return receive

"""Both ends of a link in one process, in any order of steps, and with garbage in the ring."""

import os
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest

import commlib

if commlib.compiled.IN_USE != "compiled":
    pytest.skip("needs the compiled engine", allow_module_level=True)

from commlib.shm import native
from commlib.shm.copying import Process
from commlib.shm.link import Link
from commlib.shm.ring import BELL_BYTES, RING_BYTES, Bell

SIZES = [1, 23, 24, 25, 8191, 16_384, 100_000, 600_000, 3_000_000]
PROOF = memoryview(bytearray(b"a proof!")).cast("Q")


@pytest.fixture
def pair(tmp_path):
    def make(may_copy):
        forth, back = (native.Region(-1, 0, RING_BYTES) for _ in range(2))
        bell = Bell(native.Region(-1, 0, BELL_BYTES))
        own = Process(os.getpid(), native.address_of(PROOF), PROOF[0] + (not may_copy), file)
        ends = Link(own, forth, back, bell, bell), Link(own, back, forth, bell, bell)
        return SimpleNamespace(sender=ends[0], receiver=ends[1], ring=forth)

    with open(tmp_path / "lock", "wb") as file:
        yield make


@pytest.mark.parametrize("may_copy", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_frames_and_payloads_arrive_whole_and_in_order(pair, seed, may_copy):
    rng, link = random.Random(seed), pair(may_copy)
    frames = [rng.randbytes(rng.choice(SIZES)) for _ in range(30)]
    payloads = [(rng.randbytes(rng.choice(SIZES)), rng.randrange(3)) for _ in range(30)]
    buffers = [(memoryview(bytearray(len(data))), lane) for data, lane in payloads]
    unsent, unoffered, unposted, got = frames[::-1], payloads[::-1], buffers[::-1], []
    for _ in range(3000):
        match rng.randrange(5):
            case 0 if unsent:
                link.sender.send_frame(bytearray(unsent.pop()))
            case 1 if unoffered:
                link.sender.offer(*unoffered.pop())
            case 2 if unposted:
                link.receiver.irecv(*unposted.pop())
            case 3:
                link.sender.poll()
            case 4:
                link.receiver.poll()
                if link.receiver.frame is not None:
                    got.append(link.receiver.frame)
                    link.receiver.frame = None
    assert got == frames and buffers == payloads
    assert not (link.sender.has_unsent() or link.receiver.has_work())


def test_garbage_in_the_ring_raises_or_stays_inside_its_buffer(pair):
    rng = random.Random(0)
    for _ in range(2000):
        link, memory = pair(False), bytearray(300)
        link.sender.send_frame(bytearray(20))
        link.sender.offer(b"x" * 100, 0)
        link.receiver.irecv(memoryview(memory)[100:200], 0)
        for _ in range(4):
            word = rng.choice([0, 1, 2, 3, 4, 5, 19, 101, 1 << 19, 1 << 62, 2**64 - 1])
            link.ring.store(64 * rng.randrange(3) + 8 * rng.randrange(5), word)
            with suppress(ValueError, KeyError, OverflowError, MemoryError):
                link.receiver.poll()
                link.receiver.frame = None
                link.sender.poll()
        assert not any(memory[:100] + memory[200:])

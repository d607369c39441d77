"""Rings driven step by step: in any order, and with garbage in them. scripts/fuzz runs this too."""

import os
import random
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from engine import mock_peer as wire
from engine.network import Backend, Gpu, Network, SharedMemory
from test_wire import frame_of

import commlib
from commlib._kernel import Neighbour, Receive, Send, State
from commlib.runtime.engine import Engine
from commlib.runtime.guard import guarded
from commlib.runtime.view import GroupView

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")

ROUNDS = int(os.environ.get("FUZZ_INPUTS", 5000)) // 5
SIZES = [1, 23, 24, 25, 8191, 16_384, 100_000, 131_030, 600_000, 3_000_000]


def sharing_groups(may_copy):
    network, memory = Network(eager=True), SharedMemory()
    memory.proof[0] = may_copy
    engines = [Engine(Backend(network, rank, 2, 1 << 40), 60, 1 << 30, 0) for rank in range(2)]
    groups = [GroupView(engine, 0, (0, 1)) for engine in engines]
    for rank, engine in enumerate(engines):
        engine.gpu = Gpu()
        engine.attach(engine.contact(1 - rank), memory.ring(rank))
    for engine in engines * 5:
        engine.step(True)
        for move in network.moves():
            move()
    return groups, memory


@pytest.mark.parametrize("may_copy", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_frames_and_payloads_arrive_whole_and_in_order(seed, may_copy):
    """The backend moves nothing here, so only the rings can have carried them."""
    rng, ((sender, receiver), _memory) = random.Random(seed), sharing_groups(may_copy)
    data = [rng.randbytes(rng.choice(SIZES)) for _ in range(60)]
    messages = [rng.choice([each, np.frombuffer(each, np.uint8)]) for each in data]
    tags, sends, receives = [rng.randrange(3) for _ in data], [], []
    while len(receives) < 60 or not all(each.finished for each in sends + receives):
        match rng.randrange(4):
            case 0 if len(sends) < 60:
                sends.append(Send(sender, "send", sender.engine.peer(1), tags[len(sends)], False))
                sends[-1].submit(messages[len(sends) - 1], 1 << 30)
            case 1 if len(receives) < 60:
                peer, tag = receiver.engine.peer(0), tags[len(receives)]
                receives.append(Receive(receiver, "recv", peer, tag, False))
                receives[-1].post()
            case _:
                rng.choice([sender, receiver]).engine.step(True)
        assert sender.engine.failure is receiver.engine.failure is None
        assert sender.engine.polls < 100_000, "they are stuck"
    assert [bytes(receive.deliver(False)) for receive in receives] == data
    assert not (sender.engine.is_moving() or receiver.engine.is_moving())


def test_values_for_a_far_reader_arrive_whole_at_any_length_and_address():
    (sender, receiver), memory = sharing_groups(True)
    rng = random.Random(0)
    data = np.frombuffer(rng.randbytes(70_000), np.uint8)
    for start in range(130):
        sizes = rng.choice([8192, 16_384, 32_768, 65_400]) + rng.randrange(130), 8192 + start
        message = [data[start : start + size] for size in sizes]
        struct.pack_into("<Q", memory.regions[0].memory(), wire.DISTANCE_AT, 1)
        sender.engine.step(True)  # which reads the credit that has come back
        Send(sender, "send", sender.engine.peer(1), 0, False).submit(message, 1 << 30)
        receive = Receive(receiver, "recv", receiver.engine.peer(0), 0, False)
        receive.post()
        assert list(map(bytes, guarded(receive.wait, 30))) == list(map(bytes, message))


def warm_up(mock, array):
    for _ in range(2):
        receive = mock.post()
        mock.say(frame_of(array))
        mock.engine.step(True)
        assert np.array_equal(receive.deliver(False), array)


@pytest.mark.parametrize("then", ["kept", "withdrawn", "replaced", "moved", "reshaped"])
def test_values_that_were_copied_early_count_only_if_their_preview_stands(then):
    """The frame differs from its preview, as no true one would, to show which of them was read."""
    mock, (old, early, late) = wire.MockPeer(), (np.full(40_000, n, np.uint8) for n in (1, 2, 3))
    mock.share_memory(None)
    warm_up(mock, old)
    receive, frame, at = mock.post(), frame_of(early), wire.RECORDS_AT + mock.written
    mock.coming[at : at + len(frame)] = frame
    preview = 1 << 40 | (at + frame.index(early.tobytes())) << 20 | 16_384
    struct.pack_into("<Q", mock.coming, wire.PREVIEW_AT, preview)
    mock.engine.step(True)
    preview = {"withdrawn": 0, "replaced": preview + (1 << 40)}.get(then, preview)
    struct.pack_into("<Q", mock.coming, wire.PREVIEW_AT, preview)
    message = {"moved": [late], "reshaped": late.view(np.int8)}.get(then, late)
    mock.say(frame_of(message))
    late[: 16_384 * (then == "kept")] = 2
    assert np.array_equal(guarded(receive.wait, 30), message)


@pytest.fixture
def process():
    """Gives the id of an idle process, and where it has a megabyte of ones, to be its memory."""
    source = """if True:
        import ctypes, sys
        memory = ctypes.create_string_buffer(bytes([1]) * 2**20)
        print(ctypes.addressof(memory), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", source], **pipes) as child:
        yield child.pid, int(child.stdout.readline())
        child.kill()


LARGE, MARGIN, ONES = 200_000, 4096, 0x0101010101010101
CLAIMS = [256 + 8 * word for word in (0, 1, 2, 3, 4, 16, 17)]


def truthful_frames(address):
    """Lists what a peer could say in good faith, though not in any order."""
    offers = [bytearray(frame_of(np.ones(LARGE, np.uint8))) for _ in range(2)]
    for serial, offer in enumerate(offers, 1):
        struct.pack_into("<QQ", offer, len(offer) - 48, address, serial)
    long = frame_of([b"long" * 100, np.ones(3)])
    return [
        *offers * 3,
        *map(frame_of, [np.ones(100, np.uint8), {"x": [1, "two"]}, bytes(100_000)]),
        *(wire.signal(wire.LONG, len(long), piece) for piece in (long[:200], long[200:])),
        *(wire.signal(wire.PIECE, 1, bytes([1]) * size) for size in (1, 100_000, 100_000)),
        *(wire.signal(kind, 1) for kind in range(wire.CREDIT, wire.SWITCH + 1)),
        wire.signal(wire.NOTE, 1),
    ]


def test_no_state_of_a_peers_ring_crashes_a_rank_or_gets_past_out(process):
    (pid, address), seen = process, Counter()
    frames, sent = truthful_frames(address + 4096), np.ones(LARGE, np.uint8)
    words = [0, 1, 2, 3, 4, 5, 19, 31, 40, 64, 101, 0xFFFF, 1 << 17, (1 << 17) + 1, 1 << 19]
    words += [LARGE, 1 << 32, (1 << 32) + 2, 1 << 62, 1 << 63, 2**64 - 1, address + 4096]

    def disturb(rng, mock, engine):
        match rng.randrange(8):
            case 0 | 1:
                mock.say(rng.choice(frames))
            case 2:
                frame = bytearray(rng.choice(frames))
                at = rng.choice([8 * rng.randrange(5), len(frame) - 8 * rng.randrange(1, 8)])
                struct.pack_into("<Q", frame, max(at, 0), rng.choice(words))
                frame[rng.randrange(min(len(frame), 99))] ^= rng.choice([0, 0, 1, 2, 4, 128])
                mock.say(frame)
            case 3:  # a frame that the rank may be reading already
                at = wire.RECORDS_AT + rng.randrange(mock.written + 64) % wire.RING
                struct.pack_into("<Q", mock.coming, at & -rng.choice([1, 64]), rng.choice(words))
            case 4:  # how far a ring has been read, or who copies what
                memory, at = rng.choice([mock.going] * 9 + [mock.coming]), rng.choice([0, *CLAIMS])
                struct.pack_into("<Q", memory, at, rng.choice(words))
            case 5:  # it invites the rank to write
                claims = [rng.choice([1, 2, 3, 0xFFFF]), 1, 0, address + 4096, address + 4096]
                claims[rng.randrange(5)] = rng.choice(words)
                struct.pack_into("<5Q", mock.going, 256, *claims)
            case 6 if engine.failure is None:
                message = rng.choice([sent, sent[:60_000], bytes(150_000)])
                Send(mock.group, "send", mock.peer, 0, False).submit(message, wire.LIMIT)
            case 7 if rng.random() < 0.1:  # how far the peer has written
                count = rng.choice([*words, mock.written + 64, max(mock.written - 64, 0)])
                struct.pack_into("<Q", mock.coming, wire.WRITTEN_AT, count)
            case 7:
                place, length = (rng.choice([*words, 0xFFFFF]) & 0xFFFFF for _ in range(2))
                struct.pack_into("<Q", mock.coming, wire.PREVIEW_AT, place << 20 | length)

    for seed in range(ROUNDS):
        rng, mock = random.Random(seed), wire.MockPeer()
        engine, memory = mock.engine, np.zeros(LARGE + 2 * MARGIN, np.uint8)
        mock.share_memory(Neighbour(pid, address, ONES + (rng.random() < 0.3), -1))
        if seed % 3 == 0:  # so that a receive makes its array ahead
            warm_up(mock, np.ones(40_000, np.uint8))
        receives = [mock.post(memory[MARGIN:-MARGIN]), mock.post()][: rng.randrange(3)]
        Send(mock.group, "send", mock.peer, 0, False).submit(sent, wire.LIMIT)
        try:
            for _ in range(rng.choice([10, 30, 30])):
                disturb(rng, mock, engine)
                engine.clock_offset += 0.01
                engine.step(True)
            for receive in receives:
                if receive.state == State.DONE:
                    receive.deliver(False)
                    seen["delivered"] += 1
            assert isinstance(engine.failure, commlib.ProtocolError | None), engine.failure
            assert not (memory[:MARGIN].any() or memory[-MARGIN:].any()) and sent.all()
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
        seen["refused" if engine.failure else "survived"] += 1
    assert min(seen[way] for way in ("delivered", "refused", "survived")) > ROUNDS / 100, seen

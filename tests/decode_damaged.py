"""decode_damaged.py COUNT gives that many seeded, damaged frames to both decoders, and compares."""

import copy
import random
import struct
import sys
from collections import Counter

import numpy as np
import torch
from engine.mock_peer import SEAL, MockPeer, signal
from test_wire import MESSAGES, frame_of

from commlib._kernel import State

sys.modules["jax"] = None  # a damaged frame may name it, and it is slow to import
PLAIN = [
    *(7, b"bytes"),
    {"a": 1, "b": -2.5, "c": [None, True, "é", b"\0", -(2**40)], ("c", 0): ()},
    [torch.arange(6, dtype=torch.int16).reshape(2, 3), np.zeros((0, 3)), torch.ones(())],
    {"large": (large := np.ones(70_000, np.uint8)), "tied": large, "t": torch.ones(20_000)},
    (np.ones(3), [np.ones(66_000, np.int8), np.ones((2, 33_000), np.int8)]),
]


def described(obj):
    if isinstance(obj, torch.Tensor):
        return obj.dtype, obj.shape, bytes(obj.reshape(-1).view(torch.uint8).numpy())
    if isinstance(obj, np.ndarray):
        return obj.dtype, obj.shape, obj.tobytes()
    if isinstance(obj, dict):
        return type(obj), [(repr(key), described(value)) for key, value in obj.items()]
    if isinstance(obj, list | tuple):
        return type(obj), [described(item) for item in obj]
    return sorted(map(repr, obj)) if isinstance(obj, set | frozenset) else repr(obj)


def outcome(frame, out, needs_python, is_early):
    """Gives (which decoder took the message, the message or the kind of refusal, `out`)."""
    mock, out = MockPeer(), copy.deepcopy(out)
    mock.say(frame)
    mock.say(signal(SEAL, 1))
    if is_early:  # it then lies in a buffer of its own length, where a sanitizer sees any overrun
        mock.engine.step(True)
    receive = mock.post(out, needs_python)
    for _ in range(3):
        mock.engine.step(True)
    if receive.state == State.DONE:
        value = receive.deliver(False)
    assert not mock.engine.is_torn
    if receive.state != State.DONE:
        return "neither", type(mock.engine.failure or receive.error), None
    return "trees" if receive.needs_python else "kernel", described(value), described(out)


def damaged(rng, frame):
    data = bytearray(frame)
    for _ in range(rng.randrange(4)):
        at = rng.randrange(32, len(data))
        data[at] = rng.choice([0, 1, 127, 128, 255, rng.randrange(17), rng.randrange(256)])
        if rng.random() < 0.2:
            data[at] = rng.choice(frame[32:])
    if rng.random() < 0.05:
        del data[rng.randrange(32, len(data)) :]
    struct.pack_into("<Q", data, 0, len(data))
    return bytes(data)


def main(count):
    rng, takers, seeds = random.Random(0), Counter(), MESSAGES + 8 * PLAIN
    frames = list(map(frame_of, seeds))
    for _ in range(count):
        pick = rng.randrange(len(seeds))
        frame, out = damaged(rng, frames[pick]), rng.choice([None, seeds[pick]])
        is_early = rng.random() < 0.7
        ours, theirs = (outcome(frame, out, flag, is_early) for flag in (False, True))
        takers[ours[0]] += 1
        if ours[1:] != theirs[1:]:
            takers["differ"] += 1
            print(f"{frame[32:]!r}, out={out is not None}: {ours!r:.300} but {theirs!r:.300}")
    print(takers["kernel"], takers["trees"], takers["neither"])
    sys.exit(takers["differ"] > 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))

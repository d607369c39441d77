"""decode_damaged.py COUNT prints what the decoder makes of that many seeded, damaged frames."""

import random
import sys
import zlib

import numpy as np
from test_wire import NOTHING, SEEDS, decode


def described(obj):
    if isinstance(obj, np.ndarray):
        return obj.dtype, obj.shape, obj.tobytes()
    if isinstance(obj, dict):
        return [(repr(key), described(value)) for key, value in obj.items()]
    if isinstance(obj, list | tuple):
        return type(obj), [described(item) for item in obj]
    return sorted(map(repr, obj)) if isinstance(obj, set | frozenset) else repr(obj)


rng = random.Random(0)
small = [seed for seed in SEEDS if seed[0] != 2]  # the payloads of the others would be undefined
for _ in range(int(sys.argv[1])):
    data = bytearray(rng.choice(small))
    for _ in range(rng.randrange(4)):
        data[rng.randrange(1, len(data))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
    message = decode(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)
    print("refused" if message is NOTHING else zlib.crc32(repr(described(message)).encode()))

"""The feed's time and memory at ten times the tensors, with both jobs in this process.

python benchmarks/weights_growth.py
"""

import time
import tracemalloc

import numpy as np

import commlib
from commlib import weights

COUNTS, LENGTH = (1_000, 10_000), 4096


def measure(count, watches_memory):
    """Gives the seconds for the first version, a later one and a stream, and the peak of memory."""
    tree = {f"layers.{n}.weight": np.full(LENGTH, n, np.uint16) for n in range(count)}
    out, seconds = {name: np.zeros_like(array) for name, array in tree.items()}, []
    with (
        commlib.init("local") as trainer,
        commlib.init("local") as server,
        weights.Publisher(trainer, "127.0.0.1:0") as publisher,
        weights.Subscriber(server, publisher.address, out=out) as subscriber,
        weights.Subscriber(server, publisher.address) as streamer,
    ):
        while len(publisher.subscribers()) < 2:
            time.sleep(0.01)
        if watches_memory:
            tracemalloc.start()
        for version in range(2 if watches_memory else 5):
            for array in tree.values():
                array[version::200] += 1
            start = time.perf_counter()
            subscriber.update(at_least=publisher.publish(tree))
            seconds.append(time.perf_counter() - start)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.perf_counter()
        assert sum(1 for _ in streamer.stream(at_least=0)) == count
        streamed = time.perf_counter() - start
    assert all(np.array_equal(out[name], tree[name]) for name in tree)
    return seconds[0], min(seconds[1:]), streamed, peak


def main():
    columns = [(*measure(count, False)[:3], measure(count, True)[3]) for count in COUNTS]
    names = ["the first version, ms", "a later one, ms", "a first stream, ms", "memory, MiB"]
    print(f"| tensors | {COUNTS[0]:,} | {COUNTS[1]:,} | ratio |\n{'|---' * 4}|")
    for name, scale, few, many in zip(names, [1e3, 1e3, 1e3, 2**-20], *columns):
        print(f"| {name} | {few * scale:.0f} | {many * scale:.0f} | {many / few:.1f} |")


if __name__ == "__main__":
    main()

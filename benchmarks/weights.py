"""The feed's times and memory beside its peers, on SmolLM2-135M in bfloat16.

python benchmarks/weights.py

It needs root, `ip` and `tc`. The trainer is this process, in one network namespace. The servers are
forks in another, and obey it through pipes. Each job has one rank and one torch thread. A case and
its peer take turns, and each figure is a median.
"""

import argparse
import copy
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import time
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import torch
from hosts import ADDRESSES, two_hosts
from weights_model import Training

import commlib
from commlib import weights

OPTIONS = {"secret": "benchmark", "shared_memory": False}
SERVERS, ROUNDS, MIB = 8, 9, 1 << 20


def enter(host):
    with open(f"/run/netns/{host}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise OSError(f"cannot enter the namespace {host}")


@contextmanager
def limited(host, rate):
    tc = ["tc", "-n", host, "qdisc"]
    limit = f"add dev cable root tbf rate {rate} burst 256kb latency 50ms"
    subprocess.run([*tc, *limit.split()], check=True)
    yield
    subprocess.run([*tc, "del", "dev", "cable", "root"], check=True)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def resident(which="VmRSS"):
    return 1024 * int(re.search(rf"{which}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def start_watching_memory():
    """Gives a function for the most that this process has grown since."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    return lambda: resident("VmHWM") - before


def tensors(model):
    return [each.detach() for each in model.parameters()]


def plain_copy(sources, targets):
    for source, target in zip(sources, targets):
        target.copy_(source)


def checksum(model):
    return [zlib.crc32(each.bfloat16().view(torch.int16).numpy()) for each in tensors(model)]


class Server:
    """Runs in a fork. Each method is a command."""

    def __init__(self, model):
        self.comm, self.model, self.spare = commlib.init("local"), model, None

    def subscribe(self, address, has_out=True):
        for each in tensors(self.model) if has_out else ():
            each.zero_()  # so that this fork has pages of its own
        self.grown = start_watching_memory()
        out = self.model if has_out else None
        self.subscriber = weights.Subscriber(self.comm, address, out=out, **OPTIONS)

    def use_state_dict(self):
        self.subscriber.out = self.model.state_dict()

    def unsubscribe(self):
        self.subscriber.close()

    def connect(self, address):
        self.both = self.comm.connect(address, **OPTIONS)

    def reshard(self):
        self.both.reshard(out=self.model, cast=True)

    def update(self, version):
        return timed(self.subscriber.update, at_least=version)

    def stream(self):
        assert sum(1 for _ in self.subscriber.stream(at_least=0)) == len(self.model.state_dict())

    def copy(self):
        self.spare = self.spare or [each.clone() for each in tensors(self.model)]
        return timed(plain_copy, self.spare, tensors(self.model))

    def checksum(self):
        return checksum(self.model)

    def memory(self):
        return self.grown()


class Remote:
    def __init__(self, host, model):
        self._pipe, theirs = multiprocessing.Pipe()
        if pid := os.fork():
            self.pid = pid
            theirs.close()
            return
        self._pipe.close()
        try:
            enter(host)
            server = Server(model)
            while True:
                name, arguments = theirs.recv()
                theirs.send(getattr(server, name)(*arguments))
        except Exception as error:
            theirs.send(RuntimeError(repr(error)))
        finally:
            os._exit(1)

    def start(self, name, *arguments):
        self._pipe.send((name, arguments))

    def result(self):
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def __call__(self, name, *arguments):
        self.start(name, *arguments)
        return self.result()


class Trainer:
    def __init__(self, comm, training, served, servers, host):
        self.comm, self.training, self.servers, self.host = comm, training, servers, host
        self.master, self.served, self.first = training.model, served, servers[0]
        self.spare = [each.clone() for each in tensors(served)]
        self.size = sum(each.nbytes for each in self.spare)
        with comm.listen(f"{ADDRESSES[0]}:0", **OPTIONS) as listener:
            self.first.start("connect", listener.address)
            self.both = listener.accept()
            self.first.result()

    @contextmanager
    def feed(self, model, count):
        """Has this many servers follow, until every buffer has been used once."""
        address = f"{ADDRESSES[0]}:0"
        with weights.Publisher(self.comm, address, dtype="bfloat16", **OPTIONS) as self.publisher:
            for server in self.servers[:count]:
                server("subscribe", self.publisher.address)
            for _ in range(2):
                self.deliver(model, self.servers[:count])
            yield
            for server in self.servers[:count]:
                server("unsubscribe")

    def deliver(self, model, servers):
        """Gives the time in `publish`, and the time until the servers have applied the version."""
        start = time.perf_counter()
        version = self.publisher.publish(model)
        published = time.perf_counter()
        for server in servers:
            server.start("update", version)
        for server in servers:
            server.result()
        return published - start, time.perf_counter() - start

    def reshard(self, model):
        start = time.perf_counter()
        self.first.start("reshard")
        self.both.reshard(model, cast=True)
        self.first.result()
        return time.perf_counter() - start

    def copy(self, model):
        return timed(plain_copy, tensors(model), self.spare)

    def in_publish(self, servers):
        return [
            (self.deliver(self.master, servers)[0], self.copy(self.master)) for _ in range(ROUNDS)
        ]

    def in_update(self):
        for _ in range(ROUNDS):
            version = self.publisher.publish(self.master)
            time.sleep(0.4)  # for the server to receive it
            yield self.first("update", version), self.first("copy")

    def with_one_server(self):
        self.reshard(self.master)
        with self.feed(self.master, 1):
            yield "in `publish`, 1 server", "a cast and copy", 1.3, self.in_publish([self.first])
            pairs = []
            with limited(self.host, "1gbit"):
                for _ in range(5):
                    self.training.step()
                    own = self.deliver(self.master, [self.first])[1]
                    assert self.first("checksum") == checksum(self.master)
                    pairs.append((own, self.reshard(self.master)))
            yield "from `publish` to applied, 1 Gbit/s", "`reshard`", 1 / 4, pairs
            memory = self.first("memory")
            yield "in `update`, into a module", "a copy", 1.2, list(self.in_update())
            self.first("use_state_dict")
            yield "in `update`, into its state dict", "a copy", 1.2, list(self.in_update())
        print(f"A subscriber grew by {memory / self.size:.2f} copies of its weights.")

    def flip(self):
        for each in tensors(self.served):
            each.neg_()

    def with_every_weight_changed(self):
        with self.feed(self.served, 1):
            pairs = []
            for _ in range(ROUNDS):
                self.flip()
                own = self.deliver(self.served, [self.first])[1]
                assert self.first("checksum") == checksum(self.served)
                peer = self.reshard(self.served) + self.copy(self.served) + self.first("copy")
                pairs.append((own, peer))
            yield "the same, all changed, no limit", "`reshard` and two copies", 1.25, pairs
            self.first("unsubscribe")  # or it would do the stream's hashing beforehand
            streamer, pairs = self.servers[1], []
            streamer("subscribe", self.publisher.address, False)
            streamer("stream")
            for _ in range(ROUNDS):
                self.publisher.publish(self.served)
                pairs.append((timed(streamer, "stream"), self.reshard(self.served)))
            yield "a stream", "`reshard`", 1.3, pairs
            extra = streamer("memory") - max(each.nbytes for each in self.spare)
            print(f"A stream took {extra / MIB:.0f} MiB beside its largest array.")
            streamer("unsubscribe")

    def with_a_frozen_server(self):
        with self.feed(self.master, 4):
            os.kill(self.servers[3].pid, signal.SIGSTOP)
            self.training.step()
            pairs = self.in_publish(self.servers[:3])
            os.kill(self.servers[3].pid, signal.SIGCONT)
            yield "in `publish`, 4 servers, 1 frozen", "a cast and copy", 1.3, pairs

    def with_the_most_memory(self):
        """Every weight changes, and four of eight servers freeze, each on another version."""
        grown = start_watching_memory()
        with self.feed(self.served, SERVERS):
            for frozen in range(SERVERS - 1, 3, -1):
                self.flip()
                self.publisher.publish(self.served)
                time.sleep(0.1)
                os.kill(self.servers[frozen].pid, signal.SIGSTOP)
            self.deliver(self.served, self.servers[:4])
            for server in self.servers:
                os.kill(server.pid, signal.SIGCONT)
            self.deliver(self.served, self.servers)
            assert all(server("checksum") == checksum(self.served) for server in self.servers)
        print(f"A publisher with {SERVERS} servers grew by {grown() / self.size:.2f} snapshots.")
        yield from ()


CASES = {
    "one": Trainer.with_one_server,
    "dense": Trainer.with_every_weight_changed,
    "frozen": Trainer.with_a_frozen_server,
    "memory": Trainer.with_the_most_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights")
    args = parser.parse_args()
    training, rows = Training(args.tiny), []
    served = copy.deepcopy(training.model).bfloat16()
    with two_hosts() as hosts, ExitStack() as stack:
        servers = [Remote(hosts[1], served) for _ in range(SERVERS)]
        for server in servers:
            stack.callback(os.kill, server.pid, signal.SIGKILL)
        enter(hosts[0])
        with commlib.init("local") as comm:
            trainer = Trainer(comm, training, served, servers, hosts[0])
            for name in args.only:
                rows += CASES[name](trainer)
    print(f"\n| time | ms | against | ms | ratio | goal | |\n{'|---' * 7}|")
    for case, peer, goal, pairs in rows:
        own, other = map(median, zip(*pairs))
        verdict = "met" if own / other <= goal else "MISSED"
        print(
            f"| {case} | {1000 * own:.0f} | {peer} | {1000 * other:.0f} | {own / other:.2f} "
            f"| {goal} | {verdict} |"
        )


if __name__ == "__main__":
    main()

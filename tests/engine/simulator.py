"""Real engines joined by a made-up network. With no threads or clock, a seed picks each step.

The simulator stands in for the callers and the background threads. It also keeps what was really
sent, and one queue for each route, to compare with what the engines hand over.
"""

import random
from bisect import insort
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from time import monotonic
from types import SimpleNamespace

import numpy as np
from network import Backend, Gpu, Network, SharedMemory

from commlib._kernel import Receive, Send, State
from commlib.errors import CommError
from commlib.faults import TransportError
from commlib.peers.gpu_order import Slot
from commlib.runtime import closing, receiving, undoing
from commlib.runtime.devices import Room
from commlib.runtime.engine import Engine
from commlib.runtime.view import GroupView
from commlib.trees.flat import Flat
from commlib.trees.packing import PackedMessage
from commlib.wire.frames import FIRST_CHANNEL_TAG

# The protocol's own figures.
SLACK, OVERHEAD, WINDOW, CHANNEL_WINDOW, OWN_LANES = 64 << 10, 1024, 2 << 20, 512 << 10, 16

LIMIT, GPU_BYTES = 1 << 30, 50_000
TEXT = np.random.default_rng(0).bytes(2_600_000)
VALUES = np.frombuffer(TEXT, np.uint8)
CLAIMING = (State.MATCHED, State.TRANSFERRING, State.DONE)


@dataclass(eq=False)
class Sent:
    number: int
    route: tuple  # (source, destination, group, tag)
    length: int  # of the bytes in its frame
    sizes: list  # of its host payloads
    on_gpu: bool
    operation: Send = None
    arrays: list = None  # until the send has ended

    def text(self):
        return TEXT[self.number : self.number + self.length]

    def values(self):
        return [VALUES[self.number + 7 * at :][:size] for at, size in enumerate(self.sizes)]


@dataclass(eq=False)
class Wanted:
    operation: Receive
    sent: Sent = None  # the message that it must have been offered, if any


class View(GroupView):
    """Gives room for the made-up GPU payloads, which no array of a message stands for."""

    def examine(self, receive, message, may_block):
        if not message.gpu_sizes:
            return receiving.examine(receive, message, may_block)
        if receive.out is not None:
            return receive.decline(message, CommError("refused"))
        buffers = room = None
        if message.parts and message.buffers is None:
            buffers, room = [np.empty(size, np.uint8) for size in message.host_sizes], Room()
            self.engine.gpu.make_room(room, message.gpu_sizes, None, False)
        destination = SimpleNamespace(layout=SimpleNamespace(nbytes=0))
        self.engine.locked(receive.accept, message, destination, None, buffers, room)


class Node:
    """One rank, and what its program would hold."""

    def __init__(self, backend, budget, isolates, watches, uses_gpu):
        self.rank, self.backend, ranks = backend.rank, backend, tuple(range(backend.world_size))
        self.engine = engine = Engine(backend, 60, LIMIT, budget, False, isolates, watches)
        self.gpu = engine.gpu = Gpu()
        engine.gpu_in_use, self.open_ended = uses_gpu, False
        engine.gpu_order.open_ended = lambda: self.open_ended
        self.groups = [View(engine, 0, ranks), View(engine, 7, ranks[::-1])]
        self.closing, self.closed, self.sends, self.receives = [], [], [], []
        self.gone = False  # dead, or free to end its process

    @property
    def running(self):
        return not self.gone and self.engine.failure is None

    def loans(self):
        return sum(flow.loan for peer in self.engine.peers.values() for flow in peer.flows())


class Simulator:
    def __init__(self, seed, isolates=False, watches=False):
        self.random = rng = random.Random(seed)
        size = rng.choice([2, 3, 3, 4] if isolates else [1, 2, 2, 3, 4])
        self.budget = rng.choice([0, 300_000, 1 << 30])
        self.network, self.uses_gpu = Network(eager=rng.random() < 0.3), rng.random() < 0.3
        self.lengths = [200] * 12 + [60_000] * 2 + [140_000, 300_000]
        self.has_long_frames = rng.random() < 0.4  # past a channel's window, and past a peer's
        self.lengths += [600_000, 2_200_000] * self.has_long_frames
        pull_from = rng.choice([150_000, 1 << 40])
        backends = [Backend(self.network, rank, size, pull_from) for rank in range(size)]
        self.nodes = [
            Node(each, self.budget, isolates, watches, self.uses_gpu) for each in backends
        ]
        self.memories, self.unattached = [], []
        sharing = rng.choice([0, 0.5, 1])
        for pair in combinations(self.nodes, 2):
            if rng.random() < sharing:
                self.memories.append(memory := SharedMemory())
                memory.proof[0] = rng.random() < 0.7
                self.unattached += [(pair[at], pair[1 - at].rank, memory, at) for at in (0, 1)]
        self.now = 0.0
        self.sent = []  # by number
        self.unclaimed = defaultdict(list)  # by route: numbers, in order
        self.seen = Counter()  # of the situations that the seeds are meant to reach

    # The model.

    def compare(self, node):
        """Follows what has just become of a rank's sends and receives."""
        for sent in node.sends:
            if sent.arrays is not None and sent.operation.finished:
                for array in sent.arrays:
                    array.fill(0)  # it is the program's again
                sent.arrays = None
                if sent.operation.state == State.CANCELLED:
                    self.unclaimed[sent.route].remove(sent.number)
        for wanted in node.receives:
            if wanted.sent is not None and wanted.operation.state not in CLAIMING:
                insort(self.unclaimed[wanted.sent.route], wanted.sent.number)
                wanted.sent = None
        for wanted in node.receives:
            receive = wanted.operation
            if wanted.sent is None and receive.state in CLAIMING:
                line = self.unclaimed[receive.peer.rank, node.rank, receive.group.id, receive.tag]
                assert line, "a message was repeated"
                # A lost peer's partial messages are dropped, so those that are left may have gaps.
                is_lost = receive.peer.state == State.LOST
                wanted.sent = self.sent[number_in(receive.message) if is_lost else line[0]]
                line.remove(wanted.sent.number)

    def check_bounds(self, node, before):
        engine = node.engine
        assert engine.gone or engine.buffered - node.loans() <= max(before, self.budget + SLACK)
        in_flight = sum(len(peer.backend.outgoing) for peer in engine.peers.values())
        assert engine.lost or in_flight <= OWN_LANES + len(self.nodes)
        costs = defaultdict(list)
        for message in () if self.has_long_frames else engine.held:
            is_channel = message.tag >= FIRST_CHANNEL_TAG
            costs[message.peer, message.tag * is_channel].append(message.length + OVERHEAD)
        for (_, channel), held in costs.items():
            assert sum(held) - max(held) <= (CHANNEL_WINDOW if channel else WINDOW)
        self.seen["loan"] += node.loans() > 0

    def received(self):
        """Gives the messages that have been handed over, each of which must be the one due."""
        taken = []
        for node in self.nodes:
            for wanted in node.receives:
                if wanted.operation.state == State.DONE:
                    self.check_content(node, wanted.operation, wanted.sent)
                    taken.append(wanted.sent)
        assert len(taken) == len(set(taken))
        return set(taken)

    def check_content(self, node, receive, sent):
        message = receive.message
        if sent.on_gpu:
            (number, text), arrays = message.describe()[2], message.buffers
            if getattr(message.room.slot, "number", None) != sent.number:
                assert node.engine.gpu_failure(), "a real receive raises this, and gives nothing"
                return
        else:
            value = receive.deliver(False)
            if receive.from_any:
                assert receive.group.members[value[0]] == sent.route[0]
            number, text, arrays = value[1] if receive.from_any else value
        assert number == sent.number, "a message was lost, repeated or overtaken"
        assert text == sent.text() and len(arrays) == len(sent.sizes)
        assert all(map(np.array_equal, arrays, sent.values())), "a payload was changed"
        if sent.sizes:
            ring = message.route.is_shared and message.route.neighbour
            way = "refused" if ring and ring.refusal else "copied" if ring else "other"
            self.seen.update([way, "parked" if message.is_parked else "claimed"])

    # The steps that the network, the GPUs and the threads can take.

    def steps(self):
        """Lists those that are sure to change something."""
        steps = self.network.moves()
        for entry in self.unattached:
            node, rank = entry[:2]
            peer = node.engine.peers.get(rank)
            if node.running and peer and peer.heard and peer.state == State.OPEN:
                steps.append(partial(self.attach, entry))
        for node in self.nodes:
            if not node.gone:
                unnoticed = self.network.dead - node.backend.unreachable
                steps += [partial(node.backend.unreachable.add, rank) for rank in unnoticed]
            if not node.running:
                continue
            for receive in [wanted.operation for wanted in node.receives]:
                if receive.state == State.MATCHED and receive.blocking:
                    steps.append(partial(self.act, node, receive.advance, True))
            order = node.engine.gpu_order
            steps += [partial(self.change, node, order.open_gate, slot) for slot in order.gated]
            if node.gpu.launches and self.partner(node) is not None:
                steps.append(partial(self.run_on_gpu, node))
        return steps

    def act(self, node, function, *arguments):
        node.engine.clock_offset = self.now - monotonic()
        result = function(*arguments)
        self.compare(node)
        return result

    def change(self, node, function, *arguments):
        self.act(node, node.engine.change, function, *arguments)

    def attach(self, entry):
        self.unattached.remove(entry)
        node, rank, memory, side = entry
        self.act(node, node.engine.attach, node.engine.peer(rank), memory.ring(side))

    def partner(self, node):
        """NCCL runs a transfer only when it is first on both of its ranks."""
        slot = node.gpu.launches[0]
        other = self.nodes[slot.peer.rank]
        place = int(other is node)
        if not slot.sending or len(other.gpu.launches) <= place or not other.running:
            return None
        twin = other.gpu.launches[place]
        if twin.sending or twin.peer.rank != node.rank:
            return None
        assert twin.serial == slot.serial, "NCCL has no tags, so this data would land wrongly"
        return other

    def run_on_gpu(self, node):
        other = self.partner(node)
        slots = node.gpu.launches.popleft(), other.gpu.launches.popleft()
        slots[1].number = slots[0].number
        self.seen["gpu"] += 1
        for each, slot in zip((node, other), slots):
            self.change(each, each.engine.end_gpu_part, slot.owner)

    def poll(self, node, seconds):
        """Time passes, the engine makes a round, and a closing group goes on. True if any moved."""
        self.now += seconds
        if node.gone:
            return False
        engine, before = node.engine, node.engine.buffered - node.loans()
        moved = self.act(node, engine.step, True, self.random.random() < 0.95 or seconds > 0)
        self.check_bounds(node, before)
        if node.running and node.closing:
            if closing.is_quiet(node.closing[0]):
                self.change(node, engine.membership.close, node.closing[0], "closed")
                node.closed.append(node.closing.pop(0))
                return True
            self.change(node, engine.membership.stop_wanting, node.closing[-1])
        elif len(node.closed) == 2 and engine.locked(engine.membership.has_parted):
            node.gone = True
        return moved

    def run_some(self, count):
        rng = self.random
        for _ in range(count):
            if rng.random() < 0.55 and (steps := self.steps()):
                rng.choice(steps)()
            else:
                self.poll(rng.choice(self.nodes), rng.choice([0, 0, 0, 0, 0, 0.02, 0.6]))

    def settle(self):
        """Runs until nothing more can happen."""
        quiet = 0
        for _ in range(5000):
            quiet += 1
            while steps := self.steps():
                self.random.choice(steps)()
                quiet = 0
            for node in self.random.sample(self.nodes, len(self.nodes)):
                quiet *= not self.poll(node, 0.6 if quiet else 0)
            if quiet > 4:
                return
        raise AssertionError("the engines never come to rest")

    # What a program can do.

    def open_groups(self, node):
        return [g for g in node.groups if g not in node.closing + node.closed and node.running]

    def send(self, node, group, dst, tag):
        rng = self.random
        sizes = rng.choice([[], [], [], [], [70_000], [70_000], [200_000], [66_000, 100_000]])
        on_gpu = self.uses_gpu and tag < FIRST_CHANNEL_TAG and rng.random() < 0.5
        route = node.rank, dst, group.id, tag
        sent = Sent(len(self.sent), route, rng.choice(self.lengths), sizes, on_gpu)
        sent.arrays = [values.copy() for values in sent.values()]
        peer = self.act(node, node.engine.locked, node.engine.contact, dst)
        sent.operation = send = Send(group, "send", peer, tag, rng.random() < 0.5)
        send.is_paced, obj = sent.number % 3 == 0, [sent.number, sent.text(), sent.arrays]
        if on_gpu or rng.random() < 0.1:
            obj = PackedMessage(Flat(obj), LIMIT)
        if on_gpu:
            obj.gpu_sizes, send.slot = [GPU_BYTES], Slot(True, GPU_BYTES)
            send.slot.number, node.open_ended = sent.number, rng.random() < 0.3
        self.sent.append(sent)
        node.sends.append(sent)
        self.unclaimed[route].append(sent.number)
        self.act(node, send.submit, obj, LIMIT)
        if send.state == State.FAILED and not send.serial and peer.state != State.LOST:
            self.unclaimed[route].remove(sent.number)  # it was refused

    def receive(self, node, group, src, tag, fussy=False):
        """A fussy receive has an `out`, which fits only a message with payloads of its sizes."""
        rng, contact = self.random, partial(node.engine.locked, node.engine.contact)
        for rank in group.members if src is None else ():
            contact(rank)
        peer = None if src is None else contact(src)
        receive = Receive(group, "recv", peer, tag, rng.random() < 0.5)
        receive.needs_python = rng.random() < 0.1
        if fussy:
            sizes = rng.choice([[], [70_000], [70_000], [200_000]])
            receive.out = [0, b"", [np.zeros(size, np.uint8) for size in sizes]]
        node.receives.append(Wanted(receive))
        self.act(node, receive.post)

    def cancel(self, node, operation):
        """A timeout does the same."""
        if not operation.finished:
            too_late = operation.state == State.TRANSFERRING
            assert self.act(node, operation.withdraw, CommError("cancelled")) != too_late

    def put_back(self, node, receive):
        """As after an interrupt, a timeout, a cancelled await, or a `from_tree` that raised."""
        if undoing.can_put_back(receive):
            self.seen["put back whole" if receive.finished else "put back arriving"] += 1
            self.act(node, receive.put_back, CommError("interrupted"))
            assert receive.state == State.CANCELLED
            for array in receive.out[2] if receive.out else ():
                array.fill(0)  # the message must not live on in `out`

    def refuse_copies(self):
        """The system stops allowing direct copies between two ranks, perhaps in mid-array."""
        if self.memories:
            self.random.choice(self.memories).proof[0] = 0

    def close(self, node, group):
        node.closing += [g for g in self.open_groups(node)[::-1] if g is group or not group.id]

    def fail(self, node):
        self.act(node, node.engine.fail, CommError("the cause"))

    def kill(self, node):
        node.gone = True
        node.engine.stop_copies()
        self.network.dead.add(node.rank)

    def notice_deaths(self):
        """Stands in for the lock on the shared memory, which one process cannot test on itself."""
        for node in self.nodes:
            for peer in [node.engine.peers.get(rank) for rank in self.network.dead]:
                if not node.gone and peer is not None and peer.ring is not None:
                    fault = TransportError(ConnectionError("it has left the shared memory"))
                    self.change(node, node.engine.membership.blame, peer, fault)


def number_in(message):
    message.keep()
    return message.describe()[2][0]

"""Ranks of `core/` joined by a made-up network. With no threads or clock, a seed picks each step.

It stands in for the runtime, so it performs each action and reports each event at a moment of its
own choosing. It also keeps what was really sent, to compare with what the ranks hand over.
"""

import random
from collections import defaultdict, deque
from functools import partial

from commlib.core import actions as act
from commlib.core import state
from commlib.core.rank import Rank
from commlib.core.sender import MOST_UNPULLED
from commlib.errors import CommError, PeerError
from commlib.wire import frames

SEAL = "seal"
SLACK = 64 << 10


class Send(state.Request):
    def __init__(self, group, tag, number, length, payload):
        super().__init__(group, tag)
        self.number, self.length = number, length
        self.cost, self.host_bytes = length + state.OVERHEAD, payload


class Transfer:
    def __init__(self, data=None):
        self.data, self.done = data, False


class Node:
    """One rank, and what its runtime would hold."""

    def __init__(self, rank, size, budget, pull_from):
        self.core = Rank(rank, size, budget, pull_from)
        self.rank, self.dead = rank, False
        self.groups = [self.core.whole, state.Group(7, tuple(range(size))[::-1], rank)]
        self.core.groups[7] = self.groups[1]
        self.closing, self.closed = [], []
        self.sends, self.receives, self.checks = [], [], []
        self.outgoing = []  # (send, its transfer)
        self.incoming = defaultdict(deque)  # by peer: (message, its payload, its seal)
        self.launches = deque()
        self.open_ended = False
        self.core.gpu_order.open_ended = lambda: self.open_ended

    @property
    def running(self):
        return not self.dead and self.core.failure is None


class Simulator:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        size, self.budget = rng.choice([1, 2, 2, 3, 4]), rng.choice([0, 300_000, 1 << 30])
        self.eager = rng.random() < 0.3  # whether the transport buffers payloads by itself
        self.gpu = rng.random() < 0.3
        pull_from = rng.choice([500_000, 1 << 40])
        self.nodes = [Node(rank, size, self.budget, pull_from) for rank in range(size)]
        self.frames = defaultdict(deque)  # by (source, destination)
        self.lanes = defaultdict(lambda: (deque(), deque()))  # the sends, and the receives
        self.now = 0.0
        self.sent = {}  # by number
        self.unclaimed = defaultdict(deque)  # by (source, destination, key): numbers, in order

    def flush(self, node):
        pending = node.core.actions.pending
        for kind, peer, subject in pending:  # it grows meanwhile
            if kind is act.CHECK:
                node.checks.append(subject)
            elif kind is act.TELL and (node.running or isinstance(subject, frames.Goodbye)):
                self.transmit(node, peer, bytes(frames.control_frame(subject)))
            elif not node.running:
                pass
            elif kind is act.SEND_FRAME:
                self.unclaimed[node.rank, peer.rank, subject.key].append(subject.number)
                self.transmit(node, peer, frame_of(subject))
                node.core.sender.frame_sent(subject)
            elif kind is act.SEND_PAYLOADS:
                transfer = self.post(node.rank, peer.rank, subject.lane, 0, subject.number)
                node.outgoing.append((subject, transfer))
            elif kind is act.RECEIVE_PAYLOADS:
                route = peer.rank, node.rank, subject.envelope.lane
                node.incoming[peer].append((subject, self.post(*route, 1), self.post(*route, 1)))
            elif kind is act.LAUNCH:
                node.launches.append(subject)
        pending.clear()
        self.check_bounds(node)

    def transmit(self, node, peer, frame):
        if peer.rank == node.rank:
            self.read(node, peer, frame)
        else:
            self.frames[node.rank, peer.rank].append(frame)

    def read(self, node, peer, data):
        frame = frames.read_frame(data, 1 << 40)
        if not isinstance(frame, frames.Envelope):
            node.core.hear(peer, frame)
        elif node.running:
            node.core.receiver.arrive(peer, frame, self.now)

    def post(self, src, dst, lane, side, data=None):
        transfer = Transfer(data)
        transfer.done = self.eager and side == 0
        self.lanes[src, dst, lane][side].append(transfer)
        return transfer

    def check_bounds(self, node):
        core = node.core
        assert len(node.outgoing) <= MOST_UNPULLED + len(self.nodes)
        for peer in core.peers.values():
            for flow in (peer.flow, *peer.channel_flows.values()):
                assert flow.held >= 0

    # The steps that the network and the runtime can take.

    def steps(self):
        steps = [partial(self.move, *lane) for lane in self.lanes.values() if all(lane)]
        for (src, dst), queue in self.frames.items():
            if queue and not self.nodes[dst].dead:
                steps.append(partial(self.deliver, self.nodes[dst], src, queue))
        for node in self.nodes:
            if not node.running:
                continue
            steps += [partial(self.seal, node, each) for each in node.outgoing if each[1].done]
            for queue in node.incoming.values():
                if queue and queue[0][2].done:
                    steps.append(partial(self.land, node, queue))
            steps += [partial(self.check, node, receive) for receive in node.checks]
            steps += [partial(self.open_gate, node, slot) for slot in node.core.gpu_order.gated]
            if node.launches and self.partner(node) is not None:
                steps.append(partial(self.run_on_gpu, node))
        return steps

    def move(self, sends, receives):
        send, receive = sends.popleft(), receives.popleft()
        receive.data, send.done, receive.done = send.data, True, True

    def deliver(self, node, src, queue):
        data = queue.popleft()
        goodbye = isinstance(frames.read_frame(data, 1 << 40), frames.Goodbye)
        peer = node.core.peer(src) if goodbye else node.core.contact(src)
        if peer.state is not state.LOST:
            self.read(node, peer, data)
        self.flush(node)

    def seal(self, node, entry):
        node.outgoing.remove(entry)
        send = entry[0]
        self.post(node.rank, send.peer.rank, send.lane, 0, SEAL)
        node.core.sender.part_sent(send, True)
        self.flush(node)

    def land(self, node, queue):
        message, payload, seal = queue.popleft()
        assert (payload.data, seal.data) == (number_of(message), SEAL)
        message.room.append("host")
        node.core.receiver.part_received(message, True)
        self.flush(node)

    def open_gate(self, node, slot):
        node.core.gpu_order.open_gate(slot)
        self.flush(node)

    def partner(self, node):
        """NCCL runs a transfer only when it is first on both of its ranks."""
        slot, other = node.launches[0], self.nodes[node.launches[0].peer.rank]
        place = int(other is node)
        if not slot.sending or len(other.launches) <= place or not other.running:
            return None
        twin = other.launches[place]
        if twin.sending or twin.peer.rank != node.rank:
            return None
        assert twin.serial == slot.serial, "NCCL has no tags, so this data would land wrongly"
        return other

    def run_on_gpu(self, node):
        other = self.partner(node)
        slots = node.launches.popleft(), other.launches.popleft()
        slots[1].owner.room.append("gpu")
        for owner, slot in zip((node, other), slots):
            owner.core.launched(slot)
            self.flush(owner)

    def check(self, node, receive):
        node.checks.remove(receive)
        if receive.state is not state.MATCHED:
            return
        message = receive.message
        line = self.unclaimed[message.peer.rank, node.rank, receive.key]
        assert line[0] == number_of(message), "a message was lost, repeated or overtaken"
        if receive.refuses:
            node.core.receiver.decline(receive, state.FAILED, CommError("refused"))
        else:
            line.popleft()
            node.core.receiver.accept(receive, [], slot_for(message))
        self.flush(node)

    def tick(self, node):
        """Time passes, so payloads are parked, groups close and goodbyes are answered."""
        core = node.core
        self.now += self.random.choice([0.0005, 0.02, 0.6])
        if node.running:
            used = core.budget.used
            for message in core.receiver.due(self.now, self.random.random() < 0.5):
                forced = message.peer.goodbye is not None
                before = core.budget.used
                scratch = message in core.receiver.discards
                core.receiver.park(message, [], slot_for(message), scratch)
                assert forced or core.budget.used <= max(before, self.budget + SLACK), used
            self.flush(node)
        if node.running and node.closing:
            group = node.closing[0]
            if core.is_quiet(group) and (group.id or not node.launches):
                core.close(node.closing.pop(0), "closed")
                node.closed.append(group)
            else:
                core.stop_wanting(node.closing[-1])
        if not node.dead:
            core.answer_goodbyes({slot.peer.rank for slot in node.launches})
            self.flush(node)

    # What a program can do.

    def open_groups(self, node):
        return [g for g in node.groups if g not in node.closing + node.closed and node.running]

    def send(self, node, group, dst, tag):
        rng = self.random
        length = rng.choice([200, 200, 200, 200_000, 200_000, 700_000, 2_500_000])
        send = Send(group, tag, len(self.sent), length, rng.choice([0, 0, 100_000, 900_000]))
        if self.gpu and tag < frames.FIRST_CHANNEL_TAG and rng.random() < 0.5:
            send.slot, send.snapshot = state.Slot(True, 50_000), rng.random() < 0.5
            node.open_ended = rng.random() < 0.3
        send.peer = node.core.contact(dst)
        self.sent[send.number] = send
        node.sends.append(send)
        node.core.sender.submit(send)
        self.flush(node)
        return send

    def receive(self, node, group, src, tag, refuses=False):
        receive = Receive(group, tag)
        receive.refuses = refuses
        for rank in group.members if src is None else ():
            node.core.contact(rank)
        receive.peer = None if src is None else node.core.contact(src)
        node.receives.append(receive)
        node.core.receiver.post(receive)
        self.flush(node)
        return receive

    def cancel(self, node, request):
        """A timeout does the same."""
        if not request.finished:
            too_late = request.state is state.TRANSFERRING
            assert node.core.withdraw(request, CommError("cancelled")) != too_late
            self.flush(node)

    def put_back(self, node, receive):
        """As after an interrupt, which comes before any later receive has had its turn."""
        message = receive.message
        if receive.state is state.DONE and receive.key not in message.peer.offered:
            line = self.unclaimed[message.peer.rank, node.rank, receive.key]
            line.appendleft(number_of(message))
            node.core.receiver.withdraw(receive, CommError("interrupted"))
            self.flush(node)

    def close(self, node, group):
        node.closing += [g for g in self.open_groups(node)[::-1] if g is group or not group.id]

    def fail(self, node):
        node.core.fail(CommError("the cause"))
        self.flush(node)

    def kill(self, node):
        node.dead = True
        for other in self.nodes:
            if not other.dead:
                other.core.lose(other.core.peer(node.rank), PeerError(f"rank {node.rank} died"))
                self.flush(other)

    def run_some(self, count):
        for _ in range(count):
            steps = self.steps()
            if steps and self.random.random() < 0.85:
                self.random.choice(steps)()
            else:
                self.tick(self.random.choice(self.nodes))

    def settle(self):
        """Runs until nothing more can happen."""
        quiet = 0
        while quiet < 12:
            quiet += 1
            while steps := self.steps():
                self.random.choice(steps)()
                quiet = 0
            for node in self.nodes:
                self.tick(node)


class Receive(state.Request):
    refuses = False


def frame_of(send):
    payloads = b""
    if send.serial:
        payloads = frames.payload_section(
            [send.host_bytes] * bool(send.host_bytes), [50_000] * (send.slot is not None)
        )
    frame = frames.new_frame(send.group.id, send.tag, payloads, 4, b"", 0)
    frame[-4:] = send.number.to_bytes(4)
    frame += bytes(send.length - len(frame))
    frame[8:16] = send.length.to_bytes(8, "little")
    if payloads and send.number % 3 == 0:
        frames.set_paced(frame)
    if payloads:
        frames.set_route(frame, send.serial, send.stamp, send.lane)
    return frame


def number_of(message):
    return int.from_bytes(message.envelope.header())


def slot_for(message):
    return state.Slot(False, 50_000) if message.envelope.gpu_sizes else None

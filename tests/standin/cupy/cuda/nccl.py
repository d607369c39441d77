"""NCCL between processes of one host, with its rules enforced.

- A process reads NCCL's variables once. Two ranks on one GPU of one host id are refused, and so are
  ranks whose versions or NCCL_CUMEM_ENABLE differ.
- A communicator runs one operation or group at a time, in the order of the calls, on any streams.
- Transfers match first in, first out per peer. Sizes must be equal, and a send awaits its receive.
- The first transfer with a peer in each direction, and each algorithm's first use, block the host.
- As over NVLink, nothing shows that a peer has gone: calls and kernels wait for it until `abort`.
- One thread at a time may call a communicator, on its own GPU. `abort` may come from any, but
  it frees the communicator, so the only call that it may overlap is one that waits to connect.
- `abort` frees stuck streams and leaves garbage. It returns when no other communicator is stuck.
- `destroy` returns only once each member with this host id has called it too, aborted or died.
- `abort` and `destroy` return only once every graph that has captured the communicator is gone.
- Under CUDA_DEVICE_MAX_CONNECTIONS=1, all communicators' kernels run in the order of the calls.
"""

import os
import socket
import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial, reduce

import ml_dtypes
import numpy as np

from cupy import _driver, _ledger, _memory, _streams
from cupy._mesh import Mesh

available = True

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN = range(4)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_OPS = (np.add, np.multiply, np.fmax, np.fmin)  # fmax and fmin drop NaN
_DTYPES = [np.dtype(each) for each in (*"bBiIqQefd", ml_dtypes.bfloat16)]
_STATUS = {4: "INVALID_ARGUMENT", 5: "INVALID_USAGE", 6: "REMOTE_ERROR"}
_IDENTITY, _READY, _DATA, _PART, _DESTROY = b"i", b"r", b"d", b"p", b"x"
_COUNTERPART = {b"S": b"R", b"R": b"S"}  # connecting to send or receive
_RING, _TREE, _PAT = b"O", b"T", b"P"  # or for one of the collectives' algorithms
_RING_FROM = 1 << 18

_open = set()
_latest = {}  # by communicator, the (queue, position) of its latest operation
call_seconds = 0.0  # how long each call stays inside its communicator
variables = {}  # as this process first saw them


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NCCL_ERROR_{_STATUS[status]}")
        self.status = status


class _Ended(Exception):
    pass


class _Group(threading.local):
    depth = 0
    calls = ()


_group = _Group()


def get_version():
    return 22809


def _read_variables():
    for name in ("NCCL_HOSTID", "NCCL_CUMEM_ENABLE", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"):
        variables.setdefault(name, os.environ.get(name))


def get_unique_id():
    _read_variables()
    return os.urandom(128)


def groupStart():
    _group.depth += 1


def groupEnd():
    if not _group.depth:
        raise NcclError(5)
    _group.depth -= 1
    if not _group.depth and _group.calls:
        calls, _group.calls = _group.calls, ()
        if len({call[:2] for call in calls}) > 1:
            raise NotImplementedError("a stand-in's group has one communicator and one stream")
        calls[0][0]._transfer(calls[0][1], [call[2:] for call in calls])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        if type(commId) is not bytes or len(commId) != 128:
            raise TypeError("commId must be the bytes that get_unique_id gave")
        self._size, self._rank, self._device = ndev, rank, _streams.here.device
        self._peers = [peer for peer in range(ndev) if peer != rank]
        self._warm = set()
        self._graphs = weakref.WeakSet()
        self._calling = threading.Lock()
        self._error = self._ended = self._giving_up = self._running = self._connecting = False
        self._mesh = Mesh(f"standin-nccl-{commId[:12].hex()}", rank, ndev)
        _read_variables()
        host = variables["NCCL_HOSTID"] or socket.gethostname()
        own = f"{host}\0{self._device}\0{get_version()} {variables['NCCL_CUMEM_ENABLE'] == '0'}"
        everyone = self._trade(_IDENTITY, own.encode(), on_host=True)
        hosts, cards, builds = zip(*(each.decode().split("\0") for each in everyone))
        if len(set(zip(hosts, cards))) < ndev or len(set(builds)) > 1:
            self._mesh.close()
            raise NcclError(5)
        self._near = [peer for peer in self._peers if hosts[peer] == host]
        _open.add(self)

    def _next(self, wanted, on_host=False):
        """The first message to come on any of these (peer, topic), and on which."""
        mesh = self._mesh
        with mesh.changed:
            while True:
                if self._giving_up:
                    raise NcclError(6) if on_host else _Ended
                for key in wanted:
                    if mesh.inbox[key] and not self._error:
                        return key[0], mesh.inbox[key].popleft()
                    self._error |= key[1] == _IDENTITY and key[0] in mesh.gone
                if self._error and on_host:
                    raise NcclError(6)
                mesh.changed.wait()

    def _trade(self, topic, own, on_host=False):
        for peer in self._peers:
            self._mesh.tell(peer, topic, own)
        ranks = range(self._size)
        return [own if r == self._rank else self._next([(r, topic)], on_host)[1] for r in ranks]

    def _break(self, ends_early):
        with self._mesh.changed:
            self._error, self._giving_up = True, ends_early
            self._mesh.changed.notify_all()

    @contextmanager
    def _call(self):
        if self._ended:
            raise NcclError(4)
        if _streams.here.device != self._device:
            raise _ledger.violation("NCCL was called from a thread that is on another GPU")
        if not self._calling.acquire(blocking=False):
            raise _ledger.violation("two threads called one NCCL communicator at once")
        try:
            if call_seconds:
                time.sleep(call_seconds)
            yield
        finally:
            self._calling.release()

    def _launch(self, stream, connections, work, blocks, outputs):
        def run():
            self._running = True
            try:
                work()
                _memory.still_there(blocks)
            except _Ended:
                for output in outputs:
                    output[:] = _memory.POISON
            finally:
                self._running = False

        with self._call():
            queue = _streams.queue_of(stream)
            if any(block.device != self._device for block in blocks):
                raise _ledger.violation("NCCL was given memory of another GPU")
            cold = set(connections) - self._warm
            if cold and queue.capture is not None:
                raise _ledger.violation("a cold NCCL connection was used during capture")
            _ledger.counts.update(nccl=1, cold=len(cold))
            for peer, purpose in cold:
                self._mesh.tell(peer, purpose)
            self._connecting = bool(cold)
            for peer, purpose in cold:
                self._next([(peer, _COUNTERPART.get(purpose, purpose))], on_host=True)
            self._connecting = False
            self._warm |= cold
            if queue.capture is not None:
                self._graphs.add(queue.capture.life)
            queue.launch(run, blocks, self._put)

    def _put(self, queue, run):
        one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        for communicator, latest in _latest.copy().items():
            if communicator is self or one_queue:
                queue.follow(*latest)
        ended = _driver.nccl_queued()

        def kernel():
            try:
                run()
            finally:
                ended()

        queue.put(kernel)
        _latest[self] = (queue, queue.queued)

    def _transfer(self, stream, calls):
        sends, receives, blocks = {}, [], []
        for purpose, peer, pointer, nbytes in calls:
            if peer not in self._peers or not nbytes:
                raise _ledger.violation(f"a transfer of {nbytes} bytes with rank {peer}")
            block, data = _memory.resolve(pointer, nbytes)
            blocks.append(block)
            if purpose == b"S":
                sends.setdefault(peer, []).append(data)
            else:
                receives.append((peer, data))
            _ledger.counts["transfers"] += 1

        def work():
            for peer, _ in receives:
                self._mesh.tell(peer, _READY)
            left = {peer: list(queued) for peer, queued in sends.items()}
            while wanted := [(peer, _READY) for peer in left if left[peer]]:
                peer, _ = self._next(wanted)
                self._mesh.tell(peer, _DATA, left[peer].pop(0).data)
            for peer, into in receives:
                data = self._next([(peer, _DATA)])[1]
                if len(data) != len(into):
                    raise _ledger.violation(f"{len(data)} bytes met a receive of {len(into)}")
                into[:] = np.frombuffer(data, np.uint8)

        connections = [(peer, purpose) for purpose, peer, *_ in calls]
        self._launch(stream, connections, work, blocks, [into for _, into in receives])

    def _post(self, purpose, pointer, count, datatype, peer, stream):
        groupStart()
        _group.calls += (
            (self, stream, purpose, peer, pointer, count * _DTYPES[datatype].itemsize),
        )
        groupEnd()

    def send(self, sendbuf, count, datatype, peer, stream):
        self._post(b"S", sendbuf, count, datatype, peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._post(b"R", recvbuf, count, datatype, peer, stream)

    def _collective(self, what, datatype, source, target, in_place_at, combine, stream):
        """`source` and `target` are (pointer, count), and overlap only as `in_place_at` says."""
        dtype = _DTYPES[datatype]
        (block, data), (other, into) = (
            _memory.resolve(pointer, count * dtype.itemsize) for pointer, count in (source, target)
        )
        if (
            np.may_share_memory(data, into)
            and target[0] - source[0] != in_place_at * dtype.itemsize
        ):
            raise _ledger.violation(f"the buffers of {what} overlap, and not in place")
        call = f"{what} of {source[1]} {dtype}".encode().ljust(64)

        def work():
            parts = self._trade(_PART, call + data.tobytes())
            if any(part[:64] != call for part in parts):
                raise _ledger.violation(f"ranks disagree: {[bytes(p[:64]).strip() for p in parts]}")
            result = combine([np.frombuffer(part, dtype, offset=64) for part in parts])
            if result is not None:
                into[:] = result.view(np.uint8)

        small = {"allReduce": _TREE, "allGather": _PAT, "reduceScatter": _PAT}
        algorithm = small.get(what.split()[0], _RING) if len(data) < _RING_FROM else _RING
        connections = [(peer, algorithm) for peer in self._peers]
        self._launch(stream, connections, work, [block, other], [into])

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        buffers, combine = ((sendbuf, count), (recvbuf, count)), partial(reduce, _OPS[op])
        self._collective(f"allReduce {op}", datatype, *buffers, 0, combine, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        def combine(parts):
            return reduce(_OPS[op], parts) if root == self._rank else None

        buffers = (sendbuf, count), (recvbuf, count)
        self._collective(f"reduce {op} to {root}", datatype, *buffers, 0, combine, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        buffers = (sendbuff, count), (recvbuff, count)
        self._collective(f"broadcast {root}", datatype, *buffers, 0, lambda p: p[root], stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        start = self._rank * recvcount

        def combine(parts):
            return reduce(_OPS[op], parts)[start : start + recvcount]

        buffers = (sendbuf, recvcount * self._size), (recvbuf, recvcount)
        self._collective(f"reduceScatter {op}", datatype, *buffers, start, combine, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        buffers, start = ((sendbuf, count), (recvbuf, count * self._size)), -self._rank * count
        self._collective("allGather", datatype, *buffers, start, np.concatenate, stream)

    def check_async_error(self):
        if self._ended or self._error:
            raise NcclError(4 if self._ended else 6)

    def destroy(self):
        if latest := _latest.get(self):
            latest[0].reach(latest[1])
        mesh = self._mesh
        for peer in self._near:
            mesh.tell(peer, _DESTROY)
        with mesh.changed:
            mesh.changed.wait_for(
                lambda: all(mesh.inbox[peer, _DESTROY] or peer in mesh.gone for peer in self._near)
            )
        self._end()

    def abort(self):
        if self._calling.locked() and not self._connecting:
            _ledger.violation("a communicator was aborted while a thread was inside it")
        self._break(ends_early=True)
        while any(each._running for each in _open.copy()):  # its cudaFree waits for every kernel
            time.sleep(0.001)
        self._end()

    def _end(self):
        while self._graphs:
            time.sleep(0.001)
        self._ended = True
        _latest.pop(self, None)
        self._mesh.close()
        _open.discard(self)

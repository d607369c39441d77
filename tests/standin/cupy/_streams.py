"""Devices, streams, events and graphs. A stream is a queue that a thread of its own runs."""

import os
import threading
import weakref
from itertools import count
from queue import SimpleQueue

import numpy as np

from cupy import _driver, _ledger

DEVICES = int(os.environ.get("CUPY_STANDIN_DEVICES", "2"))
GLOBAL, RELAXED = 0, 2  # capture modes
_NOT_READY, ILLEGAL_ADDRESS, _CAPTURE_UNSUPPORTED, _CAPTURED_EVENT = 600, 700, 900, 907
_ERRORS = {
    ILLEGAL_ADDRESS: "cudaErrorIllegalAddress",
    _CAPTURE_UNSUPPORTED: "cudaErrorStreamCaptureUnsupported",
    _CAPTURED_EVENT: "cudaErrorCapturedEvent",
}
sticky_error = 0  # as after a kernel that has crashed
queries_wait_for_nccl = False


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS.get(status, status))


class _Thread(threading.local):
    """As in CUDA, a new thread starts on device 0 and the null stream."""

    def __init__(self):
        self.device = 0
        self.has_context = False
        self.allocator = None
        self.devices = []
        self.current = {}  # each device's stream
        self.entered = [[] for _ in range(DEVICES)]  # by `with`, which knows nothing of `use`
        self.capture_mode = GLOBAL


here = _Thread()
_handles = count(0x5700_0000, 0x10)
_queues = {}  # by handle
_events = weakref.WeakValueDictionary()
_global_captures = set()


class Queue:
    def __init__(self, device, blocking=False):
        self.device, self.blocking = device, blocking
        self.queued = self.finished = 0
        self.capture = None
        self._work = SimpleQueue()
        self._progress = threading.Condition()
        self._putting = threading.RLock()  # garbage collection may put, at any point
        threading.Thread(target=self._run, name="standin-stream", daemon=True).start()

    def _run(self):
        np.seterr(all="ignore")
        while (work := self._work.get()) is not None:
            try:
                work()
            except _ledger.Violation:
                pass
            except Exception as error:
                _ledger.faults.append(f"a kernel failed: {error!r}")
            del work
            with self._progress:
                self.finished += 1
                self._progress.notify_all()

    def put(self, work):
        with self._putting:
            self.queued += 1
            self._work.put(work)

    def end(self):
        self._work.put(None)

    def reach(self, position):
        with self._progress:
            self._progress.wait_for(lambda: self.finished >= position)

    def follow(self, other, position):
        if other is not self and other.finished < position:
            self.put(lambda: other.reach(position))

    def join_implicitly(self):
        """The null stream and the blocking streams of its device wait for each other."""
        null = null_queue(self.device)
        if self is null:
            for other in list(_queues.values()):
                if other.blocking and other.device == self.device:
                    if other.capture is not None:
                        other.capture.spoil("cudaErrorStreamCaptureImplicit")
                    self.follow(other, other.queued)
        elif self.blocking:
            self.follow(null, null.queued)

    def launch(self, work, blocks=(), put=put):
        """`blocks` is the memory that the work touches."""
        if self.device != here.device:
            raise _ledger.violation(f"GPU {self.device}'s stream was used from GPU {here.device}")
        if self.capture is not None:
            self.capture.nodes.append((work, blocks, put))
            self.capture.unjoined.add(self)
        else:
            self.join_implicitly()
            put(self, work)

    def drain(self):
        if self.capture is not None:
            self.capture.spoil("cudaErrorStreamCaptureUnsupported")
        self.join_implicitly()
        self.reach(self.queued)


_nulls = {}
_creating = threading.Lock()


def null_queue(device):
    if device not in _nulls:
        with _creating:
            if device not in _nulls:
                _nulls[device] = Queue(device)
    return _nulls[device]


def queue_of(handle):
    if not handle:
        return null_queue(here.device)
    if handle not in _queues:
        raise _ledger.violation(f"the stream {handle:#x} does not exist")
    return _queues[handle]


def current_queue():
    return queue_of(get_current_stream().ptr)


def set_device(device):
    if not 0 <= device < DEVICES:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    here.device = device
    open_context()


def open_context():
    """Most CUDA calls do this on the thread's device, and a context takes memory there."""
    here.has_context = True
    _ledger.contexts.add((threading.current_thread().name, here.device))


def synchronize_device():
    raise _ledger.violation("the device was synchronized")


class Device:
    def __init__(self, device=None):
        self.id = here.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    @property
    def pci_bus_id(self):
        return f"0000:{self.id + 1:02x}:00.0"

    def use(self):
        set_device(self.id)
        return self

    def __enter__(self):
        here.devices.append(here.device)
        return self.use()

    def __exit__(self, *raised):
        set_device(here.devices.pop())

    def synchronize(self):
        synchronize_device()


def unsafe_in_capture():
    """Stands for a call that spoils any capture in global mode, unless this thread is relaxed."""
    if here.capture_mode != RELAXED:
        for capture in _global_captures.copy():
            capture.spoil(_CAPTURE_UNSUPPORTED)


def refuse_capture(queue, kind):
    if queue.capture is not None:
        raise RuntimeError(f"the current stream is capturing, so {kind} transfers are disallowed")


class _Life:
    """Lives as long as a graph does."""


class _Capture:
    def __init__(self, origin):
        self.members = {origin}
        self.unjoined = set()  # streams with work that nothing waits for yet
        self.nodes = []
        self.error = None
        self.life = _Life()  # which passes to the graph

    def spoil(self, error):
        self.error = error
        raise CUDARuntimeError(error)


class Graph:
    def __init__(self, nodes, life):
        self._nodes, self._life = nodes, life

    def launch(self, stream=None):
        queue = queue_of((stream or get_current_stream()).ptr)
        if any(block.freed for _, blocks, _ in self._nodes for block in blocks):
            raise _ledger.violation("a graph was replayed after memory that it uses was freed")
        for node in self._nodes:
            queue.launch(*node)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = here.device
        self._queue = self._capture = None
        self.ptr = next(_handles)
        _events[self.ptr] = self

    def record(self, stream=None):
        queue = queue_of((stream or get_current_stream()).ptr)
        if queue.device != self._device:
            raise _ledger.violation("an event was recorded on another GPU's stream")
        if queue.capture is None:
            queue.join_implicitly()
        self._queue, self._position, self._capture = queue, queue.queued, queue.capture

    @property
    def done(self):
        return query(self.ptr) == 0  # so an error reads as work that is not done

    def synchronize(self):
        _ledger.counts["synchronize"] += 1
        if not self.done:
            self._queue.reach(self._position)


def query(handle):
    """Gives an event's status, and never raises."""
    event = _events[handle]
    if queries_wait_for_nccl:
        _driver.wait_for_nccl()
    open_context()
    if event._capture is not None:
        event._capture.error = _CAPTURED_EVENT
        return _CAPTURED_EVENT
    try:
        unsafe_in_capture()
    except CUDARuntimeError:
        return _CAPTURE_UNSUPPORTED
    done = event._queue is None or event._queue.finished >= event._position
    return sticky_error or (0 if done else _NOT_READY)


def _destroy(handle):
    _queues.pop(handle).end()


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = 0, -1
        if not null:
            self.ptr, self.device_id = next(_handles), here.device
            _queues[self.ptr] = Queue(here.device, blocking=not non_blocking)
            weakref.finalize(self, _destroy, self.ptr).atexit = False

    @classmethod
    def from_external(cls, obj):
        version, handle = obj.__cuda_stream__()
        if version != 0:
            raise TypeError(f"__cuda_stream__() returned unsupported version {version}")
        stream = cls(null=True)
        stream.ptr, stream._foreign = handle, obj
        return stream

    def __cuda_stream__(self):
        return (0, self.ptr)

    def __eq__(self, other):
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def use(self):
        if self.device_id not in (-1, here.device):
            raise RuntimeError(f"This stream was not created on device {here.device}")
        here.current[here.device] = self
        return self

    def __enter__(self):
        here.entered[here.device].append(self.use())
        return self

    def __exit__(self, *raised):
        entered = here.entered[here.device]
        entered.pop()
        here.current[here.device] = entered[-1] if entered else Stream.null

    @property
    def done(self):
        return self.record().done

    def synchronize(self):
        _ledger.counts["synchronize"] += 1
        queue_of(self.ptr).drain()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        queue, capture = queue_of(self.ptr), event._capture
        if capture is not None:
            if event._queue.capture is not capture or not self.ptr:
                raise CUDARuntimeError("cudaErrorStreamCaptureIsolation")
            queue.capture = capture
            capture.members.add(queue)
            if event._queue is not queue:
                capture.unjoined.discard(event._queue)
                capture.unjoined.add(queue)
        elif queue.capture is not None:
            queue.capture.spoil("cudaErrorStreamCaptureIsolation")
        elif event._queue is not None:
            queue.follow(event._queue, event._position)

    def is_capturing(self):
        return queue_of(self.ptr).capture is not None

    def begin_capture(self, mode=RELAXED):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        queue = queue_of(self.ptr)
        queue.capture = _Capture(queue)
        if mode == GLOBAL:
            _global_captures.add(queue.capture)

    def end_capture(self):
        origin = queue_of(self.ptr)
        capture = origin.capture
        life, capture.life = capture.life, None
        _global_captures.discard(capture)
        for queue in capture.members:
            queue.capture = None
        if capture.error is not None:
            raise CUDARuntimeError(f"cudaErrorStreamCaptureInvalidated, by {capture.error}")
        if capture.unjoined - {origin}:
            raise CUDARuntimeError("cudaErrorStreamCaptureUnjoined")
        return Graph(capture.nodes, life)


Stream.null = Stream(null=True)


def ExternalStream(ptr):
    stream = Stream(null=True)
    stream.ptr = ptr
    return stream


def get_current_stream(device_id=-1):
    return here.current.get(here.device if device_id == -1 else device_id, Stream.null)

"""Device and pinned memory.

CuPy's pool gives a freed block to the next user of the stream that allocated it. So freeing queues
poison on that stream: work that was properly ordered is over by then, and any other is spoilt.
"""

import threading
import weakref
from bisect import bisect_right, insort
from contextlib import contextmanager

import numpy as np

from cupy import _driver, _ledger
from cupy._streams import (
    Device,
    current_queue,
    here,
    open_context,
    queue_of,
    refuse_capture,
    unsafe_in_capture,
)

POISON = 0xDB
pointer_offset = 1 << 62  # no host can read such an address


class _Ranges:
    """Finds the allocation that holds some bytes."""

    def __init__(self):
        self._starts, self.entries, self._stale = [], {}, 0
        self._lock = threading.Lock()

    def add(self, start, nbytes, value):
        with self._lock:
            self.entries[start] = (nbytes, value)
            if len(self._starts) > 2 * len(self.entries) + 64:
                self._starts = sorted(self.entries.copy())
            else:
                insort(self._starts, start)

    def find(self, pointer, nbytes):
        with self._lock:
            for i in range(bisect_right(self._starts, pointer) - 1, -1, -1):
                if (entry := self.entries.get(self._starts[i])) is not None:
                    offset = pointer - self._starts[i]
                    return (entry[1], offset) if offset + nbytes <= entry[0] else (None, 0)
        return None, 0


on_device, _pinned = _Ranges(), _Ranges()


class Block:
    def __init__(self, nbytes):
        self.bytes = np.full(nbytes, POISON, np.uint8)
        self.address = self.bytes.ctypes.data
        self.ptr = self.address + pointer_offset if nbytes else 0
        self.device, self.queue = here.device, current_queue()
        self.freed = self.recycled = False

    def recycle(self):
        self.recycled = True
        self.bytes[:] = POISON


def still_there(blocks):
    if any(block.recycled for block in blocks):
        raise _ledger.violation("GPU memory was freed while another stream still had to use it")


def launch(work, blocks, queue=None):
    def checked():
        work()
        still_there(blocks)

    (queue or current_queue()).launch(checked, blocks)


def resolve(pointer, nbytes):
    """The block behind a raw pointer, and those bytes of it."""
    block, offset = on_device.find(pointer, nbytes)
    if block is None:
        raise _ledger.violation(f"{nbytes} bytes at {pointer:#x} are not allocated GPU memory")
    return block, block.bytes[offset : offset + nbytes]


class Memory:
    def __init__(self, size):
        self._block = block = Block(size)
        self.ptr, self.size, self.device_id = block.ptr, size, block.device
        if size:
            on_device.add(self.ptr, size, block)

    def __del__(self, entries=on_device.entries):
        if self.size:
            self._block.freed = True
            del entries[self.ptr]
            self._block.queue.put(self._block.recycle)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._block = resolve(ptr, size)[0] if size else Block(0)
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = self._block.device
        if device_id not in (-1, self.device_id):
            raise _ledger.violation(f"memory of GPU {self.device_id} was called GPU {device_id}'s")


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self):
        return Device(self.device_id)

    def _copy(self, host_pointer, size, stream, direction):
        _ledger.counts[direction] += 1
        queue = queue_of(stream.ptr) if stream else current_queue()
        refuse_capture(queue, "D2H" if direction == "to_host" else "H2D")
        block, device = resolve(self.ptr, size)
        reference, offset = _pinned.find(host_pointer, size)
        if reference is None:
            raise _ledger.violation("a copy with pageable memory would hold the host")

        def copy():
            if (pinned := reference()) is None:
                raise _ledger.violation("pinned memory was freed before its copy ran")
            host = np.frombuffer(pinned, np.uint8, size, offset)
            np.copyto(*((host, device) if direction == "to_host" else (device, host)))

        launch(copy, [block], queue)

    def copy_to_host_async(self, mem, size, stream=None):
        self._copy(mem, size, stream, "to_host")

    def copy_from_host_async(self, mem, size, stream=None):
        self._copy(mem, size, stream, "from_host")


class OutOfMemoryError(MemoryError):
    pass


class _Pool:
    limit = 0
    short = False  # whether each allocation must first give cached blocks back to the driver

    def malloc(self, size):
        unsafe_in_capture()
        too_much = self.limit and self.used_bytes() + size > self.limit
        if too_much or self.short:
            self.free_all_blocks()
        if too_much:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        return MemoryPointer(Memory(size), 0)

    def free_all_blocks(self):
        _driver.wait_for_nccl()

    def set_limit(self, size):
        self.limit = size

    def used_bytes(self):
        return sum(nbytes for nbytes, _ in on_device.entries.copy().values())

    total_bytes = used_bytes


_pool = _Pool()


def get_default_memory_pool():
    return _pool


def get_allocator():
    return here.allocator or _pool.malloc


@contextmanager
def using_allocator(allocator):
    before, here.allocator = here.allocator, allocator
    try:
        yield
    finally:
        here.allocator = before


class PinnedMemoryPointer(bytearray):
    def __del__(self, entries=_pinned.entries):
        entries.pop(self.ptr, None)


def alloc_pinned_memory(size):
    open_context()
    unsafe_in_capture()
    memory = PinnedMemoryPointer(size)
    view = np.frombuffer(memory, np.uint8)
    view[:] = POISON
    memory.ptr = view.ctypes.data
    _pinned.add(memory.ptr, size, weakref.ref(memory))
    return memory

"""A stand-in for torch's ProcessGroupNCCL, over the stand-in's NCCL. Its tensors are CuPy's arrays.

- A group has a stream from one of two pools of 32, and its work runs there.
- Unless it is made under TORCH_NCCL_BLOCKING_WAIT=1, it has a watchdog, which answers an NCCL error
  by ending the process. If it is, `Work.wait` holds the host.
- Under TORCH_NCCL_NAN_CHECK=1 it refuses to reduce NaN.
- With neither a watchdog nor its cache of events, it leaves freed events in the flight recorder.
- With the cudaMallocAsync allocator, it sends only tensors that start one of its blocks.
"""

import os
from collections import defaultdict
from concurrent.futures import Future
from itertools import count

import cupy
import numpy as np
from cupy import _ledger
from cupy.cuda import nccl

allocator = "native"
reports_success = False  # through a work's future, even with no watchdog
_SUCCESS, _COMM_ERROR = 0, 2
_POOL_SIZE = 32
_draws = defaultdict(count)
_pools = {}


def pool_stream(priority):
    place = (cupy.cuda.runtime.getDevice(), priority, next(_draws[priority]) % _POOL_SIZE)
    if place not in _pools:
        _pools[place] = cupy.cuda.Stream(non_blocking=True)
    return _pools[place]


def _code(name):
    return getattr(nccl, f"NCCL_{name.upper()}")


def _operation(tensor, options):
    return _code(tensor.dtype.name), _code(options.reduceOp.op.name.replace("PRODUCT", "PROD"))


class _Result(Future):
    value = Future.result


class Work:
    def __init__(self, group):
        self._group, self._end, self._result = group, group.stream.record(), _Result()

    def block_current_stream(self):
        cupy.cuda.get_current_stream().wait_event(self._end)

    def wait(self):
        self.block_current_stream()
        if not self._group.has_watchdog:
            self._end.synchronize()

    def is_completed(self):
        try:
            self._group.comm.check_async_error()
        except nccl.NcclError:
            if self._group.has_watchdog:
                _ledger.violation("torch's watchdog ended the process")
            if not self._result.done():
                self._result.set_result(_COMM_ERROR)
        return self._result.done() or self._end.done

    def get_future_result(self):
        is_told = self._group.has_watchdog or reports_success
        if is_told and self._end.done and not self._result.done():
            self._result.set_result(_SUCCESS)
        return self._result


class ProcessGroupNCCL:
    class Options:
        is_high_priority_stream = False

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._options = store, rank, size, options
        self.has_watchdog = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        self._checks_nan = os.environ.get("TORCH_NCCL_NAN_CHECK") == "1"
        if not self.has_watchdog and os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE") == "0":
            _ledger.violation("the flight recorder keeps events that have been freed")

    @staticmethod
    def get_runtime_nccl_version():
        version = nccl.get_version()
        return version // 10_000, version // 100 % 100, version % 100

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def eager_connect_single_device(self, device):
        if self._rank == 0:
            self._store.set("id", nccl.get_unique_id())
        self.comm = nccl.NcclCommunicator(self._size, self._store.get("id"), self._rank)
        self.stream = pool_stream(self._options.is_high_priority_stream)

    def _run(self, call, *arguments):
        self.stream.wait_event(cupy.cuda.get_current_stream().record())
        call(*arguments, self.stream.ptr)
        return Work(self)

    def _start_coalescing(self):
        nccl.groupStart()

    def _end_coalescing(self):
        return self._run(lambda stream: nccl.groupEnd())

    def _post(self, call, tensor, peer):
        if allocator == "cudaMallocAsync" and tensor.data.ptr != tensor.data.mem._block.ptr:
            raise RuntimeError("ptr not found in ptr_info")
        call(tensor.data.ptr, tensor.size, _code(tensor.dtype.name), peer, self.stream.ptr)

    def send(self, tensors, peer, tag):
        self._post(self.comm.send, tensors[0], peer)

    def recv(self, tensors, peer, tag):
        self._post(self.comm.recv, tensors[0], peer)

    def _in_place(self, tensor, options):
        if self._checks_nan and np.isnan(tensor.get()).any():
            raise RuntimeError("device-side assert triggered")
        return tensor.data.ptr, tensor.data.ptr, tensor.size, *_operation(tensor, options)

    def allreduce(self, tensors, options):
        return self._run(self.comm.allReduce, *self._in_place(tensors[0], options))

    def reduce(self, tensors, options):
        return self._run(self.comm.reduce, *self._in_place(tensors[0], options), options.rootRank)

    def _reduce_scatter_base(self, into, data, options):
        pointers = data.data.ptr, into.data.ptr
        return self._run(self.comm.reduceScatter, *pointers, into.size, *_operation(into, options))

    def broadcast(self, tensors, options):
        pointer, size = tensors[0].data.ptr, tensors[0].nbytes
        return self._run(
            self.comm.broadcast, pointer, pointer, size, _code("uint8"), options.rootRank
        )

    def _allgather_base(self, whole, own):
        pointers = own.data.ptr, whole.data.ptr
        return self._run(self.comm.allGather, *pointers, own.nbytes, _code("uint8"))

    def shutdown(self):
        self.comm.destroy()

    def abort(self):
        if hasattr(self, "comm"):
            self.comm.abort()

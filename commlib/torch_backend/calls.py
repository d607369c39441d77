"""The methods that torch.distributed calls on a backend, each made of commlib's public calls.

torch passes each method an options object. Its `asyncOp` chooses between commlib's blocking call
and the call's non-blocking twin. A program that calls a group directly may pass no options.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from commlib import CommError, Communicator, Request
from commlib.eager import eager
from commlib.torch_backend import tensors as arguments
from commlib.torch_backend.errors import Refused, for_torch
from commlib.torch_backend.tensors import each, message, only, per_rank, plain, reduction
from commlib.torch_backend.work import FINISHED, Backlog, Work

_Method = TypeVar("_Method", bound=Callable[..., Work])


def _called_by_torch(name: str, is_collective: bool = True) -> Callable[[_Method], _Method]:
    """Converts a method's errors. `name` is the function of torch.distributed that users call."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def call(self: Calls, *args: Any, **kwargs: Any) -> Work:
            try:
                return method(self, *args, **kwargs)
            except Refused as refusal:
                if is_collective:  # the other ranks get a mismatch that gives the reason
                    with suppress(CommError):
                        self.comm.ibarrier(name=f"in place of a refused {name}: {refusal}")
                error = Refused(f"rank {self.comm.rank}: {name}: {refusal}")
                raise for_torch(error, self.context) from None
            except CommError as error:
                raise for_torch(error, self.context) from None

        return cast(_Method, call)

    return decorate


def _root(options: Any, root: int) -> Any:
    return root if options is None else getattr(options, "rootRank", options)


@eager
class Calls:
    """`seconds` is the group's timeout. `context` ends each error, and says which group it is."""

    def set_up(self, comm: Communicator, seconds: float, context: str) -> None:
        self.comm, self.seconds, self.context = comm, seconds, context
        self.backlog = Backlog()
        self._starting = threading.Lock()  # a future's callback may start a call on its own thread

    def _seconds(self, options: Any) -> float:
        timeout = getattr(options, "timeout", None)  # which is negative unless it was set
        return self.seconds if timeout is None or timeout.days < 0 else timeout.total_seconds()

    def _work(
        self,
        requests: list[Request],
        filled: list[Tensor],
        options: Any,
        conclude: Callable[..., object] | None = None,
    ) -> Work:
        """Gives the work of a collective that has been started."""
        if self.backlog.works:
            self.backlog.settle_ended()
        return Work(requests, filled, self._seconds(options), self.context, self.backlog, conclude)

    def _issue(
        self, call: str, options: Any, filled: list[Tensor], *args: Any, **kwargs: Any
    ) -> Work:
        """Makes one of commlib's collectives, which fills the tensors `filled`."""
        if getattr(options, "asyncOp", True):
            with self._starting:
                request = getattr(self.comm, "i" + call)(*args, **kwargs)
            return self._work([request], filled, options)
        getattr(self.comm, call)(*args, timeout=self._seconds(options), **kwargs)
        if self.backlog.works:
            self.backlog.settle_ended()
        return FINISHED

    @_called_by_torch("barrier")
    def barrier(self, opts: Any = None) -> Work:
        """As on gloo, a barrier also ends this rank's earlier collectives."""
        settle_earlier = self.backlog.settler()
        if getattr(opts, "asyncOp", True):
            with self._starting:
                request = self.comm.ibarrier()
            return self._work([request], [], opts, settle_earlier)
        self.comm.barrier(timeout=self._seconds(opts))
        settle_earlier()
        return FINISHED

    @_called_by_torch("broadcast")
    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensor = only(tensors)
        return self._issue("broadcast", opts, [tensor], root=_root(opts, root), out=plain(tensor))

    @_called_by_torch("all_reduce")
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor, options = only(tensors), op if opts is None else opts
        out = plain(tensor)
        operand, name = reduction(out, options)
        if tensor.is_sparse:
            return self._reduce_sparse(tensor, operand.coalesce(), name, options)
        return self._issue("all_reduce", options, [tensor], operand, op=name, out=out)

    def _reduce_sparse(self, tensor: Tensor, operand: Tensor, op: str, options: Any) -> Work:
        if op != "sum" and not (op == "mean" and tensor.is_floating_point()):
            raise Refused("a sparse tensor takes only the op SUM, or AVG if it holds floats")
        what = f"all_reduce(op={op}) of a sparse {arguments.show(tensor)}"
        name = f"{what} with {tensor.sparse_dim()} sparse dims"
        with self._starting:
            request = self.comm.iall_gather((operand.indices(), operand.values()), name=name)
        add = partial(arguments.add_sparse, tensor, op)
        return self._work([request], [tensor], options, add)

    @_called_by_torch("all_reduce_coalesced")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        out = each(tensors)
        operand, op = reduction(out, opts)
        return self._issue("all_reduce", opts, tensors, operand, op=op, out=out)

    @_called_by_torch("reduce")
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int = 0) -> Work:
        tensor = only(tensors)
        out = plain(tensor)
        operand, name = reduction(out, opts if hasattr(opts, "reduceOp") else op)
        root = _root(opts, root)
        return self._issue("reduce", opts, [tensor], operand, root=root, op=name, out=out)

    @_called_by_torch("all_gather")
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        out = per_rank(outputs)
        return self._issue("all_gather", opts, out, plain(only(inputs)), out=each(out))

    @_called_by_torch("all_gather_coalesced")
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        filled = [tensor for tensors in outputs for tensor in tensors]
        return self._issue("all_gather", opts, filled, each(inputs), out=[*map(each, outputs)])

    @_called_by_torch("all_gather_into_tensor")
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        out = arguments.gathered(plain(output), input, self.comm.world_size)
        return self._issue("all_gather", opts, [output], plain(input), out=out)

    @_called_by_torch("all_gather_into_tensor")
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        size = self.comm.world_size
        places = [arguments.gathered(*pair, size) for pair in zip(each(outputs), inputs)]
        out = [[parts[rank] for parts in places] for rank in range(size)]
        return self._issue("all_gather", opts, outputs, each(inputs), out=out)

    @_called_by_torch("gather")
    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        out, root = per_rank(outputs) if outputs else [], _root(opts, root)
        return self._issue("gather", opts, out, plain(only(inputs)), root=root, out=each(out))

    @_called_by_torch("gather_single")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        root, size = opts.rootRank, self.comm.world_size
        out = arguments.gathered(plain(output), input, size) if root == self.comm.rank else None
        return self._issue("gather", opts, [output], plain(input), root=root, out=out)

    @_called_by_torch("scatter")
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        output, parts = only(outputs), each(per_rank(inputs)) if inputs else None
        root = _root(opts, root)
        return self._issue("scatter", opts, [output], parts, root=root, out=plain(output))

    @_called_by_torch("reduce_scatter")
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> Work:
        output, parts, options = only(outputs), each(per_rank(inputs)), op if opts is None else opts
        if len(parts) != self.comm.world_size:
            raise Refused(f"{self.comm.world_size} ranks need as many inputs, not {len(parts)}")
        if len({(part.dtype, part.shape) for part in parts}) == 1:
            return self.reduce_scatter_single(output, torch.stack(parts), options)
        # commlib's reduce_scatter cuts even parts, so each rank reduces all of these.
        out = [torch.empty_like(part) for part in parts]
        out[self.comm.rank] = plain(output)
        operand, name = reduction(parts, options)
        return self._issue("all_reduce", options, [output], operand, op=name, out=out)

    def _scattered(self, output: Tensor, input: Tensor, options: Any) -> dict[str, Any]:
        whole, out = arguments.scattered(plain(input), plain(output), self.comm.world_size)
        operand, op = reduction(whole, options)
        return {"x": operand, "op": op, "out": out}

    @_called_by_torch("reduce_scatter_tensor")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._issue("reduce_scatter", opts, [output], **self._scattered(output, input, opts))

    @_called_by_torch("reduce_scatter_tensor")
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        calls = [self._scattered(*pair, opts) for pair in zip(outputs, inputs)]
        with self._starting:
            requests = [self.comm.ireduce_scatter(**call) for call in calls]
        return self._work(requests, outputs, opts)

    @_called_by_torch("all_to_all")
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._issue("all_to_all", opts, outputs, each(inputs), out=each(outputs))

    @_called_by_torch("all_to_all_single")
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        counts = output_split_sizes, input_split_sizes, self.comm.world_size
        out, parts = arguments.exchanged(plain(output), plain(input), *counts)
        return self._issue("all_to_all", opts, [output], parts, out=out)

    # The names of these methods before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_called_by_torch("send", is_collective=False)
    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        request = self.comm.isend(message(tensors), dst, tag=tag)
        return Work([request], tensors, self.seconds, self.context)

    @_called_by_torch("recv", is_collective=False)
    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        request = self.comm.irecv(src, tag=tag, out=message(tensors))
        return Work([request], tensors, self.seconds, self.context, source=src)

    @_called_by_torch("recv", is_collective=False)
    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        request = self.comm.irecv_any(tag=tag, out=message(tensors))
        return Work([request], tensors, self.seconds, self.context)

    recvAnysource = recv_anysource  # as torch's C++ code spells it

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = timeout.total_seconds()

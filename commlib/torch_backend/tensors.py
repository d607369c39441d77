"""Turns the arguments of torch's calls into those of commlib's, or refuses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commlib.torch_backend.errors import Refused

_PREMULTIPLIED = "premultiplied sum"
_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
    ReduceOp.PREMUL_SUM: _PREMULTIPLIED,
}
_OPS = {hash(op): name for op, name in _NAMES.items()}  # a `ReduceOp` hashes as its kind does


def plain(tensor: Tensor) -> Tensor:
    """Gives a tensor on the same memory, so that, as on gloo, autograd sees no change."""
    if not tensor.is_cpu:
        raise Refused(
            f'the backend "commlib" takes CPU tensors, but this one is on {tensor.device}. Leave '
            'GPU tensors to NCCL: on torch 2.14 or later pass "cpu:commlib,cuda:nccl" as the '
            'backend, and on an older torch use new_group(backend="nccl")'
        )
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of one of torch's functional collectives
    return tensor.data


def each(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [plain(tensor) for tensor in tensors]


def only(items: Any) -> Any:
    """torch wraps most arguments in a list of one, which a direct caller may leave out."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise Refused(f"the call takes a list of one for each rank, but got a list of {len(items)}")
    return items[0]


def message(tensors: Any) -> Tensor:
    """Gives the tensor of a send or a receive. torch's own pipelines mix the shapes [] and [1]."""
    tensor = plain(only(tensors))
    return tensor if tensor.ndim else tensor[None]


def per_rank(lists: Any) -> list[Tensor]:
    """Gives the tensors, one for each rank, that torch wraps in a further list."""
    return list(lists if lists and isinstance(lists[0], Tensor) else only(lists))


def reduction(operand: Any, options: Any) -> tuple[Any, str]:
    """Gives the tensor or tensors to reduce, and commlib's op. `options` may be a bare op."""
    op = getattr(options, "reduceOp", options)
    name = "sum" if op is None else _OPS[hash(op)]
    if name is not _PREMULTIPLIED:
        return operand, name
    _, factor = op.__getstate__()

    def scaled(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            raise Refused(f"PREMUL_SUM takes floats, but the tensor is {show(tensor)}")
        return tensor * float(factor)

    return (scaled(operand) if isinstance(operand, Tensor) else [*map(scaled, operand)]), "sum"


def show(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _check_parts(whole: Tensor, part: Tensor, size: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != size * part.numel():
        raise Refused(f"{show(whole)} cannot hold one {show(part)} for each of the {size} ranks")


def _view(tensor: Tensor, *shape: int) -> Tensor:
    try:
        return tensor.view(shape)
    except RuntimeError:
        text = f"the output {show(tensor)} has the strides {tensor.stride()}"
        raise Refused(f"{text}, so it cannot be cut up by rank; make it contiguous") from None


def gathered(whole: Tensor, part: Tensor, size: int) -> tuple[Tensor, ...]:
    """Gives each rank's place in the output of an all_gather into one tensor."""
    _check_parts(whole, part, size)
    return _view(whole, size, *part.shape).unbind()


def scattered(whole: Tensor, part: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Shapes the input and output of a reduce_scatter, so that the parts lie along dim 0."""
    _check_parts(whole, part, size)
    part = part if part.ndim else part[None]
    return whole.reshape(size * len(part), *part.shape[1:]), part


def _rows(tensor: Tensor, counts: Sequence[int], size: int) -> Sequence[Tensor]:
    rows = len(tensor) if tensor.ndim else -1
    chosen = list(counts) or [rows // size] * size
    if len(chosen) != size or sum(chosen) != rows or min(chosen) < 0:
        how = f"into {list(counts)} rows" if counts else "evenly"
        raise Refused(f"{show(tensor)} cannot be split {how} among {size} ranks")
    return tensor.split_with_sizes(chosen)


def exchanged(
    out: Tensor, tensor: Tensor, out_counts: Sequence[int], counts: Sequence[int], size: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Cuts the output and the input of an all_to_all_single up by rank."""
    coming, going = _rows(out, out_counts, size), _rows(tensor, counts, size)
    if out.shape[1:] == tensor.shape[1:]:
        return coming, going
    return [_view(part, -1) for part in coming], [part.reshape(-1) for part in going]


def add_sparse(tensor: Tensor, op: str, parts: list[tuple[Tensor, Tensor]]) -> None:
    """Sets a sparse tensor to the sum or mean of the ranks' (indices, values)."""
    indices, values = torch.cat([i for i, _ in parts], 1), torch.cat([v for _, v in parts])
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total / len(parts) if op == "mean" else total)

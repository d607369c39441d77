"""Putting communication into the autograd graph, so that every rank runs all of its backward.

torch runs the backward of what the loss depends on, and that can differ between ranks. So each
communication also gives a dummy tensor, a link, which the next one on the same tape takes as an
input. Starting backward from the last link then runs them all, in exactly the reverse order. That
cannot deadlock if the forward did not: it is the same traffic with time reversed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from commlib import CommTimeout, UsageError
from commlib.autograd.trees import tensors_in, with_tensors
from commlib.eager import eager

Gradients = Sequence[Tensor | None]

_OPEN: ContextVar[Tape | None] = ContextVar("commlib_tape", default=None)
_TRACKER = ModuleTracker()


@eager
class Tape:
    """Records this thread's differentiable communication, so that backward misses none of it.

        with Tape() as tape:
            loss = ...
            tape.backward(loss)

    `send` and `recv` need a tape. Collectives need a tape only if some rank may leave a result
    unused. Leaving the block with recorded calls and no `backward` raises `UsageError`.
    """

    def __init__(self) -> None:
        self._link: Tensor | None = None
        self._edges: list[Edge] = []
        self._unwaited: dict[Callable[[], object], None] = {}  # the waits of its open receives
        self._running = False
        self._close: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        if self._close is not None:
            raise UsageError("this Tape is open already")
        before = _OPEN.set(self)
        self._close = lambda: _OPEN.reset(before)
        return self

    def backward(self, loss: Tensor | None = None) -> None:
        """Runs backward from `loss`, and through every call recorded since the last `backward`.

        Every rank calls it inside the `with` block, and a rank with no loss passes nothing. Returns
        None. If backward fails on one rank, the ranks that wait for that rank raise too.
        """
        try:
            if self._close is None:
                raise UsageError("call tape.backward inside the tape's `with` block")
            if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
                raise UsageError(f"loss must be a tensor of one value, or None, not {shown(loss)}")
            for wait in list(self._unwaited):
                self._finish(wait)
            roots = [root for root in (loss, self._link) if root is not None and root.requires_grad]
            if loss is not None and not roots:
                raise UsageError("loss needs no gradient, and the tape has recorded nothing")
            self._running = True
            for edge in self._edges:
                edge.prepare()
            # torch has one backward thread for each GPU, which ranks that are threads would share.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(roots)
        except BaseException as error:
            left = self._abandon(error)
            if isinstance(error, Exception) and not isinstance(error, CommTimeout):
                # All other ranks get to the next collective, by their backward or by this line.
                any(edge.interrupt(error) for edge in reversed(left))
            raise
        finally:
            self._link, self._edges, self._running = None, [], False

    def _finish(self, wait: Callable[[], object]) -> None:
        """The sender of a message waits for its gradients, even if nobody here waited for it."""
        try:
            wait()
        except CommTimeout as error:
            error.add_note("tape.backward waited for this irecv. Cancel one that gets no message.")
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._close is not None
        self._close()
        self._close = None
        if error is not None:
            self._abandon(error)
        elif self._link is not None:
            error = UsageError(
                "the Tape's block ended before tape.backward, so gradients would be lost. Call "
                "tape.backward(loss) inside it on every rank, or evaluate under torch.no_grad()"
            )
            self._abandon(error)
            raise error

    def _abandon(self, error: BaseException) -> list[Edge]:
        left, self._link, self._edges = self._edges, None, []
        self._unwaited.clear()
        for edge in left:
            edge.abandon(f"{type(error).__name__}: {error}")
        return left


def shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"a {type(value).__name__}"


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


def refuse_transforms() -> None:
    """Even a plain tensor is refused, as what comes from a peer would pass for a constant."""
    if torch._C._are_functorch_transforms_active():
        raise UsageError(
            "commlib.autograd cannot run inside torch.func's grad, jvp or vmap. Use backward, or "
            "torch.autograd.grad, outside them"
        )


def open_tape() -> Tape | None:
    # What a checkpoint computes again was recorded the first time.
    return None if in_backward() else _OPEN.get()


def checkpoint_frames() -> Iterator[str]:
    """The functions of torch.utils.checkpoint that are running. torch has no call that tells."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            yield frame.f_code.co_qualname
        frame = frame.f_back


class Edge:
    """One communication in the graph. A subclass moves its gradients."""

    _tape: Tape | None = None

    def backward(self, gradients: Gradients) -> Gradients:
        """Takes a gradient for each tensor that came, and gives one for each that went."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Is told that its tape's backward begins. Never waits."""

    def abandon(self, reason: str) -> None:
        """Tells a waiting sender, if there is one, that no gradient will come. Never waits."""

    def interrupt(self, error: Exception) -> bool:
        """Fails this backward on all ranks, if it is a collective's and has not yet succeeded."""
        return False

    def check_backward(self) -> None:
        if self._tape is not None and not self._tape._running:
            raise UsageError(
                "this communication was recorded on a Tape, so call tape.backward(loss), once, "
                "and not loss.backward() or torch.autograd.grad"
            )
        if torch.is_grad_enabled():
            raise UsageError("commlib.autograd has no second derivatives; drop create_graph=True")

    def attach(
        self, sent: Sequence[Tensor], message: Any, places: Sequence[int], tape: Tape | None = None
    ) -> Any:
        """`message`, in which the tensors at `places` now lead back through this edge."""
        self._tape = tape = tape or open_tape()
        link = None if tape is None else tape._link
        if link is None:  # this rank takes part even if nothing that it sent needs a gradient
            link = torch.empty((), device="cpu", requires_grad=True)
        tensors = tensors_in(message)
        apply: Callable[..., tuple[Tensor, ...]] = _Node.apply
        link, *came = apply(self, [tensors[place] for place in places], link, *sent)
        if tape is not None:
            tape._link = link
            tape._edges.append(self)
        for place, tensor in zip(places, came):
            tensors[place] = tensor
        return with_tensors(message, iter(tensors))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, edge: Edge, came: list[Tensor], link: Tensor, *sent: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.edge, ctx.devices = edge, [tensor.device for tensor in sent]
        ctx.set_materialize_grads(False)
        # A checkpoint recomputes when something saved is first needed, and only as far as the last
        # thing saved. Saving something here makes every rank repeat the same collectives, and
        # before their backward, whatever else it computes.
        ctx.save_for_backward(torch.empty(0))
        # The link's device decides which stream the backward of a send runs on.
        device = next((each.device for each in (*came, *sent) if not each.is_cpu), "cpu")
        return torch.empty((), device=device), *(tensor.detach() for tensor in came)

    @staticmethod
    @eager
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        back = ctx.edge.backward([None if g is None else g.to_dense() for g in gradients])
        return None, None, None, *(g if g is None else g.to(d) for g, d in zip(back, ctx.devices))

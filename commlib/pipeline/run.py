"""One stage's passes over one list of micro-batches.

A failure never breaks the schedule. The stage stops computing, and sends None in place of every
message that it still owes; a stage that receives None does the same. So no rank is left waiting,
no message is left over, and all raise together at the next `Grid.agree`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from commlib import CommError, UnsupportedType, UsageError
from commlib.pipeline import boundary, schedules, shards
from commlib.pipeline.boundary import Gradients, Root
from commlib.pipeline.grid import Grid
from commlib.pipeline.plan import Plan
from commlib.pipeline.queues import Inbox, Outbox


class Run:
    def __init__(
        self,
        grid: Grid,
        module: nn.Module,
        plan: Plan,
        schedule: str | None,
        criterion: Callable[..., Any] | None,
    ) -> None:
        """With no `schedule` nothing goes backward. With no `criterion` the outputs are kept."""
        self.outputs: list[Any] = []
        self.loss: Tensor | None = None
        self.differentiable = False  # whether any micro-batch's loss was
        self._grid, self._module, self._plan = grid, module, plan
        self._schedule, self._criterion = schedule, criterion
        self._first, self._last = grid.stage.is_first, grid.stage.is_last
        self._peer_failed = False
        # For each micro-batch in flight: where its backward pass starts, from which gradients
        # if this is the last stage, and what it fills.
        self._held: deque[tuple[list[Root], Gradients, Gradients]] = deque()
        self._targets = plan.targets

        comm, (tag, targets_tag, _) = grid.stages, plan.tags
        forward, backward = plan.count, plan.count if schedule else 0
        self._inputs = Inbox(comm, comm.rank - 1, tag, 0 if self._first else forward)
        self._gradients = Inbox(comm, comm.rank + 1, tag, 0 if self._last else backward)
        self._targets_due = plan.targets_travel and self._last
        self._from_first = Inbox(comm, 0, targets_tag, self._targets_due)
        self._to_next = Outbox(comm, comm.rank + 1, tag)
        self._to_previous = Outbox(comm, comm.rank - 1, tag)
        self._to_last = Outbox(comm, comm.world_size - 1, targets_tag)

    @property
    def _working(self) -> bool:
        return not (self._peer_failed or self._grid.failed)

    def finish(self) -> None:
        comm, plan = self._grid.stages, self._plan
        with self._grid.guard("step"):
            if self._schedule and not torch.is_grad_enabled():
                raise UsageError(
                    f"{self._grid.name} called step under no_grad, where nothing is "
                    "differentiable. For the loss alone, call evaluate."
                )
        if plan.targets_travel and self._first:
            copies = None
            with self._grid.guard("sending the targets"):
                copies = boundary.leave(plan.targets)[0]
            self._put(self._to_last, copies, "sending the targets")
        if self._targets_due:
            self._targets = self._take(self._from_first, "receiving the targets")
        for way, index in schedules.passes(self._schedule, comm.world_size - comm.rank, plan.count):
            run_pass = self._forward if way == "forward" else self._backward
            run_pass(index, f"the {way} pass of micro-batch {index}")
        for outbox in self._to_next, self._to_previous, self._to_last:
            outbox.drain()
        shards.reshard(self._module)

    def _take(self, inbox: Inbox, doing: str) -> Any:
        try:
            message = inbox.take()
        except Exception as error:  # a class that only the sender has registered, or its from_tree
            if isinstance(error, CommError) and not isinstance(error, UnsupportedType):
                raise
            with self._grid.guard(doing):
                raise
            return None
        self._peer_failed |= message is None
        return message

    def _put(self, outbox: Outbox, message: Any, doing: str) -> None:
        if self._working:
            with self._grid.guard(doing):
                outbox.put(message)
        if not self._working:
            outbox.put(None)
        outbox.trim()

    def _forward(self, index: int, doing: str) -> None:
        received = None if self._first else self._take(self._inputs, doing)
        message = None
        roots: list[Root] = []
        seeds: Gradients = []
        gradients: Gradients = []
        if self._working:
            with self._grid.guard(doing):
                if received is None:
                    given = self._plan.inputs[index]
                else:
                    given, gradients = boundary.enter(*received)
                output = self._module(given)
                if self._last:
                    roots, seeds = self._conclude(output, index)
                else:
                    output, slots, roots = boundary.leave(output)
                    message = output, slots
        if self._schedule:
            self._held.append((roots, seeds, gradients))
        if not self._last:
            self._put(self._to_next, message, doing)

    def _conclude(self, output: Any, index: int) -> tuple[list[Root], Gradients]:
        """Takes the last stage's output, and gives where backward starts, and from what."""
        if self._criterion is None:
            self.outputs.append(output)
            return [], []
        share = self._plan.shares[index]
        if not share:
            return self._conclude_weightless(output, index)
        loss = self._loss_of(output, index)
        part = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
        self.loss = part.detach() if self.loss is None else self.loss + part.detach()
        if not part.requires_grad:
            return [], []
        self.differentiable = True
        return [boundary.root_of(part)], [torch.ones_like(part)]

    def _conclude_weightless(self, output: Any, index: int) -> tuple[list[Root], Gradients]:
        """Other ranks may need this one in the collectives of the loss, and of the stage."""
        try:
            loss = self._loss_of(output, index)
        except Exception as error:  # a loss need not cope with having no tokens
            if isinstance(error, CommError) and not isinstance(error, UsageError):
                raise
            return boundary.zero_seeds(output)
        return boundary.zero_seeds(loss if loss.requires_grad else output)

    def _loss_of(self, output: Any, index: int) -> Tensor:
        assert self._criterion is not None
        targets = [] if self._targets is None else [self._targets[index]]
        loss = shards.whole(self._criterion(output, *targets))
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            came = f"a {type(loss).__name__}"
            if isinstance(loss, Tensor):
                came = f"{loss.dtype}{list(loss.shape)}"
            raise UsageError(
                f"{self._grid.name}: the loss must be a float tensor with one element, not {came}. "
                "Pass loss= to the runner, or return the loss from the last stage."
            )
        return loss

    def _backward(self, index: int, doing: str) -> None:
        roots, seeds, gradients = self._held.popleft()
        if not self._last:
            seeds = self._take(self._gradients, doing)
            self._to_next.trim()
        if self._working:
            with self._grid.guard(doing):
                boundary.resume(roots, seeds, bool(self._plan.shares[index]))
        if not self._first:
            self._put(self._to_previous, gradients, doing)

"""Training and running a torch model whose stages are on different ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from commlib import Communicator, MismatchError, UsageError
from commlib.eager import eager
from commlib.pipeline import plan, schedules, shards, tags
from commlib.pipeline.grid import Grid
from commlib.pipeline.parameters import Parameters
from commlib.pipeline.run import Run


def _own_loss(output: Any, *targets: Any) -> Any:
    if targets:
        raise UsageError("there are targets but nothing to compare them with; pass Runner(loss=)")
    return output


@eager
class Runner:
    """Runs micro-batches through a pipeline whose stages are the ranks of `comm`, in order.

    Every rank makes a runner, and calls each of its methods. An exception on one rank raises
    `PeerError` on the others, changes no gradient, and leaves the runner usable. Ranks that
    disagree on the arguments raise `MismatchError`.

    `module` is this rank's stage. The module takes one message, and returns the next stage's.
    `loss(output, target)` returns a micro-batch's mean loss, on the last stage. With no targets the
    call is `loss(output)`. With no `loss`, the last stage's output is the loss.
    `schedule` is "1f1b" or "gpipe".
    `tied` lists pairs of parameter names, (on the first stage, on the last), that are one weight.
    `replicas` is a communicator of the ranks that hold this same stage, each with its own data.

    Tied weights start from the first stage's values, and replicas from replica 0's parameters.
    """

    def __init__(
        self,
        comm: Communicator,
        module: nn.Module,
        *,
        loss: Callable[..., Tensor] | None = None,
        schedule: str = "1f1b",
        tied: Iterable[tuple[str, str]] = (),
        replicas: Communicator | None = None,
    ) -> None:
        grid = self._grid = Grid(comm, replicas)
        self._module, self._schedule = module, schedule
        self._loss = _own_loss if loss is None else loss
        offer = None
        place = (comm.rank, comm.world_size), shards.own_rank()
        places = grid.replicas.all_gather(place) if grid.replicas else []
        with grid.guard("the arguments of Runner"):
            if not isinstance(module, nn.Module):
                raise UsageError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
            if not isinstance(replicas, Communicator | None):
                raise UsageError(
                    f'replicas must be a communicator, such as mesh["dp"], not {replicas!r}'
                )
            if not callable(self._loss):
                raise UsageError(f"loss must be a function, not a {type(loss).__name__}")
            if isinstance(loss, nn.Module):
                trained = {each for each in loss.parameters() if each.requires_grad}
                if trained - set(module.parameters()):
                    raise UsageError(
                        "loss has parameters that module lacks, so replicas and the gradient "
                        "norm would miss them; make it a submodule of the last stage"
                    )
            if schedule not in schedules.NAMES:
                raise UsageError(
                    f"schedule must be one of {schedules.NAMES}, not {schedule!r}. "
                    "For forward passes alone, call forward or evaluate."
                )
            stages = [stage for stage, _ in places]
            if len(set(stages)) > 1:
                raise MismatchError(
                    "replicas must join ranks that hold the same stage, but theirs are "
                    f"{', '.join(f'{stage} of {count}' for stage, count in stages)}. Pass two "
                    'axes of one mesh, as in Runner(mesh["pp"], ..., replicas=mesh["dp"]).'
                )
            self._parameters = Parameters(grid, module, tied, {rank for _, rank in places})
            offer = {
                "schedule": schedule,
                "place": (grid.replica, grid.replicas.world_size if grid.replicas else 1),
                "tag": tags.for_new_run()[0],
                **self._parameters.description(),
            }
        rows = grid.agree("Runner", offer)
        if any(len({each["place"] for each in row}) > 1 for row in rows):
            raise MismatchError("every stage must pass the same axis of one mesh as replicas")
        if len(names := sorted({each["schedule"] for row in rows for each in row})) > 1:
            raise MismatchError(f"every stage must pass one schedule, not {' and '.join(names)}")
        Parameters.check(rows)
        self._in_lockstep = any(each["fsdp"] for row in rows for each in row)
        self._parameters.make_equal(rows[grid.replica])

    def _settle(self, call: str, micro_batches: Any, targets: Any, weights: Any) -> plan.Plan:
        settled = plan.settle(self._grid, call, micro_batches, targets, weights)
        if self._in_lockstep and len(set(settled.counts)) > 1:
            raise UsageError(
                f"the replicas have {settled.counts} micro-batches, but FSDP needs all of them in "
                "every pass. Fill up with micro-batches of weight 0."
            )
        return settled

    def step(
        self,
        micro_batches: Iterable[Any] | None = None,
        targets: Iterable[Any] | None = None,
        weights: Iterable[SupportsFloat] | None = None,
    ) -> Tensor:
        """Runs forward and backward, adds to each `grad`, and returns the loss on every rank.

        `micro_batches`, `targets` and `weights` are lists with an entry for each micro-batch. The
        first stage passes them, though `targets` and `weights` may come from the last stage
        instead. The loss is the mean over the micro-batches of all replicas, weighted by `weights`:
        pass token counts for a mean over tokens. Raises `UsageError` if no loss is differentiable.
        """
        settled = self._settle("step", micro_batches, targets, weights)
        with self._parameters.fresh_gradients():
            loss = self._mean_loss(settled, self._schedule)
            self._parameters.sum_gradients(settled.tags[-1])
        return loss

    def evaluate(
        self,
        micro_batches: Iterable[Any] | None = None,
        targets: Iterable[Any] | None = None,
        weights: Iterable[SupportsFloat] | None = None,
    ) -> Tensor:
        """Returns the loss that `step` would return, from forward passes alone.

        `micro_batches`, `targets` and `weights` are as in `step`.
        """
        settled = self._settle("evaluate", micro_batches, targets, weights)
        with torch.no_grad():
            return self._mean_loss(settled, None)

    def forward(self, micro_batches: Iterable[Any] | None = None) -> list[Any] | None:
        """Runs the list `micro_batches`, which the first stage passes, forward with no gradients.

        Returns the list of outputs on the last stage, and None on the other stages.
        """
        settled = self._settle("forward", micro_batches, None, None)
        run = Run(self._grid, self._module, settled, None, None)
        with torch.no_grad():
            run.finish()
        self._grid.agree("forward")
        return run.outputs if self._grid.stage.is_last else None

    def _mean_loss(self, settled: plan.Plan, schedule: str | None) -> Tensor:
        run = Run(self._grid, self._module, settled, schedule, self._loss)
        run.finish()
        rows = self._grid.agree("step" if schedule else "evaluate", (run.loss, run.differentiable))
        losses, differentiable = zip(*(row[-1] for row in rows))
        if schedule and not any(differentiable):
            raise UsageError(
                "the pipeline returned nothing differentiable: no micro-batch's loss has a "
                "gradient. Look for detach or a frozen model, or call evaluate in place of step."
            )
        return torch.stack([loss for loss in losses if loss is not None]).sum()

    def grad_norm(self) -> Tensor:
        """Returns the 2-norm of the whole model's gradient. A tied weight counts once."""
        return self._parameters.norm()

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales all gradients down to a 2-norm of at most `max_norm`.

        Returns the norm before the scaling. Raises `UsageError` if `max_norm` is negative.
        """
        with self._grid.guard("clip_grad_norm"):
            if not (isinstance(max_norm, Real) and max_norm >= 0):
                raise UsageError(f"max_norm must be a number of at least 0, not {max_norm!r}")
        norm = self.grad_norm()
        self._parameters.scale((float(max_norm) / (norm + 1e-6)).clamp(max=1))
        return norm

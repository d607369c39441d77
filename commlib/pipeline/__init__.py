"""Pipeline parallelism: `Stage` for any framework, and `Runner` for torch."""

from typing import TYPE_CHECKING, Any

from commlib.pipeline.stage import Stage

if TYPE_CHECKING:
    from commlib.pipeline.runner import Runner

__all__ = ["Runner", "Stage"]


def __getattr__(name: str) -> Any:
    if name != "Runner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from commlib.pipeline.runner import Runner  # here, so that Stage works with no torch

    return Runner

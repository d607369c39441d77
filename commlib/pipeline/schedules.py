"""The order of one stage's passes. Micro-batches go first in, first out, in both directions."""

from collections.abc import Callable, Iterator

# The most forward passes whose backward pass is still to come, given (stages left, micro-batches).
_HELD: dict[str, Callable[[int, int], int]] = {
    "1f1b": lambda stages_left, count: min(stages_left, count),
    "gpipe": lambda stages_left, count: count,
}
NAMES = tuple(_HELD)


def passes(schedule: str | None, stages_left: int, count: int) -> Iterator[tuple[str, int]]:
    """Gives ("forward" or "backward", micro-batch). With no schedule, only forward passes.

    `stages_left` counts this stage and those after it.
    """
    if schedule is None:
        yield from (("forward", index) for index in range(count))
        return
    held = _HELD[schedule](stages_left, count)
    yield from (("forward", index) for index in range(held))
    for index in range(count):
        yield "backward", index
        if index + held < count:
            yield "forward", index + held

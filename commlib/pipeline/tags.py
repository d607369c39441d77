"""The tags that pipelines use, far above those that people choose for their own messages."""

import itertools

STAGE = 0x7E00_0000
_PER_RUN = 3
_RUNS = 1 << 22
_started = itertools.count()


def for_new_run() -> list[int]:
    """Fresh tags, so that whatever an interrupted run left in flight never reaches a later one."""
    first = STAGE + 1 + next(_started) % _RUNS * _PER_RUN
    return list(range(first, first + _PER_RUN))

"""commlib's errors, in a form that programs written for torch.distributed catch too."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch.distributed as dist

from commlib.errors import CommError, PeerError, UsageError


class Refused(UsageError):
    """This rank's arguments to one of torch's calls cannot be used. Nothing has been sent."""


@cache
def _with_torchs_base(kind: Any) -> type[CommError]:
    members = {"__module__": "commlib", "__reduce__": lambda error: (_rebuilt, (kind, error.args))}
    return type(kind.__name__, (kind, dist.DistBackendError), members)


def _rebuilt(kind: Any, args: tuple[object, ...]) -> CommError:
    """Lets pickle carry an error, as torch's checkpoints do between ranks."""
    return _with_torchs_base(kind)(*args)


def for_torch(error: CommError, context: str) -> CommError:
    """Gives the same error as a `DistBackendError` too, which is a `RuntimeError`."""
    if isinstance(error, dist.DistBackendError):
        return error
    kind = UsageError if isinstance(error, Refused) else type(error)
    converted = _rebuilt(kind, (f"{error}{context}",))
    if isinstance(error, PeerError):
        vars(converted).update(rank=error.rank)
    return converted

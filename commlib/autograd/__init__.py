"""Communication that torch can differentiate.

Every gradient is that of the SUM of all ranks' losses. If every rank computes the same loss from a
shared result, divide that loss by the number of ranks.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commlib.autograd.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
    from commlib.autograd.messages import irecv, isend, recv, send, sendrecv
    from commlib.autograd.tape import Tape

__all__ = [
    "Tape",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "irecv",
    "isend",
    "recv",
    "reduce_scatter",
    "send",
    "sendrecv",
]

_HOMES = {"Tape": "tape"} | dict.fromkeys(
    ("irecv", "isend", "recv", "send", "sendrecv"), "messages"
)


# Loaded on first use, because commlib.sequence needs `agreement` where there is no torch.
def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'collectives')}"), name)


def __dir__() -> list[str]:
    return __all__

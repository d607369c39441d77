"""Send arrays between ranks with no shape, no dtype and no pickle, over MPI, torch or NCCL.

    with commlib.init() as comm:
        if comm.rank == 0:
            comm.send({"hidden": hidden, "step": 3}, dst=1)
        else:
            batch = comm.recv(src=0)

Start the ranks with `commlib run -n 2 script.py`. `Communicator` has the messages and collectives.
The packages `autograd`, `pipeline`, `sequence`, `weights` and `testing` build on those calls.
"""

from commlib.arrays.adapter import ArraySpec
from commlib.communicator import Communicator, Listener, Mesh, RecvChannel, SendChannel, Stats
from commlib.config import Config
from commlib.errors import (
    BackendUnavailable,
    CommError,
    CommTimeout,
    ConfigError,
    MismatchError,
    PeerError,
    ProtocolError,
    UnsupportedType,
    UsageError,
)
from commlib.objects.classes import register
from commlib.protocol import P2PBackend
from commlib.reshard.part import Part
from commlib.runtime.requests import Request, wait_all, wait_any
from commlib.start.spawning import spawn
from commlib.start.startup import init, wrap

__all__ = [
    "ArraySpec",
    "BackendUnavailable",
    "CommError",
    "CommTimeout",
    "Communicator",
    "Config",
    "ConfigError",
    "Listener",
    "Mesh",
    "MismatchError",
    "P2PBackend",
    "Part",
    "PeerError",
    "ProtocolError",
    "RecvChannel",
    "Request",
    "SendChannel",
    "Stats",
    "UnsupportedType",
    "UsageError",
    "init",
    "register",
    "spawn",
    "wait_all",
    "wait_any",
    "wrap",
]

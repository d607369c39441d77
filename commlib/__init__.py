"""Send arrays between ranks with no shape, no dtype and no pickle, over MPI, torch or NCCL."""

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

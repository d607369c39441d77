"""The exchange by which `commlib doctor` tests ranks. Run as a script, it is one of those ranks."""

from __future__ import annotations

import socket
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

import commlib
from commlib.peers.neighbours import Neighbours
from commlib.start import launch

_LENGTHS = (3, 1 << 18)  # one array travels inside the header's frame, and one after it
_INSTALL = {
    "torch": "install commlib's torch extra",
    "jax": "install commlib's jax extra",
    "cupy": "it needs a GPU, and commlib's cuda12 or cuda13 extra",
}


class Finding(msgspec.Struct):
    status: Literal["ok", "unavailable", "broken"]
    detail: str = ""


class Checkup(msgspec.Struct):
    backend: str
    overall: Finding
    frameworks: dict[str, Finding] = {}
    ranks: list[str] = []
    shared_memory: str = ""  # rank 0's


def failed(backend: str, error: Exception) -> Checkup:
    if isinstance(error, commlib.BackendUnavailable):
        return Checkup(backend, Finding("unavailable", str(error)))
    return Checkup(backend, Finding("broken", f"{type(error).__name__}: {error}"))


def _array(framework: str, values: Any) -> Any:
    """On a GPU, where the framework has one."""
    module = import_module("jax.numpy" if framework == "jax" else framework)
    array = module.asarray(values)
    return array.cuda() if framework == "torch" and module.cuda.is_available() else array


def _load(framework: str) -> Finding:
    try:
        if find_spec(framework) is None:
            return Finding("unavailable", f"not installed; {_INSTALL[framework]}")
        import_module(framework)
    except Exception as error:
        return Finding("broken", f"importing it fails ({error}); install it again")
    return Finding("ok", str(sys.modules[framework].__version__))


def _exchange(comm: commlib.Communicator, framework: str) -> Finding:
    """Passes arrays round the ring of ranks, and sums them."""
    rank, size = comm.rank, comm.world_size
    problem = None
    try:
        sent = [_array(framework, np.arange(n, dtype=np.int32) % 251 + rank) for n in _LENGTHS]
    except Exception as error:
        problem = f"rank {rank} cannot make an array ({error}); check its GPU and driver"
    if problems := list(filter(None, comm.all_gather(problem))):
        return Finding("broken", problems[0])
    before = (rank - 1) % size
    got = comm.sendrecv(sent, (rank + 1) % size, before) + comm.all_reduce(sent)
    base = [np.arange(n) % 251 for n in _LENGTHS]
    expected = [x + before for x in base] + [x * size + sum(range(size)) for x in base]
    right = all(
        type(a) is type(sent[0]) and a.tolist() == b.tolist() for a, b in zip(got, expected)
    )
    if wrong := [r for r, is_right in enumerate(comm.all_gather(right)) if not is_right]:
        return Finding("broken", f"ranks {wrong} received wrong data; do not train on this backend")
    return Finding("ok")


def neighbours_of(comm: commlib.Communicator) -> Neighbours:
    return comm._view.engine.membership.neighbours


def examine(backend: str, frameworks: Sequence[str], timeout: float) -> Checkup:
    """Every rank calls it."""
    loaded = {name: _load(name) for name in frameworks}  # before init, which looks for their GPUs
    with commlib.init(backend, timeout=timeout, trace="0") as comm:
        findings = {}
        for name, own in loaded.items():
            everyone = [Finding(*f) for f in comm.all_gather((own.status, own.detail))]
            lacking = [rank for rank, finding in enumerate(everyone) if finding.status != "ok"]
            if not lacking:
                findings[name] = _exchange(comm, name)
            elif len(lacking) == comm.world_size:
                findings[name] = everyone[0]
            else:
                findings[name] = Finding(
                    "broken", f"ranks {lacking}: {everyone[lacking[0]].detail}"
                )
        versions = [f"{name} {own.detail}" for name, own in loaded.items() if own.status == "ok"]
        facts = ", ".join([socket.gethostname(), comm.device, *versions])
        ranks, sharing = zip(*comm.all_gather((facts, neighbours_of(comm).describe())))
        if len(set(sharing)) > 1:
            ranks = tuple(f"{rank}, shared memory {how}" for rank, how in zip(ranks, sharing))
        return Checkup(comm.backend, Finding("ok"), findings, list(ranks), sharing[0])


def _main(folder: str, backend: str, timeout: str, *frameworks: str) -> None:
    result = Path(folder, f"{launch.detect().rank}.json")
    try:
        result.write_bytes(msgspec.json.encode(examine(backend, frameworks, float(timeout))))
    except commlib.CommError as error:
        result.write_bytes(msgspec.json.encode(failed(backend, error)))
        raise


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose trace.py would hide the standard library's
    _main(*sys.argv[1:])

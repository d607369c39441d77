"""Prints what this machine has, as JSON. It runs as a process of its own, since CUDA may hang."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec

_PACKAGES = re.compile(
    r"[cC]ython|cupy.*|torch|jax.*|nvidia-nccl.*|mpi4py|mpich|numpy|transformers"
)
_VARIABLES = ("CUDA_", "NCCL_", "TORCH_NCCL_", "PYTORCH_", "XLA_", "COMMLIB_")


def _cupy() -> dict[str, str]:
    cupy = import_module("cupy")
    if hasattr(cupy, "standin"):
        return {"GPUs": "none, or CuPy is not installed", "runs on": "stand-in"}
    if int(cupy.arange(1000).sum()) != 499_500:  # a faked runtime has devices, but runs no kernel
        raise RuntimeError("a kernel gave a wrong sum")
    cuda = cupy.cuda.runtime
    names = [cuda.getDeviceProperties(n)["name"].decode() for n in range(cuda.getDeviceCount())]
    return {
        "GPUs": ", ".join(names),
        "runs on": "GPU",
        "CUDA": f"driver {cuda.driverGetVersion()}, runtime {cuda.runtimeGetVersion()}",
    }


def _nccl() -> str:
    return str(import_module("cupy.cuda.nccl").get_version())


def _examples() -> str:
    if not (find_spec("torch") and import_module("torch").cuda.is_available()):
        return "no, as torch sees none"
    return "yes" if find_spec("transformers") else "no, as transformers is not installed"


def _mpi() -> str:
    import_module("mpi4py").rc(initialize=False)
    return str(import_module("mpi4py.MPI").Get_library_version()).splitlines()[0].rstrip("\0")


def _answer(question: Callable[[], str]) -> str:
    try:
        return question()
    except Exception as error:
        return repr(error)


def main() -> None:
    variables = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_VARIABLES))
    try:
        facts = _cupy()
    except Exception as error:
        facts = {"GPUs": f"none that works: {error!r}", "runs on": "nothing"}
    else:
        questions = {"NCCL": _nccl, "the examples can use a GPU": _examples, "MPI": _mpi}
        facts |= {name: _answer(question) for name, question in questions.items()}
    packages = {f"{d.name} {d.version}" for d in distributions() if _PACKAGES.fullmatch(d.name)}
    facts["Python"] = f"{platform.python_version()} on {platform.platform()}"
    facts["packages"] = ", ".join(sorted(packages))
    facts["variables"] = ", ".join(variables) or "none"
    print(f"\nfacts: {json.dumps(facts)}")


if __name__ == "__main__":
    main()

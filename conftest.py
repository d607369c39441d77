import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

STANDIN = str(Path(__file__).parent / "tests" / "standin")


def _use_the_standin_without_a_gpu():
    """Child jobs inherit the choice through PYTHONPATH."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a card
    has_gpu = any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))
    if has_gpu and find_spec("cupy"):
        return
    if has_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch's real streams cannot mix with made-up ones
    # Nor may the stand-in's pointers reach a CUDA-aware MPI: Open MPI 4, Open MPI 5, MPICH.
    os.environ.update(
        OMPI_MCA_opal_cuda_support="0", OMPI_MCA_accelerator="null", MPIR_CVAR_ENABLE_GPU="0"
    )
    sys.path.insert(0, STANDIN)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STANDIN, *paths]))


_use_the_standin_without_a_gpu()


@pytest.fixture(autouse=True)
def _gpu_rules_were_kept():
    if standin := sys.modules.get("cupy.standin"):
        standin.unload_kernels()  # so that no test passes only after another
    yield
    if standin := sys.modules.get("cupy.standin"):
        standin.check()


def pytest_collection_modifyitems(items):
    if {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID"} & set(os.environ):
        for item in items:
            if item.get_closest_marker("job"):
                item.add_marker(pytest.mark.skip(reason="launchers cannot be nested"))

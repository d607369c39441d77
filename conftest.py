import gc
import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from commlib.testing import pool

pytest_plugins = ["pytester"]

STANDIN = str(Path(__file__).parent / "tests" / "standin")
HAS_GPU = any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))
# Groups that take long. They start first, so that no worker is left running alone at the end.
# Those that mostly wait alternate with those that compute, so that no core is idle.
LONG = [
    "3-ranks",
    "test_compiled_code",
    "test_peer_faults",
    "4-ranks",
    "test_installed",
    "test_mishaps",
    "test_conformance_ways",
    "test_gpu_check",
    "3-ranks-apart",
    "test_networks",
    "test_docs",
    "test_surviving",
    "test_pytest_plugin",
    "test_torch_training",
    "test_vllm",
    "test_interrupts",
    "test_joining",
    "test_no_launcher",
    "test_costs",
    "test_neighbours",
]


def _use_the_standin_without_a_gpu():
    """Child jobs inherit the choice through PYTHONPATH."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a card
    if HAS_GPU and find_spec("cupy"):
        return
    if HAS_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch's real streams cannot mix with made-up ones
    # Nor may the stand-in's pointers reach a CUDA-aware MPI: Open MPI 4, Open MPI 5, MPICH.
    os.environ.update(
        OMPI_MCA_opal_cuda_support="0", OMPI_MCA_accelerator="null", MPIR_CVAR_ENABLE_GPU="0"
    )
    sys.path.insert(0, STANDIN)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STANDIN, *paths]))


_use_the_standin_without_a_gpu()
# A rank that waits inside MPICH then sleeps, and leaves its core to the rank that it waits for.
os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "256")
if os.environ.get("SOAK"):
    os.environ["WARM_FULL_EXIT"] = "1"


@pytest.fixture
def full_exit(monkeypatch):
    """Has warm jobs run torch's C++ destructors, where a thread that is left may crash or hang."""
    monkeypatch.setenv("WARM_FULL_EXIT", "1")


@pytest.fixture(autouse=True)
def _gpu_rules_were_kept():
    if standin := sys.modules.get("cupy.standin"):
        standin.unload_kernels()  # so that no test passes only after another
    yield
    if standin := sys.modules.get("cupy.standin"):
        standin.check()


def pytest_configure(config):
    """Where tests run side by side, has jobs and pools fork from one import of torch."""
    # Only the pytest that starts the workers has "tx". A GPU's driver does not survive a fork.
    if config.getoption("tx", None) and "WARM_PYTHON" not in os.environ and not HAS_GPU:
        import warm  # not at the top, as scripts/gpu-check runs this file outside pytest

        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ["WARM_PYTHON"] = stack.enter_context(warm.python())
    pool.PYTHON = os.environ.get("WARM_PYTHON", sys.executable)


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # or pytest and Python each walk through all that is left several times more


def _group(item):
    """Names the tests that share a worker: those of one file, or of one pool of many ranks."""
    if HAS_GPU and item.get_closest_marker("gpu"):
        return "gpu"  # one at a time on the card
    world = getattr(getattr(item, "callspec", None), "params", {}).get("_commlib_world")
    if getattr(world, "size", 0) > 2 and not world.threads:
        return f"{world.size}-ranks{'-apart' * bool(world.env)}"
    return item.path.stem


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or each garbage collection walks through all of torch
    if hasattr(config, "workerinput"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group(item)))
        items.sort(key=lambda item: [*LONG, _group(item)].index(_group(item)))
    if {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID"} & set(os.environ):
        for item in items:
            if item.get_closest_marker("job"):
                item.add_marker(pytest.mark.skip(reason="launchers cannot be nested"))

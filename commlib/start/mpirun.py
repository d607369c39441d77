"""Starting local ranks through the machine's mpirun."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from functools import cache

from commlib.errors import BackendUnavailable, ConfigError
from commlib.start import launch

# Open MPI otherwise refuses root and more ranks than cores, and pins each rank to one core.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


@cache
def _version(mpirun: str) -> bytes:
    return subprocess.run([mpirun, "--version"], capture_output=True, env=environment()).stdout


def _staying_here(mpirun: str, ranks: int) -> list[str]:
    """Inside a scheduler's allocation, mpirun would otherwise start its ranks through that."""
    version = _version(mpirun)
    if b"Intel(R) MPI" in version:
        return ["-bootstrap", "fork", "-hosts", "localhost"]
    if b"HYDRA" in version:
        return ["-launcher", "fork", "-hosts", "localhost"]
    return ["--host", f"localhost:{ranks}"] if b"(Open" in version else []


def command(ranks: int) -> list[str]:
    """This environment's own mpirun comes first, since mpi4py prefers its MPI library too."""
    chosen = os.environ.get("COMMLIB_MPIRUN")
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    mpirun = shutil.which(chosen or "mpirun", path=folders)
    if mpirun is None and chosen:
        raise ConfigError(f"COMMLIB_MPIRUN={chosen!r} is not a program that can be run")
    if mpirun is None:
        raise BackendUnavailable("mpirun is not installed; install an MPI, or `pip install mpich`")
    return [mpirun, *_staying_here(mpirun, ranks), "-n", str(ranks)]


def environment() -> dict[str, str]:
    """One compute thread for each rank, as under torchrun, unless the user says otherwise."""
    inherited = {name: os.environ[name] for name in os.environ.keys() - launch.VARIABLES}
    return {"OMP_NUM_THREADS": "1", **_OPEN_MPI, **inherited}

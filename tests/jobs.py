"""Starting whole jobs from tests, each with a deadline."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from commlib.start import mpirun

ROOT = Path(__file__).parent.parent
# For jobs that import torch: where tests run side by side, it starts at once. See tests/warm.
WARM = os.environ.get("WARM_PYTHON", sys.executable)
SOAK = bool(os.environ.get("SOAK"))
# For a slow test of code above the engine, which runs alike on both.
MPI_UNLESS_SOAK = ["mpi", "torch"] if SOAK else ["mpi"]
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "TERM": "dumb",  # Open MPI gives ranks a terminal, which would bring colours into their output
    "PYTEST_ADDOPTS": "-p no:hypothesispytest -p no:anyio -p no:huggingface_hub",  # slow to load
}
_claims = []


@dataclass
class Result:
    code: int
    output: str  # stdout and stderr together


def start(command, env=None, cwd=None):
    return subprocess.Popen(
        [str(part) for part in command],
        env=mpirun.environment() | _VARIABLES | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def finish(process, deadline=120):
    try:
        output, _ = process.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        for how in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, how)
                process.wait(5)
        output, _ = process.communicate(timeout=10)
        pytest.fail(f"{process.args} still ran after {deadline} s:\n{output}")
    return Result(process.returncode, output)


def run(command, env=None, cwd=None, deadline=120):
    return finish(start(command, env, cwd), deadline)


def under_mpirun(ranks, *arguments, python=sys.executable):
    return [*mpirun.command(ranks), python, *arguments]


def under_torchrun(ranks, *arguments, python=sys.executable):
    launcher = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc-per-node={ranks}", *arguments]


def script(folder, source, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def free_ports(count):
    """Gives ports that no other test gets while this process lives.

    They are below the range that the kernel hands out, so that no connection takes one meanwhile.
    """
    ports = []
    for port in range(10_000, 32_000):
        claim = socket.socket(type=socket.SOCK_DGRAM)  # the same number in UDP serves as a lock
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False

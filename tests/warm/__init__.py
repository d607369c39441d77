"""A stand-in for the `python` command whose processes have imported torch already.

Importing torch takes seconds, and the tests start hundreds of processes. So a server imports it
once, and forks for each command. The command itself is a small client, which hands over its
arguments, variables, folder and open files, passes signals on, and ends as the fork does.

The fork enters its caller's network and mount namespaces, but is no child of its caller. So tests
of process trees, of inherited limits or of what gets imported must use `sys.executable`.

A fork runs its exit handlers and frees its own objects, but leaves the server's packages as they
are. A test of how a process with torch ends needs the fixture `full_exit`.
"""

import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from commlib.start import mpirun

HERE = Path(__file__).parent


@contextmanager
def python():
    """Starts the servers, and gives the command's path."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="commlib-warm-")))
        command = folder / "python"
        client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), str(folder)])
        command.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        command.chmod(0o755)
        # Forks of one server agree in their addresses and hashes, which real ranks do not.
        for name in ("even", "odd"):
            with socket.create_server(str(folder / name), family=socket.AF_UNIX) as listener:
                server = subprocess.Popen(
                    [sys.executable, "-uP", HERE / "server.py", str(listener.fileno()), command],
                    env=mpirun.environment(),
                    stdin=subprocess.PIPE,  # whose closing ends it
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield str(command)

"""Starts fsdp_trainer.py and tp_server.py as two jobs, kills the server, and starts another.

python examples/train_and_serve.py [--tiny]
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

UPDATES = 3


def main(jobs):
    def launch(script, *arguments, launcher=(), **options):
        command = [sys.executable, "-m", "commlib", "run", "-n", "2", *launcher]
        path = Path(__file__).with_name(script)
        job = jobs.enter_context(subprocess.Popen([*command, path, *arguments], **options))
        jobs.callback(job.kill)
        return job

    arguments = [f"--updates={UPDATES}", *sys.argv[1:]]
    output = {"stdout": subprocess.PIPE, "text": True}
    trainer = launch("fsdp_trainer.py", *arguments, launcher=["--launcher=torchrun"], **output)
    server, updates = None, 0
    for line in trainer.stdout:
        print(line, end="", flush=True)
        if "Servers can connect at" in line:
            address = line.split()[-1]
            server = launch("tp_server.py", address)
        elif "Server 1 is" in line and (updates := updates + 1) == UPDATES:
            print("Killing the server, and starting another.", flush=True)
            server.kill()
            server = launch("tp_server.py", address)
        elif server is not None and server.poll():
            return "The server has failed."
    return trainer.wait() or (server and server.wait(60))


if __name__ == "__main__":
    with ExitStack() as jobs:
        sys.exit(main(jobs))

"""Asynchronous RL on a CPU: starts grpo_trainer.py and two rollout jobs, and replaces one of them.

python examples/grpo.py [--steps 16]
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

QUIET = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def main(jobs):
    def launch(ranks, script, *arguments, **options):
        launcher = ["-m", "commlib", "run", "-n", str(ranks), "--launcher=torchrun"] * (ranks > 1)
        command = [sys.executable, *launcher, Path(__file__).with_name(script), *arguments]
        job = jobs.enter_context(subprocess.Popen(command, env=QUIET | os.environ, **options))
        jobs.callback(job.kill)
        return job

    trainer = launch(2, "grpo_trainer.py", *sys.argv[1:], stdout=subprocess.PIPE, text=True)
    servers, heard, has_killed = [], "", False
    for line in trainer.stdout:
        print(line, end="", flush=True)
        if "can connect at" in line:
            address = line.split()[-1]
            servers.append(launch(2, "grpo_rollouts.py", address, "parallel"))
            servers.append(launch(1, "grpo_rollouts.py", address, "single"))
        heard += line
        if not has_killed and "parallel" in heard and heard.count("single") > 1:
            print('Killing the rollout job "single", and starting another.', flush=True)
            servers.pop().kill()
            has_killed = True
            servers.append(launch(1, "grpo_rollouts.py", address, "replacement"))
        if any(server.poll() for server in servers):
            return "A rollout job has failed."
    return trainer.wait()


if __name__ == "__main__":
    with ExitStack() as jobs:
        sys.exit(main(jobs))

import json
import os
import signal
import sys
import time
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.job

RUN = [sys.executable, "-m", "commlib", "run"]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def marked(folder):
    """The processes that inherited the test's mark: the launcher, ranks and their children."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if f"MARK={folder}\0".encode() in path.read_bytes() and alive(path.parent.name):
                found.append(path.parent.name)
        except OSError:
            pass
    return found


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_output_is_labelled_and_arguments_are_untouched(tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = __name__")
    script = jobs.script(
        tmp_path,
        """
        import json, os, sys
        import commlib, neighbour
        with commlib.init() as comm:
            print(json.dumps([__name__, comm.backend, comm.all_reduce(comm.rank), sys.argv[1:]]))
            os.write(1, b"[bold]half ")
            comm.barrier()
            os.write(1, b"a line[/red] :smile: \\xff\\n")
            print("no newline", end="", file=sys.stderr)
        """,
        name="my train.py",
    )
    arguments = ["--help", ":", "-n", "9", "--", "", "a b", "$HOME", "*", "--backend=x", "é"]
    result = jobs.run([*RUN, "-n", "3", "--backend", "MPI", script, *arguments])
    lines = [json.dumps(["__main__", "mpi", 3, arguments]), "no newline"]
    lines.append("[bold]half a line[/red] :smile: \ufffd")
    assert result.code == 0, result.output
    printed = result.output.splitlines()
    assert all(line.startswith(("[rank ", "[launcher] ")) for line in printed)  # MPI may warn too
    assert all(printed.count(f"[rank {rank}] {line}") == 1 for rank in range(3) for line in lines)


@pytest.mark.parametrize(
    ("backend", "fault", "code", "reason"),
    [
        ("mpi", "sys.exit(7)", 7, "exit code 7"),  # MPI_Finalize hides it from mpirun
        ("mpi", "os.kill(os.getpid(), 9)", 137, "signal 9"),
        ("torch", "os._exit(5)", 5, "exit code 5"),  # torchrun would say 1
    ],
)
def test_the_first_failure_gives_the_exit_code(tmp_path, backend, fault, code, reason):
    script = jobs.script(
        tmp_path,
        f"""
        import os, sys, commlib
        with commlib.init() as comm:
            comm.barrier()
            if comm.rank == 1:
                print("last words on", comm.backend)
                {fault}
            comm.recv(1)
        """,
    )
    if backend == "torch":  # as on a machine with no MPI
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mpi4py'] = None")
    result = jobs.run([*RUN, script], env={"MARK": str(tmp_path), "PYTHONPATH": str(tmp_path)})
    assert result.code == code, result.output
    assert f"[rank 1] last words on {backend}\n" in result.output
    assert f"commlib: rank 1 failed first, with {reason}" in result.output
    assert wait_for(lambda: not marked(tmp_path), 5)


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("mpirun", signal.SIGINT),
        ("mpirun", signal.SIGTERM),
        ("mpirun", signal.SIGKILL),
        ("torchrun", signal.SIGINT),
    ],
)
def test_a_signal_leaves_no_process(tmp_path, launcher, number):
    script = jobs.script(
        tmp_path,
        """
        import os, signal, subprocess, sys, time
        def stop(number, frame):
            print("saving after", signal.Signals(number).name)
            sys.exit()
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        worker = subprocess.Popen("trap '' INT TERM; echo; sleep 100", shell=True, stdout=-1)
        worker.stdout.readline()
        open(f"{os.getpid()}.ready", "w").close()
        time.sleep(100)
        """,
    )
    env = {"MARK": str(tmp_path), "TMPDIR": str(tmp_path)}
    process = jobs.start([*RUN, "--launcher", launcher, script], env=env, cwd=tmp_path)
    ready = wait_for(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
    running = marked(tmp_path)
    os.kill(process.pid, number)
    result = jobs.finish(process, 30)
    assert ready and len(running) > 4, result.output
    if number != signal.SIGKILL:
        assert result.code == 128 + number
        for rank in range(2):
            assert result.output.count(f"[rank {rank}] saving after {number.name}") == 1
    assert wait_for(lambda: not marked(tmp_path), 10)

"""Measures the import, a long wait, rings of 4 and 8 ranks on this machine, and tracing."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import commlib
from commlib.cli.bench import messages
from commlib.cli.bench.contestants import Field
from commlib.cli.bench.rounds import Contestant, race
from commlib.start import mpirun


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def microseconds(timing):
    low, high = timing.quartiles
    return f"{timing.median * 1e6:,.1f} µs ({low * 1e6:,.1f} to {high * 1e6:,.1f})"


def imports():
    def once(module):
        code = f"from time import time; t = time(); import {module}; print(time() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=env))

    # An installed package has its bytecode, so the first pair, which writes it, is left out.
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        pairs = [(once("commlib"), once("numpy")) for _ in range(8)][1:]
    ours, numpy = (f"{statistics.median(times) * 1e3:.0f} ms" for times in zip(*pairs))
    row("`import commlib` (goal: under 250 ms)", "", ours, f"NumPy alone: {numpy}")


def framework_of(comm):
    return "numpy" if comm.backend == "mpi" else "torch"


def raw_calls(comm, field):
    """The transport's own blocking send and receive."""
    field.peers  # noqa: B018 - starts the transport
    if comm.backend == "mpi":
        from mpi4py import MPI

        return MPI.COMM_WORLD.Send, MPI.COMM_WORLD.Recv
    import torch.distributed as dist

    return dist.send, dist.recv


def long_wait(comm, field, seconds):
    x, shares = messages.array((256,), framework_of(comm)), []
    for send, recv in ((comm.send, lambda x, src: comm.recv(src)), raw_calls(comm, field)):
        comm.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        if comm.rank == 0:
            recv(x, 1)
        else:
            time.sleep(seconds)
            send(x, 0)
        shares.append((time.process_time() - cpu) / (time.perf_counter() - wall))
    return f"CPU in a wait of {seconds:g} s", f"{shares[0]:.1%} of a core", f"raw: {shares[1]:.1%}"


def laps(name, comm, x, send, recv):
    """A message goes from rank 0 through every rank and back."""
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size

    def run(calls):
        for _ in range(calls):
            if comm.rank == 0:
                send(x, after)
            got = recv(before)
            if comm.rank != 0:
                send(got, after)
        return got

    return Contestant(name, "commlib", run, lambda got, calls: messages.equal(got, x))


def ring(comm, field, seconds):
    x, out = (messages.array((256,), framework_of(comm), seed) for seed in (0, 1))
    send, recv = raw_calls(comm, field)

    def raw_recv(src):
        recv(out, src)
        return out

    pair = [laps("commlib", comm, x, comm.send, comm.recv), laps("raw", comm, x, send, raw_recv)]
    ours, raw = race(comm, pair, seconds)
    title = f"1 KiB round {comm.world_size} ranks on {os.cpu_count()} cores"
    return title, microseconds(ours), f"raw: {microseconds(raw)}"


def tracing(comm, field, seconds):
    x = messages.array((256,), "numpy")
    with (
        tempfile.TemporaryDirectory() as folder,
        commlib.init(comm.backend, trace=folder) as traced,
    ):
        pair = [laps(name, c, x, c.send, c.recv) for name, c in (("on", traced), ("off", comm))]
        on, off = race(comm, pair, seconds)
    return "1 KiB round trip with `trace`", microseconds(on), f"without: {microseconds(off)}"


def on_ranks(backend, seconds):
    with commlib.init(backend) as comm, ExitStack() as stack:
        field = Field(comm, stack, "mpirun")
        for measure in (long_wait, tracing) if comm.world_size == 2 else (ring,):
            title, *figures = measure(comm, field, seconds)
            if comm.rank == 0:
                row(title, backend, *figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each measurement")
    parser.add_argument("--as-rank", metavar="BACKEND", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return on_ranks(options.as_rank, options.seconds)
    print("### Starting, waiting and tracing\n\nMedians, with quartiles in brackets.\n")
    row("case", "backend", "commlib", "beside")
    row(*["---"] * 4)
    imports()
    for backend in ("mpi", "torch"):
        for ranks in (2, 4, 8):
            script = [sys.executable, __file__, *sys.argv[1:], "--as-rank", backend]
            subprocess.run([*mpirun.command(ranks), *script], env=mpirun.environment(), check=True)
    print()


if __name__ == "__main__":
    main()

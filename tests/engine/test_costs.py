"""What the engine must not cost: leaks, idle processor time, quadratic work, and late imports."""

import ctypes
import gc
import os
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import jobs
import numpy as np
import pytest

import commlib
from commlib import _kernel as kernel

PROCESSES = ["mpi", "torch"]
SOAK = bool(os.environ.get("SOAK"))


@commlib.register
@dataclass
class Step:
    x: np.ndarray


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def malloc_bytes():
    """Gives what is in use of the C heap, or 0 where the C library does not say."""
    if (report := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    report.restype = MallocInfo
    counts = report().counts
    return counts[4] + counts[7]


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.ranks(2, backends=PROCESSES, deadline=3000 if SOAK else 120)
def test_messages_leak_no_reference_and_no_byte(comm, shared_memory):
    """Anything that one kind of call left behind would show once for each round, or more."""
    import torch

    small, large, text = np.ones(9, np.float32), np.ones(20_000, np.float32), "é" * 9
    tensor, peer = torch.ones(9), 1 - comm.rank
    plain = {text: [small, (1.5, None, True, text, b"b", 2**40)], (1, 2): tensor}
    fillable = [small, tensor, {text: [large, 3]}, Step(small), large[::2]]
    messages = [*fillable, plain, [large, large], torch.ones(20_000), bytes(300_000), 2**70]
    outs = [small + 0, tensor + 0, {text: [large + 0, 0]}, Step(small + 0), (large + 0)[::2]]

    def one_round(pair):
        for message in messages:
            request = pair.isend(message, peer)
            pair.recv(peer)
            request.wait()
        for message, out in zip(fillable, outs):
            commlib.wait_all([pair.irecv(peer, out=out), pair.isend(message, peer)])
        pair.send(small, peer, tag=1, timeout=30)
        with suppress(commlib.MismatchError):
            pair.recv(peer, tag=1, out=outs[2])
        pair.probe(peer, tag=1)
        pair.recv_any(tag=1)
        assert pair.irecv(peer, tag=2).cancel()
        with suppress(commlib.UnsupportedType):
            pair.send([small, object], peer)
        pair.sendrecv(small, comm.rank, comm.rank)
        pair.sendrecv(plain, peer, peer)
        pair.all_reduce(small, out=outs[0])
        pair.all_reduce({text: large})

    kinds = [each for each in vars(kernel).values() if isinstance(each, type)]
    watched = [small, large, tensor, text, plain, *messages, *outs, *kinds, small.dtype]
    watched += [np.dtype(np.uint8), np.ndarray, torch.Tensor, None, True, False, 0, 1, (), ""]

    def usage(pair):
        pair.barrier()
        gc.collect()
        return np.array(
            [malloc_bytes() // 32, sys.getallocatedblocks(), *map(sys.getrefcount, watched)]
        )

    rounds = 6250 if SOAK else 50  # four stretches of those, with 20 messages each way in a round
    with commlib.init(comm.backend, timeout=60, shared_memory=shared_memory) as pair:
        usages = np.zeros((4, 2 + len(watched)), int)
        for row in usages:
            for _ in range(rounds):
                one_round(pair)
            row[:] = usage(pair)
    # A pool that grows once, here or in the backend, does not grow in every stretch.
    growths = np.diff(usages, axis=0)
    if comm.backend == "torch" and not (shared_memory or SOAK):
        growths[:, 0] = 0  # torch keeps a record of its last 2,000 collectives
    assert growths[:, :2].min(0).max() < min(rounds * 0.8, 500), growths[:, :2]
    assert abs(growths[:, 2:]).min(0).max() < 40, growths[:, 2:]


@pytest.mark.ranks(2, backends=PROCESSES)
def test_idle_communicators_cost_little(comm):
    """Each may take under 0.4% of a core."""
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(commlib.init(comm.backend, timeout=60)).barrier()
        time.sleep(1.7)  # their naps grow for this long
        start = time.process_time()
        time.sleep(1)
        used = time.process_time() - start
        assert used < 0.075


@pytest.mark.parametrize("how", ["left a group", "closed"])
@pytest.mark.ranks(3, backends=["mpi"])
def test_pending_receives_cost_no_more_once_a_peer_has_gone(comm, how):
    """Quadratic work on this many would take minutes."""
    count, group = 20_000, comm.split(0)
    if comm.rank == 2:
        (comm if how == "closed" else group).close()
        return
    with pytest.raises(commlib.PeerError):
        group.recv(2)
    start, peer = time.process_time(), 1 - comm.rank
    for tag_of in (lambda number: number, lambda number: 0):
        receive = comm.irecv_any if comm.rank else lambda tag: comm.irecv(peer, tag=tag)
        requests = [receive(tag=tag_of(number)) for number in range(count)]
        group.sendrecv(None, peer, peer)
        for number in range(count):
            comm.send(number, peer, tag=tag_of(number))
        got = commlib.wait_all(requests)
        assert got == [(peer, n) if comm.rank else n for n in range(count)]
    assert time.process_time() - start < 20


@pytest.mark.job
def test_the_first_bfloat16_array_imports_nothing_inside_a_deadline(tmp_path):
    """Rank 1 has no torch, and learns at start-up that its peer has."""
    source = """
        import os, sys
        import commlib

        if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0":
            import torch
        with commlib.init("mpi", timeout=100) as comm:
            assert "ml_dtypes" in sys.modules
            if comm.rank:
                print("got", comm.recv(0, framework="numpy").dtype, "torch" in sys.modules)
            else:
                comm.send(torch.ones(3, dtype=torch.bfloat16), 1)
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    assert result.code == 0 and "got bfloat16 False" in result.output, result.output


@pytest.mark.job
@pytest.mark.parametrize("imports", ["commlib, torch._dynamo", "torch._dynamo, commlib"])
@pytest.mark.parametrize(
    "frames", ["None", "Names()", "Names(_FrameExecStrategy=bool, _FrameAction=Names(SKIP=0))"]
)
def test_a_torch_without_the_private_names_still_imports_its_compiler(tmp_path, frames, imports):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/_dynamo.py").touch()
    source = "from types import SimpleNamespace as Names\n"
    source += f"_C = Names(_dynamo=Names(eval_frame={frames}))"
    jobs.script(tmp_path / "torch", source, "__init__.py")
    code = f"import {imports}; commlib.Communicator; print(torch.__file__)"
    result = jobs.run([sys.executable, "-c", code], cwd=tmp_path)
    assert result.code == 0 and str(tmp_path) in result.output, result.output


@pytest.mark.job
def test_a_python_without_the_gil_is_refused():
    """The kernel's lock relies on it."""
    code = "import sys; sys._is_gil_enabled = lambda: False; import commlib"
    assert "ImportError: commlib needs the GIL" in jobs.run([sys.executable, "-c", code]).output

"""Transfers that hang or fail on the GPU: who is told, when, and how the job ends."""

import threading
import time

import jobs
import pytest
from devices import (
    DIRECT,
    LARGE,
    REAL,
    capture,
    cp,
    late,
    open_channel,
    same,
    set_timeout,
    side_stream,
    standin_only,
    swap,
    values,
)

import commlib

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("call", ["channel", "all_reduce"])
@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_stuck_transfer_is_logged_and_raised_at_the_next_call(comm, call, caplog):
    x = cp.zeros(LARGE, "f4")
    channel = open_channel(comm, x)
    if comm.rank == 0:
        with pytest.raises(commlib.PeerError, match="unfinished on the GPU"):
            comm.send(None, 1)
            comm.recv(1)
        return
    comm.recv(0)
    set_timeout(comm, 0.3)
    got = channel.recv() if call == "channel" else comm.all_reduce(x, check=False)
    got.get()  # the abort frees the stream, and nothing is thrown into this thread
    assert "undefined" in caplog.text
    with pytest.raises(commlib.CommTimeout, match="unfinished on the GPU.*\n.*undefined"):
        comm.close() if call == "channel" else comm.send(x, 0)


@pytest.mark.job
def test_a_job_may_choose_to_end_before_undefined_data_is_read(tmp_path):
    source = """
        import commlib, cupy, time
        comm = commlib.init("nccl", timeout=60, on_gpu_failure="exit")
        if comm.rank == 0:
            time.sleep(30)
        comm._session.engine.timeout = 0.3
        print("read", comm.all_reduce(cupy.ones(100_000), check=False).get())
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)), deadline=25)
    assert result.code and "unfinished on the GPU" in result.output, result.output
    assert "read [" not in result.output


@standin_only
@pytest.mark.parametrize("ends_early", [False, True])
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_an_nccl_error_fails_every_rank_and_aborts_every_link(ends_early):
    links = cp.standin.open_communicators()
    with commlib.init("nccl", timeout=60) as comm:
        x = cp.asarray(values(0))
        with pytest.raises(commlib.PeerError, match="failed on the GPU.*NCCL"):
            comm.barrier()
            if comm.rank == 0:
                comm.send(x, 1)
                comm.recv(1)
            cp.standin.break_nccl(ends_early)
            with side_stream():
                comm.all_reduce(x, check=False)  # so that two links are stuck at once
            comm.recv(0)
            comm.recv(0)
        with pytest.raises(commlib.PeerError):
            comm.barrier()
    assert cp.standin.open_communicators() <= links


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_peers_failure_ends_a_replay(comm):
    stream, graphs = side_stream(), []
    with stream:
        x = comm.all_reduce(cp.ones(3, "f4"), check=False)
        x.get()
    with capture(stream, graphs):
        comm.all_reduce(x, out=x, check=False)
    if comm.rank == 0:
        comm.recv(1)
        graphs.clear()
        with pytest.raises(KeyError), comm:
            raise KeyError("no such batch")
        return
    # The peer's abort may reach this rank before its reason does.
    with pytest.raises(commlib.PeerError, match="no such batch|failed on the GPU"), stream:
        graphs[0].launch()
        comm.send(None, 0)
        x.get()
        comm.barrier()
    stream.synchronize()


@pytest.mark.parametrize("blocker", ["freeing memory", "loading a kernel"])
@pytest.mark.ranks(2, backends=DIRECT, deadline=30)
def test_a_stuck_transfer_times_out_while_the_program_is_inside_the_driver(comm, blocker):
    """Such a call may hold a lock of CUDA's that commlib's polls need."""
    x = cp.zeros(LARGE, "f4")
    comm.all_reduce(x).get()
    if comm.rank == 0:
        with pytest.raises(commlib.PeerError, match="unfinished on the GPU"):
            comm.recv(1)
        return
    cp.empty(64 << 20, "u1")  # so that the pool has something to free
    set_timeout(comm, 0.3)
    comm.all_reduce(x, check=False)
    if blocker == "freeing memory":
        cp.get_default_memory_pool().free_all_blocks()
    else:
        cp.tanh(x)
    x.get()
    with pytest.raises(commlib.CommTimeout, match="unfinished on the GPU"):
        comm.barrier()


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=30)
def test_a_stuck_transfer_times_out_even_if_cuda_answers_no_query(comm):
    x = cp.zeros(LARGE, "f4")
    comm.all_reduce(x).get()
    if comm.rank == 0:
        with pytest.raises(commlib.PeerError, match="unfinished on the GPU"):
            comm.recv(1)
        return
    set_timeout(comm, 0.3)
    with pytest.raises(commlib.CommTimeout, match="unfinished on the GPU.*\n.*undefined"):
        comm.all_reduce(x, check=False)
        with cp.standin.blocked_queries():
            comm.barrier(timeout=20)


@pytest.mark.ranks(2, backends=["nccl"], deadline=30)
def test_polls_avoid_cupys_query_which_holds_the_gil(comm, monkeypatch):
    if not REAL:
        monkeypatch.setattr("commlib.arrays.capture._driver", lambda: cp.standin)
    queries, query = [], cp.cuda.runtime.eventQuery
    monkeypatch.setattr(cp.cuda.runtime, "eventQuery", lambda e: queries.append(e) or query(e))
    same(swap(comm, late(values(comm.rank))), values(1 - comm.rank))
    comm.close()
    assert not queries


@pytest.mark.parametrize("thread", ["caller", "background"])
@pytest.mark.ranks(2, backends=DIRECT, deadline=30)
def test_a_cold_call_has_a_deadline(comm, thread, monkeypatch):
    """Rank 1 agrees to a sub-group's first collective, and then never calls NCCL."""
    group, x = comm.split(0), cp.zeros(LARGE, "f4")
    if comm.rank:
        link = type(comm._session.whole.gpu_link)
        monkeypatch.setattr(link, "reduce", lambda *_: None)
        with pytest.raises(commlib.PeerError, match="unfinished on the GPU"):
            group.all_reduce(x)
            comm.recv(0, timeout=10)
        return
    set_timeout(comm, 0.3)
    began = time.monotonic()
    with pytest.raises(commlib.CommTimeout, match="unfinished on the GPU"):
        if thread == "caller":
            group.all_reduce(x, timeout=20).get()
        else:
            group.iall_reduce(x)
            while comm._session.engine.failure is None and time.monotonic() < began + 10:
                time.sleep(0.01)  # any call would drive the engine
        comm.barrier(timeout=20)
    assert time.monotonic() < began + 10


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=30)
def test_an_abort_lets_a_call_leave_nccl_first(comm, monkeypatch):
    from cupy.cuda import nccl

    x = cp.zeros(3, "f4")
    comm.barrier()
    if comm.rank == 0:
        comm.recv(1)
        with pytest.raises(KeyError), comm:
            raise KeyError("no such batch")
        return
    monkeypatch.setattr(nccl, "call_seconds", 0.3)
    threading.Timer(0.05, comm.send, (None, 0)).start()
    with pytest.raises(commlib.PeerError, match="no such batch"):
        comm.all_reduce(x, check=False)
        comm.barrier()
    comm.close()
    cp.standin.check()


@standin_only
@pytest.mark.ranks(1, backends=["nccl"], deadline=30, timeout=5)
def test_a_crashed_kernel_is_named_at_once(comm):
    with cp.standin.crashed_kernel(), pytest.raises(commlib.PeerError, match="IllegalAddress"):
        comm.all_reduce(cp.zeros(3, "f4"))
        comm.recv(0)


@standin_only
@pytest.mark.parametrize("call", ["barrier", "close", "a sub-group's close"])
@pytest.mark.ranks(1, backends=["nccl"], deadline=30)
def test_the_very_next_call_vouches_for_a_replay(comm, call):
    stream, graphs, x, group = side_stream(), [], cp.zeros(3, "f4"), comm.split(0)
    with capture(stream, graphs):
        comm.all_reduce(x, out=x, check=False)
    comm.all_reduce(x).get()
    comm.barrier()
    cp.standin.break_nccl(ends_early=True)
    graphs.pop().launch(stream)
    stream.synchronize()
    with pytest.raises(commlib.PeerError, match="in a CUDA graph.*\n.*undefined"):
        {"barrier": comm.barrier, "close": comm.close}.get(call, group.close)()


@pytest.mark.job
def test_a_job_that_used_undefined_data_and_made_no_further_call_exits_non_zero(tmp_path):
    source = """
        import commlib, cupy
        comm = commlib.init("nccl", timeout=60)
        x = cupy.zeros(100_000)
        if comm.rank == 0:
            try:
                comm.recv(1)
            except commlib.PeerError:
                pass
        else:
            comm._session.engine.timeout = 0.3
            comm.all_reduce(x, check=False).get()
            print("saved")
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)), deadline=60)
    assert result.code and "saved" in result.output, result.output
    assert "at exit: CommTimeout" in result.output and "undefined" in result.output

"""commlib leaves the program's current stream, its captures and its graphs as they are."""

import threading
import time

import jobs
import pytest
from devices import (
    DIRECT,
    LARGE,
    REAL,
    busy,
    capture,
    cp,
    late,
    open_channel,
    real_only,
    same,
    side_stream,
    values,
)

import commlib

pytestmark = pytest.mark.gpu


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_stream_that_was_chosen_with_use_stays_current(comm):
    peer, stream = 1 - comm.rank, side_stream()
    stream.use()
    try:
        x = cp.asarray(values(comm.rank))
        with comm.using(stream=side_stream()):
            stream.synchronize()
            comm.send(x, peer)
        assert cp.cuda.get_current_stream() == stream
        same(comm.irecv(peer).wait(), values(peer))
        assert cp.cuda.get_current_stream() == stream
        comm.all_reduce(x).get()
        stream.begin_capture()
        comm.all_reduce(x, out=x, check=False)
        current = cp.cuda.get_current_stream()
        stream.end_capture()
        assert current == stream
    finally:
        cp.cuda.Stream.null.use()


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_graph_takes_many_small_arrays(comm):
    stream, graphs = side_stream(), []
    with stream:
        arrays = [cp.zeros(n, "f4") for n in range(1, 13)]
        channel = open_channel(comm, arrays)

        def step():
            (channel.recv if comm.rank else channel.send)(arrays)
            comm.all_reduce(arrays, out=arrays, check=False)

        step()
        stream.synchronize()
    with capture(stream, graphs):
        step()
    with stream:
        for array in arrays:
            array[...] = cp.asarray(values(comm.rank, array.shape))
        graphs[0].launch()
        for array in arrays:
            same(array, 2 * values(0, array.shape))


@pytest.mark.parametrize("pending", ["staged send", "gated send", "unclaimed message"])
@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_host_call_spoils_no_capture_in_torchs_mode(comm, pending, monkeypatch):
    if not REAL:
        monkeypatch.setattr("commlib.arrays.capture._driver", lambda: cp.standin)
    # commlib's threads relax their mode as they start, so they must start after that.
    with commlib.init(comm.backend, timeout=20) as comm:
        peer, stream, graphs = 1 - comm.rank, side_stream(), []
        x = late(values(comm.rank))
        comm.all_reduce(x).get()
        comm.barrier()
        with side_stream(), comm.using(direct=pending != "staged send"):
            busy(0.1)
            if pending == "gated send":
                comm.all_reduce(x, check=False)
            request = comm.isend(x, peer)
        with capture(stream, graphs, mode=cp.cuda.runtime.streamCaptureModeGlobal):
            end = time.monotonic() + 0.15
            while comm.all_reduce(time.monotonic() < end):
                pass
        request.wait()
        same(comm.recv(peer), values(peer))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_close_does_not_wait_for_a_graph(comm):
    stream, graphs, x = side_stream(), [], cp.zeros(LARGE, "f4")
    comm.all_reduce(x).get()
    with capture(stream, graphs):
        comm.all_reduce(x, out=x, check=False)
    comm.close()
    assert "commlib-gpu-close" not in [thread.name for thread in threading.enumerate()]


@real_only
@pytest.mark.job
@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_a_torch_job_may_end_with_a_graph_alive(tmp_path, ending):
    source = f"""
        import contextlib, commlib, torch
        with contextlib.suppress(KeyError, commlib.PeerError), commlib.init("torch") as comm:
            x = comm.all_reduce(torch.ones(3, device=comm.device))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                comm.all_reduce(x, out=x, check=False)
            graph.replay()
            print("sum %s" % x.sum().item())
            comm.barrier()
            {ending}
    """
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch sees no GPU")
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)), deadline=60)
    assert result.code == 0 and "sum 12.0" in result.output, result.output

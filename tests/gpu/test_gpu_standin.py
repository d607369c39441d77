"""The stand-in catches the faults that the other tests rely on it to catch."""

import threading

import numpy as np
import pytest
from devices import busy, capture, cp, side_stream, standin_only, stream_held

pytestmark = [pytest.mark.gpu, standin_only]


def broke(rule):
    with pytest.raises(cp.standin.Violation, match=rule):
        cp.standin.check()


def test_a_missing_wait_gives_stale_values():
    x, side = cp.zeros(3), side_stream()
    x.get()
    with stream_held():
        x += 1
        with side:
            assert x.tolist() == [0, 0, 0]
    assert x.tolist() == [1, 1, 1]


def test_memory_that_another_stream_needs_must_not_be_freed():
    x, side, main = cp.ones(3), side_stream(), cp.cuda.get_current_stream()
    with side:
        with stream_held():
            copy = x.copy()
            del x
            main.synchronize()
        side.synchronize()
        broke("freed while")
        assert copy.tolist() != [1, 1, 1]


def test_a_device_synchronize_fails_the_test_even_if_it_is_caught():
    with pytest.raises(AssertionError):
        cp.cuda.Device().synchronize()
    broke("synchronized")
    with pytest.raises(cp.standin.Violation), cp.standin.forbid("to_host"):
        cp.ones(1).get()


def test_a_graph_needs_its_temporaries():
    stream, graphs, x = side_stream(), [], cp.ones(3)
    with capture(stream, graphs):
        x += x * 2
    with pytest.raises(AssertionError):
        graphs[0].launch(stream)
    broke("was freed")


@pytest.mark.ranks(2, backends=["mpi"], deadline=60)
def test_nccls_rules(comm, monkeypatch, fresh_nccl):
    from cupy.cuda import nccl

    peer = 1 - comm.rank

    def connect():
        token = comm.broadcast(None if comm.rank else nccl.get_unique_id())
        return nccl.NcclCommunicator(2, token, comm.rank)

    with cp.cuda.Device(0):
        with pytest.raises(nccl.NcclError):
            connect()
        monkeypatch.setenv("NCCL_HOSTID", str(comm.rank))
        with pytest.raises(nccl.NcclError):
            connect()  # as it has read its variables already
        cp.standin.restart_nccl()
        link, x = connect(), cp.asarray(np.float32([1, np.nan][comm.rank]))
        pointer, null = x.data.ptr, cp.cuda.Stream.null

        link.allReduce(pointer, pointer, 1, nccl.NCCL_FLOAT32, nccl.NCCL_MAX, 0)
        assert x.item() == 1

        if comm.rank == 0:
            cold = threading.Thread(target=link.send, args=(pointer, 2, nccl.NCCL_UINT8, 1, 0))
            cold.start()
            cold.join(0.05)
            assert cold.is_alive()
        comm.barrier()
        if comm.rank == 0:
            cold.join()
            link.recv(pointer, 4, nccl.NCCL_UINT8, 1, 0)
            null.synchronize()
        else:
            link.recv(pointer, 4, nccl.NCCL_UINT8, 0, 0)
            link.send(pointer, 4, nccl.NCCL_UINT8, 0, 0)
            null.synchronize()
            broke("2 bytes met a receive of 4")

        streams = side_stream(), side_stream()
        link.send(pointer, 4, nccl.NCCL_UINT8, peer, streams[0].ptr)
        link.recv(pointer, 4, nccl.NCCL_UINT8, peer, streams[1].ptr)
        busy(0.05)
        null.synchronize()
        assert not streams[0].done and not streams[1].done
        comm.barrier()
        link.abort()
        streams[1].synchronize()
        assert x.item() != 1

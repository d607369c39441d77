"""Stage: messages between neighbours."""

import sys

import jobs
import numpy as np
import pytest

import commlib
from commlib.pipeline import Stage

HOST = ["local", "mpi", "torch"]


@pytest.mark.ranks(1, 2, 3, backends=HOST, deadline=60)
def test_messages_reach_the_neighbours(comm):
    stage, rank, size = Stage(comm), comm.rank, comm.world_size
    assert (stage.is_first, stage.is_last) == (rank == 0, rank == size - 1)

    def made_by(sender, length):
        return {"from": sender, "x": np.arange(length + sender)}

    def check(message, sender, length):
        np.testing.assert_equal(message, made_by(sender, length) if 0 <= sender < size else None)

    for n in (3, 200_000):
        own = made_by(rank, n)
        assert stage.send_forward(own) is None
        assert stage.send_backward(own) is None
        check(stage.recv_backward(), rank + 1, n)
        check(stage.recv_forward(), rank - 1, n)
        check(stage.send_forward_recv_forward(own), rank - 1, n)
        check(stage.send_backward_recv_backward(own), rank + 1, n)
        check(stage.send_backward_recv_forward(own), rank - 1, n)
        check(stage.send_forward_recv_backward(own), rank + 1, n)


@pytest.mark.ranks(2, backends=["local"], deadline=60)
def test_options_and_the_users_own_messages(comm):
    import torch

    stage = Stage(comm)
    if stage.is_first:
        comm.send("mine", dst=1)
        stage.send_forward(np.arange(3))
        stage.send_forward(np.ones(2))
        with pytest.raises(commlib.CommTimeout):
            stage.recv_backward(timeout=0.01)
    else:
        assert torch.equal(stage.recv_forward(framework="torch"), torch.arange(3))
        out = np.zeros(2)
        assert stage.recv_forward(out=out) is out
        assert out.tolist() == [1, 1]
        assert comm.recv(src=0) == "mine"
    with pytest.raises(commlib.UsageError, match="not timout"):
        stage.recv_forward(timout=1)
    with pytest.raises(commlib.UsageError, match="not a Mesh"):
        Stage(comm.mesh(pp=2))


@pytest.mark.job
def test_stage_needs_no_torch():
    source = """if True:
        import sys
        sys.modules["torch"] = None
        import commlib
        from commlib.pipeline import Stage
        with commlib.init("local") as comm:
            print("received", Stage(comm).send_forward_recv_backward(1))
    """
    result = jobs.run([sys.executable, "-c", source])
    assert (result.code, result.output) == (0, "received None\n")

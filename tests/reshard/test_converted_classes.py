"""Objects in `out` whose `to_tree` makes new containers, which filling alone would not reach."""

import numpy as np
import pytest

import commlib


class State:
    def __init__(self, weights, progress):
        self.weights, self.progress = weights, progress


commlib.register(
    State,
    to_tree=lambda state: {"weights": [state.weights], "progress": {"step": state.progress}},
    from_tree=lambda tree: State(tree["weights"][0], tree["progress"]["step"]),
)


@pytest.mark.ranks(1, backends=["local"])
def test_a_scalar_reaches_the_object(comm):
    weights = np.zeros(3)
    out = {"state": State(weights, 0)}
    assert comm.reshard({"state": State(np.ones(3), 7)}, out=out) is out
    assert out["state"].progress == 7
    assert out["state"].weights is weights and weights.tolist() == [1, 1, 1]


@pytest.mark.ranks(1, backends=["local"])
def test_an_object_whose_scalars_are_right_already_is_kept(comm):
    out = State(np.zeros(3), 0.5)
    assert comm.reshard(State(np.ones(3), 0.5), out=out) is out
    assert out.weights.tolist() == [1, 1, 1]


@pytest.mark.ranks(1, backends=["local"])
def test_a_jax_array_reaches_the_object(comm):
    import jax

    got = comm.reshard(State(np.ones(3, np.float32), 0), out=State(jax.numpy.zeros(3), 0))
    assert got.weights.tolist() == [1, 1, 1]

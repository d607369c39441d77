"""flax's and optax's train states, live and from `jax.eval_shape`."""

import numpy as np
import pytest

import commlib


def assert_same_leaves(got, expected):
    import jax

    def plain(leaf):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    for (path, leaf), (own_path, own) in zip(
        *map(jax.tree.leaves_with_path, (got, expected)), strict=True
    ):
        assert path == own_path
        np.testing.assert_array_equal(plain(leaf), plain(own), err_msg=str(path))


@pytest.mark.ranks(1, backends=["local"])
def test_templates_that_are_in_out_twice_are_filled_apart(comm):
    import jax

    zeros = jax.numpy.zeros(2)
    params, parts = {"w": zeros}, [commlib.Part(zeros, [2], ...)]
    own = [np.full(2, number, np.float32) for number in range(4)]
    got = comm.reshard([{"w": own[0]}, {"w": own[1]}, *own[2:]], out=[params, params, parts, parts])
    assert_same_leaves([got[0]["w"], got[1]["w"], got[2][0].array, got[3][0].array], own)


@pytest.mark.ranks(1, backends=["local"])
def test_a_linen_train_state(comm):
    linen = pytest.importorskip("flax.linen")
    import jax
    import optax
    from flax.core import freeze
    from flax.training import dynamic_scale, train_state

    class State(train_state.TrainState):
        average: dict
        frozen: dict
        keys: tuple
        scale: dynamic_scale.DynamicScale
        nothing: None = None

    boxed = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    model, x = linen.Dense(3, kernel_init=boxed), np.ones((2, 4), np.float32)
    adam = optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.0, 9))
    rules = {"kernel": optax.MultiSteps(adam, 2), "bias": optax.adafactor(0.1)}
    tx = optax.apply_if_finite(optax.multi_transform(rules, {name: name for name in rules}), 3)

    def fresh(seed):
        key = jax.random.key(seed)
        params = model.init(key, x)["params"]
        keys = key, jax.random.split(jax.random.key(seed, impl="rbg")), jax.random.PRNGKey(seed)
        fields = {
            "average": params,
            "frozen": freeze(params),
            "scale": dynamic_scale.DynamicScale(),
        }
        return State.create(apply_fn=model.apply, params=params, tx=tx, keys=keys, **fields)

    @jax.jit
    def step(state):
        gradients = jax.grad(lambda own: model.apply({"params": own}, x).sum())(state.params)
        return state.apply_gradients(grads=gradients)

    trained = step(step(step(fresh(0))))
    for source in (trained, fresh(0)):
        for template in (fresh(1), jax.eval_shape(lambda: fresh(1)), step(fresh(1))):
            got = comm.reshard(source, out=template, strict=True)
            assert_same_leaves(got, source)
            assert_same_leaves(step(got), step(source))
    assert comm.reshard(trained, out=jax.eval_shape(lambda: fresh(1))).step.weak_type


@pytest.mark.ranks(1, backends=["local"])
def test_an_nnx_model_and_its_optimizer(comm):
    nnx = pytest.importorskip("flax.nnx")
    import jax
    import optax

    tx = optax.adam(0.1)

    def fresh(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(4, 3, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    x, trained = np.arange(8, dtype=np.float32).reshape(2, 4), fresh(0)
    trained[1].update(trained[0], nnx.grad(lambda model: model(x).var())(trained[0]))
    saved = nnx.state(trained)
    for template in (nnx.state(fresh(1)), nnx.state(nnx.eval_shape(lambda: fresh(1)))):
        assert_same_leaves(comm.reshard(saved, out=template, strict=True), saved)
    for template in (jax.eval_shape(lambda: fresh(1)), fresh(1)):
        got = comm.reshard(trained, out=template, strict=True)
        assert_same_leaves(got, trained)
    np.testing.assert_array_equal(got[0](x), trained[0](x))

"""`lazy`, against optimisers written as NumPy loops over the rows."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import normal

import stateops as so
from stateops.optax import lazy

ROWS, WIDTH, RATE = 4096, 16, 0.1
BATCHES = np.array([[5, 9, 5], [9, 2, 2], [7, 7, 7], [5, 2, -1]])


def adam(p, g, m, v, t, decay=0):
    m[:], v[:] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * p


def rmsprop(p, g, m, v, t):
    v[:] = 0.9 * v + 0.1 * g * g
    return g / np.sqrt(v + 1e-8)


def lion(p, g, m, v, t):
    direction, m[:] = np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g
    return direction + 1e-3 * p


def momentum(p, g, m, v, t):
    m[:] = 0.9 * m + g
    return m


OPTIMISERS = {
    "adam": (optax.adam(RATE), adam),
    "adamw": (optax.adamw(RATE, weight_decay=0.5), lambda *args: adam(*args, decay=0.5)),
    "rmsprop": (optax.rmsprop(RATE), rmsprop),
    "lion": (optax.lion(RATE), lion),
    "momentum": (optax.sgd(RATE, 0.9), momentum),
}


def parameters():
    return {"table": normal(ROWS, WIDTH), "bias": jnp.ones(3)}


def training(tx):
    def step(params, state, ids):
        gradients = jax.grad(lambda p: jnp.sin(p["table"][ids]).sum() + p["bias"][ids[0] % 3])(
            params
        )
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("transform", [lambda step: step, so.in_place], ids=["dense", "in place"])
@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.sweep(3)
def test_only_the_rows_of_a_batch_move(name, transform):
    inner, direction = OPTIMISERS[name]
    tx, params = lazy(inner), parameters()
    state, step = tx.init(params), jax.jit(transform(training(tx)))
    table, bias = (np.array(params[key], float) for key in ("table", "bias"))
    moments, bias_moments = np.zeros((2, ROWS, WIDTH)), np.zeros((2, 3))
    for t, ids in enumerate(BATCHES, 1):
        params, state = step(params, state, ids)
        for row, count in zip(*np.unique(ids, return_counts=True), strict=True):
            gradient = count * np.cos(table[row])
            table[row] -= RATE * direction(table[row], gradient, *moments[:, row], t)
        bias -= RATE * direction(bias, np.eye(3)[ids[0] % 3], *bias_moments, t)
    np.testing.assert_allclose(params["table"], table, atol=2e-5)
    np.testing.assert_allclose(params["bias"], bias, atol=2e-5)
    np.testing.assert_array_equal(params["table"][10:-1], parameters()["table"][10:-1])


def test_checkpoints_load_into_the_wrapped_optimiser_and_back():
    inner, params = optax.adamw(optax.linear_schedule(1, 0, 9)), parameters()
    for saver, loader in ((inner, lazy(inner)), (lazy(inner), inner)):
        _, state = training(saver)(params, saver.init(params), BATCHES[0])
        loaded = flax.serialization.from_bytes(
            loader.init(params), flax.serialization.to_bytes(state)
        )
        jax.tree.map(np.testing.assert_array_equal, loaded, state)
        assert training(loader)(params, loaded, BATCHES[1])[1][0].count == 2


def test_each_table_has_its_own_rows_in_any_arrangement_of_optimisers():
    params = {"a": jnp.ones((2, 2)), "b": jnp.ones((2, 2)), "c": jnp.ones((2, 2, 1))}
    inner = optax.inject_hyperparams(optax.sgd)(1.0, 0.5)
    tx = lazy(optax.partition({0: inner, 1: optax.sgd(1.0, 0.5)}, {"a": 0, "b": 1, "c": 0}))
    first = jnp.array([[1.0, 0], [0, 0]])
    _, state = tx.update(params, tx.init(params))
    updates, _ = tx.update({"a": first, "b": first[::-1], "c": first[..., None]}, state)
    assert updates["a"].tolist() == updates["b"][::-1].tolist() == [[-1.5, -0.5], [0, 0]]
    assert updates["c"][..., 0].tolist() == updates["a"].tolist()


@pytest.mark.parametrize(
    ("tx", "name"),
    [
        (optax.adafactor(), r"\[0\]\.v_(row|col)\['table'\]"),
        (optax.sm3(1.0), r"\[0\]\.mu\['table'\]\[1\]"),
        (optax.lbfgs(), r"\[0\]\.diff_params_memory\['table'\]"),
        (optax.flatten(optax.adam(1.0)), r"\[0\]\.mu"),
    ],
)
def test_a_state_that_mixes_the_rows_is_refused_by_name(tx, name):
    with pytest.raises(ValueError, match=rf"can't split state{name}.*optax\.partition"):
        lazy(tx).init({"table": jnp.zeros((128, 128))})


def test_it_takes_an_optimiser():
    with pytest.raises(TypeError, match=r"such as optax\.adam\(1e-3\)"):
        lazy(optax.adam)

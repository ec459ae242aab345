"""The gradient of a loop that reads all of its buffer keeps a log, and no stack of versions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, compiled, made, temporaries
from helpers import normal
from jax import lax
from test_backward_passes import PLACES, ROWS, SIZE, WIDTH, WRITES
from versions import require_nnx

import stateops as so

STEPS = 4 * len(PLACES)
ITEMS = np.tile(PLACES, 4)


def attend(x, query):
    return jax.nn.softmax(x @ query) @ x


def arguments():
    return normal(ROWS, WIDTH), normal(WIDTH, seed=1), normal(STEPS, WIDTH, seed=2)


def loss_of(step, wrap=lambda body: body, scan=lax.scan):
    """`step(x, i, query)` returns the next `x` and a row."""

    def loss(x, weights, inputs):
        body = wrap(lambda x, item: step(x, item[0], weights * item[1]))
        x, rows = scan(body, x, (ITEMS, inputs))
        return jnp.sin(x).sum() + jnp.sin(rows).sum()

    return loss


def assert_logged(fun, *args, buffers=16, tolerance=2e-4):
    args = args or arguments()
    ours, plain = compiled(so.in_place(fun), *args), compiled(fun, *args)
    assert temporaries(ours) < buffers * 4 * SIZE < temporaries(plain)
    assert_close(ours(*args), plain(*args), tolerance)


def read_first(x, i, query, write=WRITES["set"]):
    row = jnp.tanh(attend(x, query))
    return write(x, i, row), row


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.sweep(2)
def test_every_kind_of_write(name):
    loss = loss_of(lambda *args: read_first(*args, WRITES[name]))
    assert_logged(jax.grad(loss, (0, 1, 2)))


def read_last(x, i, query):
    x = x.at[i].set(query)
    return x, attend(x, query)


def read_between(x, i, query):
    x = x.at[i].add(query)
    row = attend(x, query)
    x = x.at[i // 2].set(row)
    return x.at[i, :3].set(1), attend(x, row)


def read_a_cast(x, i, query):
    row = attend(x.astype(jnp.float16).astype(x.dtype), query)
    return x.at[i].set(row), row


def read_a_transpose(x, i, query):
    row = jnp.tanh(x.T * query[:, None]).mean(1)
    return x.at[i].set(row), row


def read_a_masked_view(x, i, query):
    row = attend(jnp.where(jnp.arange(ROWS)[:, None] <= i, x, 0), query)
    return x.at[i].set(row), row


def stop_early(x, i, query):
    return lax.cond(query[0] < 0.5, read_first, lambda x, i, query: (x, query), x, i, query)


@pytest.mark.parametrize(
    "step", [read_last, read_between, read_a_cast, read_a_transpose, read_a_masked_view, stop_early]
)
@pytest.mark.sweep(2)
def test_every_saved_version(step):
    assert_logged(
        jax.grad(loss_of(step), (0, 1, 2)), tolerance=5e-3 if step is read_a_cast else 2e-4
    )


def nested(body, x, items):
    groups = jax.tree.map(lambda y: y.reshape(6, -1, *y.shape[1:]), items)
    return lax.scan(lambda x, group: lax.scan(body, x, group), x, groups)


def nested_and_recomputed(body, x, items):
    groups = jax.tree.map(lambda y: y.reshape(24, -1, *y.shape[1:]), items)
    return lax.scan(jax.checkpoint(lambda x, group: lax.scan(body, x, group)), x, groups)


LOOPS = {
    "checkpoint": {"wrap": jax.checkpoint},
    "jit": {"wrap": jax.jit},
    "reverse": {"scan": lambda *args: lax.scan(*args, reverse=True)},
    "unrolled": {"scan": lambda *args: lax.scan(*args, unroll=2)},
    "nested": {"scan": nested},
    "nested and recomputed": {"scan": nested_and_recomputed},
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.sweep(1)
def test_every_kind_of_loop(name):
    assert_logged(jax.grad(loss_of(read_first, **LOOPS[name]), (0, 1, 2)))


@pytest.mark.parametrize("step", [read_first, stop_early])
@pytest.mark.slow
def test_under_vmap(step):
    x, weights, inputs = arguments()
    gradient = jax.vmap(jax.grad(loss_of(step), (0, 1)), (None, None, 0))
    assert_logged(gradient, x, weights, jnp.stack([inputs, -inputs]), buffers=32)


@pytest.mark.parametrize("outer", [jax.grad, lambda f: lambda w: jax.jvp(f, (w,), (w,))[1]])
@pytest.mark.slow
def test_a_second_derivative(outer):
    def curvature(x, weights, inputs):
        gradient = jax.grad(lambda w: loss_of(read_first)(x, w, inputs))
        return outer(lambda w: jnp.sum(gradient(w) ** 2))(weights)

    assert_logged(curvature, buffers=40, tolerance=2e-3)


@pytest.mark.slow
def test_under_nn_scan():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x, i, query):
            return read_first(x, i, nn.Dense(WIDTH)(query))

    model = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
    x, _, inputs = arguments()
    params = model.init(jax.random.key(0), x, ITEMS, inputs)
    assert_logged(jax.grad(lambda p, x: model.apply(p, x, ITEMS, inputs)[1].sum()), params, x)


@pytest.mark.slow
def test_under_nnx_scan():
    nnx = require_nnx()
    graph, params = nnx.split(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)))

    @nnx.scan(in_axes=(nnx.Carry, None, 0, 0))
    def run(x, layer, i, query):
        return read_first(x, i, layer(query))

    x, _, inputs = arguments()
    assert_logged(
        jax.grad(lambda p, x: run(x, nnx.merge(graph, p), ITEMS, inputs)[1].sum()), params, x
    )


def test_the_scores_of_a_long_loop_are_computed_again():
    def loss(x, inputs):
        items = jnp.arange(len(inputs)), inputs
        return lax.scan(lambda x, item: read_first(x, *item), x, items)[1].sum()

    assert_logged(jax.grad(loss, (0, 1)), normal(ROWS, WIDTH), normal(256, WIDTH) / 4, buffers=5)


def test_a_log_that_would_be_no_smaller_is_not_made():
    def step(x, i, query):
        return x.at[: ROWS // 2].set(attend(x, query)), query

    assert "undo_writes" not in made(jax.grad(loss_of(step), 1), *arguments())

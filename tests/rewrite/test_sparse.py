"""Stock optimisers on stock embeddings cost the rows that a batch touches, with equal results."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_close, compiled, made, temporaries
from flax.training.train_state import TrainState
from helpers import host_waits, normal
from hlo_passes import passes
from jax import lax
from versions import require_nnx

import stateops as so
from stateops.optax import lazy

ROWS, WIDTH = 16_384, 16
IDS = np.array([[5, 9, 5, -1], [ROWS - 1, 0, 9, 5], [7, 7, 7, 300], [1, 2, 3, 4]], np.int32)


def table(dtype=np.float32, seed=0):
    return normal(ROWS, WIDTH, seed=seed).astype(dtype)


def lookup(table, ids):
    return jnp.tanh(table[ids].astype(np.float32)).sum()


def training(tx, loss=lookup, gradient=jax.grad):
    def step(state, ids):
        params, moments = state
        updates, moments = tx.update(gradient(loss)(params, ids), moments, params)
        return (optax.apply_updates(params, updates), moments), None

    return step


def assert_sparse(step, state, batches=(IDS, IDS[::-1] * 2), tolerance=1e-5):
    ours = compiled(so.in_place(step), state, batches[0], donate=0)
    # A branch that is seldom taken fills the table with NaN, as the dense step would.
    # A conversion that needs no temporary is fused into a lookup.
    found = [x for x in passes(ours, ROWS * WIDTH // 2) if x.op != "convert"]
    assert not [x for x in found if not (x.in_branch and x.op in ("select", "broadcast"))]
    assert temporaries(ours) < ROWS * WIDTH
    plain, copy = jax.jit(step), jax.tree.map(jnp.copy, state)
    for ids in batches:
        (copy, actual), (state, expected) = ours(copy, ids), plain(state, ids)
        assert_close((copy, actual), (state, expected), tolerance)


def row_wise_adagrad(rate):
    def update(gradient, sums, params):
        sums = sums + jnp.mean(gradient**2, axis=1)
        return -rate * gradient / jnp.sqrt(sums[:, None] + 1e-8), sums

    return optax.GradientTransformation(lambda table: jnp.zeros(len(table)), update)


SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
OPTIMISERS = {
    "sgd": optax.sgd(0.1),
    "adagrad": optax.adagrad(0.1),
    "adagrad with a schedule": optax.adagrad(SCHEDULE),
    "an injected rate": optax.inject_hyperparams(optax.sgd)(0.1),
    "row-wise adagrad": row_wise_adagrad(0.1),
    "clipping by value": optax.chain(optax.clip(0.5), optax.adagrad(0.1)),
    "clipping by norm": optax.chain(optax.clip_by_global_norm(1), optax.adagrad(0.1)),
    "zero_nans": optax.chain(optax.zero_nans(), optax.sgd(0.1)),
    "apply_if_finite": optax.apply_if_finite(optax.adagrad(0.1), 3),
    "lazy adam": lazy(optax.adam(0.1)),
    "lazy adamw with a schedule": lazy(optax.adamw(SCHEDULE)),
    "lazy rmsprop": lazy(optax.rmsprop(0.1)),
    "lazy lion": lazy(optax.lion(0.1)),
    "lazy momentum": lazy(optax.sgd(0.1, 0.9, nesterov=True)),
    "clipping before lazy adam": optax.chain(optax.clip_by_global_norm(1), lazy(optax.adam(0.1))),
    "clipping inside lazy adam": lazy(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))),
    "lazy adam if finite": optax.apply_if_finite(lazy(optax.adam(0.1)), 3),
}


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.sweep(3)
def test_an_optimiser(name):
    tx = OPTIMISERS[name]
    assert_sparse(training(tx), (table(), tx.init(table())))


@pytest.mark.parametrize("name", ["clipping by norm", "apply_if_finite", "lazy adam if finite"])
@pytest.mark.sweep(1)
def test_a_gradient_that_is_not_finite_spreads_as_it_did(name):
    tx, poisoned = OPTIMISERS[name], table().at[10, 3].set(np.nan)
    assert_sparse(training(tx), (poisoned, tx.init(poisoned)), [IDS, *[IDS * 2] * 5, IDS])


@pytest.mark.parametrize("name", ["adagrad", "lazy adam"])
@pytest.mark.sweep(1)
def test_a_batch_whose_rows_are_large_themselves(name):
    tx, wide = OPTIMISERS[name], jax.ShapeDtypeStruct((ROWS, 1024), np.float32)
    program = compiled(
        so.in_place(training(tx)), (wide, jax.eval_shape(tx.init, wide)), np.tile(IDS, 8), donate=0
    )
    assert not passes(program, ROWS * 512)


def two_lookups(table, ids):
    return jnp.tanh(table[ids] * jnp.take(table, ids[::-1] + 1, axis=0, mode="clip")).sum()


def bags(table, ids):
    is_word = ids != 7
    total = (jnp.take(table, ids, axis=0) * is_word[..., None]).sum(1)
    return jnp.tanh(total / is_word.sum(1, keepdims=True)).sum()


def bags_that_fill(table, ids):
    rows = table.at[jnp.where(ids == 7, ROWS, ids)].get(mode="fill", fill_value=0)
    return jnp.tanh(rows.sum(1)).sum()


def by_at(table, ids):
    return jnp.tanh(so.at(table)[ids].get()).sum()


def recomputed(table, ids):
    return jax.checkpoint(lookup)(table, ids)


@pytest.mark.parametrize("loss", [two_lookups, bags, bags_that_fill, by_at, recomputed])
@pytest.mark.sweep(1)
def test_a_lookup(loss):
    tx = optax.adagrad(0.1)
    assert_sparse(training(tx, loss), (table(), tx.init(table())))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "lazy adam"])
@pytest.mark.sweep(1)
def test_a_table_of_bfloat16(name):
    tx, narrow = OPTIMISERS[name], table(jnp.bfloat16)
    assert_sparse(training(tx), (narrow, tx.init(narrow)), tolerance=2**-6)


def in_a_scan(loss):
    def gradient(table, ids):
        def add(total, ids):
            return total + jax.grad(loss)(table, ids), None

        return lax.scan(add, jnp.zeros_like(table), ids)[0] / len(ids)

    return gradient


def as_a_running_mean(loss):
    def gradient(table, ids):
        def add(k, total):
            return total + jax.grad(loss)(table, ids[k]) / len(ids)

        return lax.fori_loop(0, len(ids), add, jnp.zeros_like(table))

    return gradient


def in_python(loss):
    return lambda table, ids: sum(jax.grad(loss)(table, row) for row in ids)


def through_a_scan(loss):
    return jax.grad(lambda table, ids: lax.map(lambda row: loss(table, row), ids).mean())


@pytest.mark.parametrize("gradient", [in_a_scan, as_a_running_mean, in_python, through_a_scan])
@pytest.mark.sweep(1)
def test_accumulation_over_microbatches(gradient):
    tx = optax.adagrad(0.1)
    assert_sparse(training(tx, gradient=gradient), (table(), tx.init(table())))


@pytest.mark.parametrize(
    "norm",
    [
        optax.tree.norm,
        jnp.linalg.norm,
        lambda g: jnp.linalg.norm(g.ravel()),
        lambda g: jnp.vdot(g, g),
    ],
)
@pytest.mark.sweep(1)
def test_a_logged_norm(norm):
    def step(table, ids):
        gradient = jax.grad(lookup)(table, ids)
        return table - 0.1 * gradient, norm(gradient)

    assert_sparse(step, table())


class Towers(nn.Module):
    dtype: type = np.float32

    @nn.compact
    def __call__(self, ids):
        users = nn.Embed(ROWS, WIDTH, dtype=self.dtype, name="users")(ids)
        items = nn.Embed(2 * ROWS, WIDTH, dtype=self.dtype, name="items")(ids[::-1])
        return jnp.tanh(nn.Dense(WIDTH, name="dense")(users) * items).sum()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.sweep(1)
def test_a_train_state_with_two_tables_and_a_partition(dtype):
    model, labels = Towers(dtype), {"users": "lazy", "items": "adagrad", "dense": "adam"}
    optimisers = {"lazy": lazy(optax.adam(0.1)), "adagrad": optax.adagrad(0.1)}
    tx = optax.partition(optimisers | {"adam": optax.adam(0.1)}, {"params": labels})
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), IDS), tx=tx
    )

    def step(state, ids):
        loss, gradients = jax.value_and_grad(state.apply_fn)(state.params, ids)
        return state.apply_gradients(grads=gradients), loss

    assert_sparse(step, state, tolerance=1e-4 if dtype is np.float32 else 2**-5)


@pytest.mark.slow
def test_an_nnx_optimizer():
    nnx = require_nnx()
    model = nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, lazy(optax.adam(0.1)), wrt=nnx.Param)))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, nnx.grad(lambda model: jnp.tanh(model(ids)).sum())(model))
        return nnx.state((model, optimizer)), None

    assert_sparse(step, state)


@pytest.mark.third_party
def test_an_equinox_embedding():
    import equinox as eqx

    model, tx = eqx.nn.Embedding(ROWS, WIDTH, key=jax.random.key(0)), optax.adagrad(0.1)

    def step(state, ids):
        model, moments = state
        gradients = eqx.filter_grad(lambda m: jnp.tanh(jax.vmap(jax.vmap(m))(ids)).sum())(model)
        updates, moments = tx.update(gradients, moments, model)
        return (eqx.apply_updates(model, updates), moments), None

    assert_sparse(step, (model, tx.init(model)))


def tied(table, ids):
    return jax.nn.logsumexp(table[ids] @ table.T)


@pytest.mark.parametrize(
    ("tx", "loss", "ids"),
    [
        (optax.adagrad(0.1), tied, IDS),
        (optax.adagrad(0.1), lookup, np.arange(ROWS * 3 // 4)),
        (optax.adam(0.1), lookup, IDS),
    ],
)
def test_a_dense_update_is_left_alone(tx, loss, ids):
    assert "update_rows" not in made(training(tx, loss), (table(), tx.init(table())), ids)


@pytest.mark.parametrize("name", [name for name in OPTIMISERS if "finite" not in name])
@pytest.mark.slow
def test_on_a_gpu_the_host_never_waits(name):
    tx = OPTIMISERS[name]
    step, args = training(tx), ((table(), tx.init(table())), np.tile(IDS, 16))
    assert "update_rows" in made(step, *args, platform="cuda")
    assert not host_waits(so.in_place(step), *args)

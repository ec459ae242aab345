"""On a mesh, every family of rewrites keeps the shardings and sends no buffer between devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import test_layouts
from checks import assert_close, compiled, temporaries
from helpers import mesh_of, normal
from hlo_passes import COLLECTIVES, passes
from jax import P, lax

import stateops as so
from stateops._dispatch.target import Target
from stateops._rewrite.driver import rewrite
from stateops._rewrite.ir.verify import verify
from stateops.optax import lazy

LANES, ROWS, WIDTH = 8, 1024, 32
KINDS = pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "automatic"])


def sent(program):
    return [x.size for x in passes(program, 1) if x.op.startswith(COLLECTIVES)]


def put(x, row, i):
    return lax.dynamic_update_slice_in_dim(x, row[None], i, 0)


def masked_write(x, row, i):
    return jnp.where(row[0] > 0, put(x, row, i), x)


def mask(x, row, i):
    return jnp.where(jnp.arange(ROWS)[:, None] == i, row, x)


def old_row(x, row, i):
    new = put(x, row, i)
    return new, x[0] + new[1]


def nested_loops(x, row, i):
    def outer(k, x):
        return lax.fori_loop(0 * i, k + i, lambda j, x: put(x, row, j), x)

    return lax.fori_loop(0 * i, i, outer, x)


def layers(x, row, i):
    return lax.scan(lambda _, x: (None, put(x, row, i)), None, x.reshape(2, -1, WIDTH))[1]


def queue(x, row, i):
    return lax.fori_loop(0, 5, lambda k, x: put(jnp.roll(x, 1, 0), k * row, 0), x)


def reset(x, row, i):
    return jnp.where(row[0] > 0, jnp.zeros_like(x), put(x, row, i))


def gradient(x, row, i):
    def step(x, k):
        return put(x, jnp.tanh((x * x).mean(0) * row), i + k), None

    return jax.grad(lambda x: jnp.sin(lax.scan(step, x, jnp.arange(8))[0]).sum())(x)


RULES = {
    masked_write: "mask_writes",
    mask: "write_rows",
    old_row: "order_reads",
    nested_loops: "mask_loop",
    layers: "carry_layers",
    queue: "carry_offset",
    reset: "reset_blocks",
    gradient: "undo_writes",
}


def assert_rewritten(fun, args, rule):
    found = rewrite(jax.make_jaxpr(fun)(*args), Target("cpu", partitioned=True), check=verify)[1]
    assert rule in {note.rule for note in found if note.made}
    ours, stock = compiled(so.in_place(fun), *args), compiled(fun, *args)
    results, expected = ours(*args), stock(*args)
    assert_close(results, expected, 1e-4)
    for x, y in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    return ours


@KINDS
@pytest.mark.parametrize("step", RULES)
@pytest.mark.sweep(2)
def test_a_batch_that_is_sharded(step, explicit):
    args = normal(LANES, ROWS, WIDTH), normal(LANES, WIDTH, seed=1), np.arange(LANES) % 3
    with jax.set_mesh(mesh_of(explicit=explicit)):
        ours = assert_rewritten(jax.vmap(step), jax.device_put(args, P("x")), RULES[step])
    assert max(sent(ours), default=0) < ROWS * WIDTH // 4


@KINDS
@pytest.mark.parametrize("step", [masked_write, mask, queue, gradient])
@pytest.mark.sweep(1)
def test_columns_that_are_sharded(step, explicit):
    def fun(x, row, i):
        return step(x, row, i) if step is not masked_write else jnp.where(i > 0, put(x, row, i), x)

    with jax.set_mesh(mesh_of(explicit=explicit)):
        args = jax.device_put((normal(ROWS, WIDTH), normal(WIDTH), 2), (P(None, "x"), P("x"), P()))
        ours = assert_rewritten(fun, args, RULES[step])
    assert max(sent(ours), default=0) < ROWS * WIDTH // 16


@KINDS
@pytest.mark.slow
def test_a_cache_whose_heads_are_sharded(explicit):
    cache, x, n = test_layouts.arguments(test_layouts.CACHE)
    with jax.set_mesh(mesh_of(explicit=explicit)):
        args = *jax.device_put((cache, x), P(None, None, "x")), n
        ours = assert_rewritten(test_layouts.decoding(test_layouts.plain), args, "arrange_carry")
    assert max(sent(ours), default=0) < ROWS


OPTIMISERS = {
    "sgd": optax.sgd(0.1),
    "clipped adagrad": optax.chain(optax.clip_by_global_norm(1), optax.adagrad(0.1)),
    "lazy adam": lazy(optax.adam(optax.linear_schedule(0.1, 0, 9))),
}


@KINDS
@pytest.mark.parametrize("has_context", [True, False], ids=["set_mesh", "no context"])
@pytest.mark.parametrize("spec", [P(), P("x")], ids=["replicated", "by rows"])
@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.sweep(2)
def test_devices_exchange_ids_and_rows(name, spec, has_context, explicit):
    tx, mesh, ids = OPTIMISERS[name], mesh_of(explicit=explicit), np.arange(128) ** 2 % 1000

    def placed(x, spec):
        return jax.device_put(x, jax.NamedSharding(mesh, spec if x.ndim else P()))

    def loss(table, ids):
        sharding = jax.NamedSharding(mesh, P("x")) if explicit else None
        return jnp.tanh(table.at[ids].get(out_sharding=sharding)).sum()

    def step(state, ids):
        gradient = jax.grad(loss)(state[0], ids)
        if name == "clipped adagrad" and not explicit:
            gradient = lax.with_sharding_constraint(gradient, jax.NamedSharding(mesh, spec))
        updates, moments = tx.update(gradient, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    table = normal(32 * ROWS, WIDTH)
    args = jax.tree.map(lambda x: placed(x, spec), (table, tx.init(table))), placed(ids, P("x"))
    with jax.set_mesh(mesh if has_context or explicit else None):
        assert_rewritten(step, args, "update_rows")
        ours = compiled(so.in_place(step), *args, donate=0)
    assert max(sent(ours)) <= 4 * ids.size * WIDTH
    assert temporaries(ours) < table.nbytes // 8

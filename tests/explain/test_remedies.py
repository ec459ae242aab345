"""Each remedy, applied to a step that fails with it, makes that step pass."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import traps
from helpers import mesh_of
from jax import ShapeDtypeStruct, lax
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.layout import Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import TRAP_NEEDS, holds

import stateops as so
from stateops._explain import causes

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, ROW = (ShapeDtypeStruct(shape, jnp.float32) for shape in ((1024, 128), (128,)))
ARGS = X, 3, ROW
donating = functools.partial(jax.jit, donate_argnums=0)


def put(x, i, row):
    return x.at[i].set(row)


def trap(name, fixed=None):
    case = traps.TRAPS[name]
    applies = name not in TRAP_NEEDS or holds(TRAP_NEEDS[name])
    return (case.faulty, fixed or case.fixed, case.inputs(1024)) if applies else None


def in_loop(read_old):
    def body(x, k):
        new = x.at[k].set(k * 1.0)
        return new, new[k // 2] + (x if read_old else new)[k // 3]

    return lambda x, i, row: lax.scan(body, x, jnp.arange(4))


def in_branch(x, i, row):
    new = lax.cond(i > 0, lambda: x.at[i].set(row), lambda: x)
    return new, new[i // 2] + x[i // 3]


def out_of_branch(x, i, row):
    new = so.at(x)[i].set(row, where=i > 0)
    return new, new[i // 2] + new[i // 3]


def reshaped(x, i, row):
    new = x.ravel().at[i].set(1).reshape(x.shape)
    return new, new[i // 2] + x[i // 3]


def by_callback(aliases):
    return lambda x, i, row: buffer_callback(lambda *_: None, X, input_output_aliases=aliases)(x)


def by_kernel(name):
    return lambda x, i, row: so.sequence_slice(
        row[None].astype(x.dtype), x, 1, 0, i, implementation=name
    )


def resharded(spec):
    return jax.jit(put, donate_argnums=0, out_shardings=NamedSharding(mesh_of(), spec))


def through_at(x, i, row):
    return so.at(x)[i].set(row.astype(x.dtype))


def masked_by_at(buffers, i, row):
    return jax.vmap(lambda x, p: so.at(x)[i].set(row, where=p))(buffers, row[: len(buffers)] > 0)


ADAGRAD = optax.adagrad(0.1)


def lookups(i):
    return i + jnp.array([0, 1, 1, 1, 5, 0, 7, 2])


def dense_training(state, i, row):
    table, sums = state
    updates, sums = ADAGRAD.update(jax.grad(lambda x: (x[lookups(i)] * row).std())(table), sums)
    return (table + updates, sums), None


def training_by_rows(state, i, row):
    ids, at = jnp.unique(lookups(i), size=8, fill_value=len(state[0]), return_inverse=True)
    rows = jax.tree.map(lambda x: x.at[ids].get(mode="clip"), state)
    updates, sums = ADAGRAD.update(jax.grad(lambda x: (x[at] * row).std())(rows[0]), rows[1])
    new = rows[0] + updates, sums
    return jax.tree.map(lambda x, rows: x.at[ids].set(rows, mode="drop"), state, new), None


def data_parallel(replicated):
    def step(x, ids):
        if not replicated:
            return x - jax.grad(lambda x: x[ids].std())(x)
        ids = lax.with_sharding_constraint(ids, NamedSharding(mesh_of(), P()))
        return x.at[ids].add(-jax.grad(jnp.std)(x[ids]))

    return step


def through_a_loop(read, write=through_at):
    """The gradient of a loop in which each new row comes from `read(rows, i)`."""

    def loss(gain):
        def tick(rows, i):
            return write(rows, i, jnp.tanh(gain * read(rows, i, gain) + 1)), None

        return (lax.scan(tick, jnp.zeros(X.shape), jnp.arange(6))[0] ** 2).sum()

    return jax.grad(loss)


def one_row(rows, i, gain):
    return so.at(rows)[i // 2].get()


def attending(spec):
    axis = spec.index("t")

    def generate(q):
        def token(i, carry):
            cache, q = carry
            cache = lax.dynamic_update_index_in_dim(cache, q, i, axis)
            weights = jax.nn.softmax(jnp.einsum(f"bhd,{spec}->bht", q, cache))
            return cache, q + weights[..., :64]

        shape = [{"b": 2, "t": 256, "h": 4, "d": 64}[x] for x in spec]
        return lax.fori_loop(0, 5, token, (jnp.zeros(shape), q.reshape(2, 1, 64).repeat(4, 1)))[1]

    return generate


def by_origins(state, i, row):
    rows, origins = state
    return (put(rows, i, row), origins[::-1]), None


# For each cause: the step that fails with it, that step with the remedy applied, and the arguments.
CASES = {
    "NOT_DONATED": lambda: trap("missing donation"),
    "DONATED_INSIDE": lambda: trap("outer jit"),
    "DONATION_OFF": lambda: ((jax.debug_nans(True), so.jit(put)), so.jit(put), ARGS),
    "DROPPED": lambda: (
        donating(lambda s: {"a": s["a"] + 1}),
        donating(lambda s: s | {"a": s["a"] + 1}),
        ({"a": ROW, "b": X},),
    ),
    "DRIFTS": lambda: trap("dtype drift"),
    "WIDENED": lambda: (
        (jax.enable_x64(True), donating(lambda x: x * np.float64(2))),
        (jax.enable_x64(True), donating(lambda x: x * np.float32(2))),
        (X,),
    ),
    "GROWS": lambda: (donating(lambda x, i, row: jnp.vstack([x, row])), donating(put), ARGS),
    "PRUNED": lambda: (
        donating(lambda x, y: y + 1),
        donating(lambda x, y: y + 1, keep_unused=True),
        (X, X),
    ),
    "MISPLACED": lambda: (
        resharded(P()),
        resharded(P(None, "x")),
        (X.update(sharding=NamedSharding(mesh_of(), P(None, "x"))), 3, ROW),
    ),
    "MISPAIRED": lambda: trap("new leaf"),
    "SWAPPED": lambda: trap("swapped leaves"),
    "RETURNED": lambda: trap("new buffer returned"),
    "OLD_VALUE_LIVES": lambda: trap("old buffer read"),
    "OLD_VALUE_LIVES_IN_LOOP": lambda: (in_loop(True), in_loop(False), ARGS),
    "GRADIENT_OF_WRITES": lambda: trap("grad of scan", traps.backward(through_at)),
    "BRANCHED": lambda: (in_branch, out_of_branch, ARGS),
    "RESHAPED": lambda: (
        reshaped,
        lambda x, i, row: ((new := x.at[0, i].set(1)), new[i // 2] + new[i // 3]),
        ARGS,
    ),
    "RELAID": lambda: (
        lambda x, i, row: put(so.tensor_remap(x, Layout((1, 0))), i, row),
        put,
        ARGS,
    ),
    "HARMLESS": lambda: (
        lambda x, i, row: (x - row, x),
        lambda x, i, row: (x - row, (x - row) @ row),
        ARGS,
    ),
    "CAST": lambda: trap("float32 round trip"),
    "CONVERTED": lambda: trap("fp8", traps.on_buffer(through_at)),
    "CONVERTED_BY_KERNEL": lambda: (
        by_kernel("slices"),
        by_kernel(None),
        (X.update(dtype=jnp.float8_e4m3fn), 3, ROW),
    ),
    "MASKED": lambda: trap("mask"),
    "MASKED_BY_VMAP": lambda: trap("vmap of cond", traps.on_buffer(masked_by_at)),
    "SPREAD": lambda: (
        lambda x, i, row: x.at[i].divide(row),
        lambda x, i, row: x.at[i].set(x[i] / row),
        ARGS,
    ),
    "VISITS_EVERY_ROW": lambda: (
        lambda x, i, row: lax.fori_loop(
            0, 1024, lambda j, x: put(x, j, jnp.where(j == i, row, x[j])), x
        ),
        put,
        ARGS,
    ),
    "DENSE_GRADIENT": lambda: (
        dense_training,
        training_by_rows,
        ((X, jax.eval_shape(ADAGRAD.init, X)), 3, ROW),
    ),
    "REDUCED_GRADIENT": lambda: (
        data_parallel(replicated=False),
        data_parallel(replicated=True),
        (
            ShapeDtypeStruct((8192, 32), jnp.float32, sharding=NamedSharding(mesh_of(), P())),
            ShapeDtypeStruct((8,), jnp.int32, sharding=NamedSharding(mesh_of(), P("x"))),
        ),
    ),
    "STACKED": lambda: (
        through_a_loop(lambda rows, i, gain: jnp.tile(gain, 8) @ rows),
        through_a_loop(one_row),
        (ROW,),
    ),
    "STACKED_RESULT": lambda: (
        through_a_loop(lambda rows, i, gain: jnp.exp(rows).mean(0)),
        through_a_loop(lambda rows, i, gain: jnp.exp(one_row(rows, i, gain))),
        (ROW,),
    ),
    "GRADIENT_OF_MASK": lambda: (
        through_a_loop(one_row, lambda x, i, row: jnp.where(row[0] > 0, put(x, i, row), x)),
        through_a_loop(one_row, lambda x, i, row: so.at(x)[i].set(row, where=row[0] > 0)),
        (ROW,),
    ),
    "GRADIENT_PASS": lambda: (
        through_a_loop(one_row, lambda x, i, row: put(x, i + jnp.arange(2), row)),
        through_a_loop(one_row, lambda x, i, row: through_at(x, i + jnp.arange(2), row)),
        (ROW,),
    ),
    "TRANSPOSED": lambda: (attending("bthd"), attending("bhtd"), (ROW,)),
    "REORDERED": lambda: (
        lambda s, i, row: ((put(s[0], i, row)[s[1]], s[1]), None),
        by_origins,
        ((X, ShapeDtypeStruct((1024,), jnp.int32)), 3, ROW),
    ),
    "RESTACKED": lambda: trap("scan xs and ys"),
    "SHIFTED": lambda: trap("roll"),
    "GATHERED": lambda: trap("sharded window"),
    "SUMMED": lambda: trap("sharded rows added"),
    "OPAQUE": lambda: (by_callback({}), by_callback({0: 0}), ARGS),
}
# Those that fail nothing, that only a TPU has, or that ask for no change to the step.
WITHOUT_A_FIX = {"IN_PLACE", "UNCHANGED", "CREATED", "SPARE", "STAGED", "UNREADABLE"}
WITHOUT_A_FIX |= {"UNEXPLAINED_COPY", "UNEXPLAINED_PASS"}


def explained(step, args):
    setting, step = step if isinstance(step, tuple) else (contextlib.nullcontext(), step)
    with setting:
        return so.explain(strict=True)(step, *args)


def test_every_remedy_has_a_case():
    named = {name for name, x in vars(causes).items() if isinstance(x, causes.Cause)}
    assert named - WITHOUT_A_FIX == set(CASES)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(5)
def test_the_remedy_makes_the_step_pass(name):
    faulty, fixed, args = CASES[name]() or pytest.skip("this XLA runs the step in place")
    remedy = re.escape(getattr(causes, name).remedy).replace(r"\{\}", ".*")
    report = explained(faulty, args)
    assert any(not x.ok and re.search(remedy, x.remedy) for x in report.leaves), report
    assert explained(fixed, args)


def test_the_advice_on_sparse_gradients_gives_the_same_weights_when_ids_repeat():
    table = jax.random.normal(jax.random.key(0), (16, 4))
    args = (table, ADAGRAD.init(table)), 3, jnp.arange(4.0)
    found, expected = (jax.jit(step)(*args) for step in (training_by_rows, dense_training))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


@pytest.mark.parametrize("setting", ["jax_disable_jit", "jax_debug_nans", "jax_debug_infs"])
@pytest.mark.parametrize("compiled", [so.jit, donating])
def test_a_setting_that_stops_donation_is_named(compiled, setting):
    with getattr(jax, setting.removeprefix("jax_"))(True):
        (leaf,) = so.explain(compiled(put), *ARGS).leaves
    assert not leaf.ok and setting in leaf.remedy and "donate_argnums" not in leaf.remedy

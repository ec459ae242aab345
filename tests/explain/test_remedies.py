"""Each remedy, applied to a step that fails with it, makes that step pass."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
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


def sparse_sgd(x, i, row):
    ids = i + jnp.arange(8)
    return x.at[ids].add(-jax.grad(jnp.std)(x[ids]))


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
    "MASKED": lambda: trap("vmap of cond", traps.on_buffer(masked_by_at)),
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
        lambda x, i, row: x - jax.grad(lambda x: x[i + jnp.arange(8)].std())(x),
        sparse_sgd,
        ARGS,
    ),
    "RESTACKED": lambda: trap("scan xs and ys"),
    "SHIFTED": lambda: trap("roll"),
    "GATHERED": lambda: trap("sharded window"),
    "SUMMED": lambda: trap("sharded rows added"),
    "OPAQUE": lambda: (by_callback({}), by_callback({0: 0}), ARGS),
}
# Those that fail nothing, that only a TPU has, or that ask for no change to the step.
WITHOUT_A_FIX = {"IN_PLACE", "UNCHANGED", "CREATED", "SPARE", "STAGED", "UNREADABLE"}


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
    remedy = re.escape(getattr(causes, name).remedy).replace(r"\{\}", ".+")
    report = explained(faulty, args)
    assert any(not x.ok and re.search(remedy, x.remedy) for x in report.leaves), report
    assert explained(fixed, args)


@pytest.mark.parametrize("setting", ["jax_disable_jit", "jax_debug_nans", "jax_debug_infs"])
@pytest.mark.parametrize("compiled", [so.jit, donating])
def test_a_setting_that_stops_donation_is_named(compiled, setting):
    with getattr(jax, setting.removeprefix("jax_"))(True):
        (leaf,) = so.explain(compiled(put), *ARGS).leaves
    assert not leaf.ok and setting in leaf.remedy and "donate_argnums" not in leaf.remedy

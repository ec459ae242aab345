"""A report names `in_place` first where that cures a leaf, and otherwise says what stops it."""

import jax
import jax.numpy as jnp
import pytest
import traps
from rewrites import CURED
from versions import require_nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")
X = jax.ShapeDtypeStruct((512, 64), jnp.float32)
FIRST = "Wrap the function in stateops.in_place"


def guarded(x, i):
    return jnp.where(i > 0, x.at[i + jnp.arange(2)].set(1), x)


@pytest.mark.parametrize("name", ["scan xs and ys", "fp8", "roll", "one-hot", "missing donation"])
def test_it_comes_first_only_where_it_works(name):
    trap = traps.TRAPS[name]
    leaf, *_ = so.explain(trap.faulty, *trap.inputs(1024)).leaves
    assert not leaf.ok and leaf.remedy.startswith(FIRST) == (name in CURED)
    assert ("has no rewrite" in leaf.remedy) == (name in ("roll", "one-hot"))


def test_each_leaf_gets_its_own_answer():
    offset = jnp.ones(512)

    def step(unused, state, i):
        new = state["b"].at[i].set(offset[i])
        old = state["b"][new[0].argmax()]
        return {"a": guarded(state["a"], i), "b": new}, old

    compiled = jax.jit(step, donate_argnums=1)
    cured, stopped = so.explain(compiled, 0.0, {"a": X, "b": X}, 3).leaves
    assert cured.remedy.startswith(FIRST)
    line = step.__code__.co_firstlineno + 1
    assert stopped.remedy.endswith(f"needs the new one (test_advice.py:{line}).")


def test_a_step_that_has_it_is_not_told_to_add_it():
    step = so.in_place(lambda x, i: jnp.roll(guarded(x, i), 1, axis=0))
    (leaf,) = so.explain(step, X, 3).leaves
    assert leaf.remedy.endswith("doesn't remove this cost.")


def test_a_buffer_that_the_step_makes_is_covered():
    def run(x):
        log = jax.lax.fori_loop(0, 9, lambda i, log: guarded(log, i), jnp.zeros(X.shape))
        return x + log.sum()

    assert any(x.remedy.startswith(FIRST) for x in so.explain(run, 0.0).leaves if not x.ok)


def test_a_carry_gets_the_obstacle_that_was_met_at_its_loop():
    def shift(history, k):
        history = jnp.roll(history, 1, axis=0).at[0].set(k)
        return history, history @ history[0]

    def run(x):
        return x + jax.lax.scan(shift, jnp.zeros(X.shape), jnp.arange(64.0))[1].sum()

    (leaf,) = (x for x in so.explain(run, 0.0).leaves if not x.ok)
    assert "can't fix it, because the loop reads most of the queue" in leaf.remedy


def test_the_advice_holds_for_nnx():
    nnx = require_nnx()

    def write(rows, i):
        rows[...] = guarded(rows[...], i)

    rows = nnx.Variable(jnp.zeros(X.shape))
    (leaf,) = so.explain(nnx.jit(write, donate_argnums=0), rows, 3).leaves
    assert leaf.remedy.startswith(FIRST)
    so.assert_in_place(nnx.jit(so.in_place(write), donate_argnums=0), rows, 3)

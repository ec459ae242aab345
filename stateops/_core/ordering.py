"""Telling XLA that a read of a buffer comes before a write to it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from stateops._core import compat
from stateops._core.arrays import is_key
from stateops._core.tracing import vary_like
from stateops._core.types import Tree


def opaque_false(x: Array) -> Array:
    """False for every element of `x`, by a test that XLA can't constant-fold.

    XLA copies a whole buffer unless it knows that a read of it comes before the write. Making the
    write's index depend on this test of the values that were read gives it that order.
    """
    x = lax.stop_gradient(jax.random.key_data(x)[..., 0] if is_key(x) else x)
    # XLA knows that a boolean or an unsigned integer is never negative, so compare as a float.
    value = x.real.astype(jnp.float32)
    return (value < 0.25) & (value > 0.5)


def after(x: Array, n: Array, partitioned: bool) -> tuple[Array, Array]:
    """`x` and the integers `n`, which XLA then takes to depend on `x`."""
    x, n = lax.optimization_barrier((x, n))
    if compat.CPU_KEEPS_BARRIERS or partitioned:  # where one element would take a collective
        return x, n
    return x, jnp.where(opaque_false(x.ravel()[0]), 0, n)


def finished(values: Tree) -> Tree:
    """`values`, which XLA computes once and doesn't repeat inside what uses them.

    A write that depends on the result therefore comes after every read that went into it.
    """
    if compat.CPU_KEEPS_BARRIERS:
        return lax.optimization_barrier(values)

    def in_a_branch(values: Tree) -> Tree:
        never = opaque_false(jax.tree.leaves(values)[0].ravel()[0])
        return lax.cond(never, lambda: jax.tree.map(jnp.zeros_like, values), lambda: values)

    leaves = jax.tree.leaves(values)
    values = jax.tree.map(lambda x: vary_like(x, *leaves), values)
    return lax.platform_dependent(values, cpu=in_a_branch, default=lax.optimization_barrier)

"""Telling XLA that a read of a buffer comes before a write to it.

XLA copies a whole buffer unless the write depends on every read of the old value. `after` gives it
that dependency. A read that XLA might repeat inside a later user must be `finished` first.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from stateops._core import bits
from stateops._core.arrays import is_key
from stateops._core.tracing import vary_like
from stateops._core.types import Tree
from stateops._xla import versions


def after(read: Array, operand: Array, batch_axes: int = 0) -> Array:
    """`operand`, which XLA then takes to depend on the first row of `read`.

    The first `batch_axes` axes of the two match, and each element along them waits only for its
    own, so that the shards of a batch needn't communicate.
    """
    if read.ndim > batch_axes:
        read = lax.slice_in_dim(read, 0, 1, axis=batch_axes)
    never = _never(read)
    never = never.any(tuple(range(batch_axes, never.ndim)))
    never = jnp.expand_dims(never, range(never.ndim, jnp.ndim(operand)))
    operand = jnp.asarray(operand)
    # Never equal to `operand`, so the select is not folded.
    other = (operand == jnp.zeros_like(operand)).astype(operand.dtype)
    return bits.select(never, other, operand)


def finished(values: Tree, platform: str | None = None) -> Tree:
    """`values`, which XLA computes once, and all before anything that uses one of them.

    `platform` spares the program a choice among platforms, where that is known already.
    """
    if versions.CPU_KEEPS_BARRIERS or platform not in ("cpu", None):
        return lax.optimization_barrier(values)
    leaves = jax.tree.leaves(values)
    values = jax.tree.map(lambda x: vary_like(x, *leaves), values)
    if platform == "cpu":
        return _through_a_branch(values)
    return lax.platform_dependent(values, cpu=_through_a_branch, default=lax.optimization_barrier)


def _through_a_branch(values: Tree) -> Tree:
    first = jax.tree.leaves(values)[0]
    never = _never(lax.slice(first, [0] * first.ndim, [1] * first.ndim)).reshape(())
    return lax.cond(never, lambda: jax.tree.map(jnp.zeros_like, values), lambda: values)


def _never(x: Array) -> Array:
    """False for every element of `x`, by a test that XLA can't constant-fold."""
    if is_key(x):
        x = jax.random.key_data(x)[..., 0]
    x = lax.stop_gradient(x)
    # XLA knows that a boolean or an unsigned integer is never negative, so compare as a float.
    value = x.real.astype(jnp.float32)
    return (value < 0.25) & (value > 0.5)

"""The ways in which `at` combines new values with old ones, where an index may repeat."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from stateops._core.unchecked import unchecked_indices


class Combine(NamedTuple):
    """One way to combine.

    Attributes:
        verb: For messages.
        pair: Combines an old value with a new one.
        at_rows: `at_rows(x, index, new)` combines each `x[index[i]]` with `new[i]`. Every index is
            the position of the last entry that has it.
    """

    verb: str
    pair: Callable[[Array, Array], Array]
    at_rows: Callable[[Array, Array, Array], Array]


@unchecked_indices
def _add_at(x: Array, index: Array, new: Array) -> Array:
    if x.dtype == bool:  # as for `+`, the sum of booleans is their maximum
        return x.at[index].max(new)
    return x.at[index].add(new)


@unchecked_indices
def _multiply_at(x: Array, index: Array, new: Array) -> Array:
    return _in_turn(x, jnp.asarray(index), new)


@jax.custom_jvp
def _in_turn(x: Array, index: Array, new: Array) -> Array:
    return x.at[index].min(new) if x.dtype == bool else x.at[index].multiply(new)


@_in_turn.defjvp
def _in_turn_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    result = _in_turn(*primals)
    _, tangent = jax.jvp(functools.partial(_by_runs, jnp.multiply), primals, tangents)
    return result, tangent


def _by_runs(pair: Callable[[Array, Array], Array], x: Array, index: Array, new: Array) -> Array:
    """Combines sorted runs, as JAX's scatters differentiate badly where an index repeats."""
    index = jnp.asarray(index)
    order = jnp.argsort(index)
    keys = jnp.expand_dims(index[order], range(1, new.ndim))

    def extend(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], pair(a[1], b[1]), b[1])

    _, totals = lax.associative_scan(extend, (keys, new[order]))
    return pair(x, totals[jnp.argsort(order)])


ADD = Combine("added to", jnp.add, _add_at)
MULTIPLY = Combine("multiplied", jnp.multiply, _multiply_at)
MIN = Combine("compared", jnp.minimum, unchecked_indices(functools.partial(_by_runs, jnp.minimum)))
MAX = Combine("compared", jnp.maximum, unchecked_indices(functools.partial(_by_runs, jnp.maximum)))

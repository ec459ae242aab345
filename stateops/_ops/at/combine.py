"""The ways in which `at` combines new values with old ones, where an index may repeat."""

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
    return _in_turn(*primals), jax.jvp(_by_runs, primals, tangents)[1]


def _by_runs(x: Array, index: Array, new: Array) -> Array:
    """As `_in_turn`, whose repeats JAX can't differentiate, by the products of sorted runs."""
    order = jnp.argsort(index)
    keys = jnp.expand_dims(index[order], range(1, new.ndim))

    def extend(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], a[1], jnp.ones_like(a[1])) * b[1]

    _, products = lax.associative_scan(extend, (keys, new[order]))
    return x * products[jnp.argsort(order)]


ADD = Combine("added to", jnp.add, _add_at)
MULTIPLY = Combine("multiplied", jnp.multiply, _multiply_at)
MIN = Combine("compared", jnp.minimum, unchecked_indices(lambda x, i, new: x.at[i].min(new)))
MAX = Combine("compared", jnp.maximum, unchecked_indices(lambda x, i, new: x.at[i].max(new)))

"""The two products of attention: as matrices or, for few queries on a GPU, as reductions."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._ops.attention.case import Case

# From `[tiles, heads, group, T, n]` and rows, to sums over the given axis of the rows, of size `n`.
Product = Callable[[Array, Array, int], Array]

_MOST_FUSED = 8  # queries for one head of keys; with more, a matrix product is worth its copy
_RUN = 16  # the most rows over which XLA fuses a sum with several results


def fastest(case: Case) -> Product:
    """The better of the two for a forward pass."""
    x = case.types
    # For one query and rows that lie in order, XLA makes the best reduction itself.
    plain = x.table is None and not x.packed and x.q.shape[-3:-1] == (1, x.heads)
    return fused if case.target.platform == "cuda" and not plain else matrix


def matrix(a: Array, rows: Array, axis: int) -> Array:
    """As one `dot_general`, at full precision."""
    numbers = ((4,), (axis,)), ((0, 1), (0, 1))
    return lax.dot_general(a, rows, numbers, precision=lax.Precision.HIGHEST)


def fused(a: Array, rows: Array, axis: int) -> Array:
    """As one reduction with a result for each query.

    A GPU fuses the gather, the cast and the mask of the rows into that, and reads them once. For a
    matrix product it first writes them out in float32.
    """
    shape = a.shape[:-1]
    count = a.shape[2] * a.shape[3]  # the queries for one head of keys
    if count > _MOST_FUSED:
        return matrix(a, rows, axis)

    def in_runs(x: Array, axis: int) -> Array:
        padding = [(0, 0)] * x.ndim
        padding[axis] = 0, -x.shape[axis] % _RUN
        x = jnp.pad(x, padding)
        return x.reshape(*x.shape[:axis], -1, _RUN, *x.shape[axis + 1 :])

    a = a.reshape(*shape[:2], count, -1)
    if axis == 2:
        a, rows = in_runs(a, 3), in_runs(rows, 2)
    terms = [
        jnp.expand_dims(query, 4 if axis == 2 else 2) * rows for query in jnp.unstack(a, axis=2)
    ]
    zeros = [np.zeros((), a.dtype)] * count
    sums = lax.reduce(terms, zeros, lambda *sides: list(map(lax.add, *sides)), [3])
    if axis == 2:
        sums = [x.sum(2) for x in lax.optimization_barrier(sums)]
    return jnp.stack(sums, 2).reshape(*shape, -1)

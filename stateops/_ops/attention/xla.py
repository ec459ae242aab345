"""Attention in plain JAX, with no loop. It is the reference, and gives every derivative."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._ops.attention.case import Backend, Case, Operands, Options, over_batch
from stateops._ops.attention.tiling import (
    Product,
    Sums,
    Tiles,
    attend,
    matrix_product,
    read,
    sums_over,
)

_MOST_FUSED = 8  # queries for one head of keys; with more, a matrix product is worth its copy
_RUN = 16  # the most rows over which XLA fuses a sum with several results


def _fused_product(a: Array, rows: Array, axis: int) -> Array:
    """As one reduction with a result for each query.

    A GPU fuses the gather, the cast and the mask of the rows into that, and reads them once. For a
    matrix product it first writes them out in float32.
    """
    shape, count = a.shape[:-1], a.shape[2] * a.shape[3]
    if count > _MOST_FUSED:
        return matrix_product(a, rows, axis)

    def in_runs(x: Array, axis: int) -> Array:
        x = jnp.pad(x, [(0, -n % _RUN * (i == axis)) for i, n in enumerate(x.shape)])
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


def reference(options: Options, x: Operands, product: Product = matrix_product) -> Array:
    """Attention over the whole capacity at once."""

    def one(x: Operands) -> Array:
        def over_rows(tiles: Tiles) -> Sums:
            rows = read(x, options, tiles, np.int32(0), options.capacity)
            return sums_over(x, options, tiles, np.int32(0), rows, product)

        return attend(x, options, over_rows)

    return over_batch(one, x)


class _Xla(Backend):
    def attend(self, case: Case, x: Operands) -> Array:
        # For one query and rows that lie in order, XLA makes the best reduction itself.
        plain = x.table is None and not x.packed and x.q.shape[-3:-1] == (1, x.heads)
        fused = case.target.platform == "cuda" and not plain
        return reference(case.options, x, _fused_product if fused else matrix_product)


IMPLEMENTATION = _Xla()

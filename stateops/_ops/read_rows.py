"""Reading rows so that, in a loop, the gradient costs only those rows.

The transpose of a ragged copy makes an array as large as its source. So the value is copied, which
keeps its bits for every dtype, and the tangent is gathered.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike

from stateops._core import compat
from stateops._core.tracing import mesh_of
from stateops._core.unchecked import unchecked_indices
from stateops._dispatch.target import target_of
from stateops._ops.rows import copy_rows, on_numbers, row_sharding, zero_rows
from stateops._xla.ordering import finished


def read_runs(x: Array, n: ArrayLike, starts: ArrayLike, length: int, axes: int = 1) -> Array:
    """`length` rows for each of `starts`: the `n[i]` rows of `x` from there, and then zeros."""
    n, starts = jnp.asarray(n), jnp.asarray(starts)
    steps = jnp.arange(length, dtype=np.int32)[None]
    index = jnp.where(steps < n[:, None], starts[:, None] + steps, math.prod(x.shape[:axes]))
    at = np.arange(len(n), dtype=np.int32) * length
    return read_rows(x, index.ravel(), (n, starts, at), axes)


def read_rows(x: Array, index: Array, segments: Sequence[ArrayLike], axes: int = 1) -> Array:
    """The rows of `x` at `index`, and zeros where that is past the end.

    Args:
        x: The array. Its first `axes` axes count its rows, in row-major order.
        index: A vector of positions, none of them negative.
        segments: The same read, as the lengths and offsets of a ragged copy.
        axes: See `x`.
    """
    arrays = tuple(map(jnp.asarray, segments))
    return on_numbers(lambda x: _read(axes, x, index, arrays), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _read(axes: int, x: Array, index: Array, segments: tuple[Array, ...]) -> Array:
    folded = x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
    return copy_rows(folded, zero_rows(len(index), folded), *segments)


@_read.defjvp
def _read_jvp(
    axes: int, primals: tuple[Array, Array, tuple[Array, ...]], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    # Or XLA may read the rows again, to save them for the backward pass, after a later write.
    rows = lax.optimization_barrier(_read(axes, *primals))
    if tangents[0].dtype == jax.dtypes.float0:
        return rows, np.zeros(rows.shape, jax.dtypes.float0)  # type: ignore[return-value]
    tangent, index = jnp.asarray(tangents[0]), primals[1]
    coordinates = [index]
    for size in reversed(tangent.shape[1:axes]):
        coordinates[:1] = jnp.divmod(coordinates[0], np.int32(size))
    if not mesh_of(jax.typeof(tangent)).empty:  # left to JAX, which knows the rules of each mesh
        return rows, _gather(tangent, *coordinates)
    return rows, _gather_p.bind(tangent, *coordinates)


@unchecked_indices
def _gather(x: Array, *coordinates: Array) -> Array:
    sharding = row_sharding(1, x, len(coordinates))
    return jnp.asarray(x).at[coordinates].get(mode="fill", fill_value=0, out_sharding=sharding)


@unchecked_indices
def _scatter_add(total: Array, rows: Array, *coordinates: Array) -> Array:
    # Or XLA may recompute `rows` inside the write, from an older version of `total`, and copy that.
    platform = target_of(rows).platform
    rows = finished(rows, None if platform == "cpu" else platform)  # a CPU may export for any
    return jnp.asarray(total).at[coordinates].add(rows, mode="drop")


def _gathered_type(x: ShapedArray, *coordinates: ShapedArray) -> ShapedArray:
    return ShapedArray((*coordinates[0].shape, *x.shape[len(coordinates) :]), x.dtype)


def _gather_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _gather_p.bind(*primals), _gather_p.bind(tangent, *primals[1:])


# A gather whose transpose adds its rows straight into the cotangent of `x`.
_gather_p = Primitive("stateops_gather")
_gather_p.def_impl(_gather)
_gather_p.def_abstract_eval(_gathered_type)
mlir.register_lowering(_gather_p, mlir.lower_fun(_gather, multiple_results=False))
ad.primitive_jvps[_gather_p] = _gather_jvp
compat.def_batching(_gather_p, lambda xs, axes: (jax.vmap(_gather, tuple(axes))(*xs), 0))
compat.def_accumulating_transpose(_gather_p, _scatter_add)

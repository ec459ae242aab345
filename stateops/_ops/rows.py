"""Making, reading and copying rows of any dtype and sharding, for `at` and the buffers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from stateops._core import compat
from stateops._core.arrays import is_key
from stateops._core.placement import Placement, named, place
from stateops._core.tracing import is_eager, mesh_of
from stateops._core.types import ArrayInput, Tree
from stateops._core.unchecked import unchecked_indices
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._xla.ordering import finished


def row_sharding(axes: int, like: Any, skip: int = 1) -> NamedSharding | None:
    """The explicit sharding of `like`, with `axes` unsharded axes in place of its first `skip`."""
    sharding = jax.typeof(like).sharding
    spec = PartitionSpec(*[None] * axes, *tuple(sharding.spec)[skip:])
    return sharding.update(spec=spec) if sharding.mesh.explicit_axes else None


def zero_rows(count: int, like: Any, skip: int = 1) -> Array:
    """`count` rows of zeros, shaped and sharded as `like` is after its first `skip` axes."""
    shape = count, *like.shape[skip:]
    return jnp.zeros(shape, like.dtype, out_sharding=row_sharding(1, like, skip))


def read_sharding(sharding: NamedSharding | PartitionSpec) -> NamedSharding:
    """The `sharding` argument of a `create`, with a `PartitionSpec` put on the current mesh."""
    if isinstance(sharding, PartitionSpec):
        return named(sharding, jnp.zeros(()), "sharding")
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be a NamedSharding or a PartitionSpec; got {sharding!r}.")
    return sharding


def placed_zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding | None) -> Array:
    """Zeros in a buffer of their own, of which no device ever holds more than its shard."""
    if sharding is None or is_eager():
        return jnp.zeros(shape, dtype, device=sharding)
    return place(jnp.zeros(shape, dtype), Placement(sharding))


def like_rows(rows: Array, like: Array, axes: int, skip: int) -> Array:
    """`rows`, whose first `axes` axes count rows, sharded as `like` is after its first `skip`."""
    sharding = row_sharding(axes, like, skip)
    if sharding is None or jax.typeof(rows).sharding.spec == sharding.spec:
        return rows
    return place(rows, Placement(sharding))


def on_numbers(move: Callable[..., Array], *arrays: Array) -> Array:
    """`move(*arrays)`, for a function that only moves data, and arrays that may hold PRNG keys."""
    if not is_key(arrays[0]):
        return move(*arrays)
    data = move(*map(jax.random.key_data, arrays))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(arrays[0]))


def copy_rows(source: Tree, destination: Tree, *segments: ArrayInput) -> Tree:
    """`sequence_slice` for each leaf, PRNG keys included."""

    def copy(source: Array, destination: Array) -> Array:
        return sequence_slice(source, destination, *segments, mode="drop")

    return jax.tree.map(functools.partial(on_numbers, copy), source, destination)


def read_runs(x: Array, n: ArrayLike, starts: ArrayLike, length: int) -> Array:
    """`length` rows for each of `starts`: the `n[i]` rows of `x` from there, and then zeros.

    In a loop, its gradient costs the rows read. That of `copy_rows` would cost all of `x`.
    """
    return on_numbers(lambda x: _read_runs(length, x, jnp.asarray(n), jnp.asarray(starts)), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _read_runs(length: int, x: Array, n: Array, starts: Array) -> Array:
    at = np.arange(len(n), dtype=np.int32) * length
    return copy_rows(x, zero_rows(len(n) * length, x), n, starts, at)


@_read_runs.defjvp
def _(length: int, primals: Any, tangents: Any) -> tuple[Array, Any]:
    x, n, starts = primals
    rows = _read_runs(length, x, n, starts)
    if tangents[0].dtype == jax.dtypes.float0:
        return rows, np.zeros(rows.shape, jax.dtypes.float0)
    steps = jnp.arange(length, dtype=np.int32)[None]
    index = jnp.where(steps < n[:, None], starts[:, None] + steps, len(x)).ravel()
    tangent = jnp.asarray(tangents[0])
    if not mesh_of(jax.typeof(tangent)).empty:  # left to JAX, which knows the rules of each mesh
        return rows, _gather(tangent, index)
    return rows, _gather_p.bind(tangent, index)


@unchecked_indices
def _gather(x: Array, index: Array) -> Array:
    return jnp.asarray(x).at[index].get(mode="fill", fill_value=0, out_sharding=row_sharding(1, x))


@unchecked_indices
def _scatter_add(total: Array, rows: Array, index: Array) -> Array:
    # Or XLA may recompute `rows` inside the write, from an older version of `total`, and copy that.
    return jnp.asarray(total).at[index].add(finished(rows), mode="drop")


# A gather whose transpose adds its rows straight into the cotangent of `x`.
_gather_p = Primitive("stateops_gather")
_gather_p.def_impl(_gather)
_gather_p.def_abstract_eval(
    lambda x, index: jax.core.ShapedArray((*index.shape, *x.shape[1:]), x.dtype)
)
mlir.register_lowering(_gather_p, mlir.lower_fun(_gather, multiple_results=False))
ad.defjvp(_gather_p, lambda tangent, _, index: _gather_p.bind(tangent, index), None)
compat.def_batching(_gather_p, lambda xs, axes: (jax.vmap(_gather, tuple(axes))(*xs), 0))
compat.def_accumulating_transpose(_gather_p, _scatter_add)

"""Making, reading and copying rows of any dtype and sharding, for `at` and the buffers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from stateops._core.arrays import is_key
from stateops._core.placement import Placement, named, place
from stateops._core.tracing import is_eager
from stateops._core.types import ArrayInput, Shape, Shaped, Tree
from stateops._ops.ragged_copy.api import sequence_slice


def row_sharding(axes: int, like: Shaped, skip: int = 1) -> NamedSharding | None:
    """The explicit sharding of `like`, with `axes` unsharded axes in place of its first `skip`."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return None
    unsharded = [None] * axes
    return sharding.update(spec=PartitionSpec(*unsharded, *tuple(sharding.spec)[skip:]))


def zero_rows(count: int, like: Shaped, skip: int = 1) -> Array:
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


def placed_zeros(shape: Shape, dtype: DTypeLike, sharding: NamedSharding | None) -> Array:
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

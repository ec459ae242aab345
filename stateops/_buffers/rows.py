"""What the buffers share: blank rows, and copies between pytrees of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from stateops._core.arrays import is_key
from stateops._core.placement import Placement, named, place
from stateops._core.tracing import is_eager
from stateops._core.types import ArrayInput, Tree
from stateops._ops.ragged_copy.api import sequence_slice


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


def numbers(x: Array) -> Array:
    """`x`, or its key data if it holds PRNG keys."""
    return jax.random.key_data(x) if is_key(x) else x


def copy_rows(source: Tree, destination: Tree, *segments: ArrayInput) -> Tree:
    """`sequence_slice` for each leaf, PRNG keys included."""

    def leaf(source: Array, destination: Array) -> Array:
        data = sequence_slice(numbers(source), numbers(destination), *segments, mode="drop")
        if data.dtype == source.dtype:
            return data
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(source))

    return jax.tree.map(leaf, source, destination)

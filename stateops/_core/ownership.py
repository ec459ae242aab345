"""Making sure that a buffer has one owner before it is returned or donated."""

import functools
from collections.abc import Callable, Iterable

import jax
from jax import Array

from stateops._core.placement import (
    Placement,
    has_custom_layout,
    in_host_memory,
    on_cpu,
    placement_of,
)
from stateops._core.tracing import detached


def fresh(x: Array) -> Array:
    """A copy of `x` in a buffer of its own, placed as `x` is. A traced value has no buffer."""
    if isinstance(x, jax.core.Tracer):
        return x
    with detached():
        # A `jit` would give host memory a layout that `device_put` can't move any more.
        if not x.committed or (in_host_memory(x.sharding) and not has_custom_layout(x)):
            copy = jax.device_put(x, may_alias=False)
        else:
            # `device_put` in jax 0.10 mislabels its copy of a custom layout, which is then misread.
            (copy,) = updater(_copy, (placement_of(x),), donate=False)([x])
    if on_cpu(x):
        # `x` may be a view of NumPy's memory, which its owner is free to change once we return.
        copy.block_until_ready()
    return copy


def _copy(arrays: list[Array]) -> list[Array]:
    return arrays


def live_arrays(values: Iterable[object]) -> list[Array]:
    """Those of `values` that have buffers."""
    return [x for x in values if isinstance(x, Array) and not x.is_deleted()]


def addresses(x: Array) -> list[int]:
    """Where the buffers of `x` are. Two `Array` objects can share one."""
    if x.size == 0:
        return [0]  # it has no address to tell it from another, and a copy is free
    if x.sharding.num_devices == 1 and x.is_fully_addressable:
        return [x.unsafe_buffer_pointer()]
    return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]


def unshared(arrays: Iterable[Array], others: Iterable[Array] = ()) -> list[Array]:
    """`arrays`, each copied if it shares a buffer with one of `others` or an earlier one."""
    taken = {address for other in others for address in addresses(other)}
    result = []
    for x in arrays:
        own = addresses(x)
        result.append(x if taken.isdisjoint(own) else fresh(x))
        taken.update(own)
    return result


@functools.lru_cache(maxsize=256)
def updater(
    update: Callable[..., list[Array]], placements: tuple[Placement, ...], donate: bool
) -> Callable[..., list[Array]]:
    """Compiles `update(arrays, *args)` to return arrays at `placements`, perhaps in place."""
    return jax.jit(
        update,
        donate_argnums=(0,) if donate else (),
        keep_unused=True,  # or an array that is only overwritten would be pruned, not donated
        out_shardings=[placement.pin for placement in placements],
    )

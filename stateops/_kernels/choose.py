"""Which implementation serves a ragged copy."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from stateops import _bits, _compat
from stateops._arrays import nbytes
from stateops._kernels import callback, scatter, slices
from stateops._kernels.segments import MAX_INDEX, Action, Kernel, Segments, total_rows

KERNELS: dict[str, Kernel] = {
    "slices": slices.write,
    "scatter": scatter.write,
    "callback": callback.write,
}

# Converting this much takes less time than calling back into Python.
_CHEAP_TO_CONVERT_BYTES = 32 << 10


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being compiled for."""

    is_cpu: bool
    partitioned: bool  # XLA will spread the operation over several devices
    exported: bool


def choose(name: str | None, target: Target, arrays: Sequence[Any], axis: int) -> Kernel:
    """The implementation `name`, or the best for `None`, for these source and destination types."""
    dtype = arrays[0].dtype
    converted = target.is_cpu and _cpu_converts(dtype)
    foldable = all(total_rows(x.shape, axis) <= MAX_INDEX for x in arrays)
    row_bits = math.prod(arrays[0].shape[axis + 1 :]) * jax.dtypes.itemsize_bits(dtype)
    whole_bytes = row_bits % 8 == 0 and not dtype.name.startswith("float6")
    if name is None:
        if not target.is_cpu or target.partitioned or not foldable:
            name = "scatter"
        elif converted and whole_bytes and max(map(nbytes, arrays)) > _CHEAP_TO_CONVERT_BYTES:
            name = "callback"
        else:
            name = "slices"
    if obstacle := _obstacle(name, target, foldable, whole_bytes):
        raise ValueError(
            f'sequence_slice can\'t use implementation="{name}" on {dtype}: {obstacle}'
        )
    return _on_bits(KERNELS[name]) if converted and name != "callback" else KERNELS[name]


def _obstacle(name: str, target: Target, foldable: bool, whole_bytes: bool) -> str | None:
    if name != "scatter" and not foldable:
        return 'the batch has 2**31 rows or more. Pass implementation="scatter".'
    if name != "callback":
        return None
    if not target.is_cpu:
        return 'it runs only on a CPU. Pass implementation="scatter".'
    if target.partitioned:
        return 'it would gather sharded arrays. Pass implementation="scatter", or use shard_map.'
    if not whole_bytes:
        return 'its rows aren\'t whole bytes. Pass implementation="slices".'
    if target.exported:
        return 'a host callback can\'t be exported. Pass implementation="slices".'
    return None


def _cpu_converts(dtype: Any) -> bool:
    """Whether XLA's CPU back end converts a whole buffer of `dtype` to write one row."""
    if dtype == jnp.bfloat16:
        return not _compat.CPU_MOVES_BFLOAT16
    return dtype.name.startswith(("float8", "float4", "int4", "uint4"))


def _on_bits(kernel: Kernel) -> Kernel:
    """Makes `kernel` exact for a converted dtype, for the price of a pass over the arrays."""

    def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
        if action == "add":
            return kernel(source, destination, segments, action)
        bits = (_bits.view(x, _bits.carrier(x.dtype)) for x in (source, destination))
        return _bits.view(kernel(next(bits), next(bits), segments, action), destination.dtype)

    return write

"""`sequence_slice`: copy runs of rows of different lengths from one array into another."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._arrays import as_array, as_buffer, describe, kind_of
from stateops._kernels.case import Case, target_of
from stateops._kernels.choose import IMPLEMENTATIONS, Choice, choose
from stateops._kernels.segments import MAX_INDEX
from stateops._kernels.sharded import split_of
from stateops._ops.ragged_copy import ragged_copy
from stateops._ops.segment_checks import (
    raise_if_bad,
    read_indices,
    require_fixed,
    saturate,
    valid_segments,
)
from stateops._ownership import unshared, updater
from stateops._placement import Placement, placement_of
from stateops._tracing import is_eager, mesh_of, vary_like

Mode = Literal["drop", "raise"] | None


def sequence_slice(
    source: Any,
    destination: Any,
    n: Any,
    source_offset: Any,
    destination_offset: Any,
    *,
    zero_unused: bool = False,
    mode: Mode = None,
    implementation: str | None = None,
) -> Array:
    """Returns `destination` with runs of rows copied into it from `source`.

    Segment `i` copies `n[i]` rows of axis 0 from `source_offset[i]` to `destination_offset[i]`.
    Unlike in `lax.dynamic_update_slice`, the lengths are run-time values and a write is never
    shifted. Segments may read the same rows, whose gradients then add up, but not write them.

    Args:
        source: An array of rank 1 or more.
        destination: An array of the same dtype, with as many elements in a row.
        n: The length of each segment, in any integer dtype. A scalar means one segment.
        source_offset: The first row that each segment reads.
        destination_offset: The first row that each segment writes.
        zero_unused: Whether to zero every row that no segment writes.
        mode: What a segment does that is negative, overruns an array or overlaps another. `None`
            raises if the indices are known; if they are traced, it leaves bad rows out and
            `checkify` reports them. `"drop"` always leaves them out. `"raise"` also raises at run
            time, through a host callback, which in a donating step costs the state.
        implementation: `"slices"`, `"scatter"`, `"callback"`, `"triton"`, `"mosaic_gpu"` or
            `"mosaic_tpu"`. `None` picks one, and `which_implementation` tells which.

    Returns:
        An array like `destination`; called eagerly, in a fresh buffer.

    Raises:
        ValueError: The shapes don't fit together, or an option is unknown.
        TypeError: The arrays' dtypes differ, or the indices aren't integers.
        IndexError: A known segment is bad, and `mode` isn't `"drop"`.
    """
    indices = n, source_offset, destination_offset
    return _call(source, destination, indices, _Copy(zero_unused, mode, implementation), False)


def sequence_slice_inplace(
    source: Any,
    destination: Any,
    n: Any,
    source_offset: Any,
    destination_offset: Any,
    *,
    zero_unused: bool = False,
    mode: Mode = None,
    implementation: str | None = None,
) -> Array:
    """As `sequence_slice`, but donates `destination`, so the cost follows the rows moved.

    `destination` is consumed only outside transformations, and only once every check has passed.
    """
    indices = n, source_offset, destination_offset
    return _call(source, destination, indices, _Copy(zero_unused, mode, implementation), True)


def which_implementation(source: Any, destination: Any, n: Any = 1) -> Choice:
    """Says which implementation `sequence_slice` picks for these arguments, and why.

    Args:
        source: As for `sequence_slice`, or a `jax.ShapeDtypeStruct`. Nothing is read.
        destination: The same. Its sharding, or else the default device, is what is compiled for.
        n: The lengths, of which only the number matters.

    Returns:
        A named tuple of the `name` and the `reason`.
    """

    def array(x: Any, name: str, prefer: Any = None) -> Any:
        return x if isinstance(x, jax.ShapeDtypeStruct) else as_array(x, name, prefer)

    destination = array(destination, "destination")
    source = array(source, "source", destination.dtype)
    _check_arrays(source, destination)
    count = math.prod(n.shape) if hasattr(n, "shape") else np.size(n)
    types = jax.typeof(source), jax.typeof(destination)
    case = Case(target_of(source, destination), *types, (count,))
    split = split_of(case, mesh_of(*types), None)
    return choose(split.local if split else case)


@dataclasses.dataclass(frozen=True)
class _Copy:
    """The traceable part of the operator. Equal options share one compilation."""

    zero_unused: bool
    mode: Mode
    implementation: str | None

    __name__ = "sequence_slice"

    def __post_init__(self) -> None:
        if self.mode not in (None, "drop", "raise"):
            raise ValueError(f'mode must be None, "drop" or "raise"; got {self.mode!r}.')
        if self.implementation not in (None, *IMPLEMENTATIONS):
            raise ValueError(
                f"implementation must be None or one of {list(IMPLEMENTATIONS)}; "
                f"got {self.implementation!r}."
            )

    def __call__(self, destinations: list[Array], source: Array, *indices: Array) -> list[Array]:
        destination = as_array(destinations[0], "destination")
        if self.zero_unused:
            destination = jnp.zeros_like(destination)
        if not len(indices[0]):
            return [destination]
        segments = valid_segments(source, destination, self.mode, *indices)
        operands = source, destination, *segments
        return [ragged_copy(self.implementation, *(vary_like(x, *operands) for x in operands))]


def _call(source: Any, destination: Any, indices: Any, copy: _Copy, donate: bool) -> Array:
    destination = as_buffer(destination, "destination")
    source = as_array(source, "source", destination.dtype)
    _check_arrays(source, destination)
    indices = read_indices(*indices)
    if copy.mode != "drop" and all(isinstance(x, np.ndarray) for x in indices):
        raise_if_bad((len(source), len(destination)), *indices)
        copy = dataclasses.replace(copy, mode="drop")
    indices = [saturate(x) if isinstance(x, np.ndarray) else x for x in indices]

    placement, donate = Placement(), donate and is_eager()
    if is_eager():
        placement = placement_of(destination)
    if donate:
        (source,) = unshared([source], [destination])
    return updater(copy, (placement,), donate)([destination], source, *indices)[0]


def _check_arrays(source: Array, destination: Array) -> None:
    both = f"source is {describe(source)} and destination is {describe(destination)}"
    require_fixed(source, "source")
    require_fixed(destination, "destination")
    if not source.ndim or not destination.ndim:
        raise ValueError(f"{both}, but each needs an axis of rows.")
    if math.prod(source.shape[1:]) != math.prod(destination.shape[1:]):
        raise ValueError(f"{both}, but their rows must have the same number of elements.")
    if max(source.shape[0], destination.shape[0]) >= MAX_INDEX:
        raise ValueError(f"{both}, but each must have fewer than 2**31 - 1 rows. Use wider rows.")
    if source.dtype != destination.dtype:
        raise TypeError(f"{both}, but the dtypes must match. Cast source with .astype().")
    if kind_of(source.dtype) is None:
        raise TypeError(f"{both}, but they must hold numbers. For keys, pass jax.random.key_data.")

"""`sequence_slice`: copy runs of rows of different lengths from one array into another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from stateops._core.arrays import as_array, as_buffer, describe, kind_of
from stateops._core.checks import are_known, check_on_host, check_under_checkify
from stateops._core.indices import MAX_INDEX, check_option, saturate
from stateops._core.ownership import unshared
from stateops._core.placement import Placement, placement_of
from stateops._core.segments import read_segments, require_fixed_shape, segment_rule
from stateops._core.tracing import is_eager, mesh_of, vary_like
from stateops._core.types import ArrayInput, ArraySpec
from stateops._dispatch.registry import Choice
from stateops._dispatch.target import target_of
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.primitives import ragged_copy
from stateops._ops.ragged_copy.registry import BACKENDS
from stateops._ops.ragged_copy.sharded import plan_for

Mode = Literal["drop", "raise"] | None


def sequence_slice(
    source: ArrayInput,
    destination: ArrayInput,
    n: ArrayInput,
    source_offset: ArrayInput,
    destination_offset: ArrayInput,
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
            time, through a host callback. A `jax.jit` then loses the arrays that it was donated.
        implementation: `"native"`, `"slices"`, `"scatter"`, `"callback"`, `"triton"`,
            `"mosaic_gpu"` or `"mosaic_tpu"`. `None` picks one; `which_implementation` tells which.

    Returns:
        An array like `destination`; called eagerly, in a fresh buffer.

    Raises:
        ValueError: The shapes don't fit together, or an option is unknown.
        TypeError: The arrays' dtypes differ, or the indices aren't integers.
        IndexError: A known segment is bad, and `mode` isn't `"drop"`.

    Examples:
        >>> source, destination = jnp.arange(1, 6), jnp.zeros(6, int)
        >>> print(so.sequence_slice(source, destination, [2, 1], [0, 4], [1, 5]))
        [0 1 2 0 0 5]
    """
    indices = n, source_offset, destination_offset
    return _call(source, destination, indices, _Options(zero_unused, mode, implementation), False)


def sequence_slice_inplace(
    source: ArrayInput,
    destination: ArrayInput,
    n: ArrayInput,
    source_offset: ArrayInput,
    destination_offset: ArrayInput,
    *,
    zero_unused: bool = False,
    mode: Mode = None,
    implementation: str | None = None,
) -> Array:
    """As `sequence_slice`, but donates `destination`, so the cost follows the rows moved.

    `destination` is consumed only outside transformations, and only once every check has passed.

    Examples:
        >>> old = jnp.zeros(4, int)
        >>> new = so.sequence_slice_inplace(jnp.array([7, 8]), old, 2, 0, 1)
        >>> print(new, old.is_deleted())
        [0 7 8 0] True
    """
    indices = n, source_offset, destination_offset
    return _call(source, destination, indices, _Options(zero_unused, mode, implementation), True)


def which_implementation(source: ArraySpec, destination: ArraySpec, n: ArraySpec = 1) -> Choice:
    """Says which implementation `sequence_slice` picks for these arguments, and why.

    Args:
        source: As for `sequence_slice`, or a `jax.ShapeDtypeStruct`. Nothing is read.
        destination: The same. Its sharding, or else the default device, is what is compiled for.
        n: The lengths, of which only the number matters.

    Returns:
        A named tuple of the `name` and the `reason`.

    Examples:
        >>> choice = so.which_implementation(jnp.ones((8, 128)), jnp.zeros((1024, 128)))
        >>> choice.reason.startswith("The first that fits")
        True
    """

    def array(x: ArraySpec, name: str, prefer: DTypeLike | None = None) -> Any:
        return x if isinstance(x, jax.ShapeDtypeStruct) else as_array(x, name, prefer)

    buffer = array(destination, "destination")
    rows = array(source, "source", buffer.dtype)
    _check_arrays(rows, buffer)
    count = math.prod(n.shape) if hasattr(n, "shape") else np.size(n)  # type: ignore[arg-type]
    types = jax.typeof(rows), jax.typeof(buffer)
    case = Case(target_of(rows, buffer), *types, (count,))
    return BACKENDS.choose(plan_for(case, mesh_of(*types), None).case)


@dataclasses.dataclass(frozen=True)
class _Options:
    """The static arguments of a call."""

    zero_unused: bool
    mode: Mode
    implementation: str | None

    def __post_init__(self) -> None:
        check_option(self.mode, "mode", (None, "drop", "raise"))
        check_option(self.implementation, "implementation", (None, *BACKENDS.names))


def _call(
    source: ArrayInput,
    destination: ArrayInput,
    vectors: tuple[ArrayInput, ...],
    options: _Options,
    donate: bool,
) -> Array:
    """Makes every check that is possible now, and then runs the compiled copy."""
    destination = as_buffer(destination, "destination")
    source = as_array(source, "source", destination.dtype)
    _check_arrays(source, destination)
    segments = read_segments(*vectors)
    if options.mode != "drop" and are_known(*segments):
        segment_rule((len(source), len(destination)))(*segments)
        options = dataclasses.replace(options, mode="drop")
    indices = [saturate(x) if are_known(x) else x for x in segments]

    if is_eager():
        placement = placement_of(destination)
    else:
        placement = Placement()
        donate = False
    if donate:
        (source,) = unshared([source], [destination])
    return _compiled(options, placement, donate)(source, destination, *indices)


@functools.lru_cache(maxsize=256)
def _compiled(options: _Options, placement: Placement, donate: bool) -> Callable[..., Array]:
    def sequence_slice(
        source: Array, destination: Array, n: Array, read: Array, at: Array
    ) -> Array:
        destination = as_array(destination, "destination")
        if options.zero_unused:
            destination = jnp.zeros_like(destination)
        if not len(n):
            return destination
        rows = len(source), len(destination)
        if options.mode != "drop":
            n, read, at = check_under_checkify(segment_rule(rows), n, read, at)
        if options.mode == "raise":
            # The lengths depend on the check, so that no row is written before it returns.
            n = jnp.where(check_on_host(segment_rule(rows), n, read, at), 0, n)
        operands = source, destination, *map(saturate, (n, read, at))
        return ragged_copy(options.implementation, *(vary_like(x, *operands) for x in operands))

    # Without `keep_unused`, a destination that is only overwritten would be pruned, not donated.
    donated = (1,) if donate else ()
    return jax.jit(
        sequence_slice, donate_argnums=donated, keep_unused=True, out_shardings=placement.pin
    )


def _check_arrays(source: Array, destination: Array) -> None:
    both = f"source is {describe(source)} and destination is {describe(destination)}"
    require_fixed_shape(source, "source")
    require_fixed_shape(destination, "destination")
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

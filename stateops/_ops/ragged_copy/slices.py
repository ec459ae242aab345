"""The ragged copy as loops of `dynamic_update_slice`, tuned for the CPU."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Segments
from stateops._ops.ragged_copy.backend import GATHERS_SHARDS, Action, Backend, flat, in_a_loop
from stateops._ops.ragged_copy.case import Case
from stateops._xla import versions

# LLVM unrolls a copy of fewer elements than this into scalar moves, instead of vectorising it.
VECTOR = 128
_LARGE_TILE_BYTES = (256 << 10, 32 << 10)
# The largest tile whose loops the older CPU back ends still compile into one kernel.
_FUSED_TILE_BYTES = 128

_Carry = tuple[Array, Array]  # the rows of a segment that are done, and the destination
_slice = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)


class _Slices(Backend):
    def drawback(self, case: Case) -> str | None:
        if case.target.partitioned:
            return GATHERS_SHARDS
        if case.target.platform == "tpu" and tpu_retiles(case):
            return "XLA would copy the buffer into another layout"
        return None

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        return write(source, destination, segments, action, case.target.platform == "cpu")


IMPLEMENTATION = _Slices()


def tpu_retiles(case: Case) -> bool:
    """Whether a TPU would change the buffer's tiling to carry it through a loop of slices."""
    *heads, width = case.inner or (1,)
    rows_are_tiled = width % 128 == 0 and heads[-1:] in ([], [1])
    return case.dtype == jnp.bool_ or (case.dtype.itemsize == 1 and rows_are_tiled)


def write(
    source: Array, destination: Array, segments: Segments, action: Action, on_cpu: bool = True
) -> Array:
    """Moves each segment in large tiles, then smaller ones. See `Backend.kernel`."""
    if not on_cpu:
        # A TPU stores many shapes in another order than row-major, where a reshape is a copy.
        return _walk(
            source,
            destination,
            segments,
            action,
            *_accelerator_tiles(source, destination, segments),
        )
    width = math.prod(destination.shape[segments.axis + 1 :])
    segments = flat(source, destination, segments)
    view = [-1, width]
    if len(segments.n) == 1 and (source.size == width) != (destination.size == width):
        move = functools.partial(_one_row, source.reshape(view), segments=segments, action=action)
        buffer = destination.reshape(view)
        # Older versions of XLA copy a buffer that is read or reshaped outside a loop.
        buffer = move(buffer) if versions.CPU_ORDERS_READS else in_a_loop(move, buffer)
        return buffer.reshape(destination.shape)
    if width < VECTOR and max(source.size, destination.size) <= MAX_INDEX:
        # Narrow rows are moved as runs of elements, so that a tile is one long inner loop.
        segments = Segments(*(x * width for x in segments))
        view = [-1]
    source, buffer = source.reshape(view), destination.reshape(view)
    tiles = _cpu_tiles(buffer, min(len(source), len(buffer)), len(segments.n))
    return _walk(source, buffer, segments, action, *tiles).reshape(destination.shape)


def _one_row(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Moves at most one row, with no loop.

    XLA compiles a small enclosing loop, such as a `scan`, into one kernel. From jax 0.12.2 it
    doesn't if the body has an inner loop that could run concurrently with other work.
    """
    n, read, at = (x[0] for x in segments)
    shape, column = (1, destination.shape[1]), np.int32(0)
    old = _slice(destination, (at, column), shape)
    new = jnp.zeros_like(old) if action == "zero" else _slice(source, (read, column), shape)
    if action == "add":
        new = old + new.astype(old.dtype)
    # An empty segment may start past the end, where XLA clamps both slices to the same row.
    return _update(destination, bits.select(n > 0, new, old), (at, column))


def _walk(
    source: Array,
    destination: Array,
    segments: Segments,
    action: Action,
    tiles: list[int],
    masked: int,
) -> Array:
    """Moves whole `tiles`, largest first and ending with 1, and a `masked` one before that last."""
    axis = segments.axis
    table = jnp.stack([x.ravel() for x in segments], axis=1)
    packed_end = _packed_end(table) if masked and action != "add" and not axis else 0

    def move_segment(i: Array, buffer: Array) -> Array:
        count, read, at = _entry(table, i)
        # A shared batch axis has size 1, so there XLA clamps the index to 0.
        element = jnp.unravel_index(i, segments.n.shape)[:-1] if axis else ()

        def corner(row: Array) -> list[Array | np.int32]:
            return [
                *(x.astype(np.int32) for x in element),
                row,
                *[np.int32(0)] * (buffer.ndim - axis - 1),
            ]

        def run(carry: _Carry, tile: int, last: Array, mask: bool = False) -> _Carry:
            shape = (1,) * axis + (tile, *buffer.shape[axis + 1 :])

            def move_tile(carry: _Carry) -> _Carry:
                done, buffer = carry
                old = _slice(buffer, corner(at + done), shape)
                if action == "zero":
                    new = jnp.zeros_like(old)
                else:
                    new = _slice(source, corner(read + done), shape)
                if action == "add":
                    new = old + new.astype(old.dtype)
                if mask:
                    inside = lax.broadcasted_iota(np.int32, shape, axis) < count - done
                    new = bits.select(inside, new, old)
                return done + tile, _update(buffer, new, corner(at + done))

            return lax.while_loop(lambda carry: carry[0] <= last, move_tile, carry)

        def last_that_fits(tile: int, end: Array | int) -> Array:
            # XLA shifts a window that overruns, so rows near the end are moved singly.
            return jnp.minimum(count - 1, jnp.minimum(source.shape[axis] - read, end - at) - tile)

        carry = jnp.int32(0), buffer
        for tile in tiles:
            last = count - tile
            if tile == masked and action != "add":
                last = jnp.maximum(last, last_that_fits(tile, packed_end))
            if tile == 1 and masked:
                carry = run(carry, masked, last_that_fits(masked, buffer.shape[axis]), mask=True)
            carry = run(carry, tile, last)
        return carry[1]

    return lax.fori_loop(np.int32(0), np.int32(len(table)), move_segment, destination)


def _entry(table: Array, i: Array) -> list[Array]:
    starts = ((i.astype(np.int32), np.int32(column)) for column in range(3))
    return [_slice(table, s, (1, 1))[0, 0] for s in starts]


def _packed_end(table: Array) -> Array:
    """Where the writes end, if each starts at the end of the one before, and otherwise -1.

    Up to there a tile may run past its segment, since later ones overwrite the excess. That saves
    a mask, and the read that it needs.
    """

    def follow(i: Array, end: Array) -> Array:
        count, _, at = _entry(table, i)
        return jnp.where(at == end, at + count, -1)

    return lax.fori_loop(np.int32(0), np.int32(len(table)), follow, table[0, 2])


def _cpu_tiles(buffer: Array, longest: int, count: int) -> tuple[list[int], int]:
    """The whole tiles, largest first, and the masked tile for what they leave (0 for none)."""
    unit = math.prod(buffer.shape[1:]) * buffer.dtype.itemsize
    # A loop for a tile that few segments can fill costs more than it saves.
    large = {size // unit for size in _LARGE_TILE_BYTES if size // unit * count <= 2 * longest}
    sizes = {1} | large
    masked = 0
    if buffer.ndim == 1 and versions.CPU_FUSES_WIDE_LOOPS:
        sizes = {1, VECTOR}
        if longest >= VECTOR:
            masked = VECTOR
    elif buffer.ndim == 1:
        sizes.add(_FUSED_TILE_BYTES // unit)
        if large:
            sizes.add(1024)
    return sorted((size for size in sizes if 1 <= size <= longest), reverse=True), masked


def _accelerator_tiles(
    source: Array, destination: Array, segments: Segments
) -> tuple[list[int], int]:
    """As `_cpu_tiles`. Loop iterations are expensive here, so a typical segment is one tile."""
    axis = segments.axis
    longest = min(source.shape[axis], destination.shape[axis])
    row = math.prod(destination.shape[axis + 1 :]) * destination.dtype.itemsize
    tile = min(longest, _LARGE_TILE_BYTES[0] // row, max(8, 2 * longest // segments.n.shape[-1]))
    return ([tile, 1], tile) if tile > 1 else ([1], 0)

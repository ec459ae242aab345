"""The ragged copy as loops of `dynamic_update_slice`, tuned for the CPU."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops import _bits, _compat
from stateops._kernels.segments import MAX_INDEX, Action, Segments, fold

# LLVM unrolls a copy of fewer elements than this into scalar moves, instead of vectorising it.
_VECTOR = 128
_LARGE_TILE_BYTES = (256 << 10, 32 << 10)
# The largest tile whose loops the older CPU back ends still compile into one kernel.
_FUSED_TILE_BYTES = 128


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Moves each segment in tiles of falling size. See `Kernel`."""
    shape = destination.shape
    width = math.prod(shape[segments.axis + 1 :])
    n = segments.n.ravel()
    reads = fold(segments.source_offset, source)
    writes = fold(segments.destination_offset, destination)

    # Narrow rows are moved as runs of elements, so that a tile is one long inner loop.
    by_element = width < _VECTOR and max(source.size, destination.size) <= MAX_INDEX
    if by_element:
        n, reads, writes = n * width, reads * width, writes * width
    view = (-1,) if by_element else (-1, width)
    destination = destination.reshape(view)
    source = source.reshape(view)
    source_length, length = len(source), len(destination)
    tiles, masked = _tiles(destination, min(source_length, length), len(n))

    table = jnp.stack([n, reads, writes], axis=1)
    packed_end = _packed_end(table) if masked and action != "add" else 0

    def move(buffer: Array, read: Array, at: Array, tile: int, valid: Array | None = None) -> Array:
        old = _window(buffer, at, tile)
        new = jnp.zeros_like(old) if action == "zero" else _window(source, read, tile)
        if action == "add":
            new = old + new.astype(old.dtype)
        if valid is not None:
            new = _bits.select(lax.broadcasted_iota(np.int32, old.shape, 0) < valid, new, old)
        return lax.dynamic_update_slice_in_dim(buffer, new, at, 0, allow_negative_indices=False)

    def move_segment(i: Array, buffer: Array) -> Array:
        count, read, at = _entry(table, i)

        def run(
            carry: tuple[Array, Array], tile: int, last: Array, mask: bool
        ) -> tuple[Array, Array]:
            def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                done, buffer = carry
                valid = count - done if mask else None
                return done + tile, move(buffer, read + done, at + done, tile, valid)

            return lax.while_loop(lambda carry: carry[0] <= last, turn, carry)

        carry = jnp.int32(0), buffer
        for tile in tiles:
            last = count - tile
            if tile == masked and action != "add":
                slack = jnp.minimum(source_length - read, packed_end - at)
                last = jnp.maximum(last, jnp.minimum(count - 1, slack - tile))
            if tile == 1 and masked:
                # XLA shifts a window that overruns, so the ends of the arrays go one by one.
                room = jnp.minimum(source_length - read, length - at)
                carry = run(carry, masked, jnp.minimum(count - 1, room - masked), mask=True)
            carry = run(carry, tile, last, mask=False)
        return carry[1]

    return lax.fori_loop(np.int32(0), np.int32(len(n)), move_segment, destination).reshape(shape)


def _window(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def _entry(table: Array, i: Array) -> list[Array]:
    starts = ((i, np.int32(column)) for column in range(3))
    return [lax.dynamic_slice(table, s, (1, 1), allow_negative_indices=False)[0, 0] for s in starts]


def _packed_end(table: Array) -> Array:
    """Where the writes end, if each starts at the end of the one before, and otherwise -1.

    Up to there a tile may run past its segment, since later ones overwrite the excess. That saves
    a mask, and the read that it needs.
    """

    def follow(i: Array, end: Array) -> Array:
        count, _, at = _entry(table, i)
        return jnp.where(at == end, at + count, -1)

    return lax.fori_loop(np.int32(0), np.int32(len(table)), follow, table[0, 2])


def _tiles(buffer: Array, longest: int, count: int) -> tuple[list[int], int]:
    """The whole tiles, largest first, and the masked tile for what they leave (0 for none)."""
    unit = math.prod(buffer.shape[1:]) * buffer.dtype.itemsize
    # A loop for a tile that few segments can fill costs more than it saves.
    large = {size // unit for size in _LARGE_TILE_BYTES if size // unit * count <= 2 * longest}
    sizes = {1} | large
    masked = 0
    if buffer.ndim == 1 and _compat.CPU_FUSES_WIDE_LOOPS:
        sizes, masked = {1, _VECTOR}, _VECTOR if longest >= _VECTOR else 0
    elif buffer.ndim == 1:
        sizes |= {_FUSED_TILE_BYTES // unit, *([1024] if large else [])}
    return sorted((size for size in sizes if 1 <= size <= longest), reverse=True), masked

"""The ragged copy as a Mosaic GPU kernel, on the bytes of rows that have 128 or more.

Each segment is cut into tiles of up to 16 KiB. A block moves a tile of any length in one round
trip to memory, as `memcpy` does: it loads a power of two from each end, and then stores both.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Segments, clip
from stateops._core.types import Shape
from stateops._ops import mosaic_gpu
from stateops._ops.mosaic_gpu import THREADS, VECTOR_BYTES
from stateops._ops.ragged_copy.backend import Action, flat
from stateops._ops.ragged_copy.balance import BLOCKS, find_segment
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend

_LOADS = 8  # in flight for each thread
_GRID = 4 * BLOCKS  # several waves, so that the card balances the work whatever its size
_SATURATING_BLOCKS = 128  # this many come near the memory's bandwidth

_Move = Callable[[Sequence[Array], Array], None]  # of a segment and the number of a tile
_Count = TypeVar("_Count", int, Array)


class _MosaicGPU(PallasBackend):
    def moves(self, dtype: np.dtype) -> bool:
        return bits.has_bytes(dtype)

    def obstacle(self, case: Case) -> str | None:
        if why := super().obstacle(case) or mosaic_gpu.obstacle(case.target):
            return why
        row = math.prod(case.inner) * case.dtype.itemsize
        if row < THREADS:
            return f"a row must have {THREADS} bytes or more, not {row}"
        sizes = _Sizes(row)
        if case.rows * sizes.row > MAX_INDEX - sizes.tile:
            return "the arrays are too large for its 32-bit offsets"
        return None

    def clips(self, case: Case) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """Sizes in units: the largest power of two, up to 128 bytes, to which every row is aligned."""

    row_bytes: int

    @property
    def unit_bytes(self) -> int:
        return math.gcd(self.row_bytes, THREADS)

    @property
    def row(self) -> int:
        return self.row_bytes // self.unit_bytes

    @property
    def tile(self) -> int:
        return _LOADS * THREADS * min(self.unit_bytes, VECTOR_BYTES) // self.unit_bytes

    @property
    def least(self) -> int:
        """The shortest load. No tile is shorter."""
        return min(1 << (self.row.bit_length() - 1), self.tile // 2)

    def tiles(self, n: _Count) -> _Count:
        """The number of tiles in `n` rows."""
        return (n * self.row + (self.tile - 1)) >> (self.tile.bit_length() - 1)


def write(
    source: Array, destination: Array, segments: Segments, action: Action, interpret: object = False
) -> Array:
    """See `Backend.kernel`."""
    axis, dtype, count = segments.axis, destination.dtype, segments.n.size
    sizes = _Sizes(math.prod(destination.shape[axis + 1 :]) * dtype.itemsize)
    rows = source.shape[axis], destination.shape[axis]
    most = sizes.tiles(min(rows))  # in one segment
    share = min(most, max(_GRID // count, 1))
    if share >= min(most, _SATURATING_BLOCKS):
        # With blocks for each segment, no other kernel has to run first and number the tiles.
        table, blocks = list(segments), count * share
        walk = functools.partial(_by_segment, sizes, share, source.shape, destination.shape)
    else:
        segments = flat(source, destination, clip(jnp, rows, *segments))
        table = [*segments, jnp.cumsum(sizes.tiles(segments.n), dtype=np.int32)]
        blocks = min(_GRID, count * most)
        walk = functools.partial(_by_tile, sizes, blocks)

    def kernel(block: Array, *refs: Ref) -> None:
        source_ref = refs[len(table)] if action == "copy" else None
        move = functools.partial(
            _move_tile, sizes, min(rows), interpret is True, source_ref, refs[-1]
        )
        walk(move, block, *refs[: len(table)])

    def as_units(x: Array) -> Array:
        return lax.bitcast_convert_type(x, np.uint8).reshape(-1, sizes.unit_bytes)

    inputs = list(table)
    if action == "copy":
        inputs.append(as_units(source))
    (result,) = mosaic_gpu.call(
        kernel, f"ragged_{action}", blocks, inputs, [as_units(destination)], interpret
    )
    shape = destination.shape
    if dtype.itemsize > 1:
        shape += (dtype.itemsize,)  # the bytes of each element, which the bitcast joins
    return lax.bitcast_convert_type(result.reshape(shape), dtype)


def _by_segment(
    sizes: _Sizes,
    share: int,
    source: Shape,
    destination: Shape,
    move: _Move,
    block: Array,
    *table: Ref,
) -> None:
    """Each segment has `share` blocks, which take its tiles in turn."""
    *index, first = mosaic_gpu.unravel(block, (*table[0].shape, share))
    axis = len(index) - 1
    n, read, at = clip(jnp, (source[axis], destination[axis]), *(x[*index] for x in table))

    def first_row(shape: Shape) -> Array | int:
        own = (i for i in range(axis) if shape[i] > 1)
        return sum(index[i] * math.prod(shape[i + 1 : axis + 1]) for i in own)

    segment = n, read + first_row(source), at + first_row(destination)
    count = lax.div(sizes.tiles(n) - first + (share - 1), np.int32(share))
    lax.fori_loop(np.int32(0), count, lambda i, _: move(segment, first + i * share), None)


def _by_tile(sizes: _Sizes, blocks: int, move: _Move, block: Array, *table: Ref) -> None:
    """Each block takes an equal run of all the tiles, however uneven the segments are."""
    *vectors, ends = table
    total = ends[ends.shape[0] - 1]
    share = lax.div(total, np.int32(blocks))
    extra = total - share * blocks
    first = block * share + jnp.minimum(block, extra)
    stop = first + share + (block < extra).astype(np.int32)

    def move_run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, i = carry
        segment, end = [x[i] for x in vectors], jnp.minimum(ends[i], stop)
        before = ends[i] - sizes.tiles(segment[0])
        lax.fori_loop(start - before, end - before, lambda j, _: move(segment, j), None)
        return end, i + 1

    @pl.when(first < stop)
    def _() -> None:
        lax.while_loop(lambda carry: carry[0] < stop, move_run, (first, find_segment(ends, first)))


def _move_tile(
    sizes: _Sizes,
    longest: int,
    plain: bool,
    source: Ref | None,
    out: Ref,
    segment: Sequence[Array],
    tile: Array,
) -> None:
    start = tile * sizes.tile
    n, read, at = (x * sizes.row for x in segment)
    # A last tile that is too short for a load takes some of the one before.
    last = n - sizes.least
    stop = jnp.where(n - start <= sizes.tile, n, jnp.minimum(start + sizes.tile, last))
    start = jnp.minimum(start, last)

    def move(size: int, *starts: Array) -> None:
        def load(start: Array) -> Array:
            shape = size, sizes.unit_bytes
            x = jnp.zeros(shape, np.uint8) if source is None else source[pl.ds(read + start, size)]
            vector = min(math.prod(shape) // THREADS, sizes.unit_bytes, VECTOR_BYTES)
            return x if plain else plgpu.layout_cast(x, plgpu.Layout.WG_STRIDED(shape, vector))

        for start, x in [(start, load(start)) for start in starts]:
            out[pl.ds(at + start, size)] = x

    size, length = sizes.least, stop - start
    pl.when(length == size)(functools.partial(move, size, start))
    while size < min(sizes.tile, longest * sizes.row):
        fits = (size < length) & (length <= 2 * size)
        pl.when(fits)(functools.partial(move, size, start, stop - size))
        size *= 2


IMPLEMENTATION = _MosaicGPU("cuda", write)

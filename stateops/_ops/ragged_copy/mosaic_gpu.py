"""The ragged copy as a Mosaic GPU kernel, for Hopper and newer cards.

The row size must be a multiple of 128.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Segments
from stateops._ops.ragged_copy.backend import Action
from stateops._ops.ragged_copy.balance import BLOCKS, find_segment, numbered
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend, output_like

_THREADS = 128
_TILE_BYTES = 16 << 10  # eight 16-byte loads in flight for each thread
_DTYPES = {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"}
_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)}


class _MosaicGPU(PallasBackend):
    def obstacle(self, case: Case) -> str | None:
        if why := super().obstacle(case):
            return why
        # Compiling it for an older card aborts the process.
        if case.target.platform == "cuda" and case.target.capability < 9:
            return f"it needs a card from Hopper on, and this is {case.target.kind}"
        if (width := math.prod(case.inner)) % _THREADS:
            return f"a row must have a multiple of {_THREADS} elements, not {width}"
        if case.rows * (width // _piece(width, case.dtype)) > MAX_INDEX:
            return "the arrays are too large for its 32-bit row numbers"
        return None


def _piece(width: int, dtype: Any) -> int:
    """The largest divisor of the row size that fits in a tile. Wide rows are split into these."""
    sizes = range(_THREADS, min(width, _TILE_BYTES // dtype.itemsize) + 1, _THREADS)
    return max(size for size in sizes if width % size == 0)


def write(
    source: Array, destination: Array, segments: Segments, action: Action, interpret: Any = False
) -> Array:
    """Gives each block an equal run of the rows to move. See `Backend.kernel`."""
    width = math.prod(destination.shape[segments.axis + 1 :])
    piece = _piece(width, destination.dtype)
    buffer = destination.reshape(-1, piece)
    inputs = numbered(source, destination, segments, width // piece)
    inputs += [source.reshape(-1, piece)] if action == "copy" else []
    longest = min(source.size // piece, len(buffer))
    tile = min(_TILE_BYTES // (piece * buffer.dtype.itemsize), longest)
    blocks = min(BLOCKS, pl.cdiv(len(buffer), tile))
    body = functools.partial(_kernel, blocks, tile)

    if interpret is True:
        # Pallas's effect-free interpreter runs only through `pallas_call`.
        result = pl.pallas_call(
            lambda _, *refs: body(pl.program_id(0), *refs),
            output_like(buffer),
            grid=(blocks,),
            input_output_aliases={0: 0},
            interpret=True,
        )(buffer, *inputs)
        return result.reshape(destination.shape)

    def ragged_copy(*refs: Any) -> None:
        body(lax.axis_index("block"), *refs)

    out = jax.new_ref(buffer)
    mesh = plgpu.Mesh(grid=(blocks,), grid_names=("block",))
    pl.kernel(ragged_copy, out_type=(), mesh=mesh, interpret=interpret)(*inputs, out)
    return jax.freeze(out).reshape(destination.shape)


def _kernel(
    blocks: int, tile: int, block: Array, ends: Any, reads: Any, writes: Any, *refs: Any
) -> None:
    *source, out = refs
    total = ends[ends.shape[0] - 1]
    share = lax.div(total, np.int32(blocks))
    extra = total - share * blocks
    first = block * share + jnp.minimum(block, extra)
    stop = first + share + (block < extra).astype(np.int32)

    def move_run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, segment = carry
        end, read, at = jnp.minimum(ends[segment], stop), reads[segment], writes[segment]
        for size in sorted({tile, 1}, reverse=True):

            def move(i: Array, _: None, size: int = size, start: Array = start) -> None:
                number = start + i * size
                if source:
                    values = source[0][pl.ds(number + read, size)]
                else:
                    values = jnp.zeros((size, out.shape[1]), out.dtype)
                out[pl.ds(number + at, size)] = values

            iterations = lax.div(end - start, np.int32(size))
            lax.fori_loop(np.int32(0), iterations, move, None)
            start += iterations * size
        return end, segment + 1

    lax.while_loop(lambda carry: carry[0] < stop, move_run, (first, find_segment(ends, first)))


IMPLEMENTATION = _MosaicGPU("cuda", _DTYPES, write)

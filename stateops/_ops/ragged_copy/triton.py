"""The ragged copy as a Triton kernel, for rows of any width on Ampere and newer."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from stateops._core import bits, compat
from stateops._core.segments import Segments
from stateops._core.tracing import type_like
from stateops._dispatch.target import AMPERE
from stateops._ops.ragged_copy.backend import Action, flat
from stateops._ops.ragged_copy.balance import BLOCKS, find_segment
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend

_TILE_BYTES = 16 << 10
_TILE_ROWS = 512  # each row of a tile searches for its segment, which takes registers
# The compute capabilities for which `tests/offline` has compiled it. Pallas tells Triton that each
# buffer is aligned to 32 bytes, where XLA promises 16, and these cards have no wider access.
# Blackwell has.
_COMPILED_FOR = (8.0, 8.6, 8.9, 9.0)


class _Triton(PallasBackend):
    def moves(self, dtype: np.dtype) -> bool:
        return bits.has_bytes(dtype)

    def obstacle(self, case: Case) -> str | None:
        target = case.target
        if why := super().obstacle(case):
            return why
        is_supported_card = target.kind.startswith("NVIDIA") and target.capability >= AMPERE
        if target.platform == "cuda" and not is_supported_card:
            return f"it needs an NVIDIA card from Ampere on, and this is {target.kind}"
        # Pallas switches to 64-bit offsets by size in bytes, but its 32-bit ones are signed.
        sizes = (math.prod(x.shape) for x in (case.source, case.destination))
        if any(size >= 2**31 and size * case.dtype.itemsize <= 2**32 for size in sizes):
            return "it can't address an array of 2**31 elements or more in 4 GiB or less"
        if target.platform == "cuda" and target.exported:
            return "jax.export refuses Triton's custom call"
        return None

    def drawback(self, case: Case) -> str | None:
        if not compat.XLA_COMPILES_TRITON:
            return "it hasn't been compiled with this version of jax"
        if case.target.capability not in _COMPILED_FOR:
            return f"it hasn't been compiled for {case.target.kind}"
        return None


def write(
    source: Array, destination: Array, segments: Segments, action: Action, interpret: bool = False
) -> Array:
    """Moves masked tiles of rows, dealt round-robin to the blocks. See `Backend.kernel`."""
    width = math.prod(destination.shape[segments.axis + 1 :])
    elements = _TILE_BYTES // destination.dtype.itemsize
    # The widest power of two that wastes at most a quarter of a row's last tile.
    columns = min(pl.next_power_of_2(width), elements)
    while columns > 32 and -width % columns > width // 4:
        columns //= 2
    tile = min(elements // columns, _TILE_ROWS), columns
    # Triton lacks most kinds of float8.
    dtype = bits.unsigned(destination.dtype)
    buffer = bits.view(destination, dtype).reshape(-1, width)
    most = pl.cdiv(len(buffer), tile[0]) * pl.cdiv(width, columns)
    sources = [bits.view(source, dtype).reshape(-1, width)] if action == "copy" else []
    call = pl.pallas_call(
        functools.partial(_kernel, tile),
        type_like(buffer),
        grid=(min(BLOCKS, most),),
        input_output_aliases={0: 0},
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name=f"ragged_{action}",
    )
    # Number the moved rows consecutively. A row's index is its number plus its segment's offset.
    n, reads, writes = flat(source, destination, segments)
    ends = jnp.cumsum(n, dtype=np.int32)
    result = call(buffer, ends, reads - (ends - n), writes - (ends - n), *sources)
    return bits.view(result.reshape(destination.shape), destination.dtype)


def _kernel(tile: tuple[int, int], _: Ref, ends: Ref, reads: Ref, writes: Ref, *refs: Ref) -> None:
    *source, out = refs
    total = ends[ends.shape[0] - 1]
    rows, width = out.shape
    across = pl.cdiv(width, tile[1])
    tiles = lax.div(total - 1 + tile[0], np.int32(tile[0])) * across
    block, blocks = pl.program_id(0), pl.num_programs(0)

    def move(iteration: Array, _: None) -> None:
        index = iteration * blocks + block
        number = lax.div(index, np.int32(across)) * tile[0] + jnp.arange(tile[0], dtype=np.int32)
        column = lax.rem(index, np.int32(across)) * tile[1] + jnp.arange(tile[1], dtype=np.int32)
        segment, live = find_segment(ends, number), number < total
        mask = live[:, None] & (column < width)[None, :]
        if source:
            read = number + reads[segment]
            values = pltriton.load(source[0].at[read[:, None], column[None, :]], mask=mask)
        else:
            values = jnp.zeros(tile, out.dtype)
        # Masked rows point past the end, since the interpreter writes their old values back.
        at = jnp.where(live, number + writes[segment], rows)
        pltriton.store(out.at[at[:, None], column[None, :]], values, mask=mask)

    lax.fori_loop(np.int32(0), (tiles - block + blocks - 1) // blocks, move, None)


IMPLEMENTATION = _Triton("cuda", write)

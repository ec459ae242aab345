"""The ragged copy as a Mosaic TPU kernel, with several DMAs through vector memory at once."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from stateops._core.segments import Segments
from stateops._core.tracing import type_like
from stateops._ops.manual_axes import with_every_axis_manual
from stateops._ops.ragged_copy import scatter, slices
from stateops._ops.ragged_copy.backend import Action, flat
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend
from stateops._ops.ragged_copy.tpu_pieces import Chunks, Piece, Transfer, Windows

_LANES = 128
_IN_FLIGHT = 16
_MAX_SEGMENTS = 65_536  # the index vectors have to fit in scalar memory
_PIECE_BYTES = 256 << 10
_MAX_ROW_BYTES = 1 << 20
_BUFFER_BYTES = 6 << 20  # of the 16 MiB of vector memory that a kernel gets
_DTYPES = {"float32", "int32", "uint32", "bfloat16", "int16", "uint16", "int8", "uint8"}
_DTYPES |= {"float8_e4m3fn", "float8_e5m2"}


def _tile_rows(dtype: np.dtype) -> int:
    return 32 // dtype.itemsize


def _lies_across(inner: Sequence[int], dtype: np.dtype) -> bool:
    """XLA stores narrow flat rows transposed, so a transposed view of them moves nothing."""
    return len(inner) == 1 and inner[0] in range(_tile_rows(dtype), _LANES, _tile_rows(dtype))


class _MosaicTPU(PallasBackend):
    def moves(self, dtype: np.dtype) -> bool:
        return dtype.name in _DTYPES

    def obstacle(self, case: Case) -> str | None:
        dtype, inner = case.dtype, case.inner
        if why := super().obstacle(case):
            return why
        if case.target.platform == "tpu" and "TPU" not in case.target.kind:
            return "it needs to know the chip, from a local device or an abstract mesh"
        count = math.prod(case.indices)
        if count > _MAX_SEGMENTS:
            return f"it takes at most {_MAX_SEGMENTS} segments, not {count}"
        if _lies_across(inner, dtype):
            whole = case.destination.shape[case.axis] % _LANES == 0
            return None if whole else f"rows of {inner[0]} need a multiple of {_LANES} of them"
        if not inner or inner[-1] % _LANES:
            return f"the last axis of a row must be a multiple of {_LANES}, and a row is {inner}"
        if len(inner) > 1:
            heads = inner[-2]
            if heads % 8 and (heads not in (2, 4) or heads * dtype.itemsize < 4):
                return f"XLA would copy rows of shape {inner} into another layout"
            if math.prod(inner) * dtype.itemsize > _MAX_ROW_BYTES:
                return f"rows of shape {inner} don't fit its window in vector memory"
        elif case.destination.shape[case.axis] % _tile_rows(dtype):
            return f"a 2-D {dtype} destination needs a multiple of {_tile_rows(dtype)} rows"
        return None

    def add(self, case: Case, source: Array, destination: Array, segments: Segments) -> Array:
        if slices.tpu_retiles(case):
            return scatter.write(source, destination, segments, "add")
        # Prefer slices here: XLA copies the array to gather very wide rows from it.
        return slices.write(source, destination, segments, "add", on_cpu=False)


def write(
    source: Array, destination: Array, segments: Segments, action: Action, interpret: object = False
) -> Array:
    """Moves the segments in batches of pieces. See `Backend.kernel`."""
    axis, dtype = segments.axis, destination.dtype
    rows, *inner = destination.shape[axis:]
    longest = min(source.shape[axis], rows)
    table = flat(source, destination, segments)
    source, buffer = (x.reshape(-1, *inner) for x in (source, destination))
    layout: Chunks | Windows
    if len(inner) > 1:
        size = _power_of_two(min(_PIECE_BYTES // (math.prod(inner) * dtype.itemsize), longest))
        layout, bands, shapes = Chunks(size), 1, [(size, *inner)]
    else:
        across = int(_lies_across(inner, dtype))
        tile = _LANES if across else _tile_rows(dtype)
        widths = range(_LANES, _PIECE_BYTES // (tile * 4) + 1, _LANES)
        width = inner[0] if across else max(width for width in widths if inner[0] % width == 0)
        usual = longest // segments.n.shape[-1]
        size = _power_of_two(max(tile, min(_PIECE_BYTES // (width * 4), usual)))
        missing = max(-len(source) % tile, size + tile - len(source))
        source = jnp.pad(source, [(0, missing), (0, 0)])
        if across:
            source, buffer = source.T, destination.mT.reshape(-1, rows)
        layout, bands = Windows(size, tile, width, across), inner[0] // width
        shapes = [(width, n) if across else (n, width) for n in (size, size + tile)]

    slots = min(_IN_FLIGHT, _BUFFER_BYTES // (sum(map(math.prod, shapes)) * dtype.itemsize))
    arrays = [buffer, source] if action == "copy" else [buffer]
    anywhere = pl.BlockSpec(memory_space=pl.ANY)

    def ragged_copy(*refs: Ref) -> None:
        out, *scratch = refs[3 + len(arrays) :]
        _kernel(layout, refs[:3], refs[4] if action == "copy" else None, out, *scratch)

    call = pl.pallas_call(
        ragged_copy,
        type_like(buffer),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(bands,),
            in_specs=[anywhere] * len(arrays),
            out_specs=anywhere,
            scratch_shapes=[
                pltpu.SemaphoreType.DMA((slots,)),
                pltpu.SMEM((3 * slots + 1,), np.int32),
                *(pltpu.VMEM((slots, *shape), dtype) for shape in shapes),
            ],
        ),
        input_output_aliases={3: 0},
        interpret=interpret,
    )
    result = with_every_axis_manual(call)(*(_interleaved(x, slots) for x in table), *arrays)
    if isinstance(layout, Windows) and layout.across:
        return result.reshape(destination.mT.shape).mT
    return result.reshape(destination.shape)


def _power_of_two(at_most: int) -> int:
    return 1 << (max(at_most, 1).bit_length() - 1)


def _interleaved(x: Array, slots: int) -> Array:
    """Neighbouring segments often share a tile, so they go into different batches."""
    return jnp.pad(x, (0, -len(x) % slots)).reshape(slots, -1).T.ravel()


def _loop(count: Array | int, body: Callable[[Array], None]) -> None:
    lax.fori_loop(np.int32(0), jnp.int32(count), lambda i, _: body(i), None)


def _kernel(
    layout: Chunks | Windows,
    table: Sequence[Ref],
    source: Ref | None,
    out: Ref,
    semaphores: Ref,
    batch: Ref,
    *buffers: Ref,
) -> None:
    """Starts the fetches of each piece at once, and stores a batch when no more can join it.

    `batch` has the segment, number and first row of the piece in each slot, and then their count.
    """
    slots, band = buffers[0].shape[0], pl.program_id(0)
    taken = 3 * slots

    def piece(i: Array, j: Array, slot: Array | int) -> Piece:
        segment = [vector[i] for vector in table]
        via = [x.at[slot] for x in buffers]
        return layout.piece(segment, j, band, source, out, via)

    def dma(method: str, transfers: list[Transfer], slot: Array) -> None:
        for here, there, needed in transfers:
            copy = pltpu.make_async_copy(here, there, semaphores.at[slot])
            pl.when(needed)(getattr(copy, method))

    def flush() -> None:
        def store(slot: Array) -> None:
            held = piece(batch[3 * slot], batch[3 * slot + 1], slot)
            dma("wait", held.fetches, slot)
            held.prepare()
            dma("start", held.stores, slot)

        def finish(slot: Array) -> None:
            dma("wait", piece(batch[3 * slot], batch[3 * slot + 1], slot).stores, slot)

        _loop(batch[taken], store)
        _loop(batch[taken], finish)
        batch[taken] = np.int32(0)

    def add(i: Array, j: Array) -> None:
        start = piece(i, j, 0).start
        nearest: Array | np.int32 = np.int32(layout.size)

        def nearer(slot: Array, least: Array | np.int32) -> Array:
            gap = batch[3 * slot + 2] - start
            return jnp.minimum(least, jnp.maximum(gap, -gap))

        if isinstance(layout, Windows):  # one that overlaps another must read what that writes
            nearest = lax.fori_loop(np.int32(0), batch[taken], nearer, nearest)
        pl.when((batch[taken] == slots) | (nearest < layout.size))(flush)
        slot = batch[taken]
        batch[3 * slot], batch[3 * slot + 1], batch[3 * slot + 2] = i, j, start
        batch[taken] = slot + 1
        dma("start", piece(i, j, slot).fetches, slot)

    def add_segment(i: Array) -> None:
        reach = layout.reach(table[0][i], table[2][i])
        _loop(lax.div(reach + layout.size - 1, np.int32(layout.size)), functools.partial(add, i))

    batch[taken] = np.int32(0)
    _loop(table[0].shape[0], add_segment)
    flush()


IMPLEMENTATION = _MosaicTPU("tpu", write)

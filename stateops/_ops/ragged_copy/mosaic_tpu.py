"""The ragged copy as a Mosaic TPU kernel, by DMA.

A TPU tiles the last two axes of an array. Rows with axes of their own are whole tiles, and go
straight from HBM to HBM. Flat rows share their tiles, so they are shifted into place in VMEM.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from stateops._core.segments import Segments
from stateops._core.tracing import type_like
from stateops._ops.ragged_copy import scatter, slices
from stateops._ops.ragged_copy.backend import Action, flat
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend

_LANES = 128
_IN_FLIGHT = 8
_MAX_SEGMENTS = 65_536  # the index vectors have to fit in scalar memory
_WINDOW_BYTES = 1 << 20
# The chips for which the layout rules in `obstacle` have been checked against the compiler.
_CHECKED_CHIPS = ("TPU v5 lite", "TPU v5e", "TPU v6 lite", "TPU v6e")
_DTYPES = {"float32", "int32", "uint32", "bfloat16", "int16", "uint16", "int8", "uint8"}
_DTYPES |= {"float8_e4m3fn", "float8_e5m2"}


def _tile_rows(dtype: Any) -> int:
    return 32 // dtype.itemsize


class _MosaicTPU(PallasBackend):
    def moves(self, dtype: np.dtype) -> bool:
        return dtype.name in _DTYPES

    def obstacle(self, case: Case) -> str | None:
        dtype, inner = case.dtype, case.inner
        if why := super().obstacle(case):
            return why
        if case.target.platform == "tpu" and "TPU" not in case.target.kind:
            return "it needs to know the chip, from a local device or an abstract mesh"
        if (count := math.prod(case.indices)) > _MAX_SEGMENTS:
            return f"it takes at most {_MAX_SEGMENTS} segments, not {count}"
        if not inner or inner[-1] % _LANES:
            return f"the last axis of a row must be a multiple of {_LANES}, and a row is {inner}"
        if len(inner) > 1:
            heads = inner[-2]
            if heads % 8 and (heads not in (2, 4) or heads * dtype.itemsize < 4):
                return f"XLA would copy rows of shape {inner} into another layout"
            if math.prod(inner) * dtype.itemsize > _WINDOW_BYTES:
                return f"rows of shape {inner} don't fit its window in vector memory"
        elif case.destination.shape[case.axis] % _tile_rows(dtype):
            return f"a 2-D {dtype} destination needs a multiple of {_tile_rows(dtype)} rows"
        return None

    def drawback(self, case: Case) -> str | None:
        if why := super().drawback(case):
            return why
        if case.target.kind not in _CHECKED_CHIPS:
            return f"it hasn't been checked for {case.target.kind}"
        tile = _tile_rows(case.dtype)
        pads = len(case.inner) == 1 and case.source.shape[case.axis] % tile
        if pads and case.source.size > case.destination.size:
            return f"it would copy the source, to pad it to a multiple of {tile} rows"
        return None

    def add(self, case: Case, source: Array, destination: Array, segments: Segments) -> Array:
        if slices.tpu_retiles(case):
            return scatter.write(source, destination, segments, "add")
        # Prefer slices here: XLA copies the array to gather very wide rows from it.
        return slices.write(source, destination, segments, "add", on_cpu=False)


def write(
    source: Array, destination: Array, segments: Segments, action: Action, interpret: Any = False
) -> Array:
    """Moves one segment after another. See `Backend.kernel`."""
    axis, dtype = segments.axis, destination.dtype
    inner = destination.shape[axis + 1 :]
    longest = min(source.shape[axis], destination.shape[axis])
    scratch: list[Any]
    if len(inner) > 1:
        chunk = _power_of_two(min(_WINDOW_BYTES // (math.prod(inner) * dtype.itemsize), longest))
        kernel = functools.partial(_direct, chunk)
        scratch = [pltpu.VMEM((chunk if action == "zero" else 1, *inner), dtype)]
    else:
        tile = _tile_rows(dtype)
        usual = longest // segments.n.shape[-1]
        widths = range(_LANES, _WINDOW_BYTES // (tile * 4) + 1, _LANES)
        columns = max(width for width in widths if inner[0] % width == 0)
        window = _power_of_two(max(tile, min(_WINDOW_BYTES // (columns * 4), usual)))
        missing = max(-source.shape[axis] % tile, window + tile - source.shape[axis])
        source = jnp.pad(source, [(0, missing * (i == axis)) for i in range(source.ndim)])
        kernel = functools.partial(_staged, tile)
        scratch = [pltpu.VMEM((rows, columns), dtype) for rows in (window + tile, window)]

    arrays = [x.reshape(-1, *inner) for x in (destination, source)[: 1 + (action == "copy")]]
    anywhere = pl.BlockSpec(memory_space=pl.ANY)

    def ragged_copy(*refs: Any) -> None:
        out, *buffers = refs[3 + len(arrays) :]
        kernel(refs[:3], refs[4] if action == "copy" else None, out, *buffers)

    call = pl.pallas_call(
        ragged_copy,
        type_like(arrays[0]),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(1,),
            in_specs=[anywhere] * len(arrays),
            out_specs=anywhere,
            scratch_shapes=[pltpu.SemaphoreType.DMA((_IN_FLIGHT,)), *scratch],
        ),
        input_output_aliases={3: 0},
        interpret=interpret,
    )
    return call(*flat(source, destination, segments), *arrays).reshape(destination.shape)


def _power_of_two(at_most: int) -> int:
    return 1 << at_most.bit_length() - 1


def _loop(count: Any, body: Callable[[Array], None]) -> None:
    lax.fori_loop(np.int32(0), jnp.int32(count), lambda i, _: body(i), None)


def _direct(chunk: int, table: Any, source: Any, out: Any, semaphores: Any, zeros: Any) -> None:
    """Copies each segment as whole chunks and then one power of two for each bit of the rest."""
    if source is None:
        zeros[...] = jnp.zeros(zeros.shape, zeros.dtype)

    def each_transfer(i: Array, do: Callable[[Any], None]) -> None:
        n, read, at = (vector[i] for vector in table)

        def transfer(done: Array, size: int) -> None:
            rows = zeros.at[:size] if source is None else source.at[pl.ds(read + done, size)]
            semaphore = semaphores.at[i & (_IN_FLIGHT - 1)]
            do(pltpu.make_async_copy(rows, out.at[pl.ds(at + done, size)], semaphore))

        _loop(lax.div(n, np.int32(chunk)), lambda j: transfer(j * chunk, chunk))
        for size in (1 << bit for bit in range(chunk.bit_length() - 1)):
            pl.when(n & size != 0)(functools.partial(transfer, n & -2 * size, size))

    count = table[0].shape[0]

    def advance(i: Array) -> None:
        pl.when(i >= _IN_FLIGHT)(lambda: each_transfer(i - _IN_FLIGHT, lambda copy: copy.wait()))
        pl.when(i < count)(lambda: each_transfer(i, lambda copy: copy.start()))

    _loop(count + _IN_FLIGHT, advance)


def _staged(
    tile: int, table: Any, source: Any, out: Any, semaphores: Any, incoming: Any, window: Any
) -> None:
    """Rewrites each aligned window of the destination that a segment touches."""
    size, columns = window.shape
    across = np.int32(out.shape[1] // columns)

    def aligned(ref: Any, row: Array, rows: int, column: Array) -> tuple[Array, Any]:
        start = pl.multiple_of(jnp.clip(row & -tile, 0, ref.shape[0] - rows), tile)
        return start, ref.at[pl.ds(start, rows), pl.ds(column, columns)]

    def move_segment(i: Array) -> None:
        n, read, at = (vector[i] for vector in table)

        def move_window(j: Array) -> None:
            column = pl.multiple_of(lax.rem(j, across) * columns, _LANES)
            start, rows = aligned(out, at + lax.div(j, across) * size, size, column)
            fetch = pltpu.make_async_copy(rows, window, semaphores.at[0])
            fetch.start()
            new = jnp.zeros(window.shape, np.int32)
            if source is not None:
                wanted = start - at + read
                found, source_rows = aligned(source, wanted, size + tile, column)
                pltpu.sync_copy(source_rows, incoming)
                shift = lax.rem(found - wanted + 2 * (size + tile), np.int32(size + tile))
                new = pltpu.roll(_widen(incoming[...]), shift, 0)[:size]
            fetch.wait()
            row = start + lax.broadcasted_iota(np.int32, window.shape, 0)
            merged = jnp.where((row >= at) & (row < at + n), new, _widen(window[...]))
            window[...] = lax.bitcast_convert_type(merged.astype(_integer(window)), window.dtype)
            pltpu.sync_copy(window, rows)

        reach = jnp.where(n > 0, (at & tile - 1) + n, 0)
        _loop(lax.div(reach + size - 1, np.int32(size)) * across, move_window)

    _loop(table[0].shape[0], move_segment)


def _integer(x: Any) -> np.dtype:
    return np.dtype(f"int{8 * x.dtype.itemsize}")


def _widen(x: Array) -> Array:
    """The bits of `x` in 32-bit lanes, the only ones that roll by single rows."""
    return lax.bitcast_convert_type(x, _integer(x)).astype(np.int32)


IMPLEMENTATION = _MosaicTPU("tpu", write)

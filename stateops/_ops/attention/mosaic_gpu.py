"""Attention for decoding as a Mosaic GPU kernel, which reads the rows where and as they are stored.

A block takes one head of one slot, a split of the rows that it holds, and up to eight queries. Its
threads form eight streams of 16, each with every eighth row and a softmax of its own, so they share
no memory. XLA merges the streams and the splits. Memory is the limit, so there are no matrix units.
"""

import functools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from stateops._core import compat
from stateops._core.indices import MAX_INDEX
from stateops._dispatch.target import HOPPER
from stateops._ops import mosaic_gpu
from stateops._ops.attention import tiling
from stateops._ops.attention.case import ROWS_IN_A_CIRCLE, Case, KernelBackend, Operands, Options
from stateops._ops.attention.span import Span

_STREAMS = 8
_LANES = mosaic_gpu.THREADS // _STREAMS
_STEP = 4 * _STREAMS  # rows in flight for a block
_QUERIES = 8  # the most whose sums fit in registers
_MOST_TOKENS = 16
_BLOCKS = 2048  # a few waves on an H100
_LEAST_SPLIT = 128  # rows
_DTYPES = "float32", "bfloat16", "float16", "int8", "float8_e4m3fn", "float8_e5m2"
_LOWEST = np.finfo(np.float32).min

_Input = TypeVar("_Input")


class _MosaicGPU(KernelBackend):
    platform = "cuda"

    def obstacle(self, case: Case) -> str | None:
        x, options = case.types, case.options
        if why := super().obstacle(case) or mosaic_gpu.obstacle(case.target):
            return why
        if x.forgotten is not None:
            return ROWS_IN_A_CIRCLE
        if x.k.dtype.name not in _DTYPES:
            return f"it doesn't read {x.k.dtype}"
        before_hopper = case.target.platform == "cuda" and case.target.capability < HOPPER
        if before_hopper and x.k.dtype.name.startswith("float8"):
            return f"it reads float8 from Hopper on, and this is {case.target.kind}"
        if x.q.shape[-1] % _LANES or options.value_dim % _LANES:
            return f"head_dim and value_dim must be multiples of {_LANES}"
        if x.table is not None and x.k.shape[1] % _STREAMS:
            return f"page_size must be a multiple of {_STREAMS}, not {x.k.shape[1]}"
        if options.capacity < _STREAMS or math.prod(x.k.shape[:-1]) > MAX_INDEX:
            return f"a slot must have {_STREAMS} rows or more, and the cache fewer than 2**31"
        if x.q.shape[-3] > _MOST_TOKENS * (x.n.shape[0] if x.packed else 1):
            return f'it takes up to {_MOST_TOKENS} tokens for each slot, and "cudnn" takes more'
        return None

    def attend(self, case: Case, x: Operands) -> Array:
        return attend(x, case.options, interpret=case.target.platform == "cpu")


IMPLEMENTATION = _MosaicGPU()


class _Inputs(NamedTuple, Generic[_Input]):
    """The kernel's arrays, or refs to them. The queries of a head are in `[chunks, queries]`."""

    q: _Input  # `[tiles, heads, chunks, queries, head_dim]`
    first: _Input  # `[tiles, chunks, queries]`
    stop: _Input
    origins: _Input  # `[tiles, pages]`, the first row of each page; a dense slot is one page
    stream: _Input  # 0 to 7
    rows: tuple[_Input, ...]  # matrices: keys and values, or one pool with both
    scales: tuple[_Input, ...]  # likewise, or none
    bias: _Input | None  # `[tiles, heads, chunks, queries, rows]`


class _Plan(NamedTuple):
    grid: tuple[int, ...]  # tiles, splits, heads, chunks
    paged: bool
    page_size: int
    head_stride: int  # in rows of a dense cache
    options: Options
    plain: bool  # without layouts


def attend(x: Operands, options: Options, interpret: object = False) -> Array:
    """See `Backend.attend`."""
    return tiling.attend(x, options, functools.partial(_over_rows, x, options, interpret))


def _over_rows(
    x: Operands, options: Options, interpret: object, tiles: tiling.Tiles
) -> tiling.Sums:
    count, heads, group, tokens, _ = tiles.q.shape
    chunks = pl.cdiv(group * tokens, _QUERIES)
    queries = pl.cdiv(group * tokens, chunks)
    splits = max(1, min(_BLOCKS // (count * heads * chunks), options.capacity // _LEAST_SPLIT))
    paged, slot = x.table is not None, tiles.slot

    def chunked(a: Array, axis: int, more_rows: int = 0) -> Array:
        """From `[..., group, T, ...]`. The last chunk is filled with the last query."""
        a = a.reshape(*a.shape[:axis], -1, *a.shape[axis + 2 :])
        more = {axis: chunks * queries - group * tokens, axis + 1: more_rows}
        a = jnp.pad(a, [(0, more.get(i, 0)) for i in range(a.ndim)], "edge")
        return a.reshape(*a.shape[:axis], chunks, queries, *a.shape[axis + 1 :])

    def matrices(*arrays: Array | None) -> tuple[Array, ...]:
        row_axes = 2 if paged else 3
        present = jax.tree.leaves(arrays)
        return tuple(a.reshape(math.prod(a.shape[:row_axes]), -1) for a in present)

    if paged:
        size, origins = x.k.shape[1], x.pages * x.k.shape[1]
    else:
        size, slots = options.capacity, np.arange(len(x.k), dtype=np.int32)[:, None]
        origins = slots * heads * x.k.shape[2] + x.held_layer * size
    bias = None
    if x.bias is not None:
        bias = Span.whole(x, options, tiles).bias()
        bias = jnp.broadcast_to(bias, (*tiles.q.shape[:-1], options.capacity))
        bias = chunked(bias, 2, -options.capacity % _STREAMS)
    first, stop = (chunked(jnp.repeat(a[:, None], group, 1), 1) for a in (tiles.first, tiles.stop))
    inputs, tree = jax.tree.flatten(
        _Inputs(
            chunked(tiles.q, 2),
            first,
            stop,
            origins if slot is None else jnp.asarray(origins)[slot],
            np.arange(_STREAMS, dtype=np.int32),
            matrices(x.k, x.v),
            matrices(x.k_scales, x.v_scales),
            bias,
        )
    )
    grid = count, splits, heads, chunks
    head_stride = 0 if paged else x.k.shape[2]
    plan = _Plan(grid, paged, size, head_stride, options, interpret is True)
    shapes = [(*grid, queries, _STREAMS, *more) for more in ((), (), (options.value_dim,))]

    def kernel(block: Array, *refs: Ref) -> None:
        _kernel(plan, block, jax.tree.unflatten(tree, refs[:-3]), refs[-3:])

    outputs = [lax.empty(shape, np.float32) for shape in shapes]
    peaks, totals, values = mosaic_gpu.call(
        kernel, "decode_attention", math.prod(grid), inputs, outputs, interpret
    )
    peak = peaks.max((1, 5), keepdims=True)
    weights = jnp.exp(peaks - peak)[..., None]
    parts = peak[..., None], weights * totals[..., None], weights * values
    sums = (a.sum((1, 5)).reshape(count, heads, chunks * queries, -1) for a in parts)
    return tiling.Sums(*(a[:, :, : group * tokens].reshape(*tiles.q.shape[:-1], -1) for a in sums))


class _Rows(NamedTuple):
    """How threads hold a row for each stream, `[8, width]`, and its sums along either axis."""

    width: int
    itemsize: int
    plain: bool

    def held(self, x: Array, without: int | None = None) -> Array:
        if self.plain:
            return x
        vector = math.gcd(self.width // _LANES, mosaic_gpu.VECTOR_BYTES // self.itemsize)
        tiles = (_STREAMS, _LANES * vector), (2, _LANES * vector), (vector,)
        layout = compat.mosaic_gpu_layout(tiles, warp_dims=(-5,), lane_dims=(-3, -2))
        return plgpu.layout_cast(x, layout if without is None else layout.reduce(without))

    def load(self, ref: Ref, *index: object, without: int | None = None) -> Array:
        if self.plain:
            return ref[index]
        return self.held(compat.mosaic_gpu_load(ref.at[index]), without)

    def store(self, x: Array, ref: Ref, *index: object) -> None:
        if self.plain:
            ref[index] = x
        else:
            compat.mosaic_gpu_store(ref.at[index], x)

    def spread(self, x: Array, along: int) -> Array:
        return self.held(lax.broadcast_in_dim(x, (_STREAMS, self.width), [1 - along]))


def _kernel(plan: _Plan, block: Array, x: _Inputs[Ref], outputs: Sequence[Ref]) -> None:
    tile, split, head, chunk = index = mosaic_gpu.unravel(block, plan.grid)
    queries, soft_cap = range(x.q.shape[3]), plan.options.soft_cap
    keys, values = (
        _Rows(width, x.rows[0].dtype.itemsize, plan.plain)
        for width in (x.q.shape[-1], plan.options.value_dim)
    )
    by_stream = functools.partial(keys.load, without=1)
    q = [keys.spread(keys.load(x.q, tile, head, chunk, i, without=0), 0) for i in queries]
    first, stop = ([ref[tile, chunk, i] for i in queries] for ref in (x.first, x.stop))
    low, high = functools.reduce(jnp.minimum, first), functools.reduce(jnp.maximum, stop)
    stream = by_stream(x.stream, slice(None))

    # The splits divide the rows that are seen, not the capacity.
    begin, splits = low & -_STREAMS, np.int32(plan.grid[1])
    span = (lax.div(high - begin + (splits - 1), splits) + (_STEP - 1)) & -_STEP
    span = jnp.maximum(span, _LEAST_SPLIT)
    begin += split * span
    steps = lax.div(jnp.minimum(high - begin, span) + (_STEP - 1), np.int32(_STEP))
    last = (high - 1) & -_STREAMS
    if not plan.paged:
        last = jnp.minimum(last, plan.page_size - _STREAMS)

    def read(start: Array) -> tuple[Array, list[Array], list[Array]]:
        """Where a load for the rows from `start` begins, the rows, and their scales."""
        at = jnp.minimum(start, last)  # past the end it repeats a load, which the cache serves
        page = lax.div(at, np.int32(plan.page_size)) if plan.paged else 0
        row = x.origins[tile, page] + head * plan.head_stride + at - page * plan.page_size
        rows, scales, found = pl.ds(row, _STREAMS), [], []
        for odd, kind in enumerate((keys, values)):
            part = 2 * head + odd if plan.paged else 0
            stored = x.rows[-odd]
            column = part * (stored.shape[1] // (2 * plan.grid[2])) if plan.paged else 0
            found.append(kind.load(stored, rows, pl.ds(column, kind.width)))
            if x.scales:
                scales.append(by_stream(x.scales[-odd], rows, part))
        return at, found, scales

    def add_step(step: Array, sums: list[tiling.Sums]) -> list[tiling.Sums]:
        starts = [begin + step * _STEP + i for i in range(0, _STEP, _STREAMS)]
        scores: list[list[Array]] = [[] for _ in queries]
        rows = []
        for start, (at, (k, v), scales) in zip(starts, list(map(read, starts)), strict=True):
            position, k = stream + at, k.astype(np.float32)
            for i in queries:
                score = (k * q[i]).sum(1) * (scales[0] if scales else 1)
                if soft_cap is not None:
                    score = soft_cap * jnp.tanh(score / soft_cap)
                visible = (position >= jnp.maximum(first[i], start)) & (position < stop[i])
                if x.bias is not None:
                    bias = by_stream(x.bias, tile, head, chunk, i, pl.ds(at, _STREAMS))
                    score, visible = score + bias, visible & (bias != -np.inf)
                scores[i].append(jnp.where(visible, score, -np.inf))
            v = v.astype(np.float32) * (values.spread(scales[1], 1) if scales else 1)
            position = values.spread(position, 1)
            rows.append(jnp.where((position >= low) & (position < high), v, 0))
        return [_add(values, *each, rows) for each in zip(sums, scores, strict=True)]

    zeros = keys.held(jnp.zeros(_STREAMS, np.float32), 1)
    empty = tiling.Sums(zeros + _LOWEST, zeros, values.spread(zeros, 1))
    for i, sums in enumerate(lax.fori_loop(np.int32(0), steps, add_step, [empty] * len(queries))):
        for ref, part in zip(outputs, sums, strict=True):
            values.store(part, ref, *index, i)


def _add(values: _Rows, sums: tiling.Sums, scores: list[Array], rows: list[Array]) -> tiling.Sums:
    peak = functools.reduce(jnp.maximum, scores, sums.peak)
    keep = jnp.exp(sums.peak - peak)
    total, summed = sums.total * keep, sums.values * values.spread(keep, 1)
    for score, row in zip(scores, rows, strict=True):
        weight = jnp.exp(score - peak)
        total, summed = total + weight, summed + row * values.spread(weight, 1)
    return tiling.Sums(peak, total, summed)

"""What the back ends written in JAX share: tiles of queries, their rows, and partial softmaxes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.segments import end_to_end
from stateops._core.tracing import broadcasting
from stateops._ops.attention.case import Operands, Options

# From `[tiles, heads, group, T, n]` and rows, to sums over the given axis of the rows, of size `n`.
Product = Callable[[Array, Array, int], Array]


class Tiles(NamedTuple):
    """The queries in tiles of `T` tokens, each of one slot."""

    q: Array  # scaled, `[tiles, heads, group, T, head_dim]`
    first: Array  # `[tiles, T]`: each query sees the rows from here
    stop: Array  # to here
    slot: Array | None  # `[tiles]`, or `None` if each slot is one tile
    token: Array  # `[tiles, T]`, the index of each query among packed ones

    def sees(self, start: Any, count: int) -> Array:
        """Which query sees which of `count` rows, `[tiles, T, count]`."""
        position = start + jnp.arange(count, dtype=np.int32)[None, None]
        return (self.first[..., None] <= position) & (position < self.stop[..., None])


class Sums(NamedTuple):
    """A softmax over some rows, before the division: `[tiles, heads, group, T, ...]`."""

    peak: Array  # the largest score, by which the others are shifted
    total: Array
    values: Array

    def merge(self, other: "Sums") -> "Sums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Sums(peak, a * self.total + b * other.total, a * self.values + b * other.values)


def _tile(x: Operands) -> tuple[Any, Any, Array, Array]:
    """Each tile's slot, each query's token, its number within its slot, and that slot's `n`."""
    slots, count = len(x.n), x.q.shape[-3]
    if not x.packed:
        return None, None, jnp.arange(count, dtype=np.int32)[None], jnp.clip(x.n, 0, count)[:, None]
    size = -(-count // slots)  # so there are at most twice as many tiles as slots
    n, starts = end_to_end(x.n, count)
    needs = -(-n // size)
    ends = jnp.cumsum(needs)
    tile = jnp.arange((count + slots * (size - 1)) // size, dtype=np.int32)
    slot = jnp.cumsum(jnp.zeros_like(tile).at[ends[:-1]].add(1, mode="drop"))
    t = (tile - (ends - needs)[slot])[:, None] * size + jnp.arange(size, dtype=np.int32)
    return slot, starts[slot, None] + t, t, n[slot, None]


def _of_tiles(a: Array, slot: Array | None) -> Array:
    return a if slot is None else a[slot]


@broadcasting()
def attend(x: Operands, options: Options, over_rows: Callable[[Tiles], Sums]) -> Array:
    """Attention, given a function that sums over all the rows that some queries see."""
    slot, token, t, n = _tile(x)
    length, dropped = (_of_tiles(a[:, x.held_layer, None], slot) for a in (x.lengths, x.dropped))
    real, first, stop = t < n, 0 * t, length + 0 * t
    if options.causal:
        stop = length + dropped - n + t + 1
        first = first if x.window is None else stop - jnp.clip(x.window, 0, stop)
    # If a slot has fewer than `n` rows, nothing says which query has which.
    held = real & ((stop > t) & (stop <= length) if options.causal else dropped == 0)
    held &= True if x.layer is None else x.layer == x.held_layer

    q = x.q.at[token].get(mode="clip") if x.packed else x.q
    q = jnp.where(held[..., None, None], q.astype(x.sum_dtype), 0) * x.scale
    q = jnp.moveaxis(q.reshape(*q.shape[:2], x.heads, -1, q.shape[-1]), 1, 3)
    first, stop = jnp.where(held, first, options.capacity), jnp.where(held, stop, 0)
    sums = over_rows(Tiles(q, first, stop, slot, token))
    if x.sinks is not None:
        sinks = x.sinks.reshape(x.heads, -1, 1, 1)
        peak = lax.stop_gradient(jnp.maximum(sinks, jnp.finfo(q.dtype).min))
        sums = sums.merge(Sums(peak, jnp.exp(sinks - peak), jnp.zeros((), q.dtype)))
    out = jnp.moveaxis(sums.values / jnp.where(sums.total == 0, 1, sums.total), 3, 1)
    out = out.reshape(*held.shape, -1, options.value_dim)
    otherwise = jnp.where(real, x.sum_dtype(np.nan), 0)[..., None, None]
    out = jnp.where(held[..., None, None], out, otherwise).astype(x.q.dtype)
    if not x.packed:
        return out
    zeros = jnp.zeros((len(x.q), *out.shape[2:]), out.dtype)
    return zeros.at[jnp.where(real, token, len(x.q))].set(out, mode="drop")


def attend_by_library(x: Operands, options: Options, over_rows: Callable[[Tiles], Array]) -> Array:
    """Attention, given a function that takes the whole softmax and applies the default scale.

    At that scale the queries come to it as they were given, so it can narrow them without loss.
    """

    def sums(tiles: Tiles) -> Sums:
        ones = jnp.ones_like(tiles.q[..., :1])
        return Sums(0 * ones, ones, over_rows(tiles).astype(ones.dtype))

    return attend(x._replace(scale=x.scale / np.float32(x.q.shape[-1] ** -0.5)), options, sums)


@broadcasting()
def read(x: Operands, options: Options, tiles: Tiles, start: Any, count: int) -> list[Array]:
    """The keys and values at `count` positions, `[tiles, heads, count, ...]`, zero if unseen."""
    position = start + jnp.arange(count, dtype=np.int32)
    seen = (tiles.first.min(1)[:, None] <= position) & (position < tiles.stop.max(1)[:, None])

    def rows(stored: Array, odd: int) -> Array:
        if x.table is None:
            at = x.held_layer * options.capacity + start
            return _of_tiles(lax.dynamic_slice_in_dim(stored, at, count, 2), tiles.slot)
        size = stored.shape[1]
        page = _of_tiles(x.pages, tiles.slot)[:, position // size]
        found = stored[page, position % size]
        return found.reshape(*page.shape, x.heads, 2, -1)[:, :, :, odd].swapaxes(1, 2)

    def dense(stored: Array, scales: Array | None, odd: int, width: int) -> Array:
        values = rows(stored, odd)[..., :width].astype(x.sum_dtype)
        values *= 1 if scales is None else rows(scales, odd).astype(x.sum_dtype)
        return jnp.where(seen[:, None, :, None], values, 0)

    v = (x.v, x.v_scales) if x.table is None else (x.k, x.k_scales)
    return [dense(x.k, x.k_scales, 0, x.q.shape[-1]), dense(*v, 1, options.value_dim)]


def tiled_bias(x: Operands, tiles: Tiles, start: Any, count: int) -> Array:
    """The bias of `count` rows, which broadcasts to `[tiles, heads, group, T, count]`."""
    bias = lax.dynamic_slice_in_dim(x.bias, start, count, 3)
    if tiles.slot is not None:  # an axis of size 1 clips every index to 0
        bias = bias.at[tiles.slot[:, None], :, tiles.token].get(mode="clip").swapaxes(1, 2)
    return bias.reshape(len(bias), min(x.heads, bias.shape[1]), -1, *bias.shape[2:])


def matrix_product(a: Array, rows: Array, axis: int) -> Array:
    """The `Product` as one `dot_general`, at full precision."""
    numbers = ((4,), (axis,)), ((0, 1), (0, 1))
    return lax.dot_general(a, rows, numbers, precision=lax.Precision.HIGHEST)


@broadcasting()
def sums_over(
    x: Operands,
    options: Options,
    tiles: Tiles,
    start: Any,
    rows: list[Array],
    product: Product = matrix_product,
) -> Sums:
    """The softmax over the keys and values `rows`, which begin at position `start`."""
    k, v = rows
    visible = tiles.sees(start, k.shape[2])[:, None, None]
    scores = product(tiles.q, k, 3)
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if x.bias is not None:
        bias = tiled_bias(x, tiles, start, k.shape[2])
        scores, visible = scores + bias, visible & (bias != -np.inf)
    scores = jnp.where(visible, scores, -np.inf)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
    weights = jnp.exp(scores - peak)
    return Sums(peak, weights.sum(-1, keepdims=True), product(weights, v, 2))

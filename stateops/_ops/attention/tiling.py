"""The queries in tiles, and partial softmaxes, for the back ends written in JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.arrays import ceil_div
from stateops._core.segments import end_to_end
from stateops._core.tracing import broadcasting
from stateops._ops.attention.case import Operands, Options, Saved


class Tiles(NamedTuple):
    """The queries in tiles of `T` tokens, each of one slot."""

    q: Array  # scaled, `[tiles, heads, group, T, head_dim]`
    first: Array  # `[tiles, T]`: each query sees the positions from here
    stop: Array  # to here
    origin: Array | None  # `[tiles, 1]`: those count from this one, if the cache has a window
    slot: Array | None  # `[tiles]`, or `None` if each slot is one tile
    token: Array | None  # `[tiles, T]` on the token axis of the call, or `None` for all in order

    def of_slots(self, a: Array) -> Array:
        """The element of `a` for each tile's slot."""
        return a if self.slot is None else a[self.slot]


class Sums(NamedTuple):
    """A softmax over some rows, before the division: `[tiles, heads, group, T, ...]`."""

    peak: Array  # the largest score, by which the others are shifted
    total: Array
    values: Array

    def merge(self, other: "Sums") -> "Sums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Sums(peak, a * self.total + b * other.total, a * self.values + b * other.values)


class Tiling:
    """Moves arrays that have a row for each query, as `q` has, into tiles and out again."""

    def __init__(self, x: Operands, options: Options) -> None:
        slot, token, t, n = _tile(x)

        def of_tiles(counts: Array) -> Array:
            counts = counts[:, x.held_layer, None]
            return counts if slot is None else counts[slot]

        length, dropped = of_tiles(x.lengths), of_tiles(x.dropped)
        real = t < n
        first = 0 * t
        stop = length + 0 * t
        if options.causal:
            stop = length + dropped - n + t + 1
            if x.window is not None:
                first = stop - jnp.clip(x.window, 0, stop)
            # If a slot has fewer than `n` rows, nothing says which query has which.
            held = real & ((stop > t) & (stop <= length))
        else:
            held = real & (dropped == 0)
        if x.layer is not None:
            held &= x.layer == x.held_layer
        origin = None
        if x.forgotten is not None:
            origin = of_tiles(x.forgotten)
            first, stop = first - origin, stop - origin
            held &= first >= 0
        self._x = x
        self._token = token
        self._real = real
        self._held = held
        first = jnp.where(held, first, options.capacity)
        stop = jnp.where(held, stop, 0)
        self.tiles = Tiles(self.tiled(x.q) * x.scale, first, stop, origin, slot, token)

    def tiled(self, a: Array) -> Array:
        """`[tiles, heads, group, T, ...]`, with zeros for the queries whose rows aren't held."""
        if self._token is not None:
            a = a.at[self._token].get(mode="clip")
        a = jnp.where(self._held[..., None, None], a.astype(self._x.sum_dtype), 0)
        return jnp.moveaxis(a.reshape(*a.shape[:2], self._x.heads, -1, a.shape[-1]), 1, 3)

    def untiled(self, a: Array, lacking: float = 0) -> Array:
        """The reverse, with zeros for padding and `lacking` for a query that lacks a row."""
        a = jnp.moveaxis(a, 3, 1).reshape(*self._held.shape, -1, a.shape[-1])
        otherwise = jnp.where(self._real, a.dtype.type(lacking), 0)[..., None, None]
        a = jnp.where(self._held[..., None, None], a, otherwise)
        if self._token is None:
            return a
        tokens = len(self._x.q)
        zeros = jnp.zeros((tokens, *a.shape[2:]), a.dtype)
        return zeros.at[jnp.where(self._real, self._token, tokens)].set(a, mode="drop")


def _tile(x: Operands) -> tuple[Array | None, Array | None, Array, Array]:
    """Each tile's slot, each query's token, its number within its slot, and that slot's `n`."""
    slots, count = len(x.n), x.q.shape[-3]
    if not x.packed:
        return None, None, jnp.arange(count, dtype=np.int32)[None], jnp.clip(x.n, 0, count)[:, None]
    size = ceil_div(count, slots)  # so there are at most twice as many tiles as slots
    n, starts = end_to_end(x.n, count)
    needs = -(-n // size)  # the tiles of each slot, rounded up
    ends = jnp.cumsum(needs)
    tile = jnp.arange((count + slots * (size - 1)) // size, dtype=np.int32)
    slot = jnp.cumsum(jnp.zeros_like(tile).at[ends[:-1]].add(1, mode="drop"))
    t = (tile - (ends - needs)[slot])[:, None] * size + jnp.arange(size, dtype=np.int32)
    return slot, starts[slot, None] + t, t, n[slot, None]


@broadcasting()
def save(x: Operands, options: Options, over_rows: Callable[[Tiles], Sums]) -> Saved:
    """Attention, given a function that sums over all the rows that some queries see."""
    tiling = Tiling(x, options)
    sums = over_rows(tiling.tiles)
    if x.sinks is not None:
        sinks = x.sinks.reshape(x.heads, -1, 1, 1)
        peak = lax.stop_gradient(jnp.maximum(sinks, jnp.finfo(x.sum_dtype).min))
        sums = sums.merge(Sums(peak, jnp.exp(sinks - peak), jnp.zeros((), x.sum_dtype)))
    total = jnp.where(sums.total == 0, 1, sums.total)
    statistics = jnp.concatenate([sums.peak, jnp.where(sums.total == 0, 0, 1 / total)], -1)
    return Saved(tiling.untiled(sums.values / total, np.nan), tiling.untiled(statistics))


def attend(x: Operands, options: Options, over_rows: Callable[[Tiles], Sums]) -> Array:
    """The result of `save`, in the dtype of the queries."""
    return save(x, options, over_rows).out.astype(x.q.dtype)


def attend_by_library(x: Operands, options: Options, over_rows: Callable[[Tiles], Array]) -> Array:
    """Attention, given a function that takes the whole softmax and applies the default scale.

    At that scale the queries come to it as they were given, so it can narrow them without loss.
    """

    def sums(tiles: Tiles) -> Sums:
        ones = jnp.ones_like(tiles.q[..., :1])
        return Sums(0 * ones, ones, over_rows(tiles).astype(ones.dtype))

    return attend(x._replace(scale=x.scale / np.float32(x.q.shape[-1] ** -0.5)), options, sums)

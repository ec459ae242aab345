"""The loops of `blocks`: over parts of the queries, and for each part over spans of rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.arrays import ceil_div
from stateops._ops.attention.case import Case, Operands
from stateops._ops.attention.span import Span
from stateops._ops.attention.tiling import Tiles

Carry = TypeVar("Carry")
Results = TypeVar("Results")


@dataclasses.dataclass(frozen=True)
class _Limits:
    block_bytes: int  # of the keys, or the scores, of one iteration
    queries: int  # for one head of keys


# A block should fit a CPU's cache. On accelerators iterations are expensive, so blocks are larger.
_LIMITS = {"cpu": _Limits(2 << 20, 256), "tpu": _Limits(32 << 20, 1024)}
_GPU_LIMITS = _Limits(128 << 20, 1024)
_LEAST_ROWS = 32
_SPANS = 16  # the fewest into which a CPU cuts a slot
_LEAST_BLOCK_BYTES = 256 << 10  # for smaller blocks, a CPU spends its time on the loop


@dataclasses.dataclass(frozen=True)
class Loops:
    """How many tiles, tokens and rows one iteration takes."""

    case: Case
    x: Operands
    tiles: int
    tokens: int
    rows: int

    @classmethod
    def plan(cls, case: Case, x: Operands, tiles: Tiles, uneven: bool = False) -> "Loops":
        """Tiles that go together all visit the rows of the longest, so `uneven` ones go in few."""
        options, target = case.options, case.target
        count, heads, group, length, head_dim = tiles.q.shape
        limits = _LIMITS.get(target.platform, _GPU_LIMITS)
        tokens = _evenly(length, limits.queries // group)
        # Each block rescales every query's sum, so many queries want long blocks.
        least = min(max(group * tokens, _LEAST_ROWS), options.capacity)
        widest = max(group * tokens, head_dim, options.value_dim)
        row_bytes = heads * widest * tiles.q.dtype.itemsize
        batch = math.prod(case.types.q.shape[: case.types.batch_axes])
        budget = limits.block_bytes // (batch * row_bytes)  # in rows

        if target.partitioned:  # a part of the slots would be on a part of the devices
            together = count
        elif target.host_runs_control_flow and _wants_one_tile(case, tokens < length):
            together = 1
        else:
            together = _evenly(count, budget // least)
        if uneven:
            tile_bytes = batch * row_bytes * max(least, options.capacity // _SPANS)
            together = _evenly(count, min(together, ceil_div(_LEAST_BLOCK_BYTES, tile_bytes)))
        rows = budget // together
        if not target.host_runs_control_flow:  # so that a short slot costs little
            rows = min(rows, options.capacity // _SPANS)
        if options.window is not None and together == 1:
            rows = min(rows, options.window)
        return cls(case, x, together, tokens, min(max(rows, least), options.capacity))

    def over_queries(
        self, fun: Callable[..., tuple[Carry, Results]], carry: Carry, tiles: Tiles, *arrays: Array
    ) -> tuple[Carry, Results]:
        """Scans `fun(carry, tiles, *arrays)`. The arrays and its results are shaped as `q` is."""
        count, _, _, length, _ = tiles.q.shape
        capacity = self.case.options.capacity

        def over_tokens(
            carry: Carry, part: tuple[Tiles, tuple[Array, ...]]
        ) -> tuple[Carry, Results]:
            tiles, arrays = part
            if length == self.tokens:
                return fun(carry, tiles, *arrays)

            def step(carry: Carry, part: list[Array]) -> tuple[Carry, Results]:
                first, stop, token, q, *arrays = part
                return fun(carry, tiles._replace(q=q, first=first, stop=stop, token=token), *arrays)

            token = jnp.arange(length, dtype=np.int32)[None] if tiles.token is None else tiles.token
            parts = [_cut(tiles.first, 1, self.tokens, capacity)]
            parts += [_cut(a, 1, self.tokens) for a in (tiles.stop, token)]
            parts += [_cut(a, 3, self.tokens) for a in (tiles.q, *arrays)]
            carry, results = lax.scan(step, carry, parts)
            return carry, jax.tree.map(lambda a: _joined(a, 3, length), results)

        if count == self.tiles:
            return over_tokens(carry, (tiles, arrays))
        if tiles.slot is None:
            tiles = tiles._replace(slot=jnp.arange(count, dtype=np.int32))
        some, others = jax.tree.map(lambda a: _cut(a, 0, self.tiles), (tiles, arrays))
        some = some._replace(first=_cut(tiles.first, 0, self.tiles, capacity))
        carry, results = lax.scan(over_tokens, carry, (some, others))
        return carry, jax.tree.map(lambda a: _joined(a, 0, count), results)

    def over_rows(self, fun: Callable[[Span, Carry], Carry], carry: Carry, tiles: Tiles) -> Carry:
        """Folds `fun` over spans that have, once, every row that `tiles` see."""
        options, size = self.case.options, self.rows
        if size == options.capacity:
            return fun(Span.whole(self.x, options, tiles), carry)
        blocks = ceil_div(options.capacity, size)
        low, count = self._blocks_seen(tiles, blocks)

        def step(i: Array, carry: Carry) -> Carry:
            row = lax.rem(low + i, np.int32(blocks)) * size
            start = jnp.minimum(row, options.capacity - size)  # the last block may step back
            return fun(Span(self.x, options, tiles, start, size, row - start), carry)

        return lax.fori_loop(np.int32(0), count, step, carry)

    def _blocks_seen(self, tiles: Tiles, blocks: int) -> tuple[Array | int, Array | np.int32]:
        """The first block to visit, and how many, round the capacity."""
        capacity, window = self.case.options.capacity, self.case.options.window
        if self.case.target.partitioned:  # the range of several devices' slots takes a collective
            return 0, np.int32(blocks)

        def block(position: Array) -> Array:
            if tiles.origin is None:
                return position // self.rows
            row = position + tiles.origin % capacity
            return row // capacity * blocks + row % capacity // self.rows

        sees = tiles.stop > tiles.first
        low = jnp.where(sees, block(tiles.first), 2 * blocks).min()
        if follows_lengths(self.case):
            high = jnp.where(sees, block(tiles.stop - 1) + 1, 0).max()
            return low, jnp.minimum(high - low, blocks)
        if window is None or self.tiles > 1:
            return 0, np.int32(blocks)
        # One more for a range that starts within a block, and one for a short last block.
        most = ceil_div(window + self.tokens - 1, self.rows) + 2
        return low, np.int32(min(most, blocks))


def follows_lengths(case: Case) -> bool:
    """Whether a loop may stop at the last row seen. On a GPU the host would wait for that."""
    return not case.target.partitioned and not case.target.host_runs_control_flow


def _wants_one_tile(case: Case, is_long: bool) -> bool:
    """On a GPU: whether tiles should take turns, even if several fit a block."""
    x = case.types
    # Tiles may add to the same element, and a GPU's scatter would do that in any order.
    collide = bool(case.wanted) and (x.packed or x.table is not None or "bias" in case.wanted)
    # The rows within the windows of a single tile have a known bound.
    return collide or (is_long and case.options.window is not None)


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most` and at least 1, that cover `total`."""
    parts = ceil_div(total, max(most, 1))
    return ceil_div(total, parts)


def _cut(a: Array, axis: int, size: int, fill: int = 0) -> Array:
    """Parts of `size` along `axis`, on a new first axis."""
    padding = [(0, 0)] * a.ndim
    padding[axis] = 0, -a.shape[axis] % size
    a = jnp.pad(a, padding, constant_values=fill)
    return jnp.moveaxis(a.reshape(*a.shape[:axis], -1, size, *a.shape[axis + 1 :]), axis, 0)


def _joined(parts: Array, axis: int, total: int) -> Array:
    a = jnp.moveaxis(parts, 0, axis)
    return lax.slice_in_dim(lax.collapse(a, axis, axis + 2), 0, total, axis=axis)

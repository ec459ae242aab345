"""Attention in plain JAX, as a loop over blocks of rows, from the first seen to the last."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._ops.attention import tiling
from stateops._ops.attention.case import Backend, Case, Operands, over_batch

# The keys to read at once. They should fit a CPU's cache. On accelerators loop iterations are
# expensive, so blocks are larger.
_CPU_BLOCK_BYTES = 2 << 20
_ACCELERATOR_BLOCK_BYTES = 32 << 20
_MIN_BLOCK = 32


class _Blocks(Backend):
    def attend(self, case: Case, x: Operands) -> Array:
        def one(x: Operands) -> Array:
            return tiling.attend(x, case.options, functools.partial(_over_rows, case, x))

        return over_batch(one, x)


IMPLEMENTATION = _Blocks()


def _over_rows(case: Case, x: Operands, tiles: tiling.Tiles) -> tiling.Sums:
    options, q = case.options, tiles.q
    capacity, (count, heads, group, tokens, head_dim) = options.capacity, q.shape
    budget = _CPU_BLOCK_BYTES if case.target.platform == "cpu" else _ACCELERATOR_BLOCK_BYTES
    # Each block rescales every query's sum, so many queries want long blocks. But it is a copy.
    size = budget // (count * heads * head_dim * q.dtype.itemsize)
    size = max(size, min(group * tokens, 2 * head_dim))
    size = min(max(min(size, capacity // 16), _MIN_BLOCK), capacity)

    def add_block(i: Array, sums: tiling.Sums) -> tiling.Sums:
        start = jnp.minimum(i * size, capacity - size)  # the last block may step back
        rest = tiles._replace(first=jnp.maximum(tiles.first, i * size))
        read = functools.partial(tiling.read, x, options, rest, start, size)
        if x.k.dtype == q.dtype:
            rows = read()
        else:
            # Without a branch in the way, XLA may convert all the rows before the loop.
            rows = lax.cond(start >= 0, read, lambda: [jnp.zeros_like(a) for a in read()])
        return sums.merge(tiling.sums_over(x, options, rest, start, rows))

    # Finding the range of several devices' sequences would take a collective.
    seen: Any = (0, capacity) if case.target.partitioned else (tiles.first.min(), tiles.stop.max())
    zeros = jnp.zeros_like(q[..., :1])
    values = jnp.broadcast_to(zeros, (*q.shape[:-1], options.value_dim))
    empty = tiling.Sums(zeros + jnp.finfo(q.dtype).min, zeros, values)
    low, high = (jnp.asarray(i, np.int32) for i in (seen[0] // size, -(-seen[1] // size)))
    by_blocks = functools.partial(lax.fori_loop, low, high, add_block, empty)
    as_stored = x.table is None and x.k.shape[2] == capacity and x.k.dtype == q.dtype
    if case.target.partitioned or x.packed or not as_stored or 8 * group * tokens > head_dim:
        return by_blocks()
    # XLA can read these rows without a copy, twice as fast as by blocks, but only unmasked.
    # A stale value has a weight of 0, so it either adds nothing or shows as NaN.
    quick = lax.cond(
        2 * (seen[1] - seen[0]) > capacity,
        lambda: tiling.sums_over(x, options, tiles, np.int32(0), [x.k, x.v]),
        lambda: empty._replace(values=values + np.nan),
    )
    return lax.cond(jnp.isnan(quick.values).any(), by_blocks, lambda: quick)

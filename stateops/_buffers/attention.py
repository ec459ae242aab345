"""Causal attention over keys and values that are stored head-major, with no copy of them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.tracing import broadcasting
from stateops._dispatch.target import target_of

# The keys to read at once. They should fit a CPU's cache. On accelerators loop iterations are
# expensive, so blocks are larger.
_CPU_BLOCK_BYTES = 2 << 20
_ACCELERATOR_BLOCK_BYTES = 32 << 20
_MIN_BLOCK = 32


class Window(NamedTuple):
    """Which rows the queries see."""

    first_row: Array  # the row at position 0, a scalar
    lengths: Array  # `[slots, 1, 1, 1]`; later positions hold anything, NaN included
    last: Array  # `[slots, 1, queries, 1]`, the last position that each query sees; at least 0


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@broadcasting()
def attention(capacity: int, q: Array, k: Array, v: Array, window: Window) -> Array:
    """The attention of each query to its part of `window`, computed in the dtype of `q`.

    Args:
        capacity: The number of positions.
        q: Scaled queries, `[slots, heads, queries, head_dim]`.
        k: Keys, `[slots, heads, rows, head_dim]`.
        v: Values, the same.
        window: The rows to use.
    """
    slots, heads, queries, head_dim = q.shape
    target = target_of(q, k)
    budget = _CPU_BLOCK_BYTES if target.platform == "cpu" else _ACCELERATOR_BLOCK_BYTES
    # Each block rescales every query's sum, so many queries want long blocks. But it is a copy.
    block = max(budget // (slots * heads * head_dim * q.dtype.itemsize), min(queries, 2 * head_dim))
    block = max(min(block, capacity // 16), _MIN_BLOCK)
    if block >= capacity:
        return _at_once(capacity, q, k, v, window)

    # Finding the longest of several devices' sequences would take a collective.
    longest: Any = capacity if target.partitioned else window.lengths.max()
    by_blocks = functools.partial(_by_blocks, capacity, block, longest, q, k, v, window)
    if target.partitioned or k.shape[2] > capacity or k.dtype != q.dtype or 8 * queries > head_dim:
        return by_blocks()
    # XLA can read these rows without a copy, twice as fast as by blocks, but only unmasked.
    # A stale value has a weight of 0, so it either adds nothing or shows as NaN.
    quick = lax.cond(
        2 * longest > capacity,
        lambda: _weighted(_scores(q, k, jnp.arange(capacity, dtype=np.int32) <= window.last), v),
        lambda: jnp.full_like(q, np.nan),
    )
    return lax.cond(jnp.isnan(quick).any(), by_blocks, lambda: quick)


@attention.defjvp
def _(capacity: int, primals: Any, tangents: Any) -> Any:
    # A loop of unknown length has no transpose, and a gradient is as large as the rows anyway.
    at_once = functools.partial(_at_once, capacity, window=primals[3])
    return jax.jvp(at_once, primals[:3], tangents[:3])


def _read(x: Array, window: Window, start: Any, count: int, dtype: Any) -> Array:
    """`count` positions from `start`, with zeros for the stale ones."""
    rows = lax.dynamic_slice_in_dim(x, window.first_row + start, count, axis=2).astype(dtype)
    return jnp.where(start + jnp.arange(count, dtype=np.int32)[:, None] < window.lengths, rows, 0)


def _scores(q: Array, k: Array, visible: Array) -> Array:
    return jnp.where(visible, jnp.einsum("shqd,shrd->shqr", q, k), -jnp.inf)


def _weighted(scores: Array, v: Array) -> Array:
    return jnp.einsum("shqr,shrd->shqd", jax.nn.softmax(scores), v)


@broadcasting()
def _at_once(capacity: int, q: Array, k: Array, v: Array, window: Window) -> Array:
    k, v = (_read(x, window, 0, capacity, q.dtype) for x in (k, v))
    return _weighted(_scores(q, k, jnp.arange(capacity, dtype=np.int32) <= window.last), v)


@broadcasting()
def _by_blocks(
    capacity: int, block: int, longest: Any, q: Array, k: Array, v: Array, window: Window
) -> Array:
    """A running softmax over the first `longest` positions."""

    def add_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        start = jnp.minimum(i * block, capacity - block)  # the last block may step back
        position = start + jnp.arange(block, dtype=np.int32)

        def read() -> list[Array]:
            return [_read(x, window, start, block, q.dtype) for x in (k, v)]

        if k.dtype == q.dtype:
            keys, values = read()
        else:
            # Without a branch in the way, XLA may convert all the rows before the loop.
            keys, values = lax.cond(start >= 0, read, lambda: [jnp.zeros_like(x) for x in read()])
        scores = _scores(q, keys, (position >= i * block) & (position <= window.last))
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        out = fade * out + jnp.einsum("shqr,shrd->shqd", weights, values)
        return higher, fade * total + weights.sum(-1, keepdims=True), out

    zeros = jnp.zeros_like(q[..., :1])
    carry = zeros + jnp.finfo(q.dtype).min, zeros, jnp.zeros_like(q)
    _, total, out = lax.fori_loop(np.int32(0), jnp.int32(-(-longest // block)), add_block, carry)
    return out / total

"""What the methods of `KVCache` compute, once it has checked their arguments.

Here an ordinary cache is a stack of one layer. The layers of a head lie end to end, so that a layer
is only an offset, while slots and heads stay axes that a mesh can split.
"""

import dataclasses
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from stateops._buffers.attention import Window, attention
from stateops._core import bits
from stateops._core.checks import Indices, Rule, Violation, check
from stateops._core.indices import MAX_INDEX
from stateops._core.placement import Placement, place, replicated
from stateops._core.tracing import broadcasting, mesh_of, vary_like
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._ops.rows import row_sharding


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CacheRows:
    """The fields of a `KVCache`, which documents them, and the sizes that follow from them."""

    stored_k: Array
    stored_v: Array
    lengths: Array
    dropped: Array
    layers: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def slots(self) -> int:
        """The number of sequences."""
        return self.lengths.shape[-2 if self.layers else -1]

    @property
    def capacity(self) -> int:
        """The most rows that a slot holds."""
        return self.stored_k.shape[-2]

    @property
    def heads(self) -> int:
        """The number of key and value heads."""
        return self.stored_k.shape[-4 if self.layers else -3]

    @property
    def head_dim(self) -> int:
        """The size of a head."""
        return self.stored_k.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the keys and values."""
        return self.stored_k.dtype


Cache = TypeVar("Cache", bound=CacheRows)


def _rows(stored: Array) -> Array:
    """`[slots, heads, layers * capacity, head_dim]`."""
    return stored.reshape(*stored.shape[:2], -1, stored.shape[-1])


def _by_layer(counts: Array) -> Array:
    """`[slots, layers]`."""
    return counts.reshape(len(counts), -1)


def _totals(cache: CacheRows) -> Array:
    """The length of each sequence with its dropped rows, `[slots, layers]`."""
    return _by_layer(cache.lengths + cache.dropped)


def _is_layer(cache: CacheRows, layer: Array) -> Array:
    return jnp.arange(cache.layers or 1, dtype=np.int32) == layer


def _total_at(cache: CacheRows, layer: Array) -> Array:
    """`[slots]`; 0 for a layer that doesn't exist."""
    return jnp.where(_is_layer(cache, layer), _totals(cache), 0).sum(1, dtype=np.int32)


def _per_slot(x: Array, cache: CacheRows) -> Array:
    """`x` broadcast to `[slots]`, and sharded as the slots are."""
    return _sharded(jnp.broadcast_to(x, (cache.slots,)), cache, *_spec(cache.lengths)[:1])


def _by_head(x: Array, cache: CacheRows) -> Array:
    """`[slots, T, heads, head_dim]`, sharded as the cache is."""
    slots, heads, *_ = _spec(cache.stored_k)
    return _sharded(x, cache, slots, None, heads, None)


def _spec(x: Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def _sharded(x: Array, cache: CacheRows, *spec: Any) -> Array:
    """`x` split as `spec` says over the explicit axes, on which JAX wants operands to agree."""
    if _spec(x) == spec:
        return x
    mesh = mesh_of(jax.typeof(x), jax.typeof(cache.stored_k))
    return place(x, Placement(NamedSharding(mesh, PartitionSpec(*spec))))


def _write(stored: Array, source: Array, axes: tuple[Any, Any], *segments: Array) -> Array:
    """Copies the same `[slots, ...]` segments for each head. `axes` are the source's for both."""
    copy = functools.partial(sequence_slice, mode="drop")
    heads = jax.vmap(copy, (axes[1], 0, None, None, None))
    slots = jax.vmap(heads, (axes[0], 0, 0, 0, 0))
    return slots(source, _rows(stored), *segments).reshape(stored.shape)


def _next(cache: Cache, k: Array, v: Array, totals: Array) -> Cache:
    totals = totals.reshape(cache.lengths.shape)
    lengths = jnp.minimum(totals, cache.capacity)
    return dataclasses.replace(
        cache, stored_k=k, stored_v=v, lengths=lengths, dropped=totals - lengths
    )


def room_rule(capacity: int) -> Rule:
    """The rule, on the lengths of the slots and the counts to append, that every row fits."""
    return Rule(_overflows, (capacity,))


def _overflows(xp: ModuleType, capacity: int, lengths: Indices, n: Indices) -> Iterator[Violation]:
    yield Violation(
        n > capacity - lengths,
        "Slot {i} of the KVCache holds {length} rows and has no room for {n} more. Reset or "
        'truncate it, raise the capacity, or pass mode="drop" to count such rows in `dropped`.',
        {"length": lengths, "n": n},
    )


@functools.partial(jax.jit, static_argnames="checked")
def append(cache: Cache, k: Array, v: Array, n: Array, layer: Array, checked: bool) -> Cache:
    """Adds `n[i]` rows to slot `i`. With `checked`, `checkify` reports those that don't fit."""
    is_layer, totals = _is_layer(cache, layer), _totals(cache)
    n = jnp.where(is_layer.any(), _per_slot(jnp.clip(n, 0, k.shape[1]), cache), 0)
    lengths = jnp.minimum(_total_at(cache, layer), cache.capacity)
    if checked:
        lengths, n = check(room_rule(cache.capacity), lengths, n)
    fits = jnp.minimum(n, cache.capacity - lengths)
    # `zeros_like` would lose an explicit sharding where no mesh is set.
    segments = fits, 0 * fits, layer * cache.capacity + lengths
    k, v = (
        _write(cache.stored_k, _by_head(k, cache), (0, 1), *segments),
        _write(cache.stored_v, _by_head(v, cache), (0, 1), *segments),
    )
    added = jnp.minimum(jnp.where(is_layer, n[:, None], 0), MAX_INDEX - totals)
    return _next(cache, k, v, totals + added)


def _queries(cache: CacheRows, n: Array, layer: Array, count: int) -> tuple[Array, Array, Array]:
    """Each query's position, whether it is real, and whether its row is held: `[slots, T]`."""
    n, t = _per_slot(jnp.clip(n, 0, count), cache)[:, None], jnp.arange(count, dtype=np.int32)
    first = _total_at(cache, layer)[:, None] - n
    real = t < n
    # If a slot has fewer than `n` rows, nothing says which query has which.
    return first + t, real, real & (first >= 0) & (t < cache.capacity - first)


@functools.partial(jax.jit, static_argnames="count")
@broadcasting()
def mask(cache: CacheRows, n: Array, layer: Array, count: int) -> Array:
    """Which rows each of `count` queries sees."""
    position, _, held = _queries(cache, n, layer, count)
    return (held[..., None] & (jnp.arange(cache.capacity, dtype=np.int32) <= position[..., None]))[
        :, None
    ]


@jax.jit
@broadcasting()
def attend(cache: CacheRows, q: Array, n: Array, layer: Array, scale: ArrayLike) -> Array:
    """Attention for the last `n[i]` rows of each slot."""
    slots, count, q_heads, head_dim = q.shape
    if not q.size:
        return jnp.zeros_like(q)
    position, real, held = _queries(cache, n, layer, count)
    wide = np.float64 if np.float64 in (q.dtype, cache.dtype) else np.float32
    group = q_heads // cache.heads
    scaled = jnp.where(held[..., None, None], _by_head(q, cache).astype(wide), 0)
    scaled *= jnp.asarray(scale, wide)
    scaled = scaled.reshape(slots, count, cache.heads, group, head_dim).swapaxes(1, 2)
    last = jnp.where(held, position, 0)[..., None] + jnp.zeros(group, np.int32)
    window = Window(
        first_row=layer * cache.capacity,
        lengths=jnp.minimum(_total_at(cache, layer), cache.capacity)[:, None, None, None],
        last=last.reshape(slots, 1, count * group, 1),
    )
    k, v = _rows(cache.stored_k), _rows(cache.stored_v)
    flat = vary_like(scaled.reshape(slots, cache.heads, count * group, head_dim), k, v)
    out = attention(cache.capacity, flat, k, v, window)
    out = out.reshape(scaled.shape).swapaxes(1, 2).reshape(q.shape)
    otherwise = jnp.where(real, wide(np.nan), wide(0))
    out = jnp.where(held[..., None, None], out, otherwise[..., None, None]).astype(q.dtype)
    return _sharded(out, cache, *_spec(q)) if any(_spec(q)) else out


def _chosen(cache: CacheRows, slots: Array) -> Array:
    """Indices or booleans as a boolean for each slot."""
    if slots.dtype != bool:
        slots = (
            jnp.arange(cache.slots, dtype=np.int32)[:, None] == replicated(slots).reshape(-1)
        ).any(1)
    return _per_slot(slots, cache)


@jax.jit
def reset(cache: Cache, slots: Array) -> Cache:
    """Empties `slots`, given as indices or booleans."""
    return truncate(cache, jnp.where(_chosen(cache, slots), np.int32(0), MAX_INDEX))


@jax.jit
def truncate(cache: Cache, lengths: Array) -> Cache:
    """Shortens each sequence to at most `lengths`."""
    # Clearing the rows would have XLA copy the cache, in a step that attends and then resets.
    if lengths.ndim < 2:
        lengths = _per_slot(lengths, cache)[:, None]
    totals = jnp.clip(_sharded(lengths, cache, *_spec(_totals(cache))), 0, _totals(cache))
    return _next(cache, cache.stored_k, cache.stored_v, totals)


@jax.jit
@broadcasting()
def copy_slot(cache: Cache, source: Array, to: Array) -> Cache:
    """Copies the sequence in `source` to the slots `to`."""
    is_source = _per_slot(jnp.arange(cache.slots, dtype=np.int32) == source, cache)
    to = (_chosen(cache, to) & ~is_source & is_source.any())[:, None]
    old = _totals(cache)
    totals = jnp.where(to, jnp.where(is_source[:, None], old, 0).sum(0, dtype=np.int32), old)
    n = jnp.where(to, jnp.minimum(totals, cache.capacity), 0)
    starts = 0 * n + jnp.arange(cache.layers or 1, dtype=np.int32) * cache.capacity
    k, v = (
        _write(x, bits.exactly(_slot, source)(_rows(x)), (None, 0), n, starts, starts)
        for x in (cache.stored_k, cache.stored_v)
    )
    return _next(cache, k, v, totals)


def _slot(index: Array, rows: Array) -> Array:
    """One slot's rows. As a gather, so that of a cache sharded by slot only that slot travels."""
    return rows.at[index[None]].get(mode="clip", out_sharding=row_sharding(1, rows))[0]

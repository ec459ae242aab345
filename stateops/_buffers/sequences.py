"""What the methods of both caches compute, once they have checked their arguments.

This file keeps the counts, and leaves the rows to the methods of `Rows`. An ordinary cache is
treated as a stack of one layer.
"""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from stateops._buffers.held import Held, forgets, overflows
from stateops._buffers.quantized import Stored
from stateops._core.checks import Indices, Rule, check
from stateops._core.indices import MAX_INDEX
from stateops._core.placement import Placement, place, replicated
from stateops._core.segments import end_to_end
from stateops._core.tracing import broadcasting, mesh_of, vary_like
from stateops._core.unchecked import unchecked_indices
from stateops._ops.attention.case import Operands, Options
from stateops._ops.attention.primitive import attention

# An entry of a `PartitionSpec`: a mesh axis, a tuple of them, or `None`.
MeshAxes = Hashable


class RowOperands(TypedDict):
    """The fields of `Operands` that hold the rows."""

    k: Array
    v: Array | None
    k_scales: Array | None
    v_scales: Array | None
    table: Array | None


class Scoring(NamedTuple):
    """The options of `attend` that are arrays."""

    scale: ArrayLike
    window: Indices | None
    sinks: Array | None
    bias: Array | None
    mask: Array | None


class Rows(abc.ABC):
    """How a cache stores its rows. Counts that these methods take are `[slots, layers]`."""

    lengths: Array
    dropped: Array
    layers: int | None
    # The fields of a cache with a window.
    window: int | None = None
    forgotten: Array | None = None

    if TYPE_CHECKING:  # these are fields of a paged cache, and properties of a dense one

        @property
        def capacity(self) -> int: ...

        @property
        def head_dim(self) -> int: ...

        @property
        def value_dim(self) -> int: ...

    @property
    def slots(self) -> int:
        """The number of sequences."""
        return self.lengths.shape[-2 if self.layers else -1]

    def _held(self) -> Held:
        return Held(self.forgotten, self.lengths).map(by_layer)

    def _held_at(self, layer: Array | None) -> Held:
        """`[slots]`."""
        return Held(self.forgotten, self.lengths).map(lambda x: at_layer(self, x, layer))

    def _space(self, layer: Array | None) -> Array:
        """How many more rows each slot has the capacity for."""
        space = self._held_at(layer).space(self.capacity, self.window)
        # After a dropped row, a later one would stand at the wrong position.
        return jnp.where(at_layer(self, self.dropped, layer) > 0, 0, space)

    @abc.abstractmethod
    def _room(self, n: Array, layer: Array | None, most: int) -> Array:
        """How many of `n` more rows, at `most` that many, each slot can take."""

    @abc.abstractmethod
    def _write(
        self, k: Array, v: Array, starts: Array, n: Array, layer: Array | None
    ) -> tuple[Self, Array]:
        """Stores what fits of `n` rows from `starts`. Also returns how many that is."""

    @abc.abstractmethod
    def _release(self, kept: Held) -> Self:
        """Gives up, and erases, the rows after those that are `kept`."""

    @abc.abstractmethod
    def _take(self, parents: Array, moves: Array, held: Held) -> Self:
        """Gives each slot that `moves` the `held` rows of its parent, or of the one parent.

        What is left of its own rows is erased.
        """

    @abc.abstractmethod
    def _operands(self) -> RowOperands:
        """The operands of attention that hold the rows."""

    @abc.abstractmethod
    def _in_order(self, values: bool) -> Stored:
        """The keys or values as `[slots, layers, capacity, heads, ...]`, stale ones included."""

    @abc.abstractmethod
    def _head_spec(self) -> tuple[MeshAxes, MeshAxes]:
        """The explicit mesh axes of the slots and of the heads."""

    @abc.abstractmethod
    def _room_rule(self) -> Rule:
        """The rule, on lengths, `n` and `_room`, that rows within a slot's `_space` fit."""


SameRows = TypeVar("SameRows", bound=Rows)


def by_layer(counts: Array) -> Array:
    """`[slots, layers]`."""
    return counts.reshape(len(counts), -1)


def _is_layer(cache: Rows, layer: Array) -> Array:
    """`[layers]`."""
    return jnp.arange(cache.layers, dtype=np.int32) == layer


def at_layer(cache: Rows, counts: Array, layer: Array | None) -> Array:
    """`[slots]`; 0 for a layer that doesn't exist."""
    if layer is None:
        return counts
    return jnp.where(_is_layer(cache, layer)[None], counts, 0).sum(1, dtype=np.int32)


def spec_of(x: Array) -> tuple[MeshAxes, ...]:
    """The explicit mesh axes of each axis of `x`."""
    return tuple(jax.typeof(x).sharding.spec)


def sharded(x: Array, cache: Rows, *spec: MeshAxes) -> Array:
    """`x` split as `spec` says over the explicit axes, on which JAX wants operands to agree."""
    spec += (None,) * (x.ndim - len(spec))
    if spec_of(x) == spec:
        return x
    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((x, cache))))
    return place(x, Placement(NamedSharding(mesh, PartitionSpec(*spec))))


def _per_slot(x: Array, cache: Rows) -> Array:
    """`x` broadcast to `[slots]`, and sharded as the slots are."""
    slots, _ = cache._head_spec()
    return sharded(jnp.broadcast_to(x, (cache.slots,)), cache, slots)


def _by_head(x: Array, cache: Rows) -> Array:
    """Padded or packed rows, sharded as the cache is."""
    slots, heads = cache._head_spec()
    if x.ndim == 3:
        return sharded(x, cache, None, heads)
    return sharded(x, cache, slots, None, heads)


def _with_counts(cache: SameRows, held: Held, dropped: Array) -> SameRows:
    counts = {"lengths": held.stop, "dropped": dropped}
    if held.first is not None:
        counts["forgotten"] = held.first
    shaped = {name: x.reshape(cache.lengths.shape) for name, x in counts.items()}
    return dataclasses.replace(cache, **shaped)  # type: ignore[type-var]


def _runs(cache: Rows, rows: Array, n: Array, layer: Array | None) -> tuple[Array, Array]:
    """The valid `n` of each slot, and where its rows start on the token axis of `rows`."""
    n = jnp.broadcast_to(n, (cache.slots,))
    if rows.ndim == 3:
        n, starts = (_per_slot(x, cache) for x in end_to_end(replicated(n), len(rows)))
    else:
        n = _per_slot(jnp.clip(n, 0, rows.shape[1]), cache)
        starts = 0 * n  # `zeros_like` would lose an explicit sharding where no mesh is set
    if layer is not None:
        n = jnp.where(_is_layer(cache, layer).any(), n, 0)
    return n, starts


@functools.partial(jax.jit, static_argnames="most")
@broadcasting()
def room(cache: Rows, n: Array, layer: Array | None, most: int) -> tuple[Array, ...]:
    """The arrays that `require_room` takes."""
    n = _per_slot(n, cache)
    lengths = at_layer(cache, cache.lengths, layer)
    return lengths, n, cache._space(layer), cache._room(n, layer, most)


def require_room(
    cache: Rows, lengths: Indices, n: Indices, space: Indices, fits: Indices
) -> Sequence[Indices]:
    """Checks that all `n` rows fit. Returns `n` and `fits`."""
    if cache.window is not None:
        n, _ = check(Rule(overflows, (cache.capacity, cache.window)), n, space)
    return check(cache._room_rule(), lengths, n, fits)[1:]


@functools.partial(jax.jit, static_argnames="checked")
@broadcasting()
def append(
    cache: SameRows, k: Array, v: Array, n: Array, layer: Array | None, checked: bool
) -> SameRows:
    """Adds `n[i]` rows to slot `i`. With `checked`, `checkify` reports those that don't fit."""
    n, starts = _runs(cache, k, n, layer)
    written, fits = cache._write(_by_head(k, cache), _by_head(v, cache), starts, n, layer)
    if checked:
        before = at_layer(cache, cache.lengths, layer)
        n, fits = require_room(cache, before, n, cache._space(layer), fits)
    first, lengths = written._held()
    dropped = by_layer(cache.dropped)
    is_layer = True if layer is None else _is_layer(cache, layer)
    lengths += jnp.where(is_layer, fits[:, None], 0)
    left_out = jnp.where(is_layer, (n - fits)[:, None], 0)
    dropped += jnp.minimum(left_out, MAX_INDEX - lengths - dropped)
    if first is not None:
        first = jnp.maximum(first, lengths - cache.capacity)
    return _with_counts(written, Held(first, lengths), dropped)


@functools.partial(jax.jit, static_argnames="count")
@broadcasting()
def mask(cache: Rows, n: Array, layer: Array | None, window: Array | None, count: int) -> Array:
    """Which rows each of `count` queries sees."""
    n = _per_slot(jnp.clip(n, 0, count), cache)[:, None]
    t = jnp.arange(count, dtype=np.int32)
    held = cache._held_at(layer).map(lambda x: x[:, None])
    first = held.stop + at_layer(cache, cache.dropped, layer)[:, None] - n
    # If a slot has fewer than `n` rows, nothing says which query has which.
    sees = (t < n) & (first >= 0) & (t < held.stop - first)
    positions = held.by_column(cache.capacity)
    stop = first + t + 1
    visible = positions < stop[..., None]
    if window is not None:
        oldest = stop - jnp.clip(window, 0, stop)
        visible &= positions >= oldest[..., None]
        if held.first is not None:
            sees &= oldest >= held.first
    return (sees[..., None] & visible)[:, None]


@jax.jit
@broadcasting()
def remembered(cache: Rows, n: Array, layer: Array | None, window: Array) -> tuple[Array, ...]:
    """The arguments of the rule `forgets`."""
    first, stop = cache._held_at(layer)
    assert first is not None
    return first, stop + at_layer(cache, cache.dropped, layer), window, _per_slot(n, cache)


@functools.partial(jax.jit, static_argnames="options")
@broadcasting()
def attend(
    cache: Rows, q: Array, n: Array, layer: Array | None, scoring: Scoring, options: Options
) -> Array:
    """Attention for `n[i]` queries of each slot."""
    if not q.size:
        return jnp.zeros_like(q, shape=(*q.shape[:-1], cache.value_dim))
    scale, window, sinks, bias, visible = scoring
    if cache.window is not None:
        n = check(Rule(forgets), *remembered(cache, n, layer, window))[-1]
    operands = Operands(
        q=_by_head(q, cache),
        **cache._operands(),
        lengths=by_layer(cache.lengths),
        dropped=by_layer(cache.dropped),
        n=_per_slot(n, cache),
        layer=layer,
        scale=scale,
        window=window,
        sinks=sinks,
        bias=bias,
        forgotten=cache._held().first,
    )
    widen = functools.partial(jnp.asarray, dtype=operands.sum_dtype)
    scale, sinks, bias = jax.tree.map(widen, (scale, sinks, bias))
    if visible is not None:
        bias = jnp.where(visible, widen(0) if bias is None else bias, -np.inf)
    if bias is not None:
        bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, 1, 1, cache.capacity)))
    out = attention(operands._replace(scale=scale, sinks=sinks, bias=bias), options)
    if any(spec_of(q)):
        return sharded(out, cache, *spec_of(q))
    return out


@unchecked_indices
def _chosen(cache: Rows, slots: Array) -> Array:
    """Indices or booleans as a boolean for each slot."""
    if slots.dtype != bool:
        indices = replicated(slots).reshape(-1)
        none = vary_like(jnp.zeros(cache.slots, bool), indices)
        slots = none.at[indices].set(True, mode="drop", wrap_negative_indices=False)
    return _per_slot(slots, cache)


@jax.jit
def reset(cache: SameRows, slots: Array) -> SameRows:
    """Empties `slots`, given as indices or booleans."""
    return truncate(cache, jnp.where(_chosen(cache, slots), np.int32(0), MAX_INDEX))


@jax.jit
@broadcasting()
def truncate(cache: SameRows, most: Array) -> SameRows:
    """Shortens each sequence, with its dropped rows, to `most`."""
    lengths, dropped = by_layer(cache.lengths), by_layer(cache.dropped)
    if most.ndim < 2:
        most = _per_slot(most, cache)[:, None]
    totals = jnp.clip(sharded(most, cache, *spec_of(lengths)), 0, lengths + dropped)
    lengths = jnp.minimum(lengths, totals)
    kept = cache._held().truncated(lengths)
    return _with_counts(cache._release(kept), kept, totals - lengths)


@jax.jit
def copy_slot(cache: SameRows, source: Array, to: Array) -> SameRows:
    """Copies the sequence in `source` to the slots `to`."""
    return _inherit(cache, source[None], _chosen(cache, to))


@jax.jit
def reorder(cache: SameRows, parents: Array) -> SameRows:
    """Gives slot `i` the sequence in slot `parents[i]`."""
    return _inherit(cache, replicated(parents), _per_slot(jnp.array(True), cache))


@broadcasting()
def _inherit(cache: SameRows, parents: Array, wanted: Array) -> SameRows:
    exists = (parents >= 0) & (parents < cache.slots)
    moves = wanted & _per_slot(exists & (parents != jnp.arange(cache.slots, dtype=np.int32)), cache)
    parents = jnp.clip(parents, 0, cache.slots - 1)

    def inherited(counts: Array) -> Array:
        theirs = jnp.broadcast_to(replicated(counts)[parents], counts.shape)
        return jnp.where(moves[:, None], sharded(theirs, cache, *spec_of(counts)), counts)

    held = cache._held().map(inherited)
    dropped = inherited(by_layer(cache.dropped))
    return _with_counts(cache._take(parents, moves, held), held, dropped)

"""`KVCache`: the keys and values of a batch of sequences that grow at different rates."""

import dataclasses
import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.sharding import NamedSharding, PartitionSpec

from stateops._arrays import as_array, describe, require_alive
from stateops._buffers.arguments import check_mode, integers, read, static_size
from stateops._buffers.attention import attention
from stateops._buffers.rows import placed_zeros, read_sharding
from stateops._kernels.segments import MAX_INDEX
from stateops._ops.report import report
from stateops._ops.sequence_slice import sequence_slice
from stateops._tracing import is_known

_FULL = (
    "Slot {slot} of the KVCache holds {length} rows and has no room for {n} more. Reset or "
    'truncate it, raise the capacity, or pass mode="drop" to count such rows in `dropped`.'
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one sequence in each slot, for decoding. Make one with `create`.

    It is an immutable pytree: a method returns the next cache, in place inside a donated step and
    as a copy anywhere else. The slot is the first axis of every leaf.

    Attributes:
        stored_k: `[slots, heads, capacity, head_dim]`, zero past each slot's length. A stacked
            cache has `[slots, heads, layers, capacity, head_dim]`.
        stored_v: The same for the values.
        lengths: The rows in each slot: int32 `[slots]`, or `[slots, layers]` if stacked.
        dropped: The rows at the end of each sequence that didn't fit, shaped like `lengths`.
        layers: The number of layers of a stacked cache, and otherwise `None`. It is static.
    """

    stored_k: Array
    stored_v: Array
    lengths: Array
    dropped: Array
    layers: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def create(
        cls,
        slots: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: Any = jnp.float32,
        *,
        layers: int | None = None,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> Self:
        """Returns an empty cache.

        Args:
            slots: The number of sequences.
            capacity: The most rows that a slot holds.
            heads: The number of key and value heads.
            head_dim: The size of a head.
            dtype: A floating dtype for the keys and values.
            layers: Stacks this many layers in one cache, to be the carry of a `scan` over them.
                `append`, `attend` and `mask` then take a `layer`; the rest act on every layer.
            sharding: How to spread `(slots, heads)` over a mesh, such as `P("data", "model")`.
        """
        sizes = {"slots": slots, "heads": heads, "capacity": capacity, "head_dim": head_dim}
        slots, heads, capacity, head_dim = (static_size(x, name, 1) for name, x in sizes.items())
        stack = () if layers is None else (static_size(layers, "layers", 1),)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating type; got {jnp.dtype(dtype)}.")
        stored, counts = _shardings(sharding)
        k, v = (
            placed_zeros((slots, heads, *stack, capacity, head_dim), dtype, stored) for _ in "kv"
        )
        lengths, dropped = (placed_zeros((slots, *stack), np.int32, counts) for _ in range(2))
        return cls(k, v, lengths, dropped, *stack)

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
    def dtype(self) -> Any:
        """The dtype of the keys and values."""
        return self.stored_k.dtype

    @property
    def k(self) -> Array:
        """The keys as `[slots, capacity, heads, head_dim]`, zero past each slot's length.

        A stacked cache gives `[slots, layers, capacity, heads, head_dim]`. XLA may have to copy the
        cache to transpose it, which `attend` never does.
        """
        return jnp.moveaxis(self.stored_k, -4 if self.layers else -3, -2)

    @property
    def v(self) -> Array:
        """The values, as `k` gives the keys."""
        return jnp.moveaxis(self.stored_v, -4 if self.layers else -3, -2)

    def append(
        self,
        k: Any,
        v: Any,
        n: Any = None,
        *,
        layer: Any = None,
        mode: Literal["drop"] | None = None,
    ) -> Self:
        """Returns the cache with the first `n[i]` rows of `k[i]` and `v[i]` added to slot `i`.

        Args:
            k: Keys, `[slots, T, heads, head_dim]`, in the cache's dtype.
            v: Values, the same.
            n: From 0 to `T`, for each slot or for all. `None` means `T`.
            layer: For a stacked cache, which layer. It may be traced.
            mode: A full slot keeps what it has, and counts the rest in `dropped`. With `None`, that
                raises instead if the lengths are known, and `checkify` reports it if they aren't.

        Raises:
            IndexError: A known `n` or `layer` is out of range, or a slot is known to lack room.
        """
        self._check()
        check_mode(mode)
        k, v = as_array(k, "k", self.dtype), as_array(v, "v", self.dtype)
        for name, x in (("k", k), ("v", v)):
            if x.shape != (self.slots, *k.shape[1:2], self.heads, self.head_dim):
                raise ValueError(
                    f"{name} is {describe(x)}, but k and v must both be [slots={self.slots}, T, "
                    f"heads={self.heads}, head_dim={self.head_dim}]."
                )
            if x.dtype != self.dtype:
                raise TypeError(
                    f"{name} is {describe(x)}, but the cache holds {self.dtype}. "
                    "Cast it with .astype(cache.dtype)."
                )
        n, layer = self._read_n(n, k.shape[1]), self._read_layer(layer)
        if mode is None and all(map(is_known, (self.lengths, n, layer))):
            lengths = np.array(self.lengths).reshape(self.slots, -1)[:, layer]
            counts = np.broadcast_to(n, lengths.shape)
            if (full := counts > self.capacity - lengths).any():
                i = full.argmax()
                raise IndexError(_FULL.format(slot=i, length=lengths[i], n=counts[i]))
        return _append(self, k, v, n, layer, checked=mode is None)

    def attend(self, q: Any, n: Any = None, *, layer: Any = None, scale: Any = None) -> Array:
        """Causal attention for the rows just appended, with no copy of the cache.

        Query `t` of slot `i` belongs to the `t`th of the last `n[i]` rows, and sees that row and
        all before it. Scores and sums are computed in float32 or wider.

        Args:
            q: Queries, `[slots, T, q_heads, head_dim]`. `q_heads` is a multiple of the cache's
                heads, and each run of `q_heads // heads` queries shares one of them.
            n: As given to `append`.
            layer: For a stacked cache, which layer. It may be traced.
            scale: The factor for the scores. `None` means `head_dim ** -0.5`.

        Returns:
            An array like `q`: zero from row `n[i]` on, and NaN for a query whose own row isn't in
            the cache, because it was dropped or never appended.
        """
        self._check()
        q = as_array(q, "q", self.dtype)
        if q.ndim != 4 or q.shape[::3] != (self.slots, self.head_dim) or q.shape[2] % self.heads:
            raise ValueError(
                f"q is {describe(q)}, but it must be [slots={self.slots}, T, a multiple of "
                f"heads={self.heads}, head_dim={self.head_dim}]."
            )
        if not jnp.issubdtype(q.dtype, jnp.floating):
            raise TypeError(f"q is {describe(q)}, but it must have a floating dtype.")
        scale = self.head_dim**-0.5 if scale is None else scale
        return _attend(self, q, self._read_n(n, q.shape[1]), self._read_layer(layer), scale)

    def mask(self, queries: int, n: Any = None, *, layer: Any = None) -> Array:
        """Which rows of `k` and `v` the rows just appended may see, for attention of your own.

        Args:
            queries: `T`, the number of query rows.
            n: As given to `append`.
            layer: For a stacked cache, which layer.

        Returns:
            Booleans, `[slots, 1, T, capacity]`, as `jax.nn.dot_product_attention` and Flax take
            them. A query sees nothing if it is padding or its own row isn't in the cache.
        """
        self._check()
        queries = static_size(queries, "queries")
        return _mask(self, self._read_n(n, queries), self._read_layer(layer), queries)

    def reset(self, slots: Any = None) -> Self:
        """Returns the cache with `slots` empty, and their `dropped` at 0.

        Their rows are zeroed, so the cost follows the rows that they held.

        Args:
            slots: An index, a vector of them, or a boolean for each slot. `None` means all.
        """
        self._check()
        return _reset(self, self._read_slots(True if slots is None else slots, "slots"))

    def truncate(self, lengths: Any) -> Self:
        """Returns the cache as if only the first `lengths[i]` rows had been appended to slot `i`.

        Dropped rows count: they are the end of the sequence, and the first to go. To take back `r`
        rows, pass `cache.lengths + cache.dropped - r`. A shorter slot stays as it is.

        Args:
            lengths: For each slot, or for all. A stacked cache also takes `[slots, layers]`.
        """
        self._check()
        shape = self.lengths.shape if read(lengths, "lengths")[0].ndim == 2 else (self.slots,)
        return _truncate(self, integers(lengths, "lengths", shape, MAX_INDEX, "it counts rows"))

    def copy_slot(self, source: Any, to: Any) -> Self:
        """Returns the cache with the sequence in slot `source` also in the slots `to`.

        Args:
            source: The index of a slot. A traced one that is out of range copies nothing.
            to: An index, a vector of them, or a boolean for each slot.
        """
        self._check()
        source = integers(source, "source", (), self.slots - 1, f"there are {self.slots} slots")
        return _copy_slot(self, source, self._read_slots(to, "to"))

    def _check(self) -> None:
        for name in ("stored_k", "stored_v", "lengths", "dropped"):
            if isinstance(leaf := getattr(self, name), Array):
                require_alive(leaf, f"The KVCache's {name}")
        if self.lengths.ndim != (2 if self.layers else 1):
            raise ValueError(
                f"This KVCache has extra leading axes: its lengths are {describe(self.lengths)}. "
                "Use it under jax.vmap, or stack layers with KVCache.create(..., layers=)."
            )

    def _read_n(self, n: Any, rows: int) -> Any:
        why = f"each slot is given {rows} rows"
        return integers(rows if n is None else n, "n", (self.slots,), rows, why)

    def _read_layer(self, layer: Any) -> Any:
        if self.layers is None and layer is not None:
            raise ValueError("layer needs a stacked cache, from KVCache.create(..., layers=).")
        if self.layers is None:
            return np.int32(0)
        if layer is None:
            raise ValueError(f"This KVCache stacks {self.layers} layers. Say which, with layer=.")
        return integers(layer, "layer", (), self.layers - 1, f"there are {self.layers} layers")

    def _read_slots(self, slots: Any, name: str) -> Any:
        value, kind = read(slots, name)
        if value.ndim > 1 or (kind is bool and value.shape not in ((), (self.slots,))):
            raise ValueError(
                f"{name} must be an index, a vector of them, or a boolean for each of the "
                f"{self.slots} slots; got shape {value.shape}."
            )
        if kind is bool:
            return value.astype(bool)
        return integers(slots, name, None, self.slots - 1, f"there are {self.slots} slots")


def _shardings(sharding: Any) -> tuple[Any, Any]:
    """The shardings of the stored rows and of the counts."""
    if sharding is None:
        return None, None
    sharding = read_sharding(sharding)
    if len(sharding.spec) > 2:
        raise ValueError(f"sharding is {sharding.spec}, but it has two axes: (slots, heads).")
    return sharding, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))


# Below, an ordinary cache is a stack of one layer. The layers of a head lie end to end, so that a
# layer is only an offset, while slots and heads stay axes that a mesh can split.


def _rows(stored: Array) -> Array:
    """`[slots, heads, layers * capacity, head_dim]`."""
    return stored.reshape(*stored.shape[:2], -1, stored.shape[-1])


def _by_layer(counts: Array) -> Array:
    """`[slots, layers]`."""
    return counts.reshape(len(counts), -1)


def _totals(cache: KVCache) -> Array:
    """The length of each sequence with its dropped rows, `[slots, layers]`."""
    return _by_layer(cache.lengths + cache.dropped)


def _is_layer(cache: KVCache, layer: Array) -> Array:
    return jnp.arange(cache.layers or 1) == layer


def _total_at(cache: KVCache, layer: Array) -> Array:
    """`[slots]`; 0 for a layer that doesn't exist."""
    return jnp.where(_is_layer(cache, layer), _totals(cache), 0).sum(1, dtype=np.int32)


def _per_slot(x: Array, cache: KVCache) -> Array:
    """`x` broadcast to `[slots]`, and sharded as the slots are."""
    return x + jnp.zeros_like(_totals(cache)[:, 0], x.dtype)


def _write(stored: Array, source: Array, axes: tuple[Any, Any], *segments: Array) -> Array:
    """Copies the same `[slots, ...]` segments for each head. `axes` are the source's for both."""
    copy = functools.partial(sequence_slice, mode="drop")
    heads = jax.vmap(copy, (axes[1], 0, None, None, None))
    slots = jax.vmap(heads, (axes[0], 0, 0, 0, 0))
    return slots(source, _rows(stored), *segments).reshape(stored.shape)


def _next(cache: KVCache, k: Array, v: Array, totals: Array) -> Any:
    totals = totals.reshape(cache.lengths.shape)
    lengths = jnp.minimum(totals, cache.capacity)
    return dataclasses.replace(
        cache, stored_k=k, stored_v=v, lengths=lengths, dropped=totals - lengths
    )


def _check_room(lengths: Array, n: Array, fits: Array) -> None:
    i = jnp.argmax(fits < n)
    checkify.check(jnp.all(fits == n), _FULL, slot=i, length=lengths[i], n=n[i])


@functools.partial(jax.jit, static_argnames="checked")
def _append(cache: KVCache, k: Array, v: Array, n: Array, layer: Array, checked: bool) -> Any:
    is_layer, totals = _is_layer(cache, layer), _totals(cache)
    n = jnp.where(is_layer.any(), _per_slot(jnp.clip(n, 0, k.shape[1]), cache), 0)
    lengths = jnp.minimum(_total_at(cache, layer), cache.capacity)
    fits = jnp.minimum(n, cache.capacity - lengths)
    if checked:
        lengths, n, fits = report(_check_room, lengths, n, fits)
    segments = fits, jnp.zeros_like(fits), layer * cache.capacity + lengths
    k, v = (
        _write(cache.stored_k, k, (0, 1), *segments),
        _write(cache.stored_v, v, (0, 1), *segments),
    )
    added = jnp.minimum(jnp.where(is_layer, n[:, None], 0), MAX_INDEX - totals)
    return _next(cache, k, v, totals + added)


def _queries(cache: KVCache, n: Array, layer: Array, count: int) -> tuple[Array, Array, Array]:
    """Each query's position, whether it is real, and whether its row is held: `[slots, T]`."""
    n, t = _per_slot(jnp.clip(n, 0, count), cache)[:, None], jnp.arange(count, dtype=np.int32)
    first = _total_at(cache, layer)[:, None] - n
    real = t < n
    # If a slot has fewer than `n` rows, nothing says which query has which.
    return first + t, real, real & (first >= 0) & (t < cache.capacity - first)


@functools.partial(jax.jit, static_argnames="count")
def _mask(cache: KVCache, n: Array, layer: Array, count: int) -> Array:
    position, _, held = _queries(cache, n, layer, count)
    return (held[..., None] & (jnp.arange(cache.capacity) <= position[..., None]))[:, None]


@jax.jit
def _attend(cache: KVCache, q: Array, n: Array, layer: Array, scale: Any) -> Array:
    slots, count, q_heads, head_dim = q.shape
    position, real, held = _queries(cache, n, layer, count)
    wide = np.float64 if np.float64 in (q.dtype, cache.dtype) else np.float32
    group = q_heads // cache.heads
    scaled = jnp.where(held[..., None, None], q.astype(wide), 0) * jnp.asarray(scale, wide)
    scaled = scaled.reshape(slots, count, cache.heads, group, head_dim).swapaxes(1, 2)
    last = jnp.repeat(jnp.where(held, position, 0)[..., None], group, 2).reshape(slots, -1)
    one = functools.partial(attention, first_row=layer * cache.capacity, capacity=cache.capacity)
    out = jax.vmap(jax.vmap(one, (0, 0, 0, None)))(
        scaled.reshape(slots, cache.heads, -1, head_dim),
        *map(_rows, (cache.stored_k, cache.stored_v)),
        last,
    )
    out = out.reshape(scaled.shape).swapaxes(1, 2).reshape(q.shape)
    otherwise = jnp.where(real, wide(np.nan), wide(0))
    return jnp.where(held[..., None, None], out, otherwise[..., None, None]).astype(q.dtype)


def _chosen(cache: KVCache, slots: Array) -> Array:
    """Indices or booleans as a boolean for each slot."""
    if slots.dtype != bool:
        slots = (jnp.arange(cache.slots)[:, None] == slots.reshape(-1)).any(1)
    return _per_slot(slots, cache)


def _first_rows(cache: KVCache) -> Array:
    """Where each layer starts, `[slots, layers]`."""
    starts = jnp.arange(cache.layers or 1, dtype=np.int32) * cache.capacity
    return jnp.zeros_like(_totals(cache)) + starts


@jax.jit
def _reset(cache: KVCache, slots: Array) -> Any:
    return _truncate(cache, jnp.where(_chosen(cache, slots), np.int32(0), MAX_INDEX))


@jax.jit
def _truncate(cache: KVCache, lengths: Array) -> Any:
    totals = jnp.clip(lengths[:, None] if lengths.ndim == 1 else lengths, 0, _totals(cache))
    kept = jnp.minimum(totals, cache.capacity)
    # Zeroed here, once, rather than masked by every reader: a weight of 0 doesn't stop a NaN.
    zeros = jnp.zeros((cache.capacity, cache.head_dim), cache.dtype)
    segments = _by_layer(cache.lengths) - kept, jnp.zeros_like(kept), _first_rows(cache) + kept
    k, v = (_write(x, zeros, (None, None), *segments) for x in (cache.stored_k, cache.stored_v))
    return _next(cache, k, v, totals)


@jax.jit
def _copy_slot(cache: KVCache, source: Array, to: Array) -> Any:
    is_source = _per_slot(jnp.arange(cache.slots) == source, cache)
    to = (_chosen(cache, to) & ~is_source & is_source.any())[:, None]
    old = _totals(cache)
    totals = jnp.where(to, jnp.where(is_source[:, None], old, 0).sum(0, dtype=np.int32), old)
    # Where the old sequence was the longer, the source's zeros clear the rest of it.
    n = jnp.where(to, jnp.minimum(jnp.maximum(old, totals), cache.capacity), 0)
    segments = n, _first_rows(cache), _first_rows(cache)
    k, v = (
        _write(x, lax.dynamic_index_in_dim(_rows(x), source, keepdims=False), (None, 0), *segments)
        for x in (cache.stored_k, cache.stored_v)
    )
    return _next(cache, k, v, totals)

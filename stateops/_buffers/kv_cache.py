"""`KVCache`: the keys and values of a batch of sequences that grow at different rates."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from stateops._buffers import kv_rows
from stateops._core import bits
from stateops._core.arrays import as_array, describe, known_or_traced, require_alive
from stateops._core.checks import Indices
from stateops._core.indices import MAX_INDEX, DropMode, bounded_integers, check_mode, static_size
from stateops._core.tracing import broadcasting, is_known
from stateops._core.types import ArrayInput
from stateops._display.summary import Displayed, Gauge, Summary, is_array, named_leaves, peek
from stateops._ops.rows import placed_zeros, read_sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache(kv_rows.CacheRows, Displayed):
    """The keys and values of one sequence in each slot, for decoding. Make one with `create`.

    It is an immutable pytree: a method returns the next cache, in place inside a donated step and
    as a copy anywhere else. The slot is the first axis of every leaf.

    Attributes:
        stored_k: `[slots, heads, capacity, head_dim]`, or `[slots, heads, layers, capacity,
            head_dim]` if stacked. Rows past a slot's length are stale: read them through `k`.
        stored_v: The same for the values.
        lengths: The rows in each slot: int32 `[slots]`, or `[slots, layers]` if stacked.
        dropped: The rows at the end of each sequence that didn't fit, shaped like `lengths`.
        layers: The number of layers of a stacked cache, and otherwise `None`. It is static.

    Examples:
        >>> cache = so.KVCache.create(slots=2, capacity=8, heads=1, head_dim=4)
        >>> x, n = jnp.ones((2, 3, 1, 4)), jnp.array([3, 1])
        >>> cache = cache.append(x, x, n)
        >>> print(cache.lengths, cache.attend(x, n).shape)
        [3 1] (2, 3, 1, 4)
    """

    @classmethod
    def create(
        cls,
        slots: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.float32,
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
    def k(self) -> Array:
        """The keys as `[slots, capacity, heads, head_dim]`, zero past each slot's length.

        A stacked cache gives `[slots, layers, capacity, heads, head_dim]`. XLA may have to copy the
        cache to transpose it, which `attend` never does.
        """
        return self._view(self.stored_k)

    @property
    def v(self) -> Array:
        """The values, as `k` gives the keys."""
        return self._view(self.stored_v)

    def append(
        self,
        k: ArrayInput,
        v: ArrayInput,
        n: ArrayInput | None = None,
        *,
        layer: ArrayLike | None = None,
        mode: DropMode = None,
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
            kv_rows.room_rule(self.capacity)(lengths, np.broadcast_to(n, lengths.shape))
        return kv_rows.append(self, k, v, n, layer, checked=mode is None)

    def attend(
        self,
        q: ArrayInput,
        n: ArrayInput | None = None,
        *,
        layer: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> Array:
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
        if np.ndim(scale):
            raise ValueError(f"scale must be a scalar; got shape {np.shape(scale)}.")
        return kv_rows.attend(self, q, self._read_n(n, q.shape[1]), self._read_layer(layer), scale)

    def mask(
        self, queries: int, n: ArrayInput | None = None, *, layer: ArrayLike | None = None
    ) -> Array:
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
        return kv_rows.mask(self, self._read_n(n, queries), self._read_layer(layer), queries)

    def reset(self, slots: ArrayInput | None = None) -> Self:
        """Returns the cache with `slots` empty, and their `dropped` at 0.

        Only the counts change. What the slots held, NaN included, reaches no later result.

        Args:
            slots: An index, a vector of them, or a boolean for each slot. `None` means all.
        """
        self._check()
        return kv_rows.reset(self, self._read_slots(True if slots is None else slots, "slots"))

    def truncate(self, lengths: ArrayInput) -> Self:
        """Returns the cache as if only the first `lengths[i]` rows had been appended to slot `i`.

        Dropped rows count: they are the end of the sequence, and the first to go. To take back `r`
        rows, pass `jnp.maximum(cache.lengths + cache.dropped - r, 0)`. A shorter slot stays.

        Args:
            lengths: For each slot, or for all. A stacked cache also takes `[slots, layers]`.
        """
        self._check()
        shape = (
            self.lengths.shape
            if known_or_traced(lengths, "lengths")[0].ndim == 2
            else (self.slots,)
        )
        return kv_rows.truncate(
            self, bounded_integers(lengths, "lengths", shape, MAX_INDEX, "it counts rows")
        )

    def copy_slot(self, source: ArrayLike, to: ArrayInput) -> Self:
        """Returns the cache with the sequence in slot `source` also in the slots `to`.

        It reads the source through a temporary of one slot, so its cost follows the capacity.

        Args:
            source: The index of a slot. A traced one that is out of range copies nothing.
            to: An index, a vector of them, or a boolean for each slot.
        """
        self._check()
        source = bounded_integers(
            source, "source", (), self.slots - 1, f"there are {self.slots} slots"
        )
        return kv_rows.copy_slot(self, source, self._read_slots(to, "to"))

    def _summary(self) -> Summary:
        leaves = named_leaves(self)
        arrays = len(leaves) == 4 and all(is_array(x) for _, x in leaves)
        if not arrays or min(self.stored_k.ndim - 3, self.lengths.ndim) <= bool(self.layers):
            return Summary("KVCache", leaves)
        names = ["slots", "capacity", "heads", "head_dim", "dtype", *["layers"] * bool(self.layers)]
        facts, gauges = {name: getattr(self, name) for name in names}, []
        lengths, dropped = peek(self.lengths), peek(self.dropped)
        if lengths is not None and dropped is not None:
            if self.layers:
                lengths, dropped = lengths.max(-1), dropped.max(-1)
            facts["lengths"] = lengths.ravel().tolist()
            if dropped.any():
                facts["dropped"] = dropped.ravel().tolist()
            gauges = [
                Gauge(f"slot {', '.join(map(str, i))}", int(n), self.capacity, int(dropped[i]))
                for i, n in np.ndenumerate(lengths)
            ]
        return Summary("KVCache", leaves, facts, gauges, inline=0)

    def _view(self, stored: Array) -> Array:
        @broadcasting()
        def view(lengths: Array, x: Array) -> Array:
            held = jnp.arange(self.capacity, dtype=np.int32) < lengths[..., None]
            return jnp.where(
                held[..., None, None], jnp.moveaxis(x, -4 if self.layers else -3, -2), 0
            )

        require_alive(stored, "The KVCache")
        return bits.exactly(view, self.lengths)(stored)

    def _check(self) -> None:
        for name in ("stored_k", "stored_v", "lengths", "dropped"):
            require_alive(getattr(self, name), f"The KVCache's {name}")
        if self.lengths.ndim != (2 if self.layers else 1):
            raise ValueError(
                f"This KVCache has extra leading axes: its lengths are {describe(self.lengths)}. "
                "Use it under jax.vmap, or stack layers with KVCache.create(..., layers=)."
            )

    def _read_n(self, n: ArrayInput | None, rows: int) -> Indices:
        why = f"each slot is given {rows} rows"
        return bounded_integers(rows if n is None else n, "n", (self.slots,), rows, why)

    def _read_layer(self, layer: ArrayLike | None) -> Indices:
        if self.layers is None and layer is not None:
            raise ValueError("layer needs a stacked cache, from KVCache.create(..., layers=).")
        if self.layers is None:
            return np.int32(0)
        if layer is None:
            raise ValueError(f"This KVCache stacks {self.layers} layers. Say which, with layer=.")
        return bounded_integers(
            layer, "layer", (), self.layers - 1, f"there are {self.layers} layers"
        )

    def _read_slots(self, slots: ArrayInput, name: str) -> Indices:
        value, kind = known_or_traced(slots, name)
        if value.ndim > 1 or (kind is bool and value.shape not in ((), (self.slots,))):
            raise ValueError(
                f"{name} must be an index, a vector of them, or a boolean for each of the "
                f"{self.slots} slots; got shape {value.shape}."
            )
        if kind is bool:
            return value.astype(bool)
        return bounded_integers(slots, name, None, self.slots - 1, f"there are {self.slots} slots")


def _shardings(sharding: Any) -> tuple[Any, Any]:
    """The shardings of the stored rows and of the counts."""
    if sharding is None:
        return None, None
    sharding = read_sharding(sharding)
    if len(sharding.spec) > 2:
        raise ValueError(f"sharding is {sharding.spec}, but it has two axes: (slots, heads).")
    return sharding, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))

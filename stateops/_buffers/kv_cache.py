"""`KVCache`: the keys and values of a batch of sequences that grow at different rates."""

import dataclasses
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from stateops._buffers import quantized, slot_rows
from stateops._buffers.cache import Cache
from stateops._buffers.held import Held, read_window
from stateops._buffers.quantized import Stored
from stateops._buffers.sequences import MeshAxes, RowOperands, spec_of
from stateops._core import bits
from stateops._core.checks import Indices, Rule, Violation
from stateops._core.indices import static_size
from stateops._ops.rows import placed_zeros, read_sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache(Cache):
    """The keys and values of one sequence in each slot, for decoding. Make one with `create`.

    It is an immutable pytree: a method returns the next cache, in place inside a donated step and
    as a copy anywhere else. The slot is the first axis of every leaf.

    Attributes:
        stored_k: `[slots, heads, capacity, head_dim]`, or `[slots, heads, layers, capacity,
            head_dim]` if stacked. Rows past a slot's length mean nothing, so read `k`. With
            `storage`, it holds `codes` of that shape, and `scales` with a last axis of 1.
        stored_v: The same for the values.
        lengths: The rows appended to each slot: int32 `[slots]`, or `[slots, layers]` if stacked.
        dropped: The rows at the end of each sequence that didn't fit, shaped like `lengths`.
        layers: The number of layers of a stacked cache, and otherwise `None`. It is static.
        window: As given to `create`. It is static.
        forgotten: With a window, the rows at the start of each sequence that are no longer held,
            shaped like `lengths`. Otherwise it is `None`, and no part of the pytree.

    Examples:
        >>> cache = so.KVCache.create(slots=2, capacity=8, heads=1, head_dim=4)
        >>> x, n = jnp.ones((2, 3, 1, 4)), jnp.array([3, 1])
        >>> cache = cache.append(x, x, n)
        >>> print(cache.lengths, cache.attend(x, n).shape)
        [3 1] (2, 3, 1, 4)
    """

    stored_k: Stored
    stored_v: Stored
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
        dtype: DTypeLike = jnp.float32,
        *,
        value_dim: int | None = None,
        storage: DTypeLike | None = None,
        layers: int | None = None,
        window: int | None = None,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> "KVCache":
        """Returns an empty cache.

        Args:
            slots: The number of sequences.
            capacity: The most rows that a slot holds.
            heads: The number of key and value heads.
            head_dim: The size of a head.
            dtype: A floating dtype for the keys and values.
            value_dim: The size of a head of values. `None` means `head_dim`.
            storage: `int8` or a float8, to keep rows in that type, with a scale for each row and
                head. They are still given in `dtype`, and can't be differentiated.
            layers: Stacks this many layers in one cache, to be the carry of a `scan` over them.
                `append`, `attend` and `mask` then take a `layer`; the rest act on every layer.
            window: A query sees its own row and the `window - 1` before it, and a slot forgets the
                rest. It reuses its rows in a circle, so a sequence may outgrow the capacity. One
                call takes up to `capacity - window + 1` tokens.
            sharding: How to spread `(slots, heads)` over a mesh, such as `P("data", "model")`.
        """
        slots = static_size(slots, "slots", 1)
        heads = static_size(heads, "heads", 1)
        capacity = static_size(capacity, "capacity", 1)
        head_dim = static_size(head_dim, "head_dim", 1)
        stack = () if layers is None else (static_size(layers, "layers", 1),)
        value_dim = head_dim if value_dim is None else static_size(value_dim, "value_dim", 1)
        if window is not None:
            window = read_window(window, capacity)
        stored, by_slot = _shardings(sharding)

        def zeros(width: int, dtype: DTypeLike) -> Array:
            return placed_zeros((slots, heads, *stack, capacity, width), dtype, stored)

        def counts() -> Array:
            return placed_zeros((slots, *stack), np.int32, by_slot)

        k, v = (quantized.empty(zeros, width, dtype, storage) for width in (head_dim, value_dim))
        cache = KVCache(k, v, counts(), counts(), *stack)
        if window is None:
            return cache
        return WindowedKVCache(**vars(cache), forgotten=counts(), window=window)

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
        """The size of a head of keys."""
        return self.stored_k.shape[-1]

    @property
    def value_dim(self) -> int:
        """The size of a head of values."""
        return self.stored_v.shape[-1]

    def _keys(self) -> Stored:
        return self.stored_k

    def _head_spec(self) -> tuple[MeshAxes, MeshAxes]:
        codes, _ = quantized.parts(self.stored_k)
        slots, heads, *_ = spec_of(codes)
        return slots, heads

    def _room_rule(self) -> Rule:
        return Rule(_overflows)

    def _room(self, n: Array, layer: Array | None, most: int) -> Array:
        return jnp.minimum(n, self._space(layer))

    def _runs(self, start: Array, n: Array) -> tuple[Array, Array]:
        """The lengths and first rows of the runs, on a new last axis, of `n` positions."""
        if self.window is None:
            return n[..., None], start[..., None]
        row = start % self.capacity
        straight = jnp.minimum(n, self.capacity - row)
        return jnp.stack([straight, n - straight], -1), jnp.stack([row, 0 * row], -1)

    def _write(
        self, k: Array, v: Array, starts: Array, n: Array, layer: Array | None
    ) -> tuple[Self, Array]:
        fits = self._room(n, layer, k.shape[-3])
        counts, at = self._runs(self._held_at(layer).stop, fits)
        at += 0 if layer is None else layer * self.capacity
        reads = starts[:, None]
        if self.window is not None:
            reads = jnp.stack([starts, starts + counts[:, 0]], -1)
        slot_axis = 0 if k.ndim == 4 else None  # packed rows have none
        axes = slot_axis, 1

        def write(x: Array, rows: Array) -> Array:
            return slot_rows.write(_rows(x), rows, axes, counts, reads, at).reshape(x.shape)

        rows = quantized.encode(k, self.stored_k), quantized.encode(v, self.stored_v)
        return self._map(write, rows), fits

    def _release(self, kept: Held) -> Self:
        first, stop = self._held()
        start = kept.stop if first is None else jnp.maximum(kept.stop, first)
        return self._erased(*self._runs(start, stop - start))

    def _take(self, parents: Array, moves: Array, held: Held) -> Self:
        # A slot's other rows are zero up to here, so they can be copied with those that it holds.
        own, theirs = (jnp.minimum(x.stop, self.capacity) for x in (self._held(), held))
        n = jnp.where(moves[:, None], theirs, 0)
        taken = self._map(lambda x: slot_rows.take(_rows(x), parents, n).reshape(x.shape))
        return taken._erased(jnp.maximum(own - theirs, 0)[..., None], theirs[..., None])

    def _erased(self, n: Array, starts: Array) -> Self:
        return self._map(lambda x: slot_rows.erase(_rows(x), n, starts).reshape(x.shape))

    def _map(self, fun: Callable[..., Array], *others: tuple[Stored, Stored]) -> Self:
        k, v = jax.tree.map(fun, (self.stored_k, self.stored_v), *others)
        return dataclasses.replace(self, stored_k=k, stored_v=v)

    def _operands(self) -> RowOperands:
        k, k_scales = quantized.parts(jax.tree.map(_rows, self.stored_k))
        v, v_scales = quantized.parts(jax.tree.map(_rows, self.stored_v))
        return RowOperands(k=k, v=v, k_scales=k_scales, v_scales=v_scales, table=None)

    def _in_order(self, values: bool) -> Stored:
        def move(x: Array) -> Array:
            if not self.layers:
                x = x[:, :, None]
            return jnp.moveaxis(x, 1, 3)

        return jax.tree.map(bits.exactly(move), self.stored_v if values else self.stored_k)


# A type of its own, so that other caches keep the leaves that their checkpoints and exports have.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WindowedKVCache(KVCache):
    """What `KVCache.create` returns for a `window`."""

    forgotten: Array = dataclasses.field()
    window: int = dataclasses.field(metadata={"static": True})


def _rows(stored: Array) -> Array:
    """`[slots, heads, layers * capacity, width]`."""
    return stored.reshape(*stored.shape[:2], -1, stored.shape[-1])


def _overflows(xp: ModuleType, lengths: Indices, n: Indices, fits: Indices) -> Iterator[Violation]:
    yield Violation(
        n > fits,
        "Slot {i} of the KVCache holds {length} rows and has no room for {n} more. Reset or "
        'truncate it, raise the capacity, or pass mode="drop" to count such rows in `dropped`.',
        {"length": lengths, "n": n},
    )


def _shardings(
    sharding: NamedSharding | PartitionSpec | None,
) -> tuple[NamedSharding | None, NamedSharding | None]:
    """The shardings of the stored rows and of the counts."""
    if sharding is None:
        return None, None
    sharding = read_sharding(sharding)
    if len(sharding.spec) > 2:
        raise ValueError(f"sharding is {sharding.spec}, but it has two axes: (slots, heads).")
    return sharding, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))

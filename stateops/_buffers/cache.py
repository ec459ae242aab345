"""The methods that `KVCache` and `PagedKVCache` share, and the checks of their arguments."""

import abc
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stateops._buffers import held, padding, quantized, reads, sequences
from stateops._core import bits
from stateops._core.arrays import (
    as_array,
    broadcasts_to,
    describe,
    known_or_traced,
    require_fields_alive,
)
from stateops._core.checks import Indices, Rule, Violation, are_known, check
from stateops._core.indices import (
    MAX_INDEX,
    DropMode,
    bounded_integers,
    check_mode,
    check_option,
    in_range,
    static_size,
)
from stateops._core.tracing import broadcasting, is_known
from stateops._core.types import ArrayInput, Shape
from stateops._display.summary import Displayed, Gauge, Summary, is_array, named_leaves, peek
from stateops._ops.attention.case import Options
from stateops._ops.attention.registry import BACKENDS

_SCORE_AXES = "[slots, q_heads, T, capacity]"


class Cache(sequences.Rows, Displayed):
    """The keys and values of one sequence in each slot."""

    @property
    @abc.abstractmethod
    def heads(self) -> int:
        """The number of key and value heads."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which keys and values are given."""
        return self._keys().dtype

    @property
    def storage(self) -> np.dtype | None:
        """The dtype in which they are quantised, or `None` if they are kept as given."""
        codes, scales = quantized.parts(self._keys())
        return None if scales is None else codes.dtype

    @property
    def k(self) -> Array:
        """The keys as `[slots, capacity, heads, head_dim]`, zero past each slot's length.

        With a window, position `p` is at index `p % capacity`, and zero once it is forgotten.
        A stacked cache gives `[slots, layers, capacity, heads, head_dim]`. XLA may have to copy the
        cache to transpose it, which `attend` avoids.
        """
        return self._view(values=False)

    @property
    def v(self) -> Array:
        """The values, as `k` gives the keys."""
        return self._view(values=True)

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
            k: Keys in the cache's dtype: padded, `[slots, T, heads, head_dim]`, or packed,
                `[tokens, heads, head_dim]`. Packed rows stand in the order of the slots, and any
                rows after the last slot's are padding.
            v: Values, the same but for a last axis of `value_dim`.
            n: From 0 to `T`, for each slot or for all. `None` means `T`. Packed rows need it.
            layer: For a stacked cache, which layer. It may be traced.
            mode: A slot that lacks room keeps what it has, and counts the rest in `dropped`. With
                `None`, that raises if the counts are known, and `checkify` reports it if not.

        Raises:
            IndexError: A known `n` or `layer` is out of range, or a slot is known to lack room.
        """
        self._check()
        check_mode(mode)
        k, v = as_array(k, "k", self.dtype), as_array(v, "v", self.dtype)
        self._check_rows(k, v)
        n = self._read_counts(n, k)
        layer = self._read_layer(layer)
        if mode is None and _all_known(self, n, layer):
            with jax.ensure_compile_time_eval():
                counts = sequences.room(self, n, layer, k.shape[-3])
            sequences.require_room(self, *map(np.array, counts))
        result = sequences.append(self, k, v, n, layer, checked=mode is None)
        padding.note_append(self.lengths, result.lengths, k, n, layer)
        return result

    def attend(
        self,
        q: ArrayInput,
        n: ArrayInput | None = None,
        *,
        layer: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        causal: bool = True,
        window: ArrayLike | None = None,
        soft_cap: float | None = None,
        sinks: ArrayInput | None = None,
        bias: ArrayInput | None = None,
        mask: ArrayInput | None = None,
        implementation: str | None = None,
    ) -> Array:
        """Attention over the rows of each slot, with no copy of the cache.

        Query `t` of slot `i` belongs to the `t`th of the last `n[i]` rows, and sees that row and
        all before it. Scores and sums are computed in float32 or wider. Only
        `implementation="cudnn"` works on a copy.

        Args:
            q: Queries, `[slots, T, q_heads, head_dim]`, or packed as for `append`. `q_heads` is a
                multiple of the cache's heads, and each run of `q_heads // heads` shares one.
            n: As given to `append`.
            layer: For a stacked cache, which layer. It may be traced.
            scale: The factor for the scores. `None` means `head_dim ** -0.5`.
            causal: If false, as in cross-attention, every query sees all the rows of its slot.
            window: A query sees its own row and the `window - 1` before it. It may be traced.
                A cache with a window uses the smaller of the two.
            soft_cap: Makes each score `soft_cap * tanh(score / soft_cap)`, before the bias.
            sinks: A logit for each query head, which joins the softmax and has no value.
            bias: Is added to the scores. It broadcasts to `[slots, q_heads, T, capacity]`, where
                for packed queries `T` counts all the tokens. With a window, the column of
                position `p` is `p % capacity`.
            mask: Booleans that broadcast as `bias` does. A query sees only rows that are true.
            implementation: `None` takes `"native"` where it fits, and otherwise `"blocks"`. The
                others are `"xla"`, on a GPU `"mosaic_gpu"` and `"cudnn"`, and on a TPU
                `"ragged_paged"`.

        Returns:
            An array like `q`, with a last axis of `value_dim`. It is zero for padding and for a
            query that sees nothing, and NaN for one that needs a row that was dropped, forgotten or
            never appended.

        Raises:
            IndexError: A query is known to need a row that the cache has forgotten.
        """
        self._check()
        q = self._read_queries(q)
        if scale is None:
            scale = self.head_dim**-0.5
        if np.ndim(scale):
            raise ValueError(f"scale must be a scalar; got shape {np.shape(scale)}.")
        check_option(implementation, "implementation", (None, *BACKENDS.names))
        tokens, q_heads = q.shape[-3:-1]
        scores = self.slots, q_heads, tokens, self.capacity
        size = self._read_window(window, causal)
        scoring = sequences.Scoring(
            scale=scale,
            window=size,
            sinks=_read_sinks(sinks, q_heads),
            bias=_read_bias(bias, scores),
            mask=_read_mask(mask, scores),
        )
        static_window = None
        if size is not None and isinstance(window, int | None):
            static_window = int(size)
        options = Options(
            capacity=self.capacity,
            value_dim=self.value_dim,
            causal=bool(causal),
            window=static_window,
            soft_cap=_read_soft_cap(soft_cap),
            implementation=implementation,
        )
        layer = self._read_layer(layer)
        if n is None and causal and q.ndim == 4:
            padding.require_none(self.lengths, q.shape[1], layer)
        n = self._read_counts(n, q)
        if self.window is not None and _all_known(self, n, layer, size):
            with jax.ensure_compile_time_eval():
                counts = sequences.remembered(self, n, layer, size)
            Rule(held.forgets)(*map(np.array, counts))
        result = sequences.attend(self, q, n, layer, scoring, options)
        reads.note(self, result)
        return result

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
            them. A query sees nothing if it is padding or a row that it needs isn't held.
        """
        self._check()
        queries = static_size(queries, "queries")
        layer = self._read_layer(layer)
        if n is None:
            padding.require_none(self.lengths, queries, layer)
        return self._mask(queries, n, layer, None)

    def reset(self, slots: ArrayInput | None = None) -> Self:
        """Returns the cache with `slots` empty, and their `dropped` at 0.

        Their rows are erased, except those that another slot shares.

        Args:
            slots: An index, a vector of them, or a boolean for each slot. `None` means all.
        """
        self._check()
        chosen = self._read_slots(True if slots is None else slots, "slots")
        return self._changed(sequences.reset, chosen)

    def truncate(self, lengths: ArrayInput) -> Self:
        """Returns the cache as if only the first `lengths[i]` rows had been appended to slot `i`.

        Dropped rows count: they are the end of the sequence, and the first to go. To take back `r`
        rows, pass `jnp.maximum(cache.lengths + cache.dropped - r, 0)`. A shorter slot stays.
        The rows that go are erased. With a window, the rows of the last `append` can always be
        taken back; after more, later queries may need forgotten rows.

        Args:
            lengths: For each slot, or for all. A stacked cache also takes `[slots, layers]`.
        """
        self._check()
        given, _ = known_or_traced(lengths, "lengths")
        shape = self.lengths.shape if given.ndim == 2 else (self.slots,)
        most = bounded_integers(lengths, "lengths", shape, MAX_INDEX, "it counts rows")
        return self._changed(sequences.truncate, most)

    def copy_slot(self, source: ArrayLike, to: ArrayInput) -> Self:
        """Returns the cache with the sequence in slot `source` also in the slots `to`.

        A dense cache copies the rows that the source holds, and a paged one shares its pages.

        Args:
            source: The index of a slot. A traced one that is out of range copies nothing.
            to: An index, a vector of them, or a boolean for each slot.
        """
        self._check()
        source = self._read_slot_indices(source, "source", ())
        return self._changed(sequences.copy_slot, source, self._read_slots(to, "to"))

    def reorder(self, parents: ArrayInput) -> Self:
        """Returns the cache in which slot `i` has the sequence of slot `parents[i]`, for beams.

        A dense cache copies the rows of the slots that change, and a paged one shares pages.

        Args:
            parents: An index for each slot. A slot whose traced index is out of range stays.
        """
        self._check()
        parents = self._read_slot_indices(parents, "parents", (self.slots,))
        return self._changed(sequences.reorder, parents.reshape(-1))

    def _mask(
        self, queries: int, n: ArrayInput | None, layer: Indices | None, window: ArrayLike | None
    ) -> Array:
        size = self._read_window(window, True)
        return sequences.mask(self, self._read_n(n, queries), layer, size, queries)

    def _changed(self, method: Callable[..., Self], *args: Indices) -> Self:
        """`method(self, *args)`, for one that erases or overwrites rows."""

        def change(cache: Self) -> Self:
            result = method(cache, *args)
            padding.carry_over(self.lengths, result.lengths)
            return result

        return reads.changed(self, change)

    @abc.abstractmethod
    def _keys(self) -> quantized.Stored:
        """The array that holds the keys."""

    def _summary(self) -> Summary:
        name = type(self).__name__
        leaves = named_leaves(self)
        if not self._has_its_axes():
            return Summary(name, leaves)
        names = ["slots", "capacity", "heads", "head_dim", "dtype", "storage", "layers", "window"]
        if self.value_dim != self.head_dim:
            names.insert(4, "value_dim")
        facts = {x: getattr(self, x) for x in names if getattr(self, x) is not None}
        gauges = []
        lengths, dropped = peek(self.lengths), peek(self.dropped)
        if lengths is not None and dropped is not None:
            forgotten = peek(self.forgotten) if self.window else None
            rows = lengths if forgotten is None else lengths - forgotten
            if self.layers:
                lengths, dropped, rows = lengths.max(-1), dropped.max(-1), rows.max(-1)
            facts["lengths"] = lengths.ravel().tolist()
            if dropped.any():
                facts["dropped"] = dropped.ravel().tolist()
            for i, n in np.ndenumerate(rows):
                label = f"slot {', '.join(map(str, i))}"
                gauges.append(Gauge(label, int(n), self.capacity, int(dropped[i])))
        return Summary(name, leaves, facts, gauges, inline=0)

    def _has_its_axes(self) -> bool:
        """Whether the fields are arrays of a cache's rank: `jax.tree.map` can put anything in."""
        if not all(map(is_array, jax.tree.leaves(self, is_leaf=lambda x: x is None))):
            return False
        axes = self._count_axes
        return self.lengths.ndim >= axes and len(self._keys().shape) >= axes + 3

    @property
    def _count_axes(self) -> int:
        """The rank of `lengths`, unless a transformation has added leading axes."""
        return 2 if self.layers else 1

    @broadcasting()
    def _view(self, values: bool) -> Array:
        def masked(mask: Array, x: Array) -> Array:
            return jnp.where(mask[..., None, None], x, 0)

        def view(cache: Self) -> Array:
            if cache.lengths.ndim > self._count_axes:
                return jax.vmap(view)(cache)
            rows = quantized.decode(cache._in_order(values))
            positions = held.Held(cache.forgotten, cache.lengths).by_column(self.capacity)
            is_held = positions < cache.lengths[..., None]
            if not self.layers:
                rows = rows[:, 0]
            return bits.exactly(masked, is_held)(rows)

        require_fields_alive(self)
        return view(self)

    def _check(self) -> None:
        require_fields_alive(self)
        name = type(self).__name__
        if not hasattr(self.lengths, "ndim"):
            raise TypeError(f"The fields of this {name} aren't arrays. Make it with {name}.create.")
        if self.lengths.ndim != self._count_axes:
            raise ValueError(
                f"This {name} has extra leading axes: its lengths are {describe(self.lengths)}. "
                f"Use it under jax.vmap, or stack layers with {name}.create(..., layers=)."
            )

    def _check_rows(self, k: Array, v: Array) -> None:
        tokens = k.shape[:1] if k.ndim == 3 else (self.slots, *k.shape[1:2])
        for name, x, width in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            if x.shape != (*tokens, self.heads, width):
                last_axis = "head_dim" if width == self.head_dim else "value_dim"
                row = f"heads={self.heads}, {last_axis}={width}"
                raise ValueError(
                    f"{name} is {describe(x)}, but it must be [slots={self.slots}, T, {row}] or, "
                    f"packed, [tokens, {row}]. k and v need the same tokens."
                )
            if x.dtype != self.dtype:
                raise TypeError(
                    f"{name} is {describe(x)}, but the cache holds {self.dtype}. "
                    "Cast it with .astype(cache.dtype)."
                )

    def _read_queries(self, q: ArrayInput) -> Array:
        q = as_array(q, "q", self.dtype)
        fits = q.ndim == 3 or (q.ndim == 4 and len(q) == self.slots)
        if not fits or q.shape[-1] != self.head_dim or q.shape[-2] % self.heads:
            row = f"a multiple of heads={self.heads}, head_dim={self.head_dim}"
            raise ValueError(
                f"q is {describe(q)}, but it must be [slots={self.slots}, T, {row}] or, packed, "
                f"[tokens, {row}]."
            )
        if not jnp.issubdtype(q.dtype, jnp.floating):
            raise TypeError(f"q is {describe(q)}, but it must have a floating dtype.")
        return q

    def _read_counts(self, n: ArrayInput | None, rows: Array) -> Indices:
        """`n` for padded or packed `rows`."""
        if rows.ndim == 4:
            return self._read_n(n, rows.shape[1])
        if n is None:
            raise ValueError(
                f"Rows of {describe(rows)} are packed, and need n, a count for each slot. Padded "
                f"ones are [slots={self.slots}, T, heads={rows.shape[1]}, "
                f"head_dim={rows.shape[2]}]."
            )
        n = bounded_integers(n, "n", (self.slots,), len(rows), f"{len(rows)} rows are given")
        return check(Rule(_too_many, (self.slots, len(rows))), n)[0]

    def _read_n(self, n: ArrayInput | None, rows: int) -> Indices:
        why = f"each slot is given {rows} rows"
        return bounded_integers(rows if n is None else n, "n", (self.slots,), rows, why)

    def _read_window(self, window: ArrayLike | None, causal: bool) -> Indices | None:
        """The smaller of `window` and the cache's own."""
        if self.window is None:
            return read_window(window, causal)
        if not causal:
            raise ValueError(
                f"causal=False shows a query every row, but this cache has a window of "
                f"{self.window}, and forgets. Create one without a window."
            )
        size = read_window(self.window if window is None else window, causal)
        xp: ModuleType = np if are_known(size) else jnp
        return xp.minimum(size, np.int32(self.window))

    def _read_layer(self, layer: ArrayLike | None) -> Indices | None:
        name = type(self).__name__
        if self.layers is None and layer is not None:
            raise ValueError(f"layer needs a stacked cache, from {name}.create(..., layers=).")
        if self.layers is None:
            return None
        if layer is None:
            raise ValueError(f"This {name} stacks {self.layers} layers. Say which, with layer=.")
        why = f"there are {self.layers} layers"
        return bounded_integers(layer, "layer", (), self.layers - 1, why)

    def _read_slots(self, slots: ArrayInput, name: str) -> Indices:
        value, kind = known_or_traced(slots, name)
        if value.ndim > 1 or (kind is bool and value.shape not in ((), (self.slots,))):
            raise ValueError(
                f"{name} must be an index, a vector of them, or a boolean for each of the "
                f"{self.slots} slots; got shape {value.shape}."
            )
        if kind is bool:
            return value.astype(bool)
        return self._read_slot_indices(slots, name, None)

    def _read_slot_indices(self, indices: ArrayInput, name: str, shape: Shape | None) -> Indices:
        why = f"there are {self.slots} slots"
        return bounded_integers(indices, name, shape, self.slots - 1, why)


def _all_known(*trees: object) -> bool:
    return all(map(is_known, jax.tree.leaves(trees)))


def _too_many(xp: ModuleType, slots: int, tokens: int, n: Indices) -> Iterator[Violation]:
    total = xp.asarray(xp.broadcast_to(n, (slots,)).sum())
    message = f"n adds up to {{total}} rows, but only {tokens} packed rows are given."
    yield Violation(total > tokens, message, {"total": total})


def read_window(window: ArrayLike | None, causal: bool) -> Indices | None:
    """`window`, which must be at least 1 and is for causal attention only."""
    if window is None:
        return None
    if not causal:
        raise ValueError("window needs causal=True, which gives a query its row. Use a mask.")
    why = "a query sees its own row"
    size = bounded_integers(window, "window", (), MAX_INDEX, why)
    return check(in_range("window", 1, MAX_INDEX, why), size)[0]


def _read_soft_cap(soft_cap: float | None) -> float | None:
    if soft_cap is None:
        return None
    if isinstance(soft_cap, jax.core.Tracer):
        raise TypeError("soft_cap is static, so it can't be traced. Pass a Python number.")
    if not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, or None; got {soft_cap}.")
    return float(soft_cap)


def _read_sinks(sinks: ArrayInput | None, q_heads: int) -> Array | None:
    if sinks is None:
        return None
    sinks = as_array(sinks, "sinks")
    _require_broadcast(sinks, "sinks", (q_heads,), "[q_heads]")
    return jnp.broadcast_to(sinks, (q_heads,))


def _read_bias(bias: ArrayInput | None, scores: Shape) -> Array | None:
    if bias is None:
        return None
    bias = as_array(bias, "bias")
    if bias.dtype == bool:
        raise TypeError("bias is added to the scores, but holds booleans. Pass it as mask.")
    _require_broadcast(bias, "bias", scores, _SCORE_AXES)
    return bias


def _read_mask(mask: ArrayInput | None, scores: Shape) -> Array | None:
    if mask is None:
        return None
    mask = as_array(mask, "mask")
    if mask.dtype != bool:
        raise TypeError(
            f"mask is {describe(mask)}, but it must hold booleans. To add it, use bias."
        )
    _require_broadcast(mask, "mask", scores, _SCORE_AXES)
    return mask


def _require_broadcast(x: Array, name: str, shape: Shape, axes: str) -> None:
    if not broadcasts_to(x, shape):
        raise ValueError(f"{name} is {describe(x)}, but must broadcast to {axes} = {list(shape)}.")

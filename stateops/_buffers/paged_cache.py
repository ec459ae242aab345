"""`PagedKVCache`: a cache whose slots take their rows from one pool, and can share them."""

import dataclasses
from collections.abc import Iterator
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from stateops._buffers import quantized
from stateops._buffers.cache import Cache
from stateops._buffers.held import Held, read_window
from stateops._buffers.page_table import PageTable, Plan, Unused, split
from stateops._buffers.quantized import Stored
from stateops._buffers.sequences import MeshAxes, RowOperands, at_layer, spec_of
from stateops._core import bits
from stateops._core.arrays import ceil_div
from stateops._core.checks import Indices, Rule, Violation
from stateops._core.indices import static_size
from stateops._display.summary import Gauge, Summary, peek
from stateops._ops.copy_within import copy_within
from stateops._ops.rows import copy_rows, placed_zeros, read_sharding, row_sharding, zero_rows
from stateops._xla.ordering import finished

_STATIC = {"static": True}
_MOST_SHOWN = 1 << 18  # entries of the page table to fetch from a device


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PagedKVCache(Cache):
    """A `KVCache` whose slots take pages of rows from one pool. Make one with `create`.

    It has the methods and results of `KVCache`. `append` takes pages as it needs them, `reset` and
    `truncate` give them back, and `copy_slot` and `reorder` share them, all inside the step.

    Attributes:
        stored: `[pages, page_size, 2 * heads, width]`, with the keys at the even heads and the
            values at the odd ones. `width` is the larger of `head_dim` and `value_dim`. With
            `storage`, it holds `codes` of that shape, and `scales` with a last axis of 1.
        table: The pages of each slot, in order: int32 `[slots, ceil(capacity / page_size)]`.
            Entries after those that a slot's length needs are stale. With a window it has one more
            entry, and the pages go round it.
        references: How many slots hold each page: int32 `[pages]`.
        free: The pages that none holds, in the first `free_count` of `[pages]` entries.
        free_count: Their number.
        lengths: The rows appended to each slot: int32 `[slots]`.
        dropped: The rows at the end of each sequence that didn't fit, shaped like `lengths`.
        capacity: The most rows that a slot holds. It is static, like those below.
        head_dim: The size of a head of keys.
        value_dim: The size of a head of values.
        layers: The number of layers of a stacked cache, and otherwise `None`. It adds an axis to
            each array: after the slots where there are any, and otherwise first.
        window: As given to `create`.
        forgotten: As in `KVCache`.

    Examples:
        >>> cache = so.PagedKVCache.create(2, 64, heads=1, head_dim=4, pages=4, page_size=8)
        >>> x = jnp.ones((10, 1, 4))  # packed rows
        >>> cache = cache.append(x, x, [10, 0]).copy_slot(0, 1)
        >>> print(cache.lengths, cache.free_pages)
        [10 10] 2
    """

    stored: Stored
    table: Array
    references: Array
    free: Array
    free_count: Array
    lengths: Array
    dropped: Array
    capacity: int = dataclasses.field(metadata=_STATIC)
    head_dim: int = dataclasses.field(metadata=_STATIC)
    value_dim: int = dataclasses.field(metadata=_STATIC)
    layers: int | None = dataclasses.field(default=None, metadata=_STATIC)

    @classmethod
    def create(
        cls,
        slots: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.float32,
        *,
        pages: int | None = None,
        page_size: int = 16,
        value_dim: int | None = None,
        storage: DTypeLike | None = None,
        layers: int | None = None,
        window: int | None = None,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> "PagedKVCache":
        """Returns an empty cache.

        Args:
            slots: The number of sequences.
            capacity: The most rows that a slot holds.
            heads: The number of key and value heads.
            head_dim: The size of a head.
            dtype: A floating dtype for the keys and values.
            pages: The pages in the pool of each layer. `None` means enough to fill every slot.
            page_size: The rows in a page.
            value_dim: As for `KVCache.create`.
            storage: As for `KVCache.create`.
            layers: As for `KVCache.create`.
            window: As for `KVCache.create`. An `append` gives back the pages that lie behind the
                window of its first token.
            sharding: How to spread `(slots, heads)` over a mesh. All the slots share the pool, so
                only the heads can be split: `P(None, "model")`.
        """
        slots = static_size(slots, "slots", 1)
        capacity = static_size(capacity, "capacity", 1)
        heads = static_size(heads, "heads", 1)
        head_dim = static_size(head_dim, "head_dim", 1)
        value_dim = head_dim if value_dim is None else static_size(value_dim, "value_dim", 1)
        page_size = static_size(page_size, "page_size", 1)
        entries = ceil_div(capacity, page_size)
        if window is not None:
            window = read_window(window, capacity)
            entries += 1  # rows may start mid-page
        pages = slots * entries if pages is None else static_size(pages, "pages", 1)
        stack = () if layers is None else (static_size(layers, "layers", 1),)
        static_size((layers or 1) * pages * page_size, "layers * pages * page_size")
        by_head, everywhere = _shardings(sharding, len(stack), heads)

        def zeros(width: int, dtype: DTypeLike) -> Array:
            return placed_zeros((*stack, pages, page_size, 2 * heads, width), dtype, by_head)

        def counts(*shape: int) -> Array:
            return placed_zeros(shape, np.int32, everywhere)

        last_first = np.broadcast_to(np.arange(pages, dtype=np.int32)[::-1], (*stack, pages))
        cache = PagedKVCache(
            stored=quantized.empty(zeros, max(head_dim, value_dim), dtype, storage),
            table=counts(slots, *stack, entries),
            references=counts(*stack, pages),
            free=counts(*stack, pages) + last_first,
            free_count=counts(*stack) + np.int32(pages),
            lengths=counts(slots, *stack),
            dropped=counts(slots, *stack),
            capacity=capacity,
            head_dim=head_dim,
            value_dim=value_dim,
            layers=stack[0] if stack else None,
        )
        if window is None:
            return cache
        return WindowedPagedKVCache(**vars(cache), forgotten=counts(slots, *stack), window=window)

    @property
    def heads(self) -> int:
        """The number of key and value heads."""
        return self.stored.shape[-2] // 2

    @property
    def pages(self) -> int:
        """The number of pages in the pool of each layer."""
        return self.stored.shape[-4]

    @property
    def page_size(self) -> int:
        """The rows in a page."""
        return self.stored.shape[-3]

    @property
    def free_pages(self) -> Array:
        """The number of pages that no slot holds, in the layer with the fewest.

        A slot needs at most `ceil(n / page_size) + 1` of them for `n` more rows, and an empty slot
        one fewer. The result is a copy, which no step deletes.
        """
        if self.layers:
            return self.free_count.min(-1)
        return jnp.copy(self.free_count)

    def _keys(self) -> Stored:
        return self.stored

    def _head_spec(self) -> tuple[MeshAxes, MeshAxes]:
        codes, _ = quantized.parts(self.stored)
        return None, spec_of(codes)[-2]

    def _room_rule(self) -> Rule:
        return Rule(_overflows, (None if self.window else self.capacity,))

    def _page_table(self) -> PageTable:
        layers = self.layers or 1
        references, free = (x.reshape(layers, -1) for x in (self.references, self.free))
        table = self.table.reshape(self.slots, layers, -1)
        return PageTable(table, references, free, self.free_count.reshape(layers), self.page_size)

    def _with(self, pages: PageTable) -> Self:
        names = "table", "references", "free", "free_count"
        fields = {name: getattr(pages, name).reshape(getattr(self, name).shape) for name in names}
        return dataclasses.replace(self, **fields)

    def _plan(self, n: Array, layer: Array | None, most: int) -> tuple[Array, Held, Plan]:
        """A valid layer, what it holds, and the plan for `n` more rows."""
        held = self._held_at(layer)
        n = jnp.minimum(n, self._space(layer))
        valid = self._valid(layer)
        return valid, held, self._page_table().plan(valid, held, n, most)

    def _valid(self, layer: Array | None) -> Array:
        if layer is None:
            return jnp.int32(0)
        return jnp.clip(layer, 0, (self.layers or 1) - 1)

    def _forget(self, n: Array, layer: Array | None) -> tuple[Self, Unused]:
        """Gives back the pages behind the window, in the slots that are about to get `n` rows."""
        assert isinstance(self, WindowedPagedKVCache)
        before = self._held_at(layer)
        size = self.page_size
        behind = jnp.where(n > 0, before.needed(self.window) // size * size, 0)
        after = before._replace(first=jnp.maximum(at_layer(self, self.forgotten, layer), behind))
        pages, unused = self._page_table().forget(self._valid(layer), before, after)
        is_layer = np.arange(self.layers or 1, dtype=np.int32) == self._valid(layer)
        behind = jnp.where(is_layer, behind[:, None], 0).reshape(self.lengths.shape)
        forgotten = jnp.maximum(self.forgotten, behind)
        return dataclasses.replace(self._with(pages), forgotten=forgotten), unused

    def _room(self, n: Array, layer: Array | None, most: int) -> Array:
        cache = self
        if self.window is not None:
            cache, _ = self._forget(n, layer)
        _, _, plan = cache._plan(n, layer, most)
        return plan.fits

    def _write(
        self, k: Array, v: Array, starts: Array, n: Array, layer: Array | None
    ) -> tuple[Self, Array]:
        if not k.size:
            return self, 0 * n
        size = self.page_size
        *_, heads, width = self.stored.shape
        # The new rows follow from the last layer's attention, whose reads must precede any write.
        waiting, k = finished((n, k))
        if jax.typeof(waiting) == jax.typeof(n):  # in `shard_map`, the table mustn't start to vary
            n = waiting
        if self.window is not None:
            self, unused = self._forget(n, layer)
            self = self._erased(unused._replace(pages=jnp.where(waiting.any(), unused.pages, -1)))
        layer, held, plan = self._plan(n, layer, k.shape[-3])
        slots, entries = (np.arange(count, dtype=np.int32) for count in plan.pages.shape)
        if k.ndim == 4:
            starts = jnp.asarray(slots * k.shape[1])

        def interleave(*arrays: Array) -> Array:
            padded = [
                jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) for x in arrays
            ]
            rows = jnp.stack([x.reshape(-1, *x.shape[-2:]) for x in padded], 2)
            return rows.reshape(-1, heads, width)

        def first_row(page: Array) -> Array:
            return (layer * self.pages + page) * size

        _, within = split(held.stop, size)  # where in its page a slot's first new row goes
        targets = first_row(plan.pages)

        # A last page that is shared is first copied, as far as it is filled.
        copied = jnp.where(plan.copied & (waiting > 0), within, 0)
        shared = copied, first_row(plan.last), targets[:, 0]
        pool = jax.tree.map(lambda x: copy_within(x, *shared, size), self._flat(2))

        # Each page gets one segment of the new rows: those from `low` to `high`.
        span = within[:, None], (within + plan.fits)[:, None]
        low, high = (jnp.clip(i * size, *span) for i in (entries, entries + 1))
        counts = high - low
        sources = (starts - within)[:, None] + low
        destinations = targets + low - entries * size
        rows = quantized.encode(bits.exactly(interleave)(k, v), self.stored)
        pool = copy_rows(rows, pool, counts.ravel(), sources.ravel(), destinations.ravel())
        pages = self._page_table().allocate(layer, held, plan)
        return self._with(pages)._with_pool(pool), plan.fits

    def _flat(self, inner: int) -> Stored:
        """The pool with all but its last `inner` axes merged."""
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[-inner:]), self.stored)

    def _release(self, kept: Held) -> Self:
        pages, unused = self._page_table().release(self._held(), kept)
        return self._with(pages)._erased(unused)

    def _take(self, parents: Array, moves: Array, held: Held) -> Self:
        pages, unused = self._page_table().take(parents, moves, self._held(), held)
        return self._with(pages)._erased(unused)

    def _erased(self, unused: Unused) -> Self:
        n = jnp.where(unused.pages < 0, 0, self.page_size - unused.first)
        pool = self._flat(2)
        starts = unused.pages * self.page_size + unused.first
        zeros = jax.tree.map(lambda x: zero_rows(self.page_size, x), pool)
        return self._with_pool(copy_rows(zeros, pool, n, 0 * n, starts))

    def _with_pool(self, pool: Stored) -> Self:
        stored = jax.tree.map(lambda x, like: x.reshape(like.shape), pool, self.stored)
        return dataclasses.replace(self, stored=stored)

    def _operands(self) -> RowOperands:
        k, scales = quantized.parts(self._flat(3))
        table = self._page_table().table
        return RowOperands(k=k, v=None, k_scales=scales, v_scales=None, table=table)

    def _in_order(self, values: bool) -> Stored:
        table = self._page_table().table
        table += np.arange(table.shape[1], dtype=np.int32)[:, None] * self.pages

        def by_page(table: Array, x: Array) -> Array:
            x = x.at[table].get(mode="clip", out_sharding=row_sharding(3, x))
            return half(x.reshape(*table.shape[:2], -1, *x.shape[-2:])[:, :, : self.capacity])

        def by_row(rows: Array, x: Array) -> Array:
            return half(x.at[rows].get(mode="clip", out_sharding=row_sharding(3, x)))

        def half(x: Array) -> Array:
            x = x.reshape(*x.shape[:3], self.heads, 2, -1)
            if values:
                return x[..., 1, : self.value_dim]
            return x[..., 0, : self.head_dim]

        if self.window is None:
            return jax.tree.map(bits.exactly(by_page, table), self._flat(3))
        page, within = split(self._held().by_column(self.capacity), self.page_size)
        rows = jnp.take_along_axis(table, page % table.shape[2], 2) * self.page_size + within
        return jax.tree.map(bits.exactly(by_row, rows), self._flat(2))

    def _summary(self) -> Summary:
        summary = super()._summary()
        if not summary.facts:
            return summary
        facts = summary.facts | {"pages": self.pages, "page_size": self.page_size}
        table, references = peek(self.table, _MOST_SHOWN), peek(self.references, _MOST_SHOWN)
        if table is None or references is None or len(summary.gauges) != len(table):
            return dataclasses.replace(summary, facts=facts)
        if self.layers:  # of a stack, the first layer is shown
            table, references = table[:, 0], references[0]
        lengths = np.array(self.lengths).reshape(self.slots, -1)[:, 0]
        firsts = np.array(self.forgotten if self.window else 0 * lengths).reshape(self.slots, -1)

        def listed(gauge: Gauge, pages: np.ndarray, first: int, length: int) -> Gauge:
            stop = ceil_div(length, self.page_size) if first < length else 0
            held = pages.take(np.arange(first // self.page_size, stop), mode="wrap")
            return gauge._replace(pages=[f"{i}*" if references[i] > 1 else str(i) for i in held])

        used = int(np.count_nonzero(references))
        gauges = [*map(listed, summary.gauges, table, firsts[:, 0], lengths)]
        gauges.insert(0, Gauge("pages in use (* shared)", used, self.pages))
        return dataclasses.replace(
            summary, facts=facts | {"free_pages": self.pages - used}, gauges=gauges
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WindowedPagedKVCache(PagedKVCache):
    """What `PagedKVCache.create` returns for a `window`."""

    forgotten: Array = dataclasses.field()
    window: int = dataclasses.field(metadata=_STATIC)


def _overflows(
    xp: ModuleType, capacity: int | None, lengths: Indices, n: Indices, fits: Indices
) -> Iterator[Violation]:
    details = {"length": lengths, "n": n}
    fix = 'or pass mode="drop" to count such rows in `dropped`'
    if capacity is not None:
        yield Violation(
            n > capacity - lengths,
            "Slot {i} of the PagedKVCache holds {length} rows and has no room for {n} more. Reset "
            f"or truncate it, raise the capacity, {fix}.",
            details,
        )
    yield Violation(
        n > fits,
        "Slot {i} of the PagedKVCache can't take {n} more rows: the pool is out of pages, or was "
        f"when the slot dropped rows. Reset or truncate some slots, create more pages, {fix}.",
        details,
    )


def _shardings(
    sharding: NamedSharding | PartitionSpec | None, stacked: int, heads: int
) -> tuple[NamedSharding | None, NamedSharding | None]:
    """The shardings of the pool and of the other arrays."""
    if sharding is None:
        return None, None
    sharding = read_sharding(sharding)
    slots, axes, *rest = [*tuple(sharding.spec), None, None]
    if slots or any(rest):
        raise ValueError(
            f"sharding is {sharding.spec}, but all the slots share one pool, so only the heads can "
            "be split: P(None, axis). For a pool on each device, make the cache inside shard_map."
        )
    sharding.update(spec=PartitionSpec(axes)).shard_shape((heads,))  # keys stay with their values
    spec = PartitionSpec(*[None] * (stacked + 2), axes)
    return sharding.update(spec=spec), sharding.update(spec=PartitionSpec())

"""Which pages each slot holds, and which are free. Each layer has a pool of its own.

Only a slot's entries for the rows that it holds mean anything. With a window they go round in a
circle. No operation here takes a pass over the pool, except over arrays of one integer for
each page.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._buffers import slot_rows
from stateops._buffers.held import Held
from stateops._core.repeats import last_entries
from stateops._core.unchecked import unchecked_indices
from stateops._xla.ordering import finished

_FEW_SLOTS = 64  # up to this many, comparing every pair is faster than a sort or a prefix sum

Index = tuple[Array | np.ndarray, ...]


class Plan(NamedTuple):
    """Where the new rows of each slot go."""

    fits: Array  # `[slots]`: how many of them are stored
    pages: Array  # `[slots, entries]`, from the page of the first new row on
    new: Array  # the same: whether that page is taken from the pool
    last: Array  # `[slots]`: the page that the slot has partly filled, if any
    copied: Array  # `[slots]`: whether that one is shared, and so is copied to `pages[:, 0]`


class Unused(NamedTuple):
    """Parts of pages that no slot holds, as two vectors."""

    pages: Array  # numbered through the pools of all the layers, or -1 for none
    first: Array  # the row of the page at which the part begins


class PageTable(NamedTuple):
    table: Array  # `[slots, layers, entries]`
    references: Array  # `[layers, pages]`: how many slots hold each page
    free: Array  # `[layers, pages]`: a stack of the pages that none holds
    free_count: Array  # `[layers]`: its height
    size: int  # the rows in a page

    @property
    def no_page(self) -> int:
        """One past the last page, where a write is dropped."""
        return self.free.shape[1]

    @unchecked_indices
    def plan(self, layer: Array, held: Held, n: Array, most: int) -> Plan:
        """Serves the slots in order, each with up to `n <= most` rows, until the pool is empty."""
        slots = np.arange(len(n), dtype=np.int32)
        size = self.size
        entry, within, has_last = self._end(held)
        last = _get(self.table, (slots, layer, entry))
        partial = has_last & (n > 0)
        # If all who share a page write to it, the last of them needs no copy.
        written = jnp.where(partial, jnp.clip(last, 0, self.no_page), self.no_page)
        rivals = _Rivals(written, last_entries([written], [self.no_page + 1]))
        all_write = rivals.how_many(partial) == _get(self.references, (layer, last))
        keeps = partial & all_write & (rivals.last == slots)
        reuses = ((within > 0) & (keeps | (n == 0))).astype(np.int32)
        wanted = split(within + n + (size - 1), size)[0] - reuses
        left = self.free_count[layer] - _sum_before(wanted)
        granted = jnp.clip(left, 0, wanted)
        copies = partial & ~keeps
        blocked = keeps & (rivals.how_many(copies & (granted == 0)) > 0)
        fits = jnp.where(blocked, 0, jnp.clip((granted + reuses) * size - within, 0, n))

        entries = min((most + 2 * size - 2) // size, self.table.shape[2])
        number = jnp.arange(entries, dtype=np.int32) - reuses[:, None]
        new = (number >= 0) & (number < granted[:, None])
        taken = _get(self.free, (layer, left[:, None] - 1 - number))
        pages = jnp.minimum(jnp.where(new, taken, last[:, None]), self.no_page - 1)
        return finished(Plan(fits, pages, new, last, copies & (granted > 0)))

    @unchecked_indices
    def allocate(self, layer: Array, held: Held, plan: Plan) -> "PageTable":
        """Carries out `plan`."""
        slots, later = (np.arange(n, dtype=np.int32) for n in plan.pages.shape)
        entries = self._entry(held, self._end(held)[0][:, None] + later)
        entries = jnp.where(plan.new, entries, self.table.shape[2])
        pages = jnp.column_stack([plan.pages, plan.last])
        changes = jnp.column_stack([plan.new.astype(np.int32), -plan.copied.astype(np.int32)])
        return self._replace(
            table=_set(self.table, (slots[:, None], layer, entries), plan.pages),
            references=_add(self.references, (layer, pages), changes),
            free_count=self.free_count.at[layer].subtract(plan.new.sum(dtype=np.int32)),
        )

    @unchecked_indices
    def take(
        self, parents: Array, moves: Array, before: Held, after: Held
    ) -> tuple["PageTable", Unused]:
        """Gives each slot that `moves` its parent's pages. The bounds are `[slots, layers]`."""
        old = finished(self._pages(self._holds(before) & moves[:, None, None]))
        needed = jnp.minimum(self._pages_for(after), self.table.shape[2])
        count = jnp.where(moves[:, None], needed, 0)
        # The condition is always false. It makes the write depend on that read, and on those of a
        # `release`, so that XLA doesn't copy the table.
        count = jnp.where((old.max() > self.no_page) | (self.free_count.min() < 0), 0, count)
        slots = self.table.reshape(len(moves), 1, -1, 1)
        self = self._replace(table=slot_rows.take(slots, parents, count).reshape(self.table.shape))
        shared = self._pages(self._holds(after) & moves[:, None, None])
        references = _add(self.references, (self._layers[:, None], shared), 1)
        return self._replace(references=references)._give_up(old, after, moves.any())

    @unchecked_indices
    def release(self, before: Held, after: Held) -> tuple["PageTable", Unused]:
        """Cuts either end of what the slots hold. The bounds are `[slots, layers]`."""
        pages = self._pages(self._holds(before) & ~self._holds(after))
        changed = (after.stop < before.stop).any() | (pages < self.no_page).any()
        return self._give_up(pages, after, changed)

    def forget(self, layer: Array, before: Held, after: Held) -> tuple["PageTable", Unused]:
        """`release` for one layer, at the cost of one. The bounds are `[slots]`."""
        pools = {"references": self.references, "free": self.free, "free_count": self.free_count}
        own = self._replace(
            table=lax.dynamic_slice_in_dim(self.table, layer, 1, 1),
            **jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, layer, 1), pools),
        )
        own, unused = own.release(*(held.map(lambda x: x[:, None]) for held in (before, after)))
        parts = finished({name: getattr(own, name) for name in pools})
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=layer, axis=0)
        pages = jnp.where(unused.pages < 0, -1, layer * self.no_page + unused.pages)
        return self._replace(**jax.tree.map(put, pools, parts)), unused._replace(pages=pages)

    @property
    def _layers(self) -> np.ndarray:
        return np.arange(self.table.shape[1], dtype=np.int32)

    def _pages_for(self, held: Held) -> Array:
        """The number of pages, forgotten ones included."""
        whole, within = split(held.stop, self.size)
        return whole + (within > 0).astype(np.int32)

    def _entry(self, held: Held, page: Array) -> Array:
        return page if held.first is None else page % self.table.shape[2]

    def _end(self, held: Held) -> tuple[Array, Array, Array]:
        """The entry of each slot's next row, its row in that page, and whether the slot has it."""
        page, within = split(held.stop, self.size)
        has_page = within > 0
        if held.first is not None:
            has_page &= held.first < held.stop
        return self._entry(held, page), within, has_page

    def _holds(self, held: Held) -> Array:
        """Which entries of the table the slots hold."""
        count = self._pages_for(held)
        entries = np.arange(self.table.shape[2], dtype=np.int32)
        if held.first is None:
            return count[..., None] > entries
        first = split(held.first, self.size)[0]
        count = jnp.where(held.first < held.stop, count - first, 0)
        return count[..., None] > (entries - first[..., None]) % self.table.shape[2]

    def _pages(self, chosen: Array) -> Array:
        """The table, with `no_page` in place of the entries that aren't `chosen`."""
        return jnp.where(chosen, self.table, self.no_page)

    def _give_up(self, pages: Array, held: Held, changed: Array) -> tuple["PageTable", Unused]:
        """Takes a reference from each of `pages`, which leaves the slots with what is `held`.

        A slot may have left rows at the end of a shared page, now or when it copied the page. So if
        anything has `changed`, the last page of every slot is searched for unused rows.
        """
        slots = np.arange(len(pages), dtype=np.int32)
        entry, within, has_last = self._end(held)
        last = _get(self.table, (slots[:, None], self._layers, entry))
        pages, last = finished((pages, jnp.where(changed & has_last, last, self.no_page)))
        at = self._layers[:, None], pages
        references = _add(self.references, at, -1)
        # Several slots may give up one page at once, and only one of them must free it.
        number = jnp.arange(pages.size, dtype=np.int32).reshape(pages.shape)
        freed = (pages < self.no_page) & (_get(references, at) == 0) & self._is_largest(at, number)
        # Rows are unused from the end of the longest holder, if no holder has the whole page.
        at = self._layers, last
        is_longest = self._is_largest(at, within * len(slots) + slots[:, None])
        ends = (last < self.no_page) & is_longest & (_get(_add(references, at, -1), at) == 0)
        freed, ends = finished((freed, ends))

        counts = freed.sum(2, np.int32)
        below = self.free_count + jnp.cumsum(counts, 0) - counts
        top = below[..., None] + jnp.cumsum(freed, 2, np.int32) - 1
        free = _set(self.free, (self._layers[:, None], jnp.where(freed, top, self.no_page)), pages)
        free_count = self.free_count + counts.sum(0, np.int32)
        whole = jnp.where(freed, self._layers[:, None] * self.no_page + pages, -1).ravel()
        partial = jnp.where(ends, self._layers * self.no_page + last, -1).ravel()
        unused = Unused(jnp.append(whole, partial), jnp.append(0 * whole, within))
        return self._replace(references=references, free=free, free_count=free_count), unused

    def _is_largest(self, at: Index, ranks: Array) -> Array:
        """Which of the distinct `ranks` is the largest of those for its layer and page."""
        zeros = jnp.zeros_like(self.references)
        return _get(zeros.at[at].max(ranks, mode="drop", wrap_negative_indices=False), at) == ranks


class _Rivals(NamedTuple):
    """Groups of slots that write to the same page."""

    pages: Array  # `[slots]`
    last: Array  # the last slot of each slot's group

    def how_many(self, chosen: Array) -> Array:
        """For each slot, how many of its group are `chosen`."""
        if len(chosen) <= _FEW_SLOTS:
            return (chosen & (self.pages == self.pages[:, None])).sum(1, np.int32)
        counts = _add(jnp.zeros_like(self.last), (self.last,), chosen.astype(np.int32))
        return _get(counts, (self.last,))


def split(rows: Array, size: int) -> tuple[Array, Array]:
    """`divmod`, without the operations for negative numbers, which slow the compiler down."""
    return lax.div(rows, np.int32(size)), lax.rem(rows, np.int32(size))


def _sum_before(x: Array) -> Array:
    """For each slot, the sum of `x` over those before it."""
    if len(x) <= _FEW_SLOTS:
        slots = np.arange(len(x), dtype=np.int32)
        return jnp.where(slots < slots[:, None], x, 0).sum(1, np.int32)
    return jnp.cumsum(x) - x


def _get(x: Array, at: Index) -> Array:
    return x.at[at].get(mode="clip", wrap_negative_indices=False)


def _set(x: Array, at: Index, values: Array) -> Array:
    return x.at[at].set(values, mode="drop", wrap_negative_indices=False)


def _add(x: Array, at: Index, values: Array | int) -> Array:
    return x.at[at].add(values, mode="drop", wrap_negative_indices=False)

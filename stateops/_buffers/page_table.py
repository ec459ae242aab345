"""Which pages each slot holds, and which are free. Each layer has a pool of its own.

A slot's entries after the pages that its length needs are stale. No operation here takes a pass
over the pool, except to clear one small array.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._buffers import slot_rows
from stateops._core.ordering import finished
from stateops._core.unchecked import unchecked_indices

_CLIP: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}
_DROP: dict[str, Any] = _CLIP | {"mode": "drop"}


class Plan(NamedTuple):
    """Where the new rows of each slot go."""

    fits: Array  # `[slots]`: how many of them are stored
    pages: Array  # `[slots, entries]`, from the page of the first new row on
    new: Array  # the same: whether that page is taken from the pool
    last: Array  # `[slots]`: the page that the slot has partly filled, if any
    copied: Array  # `[slots]`: whether that one is shared, and so is copied to `pages[:, 0]`


class PageTable(NamedTuple):
    table: Array  # `[slots, layers, entries]`
    references: Array  # `[layers, pages]`: how many slots hold each page
    free: Array  # `[layers, pages]`: a stack of the pages that none holds
    free_count: Array  # `[layers]`: its height

    @unchecked_indices
    def plan(self, layer: Array, lengths: Array, n: Array, size: int, most: int) -> Plan:
        """Serves the slots in order, each with up to `n <= most` rows, until the pool is empty."""
        slots, (entry, within) = np.arange(len(n), dtype=np.int32), split(lengths, size)
        last = self.table.at[slots, layer, entry].get(**_CLIP)
        partial = (within > 0) & (n > 0)
        # If all who share a page write to it, the last of them needs no copy.
        rivals = partial & (last == last[:, None])
        alone = rivals.sum(1, np.int32) == self.references.at[layer, last].get(**_CLIP)
        keeps = partial & alone & ~(rivals & (slots > slots[:, None])).any(1)
        reuses = ((within > 0) & (keeps | ~partial)).astype(np.int32)
        wanted = split(within + n + (size - 1), size)[0] - reuses
        left = self.free_count[layer] - jnp.where(slots < slots[:, None], wanted, 0).sum(
            1, np.int32
        )
        granted = jnp.clip(left, 0, wanted)
        copies = partial & ~keeps
        blocked = keeps & (rivals & copies & (granted == 0)).any(1)
        fits = jnp.where(blocked, 0, jnp.clip((granted + reuses) * size - within, 0, n))

        entries = min((most + 2 * size - 2) // size, self.table.shape[2])
        number = jnp.arange(entries, dtype=np.int32) - reuses[:, None]
        new = (number >= 0) & (number < granted[:, None])
        taken = self.free.at[layer, left[:, None] - 1 - number].get(**_CLIP)
        pages = jnp.minimum(jnp.where(new, taken, last[:, None]), self.free.shape[1] - 1)
        return finished(Plan(fits, pages, new, last, copies & (granted > 0)))

    @unchecked_indices
    def allocate(self, layer: Array, entry: Array, plan: Plan) -> "PageTable":
        """Carries out `plan`, whose first page is each slot's `entry`."""
        slots, later = (np.arange(n, dtype=np.int32) for n in plan.pages.shape)
        entries = jnp.where(plan.new, entry[:, None] + later, self.table.shape[2])
        pages = jnp.column_stack([plan.pages, plan.last])
        changes = jnp.column_stack([plan.new.astype(np.int32), -plan.copied.astype(np.int32)])
        return self._replace(
            table=self.table.at[slots[:, None], layer, entries].set(plan.pages, **_DROP),
            references=self.references.at[layer, pages].add(changes, **_DROP),
            free_count=self.free_count.at[layer].subtract(plan.new.sum(dtype=np.int32)),
        )

    @unchecked_indices
    def take(self, parents: Array, before: Array, after: Array) -> "PageTable":
        """Has each slot swap its first `before` pages for the first `after` of its parent."""
        old = finished(self._between(0 * before, before))
        # The condition is always false. It makes the write depend on that read, and on those of a
        # `release`, so that XLA doesn't copy the table.
        after = jnp.where((old.max() > self.free.shape[1]) | (self.free_count.min() < 0), 0, after)
        slots = self.table.reshape(len(before), 1, -1, 1)
        self = self._replace(table=slot_rows.take(slots, parents, after).reshape(self.table.shape))
        shared = self._between(0 * after, after)
        references = self.references.at[_layers(shared), shared].add(1, **_DROP)
        return self._replace(references=references)._drop(old)

    @unchecked_indices
    def release(self, keep: Array, held: Array) -> "PageTable":
        """Has each slot give up the pages from entry `keep` to `held`, both `[slots, layers]`."""
        return self._drop(finished(self._between(keep, held)))

    def _between(self, first: Array, stop: Array) -> Array:
        """The table, with one past the last page in place of the other entries."""
        entry = np.arange(self.table.shape[2], dtype=np.int32)
        chosen = (first[..., None] <= entry) & (entry < stop[..., None])
        return jnp.where(chosen, self.table, self.free.shape[1])

    def _drop(self, pages: Array) -> "PageTable":
        layers, number = _layers(pages), jnp.arange(pages.size, dtype=np.int32).reshape(pages.shape)
        references = self.references.at[layers, pages].subtract(1, **_DROP)
        # Several slots may give up one page at once, and only one of them must free it.
        owner = jnp.zeros_like(references).at[layers, pages].max(number, **_DROP)
        unused = references.at[layers, pages].get(mode="fill", fill_value=1) == 0
        freed = finished(unused & (owner.at[layers, pages].get(**_CLIP) == number))
        counts = freed.sum(2, np.int32)
        below = self.free_count + jnp.cumsum(counts, 0) - counts
        top = below[..., None] + jnp.cumsum(freed, 2, np.int32) - 1
        free = self.free.at[layers, jnp.where(freed, top, self.free.shape[1])].set(pages, **_DROP)
        return PageTable(self.table, references, free, self.free_count + counts.sum(0, np.int32))


def split(rows: Array, size: int) -> tuple[Array, Array]:
    """`divmod`, without the operations for negative numbers, which slow the compiler down."""
    return lax.div(rows, np.int32(size)), lax.rem(rows, np.int32(size))


def _layers(pages: Array) -> np.ndarray:
    return np.arange(pages.shape[1], dtype=np.int32)[:, None]

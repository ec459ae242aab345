"""From a NumPy-style index to a list of rows, and reading and writing those rows.

The axes that an index names are the row axes, and the remaining ones make up a row. An ordinary
index then becomes a ragged copy, which is in place for every dtype and in the backward pass.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core import bits
from stateops._core.arrays import describe, has_tracer, known_or_traced
from stateops._core.checks import Indices, are_known, check
from stateops._core.indices import MAX_INDEX, in_range, read_integers, saturate, static_size
from stateops._core.placement import replicated
from stateops._core.repeats import last_entries
from stateops._core.types import Shape
from stateops._core.unchecked import unchecked_indices
from stateops._dispatch.target import target_of
from stateops._ops.read_rows import read_runs
from stateops._ops.rows import copy_rows, on_numbers, row_sharding
from stateops._xla.ordering import after

_DynamicSlice = type(jax.ds(0, 1))

# What a user writes between the brackets.
Index = tuple[object, ...]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows that an index selects from an array.

    Attributes:
        shape: The shape in which NumPy would arrange them.
        sizes: The sizes of the row axes of the array.
        coordinates: For each row axis, a flat int32 vector with an entry for each row.
        valid: Whether each row is within the array.
        may_repeat: Whether two entries can name one row.
        run: The rows come in runs of this many consecutive ones.
    """

    shape: Shape
    sizes: Shape
    coordinates: list[Indices]
    valid: Indices
    may_repeat: bool
    run: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def read(self, x: Array) -> Array:
        """The rows of `x`, `[count, ...]`. Those out of range are zero."""
        if self._folds(x):
            n = _lengths(self.valid, self.run)
            return read_runs(x, n, self._numbers()[:: self.run], self.run, len(self.sizes))

        @unchecked_indices
        def gather(*operands: Array) -> Array:
            *coordinates, x = operands
            sharding = row_sharding(1, x, len(self.sizes))
            return x.at[tuple(coordinates)].get(mode="fill", fill_value=0, out_sharding=sharding)

        return on_numbers(bits.exactly(gather, *self._dropping(self.valid)), x)

    def write(self, x: Array, rows: Array, where: Indices, read: Array | None = None) -> Array:
        """`x` with `rows` written where `where` is true. Of those for one row, the last wins.

        `read` holds rows that were read from `x`. Waiting for it saves XLA a copy of `x`.
        """
        run = self.run if self._folds(x) and not np.ndim(where) else 1
        live = self.valid & where
        if self.may_repeat:
            live = live & (self.last_entries(live) == np.arange(self.count, dtype=np.int32))
        if read is not None and read.size:
            live = after(read, live)
        if self._folds(x):
            reads = np.arange(0, self.count, run, dtype=np.int32)
            segments = _lengths(live, run), reads, self._numbers()[::run]
            return copy_rows(rows, self._folded(x), *segments).reshape(x.shape)

        @unchecked_indices
        def scatter(*operands: Array) -> Array:
            *coordinates, x, rows = operands
            sharding = row_sharding(0, x, 0)
            return x.at[tuple(coordinates)].set(rows, mode="drop", out_sharding=sharding)

        return on_numbers(bits.exactly(scatter, *self._dropping(live)), x, rows)

    def last_entries(self, live: Indices) -> Indices:
        """For each `live` entry, the last live one that names the same row."""
        return last_entries([*self.coordinates, live.astype(np.int32)], [*self.sizes, 2])

    def _folds(self, x: Array) -> bool:
        """Whether to merge the row axes. Merging a sharded one would gather the array."""
        fits = math.prod(self.sizes) < MAX_INDEX
        return fits and (len(self.sizes) == 1 or not target_of(x).partitioned)

    def _folded(self, x: Array) -> Array:
        return x.reshape(math.prod(self.sizes), *x.shape[len(self.sizes) :])

    def _numbers(self) -> Indices:
        """The position of each row once the row axes are merged."""
        numbers = self.coordinates[0]
        for size, coordinate in zip(self.sizes[1:], self.coordinates[1:], strict=True):
            numbers = numbers * np.int32(size) + coordinate
        return numbers

    def _dropping(self, live: Indices) -> list[Array]:
        """The coordinates, with those that aren't `live` moved out of range."""
        first, *rest = map(jnp.asarray, self.coordinates)
        return [jnp.where(live, first, self.sizes[0]), *rest]


def _lengths(live: Indices, run: int) -> Indices:
    """The number of rows to move for each run, whose live ones come first."""
    counts = live.astype(np.int32)
    return counts if run == 1 else counts.reshape(-1, run).sum(1, dtype=np.int32)


def select(index: Index, x: Array, name: str) -> Selection:
    """The rows of `x[index]`. A known index out of range raises."""
    items = _expand(index, x, name)
    arrays = [i for i, item in enumerate(items) if not _is_basic(item)]
    block = np.broadcast_shapes(*(items[i].shape for i in arrays))
    # As in NumPy, the axes of the index arrays stay in place if those are adjacent, or else lead.
    given = [i for i, item in enumerate(index) if not _is_basic(item)]
    adjacent = not given or given[-1] - given[0] < len(given)
    shape = [] if adjacent else list(block)
    first = 0  # where the axes of the index arrays start
    parts: list[tuple[Indices, int]] = []  # for each row axis: its indices, and where those end
    valid: Indices = np.True_
    for i, item in enumerate(items):
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(parts)]
        why = f"axis {len(parts)} of {name} has size {size}"
        if _is_basic(item):
            positions = _sliced(item, size, why)
            shape.append(len(positions))
            parts.append((positions, len(shape)))
            continue
        if adjacent and i == arrays[0]:
            first = len(shape)
            shape += block
        (item,) = check(in_range("An index", -size, size - 1, why), item)
        parts.append((saturate(item), first + len(block)))
    xp = np if are_known(*(item for item, _ in parts)) else jnp
    sizes = x.shape[: len(parts)]
    coordinates = []
    for size, (item, end) in zip(sizes, parts, strict=True):
        item = item.reshape((1,) * (end - item.ndim) + item.shape + (1,) * (len(shape) - end))
        item = xp.broadcast_to(item, shape).reshape(-1)
        valid = valid & (item >= -size) & (item < size)
        coordinates.append(xp.clip(xp.where(item < 0, item + size, item), 0, max(size - 1, 0)))
    run = max(shape[-1], 1) if _is_run(items[-1]) else 1
    return Selection(tuple(shape), sizes, coordinates, valid, math.prod(block) > 1, run)


def _is_basic(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice | _DynamicSlice)


def _is_run(item: object) -> bool:
    if isinstance(item, _DynamicSlice):
        return item.stride == 1
    return isinstance(item, slice) and item.step in (None, 1)


def _sliced(item: Any, size: int, why: str) -> Indices:
    """The positions that a slice or a `jax.ds` names. Those out of range are `size`."""
    if isinstance(item, slice):
        return np.arange(*item.indices(size), dtype=np.int32)
    count = static_size(item.size, "The size of a jax.ds")
    stride = static_size(item.stride, "The stride of a jax.ds", 1)
    offsets = np.arange(count, dtype=np.int64) * stride
    start = read_integers(item.start, "The start of a jax.ds")
    if start.ndim:
        raise ValueError(f"The start of a jax.ds must be a scalar; got shape {start.shape}.")
    if not count:
        return np.zeros(0, np.int32)
    span = int(offsets[-1]) + 1
    if span > size:
        raise IndexError(f"A jax.ds spans {span} rows, but {why}.")
    xp = np if are_known(start) else jnp
    start = saturate(start if xp is np else replicated(start))
    start = xp.where((-size <= start) & (start < 0), start + size, start)
    rule = in_range(f"The start of a jax.ds of {count} rows", 0, size - span, why)
    (start,) = check(rule, start)
    fits = (start >= 0) & (start < size - offsets.astype(np.int32))
    return xp.where(fits, xp.minimum(start, size) + offsets.astype(np.int32), np.int32(size))


def _expand(index: tuple[Any, ...], x: Array, name: str) -> list[Any]:
    """The items of `index` as `None`, slices and integer arrays, without trailing full slices."""
    items: list[Any] = []
    masks: list[tuple[int, Shape]] = []  # the id of each one's first item, and its shape
    for item in index:
        if isinstance(item, slice) and has_tracer((item.start, item.stop, item.step)):
            raise TypeError("A slice can't have traced bounds. Index with jax.ds(start, size).")
        if _is_basic(item):
            items.append(item)
            continue
        array, kind = known_or_traced(item, "An index")
        if kind is not bool:
            array = read_integers(item, "An index")
            items.append(array if are_known(array) else replicated(array))
        elif are_known(array) and array.ndim:
            items += np.nonzero(array.astype(bool))
            masks.append((id(items[-array.ndim]), array.shape))
        else:
            raise TypeError(
                "A boolean index must be a known array. For a traced one, index with [:] and pass "
                "it as where=."
            )
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    ellipses = [i for i, item in enumerate(items) if item is ...]
    if spare < 0 or len(ellipses) > 1 or not x.ndim:
        raise IndexError(f"{name} is {describe(x)}, which has too few axes for this index.")
    for i in ellipses:
        items[i : i + 1] = [slice(None)] * spare
    axes = [id(item) for item in items if item is not None]
    for first, shape in masks:
        if x.shape[axes.index(first) :][: len(shape)] != shape:
            raise IndexError(f"A boolean index has shape {shape}, but {name} is {describe(x)}.")
    while items and isinstance(items[-1], slice) and items[-1] == slice(None):
        items.pop()
    if all(item is None for item in items):
        items.append(slice(None))
    return items

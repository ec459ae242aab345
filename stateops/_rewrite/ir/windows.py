"""Blocks of one size in a buffer: what every kind of write, and of indexed read, comes down to."""

import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.repeats import last_entries
from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.values import DEPTH, ELEMENTWISE, Axes, apply, unbroadcast

MODES = lax.GatherScatterMode


def clamp(index: Array, limit: int) -> tuple[Array, Array]:
    """`index` clamped to `[0, limit]` as int32, and whether it was in that range."""
    low, high = (np.array(x, index.dtype) for x in (0, min(limit, jnp.iinfo(index.dtype).max)))
    clamped = lax.clamp(low, index, high)
    return lax.convert_element_type(clamped, np.int32), lax.eq(clamped, index)


def all_of(count: int, conditions: Sequence[Array]) -> Array:
    """For each of `count` windows, whether all the `conditions` hold."""
    return functools.reduce(lax.bitwise_and, conditions) if conditions else lax.full([count], True)


def indexed_axes(shape: Shape, sizes: Shape) -> list[int]:
    """The axes that a window of `sizes` doesn't span, or else the first."""
    return [axis for axis, n in enumerate(shape) if sizes[axis] < n] or [0]


def starts_in(
    index: Array, axes: Sequence[int], batch_axes: Sequence[int], index_batch_axes: Sequence[int]
) -> dict[int, Array]:
    """By axis of the buffer, the starts that a gather or a scatter has, in any shape."""
    starts = dict.fromkeys(axes, index)
    if len(axes) > 1:
        for column, axis in enumerate(axes):
            starts[axis] = lax.slice_in_dim(index, column, column + 1, axis=index.ndim - 1)
    for axis, index_axis in zip(batch_axes, index_batch_axes, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, index.shape[:-1], index_axis)
    return starts


@dataclasses.dataclass(frozen=True)
class Windows:
    """`n` blocks of one size in a buffer, while tracing. Their contents are `[n, *sizes]`."""

    shape: Shape  # of the buffer
    sizes: Shape
    starts: dict[int, Array]  # by axis, int32[n] and within bounds; 0 for the other axes
    kept: Array  # bool[n]: false for a window that is not written
    is_unique: bool = False  # whether the kept ones are known to be disjoint

    @staticmethod
    def at(shape: Shape, sizes: Shape, index: Array, is_unique: bool = False) -> "Windows":
        """The windows whose `index` is given."""
        starts, kept = {}, lax.full(index.shape[:1], True)
        for column, axis in enumerate(indexed_axes(shape, sizes)):
            start = lax.index_in_dim(index, column, 1, keepdims=False)
            starts[axis], inside = clamp(start, shape[axis] - sizes[axis])
            kept = lax.bitwise_and(kept, inside)
        return Windows(shape, sizes, starts, kept, is_unique)

    @staticmethod
    def along(shape: Shape, axes: Container[int]) -> "Windows":
        """One window at the origin, which spans `axes` and has size 1 along the others."""
        sizes = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
        return Windows(shape, sizes, {}, lax.full((1,), True))

    @property
    def count(self) -> int:
        return len(self.kept)

    @property
    def indexed(self) -> list[int]:
        """The axes that a window doesn't span."""
        return indexed_axes(self.shape, self.sizes)

    def start(self, axis: int) -> Array:
        return self.starts[axis] if axis in self.starts else lax.full((self.count,), 0, np.int32)

    def index(self) -> Array:
        """The starts as `int32[n, indexed axes]`, out of bounds for a window that isn't kept."""
        *columns, last = map(self.start, self.indexed)
        outside = lax.full((self.count,), self.shape[self.indexed[-1]], np.int32)
        return _columns([*columns, lax.select(self.kept, last, outside)])

    def read(self, x: Array) -> Array:
        """The windows of `x`, which has the buffer's rank and broadcasts to its shape."""
        sizes = tuple(map(min, self.sizes, x.shape))
        shape = self.count, *self.sizes
        axes = [axis for axis, n in enumerate(x.shape) if sizes[axis] < n]
        if not axes:
            return lax.broadcast_in_dim(x, shape, range(1, len(shape)))
        numbers = lax.GatherDimensionNumbers(tuple(range(1, len(shape))), (), tuple(axes))
        index = _columns([self.start(axis) for axis in axes])
        read = lax.gather(x, index, numbers, sizes, mode=MODES.PROMISE_IN_BOUNDS)
        return lax.broadcast_in_dim(read, shape, range(len(shape)))

    def sample(self, value: Value, axes: Axes | None = None, depth: int = DEPTH) -> Array:
        """The windows of `value`, without computing the rest of a broadcast or a mask."""
        value, axes = unbroadcast(value, axes)
        node, shape = value.node, (self.count, *self.sizes)
        if node and node.name == "iota" and (axis := axes[node.params["dimension"]]) is not None:
            start = lax.broadcast_in_dim(self.start(axis), shape, [0])
            return (start + lax.broadcasted_iota(np.int32, shape, axis + 1)).astype(value.dtype)
        # Arithmetic on floats stays where it is, since XLA may round it otherwise elsewhere.
        exact = not jnp.issubdtype(value.dtype, jnp.inexact) or value.made_by == "select_n"
        if node and node.name in ELEMENTWISE and exact and depth and value.size > 1:
            return apply(node, [self.sample(x, axes, depth - 1) for x in node.operands])
        full = [n if axis in axes else 1 for axis, n in enumerate(self.shape)]
        return self.read(lax.reshape(value.load(), full))

    def write(self, x: Array, updates: Array, like: Node | None = None) -> Array:
        """`x` with the kept windows set, or combined with `updates` as by the scatter `like`."""
        operands, numbers = self._scatter(x, updates)
        if like is None or like.params.get("update_jaxpr") is None:
            return lax.scatter(
                *operands, numbers, mode=MODES.FILL_OR_DROP, unique_indices=self.is_unique
            )
        changed = {
            "dimension_numbers": numbers,
            "mode": MODES.FILL_OR_DROP,
            "unique_indices": self.is_unique,
            "indices_are_sorted": False,
        }
        return like.eqn.primitive.bind(*operands, **like.params | changed)

    def add(self, x: Array, updates: Array) -> Array:
        """`x` with `updates` added to the kept windows."""
        operands, numbers = self._scatter(x, updates)
        return lax.scatter_add(
            *operands, numbers, mode=MODES.FILL_OR_DROP, unique_indices=self.is_unique
        )

    def _scatter(
        self, x: Array, updates: Array
    ) -> tuple[tuple[Array, Array, Array], lax.ScatterDimensionNumbers]:
        inserted = tuple(axis for axis in self.indexed if self.sizes[axis] == 1)
        updates = lax.squeeze(updates, [axis + 1 for axis in inserted])
        inner = tuple(range(1, updates.ndim))
        numbers = lax.ScatterDimensionNumbers(inner, inserted, tuple(self.indexed))
        return (x, self.index(), updates), numbers

    def only(self, wanted: Array) -> "Windows":
        """The same windows, of which only the `wanted` ones are still kept."""
        return dataclasses.replace(self, kept=lax.bitwise_and(self.kept, wanted))

    def corners(self) -> "Windows":
        """The first element of each window."""
        return dataclasses.replace(self, sizes=(1,) * len(self.sizes))

    def numbers(self) -> Array:
        """For each window, the position of the last one that starts in the same place."""
        axes = self.indexed
        return jnp.asarray(last_entries([*map(self.start, axes)], [self.shape[a] for a in axes]))

    def split(self, axes: Sequence[int], contents: Array) -> tuple["Windows", Array]:
        """The windows and their `contents`, cut so that each has size 1 along `axes`."""
        grid = self.count, *(self.sizes[axis] for axis in axes)
        if math.prod(grid) == self.count:
            return self, contents

        def spread(x: Array) -> Array:
            return lax.broadcast_in_dim(x, grid, [0])

        starts = {axis: spread(x) for axis, x in self.starts.items()}
        for k, axis in enumerate(axes):
            starts[axis] = spread(self.start(axis)) + lax.broadcasted_iota(np.int32, grid, k + 1)
        sizes = tuple(1 if axis in axes else n for axis, n in enumerate(self.sizes))
        flat = {axis: x.ravel() for axis, x in starts.items()}
        contents = jnp.moveaxis(contents, [axis + 1 for axis in axes], range(1, len(grid)))
        return Windows(self.shape, sizes, flat, spread(self.kept).ravel()), contents.reshape(
            -1, *sizes
        )

    def transposed(self, order: Sequence[int]) -> "Windows":
        """The same elements, in the buffer with its axes in this `order`."""
        shape, sizes = (tuple(x[axis] for axis in order) for x in (self.shape, self.sizes))
        starts = {order.index(axis): x for axis, x in self.starts.items()}
        return Windows(shape, sizes, starts, self.kept, self.is_unique)

    def reshaped(self, target: Shape) -> "Windows":
        """The same elements, in the buffer reshaped to `target`. `reshaped_sizes` must allow it."""
        if target == self.shape:
            return self
        sizes = reshaped_sizes(self.shape, self.sizes, target)
        assert sizes is not None
        starts = {}
        for old, new in _groups(self.shape, target):
            if not any(axis in self.starts for axis in old):
                continue
            flat = self.start(old[0])
            for axis in old[1:]:
                flat = flat * np.int32(self.shape[axis]) + self.start(axis)
            for axis in reversed(new[1:]):
                starts[axis] = lax.rem(flat, np.int32(target[axis]))
                flat = lax.div(flat, np.int32(target[axis]))
            starts[new[0]] = flat
        return Windows(target, sizes, starts, self.kept)


def reshaped_sizes(shape: Shape, sizes: Shape, target: Shape) -> Shape | None:
    """The sizes of a window once its buffer has the shape `target`, if it is still a block."""
    found = [1] * len(target)
    for old, new in _groups(shape, target):
        length = math.prod(sizes[axis] for axis in old)
        # The window must be one run of these axes: some of size 1, any one, and then whole ones.
        first = next((axis for axis in old if sizes[axis] > 1), old[-1])
        if any(sizes[axis] < shape[axis] for axis in old if axis > first):
            return None
        if len(new) == 1:
            found[new[0]] = length
            continue
        if sizes[first] not in (1, shape[first]):
            return None  # it may start anywhere, and so span two rows of the new shape
        for axis in reversed(new):
            if target[axis] % length == 0:  # it starts at a multiple of its length, so it fits
                found[axis], length = length, 1
            if length % target[axis]:
                break
            found[axis], length = target[axis], length // target[axis]
        if length != 1:
            return None
    return tuple(found)


def _groups(shape: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The fewest axes of each shape that hold the same elements, leaving out those of size 1."""
    old_axes = iter(axis for axis, n in enumerate(shape) if n != 1)
    new_axes = iter(axis for axis, n in enumerate(target) if n != 1)
    for first in old_axes:
        old, new = [first], [next(new_axes)]
        while difference := math.prod(shape[a] for a in old) - math.prod(target[a] for a in new):
            if difference < 0:
                old.append(next(old_axes))
            else:
                new.append(next(new_axes))
        yield old, new


def _columns(vectors: Sequence[Array]) -> Array:
    return lax.concatenate([lax.expand_dims(x, [1]) for x in vectors], 1)

"""Every scatter and `dynamic_update_slice` in one form: updates for windows of a buffer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.indices import MAX_INDEX
from stateops._core.repeats import last_entries
from stateops._core.tracing import vary_like
from stateops._rewrite.graph import Node, Value
from stateops._rewrite.values import DEPTH, ELEMENTWISE, Axes, reshaped_from, unbroadcast

SCATTERS = {"scatter", *(f"scatter-{op}" for op in ("add", "sub", "mul", "min", "max"))}
WRITES = {*SCATTERS, "dynamic_update_slice"}
SLICES = {"slice", "dynamic_slice", "unstack", "split"}
_PASS_ON = WRITES | {
    *("reshape", "squeeze", "broadcast_in_dim", "stack", "concatenate"),
    *("select_n", "add", "add_any", "sub"),
}
_MODES = lax.GatherScatterMode
# Finding a window costs about as much as streaming through this many elements.
WINDOW_COST = 32


def is_sparse(buffer: Value, count: int, sizes: Sequence[int]) -> bool:
    """Whether to visit `count` windows costs clearly less than one pass over `buffer`."""
    return 2 * count * (math.prod(sizes) + WINDOW_COST) <= buffer.size


def clamp(index: Array, limit: int) -> tuple[Array, Array]:
    """`index` clamped to `[0, limit]` as int32, and whether it was in that range."""
    bounds = (np.array(x, index.dtype) for x in (0, min(limit, jnp.iinfo(index.dtype).max)))
    low, high = bounds
    clamped = lax.clamp(low, index, high)
    return lax.convert_element_type(clamped, np.int32), lax.eq(clamped, index)


@dataclasses.dataclass(frozen=True)
class Windows:
    """`n` blocks of one size in a buffer, while tracing. Their contents are `[n, *sizes]`."""

    shape: tuple[int, ...]  # of the buffer
    sizes: tuple[int, ...]
    starts: dict[int, Array]  # by axis, int32[n] and within bounds; 0 for the other axes
    kept: Array  # bool[n]: false for a window that is not written

    def start(self, axis: int) -> Array:
        return self.starts[axis] if axis in self.starts else lax.full(self.kept.shape, 0, np.int32)

    @property
    def indexed(self) -> list[int]:
        """The axes that a window doesn't span."""
        return [axis for axis, n in enumerate(self.shape) if self.sizes[axis] < n] or [0]

    def read(self, x: Array) -> Array:
        """The windows of `x`, which has the buffer's rank and broadcasts to its shape."""
        sizes = tuple(map(min, self.sizes, x.shape))
        shape = len(self.kept), *self.sizes
        if not (axes := [axis for axis, n in enumerate(x.shape) if sizes[axis] < n]):
            return lax.broadcast_in_dim(x, shape, range(1, len(shape)))
        numbers = lax.GatherDimensionNumbers(tuple(range(1, len(shape))), (), tuple(axes))
        index = _columns([self.start(axis) for axis in axes])
        read = lax.gather(x, index, numbers, sizes, mode=_MODES.PROMISE_IN_BOUNDS)
        return lax.broadcast_in_dim(read, shape, range(len(shape)))

    def sample(self, value: Value, axes: Axes | None = None, depth: int = DEPTH) -> Array:
        """The windows of `value`, without computing the rest of a broadcast or a mask."""
        value, axes = unbroadcast(value, axes)
        node, shape = value.node, (len(self.kept), *self.sizes)
        if node and node.name == "iota" and (axis := axes[node.params["dimension"]]) is not None:
            start = lax.broadcast_in_dim(self.start(axis), shape, [0])
            return (start + lax.broadcasted_iota(np.int32, shape, axis + 1)).astype(value.dtype)
        # Arithmetic on floats stays where it is, since XLA may round it otherwise elsewhere.
        exact = not jnp.issubdtype(value.dtype, jnp.inexact) or value.made_by == "select_n"
        if node and node.name in ELEMENTWISE and exact and depth and value.size > 1:
            return apply(node, [self.sample(x, axes, depth - 1) for x in node.operands])
        full = [n if axis in axes else 1 for axis, n in enumerate(self.shape)]
        return self.read(lax.reshape(value.load(), full))

    def write(self, x: Array, updates: Array, like: "Write | None" = None) -> Array:
        """`x` with the kept windows set, or updated in the way of the write `like`."""
        axes = self.indexed
        dropped = [lax.full(self.kept.shape, self.shape[axis], np.int32) for axis in axes]
        starts = [
            lax.select(self.kept, self.start(a), d) for a, d in zip(axes, dropped, strict=True)
        ]
        inserted = tuple(axis for axis in axes if self.sizes[axis] == 1)
        updates = lax.squeeze(updates, [axis + 1 for axis in inserted])
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, updates.ndim)), inserted, tuple(axes))
        operands = x, _columns(starts), updates
        if like is None or like.sets:
            return lax.scatter(*operands, numbers, mode=_MODES.FILL_OR_DROP)
        params = like.node.params | {"dimension_numbers": numbers, "mode": _MODES.FILL_OR_DROP}
        params |= {"unique_indices": False, "indices_are_sorted": False}
        return like.node.eqn.primitive.bind(*(vary_like(y, *operands) for y in operands), **params)

    def only(self, wanted: Array) -> "Windows":
        return dataclasses.replace(self, kept=lax.bitwise_and(self.kept, wanted))

    def corners(self) -> "Windows":
        """The first element of each window."""
        return dataclasses.replace(self, sizes=(1,) * len(self.sizes))

    def numbers(self) -> Array:
        """For each window, the position of the last one that starts in the same place."""
        axes = self.indexed
        return jnp.asarray(last_entries([*map(self.start, axes)], [self.shape[a] for a in axes]))


def apply(node: Node, operands: Sequence[Array]) -> Array:
    """The elementwise operation of `node` on other operands."""
    if node.name == "convert_element_type":
        return lax.convert_element_type(operands[0], node.results[0].dtype)
    return node.eqn.primitive.bind(*(vary_like(x, *operands) for x in operands), **node.params)


def _columns(vectors: Sequence[Array]) -> Array:
    return lax.concatenate([lax.expand_dims(x, [1]) for x in vectors], 1)


@dataclasses.dataclass(frozen=True)
class Write:
    """A node that updates `count` windows of `buffer`, each of shape `sizes`."""

    node: Node
    count: int
    sizes: tuple[int, ...]

    @staticmethod
    def of(value: Value) -> "Write | None":
        """The write that makes `value`, if one does and its indices are plain."""
        node = value.node
        if not node or not value.shape or value.size > MAX_INDEX:
            return None
        if node.name == "dynamic_update_slice":
            index, write = node.operands[2], Write(node, 1, node.operands[1].shape)
        elif node.name in SCATTERS:
            (_, index, updates), numbers = node.operands, node.params["dimension_numbers"]
            spans = iter(updates.shape[axis] for axis in numbers.update_window_dims)
            unit = *numbers.inserted_window_dims, *numbers.operand_batching_dims
            sizes = tuple(1 if axis in unit else next(spans) for axis in range(len(value.shape)))
            write = Write(node, math.prod(index.shape[:-1]), sizes)
        else:
            return None
        # XLA checks bounds in the type of the index, so a narrow one has its own rules.
        return write if write.touched and jnp.iinfo(index.dtype).max >= max(value.shape) else None

    @property
    def buffer(self) -> Value:
        return self.node.operands[0]

    @property
    def updates(self) -> Value:
        return self.node.operands[2 if self.node.name in SCATTERS else 1]

    @property
    def touched(self) -> int:
        return self.count * math.prod(self.sizes)

    @property
    def sets(self) -> bool:
        """Whether it replaces the old values, rather than combining them with its own."""
        return self.node.params.get("update_jaxpr") is None

    @property
    def clamps(self) -> bool:
        """Whether a window that is out of bounds is moved into them. If not, it is dropped."""
        return self.node.params.get("mode", _MODES.CLIP) == _MODES.CLIP

    def load(self) -> tuple[Windows, Array]:
        """The windows, by JAX's rules for bad indices, and their updates."""
        shape, updates = self.buffer.shape, self.updates.load()
        if self.node.name in SCATTERS:
            numbers, index = self.node.params["dimension_numbers"], self.node.operands[1].load()
            given = {
                axis: lax.index_in_dim(index, i, index.ndim - 1, keepdims=False)
                for i, axis in enumerate(numbers.scatter_dims_to_operand_dims)
            }
            batch = functools.partial(lax.broadcasted_iota, np.int32, index.shape[:-1])
            batched = map(batch, numbers.scatter_indices_batching_dims)
            given.update(zip(numbers.operand_batching_dims, batched, strict=True))
            inner = numbers.update_window_dims
            updates = lax.transpose(updates, sorted(range(updates.ndim), key=inner.__contains__))
        else:
            given = {axis: x.load() for axis, x in enumerate(self.node.operands[2:])}
        starts, kept = {}, lax.full((self.count,), True)
        for axis, start in given.items():
            limit = shape[axis] - self.sizes[axis]
            if limit or not self.clamps:
                starts[axis], inside = clamp(lax.reshape(start, [self.count]), limit)
                kept = kept if self.clamps else lax.bitwise_and(kept, inside)
        updates = lax.reshape(updates, (self.count, *self.sizes))
        return Windows(shape, self.sizes, starts, kept), updates


def history(value: Value) -> tuple[Value, list[Write]]:
    """The buffer from which writes make `value`, and those writes in order."""
    writes = []
    while write := Write.of(value):
        writes.append(write)
        value = write.buffer
    return value, writes[::-1]


def is_buffer(value: Value) -> bool:
    """Whether `value` is in memory anyway. XLA would otherwise compute it where it is used."""
    while (node := value.node) and not node.bodies:
        if node.name in ("optimization_barrier", "ragged_copy"):
            return True
        if node.name not in (*WRITES, *SLICES) and not reshaped_from(value):
            return False
        value = node.operands[0]
    return value.constant is None


def is_stored(value: Value) -> bool:
    """Whether `value` goes on as a buffer: to an output, a loop or a branch."""
    seen: set[Any] = set()
    stack = list(value.users)
    while stack:
        node = stack.pop()
        if node.name in ("output", "optimization_barrier") or node.bodies:
            return True
        if node not in seen and node.name in _PASS_ON:
            seen.add(node)
            stack += node.results[0].users
    return False

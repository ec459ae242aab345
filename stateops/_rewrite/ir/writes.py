"""Every scatter, `dynamic_update_slice` and ragged copy in one form: updates for windows."""

import abc
import dataclasses
import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import segments
from stateops._core.indices import MAX_INDEX
from stateops._rewrite.ir.axes import SCATTERS
from stateops._rewrite.ir.graph import Missed, Node, Shape, Value
from stateops._rewrite.ir.ranges import Range, bounds, column_bounds
from stateops._rewrite.ir.thresholds import is_minor
from stateops._rewrite.ir.windows import (
    MODES,
    Windows,
    all_of,
    clamp,
    indexed_axes,
    reshaped_sizes,
    starts_in,
)

# For each primitive that writes, the position of its buffer. Its last result is the new buffer.
BUFFER_POSITIONS = {
    **dict.fromkeys(SCATTERS, 0),
    "dynamic_update_slice": 0,
    "ragged_copy": 1,
    "ragged_take": 0,
}
WRITES = set(BUFFER_POSITIONS)


@dataclasses.dataclass(frozen=True)
class Write(abc.ABC):
    """A node that updates up to `count` windows of `buffer`, each of shape `sizes`."""

    node: Node
    count: int
    sizes: Shape

    @staticmethod
    def of(value: Value) -> "Write | None":
        """The write that makes `value`, if one does and its indices are plain."""
        node = value.node
        if not node or node.name not in WRITES or value is not node.results[-1]:
            return None
        if not value.shape or value.size > MAX_INDEX:
            return None
        write: Write
        if node.name == "dynamic_update_slice":
            write = SliceWrite(node, 1, node.operands[1].shape)
        elif node.name in SCATTERS:
            write = ScatterWrite.from_node(node)
        else:
            write = RaggedWrite.from_node(node)
        # XLA checks bounds in the type of the index, so a narrow one has its own rules.
        is_plain = jnp.iinfo(write.index.dtype).max >= max(value.shape)
        return write if write.touched and is_plain else None

    @property
    def buffer(self) -> Value:
        return self.node.operands[BUFFER_POSITIONS[self.node.name]]

    @property
    def result(self) -> Value:
        return self.node.results[-1]

    @property
    @abc.abstractmethod
    def index(self) -> Value:
        """An operand that says where it writes."""

    @property
    def indexed(self) -> list[int]:
        """The axes that a window doesn't span."""
        return indexed_axes(self.buffer.shape, self.sizes)

    @property
    def capacity(self) -> int:
        """How many elements its windows have."""
        return self.count * math.prod(self.sizes)

    @property
    def touched(self) -> int:
        """How many of those it is expected to write."""
        return self.capacity

    @property
    def is_partial(self) -> bool:
        """Whether it leaves most of the buffer as it is."""
        return is_minor(self.touched, self.buffer.size)

    @property
    def sets(self) -> bool:
        """Whether it replaces the old values, rather than combining them with its own."""
        return self.node.params.get("update_jaxpr") is None

    @property
    def is_unique(self) -> bool:
        """Whether no two of its windows start in the same place."""
        return self.count == 1

    def fixed_start(self, axis: int) -> int | None:
        """Where every window starts along `axis`, if that is known and within bounds."""
        start = self._start_bounds(axis)
        is_inside = start.low >= 0 and start.high + self.sizes[axis] <= self.buffer.shape[axis]
        return int(start.low) if is_inside and start.low == start.high else None

    def _start_bounds(self, axis: int) -> Range:
        return Range(0, self.buffer.shape[axis] - self.sizes[axis])

    def require_windows(self, shape: Shape, buffer: Value) -> Shape:
        """The sizes of its windows in `buffer` as it is with `shape`, if `load` can list them."""
        sizes = reshaped_sizes(self.buffer.shape, self.sizes, shape)
        if sizes is None:
            raise Missed("a write to a reshaped view isn't a block of the buffer", buffer)
        if self.capacity > self.buffer.size:
            raise Missed("the lengths of a ragged copy have no bound that is small enough", buffer)
        return sizes

    def load(self, shape: Shape | None = None) -> tuple[Windows, Array]:
        """The windows, by JAX's rules for bad indices, and their updates.

        With `shape`, they are those of the buffer in that shape.
        """
        windows, updates = self._load()
        windows = windows.reshaped(shape or windows.shape)
        return windows, lax.reshape(updates, (self.count, *windows.sizes))

    @abc.abstractmethod
    def _load(self) -> tuple[Windows, Array]: ...

    def _windows(self, given: dict[int, Array], clamps: bool) -> Windows:
        """The windows at the `given` starts. One out of bounds is moved, or else dropped."""
        shape, starts, needed = self.buffer.shape, {}, []
        for axis, start in given.items():
            limit = shape[axis] - self.sizes[axis]
            if limit or not clamps:
                starts[axis], inside = clamp(lax.reshape(start, [self.count]), limit)
                if not clamps:
                    needed.append(inside)
        return Windows(shape, self.sizes, starts, all_of(self.count, needed))


class SliceWrite(Write):
    """A `dynamic_update_slice`."""

    clamps = True

    @property
    def index(self) -> Value:
        return self.node.operands[2]

    @property
    def updates(self) -> Value:
        return self.node.operands[1]

    def _start_bounds(self, axis: int) -> Range:
        return bounds(self.node.operands[2 + axis])

    def _load(self) -> tuple[Windows, Array]:
        given = {axis: x.load() for axis, x in enumerate(self.node.operands[2:])}
        return self._windows(given, clamps=True), self.updates.load()


class ScatterWrite(Write):
    """A scatter of any kind."""

    @classmethod
    def from_node(cls, node: Node) -> "ScatterWrite":
        buffer, index, updates = node.operands
        numbers = node.params["dimension_numbers"]
        spans = iter(updates.shape[axis] for axis in numbers.update_window_dims)
        unit = *numbers.inserted_window_dims, *numbers.operand_batching_dims
        sizes = tuple(1 if axis in unit else next(spans) for axis in range(len(buffer.shape)))
        return cls(node, math.prod(index.shape[:-1]), sizes)

    @property
    def index(self) -> Value:
        return self.node.operands[1]

    @property
    def updates(self) -> Value:
        return self.node.operands[2]

    @property
    def clamps(self) -> bool:
        """Whether a window that is out of bounds is moved into them. If not, it is dropped."""
        return self.node.params["mode"] == MODES.CLIP

    @property
    def is_unique(self) -> bool:
        # JAX's own indexing says so for a slice, but clamping may move one window onto another.
        return self.count == 1 or (self.node.params["unique_indices"] and not self.clamps)

    def _start_bounds(self, axis: int) -> Range:
        numbers = self.node.params["dimension_numbers"]
        if axis in numbers.scatter_dims_to_operand_dims:
            return column_bounds(self.index, numbers.scatter_dims_to_operand_dims.index(axis))
        if axis in numbers.operand_batching_dims:
            return super()._start_bounds(axis)
        return Range(0, 0)

    def _load(self) -> tuple[Windows, Array]:
        numbers, index = self.node.params["dimension_numbers"], self.index.load()
        batches = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
        given = starts_in(index, numbers.scatter_dims_to_operand_dims, *batches)
        updates, inner = self.updates.load(), numbers.update_window_dims
        updates = lax.transpose(updates, sorted(range(updates.ndim), key=inner.__contains__))
        return self._windows(given, self.clamps), updates


class RaggedWrite(Write):
    """The ragged copy of `sequence_slice`, or its transpose, which clears the same rows.

    Each row is a window, and each segment has as many as the longest can have.
    """

    @classmethod
    def from_node(cls, node: Node) -> "RaggedWrite":
        buffer, n = node.results[-1], node.operands[-3]
        axis = len(n.shape) - 1
        longest = min(_source_of(node).shape[axis], buffer.shape[axis], max(bounds(n).high, 0))
        return cls(node, n.size * int(longest), (1,) * (axis + 1) + buffer.shape[axis + 1 :])

    @property
    def index(self) -> Value:
        return self.node.operands[-1]

    @property
    def batch_axes(self) -> int:
        """The number of axes in front of the one that counts rows."""
        return len(self.index.shape) - 1

    @property
    def touched(self) -> int:
        # Segments may repeat a row of the source, but seldom do.
        rows = _source_of(self.node).shape[self.batch_axes] * math.prod(self.index.shape[:-1])
        return min(self.count, rows) * math.prod(self.sizes)

    def can_mask(self, axes: Iterable[int | None]) -> bool:
        """Whether `masked` can leave out a part that is chosen along `axes` of the buffer."""
        return all(axis is not None and axis < self.batch_axes for axis in axes)

    def masked(self, x: Array, wanted: Array) -> Array:
        """The same copy onto `x`, for the elements of the batch that are `wanted`."""
        operands = [value.load() for value in self.node.operands]
        operands[BUFFER_POSITIONS[self.node.name]] = lax.reshape(x, self.buffer.shape)
        operands[-3] = jnp.where(wanted[..., None], operands[-3], 0)
        params = dict(self.node.params)
        if "source" in params:
            params["source"] = _source_of(self.node).aval
        return lax.reshape(self.node.eqn.primitive.bind(*operands, **params)[-1], x.shape)

    def load_both(self) -> tuple[Windows, Windows]:
        """The rows of the source, and those of the destination that they go to."""
        axis, source = self.batch_axes, _source_of(self.node)
        rows = source.shape[axis], self.buffer.shape[axis]
        n, read, at = segments.clip(jnp, rows, *(x.load() for x in self.node.operands[-3:]))
        grid = *n.shape, self.count // n.size
        offsets = lax.broadcasted_iota(np.int32, grid, axis + 1)
        batch = {k: lax.broadcasted_iota(np.int32, grid, k).ravel() for k in range(axis)}
        kept = (offsets < n[..., None]).ravel()

        def windows(shape: Shape, first: Array) -> Windows:
            start = jnp.minimum(first[..., None] + offsets, shape[axis] - 1).ravel()
            return Windows(
                shape, self.sizes[: axis + 1] + shape[axis + 1 :], batch | {axis: start}, kept
            )

        return windows(source.shape, read), windows(self.buffer.shape, at)

    def _load(self) -> tuple[Windows, Array]:
        source, destination = self.load_both()
        if self.node.name == "ragged_take":
            return destination, lax.full((self.count, *self.sizes), 0, self.buffer.dtype)
        return destination, source.read(_source_of(self.node).load())


def _source_of(node: Node) -> Value:
    """The source of a ragged copy or, for its transpose, the cotangent of that."""
    return node.operands[0] if node.name == "ragged_copy" else node.results[0]

"""Every gather and `dynamic_slice` in one form: the contents of windows of a buffer."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.thresholds import is_sparse
from stateops._rewrite.ir.windows import MODES, Windows, clamp, indexed_axes, starts_in

READS = ("gather", "dynamic_slice")


@dataclasses.dataclass(frozen=True)
class Read:
    """A node that reads `count` windows of `buffer`, each of shape `sizes`."""

    node: Node
    count: int
    sizes: Shape

    @staticmethod
    def of(value: Value) -> "Read | None":
        """The read that makes `value`, if one does and its indices are plain."""
        node = value.node
        if not node or node.name not in READS or not value.size:
            return None
        buffer, index = node.operands[0], node.operands[-1]
        if not buffer.shape or buffer.size > MAX_INDEX:
            return None
        if jnp.iinfo(index.dtype).max < max(buffer.shape):
            return None  # XLA checks bounds in the type of the index
        count = math.prod(index.shape[:-1]) if node.name == "gather" else 1
        return Read(node, count, tuple(node.params["slice_sizes"]))

    @property
    def buffer(self) -> Value:
        return self.node.operands[0]

    @property
    def result(self) -> Value:
        return self.node.results[0]

    @property
    def indexed(self) -> list[int]:
        """The axes that a window doesn't span."""
        return indexed_axes(self.buffer.shape, self.sizes)

    def load(self) -> Windows:
        """The windows. One that isn't kept is out of bounds, and reads as the fill value."""
        shape, starts, kept = self.buffer.shape, {}, lax.full((self.count,), True)
        fills = self.node.params.get("mode") == MODES.FILL_OR_DROP
        for axis, start in self._starts().items():
            limit = shape[axis] - self.sizes[axis]
            starts[axis], inside = clamp(lax.reshape(start, [self.count]), limit)
            if fills:
                kept = lax.bitwise_and(kept, inside)
        return Windows(shape, self.sizes, starts, kept)

    def arrange(self, windows: Windows, contents: Array) -> Array:
        """What the node gives if its `windows` hold `contents`."""
        if self.node.name == "dynamic_slice":
            return lax.reshape(contents, self.result.shape)
        if self.node.params["mode"] == MODES.FILL_OR_DROP:
            fill = lax.full_like(contents, self.node.params["fill_value"])
            kept = lax.broadcast_in_dim(windows.kept, contents.shape, [0])
            contents = bits.select(kept, contents, fill)
        inner, shape = self.node.params["dimension_numbers"].offset_dims, self.result.shape
        order = sorted(range(len(shape)), key=inner.__contains__)
        contents = lax.reshape(contents, [shape[axis] for axis in order])
        return lax.transpose(contents, np.argsort(order).tolist())

    def _starts(self) -> dict[int, Array]:
        if self.node.name == "dynamic_slice":
            return {axis: x.load() for axis, x in enumerate(self.node.operands[1:])}
        numbers, index = self.node.params["dimension_numbers"], self.node.operands[1].load()
        batches = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        return starts_in(index, numbers.start_index_map, *batches)


def reads_little(value: Value, user: Node) -> bool:
    """Whether `user` only looks up a small part of `value`."""
    read = Read.of(user.results[0]) if user.results else None
    return read is not None and read.buffer is value and is_sparse(value, read.count, read.sizes)

"""A block that is sliced out of a larger array, such as one layer of a stack."""

import dataclasses

import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.graph import Shape, Value
from stateops._rewrite.ir.values import known
from stateops._rewrite.ir.windows import Windows, clamp

SLICES = {"slice", "dynamic_slice", "unstack", "split"}

Start = Value | int


@dataclasses.dataclass(frozen=True)
class Layer:
    """A block of a stack. Its corner is clamped into bounds, as by `dynamic_slice`."""

    corner: dict[int, Start]  # for the axes that it doesn't span
    shape: Shape

    @staticmethod
    def of(value: Value, stack: Value) -> "Layer | None":
        """The block of `stack` that `value` is, if it is one."""
        if not (node := value.node) or node.operands[:1] != [stack]:
            return None
        corner: dict[int, Start]
        sizes = list(value.shape)
        if node.name == "dynamic_slice":
            corner = dict(enumerate(node.operands[1:]))
        elif node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
            corner = dict(enumerate(map(int, node.params["start_indices"])))
        elif node.name == "unstack":
            corner = {node.params["axis"]: node.results.index(value)}
            sizes.insert(node.params["axis"], 1)
        elif node.name == "split":
            before = node.params["sizes"][: node.results.index(value)]
            corner = {node.params["axis"]: int(sum(before))}
        else:
            return None
        corner = {axis: x for axis, x in corner.items() if sizes[axis] < stack.shape[axis]}
        return Layer(corner, tuple(sizes))

    def fixed_start(self, axis: int, stack: Value) -> int | None:
        """Where it starts along `axis`, if that is known."""
        at = self.corner.get(axis, 0)
        number = at if isinstance(at, int) else known(at)
        if number is None:
            return None
        return min(max(int(number), 0), stack.shape[axis] - self.shape[axis])

    def read(self, stored: Array) -> Array:
        """The block, inside `emit`."""
        if not self.corner:
            return stored
        starts = self._starts(stored.shape)
        return lax.dynamic_slice(stored, starts, self.shape, allow_negative_indices=False)

    def window(self, stack: Shape) -> Windows:
        """The block as one window, inside `emit`."""
        starts = {axis: x[None] for axis, x in enumerate(self._starts(stack))}
        return Windows(stack, self.shape, starts, lax.full((1,), True))

    def locate(self, stored: Array, windows: Windows, updates: Array) -> tuple[Windows, Array]:
        """Windows of the block as windows of the stack, inside `emit`."""
        corner = self._starts(stored.shape)
        starts = {axis: windows.start(axis) + x for axis, x in enumerate(corner)}
        return Windows(stored.shape, windows.sizes, starts, windows.kept), updates

    def _starts(self, stack: Shape) -> list[Array]:
        starts = []
        for axis, size in enumerate(self.shape):
            at = self.corner.get(axis, 0)
            if isinstance(at, int):
                starts.append(lax.full((), at, np.int32))
            else:
                starts.append(clamp(lax.reshape(at.load(), ()), stack[axis] - size)[0])
        return starts

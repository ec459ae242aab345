"""Where the rows of a queue lie, given its offset."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.axes import reshaped_axis
from stateops._rewrite.ir.control import batch_shape
from stateops._rewrite.ir.graph import Missed, Shape, Value
from stateops._rewrite.ir.layers import Layer
from stateops._rewrite.ir.reads import Read
from stateops._rewrite.ir.thresholds import is_sparse
from stateops._rewrite.ir.values import varies
from stateops._rewrite.ir.versions import Step
from stateops._rewrite.ir.windows import Windows, reshaped_sizes
from stateops._rewrite.simplify.queues.shifts import Shift


@dataclasses.dataclass(frozen=True)
class Queue:
    """A buffer of `shape` that shifts along `axis`, with an offset for each of its `lanes`."""

    shape: Shape
    axis: int
    lanes: frozenset[int]

    @staticmethod
    def of(shifts: list[Shift], steps: list[Step], buffer: Value) -> "Queue":
        """The queue on which `steps` can be taken."""
        shape, axis = shifts[0].new.shape, shifts[0].axis
        if any((x.new.shape, x.axis) != (shape, axis) for x in shifts):
            raise Missed("it is shifted along two axes", buffer)
        lanes = set().union(*(x.lanes for x in shifts))
        for step in steps:
            batch = len(batch_shape(step.node))
            own = varies(step.node.operands[0]) if step.node.name == "select_n" else range(batch)
            found = [reshaped_axis(step.new.shape, k, shape) for k in own if step.new.shape[k] > 1]
            if None in found or step.new.shape[:batch] != shape[:batch]:
                raise Missed("a select chooses among its rows in another shape", buffer)
            lanes |= {k for k in found if k is not None}
        if axis in lanes:
            raise Missed("a select chooses among the rows that shift", buffer)
        return Queue(shape, axis, frozenset(lanes))

    def require_few_writes(self, shifts: list[Shift], steps: list[Step], buffer: Value) -> None:
        """Raises unless the writes among `steps`, and the new rows, beat a pass over the buffer."""
        shape, axis = self.shape, self.axis
        for step in steps:
            write = None if Shift.of(step.new) else step.write
            if write and not self.is_few(write.count, write.require_windows(shape, buffer), buffer):
                raise Missed("a write reaches too many of the rows that shift", buffer)
        for fill in (fill for shift in shifts for fill in shift.fills):
            if not self.is_few(1, (*shape[:axis], fill.count, *shape[axis + 1 :]), buffer):
                raise Missed("its new rows are too many, or too short, to write apart", buffer)

    @property
    def cuts(self) -> list[int]:
        """The axes along which a window is cut, since its parts move differently."""
        return sorted({self.axis, *self.lanes})

    @property
    def offset_shape(self) -> Shape:
        return tuple(n if axis in self.lanes else 1 for axis, n in enumerate(self.shape))

    def is_few(self, count: int, sizes: Shape, buffer: Value) -> bool:
        """Whether to visit such windows beats a pass over the buffer."""
        runs = 1 + self.cuts[-1]  # the axes before each contiguous run
        return is_sparse(buffer, count * math.prod(sizes[:runs]), sizes[runs:])

    def is_lookup(self, value: Value, view: Value) -> bool:
        """Whether `value` is a few rows of `view`, which is the buffer in some shape."""
        if (read := Read.of(value)) and read.buffer is view:
            count, sizes = read.count, read.sizes
        elif layer := Layer.of(value, view):
            count, sizes = 1, layer.shape
        else:
            return False
        block = reshaped_sizes(view.shape, sizes, self.shape)
        return value.size > 0 and block is not None and self.is_few(count, block, view)

    # The methods below run inside `emit`.

    def advanced(self, offset: Array, by: Array) -> Array:
        """`(offset + by) % n`, where neither is above `n`."""
        total, n = offset + by, np.int32(self.shape[self.axis])
        return jnp.where(total >= n, total - n, total)

    def locate(self, offset: Array, windows: Windows, updates: Array) -> tuple[Windows, Array]:
        """Windows of the queue, and their `updates`, as they are stored."""
        windows, updates = windows.split(self.cuts, updates)
        by = windows.corners().read(offset).ravel()
        starts = windows.starts | {self.axis: self.advanced(windows.start(self.axis), by)}
        return dataclasses.replace(windows, starts=starts), updates

    def look_up(self, stored: Array, offset: Array, value: Value, view: Value) -> Array:
        """The `value` for which `is_lookup` holds."""
        if read := Read.of(value):
            windows = read.load()
            return read.arrange(windows, self._contents(stored, offset, windows))
        layer = Layer.of(value, view)
        assert layer is not None
        return self._contents(stored, offset, layer.window(view.shape)).reshape(value.shape)

    def _contents(self, stored: Array, offset: Array, windows: Windows) -> Array:
        whole = windows.reshaped(self.shape)
        unused = lax.full((whole.count, *whole.sizes), False)
        rows = self.locate(offset, whole, unused)[0].read(stored)
        # `split` has put the axes that it cuts in front of the others.
        others = [axis for axis in range(len(self.shape)) if axis not in self.cuts]
        order = [*self.cuts, *others]
        rows = rows.reshape(whole.count, *(whole.sizes[axis] for axis in order))
        rows = lax.transpose(rows, [0, *(1 + order.index(axis) for axis in range(len(order)))])
        return rows.reshape(windows.count, *windows.sizes)

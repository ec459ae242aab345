"""Computing a value on only the rows that its patches have touched, inside `emit`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.repeats import last_entries
from stateops._rewrite.ir import thresholds
from stateops._rewrite.ir.axes import REDUCTIONS, follow_axis
from stateops._rewrite.ir.control import captured_from
from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.reads import Read
from stateops._rewrite.ir.values import ELEMENTWISE, PLACEMENTS, apply
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write
from stateops._rewrite.simplify.sparse.background import ROW_LOCAL, Backgrounds, Patch
from stateops._rewrite.simplify.sparse.sharing import share

# For each axis that counts rows, the axis of a value that runs along it, if one does.
RowAxes = tuple[int | None, ...]
_MOST_STEPS = 64  # how far back a value without patches is computed again


def row_sizes(shape: Shape, axes: Sequence[int | None]) -> Shape:
    """The shape of one row."""
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def row_count(patches: Sequence[Patch]) -> int:
    """How many rows the patches name, with repeats."""
    return sum(x.count * math.prod(x.sizes[a] for a in x.indexed) for x, _ in patches)


def may_repeat(patches: Sequence[Patch]) -> bool:
    """Whether the patches may name a row twice."""
    if len(patches) > 1:
        return True
    write = patches[0].write
    has_single_rows = row_count(patches) == write.count
    return write.count > 1 and not (write.is_unique and has_single_rows)


def is_worth_it(write: Write, count: int, merges: bool) -> bool:
    """Whether to compute `count` rows like those of `write` beats a pass over its buffer."""
    if merges:
        count *= thresholds.MERGE_COST
    return thresholds.is_sparse(write.buffer, count, row_sizes(write.buffer.shape, write.indexed))


class Rows:
    """The rows of some patches, in a value of `shape`, as a list that may have repeats.

    The contents of a row are right only at the last entry that names it, which `is_last` marks.
    """

    def __init__(
        self,
        backgrounds: Backgrounds,
        shape: Shape,
        patches: Sequence[Patch],
        partitioned: bool,
        looked_up: Windows | None = None,
    ) -> None:
        self._backgrounds, self._partitioned = backgrounds, partitioned
        self._axes = tuple(sorted(patches[0].axes))
        self._computed: dict[tuple[Value, RowAxes], Array] = {}
        self._parts: dict[tuple[Node, RowAxes], tuple[int, Array, Array]] = {}
        columns: list[list[Array]] = []
        count = 0
        for write, axes in patches:
            windows, updates = write.load()
            windows, updates = windows.split(write.indexed, updates)
            own = tuple(write.indexed[axes.index(axis)] for axis in self._axes)
            self._parts[write.node, own] = count, self._shared(windows.kept), self._shared(updates)
            columns.append([windows.start(axis) for axis in own])
            count += windows.count
        if looked_up is not None:
            columns.append([looked_up.start(axis) for axis in self._axes])
        self._starts = [self._shared(jnp.concatenate(x)) for x in zip(*columns, strict=True)]
        self.count = len(self._starts[0])
        entries = lax.iota(np.int32, self.count)
        self._is_merged = looked_up is not None or may_repeat(patches)
        if self._is_merged:
            sizes = [shape[axis] for axis in self._axes]
            self.last = self._shared(jnp.asarray(last_entries(self._starts, sizes)))
            self.is_last = self.last == entries
        else:
            self.last, self.is_last = entries, next(iter(self._parts.values()))[1]

    def windows(self, shape: Shape) -> Windows:
        """Each row once, in a value that has them along the same axes."""
        starts = dict(zip(self._axes, self._starts, strict=True))
        return Windows(shape, row_sizes(shape, self._axes), starts, self.is_last, is_unique=True)

    def of(self, value: Value) -> Array:
        """The rows of such a value, as the contents of its `windows`."""
        rows = self._compute(value, self._axes, _MOST_STEPS)
        return self._shared(
            jnp.broadcast_to(rows, (self.count, *row_sizes(value.shape, self._axes)))
        )

    def _shared(self, x: Array) -> Array:
        """`x`, with all its entries on every device, which then needn't exchange a buffer."""
        return share(x) if self._partitioned else x

    def _compute(self, value: Value, axes: RowAxes, steps: int) -> Array:
        """The rows of `value`, with size 1 on any axis along which they are known not to vary."""
        axes = tuple(
            None if a is None or not value.shape or value.shape[a] == 1 else a for a in axes
        )
        if (value, axes) not in self._computed:
            self._computed[value, axes] = self._compute_anew(value, axes, steps)
        return self._computed[value, axes]

    def _compute_anew(self, value: Value, axes: RowAxes, steps: int) -> Array:
        node, patches = value.node, self._backgrounds.of(value).patches
        if patches and not self._backgrounds.is_needed_whole(value):
            steps = _MOST_STEPS
        elif any(not any(x.write.node is other for other, _ in self._parts) for x in patches):
            steps = 0  # it is an earlier update, which is made in its own right
        if node is None and patches and (outer := captured_from(value)):
            return self._compute(outer, axes, steps)
        if node is not None and node.name in PLACEMENTS:
            return self._compute(node.operands[0], axes, steps)
        if node is not None and (node, axes) in self._parts and (write := Write.of(value)):
            return self._after_write(write, axes, steps)
        has_rows = any(axis is not None for axis in axes)
        rows = None
        if node and node.name in ROW_LOCAL and has_rows and steps:
            rows = self._apply(node, axes, steps - 1)
        return self._gather(value, axes) if rows is None else rows

    def _gather(self, value: Value, axes: RowAxes) -> Array:
        starts = {a: x for a, x in zip(axes, self._starts, strict=True) if a is not None}
        if not starts:
            return value.load()[None]
        windows = Windows(value.shape, row_sizes(value.shape, axes), starts, self.is_last)
        return windows.sample(value)

    def _after_write(self, write: Write, axes: RowAxes, steps: int) -> Array:
        """Does the write on a table with an entry for each row, so that repeats meet as before."""
        first, kept, updates = self._parts[write.node, axes]
        shape = self.count, *updates.shape[1:]
        table = jnp.broadcast_to(self._compute(write.buffer, axes, steps), shape)
        at = lax.slice_in_dim(self.last, first, first + len(updates))
        entries = Windows(shape, (1, *shape[1:]), {0: at}, kept)
        return entries.write(table, updates[:, None], like=write.node)

    def _apply(self, node: Node, axes: RowAxes, steps: int) -> Array | None:
        if node.name in ELEMENTWISE:
            operands = [self._compute(x, axes, steps) for x in node.operands]
            return apply(
                node,
                [
                    x if y.shape else x.reshape(())
                    for x, y in zip(operands, node.operands, strict=True)
                ],
            )
        (operand,), result = node.operands, node.results[0]
        sources = {follow_axis(node, 0, axis): axis for axis in range(len(operand.shape))}
        if node.name != "broadcast_in_dim" and not all(a is None or a in sources for a in axes):
            return None
        inner = tuple(None if axis is None else sources.get(axis) for axis in axes)
        rows = self._compute(operand, inner, steps)
        if not operand.shape:
            return rows.reshape((1,) * (1 + len(result.shape)))
        if node.name == "broadcast_in_dim":
            order = [0, *(axis + 1 for axis in node.params["broadcast_dimensions"])]
            sizes = dict(zip(order, rows.shape, strict=True))
            shape = [sizes.get(axis, 1) for axis in range(1 + len(result.shape))]
            return lax.broadcast_in_dim(rows, shape, order)
        if node.name == "transpose":
            return lax.transpose(rows, [0, *(axis + 1 for axis in node.params["permutation"])])
        rows = jnp.broadcast_to(rows, (len(rows), *row_sizes(operand.shape, inner)))
        if node.name in REDUCTIONS:
            return reduce_like(node, rows, [axis + 1 for axis in node.params["axes"]])
        return rows.reshape(len(rows), *row_sizes(result.shape, axes))


def reads_rows(read: Read, axes: tuple[int, ...]) -> bool:
    """Whether each window of `read` is one row along `axes`."""
    return tuple(read.indexed) == axes and all(read.sizes[axis] == 1 for axis in axes)


def look_up(
    read: Read, backgrounds: Backgrounds, patches: Sequence[Patch], partitioned: bool
) -> Array:
    """The result of a `read` of rows, from a value that has these `patches`."""
    windows = read.load()
    rows = Rows(backgrounds, windows.shape, patches, partitioned, windows)
    contents = rows.of(read.buffer).at[rows.last[-read.count :]].get(mode="promise_in_bounds")
    return read.arrange(windows, contents)


def reduce_like(node: Node, x: Array, axes: Sequence[int]) -> Array:
    """The reduction of `node`, on `axes` of `x`."""
    params = {key: None for key in node.params if key == "out_sharding"}
    return node.eqn.primitive.bind(x, axes=tuple(axes), **params)

"""Every way to move the rows of a buffer along, in one form: a rotation, and then a few writes."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.indices import MAX_INDEX
from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.layers import Layer
from stateops._rewrite.ir.reads import Read
from stateops._rewrite.ir.thresholds import is_large, is_minor
from stateops._rewrite.ir.windows import MODES
from stateops._rewrite.ir.writes import ScatterWrite, SliceWrite, Write

# The primitives that may end a shift.
SHIFTS = ("concatenate", "slice", "dynamic_slice", "gather", "dynamic_update_slice", "scatter")


class Fill(NamedTuple):
    """`count` rows of `source`, from `first`, which go to position `at` after the rotation."""

    at: int
    source: Value
    first: int
    count: int  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class Shift:
    """Makes `new[i] = old[(i + by) % n]` along `axis`, except where it `fills` in other rows.

    Attributes:
        by: A number, or the read of a doubled buffer that `jnp.roll` makes for a traced shift.
        inner: The large value between `old` and `new`, which nothing else uses.
    """

    old: Value
    new: Value
    axis: int
    by: int | Read
    inner: Value
    fills: tuple[Fill, ...] = ()

    @staticmethod
    def of(value: Value) -> "Shift | None":
        """The shift that makes `value`, if one does."""
        node = value.node
        if node is None or node.name not in SHIFTS or not is_large(value):
            return None
        if node.name == "concatenate":
            shift = _joined(node)
        elif node.name in ("dynamic_update_slice", "scatter"):
            shift = _overwritten(value)
        else:
            shift = _cut(value)
        if shift is None or shift.old.shape != value.shape or 2 * value.size > MAX_INDEX:
            return None
        filled = sum(fill.count for fill in shift.fills)
        if len(shift.inner.users) > 1 or not is_minor(2 * filled, value.shape[shift.axis]):
            return None
        return shift

    @property
    def lanes(self) -> set[int]:
        """The axes along which `by` may differ."""
        if isinstance(self.by, int):
            return set()
        return set(self.by.indexed) - {self.axis}

    def load(self) -> Array:
        """`by`, from 0 to `n`, with the rank of the buffer, inside `emit`."""
        shape = [n if axis in self.lanes else 1 for axis, n in enumerate(self.new.shape)]
        if isinstance(self.by, int):
            return lax.full(shape, self.by % self.new.shape[self.axis], np.int32)
        return self.by.load().start(self.axis).reshape(shape)


def _rows_of(value: Value, shape: Shape) -> tuple[Value, int, int] | None:
    """If `value` is a run of the rows of an array of `shape`: that, the axis, and the first row."""
    if value.node is None or value.made_by not in ("slice", "split"):
        return None
    source = value.node.operands[0]
    layer = Layer.of(value, source)
    if layer is None or source.shape != shape or len(layer.corner) != 1:
        return None
    ((axis, first),) = layer.corner.items()
    return (source, axis, first) if isinstance(first, int) else None


def _placed(node: Node) -> list[tuple[int, Value]]:
    """The operands of a `concatenate`, each with its position in the result."""
    sizes = [x.shape[node.params["dimension"]] for x in node.operands]
    return list(zip(itertools.accumulate([0, *sizes]), node.operands, strict=False))


def _joined(node: Node) -> Shift | None:
    """`concatenate([x[k:], rows])`, which is also how `jnp.roll` shifts by a known number."""
    (result,), axis, parts = node.results, node.params["dimension"], _placed(node)
    start, most = max(parts, key=lambda part: part[1].size)
    found = _rows_of(most, result.shape)
    if found is None or found[1] != axis or found[2] == start:
        return None
    fills = tuple(Fill(at, x, 0, x.shape[axis]) for at, x in parts if at != start and x.size)
    return Shift(found[0], result, axis, found[2] - start, most, fills)


def _overwritten(result: Value) -> Shift | None:
    """`x.at[:-k].set(x[k:])`."""
    write = Write.of(result)
    if not isinstance(write, SliceWrite | ScatterWrite) or not write.sets or write.count != 1:
        return None
    found = _rows_of(write.updates, result.shape)
    if found is None or found[0] is not write.buffer or write.sizes != write.updates.shape:
        return None
    old, axis, first = found
    starts = [write.fixed_start(k) for k in range(len(old.shape))]
    start = starts[axis]
    if start is None or None in starts or start == first:
        return None
    stop = start + write.sizes[axis]
    kept = Fill(0, old, 0, start), Fill(stop, old, stop, old.shape[axis] - stop)
    return Shift(old, result, axis, first - start, write.updates, tuple(x for x in kept if x.count))


def _cut(result: Value) -> Shift | None:
    """`concatenate([x, rows])[k:]`, and a traced `jnp.roll`, which cuts `concatenate([x, x])`."""
    assert result.node is not None
    joined = result.node.operands[0]
    if joined.node is None or joined.made_by != "concatenate":
        return None
    axis, parts = joined.node.params["dimension"], _placed(joined.node)
    start, old = max(parts, key=lambda part: part[1].size)
    if read := Read.of(result):
        is_doubled = joined.node.operands == [old, old]
        return Shift(old, result, axis, read, joined) if is_doubled and _rolls(read, axis) else None
    found = _rows_of(result, joined.shape)
    if found is None or found[1] != axis:
        return None
    first, fills = found[2], []
    for at, part in parts:
        low, high = max(at, first), min(at + part.shape[axis], first + result.shape[axis])
        if at != start and low < high:
            fills.append(Fill(low - first, part, low - at, high - low))
    return Shift(old, result, axis, first - start, joined, tuple(fills))


def _rolls(read: Read, axis: int) -> bool:
    """Whether `read` takes one window for each element along its leading axes, in their order."""
    if read.node.name == "dynamic_slice":
        return True
    numbers, shape = read.node.params["dimension_numbers"], read.result.shape
    batch = tuple(range(len(read.node.operands[1].shape) - 1))
    return (
        read.node.params["mode"] != MODES.FILL_OR_DROP
        and numbers.operand_batching_dims == numbers.start_indices_batching_dims == batch
        and numbers.offset_dims == tuple(range(len(batch), len(shape)))
        and axis >= len(batch)
    )


def rotate(x: Array, axis: int, by: Array) -> Array:
    """`x[(i + by) % n]` along `axis`. `by` has the rank of `x`, and is from 0 to `n`."""
    lane = next((k for k, n in enumerate(by.shape) if n > 1), None)
    if lane is None:
        doubled = jnp.concatenate([x, x], axis)
        return lax.dynamic_slice_in_dim(
            doubled, by.reshape(()), x.shape[axis], axis, allow_negative_indices=False
        )
    within = axis - 1 if lane < axis else axis
    return jax.vmap(lambda x, by: rotate(x, within, by), lane, lane)(x, by)

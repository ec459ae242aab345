"""Masks become row writes: `where(positions == i, row, x)` visits only row `i`.

This is safe when the mask can be true at one position of an axis at most: it compares the positions
along that axis with an integer that doesn't vary along it, perhaps `&` something else. The whole
select is still computed, but only at that position. If `i` is negative or too large, it is computed
at the nearest row, where the mask is false, so nothing changes.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._rewrite.ir.control import captured_from
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Value
from stateops._rewrite.ir.thresholds import is_large, is_sparse
from stateops._rewrite.ir.values import DEPTH, Axes, holds, known, unbroadcast, varies
from stateops._rewrite.ir.versions import is_buffer, is_returned, is_stored
from stateops._rewrite.ir.windows import Windows, clamp
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["select_n"], Stage.SIMPLIFY, done="a mask became a row write")
def write_rows(result: Value, context: Context) -> Rewrite | None:
    """Matches a select that takes one row from elsewhere and the rest from a buffer."""
    node = result.node
    if node is None or not is_large(result) or result.size > MAX_INDEX:
        return None
    mask, *cases = node.operands
    if mask.dtype != np.bool_ or len(cases) != 2:
        return None
    for truth in (True, False):
        buffer = cases[0] if truth else cases[1]
        is_base = is_buffer(buffer) or (known(buffer) == 0 and _is_only_summed(result))
        if is_base and (found := _only_at(mask, None, truth)):
            break
    else:
        return None
    (axis, index, index_axes), shape = found, buffer.shape
    batch = sorted(varies(index, index_axes))  # each element along these has its own index
    grid = [shape[i] for i in batch]
    count = math.prod(grid)
    sizes = tuple(1 if i in (axis, *batch) else n for i, n in enumerate(shape))
    if not is_sparse(buffer, count, sizes) or (is_buffer(buffer) and not is_stored(result)):
        return None
    if is_returned(buffer):
        raise Missed("the old value is returned too", buffer)

    def rewritten() -> Array:
        starts = {i: lax.broadcasted_iota(np.int32, grid, k).ravel() for k, i in enumerate(batch)}
        kept = lax.full([count], True)
        at = Windows(shape, sizes, starts, kept).corners().sample(index, index_axes)
        starts[axis], _ = clamp(at.ravel(), shape[axis] - 1)
        windows, x = Windows(shape, sizes, starts, kept), buffer.load()
        if_false, if_true = (windows.read(x) if y is buffer else windows.sample(y) for y in cases)
        return windows.write(x, bits.select(windows.sample(mask), if_true, if_false))

    return Rewrite(buffer, lambda: result.graph.replace(result, emit(node, rewritten)))


def _is_only_summed(value: Value) -> bool:
    """Whether `value` is like the gradient of the row that a mask has picked."""
    return all(user.name == "reduce_sum" for user in value.users)


def _only_at(
    mask: Value, axes: Axes | None, truth: bool, depth: int = DEPTH
) -> tuple[int, Value, Axes] | None:
    """An axis and an index with its axes, such that `mask` is `truth` at that index or nowhere."""
    mask, axes = unbroadcast(mask, axes)
    if not (node := mask.node) or not depth:
        return None
    if node.name == "not":
        return _only_at(node.operands[0], axes, not truth, depth - 1)
    if node.name == ("and" if truth else "or"):
        return next(
            filter(None, (_only_at(x, axes, truth, depth - 1) for x in node.operands)), None
        )
    if node.name == ("eq" if truth else "ne"):
        for positions, index in (node.operands, node.operands[::-1]):
            axis = _counts_along(positions, axes)
            if axis is not None and axis not in varies(index, axes):
                return axis, index, axes
    return None


def _counts_along(value: Value, axes: Axes) -> int | None:
    """The axis along which `value` is 0, 1, 2 and so on."""
    value, axes = unbroadcast(value, axes)
    if outer := captured_from(value):
        return _counts_along(outer, axes)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return None
    if (node := value.node) and node.name == "iota":
        dimension = node.params["dimension"]
        return axes[dimension] if value.shape[dimension] <= jnp.iinfo(value.dtype).max + 1 else None
    if node and node.name == "convert_element_type" and holds(value.dtype, node.operands[0].dtype):
        return _counts_along(node.operands[0], axes)
    return None

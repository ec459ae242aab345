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
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import (
    DEPTH,
    Axes,
    holds,
    is_large,
    require_untyped_sharding,
    unbroadcast,
    varies,
)
from stateops._rewrite.writes import Windows, clamp, is_buffer, is_sparse, is_stored


def write_rows(graph: Graph, node: Node) -> Value | None:
    """Rewrites a select that takes one row from elsewhere and the rest from a buffer."""
    (mask, *cases), (result,) = node.operands, node.results
    if not is_large(result) or mask.dtype != np.bool_ or len(cases) != 2 or result.size > MAX_INDEX:
        return None
    for truth in (True, False):
        buffer = cases[not truth]
        if is_buffer(buffer) and (found := _only_at(mask, None, truth)):
            break
    else:
        return None
    (axis, index, index_axes), shape = found, buffer.shape
    batch = sorted(varies(index, index_axes))  # each element along these has its own index
    grid = [shape[i] for i in batch]
    count = math.prod(grid)
    sizes = tuple(1 if i in (axis, *batch) else n for i, n in enumerate(shape))
    if not is_sparse(buffer, count, sizes) or not is_stored(result):
        return None
    require_untyped_sharding(graph, buffer)
    if graph.output in buffer.users:
        raise Missed("the old value is returned too", buffer)

    def rewritten() -> Array:
        starts = {i: lax.broadcasted_iota(np.int32, grid, k).ravel() for k, i in enumerate(batch)}
        kept = lax.full([count], True)
        at = Windows(shape, sizes, starts, kept).corners().sample(index, index_axes)
        starts[axis], _ = clamp(at.ravel(), shape[axis] - 1)
        windows, x = Windows(shape, sizes, starts, kept), buffer.load()
        old, new = windows.read(x), windows.sample(cases[truth])
        rows = bits.select(windows.sample(mask), *((new, old) if truth else (old, new)))
        return windows.write(x, rows)

    graph.replace(result, graph.emit(node, rewritten)[0])
    return buffer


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
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return None
    if (node := value.node) and node.name == "iota":
        dimension = node.params["dimension"]
        return axes[dimension] if value.shape[dimension] <= jnp.iinfo(value.dtype).max + 1 else None
    if node and node.name == "convert_element_type" and holds(value.dtype, node.operands[0].dtype):
        return _counts_along(node.operands[0], axes)
    return None

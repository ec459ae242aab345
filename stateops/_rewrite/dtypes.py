"""Converted dtypes: a write of a few rows doesn't convert the whole buffer and back.

The user's own round trip, `x.astype(wide).at[i].set(row).astype(x.dtype)`, casts only the rows.
This is safe when `wide` holds every value of `x`, and the writes only set values.

XLA's CPU back end makes such a round trip itself for 8-bit and 4-bit types, and in older versions
for bfloat16. There a write goes through the kernel of `sequence_slice`. This is safe when the write
only sets values: each window is cut into rows, and of several for one row the last is kept, as XLA
does on a CPU. A write that adds is left alone, since XLA sums repeated indices in float32.
"""

import math

import jax
import numpy as np
from jax import Array, lax

from stateops._core.bits import cpu_converts
from stateops._core.repeats import last_entries
from stateops._dispatch.target import Target
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import holds, is_large, require_untyped_sharding
from stateops._rewrite.writes import Write, history, is_buffer, is_sparse


def cast_rows(graph: Graph, node: Node) -> Value | None:
    """Rewrites a cast of a buffer that was cast the other way to be written."""
    (result,), (wide, writes) = node.results, history(node.operands[0])
    if not (is_large(result) and writes and wide.node and wide.made_by == node.name):
        return None
    (buffer,) = wide.node.operands
    if buffer.dtype != result.dtype or 2 * sum(write.touched for write in writes) > buffer.size:
        return None
    require_untyped_sharding(graph, buffer)
    if not holds(wide.dtype, buffer.dtype):
        raise Missed(f"the round trip through {wide.dtype} may change its values", buffer)
    if not all(write.sets for write in writes):
        raise Missed(f"the write does arithmetic in {wide.dtype}", buffer)
    if any(len(write.node.results[0].users) > 1 for write in writes):
        raise Missed(f"the written buffer is also read as {wide.dtype}", buffer)

    def rewritten() -> Array:
        x = buffer.load()
        for windows, updates in map(Write.load, writes):
            x = windows.write(x, lax.convert_element_type(updates, x.dtype))
        return x

    graph.replace(result, graph.emit(node, rewritten)[0])
    return buffer


def use_kernel(graph: Graph, node: Node, target: Target) -> Value | None:
    """Rewrites a write for which XLA would convert the whole buffer."""
    (result,) = node.results
    if target.platform != "cpu" or not is_large(result) or not cpu_converts(result.dtype):
        return None
    if not (write := Write.of(result)) or not is_buffer(buffer := write.buffer):
        return None
    shape, sizes = buffer.shape, write.sizes
    # A row is what a window spans after the last axis that it doesn't.
    rank = 1 + max((axis for axis, n in enumerate(shape) if sizes[axis] < n), default=0)
    count, width = write.count * math.prod(sizes[:rank]), math.prod(shape[rank:])
    if not is_sparse(buffer, count, [width]):
        return None
    if not write.sets:
        raise Missed(f"the write does arithmetic on {buffer.dtype}", buffer)
    if target.partitioned or target.exported:
        raise Missed("the kernel can't be partitioned or exported", buffer)
    if width * jax.dtypes.itemsize_bits(buffer.dtype) % 8:
        raise Missed("its rows aren't whole bytes", buffer)

    def rewritten() -> Array:
        windows, updates = write.load()
        grid = write.count, *sizes[:rank]
        at = lax.full(grid, 0, np.int32)
        for axis in range(rank):
            start = lax.broadcast_in_dim(windows.start(axis), grid, [0])
            at = at * shape[axis] + start + lax.broadcasted_iota(np.int32, grid, axis + 1)
        at, kept = at.ravel(), lax.broadcast_in_dim(windows.kept, grid, [0]).ravel()
        rows, order = buffer.load().reshape(-1, width), lax.iota(np.int32, count)
        if write.count > 1:
            kept &= last_entries([at, kept.astype(np.int32)], [len(rows), 2]) == order
        source, n = updates.reshape(-1, width), kept.astype(np.int32)
        return sequence_slice(source, rows, n, order, at, mode="drop").reshape(shape)

    graph.replace(result, graph.emit(node, rewritten)[0])
    return buffer

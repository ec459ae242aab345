"""A write to a narrow type goes through the kernel of `sequence_slice`.

XLA's CPU back end converts all of a buffer of an 8-bit or 4-bit type to write one row, as older
versions do for bfloat16. This is safe when the write only sets values: each window is cut into
rows, and of several for one row the last is kept, as XLA does on a CPU. A write that adds is left
alone if an index may repeat, since XLA sums those in float32.
"""

import math

import jax
import numpy as np
from jax import Array, lax

from stateops._core.repeats import last_entries
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._rewrite.ir.axes import SCATTERS
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Value
from stateops._rewrite.ir.thresholds import is_large, is_sparse
from stateops._rewrite.ir.versions import is_buffer
from stateops._rewrite.ir.writes import Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._xla.versions import cpu_converts


@rule([*SCATTERS, "dynamic_update_slice"], Stage.LOWER, done="a write goes through our own kernel")
def use_kernel(result: Value, context: Context) -> Rewrite | None:
    """Matches a write for which XLA would convert the whole buffer."""
    target = context.target
    if target.platform != "cpu" or not is_large(result) or not cpu_converts(result.dtype):
        return None
    write = Write.of(result)
    if write is None or not is_buffer(buffer := write.buffer):
        return None
    shape = buffer.shape
    # A row is what a window spans after the last axis that it doesn't.
    rank = 1 + write.indexed[-1]
    count, width = write.count * math.prod(write.sizes[:rank]), math.prod(shape[rank:])
    if not is_sparse(buffer, count, [width]):
        return None
    adds_once = write.node.name == "scatter-add" and write.is_unique and count == write.count
    if not write.sets and not adds_once:
        raise Missed(f"the write does arithmetic on {buffer.dtype}", buffer)
    if target.partitioned or target.exported:
        raise Missed("the kernel can't be partitioned or exported", buffer)
    if width * jax.dtypes.itemsize_bits(buffer.dtype) % 8:
        raise Missed("its rows aren't whole bytes", buffer)

    def rewritten() -> Array:
        windows, updates = write.load()
        if adds_once:
            updates = windows.read(buffer.load()) + updates
        windows, updates = windows.split(range(rank), updates)
        rows, order = buffer.load().reshape(-1, width), lax.iota(np.int32, count)
        at, kept = windows.start(0), windows.kept
        for axis in range(1, rank):
            at = at * shape[axis] + windows.start(axis)
        if write.count > 1 and not (write.is_unique and count == write.count):
            kept &= last_entries([at, kept.astype(np.int32)], [len(rows), 2]) == order
        source, n = updates.reshape(-1, width), kept.astype(np.int32)
        return sequence_slice(source, rows, n, order, at, mode="drop").reshape(shape)

    return Rewrite(buffer, lambda: result.graph.replace(result, emit(write.node, rewritten)))

"""A reset touches only what is reset: `where(done, fresh, x)` copies the blocks that are `done`.

This is safe because the mask is the same all over each block, so the select only moves whole ones.
A ragged copy does that, with a length of zero for the others. Only on a CPU is that known to pay.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.indices import MAX_INDEX
from stateops._dispatch.target import Target
from stateops._native import library
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._rewrite.ir.control import Carry, input_position
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.lanes import is_chosen
from stateops._rewrite.ir.thresholds import is_a_block, is_large, is_minor
from stateops._rewrite.ir.values import varies, views
from stateops._rewrite.ir.versions import (
    NESTED_SELECTS,
    Reach,
    all_steps,
    is_buffer,
    is_handed_on,
    reset_from,
    steps_to,
    writes_in,
)
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import WRITES, ScatterWrite, SliceWrite
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["select_n"], Stage.SIMPLIFY, done="a reset touches only what is done")
def reset_blocks(result: Value, context: Context) -> Rewrite | None:
    """Matches a select between a buffer and fresh contents, for each element of a batch."""
    select = result.node
    if select is None or context.target.platform != "cpu" or result.size > MAX_INDEX:
        return None
    buffer = reset_from(result) if is_large(result) else None
    if buffer is None or not _is_given_up(buffer, select) or not _is_state(buffer, result):
        return None
    which, *cases = select.operands
    case = 1 - cases.index(buffer)
    fresh = cases[case]
    # Fresh contents that are a constant but for a few rows are that constant, and then the writes.
    background, steps = steps_to(fresh)
    writes = writes_in(steps)
    is_plain = all(isinstance(x.write, SliceWrite | ScatterWrite) for x in steps)
    if not is_plain or any(x.shape != result.shape for x in (background, *(y.new for y in steps))):
        background, writes = fresh, []
    rank = _rank_of_blocks(which, background, context.target)
    if rank is None:
        return None

    def reset() -> Array:
        done = is_chosen(Windows.along(result.shape, range(rank)).sample(which), case, 2)
        x = _copy_blocks(background, buffer.load(), done.reshape(result.shape[:rank]))
        written = x
        for write in writes:
            windows, updates = write.load()
            # A window within one block is written or dropped, with no read of the old rows.
            windows, updates = windows.split(sorted(varies(which)), updates)
            written = windows.write(written, updates, like=write.node)
        if not writes:
            return x
        return lax.select_n(which.load(), *([x, written] if case else [written, x]))

    return Rewrite(buffer, lambda: result.graph.replace(result, emit(select, reset)))


def _is_given_up(buffer: Value, select: Node) -> bool:
    """Whether `select` makes the only next version of `buffer`."""
    for view in views(buffer):
        for user in view.users:
            goes_on = user.name in ("output", "select_n") or user.name in WRITES or user.bodies
            if goes_on and user is not select:
                return False
    return True


def _is_state(buffer: Value, result: Value) -> bool:
    """Whether the two are versions of a carry, or of an argument that is written and returned.

    Any other mask is best left for XLA to fuse with what uses it.
    """
    reach = Reach(NESTED_SELECTS, resets=True)
    origin, earlier = steps_to(buffer, reach)
    if carry := Carry.of_input(origin):
        return any(step.new is result for step in all_steps(steps_to(carry.new, reach)[1]))
    if origin.graph.is_open or input_position(origin) is None:
        return False
    is_written = writes_in(earlier) or any(user.name in WRITES for user in result.users)
    return bool(is_written) and is_handed_on(result)


def _rank_of_blocks(which: Value, fresh: Value, target: Target) -> int | None:
    """The fewest leading axes that count blocks, such that few different blocks make up `fresh`."""
    has_kernel = not (library.load() or target.exported or target.partitioned)
    shape, along = fresh.shape, varies(fresh)
    for rank in range(1 + max(varies(which), default=0), len(shape)):
        if not is_a_block(math.prod(shape[rank:]) * fresh.dtype.itemsize, has_kernel):
            return None
        different = math.prod(n for axis, n in enumerate(shape[:rank]) if axis in along)
        if is_buffer(fresh) or is_minor(2 * different, math.prod(shape[:rank])):
            return rank
    return None


def _copy_blocks(fresh: Value, x: Array, done: Array) -> Array:
    rank = done.ndim
    along = [axis for axis in range(x.ndim) if axis >= rank or axis in varies(fresh)]
    source = Windows.along(fresh.shape, along).sample(fresh)[0]
    grid = source.shape[:rank]
    reads = jnp.broadcast_to(lax.iota(np.int32, math.prod(grid)).reshape(grid), done.shape)
    segments = done.astype(np.int32).ravel(), reads.ravel(), lax.iota(np.int32, done.size)
    source, rows = (y.reshape(-1, *x.shape[rank:]) for y in (source, x))
    return sequence_slice(source, rows, *segments, mode="drop").reshape(x.shape)

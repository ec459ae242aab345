"""Sums of sparse values: `x + zeros.at[ids].add(g)`, and a loop that accumulates gradients.

The first becomes `x.at[ids].add(g)`, which XLA would make of it anyway, so that other rules see the
write. That adds repeated indices in another order, so it isn't done for narrow floats.

A `scan` that only adds rows to a carry of zeros returns those rows instead, and they are added
afterwards, in the same order. What follows then sees that the sum is sparse.
"""

import jax.numpy as jnp
from jax import Array, lax

from stateops._rewrite.ir.control import Carry, add_scanned_output
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import is_narrow_float, known, views
from stateops._rewrite.ir.versions import is_buffer, steps_to, writes_in
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.sparse.background import ROW_LOCAL, Patch
from stateops._rewrite.simplify.sparse.rows import is_worth_it, row_count

_SUMS = ("add", "add_any")
_MOST_UNROLLED = 32  # writes to a narrow float, which are kept apart so that each is rounded


@rule(_SUMS, Stage.SIMPLIFY, done=None)
def scatter_into(result: Value, context: Context) -> Rewrite | None:
    """Matches the sum of a buffer and of rows that were added to zeros."""
    node = result.node
    if node is None or not is_large(result) or is_narrow_float(result.dtype):
        return None
    if not (found := _buffer_and_writes(node)):
        return None
    buffer, writes = found

    def rewritten() -> Array:
        x = buffer.load()
        for write in writes:
            windows, updates = write.load()
            x = windows.write(x, updates, like=write.node)
        return x

    return Rewrite(buffer, lambda: result.graph.replace(result, emit(node, rewritten)))


def is_scattered_by_xla(value: Value) -> bool:
    """Whether `value` is such a sum, whose rows XLA adds one by one, unless in bfloat16."""
    if value.node is None or value.made_by not in _SUMS or value.dtype == jnp.bfloat16:
        return False
    return _buffer_and_writes(value.node) is not None


def _buffer_and_writes(node: Node) -> tuple[Value, list[Write]] | None:
    for buffer, term in (node.operands, node.operands[::-1]):
        if buffer.shape == term.shape and (writes := _added_to_zeros(term)) and is_buffer(buffer):
            return buffer, writes
    return None


def _added_to_zeros(term: Value) -> list[Write]:
    """The writes of which `term` is the sum, if it is one and nothing else uses them."""
    writes, pending = [], [term]
    while pending:
        value = pending.pop()
        if known(value) == 0:
            continue
        if value.node is None or sum(value.users.values()) > 1 or value.shape != term.shape:
            return []
        write = Write.of(value)
        if write and write.is_partial and value.made_by == "scatter-add":
            writes.append(write)
            pending.append(write.buffer)
        elif value.made_by in _SUMS:
            pending += value.node.operands
        else:
            return []
    return writes[::-1]


@rule(["scan"], Stage.SIMPLIFY, done="a loop returns the rows of a sparse sum")
def accumulate_rows(result: Value, context: Context) -> Rewrite | None:
    """Matches a carry that starts as zeros, has rows added, and is read only after the loop."""
    carry = Carry.of(result)
    if carry is None or known(carry.initial) != 0:
        return None
    if not all(user.name in ROW_LOCAL or user.name == "cond" for user in result.users):
        return None
    origin, steps = steps_to(carry.new)
    if origin is not carry.old or not steps or any(x.node.name != "scatter-add" for x in steps):
        return None
    scan, writes = carry.loop, writes_in(steps)
    versions = [carry.old, *(write.result for write in writes)]
    if any(x.shape != result.shape for x in versions):
        return None
    if any(sum(view.users.values()) > 1 for x in versions for view in views(x)):
        return None
    length = scan.params["length"]
    count = length * row_count([Patch(write, ()) for write in writes])
    if not length or not is_worth_it(writes[0], count, merges=True):
        return None
    if is_narrow_float(result.dtype) and length * len(writes) > _MOST_UNROLLED:
        return None

    def logged(write: Write) -> list[Value]:
        def parts() -> list[Array]:
            windows, updates = write.load()
            return [windows.index(), updates]

        return [add_scanned_output(scan, x) for x in emit_all(write.node, parts)]

    def apply() -> None:
        logs = [logged(write) for write in writes]
        iterations = range(length)[:: -1 if scan.params["reverse"] else 1]

        def total() -> Array:
            x = carry.initial.load()
            for k in iterations if is_narrow_float(result.dtype) else [slice(None)]:
                for write, (index, updates) in zip(writes, logs, strict=True):
                    windows = Windows.at(
                        x.shape, write.sizes, index.load()[k].reshape(-1, index.shape[-1])
                    )
                    x = windows.add(
                        x, lax.reshape(updates.load()[k], (windows.count, *write.sizes))
                    )
            return x

        result.graph.replace(result, emit(scan, total))
        carry.set_new(carry.old)

    return Rewrite(result, apply)

"""A write of a few rows doesn't convert the whole buffer and back.

`x.astype(wide).at[i].set(row).astype(x.dtype)` casts only the rows. This is safe when `wide` holds
every value of `x`, and the writes only set values.
"""

from jax import Array, lax

from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Value
from stateops._rewrite.ir.thresholds import is_large, is_minor
from stateops._rewrite.ir.values import holds
from stateops._rewrite.ir.versions import steps_to, writes_in
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["convert_element_type"], Stage.SIMPLIFY, done="only the written rows are cast")
def cast_rows(result: Value, context: Context) -> Rewrite | None:
    """Matches a cast of a buffer that was cast the other way to be written."""
    node = result.node
    if node is None or not is_large(result):
        return None
    wide, steps = steps_to(node.operands[0])
    if not steps or not all(step.write for step in steps):
        return None
    if wide.node is None or wide.made_by != "convert_element_type":
        return None
    (buffer,), writes = wide.node.operands, writes_in(steps)
    if buffer.dtype != result.dtype or not is_minor(sum(x.touched for x in writes), buffer.size):
        return None
    if not holds(wide.dtype, buffer.dtype):
        raise Missed(f"the round trip through {wide.dtype} may change its values", buffer)
    if not all(write.sets for write in writes):
        raise Missed(f"the write does arithmetic in {wide.dtype}", buffer)
    if any(len(write.result.users) > 1 for write in writes):
        raise Missed(f"the written buffer is also read as {wide.dtype}", buffer)
    for write in writes:
        write.require_windows(buffer.shape, buffer)

    def rewritten() -> Array:
        x = buffer.load()
        for write in writes:
            windows, updates = write.load(x.shape)
            x = windows.write(x, lax.convert_element_type(updates, x.dtype))
        return lax.reshape(x, result.shape)

    return Rewrite(buffer, lambda: result.graph.replace(result, emit(node, rewritten)))

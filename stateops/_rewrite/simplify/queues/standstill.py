"""A roll by a traced shift moves nothing when that is zero, as while a replay buffer fills.

This is safe because such a roll returns its operand. It isn't done where the host would wait.
"""

from jax import Array, lax

from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.ir.ranges import bounds
from stateops._rewrite.ir.reads import READS, Read
from stateops._rewrite.ir.versions import is_buffer, is_handed_on, is_returned
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.queues.shifts import Shift, rotate


@rule(READS, Stage.LOWER, done="a roll by zero moves nothing")
def skip_roll(result: Value, context: Context) -> Rewrite | None:
    """Matches such a roll of a buffer."""
    shift = Shift.of(result)
    if shift is None or not isinstance(shift.by, Read) or context.target.host_runs_control_flow:
        return None
    node, old, parent = shift.by.node, shift.old, result.graph.parent
    if not is_buffer(old) or is_returned(old) or not is_handed_on(result):
        return None
    is_skipped_already = parent is not None and parent.is_new and parent.name == "cond"
    if is_skipped_already or all(bounds(x).low == bounds(x).high for x in node.operands[1:]):
        return None

    def rolled() -> Array:
        by, x = shift.load(), old.load()
        moves = ((by > 0) & (by < x.shape[shift.axis])).any()
        return lax.cond(moves, lambda: rotate(x, shift.axis, by), lambda: x)

    return Rewrite(old, lambda: result.graph.replace(result, emit(node, rolled)))

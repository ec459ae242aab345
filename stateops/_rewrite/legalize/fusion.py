"""A write is made once, where XLA's CPU back end might repeat it inside a reader of its result.

That reader then reads the old buffer, which XLA therefore copies. A barrier after the write
prevents it. Where barriers are dropped too early, the write gets a second window, which is never
written, since a true scatter isn't repeated. Neither changes a value, so both are always safe.
"""

import jax.numpy as jnp
from jax import Array

from stateops._rewrite.ir.axes import SCATTERS
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.layers import SLICES
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.versions import is_buffer, is_stored
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._xla import versions
from stateops._xla.ordering import finished


@rule([*SCATTERS, "dynamic_update_slice"], Stage.FUSE, done="a write isn't repeated in a reader")
def write_once(result: Value, context: Context) -> Rewrite | None:
    """Matches a write of one window that XLA may compute inside a reader of its result.

    XLA copes with the writes that users make, unless a large slice reads them.
    """
    write = Write.of(result)
    if context.target.platform != "cpu" or write is None or not is_large(result):
        return None
    node, users = write.node, list(result.users)
    # In an unrolled `scan`, the next iteration is a reader too.
    parent = result.graph.parent
    unrolled = parent is not None and parent.params.get("unroll", 1) != 1
    readers = [x for x in users if _may_repeat(x) or (unrolled and x.name == "output")]
    is_sliced = any(x.name in SLICES and is_large(x.results[0]) for x in readers)
    is_rewritten = any(x and x.is_new for x in (node, *node.needs, *readers))
    if not (readers and is_rewritten) and not (is_sliced and not versions.CPU_ORDERS_READS):
        return None
    if write.count != 1 or not is_buffer(write.buffer) or not is_stored(result):
        return None

    def once() -> Array:
        if versions.CPU_KEEPS_BARRIERS:
            return finished(result.load())
        one, updates = write.load()
        starts = {axis: jnp.tile(x, 2) for axis, x in one.starts.items()}
        two = Windows(one.shape, one.sizes, starts, jnp.pad(one.kept, (0, 1)))
        return two.write(write.buffer.load(), jnp.concatenate([updates, updates]), like=node)

    return Rewrite(write.buffer, lambda: result.graph.replace(result, emit(node, once), users))


def _may_repeat(user: Node) -> bool:
    """Whether XLA may fuse a write into `user`. A write that does arithmetic has a slice in it."""
    if user.name in ("output", "optimization_barrier") or user.bodies:
        return False
    write = Write.of(user.results[-1]) if user.results else None
    return not (write and write.sets)

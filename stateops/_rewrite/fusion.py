"""A write is made once, for the CPU back ends that would repeat it inside a slice of its result.

That slice then reads the old buffer, which XLA therefore copies. A barrier after the write prevents
it. Where barriers are dropped too early, the write gets a second window, which is never written,
since a true scatter isn't repeated. Neither changes a value, so both are always safe.
"""

import jax.numpy as jnp
from jax import Array, lax

from stateops._core import compat
from stateops._dispatch.target import Target
from stateops._rewrite.graph import Graph, Node, Value
from stateops._rewrite.values import is_large, require_untyped_sharding
from stateops._rewrite.writes import SLICES, Windows, Write, is_buffer, is_stored


def write_once(graph: Graph, node: Node, target: Target, any_slice: bool) -> Value | None:
    """Rewrites a write of one window whose result has a large slice, or `any_slice`, taken."""
    (result,) = node.results
    if target.platform != "cpu" or compat.CPU_ORDERS_READS or not is_large(result):
        return None
    slices = [x for user in result.users if user.name in (*SLICES, "gather") for x in user.results]
    if not any(any_slice or is_large(x) for x in slices):
        return None
    write, users = Write.of(result), list(result.users)
    if not (write and write.count == 1 and is_buffer(result) and is_stored(result)):
        return None

    def twice() -> Array:
        one, updates = write.load()
        starts = {axis: jnp.tile(x, 2) for axis, x in one.starts.items()}
        two = Windows(one.shape, one.sizes, starts, jnp.pad(one.kept, (0, 1)))
        return two.write(write.buffer.load(), jnp.concatenate([updates, updates]), write)

    if compat.CPU_KEEPS_BARRIERS:
        (new,) = graph.emit(node, lambda: lax.optimization_barrier(result.load()))
    else:
        require_untyped_sharding(result)
        (new,) = graph.emit(node, twice)
    graph.replace(result, new, users)
    return write.buffer

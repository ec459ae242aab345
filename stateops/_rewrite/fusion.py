"""A write is made once, where XLA's CPU back end might repeat it inside a reader of its result.

That reader then reads the old buffer, which XLA therefore copies. A barrier after the write
prevents it. Where barriers are dropped too early, the write gets a second window, which is never
written, since a true scatter isn't repeated. Neither changes a value, so both are always safe.
"""

import jax.numpy as jnp
from jax import Array, lax

from stateops._core import compat
from stateops._dispatch.target import Target
from stateops._rewrite.graph import Graph, Node, Value
from stateops._rewrite.values import is_large, require_untyped_sharding
from stateops._rewrite.writes import SLICES, Windows, Write, is_buffer, is_stored


def write_once(graph: Graph, node: Node, target: Target, thorough: bool) -> Value | None:
    """Rewrites a write of one window that a large slice reads or, if `thorough`, anything."""
    (result,) = node.results
    if (
        target.platform != "cpu"
        or not is_large(result)
        or (compat.CPU_ORDERS_READS and not thorough)
    ):
        return None
    write, users = Write.of(result), list(result.users)
    # In an unrolled `scan`, the next iteration is a reader too.
    unrolled = graph.parent is not None and graph.parent[1].params.get("unroll", 1) != 1
    readers = [x for x in users if _may_repeat(x) or (unrolled and x is graph.output)]
    if not any(thorough or (x.name in SLICES and is_large(x.results[0])) for x in readers):
        return None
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
        require_untyped_sharding(graph, result)
        (new,) = graph.emit(node, twice)
    graph.replace(result, new, users)
    return write.buffer


def _may_repeat(user: Node) -> bool:
    """Whether XLA may fuse a write into `user`. A write that does arithmetic has a slice in it."""
    if user.name in ("output", "optimization_barrier") or user.bodies:
        return False
    write = Write.of(user.results[0]) if user.results else None
    return not (write and write.sets)

"""Reads come before writes: XLA is told to finish reading the old value, and then overwrite it.

XLA copies a buffer unless the write depends on every read of it. Here each read passes through a
fence, which computes nothing but which the write waits for. That changes no value, so it is always
safe. It is possible unless a read needs the new value, or follows an effect that does.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits, compat
from stateops._core.ordering import opaque_false
from stateops._dispatch.target import Target
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import is_large, require_untyped_sharding, reshaped_from
from stateops._rewrite.writes import SCATTERS, WRITES, is_buffer

# For each write, the positions of its buffer and of an operand that it can't do without.
_OPERANDS = dict.fromkeys(SCATTERS, (0, 2)) | {
    "dynamic_update_slice": (0, 1),
    "ragged_copy": (1, 2),
}
# XLA computes these once. It may repeat any other operation inside each of its users.
_COMPUTED_ONCE = ("dot_general", "conv_", "reduce", "argm", "sort", "top_k", "cum", "ragged_")


def overwritten(node: Node) -> list[int]:
    """The positions of the large operands of `node` that it writes a part of."""
    if node.name in _OPERANDS:
        positions = [_OPERANDS[node.name][0]]
    elif node.name in ("scan", "while"):
        positions = list(range(node.consts, node.consts + node.carries))
    else:
        positions = list(range(len(node.operands))) if node.bodies else []
    large = [i for i in positions if is_large(node.operands[i])]
    return [
        i for i in large if not node.bodies or any(_is_written(x.inputs[i]) for x in node.bodies)
    ]


def _is_written(value: Value) -> bool:
    return any(_overwrites(user, view) for view in _views(value) for user in view.users)


def _overwrites(node: Node, value: Value) -> bool:
    return any(node.operands[i] is value for i in overwritten(node))


def _views(value: Value) -> list[Value]:
    """`value` and its reshapes, which share its memory."""
    views = [value]
    for view in views:
        views += [x for user in view.users for x in user.results[:1] if reshaped_from(x) is view]
    return views


def order_reads(
    graph: Graph, node: Node, target: Target, position: int, thorough: bool
) -> Value | None:
    """Orders the reads of an operand of `node` before it.

    With `thorough`, that includes the reads that XLA would probably order itself.
    """
    buffer = node.operands[position]
    while source := reshaped_from(buffer):
        buffer = source
    views = _views(buffer)
    users = [user for view in views for user in view.users if not set(user.results) & set(views)]
    users.remove(node)
    if not users or not is_buffer(buffer):
        return None
    nodes, later, earlier = graph.nodes(), {node, graph.output}, {node}
    for other in nodes:
        if not later.isdisjoint(other.needs):
            later.add(other)
    for other in reversed(nodes):
        if other in earlier:
            earlier.update(other.needs)
    if graph.output in users:
        raise Missed("the old value is returned too", buffer)
    if not later.isdisjoint(users):
        raise Missed("a read of the old value needs the new one", buffer)
    if any(_overwrites(user, view) for user in users for view in views):
        raise Missed("the old value is written twice, in different ways", buffer)

    # A read that the write uses is in order, unless XLA repeats it inside another user.
    reach = {x: _fused_into(x) for x in _reads(nodes, views, later)}
    reads = [x for x in reach if x.node not in earlier or reach[x] - earlier]
    on_cpu = target.platform == "cpu"
    if on_cpu and compat.CPU_ORDERS_READS and node.name in WRITES:
        # XLA orders them itself, unless it fuses one with something that follows the write.
        reads = reads if any(reach[x] & later - {node, graph.output} for x in reads) else []
    fence = _cond_fence if on_cpu and not compat.CPU_KEEPS_BARRIERS else _barrier
    if fence is _barrier and (reads or thorough):
        # A barrier renames the buffer, and XLA copies one that a fusion gets under two names.
        reads = [x for x in reach if reach[x] or x.node not in earlier]
    for read in reads:
        fence(graph, node, position, read)
    return buffer if reads else None


def _is_fused(node: Node) -> bool:
    """Whether XLA may compute `node` inside each of its users."""
    once = node.bodies or node.name in _OPERANDS or node.name.startswith(_COMPUTED_ONCE)
    return bool(node.eqn) and not once and not node.eqn.effects


def _reads(nodes: list[Node], views: list[Value], later: set[Node]) -> list[Value]:
    """What is computed from the buffer, at the first point where XLA may as well store it."""
    reads, unfinished = [], set(views)
    for node in nodes:
        if node in later or unfinished.isdisjoint(node.operands):
            continue
        for value in node.results:
            if value in unfinished or not value.users or not value.size or value.dtype is None:
                continue
            ends = any(user in later or user.eqn.effects for user in value.users)
            if _is_fused(node) and is_large(value) and not ends:
                unfinished.add(value)
            else:
                reads.append(value)
    return reads


def _fused_into(value: Value) -> set[Node]:
    """The nodes inside which XLA may compute `value`."""
    found: set[Node] = set()
    stack = list(value.users) if value.node and _is_fused(value.node) else []
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [x for result in node.results for x in result.users] if _is_fused(node) else []
    return found


def _barrier(graph: Graph, node: Node, position: int, read: Value) -> None:
    users, buffer = list(read.users), node.operands[position]
    fenced, held = graph.emit(node, lambda: lax.optimization_barrier((read.load(), buffer.load())))
    graph.replace(read, fenced, users)
    node.set(position, held)


def _cond_fence(graph: Graph, node: Node, position: int, read: Value) -> None:
    """A `cond` that XLA can't see through returns the read, and a flag that the write needs."""
    require_untyped_sharding(graph, node.operands[position])
    if (needed := _small_operand(node)) is None:
        raise Missed("the loop has no small operand to wait with", node.operands[position])

    def fence() -> tuple[Array, Array]:
        x = read.load()
        never = opaque_false(lax.slice(x, [0] * x.ndim, [1] * x.ndim)).reshape(())
        return lax.cond(never, lambda: (jnp.zeros_like(x), True), lambda: (x, False))

    def tie() -> Array:
        x = node.operands[needed].load()
        return bits.select(flag.load(), (x == 0).astype(x.dtype), x)  # never equal, so never folded

    users = list(read.users)
    fenced, flag = graph.emit(node, fence)
    graph.replace(read, fenced, users)
    node.set(needed, *graph.emit(node, tie))


def _small_operand(node: Node) -> int | None:
    """The position of an operand that XLA can't run `node` without, and that is cheap to change."""
    if node.name in _OPERANDS:
        return _OPERANDS[node.name][1]
    if node.name == "cond":
        return 0
    for i, x in enumerate(node.operands):
        used = any(body.inputs[i].users for body in node.bodies)
        if used and isinstance(x.dtype, np.dtype) and x.size and not is_large(x):
            return i
    return None

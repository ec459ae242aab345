"""Reads come before writes: XLA is told to finish reading the old value, and then overwrite it.

XLA copies a buffer unless the write depends on every read of it. Here each read passes through a
fence, which computes nothing but which the write waits for. That changes no value, so it is always
safe. It is possible unless a read needs the new value, or follows an effect that does.
"""

import functools

import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.axes import SCATTERS
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import LOOPS, Graph, Missed, Node, Value
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import reshaped_from, views
from stateops._rewrite.ir.versions import is_buffer, is_returned
from stateops._rewrite.ir.writes import BUFFER_POSITIONS, WRITES, Write
from stateops._rewrite.rule import ANY_VALUE, Context, Rewrite, Stage, rule
from stateops._xla import versions
from stateops._xla.ordering import after, finished

# XLA computes these once. It may repeat any other operation inside each of its users.
_COMPUTED_ONCE = ("dot_general", "conv_", "reduce", "argm", "sort", "top_k", "cum", "ragged_")
_FEW_ROWS = 8  # a read this many times smaller than its buffer may as well be stored
_XLA_WRITES = {*SCATTERS, "dynamic_update_slice"}  # to XLA, a ragged copy is a loop
_MOST_FUSED = 128  # a read that may be repeated in more nodes than this is fenced without looking


@rule([ANY_VALUE], Stage.ORDER, done="the reads of the old value come before the write")
def order_reads(buffer: Value, context: Context) -> Rewrite | None:
    """Matches a buffer that is both read and overwritten, unless XLA orders those itself."""
    if not is_large(buffer) or reshaped_from(buffer):
        return None
    graph, shapes = buffer.graph, views(buffer)
    reshapes = {view.node for view in shapes[1:]}
    uses = [
        (x, i)
        for view in shapes
        for x in view.users
        if x not in reshapes
        for i in x.positions(view)
    ]
    writes = [use for use in uses if _overwrites(*use)] if len(uses) > 1 else []
    if not writes or not is_buffer(buffer):
        return None
    (writer, position), order = writes[0], context.analysis(_Order, graph)
    if buffer in order.fenced:
        return None
    if any(map(is_returned, shapes)):
        raise Missed("the old value is returned too", buffer)
    if len(writes) > 1:
        raise Missed("the old value is written twice, in different ways", buffer)
    readers = [node for node, i in uses if (node, i) != (writer, position)]
    if any(node.name != "output" and graph.depends_on(node, writer) for node in readers):
        raise Missed("a read of the old value needs the new one", buffer)

    on_cpu = context.target.platform == "cpu"
    has_barriers = versions.CPU_KEEPS_BARRIERS or not on_cpu
    reads = _reads(shapes, writer)
    needed = [x for x in reads if order.may_follow(x, writer)]
    if on_cpu and versions.CPU_ORDERS_READS and writer.name in _XLA_WRITES:
        # XLA orders them itself, unless it fuses one with something that follows the write.
        needed = needed if any(_may_fuse_after(x, writer) for x in needed) else []
    # XLA copes with a plain read beside a write, but often doesn't with those that rules add.
    is_rewritten = any(node.is_new for node in (writer, *readers))
    if has_barriers and (needed or is_rewritten):
        # A barrier renames the buffer, and XLA copies one that a fusion gets under two names.
        needed = [x for x in reads if _fused_into(x) != set() or order.may_follow(x, writer)]
    if not needed:
        return None
    gate = position if has_barriers else _small_operand(writer)
    if gate is None:
        raise Missed("the loop has no small operand to wait with", buffer)

    def apply() -> None:
        order.fenced.add(buffer)
        for read in needed:
            (_barrier if has_barriers else _dependency)(read, writer, gate)

    return Rewrite(buffer, apply)


def _overwrites(node: Node, position: int) -> bool:
    """Whether `node` writes a part of its operand at `position`."""
    if node.name in WRITES:
        return position == BUFFER_POSITIONS[node.name] and bool(node.results[-1].users)
    if node.name in LOOPS and not node.consts <= position < node.consts + node.carries:
        return False
    inputs = (view for body in node.bodies for view in views(body.inputs[position]))
    return any(_overwrites(x, i) for view in inputs for x in view.users for i in x.positions(view))


class _Order:
    """Which writers each node of a graph comes before, as a set of bits.

    Fences only add to that order, so what it says comes before stays so.
    """

    def __init__(self, graph: Graph) -> None:
        self.fenced: set[Value] = set()
        nodes = graph.nodes()
        writers = [node for node in nodes if node.name in WRITES or node.bodies]
        self._numbers = {node: number for number, node in enumerate(writers)}
        self._precedes = dict.fromkeys(nodes, 0)
        for node in reversed(nodes):
            if node in self._numbers:
                self._precedes[node] |= 1 << self._numbers[node]
            for needed in node.needs:
                self._precedes[needed] |= self._precedes[node]

    def may_follow(self, read: Value, writer: Node) -> bool:
        """Whether XLA may compute `read` after `writer`, by itself or inside one of its users."""
        fused = _fused_into(read)
        if fused is None or read.node is None or writer not in self._numbers:
            return True
        bit = 1 << self._numbers[writer]
        return not all(self._precedes.get(node, 0) & bit for node in (read.node, *fused))


def _may_fuse_after(read: Value, writer: Node) -> bool:
    fused, graph = _fused_into(read), writer.graph
    if fused is None:
        return True
    return any(graph.depends_on(node, writer) for node in fused - {writer, graph.output})


def _is_fused(node: Node) -> bool:
    """Whether XLA may compute `node` inside each of its users."""
    if node.name in _XLA_WRITES:  # one window of a small array is just a select to XLA
        write = Write.of(node.results[0])
        return write is not None and write.count == 1 and not is_large(write.result)
    if node.name == "output" or node.bodies or node.has_effects:
        return False
    return not node.name.startswith(_COMPUTED_ONCE)


def _fused_into(value: Value) -> set[Node] | None:
    """The nodes inside which XLA may compute `value`, or `None` if they are too many to list."""
    found: set[Node] = set()
    stack = list(value.users) if value.node and _is_fused(value.node) else []
    while stack:
        node = stack.pop()
        if node not in found and _is_fused(node):
            stack += [user for result in node.results for user in result.users]
        found.add(node)
        if len(found) > _MOST_FUSED:
            return None
    return found


def _reads(shapes: list[Value], writer: Node) -> list[Value]:
    """What is computed from the buffer, at the first point where XLA may as well store it."""
    graph = writer.graph
    is_late = functools.cache(lambda x: x is graph.output or graph.depends_on(x, writer))
    reads, unfinished = [], list(shapes)
    seen = {view.node for view in shapes}
    for source in unfinished:
        for node in source.users:
            if node in seen or is_late(node):
                continue
            seen.add(node)
            for value in node.results:
                if not value.users or not value.size or value.dtype is None:
                    continue
                ends = any(is_late(user) or user.has_effects for user in value.users)
                is_bulky = is_large(value) and _FEW_ROWS * value.size > shapes[0].size
                if _is_fused(node) and is_bulky and not ends:
                    unfinished.append(value)
                else:
                    reads.append(value)
    return sorted(reads, key=lambda x: x.position)


def _barrier(read: Value, writer: Node, position: int) -> None:
    users, buffer = list(read.users), writer.operands[position]
    fenced, held = emit_all(writer, lambda: finished((read.load(), buffer.load())))
    read.graph.replace(read, fenced, users)
    writer.set(position, held)


def _dependency(read: Value, writer: Node, position: int) -> None:
    users = list(read.users)
    fenced = emit(writer, lambda: finished(read.load(), platform="cpu"))
    assert fenced.node is not None
    # The fence itself may share a slice of the read with the program.
    users = [x for x in users if not read.graph.depends_on(fenced.node, x)]
    read.graph.replace(read, fenced, users)

    def waiting() -> Array:
        corner = lax.slice(fenced.load(), [0] * len(read.shape), [1] * len(read.shape))
        return after(corner, writer.operands[position].load())

    writer.set(position, emit(writer, waiting))


def _small_operand(node: Node) -> int | None:
    """The position of an operand that XLA can't run `node` without, and that is cheap to change."""
    if node.name in ("ragged_copy", "ragged_take"):
        return len(node.operands) - 3
    if node.name in WRITES:
        return 1 if node.name == "dynamic_update_slice" else 2
    if node.name == "cond":
        return 0
    for i, x in enumerate(node.operands):
        used = any(body.inputs[i].users for body in node.bodies)
        if used and isinstance(x.dtype, np.dtype) and x.size and not is_large(x):
            return i
    return None

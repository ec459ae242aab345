"""Following values into and out of loops and branches, and giving those more of them.

Nothing here removes anything: what a rule no longer uses is pruned afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.core import ShapedArray

from stateops._rewrite.ir.graph import LOOPS, Graph, Node, Value


class Carry(NamedTuple):
    """One carry of a loop. It finds its own position, which changes as others come and go."""

    loop: Node
    result: Value

    @staticmethod
    def of(result: Value) -> "Carry | None":
        """The carry whose last value is `result`, if there is one."""
        node = result.node
        if node and node.name in LOOPS and node.results.index(result) < node.carries:
            return Carry(node, result)
        return None

    @staticmethod
    def of_input(value: Value) -> "Carry | None":
        """The carry that a body takes as `value`, if there is one."""
        loop, position = value.graph.parent, input_position(value)
        if loop and position is not None and 0 <= position - loop.consts < loop.carries:
            return Carry(loop, loop.results[position - loop.consts])
        return None

    @property
    def number(self) -> int:
        return self.loop.results.index(self.result)

    @property
    def body(self) -> Graph:
        return self.loop.bodies[-1]

    @property
    def initial(self) -> Value:
        return self.loop.operands[self.loop.consts + self.number]

    @property
    def old(self) -> Value:
        """What an iteration starts with."""
        return self.seen_by(self.body)

    @property
    def new(self) -> Value:
        """What an iteration ends with."""
        return self.body.output.operands[self.number]

    def seen_by(self, body: Graph) -> Value:
        """The input that it is to the test or to the body."""
        return body.inputs[self.loop.consts + self.number]

    def set_new(self, value: Value) -> None:
        self.body.output.set(self.number, value)


def add_carry(loop: Node, initial: Value) -> Carry:
    """A new carry, which the body hands on unchanged until it is told otherwise."""
    initial = loop.graph.capture(initial)
    position, index = loop.consts + loop.carries, loop.carries
    loop.insert(position, initial)
    loop.carries += 1
    for body in loop.bodies:
        body.inputs.insert(position, Value(initial.aval, body))
    loop.bodies[-1].output.insert(index, loop.bodies[-1].inputs[position])
    return Carry(loop, _add_result(loop, index, Value(initial.aval, loop.graph, loop)))


def is_scanned(node: Node, position: int) -> bool:
    """Whether the operand at `position` is among the `xs` of a `scan`."""
    return node.name == "scan" and position >= node.consts + node.carries


def stacked_from(stack: Value) -> Value | None:
    """The value of a body of which `stack` has each iteration's, if it is among a scan's `ys`."""
    scan = stack.node
    if scan is None or scan.name != "scan" or (index := scan.results.index(stack)) < scan.carries:
        return None
    return scan.bodies[0].output.operands[index]


def sliced_from(value: Value) -> Value | None:
    """The stack of which a body gets `value` in each iteration, if it is among a scan's `xs`."""
    scan, position = value.graph.parent, input_position(value)
    if scan is None or position is None or not is_scanned(scan, position):
        return None
    return scan.operands[position]


def add_scanned_input(scan: Node, stack: Value) -> Value:
    """Adds `stack` to the `xs`, and returns the slice of it that the body gets."""
    (body,) = scan.bodies
    stack = scan.graph.capture(stack)
    for position in scan.positions(stack):
        if is_scanned(scan, position):
            return body.inputs[position]
    scan.insert(len(scan.operands), stack)
    body.inputs.append(Value(ShapedArray(stack.shape[1:], stack.dtype), body))
    body.journal.released.append(body.inputs[-1])
    return body.inputs[-1]


def add_scanned_output(scan: Node, value: Value) -> Value:
    """Adds `value`, of the body, to the `ys`, and returns the stack of it."""
    (body,) = scan.bodies
    value = body.capture(value)
    for index in body.output.positions(value):
        if index >= scan.carries:
            return scan.results[index]
    body.output.insert(len(scan.results), value)
    aval = ShapedArray((scan.params["length"], *value.shape), value.dtype)
    return _add_result(scan, len(scan.results), Value(aval, scan.graph, scan))


def add_branch_result(cond: Node, values: Sequence[Value]) -> Value:
    """Has each branch return one of `values` too, and returns that result."""
    outer, *others = {outermost(x) for x in values}
    if not others and is_within(cond.graph, outer.graph):
        return cond.graph.capture(outer)  # XLA would copy what a `cond` only hands on
    for body, value in zip(cond.bodies, values, strict=True):
        body.output.insert(len(cond.results), value)
    return _add_result(cond, len(cond.results), Value(values[0].aval, cond.graph, cond))


def _add_result(node: Node, index: int, value: Value) -> Value:
    node.results.insert(index, value)
    node.graph.journal.changed.append(value)
    node.graph.journal.released.append(value)
    return value


def branch_outputs(cond: Node, result: Value) -> list[Value]:
    """What each branch returns as `result`."""
    index = cond.results.index(result)
    return [body.output.operands[index] for body in cond.bodies]


def input_position(value: Value) -> int | None:
    """Where `value` is among the inputs of its graph, if it is one."""
    if value.node or value.constant is not None:
        return None
    return value.graph.inputs.index(value)


def captured_from(value: Value) -> Value | None:
    """The value of the graph around, if `value` is only the name by which a body knows it."""
    node = value.graph.parent
    if node is None or not value.graph.is_open or (position := input_position(value)) is None:
        return None
    if node.name == "cond" or position < node.consts:
        return node.operands[position]
    return None


def outermost(value: Value) -> Value:
    """`value` in the outermost graph that has it."""
    while outer := captured_from(value):
        value = outer
    return value


def batch_shape(node: Node) -> tuple[int, ...]:
    """The shape of the test of a `while` under `vmap`, with which each of its carries starts."""
    return node.bodies[0].output.operands[0].shape if node.name == "while" else ()


def is_within(graph: Graph, outer: Graph) -> bool:
    """Whether `graph` is `outer`, or can use its values."""
    while graph is not outer and graph.parent and graph.is_open:
        graph = graph.parent.graph
    return graph is outer

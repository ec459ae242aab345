"""Layers stay stacked: a write to a layer that is taken out and put back goes to the stack itself.

This is safe when each layer returns to the place that it came from, changed only by writes, perhaps
inside loops and branches. Bad indices are clamped or dropped by the bounds of the layer before they
are moved, so no write reaches a neighbour. Whatever read the layer reads that part of the stack at
the same point. If the layer's own index is out of bounds and its return would be dropped, a select
takes the writes back.

A layer is taken out and put back by `x.at[k].set(f(x[k]))`, by `jnp.stack` of each `f(x[k])`, and
by a `scan` with the stack as `xs` and `ys`, which is given it as a carry.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import (
    bare,
    is_large,
    known,
    require_untyped_sharding,
    same_index,
)
from stateops._rewrite.writes import SCATTERS, Windows, Write, clamp

_Start = Value | int


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A block of a stack. Its corner is clamped into bounds, as by `dynamic_slice`."""

    corner: dict[int, _Start]  # for the axes that it doesn't span
    sizes: tuple[int, ...]

    def starts(self, stack: Value) -> list[Array]:
        def start(axis: int, at: _Start) -> Array:
            if isinstance(at, int):
                return lax.full((), at, np.int32)
            return clamp(lax.reshape(at.load(), ()), stack.shape[axis] - self.sizes[axis])[0]

        return [start(axis, self.corner.get(axis, 0)) for axis in range(len(self.sizes))]

    def read(self, stack: Value, shape: Sequence[int]) -> Array:
        starts = self.starts(stack)
        layer = lax.dynamic_slice(stack.load(), starts, self.sizes, allow_negative_indices=False)
        return lax.reshape(layer, shape)

    def write(self, stack: Value, write: Write) -> Array:
        """Does to the stack what `write` does to the layer."""
        inner, updates = write.load()
        starts = {a: lax.broadcast(x, [write.count]) for a, x in enumerate(self.starts(stack))}
        sizes = [1] * len(self.sizes)
        own = (axis for axis, n in enumerate(inner.shape) if n != 1)
        for axis in (axis for axis, n in enumerate(self.sizes) if n != 1):
            source = next(own)
            sizes[axis], starts[axis] = inner.sizes[source], starts[axis] + inner.start(source)
        windows = Windows(stack.shape, tuple(sizes), starts, inner.kept)
        return windows.write(stack.load(), lax.reshape(updates, (write.count, *sizes)), write)


@dataclasses.dataclass(frozen=True)
class _Step:
    """A write, loop or `cond` that makes the version `new` of a layer from `old`."""

    node: Node
    old: Value
    new: Value


def steps_to(value: Value) -> tuple[Value, list[_Step]]:
    """The value from which steps make `value`, and those steps in order."""
    steps = []
    while (node := (value := bare(value)).node) is not None:
        write = Write.of(value)
        if write and 2 * write.touched <= value.size:
            old = write.buffer
        elif (position := _carried(node, node.results.index(value))) is not None:
            old = node.operands[position]
        else:
            break
        steps.append(_Step(node, old, value))
        value = old
    return value, steps[::-1]


def _carried(node: Node, result: int) -> int | None:
    """The position of the operand of a loop or `cond` that steps turn into the given result."""
    if node.name != "cond" and result >= node.carries:
        return None
    if node.name == "while" and node.bodies[0].output.operands[0].shape:
        return None  # a batched test masks the leading axes of each carry, which must stay first
    positions = set()
    for body in node.bodies if node.name == "cond" else node.bodies[-1:]:
        origin, _ = steps_to(body.output.operands[result])
        positions.add(body.inputs.index(origin) if origin in body.inputs else None)
    position = positions.pop()
    if positions or position is None or node.operands.count(node.operands[position]) > 1:
        return None
    return position if node.name == "cond" or position == node.consts + result else None


def _move(graph: Graph, stack: Value, layers: list[tuple[_Layer, list[_Step]]]) -> Value:
    """Applies the steps of each layer to `stack`, and has the layers' readers read the stack."""
    order = {node: i for i, node in enumerate(graph.nodes())}
    todo = [(layer, step, step is steps[0]) for layer, steps in layers for step in steps]
    done = None

    def redirect(layer: _Layer, value: Value, at: Node, users: list[Node]) -> None:
        if users:
            (read,) = graph.emit(at, functools.partial(layer.read, stack, value.shape))
            graph.replace(value, read, users)

    for layer, step, first in sorted(todo, key=lambda x: order[x[1].node]):
        node, write = step.node, Write.of(step.new)
        if first and done is not None:  # or they would keep the old stack alive
            late = [x for x in step.old.users if x is not node and order.get(x, done + 1) > done]
            redirect(layer, step.old, node, late)
        if write:
            (stack,) = graph.emit(node, functools.partial(layer.write, stack, write))
        else:
            stack = _pass_stack(node, node.results.index(step.new), stack, layer)
        redirect(layer, step.new, node, step.new.users)
        done = order[node]
    return stack


def _pass_stack(node: Node, result: int, stack: Value, layer: _Layer) -> Value:
    """Gives a loop or `cond` the stack in place of the layer, and returns the new stack."""
    inner = {a: node.close_over(x) for a, x in layer.corner.items() if isinstance(x, Value)}
    position = _carried(node, result)
    assert position is not None
    node.set(position, stack)
    for i, body in enumerate(node.bodies):
        corner = layer.corner | {axis: values[i] for axis, values in inner.items()}
        returns = node.name != "while" or i == 1
        _open_body(body, node, position, result if returns else None, _Layer(corner, layer.sizes))
    node.results[result] = Value(stack.aval, node)
    return node.results[result]


def _open_body(body: Graph, node: Node, position: int, result: int | None, layer: _Layer) -> None:
    """Has `body` take the stack as its input `position`, and return it as its output `result`."""
    old, stack = body.inputs[position], Value(node.operands[position].aval)
    body.inputs[position] = stack
    steps = [] if result is None else steps_to(body.output.operands[result])[1]
    (read,) = body.emit(node, lambda: layer.read(stack, old.shape))
    body.replace(old, read)
    if result is not None:
        body.output.set(result, _move(body, stack, [(layer, steps)]))
    body.prune()


def carry_layers(graph: Graph, node: Node) -> Value | None:
    """Moves a stack from the `xs` and `ys` of a `scan` to its carry."""
    (body,), first_x = node.bodies, node.consts + node.carries
    xs = {body.inputs[i]: i for i in range(first_x, len(body.inputs))}
    for result in range(node.carries, len(node.results)):
        origin, steps = steps_to(body.output.operands[result])
        if origin in xs and steps and (ys := node.results[result]).users:
            stack = node.operands[xs[origin]]
            if is_large(stack) and stack.shape == ys.shape:
                break
    else:
        return None
    require_untyped_sharding(graph, stack)
    if node.operands.count(stack) > 1 or graph.output in stack.users:
        raise Missed("the old stack is still needed", stack)

    first, stride = (stack.shape[0] - 1, -1) if node.params["reverse"] else (0, 1)
    (start,) = graph.emit(node, lambda: lax.full((), first, np.int32))
    number = Value(start.aval)
    (following,) = body.emit(node, lambda: lax.add(number.load(), np.int32(stride)))
    at = node.carries
    stacked = node.pop(xs[origin]), node.results.pop(result)
    inside = body.inputs.pop(xs[origin]), body.output.pop(result)
    counter = start, Value(start.aval, node), number, following
    for first_value, last_value, taken, returned in (counter, (*stacked, *inside)):
        node.insert(first_x, first_value)
        node.results.insert(at, last_value)
        body.inputs.insert(first_x, taken)
        body.output.insert(at, returned)
    node.carries += 2
    _open_body(body, node, first_x, at, _Layer({0: number}, (1, *stack.shape[1:])))
    return stack


def put_back(graph: Graph, node: Node) -> Value | None:
    """Rewrites `x.at[k].set(f(x[k]))`."""
    write = Write.of(node.results[0])
    if not (write and write.sets and write.count == 1 and is_large(stack := write.buffer)):
        return None
    origin, steps = steps_to(write.updates)
    layer = _taken_from(origin, stack)
    if not steps or not layer or layer.sizes != write.sizes:
        return None
    require_untyped_sharding(graph, stack)
    corner = _corner_of(write)
    if corner is None or not all(_same(x, corner.get(a, 0)) for a, x in layer.corner.items()):
        raise Missed("the layer may be put back in another place than it came from", stack)
    limits = {axis: stack.shape[axis] - write.sizes[axis] for axis in corner}
    inside = write.clamps or all(_is_within(x, limits[axis]) for axis, x in corner.items())
    if not inside and any(step.node.bodies for step in steps):
        raise Missed("the layer passes through a loop or branch, and its index may be bad", stack)
    new = moved = _move(graph, stack, [(layer, steps)])
    if not inside:
        (new,) = graph.emit(
            node, lambda: lax.select(write.load()[0].kept[0], moved.load(), stack.load())
        )
    graph.replace(node.results[0], new)
    return stack


def restack(graph: Graph, node: Node) -> Value | None:
    """Rewrites `jnp.stack([f(layer) for layer in x])`."""
    (result,), axis = node.results, node.params["axis" if node.name == "stack" else "dimension"]
    if not is_large(result):
        return None
    origins, steps = zip(*map(steps_to, node.operands), strict=True)
    if not any(steps) or not origins[0].node or not origins[0].node.operands:
        return None
    stack, layers, start = origins[0].node.operands[0], [], 0
    if stack.shape != result.shape:
        return None
    for origin, part in zip(origins, node.operands, strict=True):
        size = 1 if node.name == "stack" else part.shape[axis]
        sizes = (*stack.shape[:axis], size, *stack.shape[axis + 1 :])
        if not (layer := _taken_from(origin, stack)) or layer.sizes != sizes:
            return None
        if not _same(layer.corner.get(axis, 0), start):
            raise Missed("the layers are stacked in another order than they came in", stack)
        layers.append(layer)
        start += size
    require_untyped_sharding(graph, stack)
    nodes = [step.node for some in steps for step in some]
    if len(set(nodes)) < len(nodes):
        raise Missed("several layers pass through one loop or branch", stack)
    graph.replace(result, _move(graph, stack, list(zip(layers, steps, strict=True))))
    return stack


def _taken_from(value: Value, stack: Value) -> _Layer | None:
    """The layer of `stack` that `value` is, if it is one."""
    if not (node := value.node) or node.operands[:1] != [stack]:
        return None
    corner: dict[int, _Start]
    sizes = list(value.shape)
    if node.name == "dynamic_slice":
        corner = dict(enumerate(node.operands[1:]))
    elif node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
        corner = dict(enumerate(map(int, node.params["start_indices"])))
    elif node.name == "unstack":
        corner = {node.params["axis"]: node.results.index(value)}
        sizes.insert(node.params["axis"], 1)
    elif node.name == "split":
        before = node.params["sizes"][: node.results.index(value)]
        corner = {node.params["axis"]: int(sum(before))}
    else:
        return None
    corner = {axis: x for axis, x in corner.items() if sizes[axis] < stack.shape[axis]}
    return _Layer(corner, tuple(sizes))


def _corner_of(write: Write) -> dict[int, Value] | None:
    """The start indices of a write of one window, if each is a value of its own."""
    if write.node.name not in SCATTERS:
        return dict(enumerate(write.node.operands[2:]))
    index = bare(write.node.operands[1])
    parts = index.node.operands if index.node and index.made_by == "concatenate" else [index]
    axes = write.node.params["dimension_numbers"].scatter_dims_to_operand_dims
    return dict(zip(axes, parts, strict=True)) if all(x.size == 1 for x in parts) else None


def _same(a: _Start, b: _Start) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return same_index(a, b)
    x, y = (known(x) if isinstance(x, Value) else x for x in (a, b))
    return bool(x == y)


def _is_within(index: Value, limit: int) -> bool:
    return (number := known(index)) is not None and 0 <= int(number) <= limit

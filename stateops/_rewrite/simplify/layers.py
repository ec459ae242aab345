"""Layers stay stacked: a write to a layer that is taken out and put back goes to the stack itself.

This is safe when each layer returns to the place that it came from, changed only by writes, perhaps
inside loops and branches. Bad indices are clamped or dropped by the bounds of the layer before they
are moved, so no write reaches a neighbour. Whatever read the layer reads that part of the stack at
the same point. If the layer's own index is out of bounds and its return would be dropped, a select
takes the writes back.

A layer is taken out and put back by `x.at[k].set(f(x[k]))`, by `jnp.stack` of each `f(x[k])`, and
by a `scan` with the stack as `xs` and `ys`, which is given it as a carry.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from jax import lax

from stateops._rewrite.ir.control import add_carry, sliced_from, stacked_from
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Node, Value
from stateops._rewrite.ir.layers import Layer, Start
from stateops._rewrite.ir.relocate import read_from, relocate, require_relocatable
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import bare, known, same_index, views
from stateops._rewrite.ir.versions import Step, is_returned, steps_to
from stateops._rewrite.ir.writes import ScatterWrite, SliceWrite, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["scan"], Stage.SIMPLIFY, done="a stack of layers moved to the carry of its scan")
def carry_layers(ys: Value, context: Context) -> Rewrite | None:
    """Matches one of the `ys` of a `scan` that steps make from one of its `xs`."""
    scan, layer = ys.node, stacked_from(ys)
    if scan is None or layer is None:
        return None
    origin, steps = steps_to(layer)
    stack, body = sliced_from(origin), layer.graph
    if not steps or stack is None:
        return None
    if stack.users[scan] > 1 or is_returned(stack):
        raise Missed("the old stack is still needed", stack)
    shape = 1, *stack.shape[1:]
    require_relocatable(steps, shape, stack)

    def apply() -> None:
        first, stride = (stack.shape[0] - 1, -1) if scan.params["reverse"] else (0, 1)
        number = add_carry(scan, emit(scan, lambda: lax.full((), first, np.int32)))
        number.set_new(emit(scan, lambda: number.old.load() + np.int32(stride), inside=body))
        carry, form = add_carry(scan, stack), Layer({0: number.old}, shape)
        read_from(carry.old, form, origin, scan, list(origin.users))
        carry.set_new(relocate(carry.old, form, steps))
        ys.graph.replace(ys, emit(scan, lambda: lax.reshape(carry.result.load(), ys.shape)))

    return Rewrite(stack, apply)


@rule(["scatter", "dynamic_update_slice"], Stage.SIMPLIFY, done="a layer is written in its stack")
def put_back(result: Value, context: Context) -> Rewrite | None:
    """Matches `x.at[k].set(f(x[k]))`."""
    write = Write.of(result)
    if not isinstance(write, SliceWrite | ScatterWrite) or not write.sets or write.count != 1:
        return None
    stack, (origin, steps) = write.buffer, steps_to(write.updates)
    layer = Layer.of(origin, stack)
    if not steps or not layer or layer.shape != write.sizes or not is_large(stack):
        return None
    corner = _corner_of(write)
    if corner is None or not all(_same(x, corner.get(a, 0)) for a, x in layer.corner.items()):
        raise Missed("the layer may be put back in another place than it came from", stack)
    limits = {axis: stack.shape[axis] - write.sizes[axis] for axis in corner}
    inside = write.clamps or all(_is_within(x, limits[axis]) for axis, x in corner.items())
    require_relocatable(steps, layer.shape, stack)
    if not inside and any(step.node.bodies for step in steps):
        raise Missed("the layer passes through a loop or branch, and its index may be bad", stack)

    def apply() -> None:
        new = moved = relocate(stack, layer, steps)
        if not inside:
            new = emit(
                write.node, lambda: lax.select(write.load()[0].kept[0], moved.load(), stack.load())
            )
        result.graph.replace(result, new)

    return Rewrite(stack, apply)


@rule(["stack", "concatenate"], Stage.SIMPLIFY, done="the layers are written inside their stack")
def restack(result: Value, context: Context) -> Rewrite | None:
    """Matches `jnp.stack([f(layer) for layer in x])`."""
    node = result.node
    if node is None or not is_large(result):
        return None
    origins, arms = zip(*map(steps_to, node.operands), strict=True)
    if not any(arms) or not origins[0].node or not origins[0].node.operands:
        return None
    stack = origins[0].node.operands[0]
    axis = node.params["axis" if node.name == "stack" else "dimension"]
    if stack.shape != result.shape:
        return None
    layers, start = [], 0
    for origin, part, steps in zip(origins, node.operands, arms, strict=True):
        size = 1 if node.name == "stack" else part.shape[axis]
        shape = *stack.shape[:axis], size, *stack.shape[axis + 1 :]
        if not (layer := Layer.of(origin, stack)) or layer.shape != shape:
            return None
        if not _same(layer.corner.get(axis, 0), start):
            raise Missed("the layers are stacked in another order than they came in", stack)
        require_relocatable(steps, shape, stack)
        layers.append(layer)
        start += size
    nodes = [step.node for steps in arms for step in steps]
    if len(set(nodes)) < len(nodes):
        raise Missed("several layers pass through one loop or branch", stack)
    return Rewrite(
        stack, lambda: result.graph.replace(result, _write_all(stack, layers, origins, arms))
    )


def _write_all(
    stack: Value, layers: list[Layer], origins: tuple[Value, ...], arms: tuple[list[Step], ...]
) -> Value:
    """Takes the steps of every layer on the one stack, in the order of the program."""
    todo = [(step, k) for k, steps in enumerate(arms) for step in steps]
    todo.sort(key=lambda item: item[0].node.position)
    # A layer that is read after others are written is read from the stack as it is by then, or it
    # would keep the old one alive.
    late: dict[Node, list[tuple[Value, list[Node]]]] = {}
    for (before, _), (step, k) in itertools.pairwise(todo):
        if step is arms[k][0]:
            late[step.node] = list(_readers_after(origins[k], before.node))
    for step, k in todo:
        for view, users in late.get(step.node, ()):
            read_from(stack, layers[k], view, step.node, users)
        stack = relocate(stack, layers[k], [step])
    return stack


def _readers_after(value: Value, node: Node) -> Iterator[tuple[Value, list[Node]]]:
    for view in views(value):
        yield view, [user for user in view.users if user.position > node.position]


def _corner_of(write: SliceWrite | ScatterWrite) -> dict[int, Value] | None:
    """The start indices of a write of one window, if each is a value of its own."""
    if isinstance(write, SliceWrite):
        return dict(enumerate(write.node.operands[2:]))
    index = bare(write.index)
    parts = index.node.operands if index.node and index.made_by == "concatenate" else [index]
    axes = write.node.params["dimension_numbers"].scatter_dims_to_operand_dims
    return dict(zip(axes, parts, strict=True)) if all(x.size == 1 for x in parts) else None


def _same(a: Start, b: Start) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return same_index(a, b)
    x, y = (known(x) if isinstance(x, Value) else x for x in (a, b))
    return bool(x == y)


def _is_within(index: Value, limit: int) -> bool:
    return (number := known(index)) is not None and 0 <= int(number) <= limit

"""A loop carries the layers of a stack apart, so that a product needn't copy its layer out.

This is safe when every read and write stays within one layer, and it is known which.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from stateops._rewrite.ir.axes import reshaped_axis
from stateops._rewrite.ir.batched_loops import make_test_scalar
from stateops._rewrite.ir.control import Carry, add_carry
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import Shape, Value
from stateops._rewrite.ir.layers import Layer
from stateops._rewrite.ir.readers import readers_in
from stateops._rewrite.ir.values import views
from stateops._rewrite.ir.versions import Step, writes_in
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write

_MOST_LAYERS = 256


def layer_axis(loop: Step) -> int | None:
    """An axis along which the loop reads and writes its carry only at single, known places."""
    (steps,), shape = loop.arms, loop.new.shape
    if not all(step.write for step in steps):
        return None
    readers = readers_in(loop)
    if any(not x.node.results or x.node.graph is not loop.node.bodies[-1] for x in readers):
        return None
    if any(x.node.has_effects for x in readers):
        return None
    reads = [(x, view) for node, view, _ in readers for x in node.results if x.users]
    for axis, size in enumerate(shape):
        if not 1 < size <= _MOST_LAYERS:
            continue
        places = [_written_layer(write, shape, axis) for write in writes_in(steps)]
        places += [_read_layer(value, view, shape, axis) for value, view in reads]
        if None not in places:
            return axis
    return None


def _written_layer(write: Write, shape: Shape, axis: int) -> int | None:
    own = reshaped_axis(shape, axis, write.buffer.shape)
    return write.fixed_start(own) if own is not None and write.sizes[own] == 1 else None


def _read_layer(value: Value, view: Value, shape: Shape, axis: int) -> int | None:
    layer, own = Layer.of(value, view), reshaped_axis(shape, axis, view.shape)
    if layer is None or own is None or layer.shape[own] != 1:
        return None
    return layer.fixed_start(own, view)


def unstack(loop: Step, axis: int) -> None:
    """Gives the loop a carry for each layer along the axis that `layer_axis` has found."""
    old, shape = Carry.of(loop.new), loop.new.shape
    assert old is not None
    make_test_scalar(loop.node)
    initial = emit_all(loop.node, lambda: jnp.split(old.initial.load(), shape[axis], axis))
    carries = [add_carry(loop.node, x) for x in initial]
    layers = [carry.old for carry in carries]
    _replace_reads(old.old, layers, shape, axis)
    for step in loop.arms[0]:
        write = step.write
        assert write is not None
        k = _written_layer(write, shape, axis)
        assert k is not None
        layers[k] = emit(write.node, functools.partial(_written, layers[k], write, shape, axis))
        _replace_reads(write.result, layers, shape, axis)
    for carry, layer in zip(carries, layers, strict=True):
        carry.set_new(layer)
    old.set_new(old.old)
    stack = emit(loop.node, lambda: lax.concatenate([x.result.load() for x in carries], axis))
    loop.new.graph.replace(loop.new, stack)


def _in_one_layer(view: Shape, shape: Shape, axis: int) -> tuple[int, Shape]:
    """The axis of `view` that counts layers, and the shape of one layer of it."""
    own = reshaped_axis(shape, axis, view)
    assert own is not None
    return own, (*view[:own], 1, *view[own + 1 :])


def _written(layer: Value, write: Write, shape: Shape, axis: int) -> Array:
    own, view = _in_one_layer(write.buffer.shape, shape, axis)
    windows, updates = write.load()
    starts = {k: x for k, x in windows.starts.items() if k != own}
    windows = Windows(view, windows.sizes, starts, windows.kept)
    return windows.write(layer.load().reshape(view), updates, like=write.node).reshape(layer.shape)


def _replace_reads(version: Value, layers: list[Value], shape: Shape, axis: int) -> None:
    def read(value: Value, view: Value, k: int) -> Array:
        block, (own, one) = Layer.of(value, view), _in_one_layer(view.shape, shape, axis)
        assert block is not None
        corner = {other: x for other, x in block.corner.items() if other != own}
        return Layer(corner, block.shape).read(layers[k].load().reshape(one)).reshape(value.shape)

    for view in views(version):
        for user in list(view.users):
            for value in user.results:
                if value.users and (k := _read_layer(value, view, shape, axis)) is not None:
                    value.graph.replace(value, emit(user, functools.partial(read, value, view, k)))

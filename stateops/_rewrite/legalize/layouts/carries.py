"""A loop carries a buffer in the order that its products read it, such as a cache by heads.

It is rearranged once before the loop and once after, and each write goes to the new order.
"""

import functools

import jax
from jax import Array, lax

from stateops._rewrite.ir.control import Carry
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import LOOPS, Missed, Shape, Value
from stateops._rewrite.ir.layers import SLICES, Layer
from stateops._rewrite.ir.readers import Reader, readers_in
from stateops._rewrite.ir.reads import READS, Read, reads_little
from stateops._rewrite.ir.relocate import relocate, require_relocatable
from stateops._rewrite.ir.thresholds import is_amortised, is_large
from stateops._rewrite.ir.values import unreshaped
from stateops._rewrite.ir.versions import is_buffer, step_to
from stateops._rewrite.ir.windows import reshaped_sizes
from stateops._rewrite.legalize.layouts.stacks import layer_axis, unstack
from stateops._rewrite.legalize.layouts.views import Reordered, layout_of, operands_from
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(LOOPS, Stage.ARRANGE, done="a loop carries a buffer in the order in which it is read")
def arrange_carry(result: Value, context: Context) -> Rewrite | None:
    """Matches a carry that the loop writes, and would otherwise copy again and again to read it."""
    carry = Carry.of(result)
    loop = step_to(result) if carry and context.target.platform == "cpu" else None
    if carry is None or loop is None:
        return None
    readers = [x for x in readers_in(loop) if not _reads_a_few_rows(x)]
    found = [
        (operand, runs)
        for node, view, runs in readers
        for operand in operands_from(view, layout_of(view.shape), node)
    ]
    operands = [(operand, runs) for operand, runs in found if operand]
    read = sum(runs * operand.value.size for operand, runs in operands)
    if is_amortised(read, result.size) and (axis := layer_axis(loop)) is not None:
        require_relocatable([loop], result.shape, carry.initial)
        return Rewrite(carry.initial, lambda: unstack(loop, axis))
    copied = sum(runs * x.value.size for x, runs in operands if not x.is_in_order)
    if not is_amortised(copied, result.size):
        return None
    form, *others = {Reordered.for_operand(operand, result.size) for operand, _ in operands}
    if others or len(operands) < len(found):
        raise Missed("the loop reads all of it in two different orders", carry.initial)
    require_relocatable([loop], form.shape, carry.initial)

    def apply() -> None:
        relocate(emit(loop.node, lambda: form.store(carry.initial.load())), form, [loop])

    return Rewrite(carry.initial, apply)


def _reads_a_few_rows(reader: Reader) -> bool:
    node, view, _ = reader
    if node.name in SLICES:
        return not any(is_large(x) and x.users for x in node.results)
    return reads_little(view, node)


@rule([*READS, "slice"], Stage.ARRANGE, done=None)
def read_before_transposing(result: Value, context: Context) -> Rewrite | None:
    """Matches a lookup in, or a slice of, a buffer that is only transposed for its readers."""
    node = result.node
    if node is None or not is_large(view := node.operands[0]):
        return None
    transposed = unreshaped(view)
    if transposed.node is None or transposed.made_by != "transpose" or not transposed.node.is_new:
        return None
    (stored,), order = transposed.node.operands, transposed.node.params["permutation"]
    form = Reordered(transposed.shape, tuple(order.index(k) for k in range(len(order))))
    layer, read = Layer.of(result, view), Read.of(result)
    if layer:
        sizes, load = layer.shape, functools.partial(_slice, stored, form, layer, view.shape)
    elif read:
        sizes, load = read.sizes, functools.partial(_look_up, stored, form, read)
    else:
        return None
    if not result.size or not is_buffer(stored):
        return None
    if reshaped_sizes(view.shape, sizes, form.shape) is None:
        return None

    def apply() -> None:
        result.graph.replace(result, emit(node, lambda: load().reshape(result.shape)))

    return Rewrite(stored, apply)


def _slice(stored: Value, form: Reordered, layer: Layer, view: Shape) -> Array:
    window = layer.window(view).reshaped(form.shape).transposed(form.order)
    starts = [window.start(axis)[0] for axis in range(len(form.shape))]
    block = lax.dynamic_slice(stored.load(), starts, window.sizes, allow_negative_indices=False)
    return form.read(block)


def _look_up(stored: Value, form: Reordered, read: Read) -> Array:
    windows = read.load()
    contents = windows.reshaped(form.shape).transposed(form.order).read(stored.load())
    contents = jax.vmap(form.read)(contents)
    return read.arrange(windows, contents.reshape(windows.count, *windows.sizes))

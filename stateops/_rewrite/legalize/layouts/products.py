"""A product reads its buffer as that lies, and not a view that XLA would have to make.

Where heads are repeated for it, as in grouped-query attention, the repeats along a batch axis of
one operand become a free axis of the other.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from jax import Array, lax

from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.ir.layers import SLICES
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.legalize.layouts.views import Operand, layout_of
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["dot_general"], Stage.ARRANGE, done="repeated heads are read once")
def group_heads(result: Value, context: Context) -> Rewrite | None:
    """Matches a product with a large operand that only repeats a buffer along a batch axis."""
    for operand, chain in _views(result, context):
        _, contracted, free = operand.axes
        other = operand.dot.operands[1 - operand.side]
        is_along_batch = all(x.stride for k in (*contracted, *free) for x in operand.layout[k])
        if operand.has_repeats and is_along_batch and other.size <= chain[0].size:
            return _read_directly(operand, chain)
    return None


@rule(["dot_general"], Stage.ARRANGE, done=None)
def drop_transpose(result: Value, context: Context) -> Rewrite | None:
    """Matches a product of a view that only undoes another rule's rearrangement."""
    for operand, chain in _views(result, context):
        nodes = [x.node for x in chain[1:] if x.node]
        is_undone = any(node.name == "transpose" and node.is_new for node in nodes)
        if is_undone and operand.is_in_order and not operand.has_repeats:
            return _read_directly(operand, chain)
    return None


def _views(result: Value, context: Context) -> Iterator[tuple[Operand, list[Value]]]:
    dot = result.node
    for side in (0, 1):
        if dot and context.target.platform == "cpu" and is_large(dot.operands[side]):
            yield Operand.traced_back(dot, side, stop_at=SLICES)


def _read_directly(operand: Operand, chain: list[Value]) -> Rewrite:
    def apply() -> None:
        dot = operand.dot
        dot.graph.replace(dot.results[0], emit(dot, lambda: _product(operand, chain)))

    return Rewrite(chain[0], apply)


@dataclasses.dataclass(eq=False)
class _Axis:
    """An axis of the new product. Its stride in the buffer is 0 if only the other side has it."""

    size: int
    stride: int = 0


def _product(operand: Operand, chain: list[Value]) -> Array:
    dot, side = operand.dot, operand.side
    value = dot.operands[1 - side]
    other = Operand(dot, 1 - side, layout_of(value.shape))

    # Each axis of either side is split into new ones, as the factors of the buffer require.
    parts = [[_Axis(x.size, x.stride) for x in factors] for factors in operand.layout]
    other_parts = [[_Axis(n)] for n in value.shape]
    for own_axes, other_axes in zip(operand.axes[:2], other.axes[:2], strict=True):
        for k, paired in zip(own_axes, other_axes, strict=True):
            other_parts[paired] = parts[k]
    batch, summed, free = ([x for k in axes for x in parts[k]] for axes in operand.axes)
    other_free = [x for k in other.axes[2] for x in other_parts[k]]

    buffer = chain[0].load()
    for view in chain[1:]:
        buffer = lax.convert_element_type(buffer, view.dtype)
    stored = sorted((x for x in itertools.chain(*parts) if x.stride), key=lambda x: -x.stride)
    sides = [(buffer, stored, free), (value.load(), [*itertools.chain(*other_parts)], other_free)]
    arrays, (left, right), frees = zip(*(sides[::-1] if side else sides), strict=True)

    def positions(axes: list[_Axis]) -> tuple[tuple[int, ...], ...]:
        return tuple(map(left.index, axes)), tuple(map(right.index, axes))

    shared = [x for x in batch if x.stride]
    numbers = positions(summed), positions(shared)
    product = dot.eqn.primitive.bind(
        arrays[0].reshape([x.size for x in left]),
        arrays[1].reshape([x.size for x in right]),
        **dot.params | {"dimension_numbers": numbers, "out_sharding": None},
    )
    made = shared + [x for x in (*left, *right) if x not in shared and x not in summed]
    order = [made.index(x) for x in (*batch, *frees[0], *frees[1])]
    return lax.transpose(product, order).reshape(dot.results[0].shape)

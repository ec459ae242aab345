"""Heads that are repeated for a product, as in grouped-query attention, are read once instead.

The repeats along a batch axis of one operand become a free axis of the other.
"""

import dataclasses
import itertools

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
    dot = result.node
    if dot is None or context.target.platform != "cpu":
        return None
    for side in (0, 1):
        if not is_large(dot.operands[side]):
            continue
        operand, chain = Operand.traced_back(dot, side, stop_at=SLICES)
        _, contracted, free = operand.axes
        if not operand.has_repeats or dot.operands[1 - side].size > chain[0].size:
            continue
        if all(x.stride for k in (*contracted, *free) for x in operand.layout[k]):
            break
    else:
        return None
    return Rewrite(
        chain[0], lambda: result.graph.replace(result, emit(dot, lambda: _grouped(operand, chain)))
    )


@dataclasses.dataclass(eq=False)
class _Axis:
    """An axis of the new product. Its stride in the buffer is 0 if only the other side has it."""

    size: int
    stride: int = 0


def _grouped(operand: Operand, chain: list[Value]) -> Array:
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

"""What a loop never changes is rearranged for its products once, before the loop.

XLA moves a cast out by itself, unless a rearrangement follows it. These copies all live as long as
the loop, where XLA made one at a time. So they are limited: for one loop, to twice the bytes of its
own large operands, and to `MOST_BYTES` in all.
"""

import dataclasses
import itertools
import math

from stateops._rewrite.ir.control import captured_from
from stateops._rewrite.ir.from_jaxpr import clone, emit
from stateops._rewrite.ir.graph import LOOPS, Graph, Missed, Node, Value
from stateops._rewrite.ir.layers import SLICES
from stateops._rewrite.ir.thresholds import is_amortised, is_large, iterations
from stateops._rewrite.legalize.layouts.views import Operand, Reordered
from stateops._rewrite.rule import Context, Rewrite, Stage, rule

MOST_BYTES = 256 << 20
_FEW_ROWS = 32  # with more, the product itself takes most of the time


@dataclasses.dataclass
class _Hoisted:
    """What has been moved out of one loop, by its source and what was done to that."""

    bytes_left: int
    copies: dict[object, Value] = dataclasses.field(default_factory=dict)


def _hoisted(body: Graph) -> _Hoisted:
    assert body.parent is not None
    held = sum(x.size * x.dtype.itemsize for x in set(body.parent.operands) if is_large(x))
    return _Hoisted(min(2 * held, MOST_BYTES))


@rule(["dot_general"], Stage.ARRANGE, done="a constant operand is prepared before its loop")
def hoist_operand(result: Value, context: Context) -> Rewrite | None:
    """Matches a product in a loop, for which XLA would copy a constant in each iteration."""
    dot, around = result.node, result.graph.parent
    if dot is None or context.target.platform != "cpu" or not around or around.name not in LOOPS:
        return None
    for side in (0, 1):
        if is_large(dot.operands[side]) and (found := _match(dot, side, context)):
            return found
    return None


def _match(dot: Node, side: int, context: Context) -> Rewrite | None:
    operand, chain = Operand.traced_back(dot, side, stop_at={"dynamic_slice"})
    source, loop = _before_its_loops(chain[0])
    if loop is None or operand.has_repeats:
        return None
    is_sliced = any(x.made_by in SLICES for x in chain[1:])
    if _is_a_transposed_weight(operand, chain):
        order = tuple(itertools.chain(*operand.axes))
    elif is_sliced or not operand.is_in_order:
        order = tuple(itertools.chain(*operand.groups()))
    else:
        return None
    value = operand.value
    key = source, order, *((x.made_by, x.shape, x.dtype, _details(x)) for x in chain[1:])
    hoisted, size = context.analysis(_hoisted, loop.bodies[-1]), value.size * value.dtype.itemsize
    copy = hoisted.copies.get(key)
    is_shared = copy is not None and bool(copy.users)
    if not is_shared and size > hoisted.bytes_left:
        raise Missed("a copy that outlives the iteration would take too much memory", source)

    def apply() -> None:
        form = Reordered(value.shape, order)
        if not is_shared:
            moved = source
            for view in chain[1:]:
                assert view.node is not None
                moved = clone(view.node, [moved], source.graph)[view.node.results.index(view)]
            hoisted.copies[key] = emit(loop, lambda: form.store(moved.load()))
            hoisted.bytes_left -= size
        dot.set(side, emit(dot, lambda: form.read(hoisted.copies[key].load())))

    return Rewrite(source, apply)


def _is_a_transposed_weight(operand: Operand, chain: list[Value]) -> bool:
    """Whether it is `w.T` in `x @ w.T`. XLA packs that anew for each product, which is slow."""
    batch, contracted, free = operand.axes
    if operand.side != 1 or batch:
        return False
    rows = operand.dot.results[0].size // math.prod(operand.value.shape[k] for k in free)
    is_explicit = any(x.node and x.made_by == "transpose" and not x.node.is_new for x in chain[1:])
    return is_explicit and rows <= _FEW_ROWS and operand.groups()[-1] == contracted


def _before_its_loops(value: Value) -> tuple[Value, Node | None]:
    """`value` before the loops that take it as a constant, and the outermost if it is long."""
    loop, runs = None, 1
    while (
        (parent := value.graph.parent) and parent.name in LOOPS and (outer := captured_from(value))
    ):
        value, loop, runs = outer, parent, runs * iterations(parent)
    return value, loop if is_amortised(runs) else None


def _details(view: Value) -> object:
    assert view.node is not None
    return view.node.results.index(view), *view.node.params.items()

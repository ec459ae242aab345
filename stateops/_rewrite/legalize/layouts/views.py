"""How the elements of a view lie in its buffer, and the order in which a product needs them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import Array, lax

from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.layers import Layer
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import reshaped_from
from stateops._rewrite.ir.windows import Windows

_LONGEST_CHAIN = 12


class Factor(NamedTuple):
    """Part of an axis: `size` elements that lie `stride` apart, or 0 apart if they are repeats."""

    stride: int
    size: int


Layout = list[list[Factor]]  # for each axis of a view, its factors, the slowest first


def layout_of(shape: Shape) -> Layout:
    """The layout of a buffer itself."""
    return [[Factor(math.prod(shape[k + 1 :]), n)] if n > 1 else [] for k, n in enumerate(shape)]


def follow(layout: Layout, source: Value, view: Value) -> Layout | None:
    """The layout of `view`, if its node only rearranges, casts or takes a layer of `source`."""
    node = view.node
    if node is None or node.operands[0] is not source or not view.size:
        return None
    if node.name == "convert_element_type":
        return layout
    if node.name == "transpose":
        return [layout[axis] for axis in node.params["permutation"]]
    if node.name == "tile":
        pairs = zip(node.params["reps"], layout, strict=True)
        return [[Factor(0, n), *factors] if n > 1 else factors for n, factors in pairs]
    if reshaped_from(view):
        return _reshaped(layout, view.shape)
    if node.name == "broadcast_in_dim":
        kept = dict(zip(node.params["broadcast_dimensions"], layout, strict=True))
        return [kept.get(k) or ([Factor(0, n)] if n > 1 else []) for k, n in enumerate(view.shape)]
    layer = Layer.of(view, source)
    if layer is None or any(layer.shape[axis] > 1 for axis in layer.corner):
        return None
    return _reshaped([x for k, x in enumerate(layout) if k not in layer.corner], view.shape)


def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    factors: list[Factor] = []
    for factor in itertools.chain(*layout):
        if factors and factors[-1].stride == factor.stride * factor.size:
            factor = Factor(factor.stride, factors.pop().size * factor.size)
        factors.append(factor)
    found: Layout = []
    for size in shape:
        found.append([])
        while size > 1:
            stride, available = factors.pop(0)
            taken = min(size, available)
            if size % taken or available % taken:
                return None
            found[-1].append(Factor(stride * (available // taken), taken))
            if taken < available:
                factors.insert(0, Factor(stride, available // taken))
            size //= taken
    return found


class Operand(NamedTuple):
    """One side of a `dot_general`, and its layout in some buffer."""

    dot: Node
    side: int
    layout: Layout

    @staticmethod
    def traced_back(dot: Node, side: int, stop_at: set[str]) -> "tuple[Operand, list[Value]]":
        """That side, in the earliest value that it is a view of, and the values from there on."""
        chain = [dot.operands[side]]
        found = Operand(dot, side, layout_of(chain[0].shape))
        while (node := chain[0].node) and node.operands and is_large(node.operands[0]):
            if node.name in stop_at or len(chain) > _LONGEST_CHAIN:
                break
            longer = [node.operands[0], *chain]
            layout: Layout | None = layout_of(longer[0].shape)
            for source, view in itertools.pairwise(longer):
                layout = None if layout is None else follow(layout, source, view)
            if layout is None:
                break
            chain, found = longer, Operand(dot, side, layout)
        return found, chain

    @property
    def value(self) -> Value:
        return self.dot.operands[self.side]

    @property
    def axes(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """Its batch axes, its contracted axes and the others."""
        contracted, batch = (x[self.side] for x in self.dot.params["dimension_numbers"])
        free = [k for k in range(len(self.layout)) if k not in (*batch, *contracted)]
        return batch, contracted, free

    @property
    def has_repeats(self) -> bool:
        return any(not factor.stride for factor in itertools.chain(*self.layout))

    def groups(self) -> list[Sequence[int]]:
        """Its axes in the order that XLA needs: the batch, and then a matrix, either way up."""

        def least_stride(axes: Sequence[int]) -> int:
            return min((x.stride for k in axes for x in self.layout[k] if x.stride), default=0)

        batch, *matrix = self.axes
        return [batch, *sorted(matrix, key=least_stride, reverse=True)]

    def wanted(self) -> list[Factor]:
        """Its stored factors in that order."""
        return [x for axes in self.groups() for k in axes for x in self.layout[k] if x.stride]

    @property
    def is_in_order(self) -> bool:
        return all(a.stride > b.stride for a, b in itertools.pairwise(self.wanted()))


def operands_from(value: Value, layout: Layout, user: Node) -> Iterator[Operand | None]:
    """The products that `user` leads to through views, and `None` for any other use of them all."""
    if user.name == "dot_general":
        yield from (Operand(user, side, layout) for side in user.positions(value))
        return
    if not user.results:
        yield None
    for view in (x for x in user.results if x.users):
        if (later := follow(layout, value, view)) is None:
            yield None
        elif is_large(view):
            for node in view.users:
                yield from operands_from(view, later, node)


class Reordered(NamedTuple):
    """A buffer that is seen with `shape`, and stored with those axes in another `order`."""

    shape: Shape
    order: tuple[int, ...]

    @staticmethod
    def for_operand(operand: Operand, size: int) -> "Reordered":
        """The form that `operand` needs, with the axes that count layers first."""
        wanted = operand.wanted()
        ends = {1, size, *(x.stride for x in wanted), *(x.stride * x.size for x in wanted)}
        bounds = sorted(ends, reverse=True)
        shape = tuple(outer // inner for outer, inner in itertools.pairwise(bounds))
        read = [bounds.index(x.stride) - 1 for x in wanted]
        return Reordered(shape, (*(k for k in range(len(shape)) if k not in read), *read))

    # The methods below run inside `emit`.

    def store(self, x: Array) -> Array:
        return lax.transpose(lax.reshape(x, self.shape), self.order)

    def read(self, stored: Array) -> Array:
        return lax.transpose(stored, [self.order.index(k) for k in range(len(self.order))])

    def locate(self, stored: Array, windows: Windows, updates: Array) -> tuple[Windows, Array]:
        updates = lax.transpose(updates, [0, *(axis + 1 for axis in self.order)])
        return windows.transposed(self.order), updates

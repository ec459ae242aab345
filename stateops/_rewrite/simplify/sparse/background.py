"""What a value holds outside the few rows that writes have put into it."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._rewrite.ir.axes import REDUCTIONS, follow_axis
from stateops._rewrite.ir.constants import fold, is_foldable, same_number
from stateops._rewrite.ir.control import captured_from
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.ranges import bounds
from stateops._rewrite.ir.values import (
    ARITHMETIC,
    ELEMENTWISE,
    PLACEMENTS,
    apply,
    holds,
    known,
    spelled_out,
    unbroadcast,
    varies,
)
from stateops._rewrite.ir.versions import is_buffer
from stateops._rewrite.ir.writes import Write

RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
ROW_LOCAL = ELEMENTWISE | RESHAPES | REDUCTIONS  # each, unless it merges or reduces the rows' axis
_MOST_STEPS = 48  # how far back a value is followed
# For each operand, the constant with which the result is the other operand.
_NEUTRAL = {
    **{"add": (0, 0), "add_any": (0, 0), "sub": (None, 0)},
    **{"mul": (1, 1), "div": (None, 1), "pow": (None, 1)},
}


class Patch(NamedTuple):
    """The rows of one write, with the axis of a value that each of its indexed axes has become."""

    write: Write
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Poison:
    """A condition, known only at run time, under which a background is NaN instead.

    Zero times an infinite learning rate is NaN in every row, and that must not be lost.
    """

    where: Callable[[], Array]  # inside `emit`: a scalar, or an array of the rank of the value
    is_uniform: bool


class Background(NamedTuple):
    """Outside the rows of its `patches`, a value is `constant`, or equals `buffer`, or is unknown.

    Where one of its `poisons` holds, it is NaN instead or, for a boolean, the other truth value. An
    unknown background may be NaN elsewhere too.
    """

    patches: tuple[Patch, ...] = ()
    constant: np.ndarray | None = None
    buffer: Value | None = None
    poisons: tuple[Poison, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of the value that count its rows."""
        return tuple(sorted(self.patches[0].axes)) if self.patches else ()

    @property
    def is_uniform(self) -> bool:
        """Whether it is one number, at least at run time."""
        return self.constant is not None and all(x.is_uniform for x in self.poisons)

    def equals(self, number: float | None) -> bool:
        return self.constant is not None and bool(self.constant == number)

    def poisoned(self) -> Array:
        """Where any poison holds, inside `emit`."""
        return functools.reduce(operator.or_, (x.where() for x in self.poisons), jnp.bool(False))

    def poisoned_constant(self) -> Array:
        """The constant, or what the poisons make of it, inside `emit`."""
        assert self.constant is not None
        constant = jnp.asarray(self.constant)
        return with_poison(constant, self.poisoned()) if self.poisons else constant


def with_poison(x: Array, poisoned: Array) -> Array:
    """`x`, with NaN or the other truth value where it is `poisoned`."""
    if x.dtype == np.bool_:
        return x ^ poisoned
    return jnp.where(poisoned, np.array(np.nan, x.dtype), x)


class Backgrounds:
    """The analysis. It holds for as long as the graph isn't changed."""

    def __init__(self) -> None:
        self._found: dict[Value, Background] = {}

    def of(self, value: Value, steps: int = _MOST_STEPS) -> Background:
        """The background of `value`. One without patches is its own."""
        if value not in self._found:
            found = self._infer(value, steps - 1) if steps and is_foldable(value.dtype) else None
            self._found[value] = found if found and found.patches else _plain(value)
        return self._found[value]

    def is_update(self, value: Value) -> bool:
        """Whether `value` can be made by writing its rows into a buffer."""
        found = self.of(value)
        return bool(found.patches) and found.buffer is not None and is_buffer(found.buffer)

    def is_needed_whole(self, value: Value) -> bool:
        """Whether `value` is an update that will be made, so that its users can just read it."""
        if not self.is_update(value):
            return False
        axes = self.of(value).axes
        return not all(_keeps_rows(x, i, axes) for x in value.users for i in x.positions(value))

    def _as_operand(self, value: Value, steps: int) -> Background:
        found = self.of(value, steps)
        return _plain(value) if self.is_needed_whole(value) else found

    def _infer(self, value: Value, steps: int) -> Background | None:
        node = value.node
        if node is None:
            outer, parent = captured_from(value), value.graph.parent
            if outer is None or parent is None or parent.name != "cond":
                return None
            found = self.of(outer, steps)
            return found if found.constant is not None else None
        if write := Write.of(value):
            return self._after_write(write, steps)
        if node.name in PLACEMENTS:  # an update keeps its own, so only a constant passes through
            found = self.of(node.operands[0], steps)
            return found if found.constant is not None else None
        if node.name not in ROW_LOCAL:
            return None
        operands = [self._as_operand(x, steps) for x in node.operands]
        patches = _joined_patches(node, operands)
        if not patches:
            return None
        if node.name == "select_n":
            found = _select(node, *operands)
        elif node.name in ELEMENTWISE:
            found = _elementwise(node, operands)
        else:
            found = _within_rows(node, operands[0])
        return found._replace(patches=patches)

    def _after_write(self, write: Write, steps: int) -> Background | None:
        before = self.of(write.buffer, steps)
        if not before.patches:
            before = _marked_constant(write.buffer) or before
        patch = Patch(write, tuple(write.indexed))
        if before.constant is None or not write.is_partial or write.touched < write.capacity:
            return None
        if before.patches and before.axes != patch.axes:
            return None
        return before._replace(patches=(*before.patches, patch))


def _plain(value: Value) -> Background:
    number = known(value)
    return Background(buffer=value) if number is None else Background(constant=number)


def _marked_constant(value: Value) -> Background | None:
    """The background of a broadcast of what `with_poison` makes of a constant."""
    marked, axes = unbroadcast(value)
    node = marked.node
    if node is None or node.name != "select_n" or node.operands[0].dtype != np.bool_:
        return None
    which, (constant, other) = node.operands[0], map(known, node.operands[1:])
    if constant is None or not same_number(other, _poisoned(constant)):
        return None
    where = functools.partial(spelled_out, which, axes, len(value.shape))
    return Background(constant=constant, poisons=(Poison(where, not varies(value)),))


def _keeps_rows(node: Node, position: int, axes: Sequence[int]) -> bool:
    if node.name not in ROW_LOCAL:
        return False
    return all(follow_axis(node, position, axis) is not None for axis in axes)


def _joined_patches(node: Node, operands: Sequence[Background]) -> tuple[Patch, ...]:
    """The patches of the result of `node`, or none if they aren't all along the same axes."""
    patches = []
    for position, operand in enumerate(operands):
        if not _keeps_rows(node, position, operand.axes):
            return ()
        for write, axes in operand.patches:
            moved = (follow_axis(node, position, axis) for axis in axes)
            patches.append(Patch(write, tuple(axis for axis in moved if axis is not None)))
    if len({frozenset(patch.axes) for patch in patches}) > 1:
        return ()
    return tuple(dict.fromkeys(patches))


def _all_poisons(operands: Iterable[Background]) -> tuple[Poison, ...]:
    return tuple(dict.fromkeys(poison for x in operands for poison in x.poisons))


def _poisoned(constant: np.ndarray) -> np.ndarray | None:
    """What a poison makes of `constant`. An integer can't have one."""
    if constant.dtype == np.bool_:
        return np.logical_not(constant)
    return (
        np.array(np.nan, constant.dtype) if jnp.issubdtype(constant.dtype, jnp.floating) else None
    )


def _elementwise(node: Node, operands: list[Background]) -> Background:
    result, poisons = node.results[0], _all_poisons(operands)
    if all(x.constant is not None for x in operands) and (found := _folded(node, operands)):
        return found
    if node.name == "pow" and poisons:
        return Background()  # a power of 1, and the power 0, are 1 even for NaN
    if node.name == "pow" and operands[1].equals(0):
        return Background(constant=np.ones((), result.dtype))
    for position, neutral in enumerate(_NEUTRAL.get(node.name, ())):
        buffer = operands[1 - position].buffer
        if operands[position].equals(neutral) and buffer and buffer.shape == result.shape:
            return Background(buffer=buffer, poisons=poisons)
    for position in {"mul": (0, 1), "div": (0,)}.get(node.name, ()):
        if operands[position].equals(0) and (found := _scaled_zero(node, position, operands)):
            return found
    is_float = jnp.issubdtype(result.dtype, jnp.floating)
    narrow = _before_widening(operands[0].buffer) if node.name == "convert_element_type" else None
    if narrow and narrow.dtype == result.dtype and (is_float or not poisons):
        return Background(buffer=narrow, poisons=poisons)
    keeps_nan = node.name in ARITHMETIC or node.params.get("y", 0) != 0
    if node.name == "convert_element_type":
        keeps_nan = jnp.issubdtype(node.operands[0].dtype, jnp.floating)
    return Background(poisons=poisons if keeps_nan and is_float else ())


def _before_widening(value: Value | None) -> Value | None:
    if value and value.node and value.made_by == "convert_element_type":
        (narrow,) = value.node.operands
        return narrow if holds(value.dtype, narrow.dtype) else None
    return None


def _folded(node: Node, operands: list[Background]) -> Background | None:
    """The result for constants, if their poisons all poison it or none does."""
    choices = []
    for operand in operands:
        assert operand.constant is not None
        poisoned = [_poisoned(operand.constant)] if operand.poisons else []
        choices.append([operand.constant, *poisoned])
    clean, *others = (fold(node, args) for args in itertools.product(*choices))
    if clean is None:
        return None
    if all(same_number(x, clean) for x in others):
        return Background(constant=clean)
    if all(same_number(x, _poisoned(clean)) for x in others):
        return Background(constant=clean, poisons=_all_poisons(operands))
    return None


def _scaled_zero(node: Node, position: int, operands: list[Background]) -> Background | None:
    """The background of zero times, or over, something else: zero, unless that gives NaN."""
    zero, scale = operands[position], node.operands[1 - position]
    dtype = node.results[0].dtype
    found, limits = Background(constant=zero.constant, poisons=zero.poisons), bounds(scale)
    if not jnp.issubdtype(dtype, jnp.floating):
        return found if node.name == "mul" or not limits.has_zero else None
    if limits.is_finite if node.name == "mul" else not (limits.nan or limits.has_zero):
        return found
    if operands[1 - position].patches:
        return None

    def where() -> Array:
        x = spelled_out(scale)
        return ~jnp.isfinite(x) if node.name == "mul" else jnp.isnan(x) | (x == 0)

    return found._replace(poisons=(*zero.poisons, Poison(where, not varies(scale))))


def _select(node: Node, which: Background, *cases: Background) -> Background:
    if which.constant is not None and len(cases) == 2 and which.constant.dtype == np.bool_:
        chosen, other = cases[::-1] if which.constant else cases
        if not which.poisons:
            return chosen
        is_float = jnp.issubdtype(node.results[0].dtype, jnp.floating)
        if is_float and set(which.poisons) <= set(other.poisons):
            return chosen._replace(poisons=_all_poisons([chosen, which]))
        return Background()
    first = cases[0]
    if not all(x.buffer is first.buffer and _same_constant(x, first) for x in cases):
        return Background()
    if all(set(x.poisons) == set(first.poisons) for x in cases):
        return first
    if which.patches or (first.buffer is None and first.constant is None):
        return Background()

    def where() -> Array:
        return apply(node, [spelled_out(node.operands[0]), *(x.poisoned() for x in cases)])

    is_uniform = not varies(node.operands[0]) and all(x.is_uniform for x in _all_poisons(cases))
    return first._replace(poisons=(Poison(where, is_uniform),))


def _same_constant(a: Background, b: Background) -> bool:
    return (a.constant is None and b.constant is None) or same_number(a.constant, b.constant)


def _within_rows(node: Node, operand: Background) -> Background:
    """The background after a reshape or a reduction that leaves the rows apart."""
    if operand.is_uniform and (node.name in RESHAPES or is_kept_by(node, operand)):
        return operand
    keeps_nan = node.name in RESHAPES or jnp.issubdtype(node.results[0].dtype, jnp.floating)
    has_elements = node.operands[0].size > 0
    poisons = tuple(x for x in operand.poisons if x.is_uniform and keeps_nan and has_elements)
    return Background(poisons=poisons)


def is_kept_by(reduction: Node, background: Background) -> bool:
    """Whether `reduction` of any number of copies of a constant gives that constant."""
    if reduction.name in ("reduce_sum", "reduce_xor"):
        return background.equals(0) and (reduction.name == "reduce_sum" or not background.poisons)
    if reduction.name == "reduce_prod":
        return background.equals(0) or background.equals(1)
    return True

"""The two halves of a cotangent that a select has split are put back together.

The gradient of `where(p, x.at[i].set(row), x)` takes `where(p, g, 0)` back through the write, and
adds `where(p, 0, g)`. Each of those is a pass over the buffer. Here the sum is worked out once for
where `p` holds and once for where it doesn't, and both are then `g` after a few writes, which other
rules make one. This is safe because sums and writes treat each element of the buffer by itself.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.control import outermost, sliced_from, stacked_from
from stateops._rewrite.ir.from_jaxpr import clone, emit
from stateops._rewrite.ir.graph import Graph, Node, Value
from stateops._rewrite.ir.ranges import bounds
from stateops._rewrite.ir.reads import reads_little
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import (
    DEPTH,
    Axes,
    known,
    reshaped_from,
    unbroadcast,
)
from stateops._rewrite.ir.versions import steps_to
from stateops._rewrite.ir.writes import ScatterWrite, SliceWrite, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule

_SUMS = ("add", "add_any")
_MOST_NODES = 48


class _Condition(NamedTuple):
    """A value of two states, and the axes that it runs along."""

    value: Value
    axes: tuple[int | None, ...]
    loops: tuple[Graph, ...] = ()  # whose iterations get it from a stack that an earlier one saved


class _Gate(NamedTuple):
    """A select that gives `buffer` where `condition` is `truth`, and zero elsewhere."""

    condition: _Condition
    truth: bool
    buffer: Value


@rule(_SUMS, Stage.SIMPLIFY, done=None)
def join_halves(result: Value, context: Context) -> Rewrite | None:
    """Matches a sum of one half of a buffer and the other, each perhaps after writes."""
    node = result.node
    if node is None or not is_large(result):
        return None
    found = _Sum(result)
    if len(found.halves) != 2:
        return None
    first, one, other = found.halves[0], *(found.gates[x] for x in found.halves)
    if other != one._replace(truth=not one.truth):
        return None
    if any(
        gate.condition != one.condition or x.shape != first.shape for x, gate in found.gates.items()
    ):
        return None
    made = [x.results[-1] for x in found.between]
    users = {x: [y for y in x.users if y not in found.between] for x in (*found.halves, *made)}
    if not all(reads_little(x, user) for x in users if x is not result for user in users[x]):
        return None
    assert first.node is not None
    mask, _, if_true = first.node.operands
    truth_if_set = one.truth == (if_true is one.buffer)

    def apply() -> None:
        if_set, if_clear = found.given(truth_if_set), found.given(not truth_if_set)

        def chosen(value: Value) -> Value:
            return emit(node, lambda: _choose(mask, value, if_set[value], if_clear[value]))

        for value in made:
            value.graph.replace(value, chosen(value), users[value])
        for take in found.between:
            # It stays for the sake of its first result, which it now reads from the select.
            if take.name == "ragged_take" and take.operands[0] not in found.halves:
                take.set(0, chosen(take.operands[0]))

    return Rewrite(one.buffer, apply)


class _Sum:
    """How sums, writes and further gates make a value from gates.

    Attributes:
        gates: Every gate on the way, by its result.
        halves: The results of those that come first.
        between: The nodes after them, each after its operands.
    """

    def __init__(self, result: Value) -> None:
        self.gates: dict[Value, _Gate] = {}
        self.halves: list[Value] = []
        self.between: list[Node] = []
        self._seen: set[Value] = set()
        self._collect(result)

    def _collect(self, value: Value) -> bool:
        node = value.node
        if value in self._seen or node is None or len(self._seen) > _MOST_NODES:
            return value in self.gates or node in self.between
        self._seen.add(value)
        if gate := _gate(node):
            self.gates[value], sources = gate, [gate.buffer]
        elif node.name in _SUMS and all(x.shape == value.shape for x in node.operands):
            sources = node.operands
        elif (write := Write.of(value)) and write.is_partial:
            sources = [write.buffer]
        else:
            sources = [source] if (source := reshaped_from(value)) else []
        if gate and _follows_another_condition(gate):
            sources = []
        is_gated = [self._collect(x) for x in sources]
        if any(is_gated):
            self.between.append(node)
        elif gate:
            self.halves.append(value)
        return any(is_gated) or gate is not None

    def given(self, truth: bool) -> dict[Value, Value | None]:
        """Each value as it is where the condition has this `truth`, with `None` for zeros."""
        values: dict[Value, Value | None] = {}
        for half in self.halves:
            values[half] = self.gates[half].buffer if self.gates[half].truth == truth else None
        for node in self.between:
            result = node.results[-1]
            if gate := self.gates.get(result):
                values[result] = values[gate.buffer] if gate.truth == truth else None
            else:
                values[result] = _repeated(node, values)
        return values


def _follows_another_condition(gate: _Gate) -> bool:
    """Whether the buffer of `gate` is a finished cotangent, and not a half on its way."""
    origin, _ = steps_to(gate.buffer)
    earlier = _gate(origin.node) if origin.node else None
    return earlier is None or earlier.condition != gate.condition


def _repeated(node: Node, values: dict[Value, Value | None]) -> Value | None:
    """The result of a sum, a write or a reshape, for these `values` of its operands."""
    sources = node.operands if node.name in _SUMS else [_buffer_of(node)]
    terms = [y for x in sources if (y := values.get(x, x))]
    if node.name in _SUMS and len(terms) < 2:
        return terms[0] if terms else None
    if not terms and _keeps_zeros(node):
        return None
    operands = list(node.operands)
    for source in sources:
        new = values.get(source, source) or emit(node, functools.partial(_zeros, source))
        operands[operands.index(source)] = new
    return clone(node, operands, node.graph)[-1]


def _gate(node: Node) -> _Gate | None:
    if node.name != "select_n" or len(node.operands) != 3 or node.operands[0].dtype != np.bool_:
        return None
    mask, if_false, if_true = node.operands
    if (known(if_false) == 0) == (known(if_true) == 0):
        return None
    found = _condition(mask, None)
    assert found is not None
    condition, truth = found
    if known(if_false) == 0:
        return _Gate(condition, truth, if_true)
    return _Gate(condition, not truth, if_false)


def _condition(
    value: Value, axes: Axes | None, depth: int = DEPTH
) -> tuple[_Condition, bool] | None:
    """What `value` stands for, and whether the two are nonzero together, if it is only 0 or 1."""
    value, axes = unbroadcast(value, axes)
    value = outermost(value)
    stack = sliced_from(value)
    saved = stacked_from(outermost(stack)) if stack else None
    if depth and saved and (found := _condition(saved, axes, depth - 1)):
        return found[0]._replace(loops=(*found[0].loops, value.graph)), found[1]
    tested = _tested_by(value.node) if value.node else None
    if depth and tested and (found := _condition(tested[0], axes, depth - 1)):
        return found[0], found[1] == tested[1]
    limits = bounds(value)
    if value.dtype.kind in "biu" and limits.low >= 0 and limits.high <= 1:
        return _Condition(value, tuple(axes)), True
    return None


def _tested_by(node: Node) -> tuple[Value, bool] | None:
    """The operand that decides the result if it is 0 or 1, and whether the two are then alike."""
    operands = node.operands
    if node.name == "convert_element_type":
        return operands[0], True
    if node.name == "not" and operands[0].dtype == np.bool_:
        return operands[0], False
    if node.name == "clamp" and known(operands[0]) == 0 and known(operands[2]) == 1:
        return operands[1], True
    if node.name == "eq" and known(operands[1]) in (0, 1):
        return operands[0], bool(known(operands[1]))
    return None


def _buffer_of(node: Node) -> Value:
    write = Write.of(node.results[-1])
    return write.buffer if write else node.operands[0]


def _keeps_zeros(node: Node) -> bool:
    write = Write.of(node.results[-1])
    if isinstance(write, SliceWrite | ScatterWrite):
        return write.sets and known(write.updates) == 0
    return node.name != "ragged_copy"


def _zeros(like: Value) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _choose(mask: Value, like: Value, if_set: Value | None, if_clear: Value | None) -> Array:
    cases = [x.load() if x else _zeros(like) for x in (if_set, if_clear)]
    return lax.select(lax.reshape(mask.load(), like.shape) if mask.shape else mask.load(), *cases)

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

from stateops._core import bits
from stateops._rewrite.ir.control import outermost
from stateops._rewrite.ir.from_jaxpr import clone, emit
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.ranges import bounds
from stateops._rewrite.ir.reads import READS, Read, reads_little
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import Axes, known, reshaped_from, spelled_out, unbroadcast, varies
from stateops._rewrite.ir.writes import RaggedWrite, ScatterWrite, SliceWrite, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule

_SUMS = ("add", "add_any")
_MOST_NODES = 48


class _Gate(NamedTuple):
    """A select that gives `buffer` where `condition` is `truth`, and zero elsewhere."""

    condition: tuple[Value, tuple[int | None, ...]]  # with the axes that it runs along
    truth: bool
    buffer: Value


@rule(_SUMS, Stage.SIMPLIFY, done=None)
def join_halves(result: Value, context: Context) -> Rewrite | None:
    """Matches a sum of one half of a buffer and the other, each perhaps after writes."""
    node = result.node
    if node is None or not is_large(result):
        return None
    gates: dict[Value, _Gate] = {}
    between: list[Node] = []
    if not _collect(result, gates, between, set()) or len(gates) != 2:
        return None
    (first, one), (_, other) = gates.items()
    if other != one._replace(truth=not one.truth) or first.shape != result.shape:
        return None
    made = [x.results[-1] for x in between]
    users = {x: [user for user in x.users if user not in between] for x in (*gates, *made)}
    if not all(reads_little(x, user) for x in users if x is not result for user in users[x]):
        return None
    mask = first.node.operands[0]  # type: ignore[union-attr]
    is_kept_if_set = first.node.operands[2] is one.buffer  # type: ignore[union-attr]

    def apply() -> None:
        if_set = _given(one.truth == is_kept_if_set, gates, between)
        if_clear = _given(one.truth != is_kept_if_set, gates, between)
        for value in made:
            chosen = functools.partial(_choose, mask, value, if_set[value], if_clear[value])
            value.graph.replace(value, emit(node, chosen), users[value])
        for take in between:
            if take.name == "ragged_take":  # it stays, to read from the select
                buffer = take.operands[0]
                if buffer not in gates:
                    chosen = functools.partial(
                        _choose, mask, buffer, if_set[buffer], if_clear[buffer]
                    )
                    take.set(0, emit(node, chosen))

    return Rewrite(one.buffer, apply)


def _collect(
    value: Value, gates: dict[Value, _Gate], between: list[Node], seen: set[Value]
) -> bool:
    """Whether sums and writes make `value` from gates. Lists those, each after its operands."""
    node = value.node
    if value in seen or node is None or len(seen) > _MOST_NODES:
        return value in gates or node in between
    seen.add(value)
    if gate := _gate(node):
        gates[value] = gate
        return True
    if node.name in _SUMS and all(x.shape == value.shape for x in node.operands):
        sources = node.operands
    elif (write := Write.of(value)) and write.is_partial:
        sources = [write.buffer]
    else:
        sources = [source] if (source := reshaped_from(value)) else []
    is_gated = [_collect(x, gates, between, seen) for x in sources]
    if any(is_gated):
        between.append(node)
    return any(is_gated)


def _gate(node: Node) -> _Gate | None:
    if node.name != "select_n" or len(node.operands) != 3 or node.operands[0].dtype != np.bool_:
        return None
    mask, if_false, if_true = node.operands
    if (known(if_false) == 0) == (known(if_true) == 0):
        return None
    condition, axes, truth = _condition(mask, None)
    if known(if_false) == 0:
        return _Gate((condition, tuple(axes)), truth, if_true)
    return _Gate((condition, tuple(axes)), not truth, if_false)


def _condition(mask: Value, axes: Axes | None) -> tuple[Value, Axes, bool]:
    """A value of two states, its axes, and whether `mask` is set where that is nonzero."""
    mask, axes = unbroadcast(mask, axes)
    node = mask.node
    if node and node.name == "eq" and known(node.operands[1]) in (0, 1):
        tested, limits = node.operands[0], bounds(node.operands[0])
        if tested.dtype.kind in "iu" and limits.low >= 0 and limits.high <= 1:
            tested, axes = unbroadcast(tested, axes)
            return outermost(tested), axes, bool(known(node.operands[1]))
    return outermost(mask), axes, True


def _given(
    truth: bool, gates: dict[Value, _Gate], between: list[Node]
) -> dict[Value, Value | None]:
    """Each value as it is where the condition has this `truth`, with `None` for zeros."""
    values = {x: gate.buffer if gate.truth == truth else None for x, gate in gates.items()}
    for node in between:
        result = node.results[-1]
        sources = node.operands if node.name in _SUMS else [_buffer_of(node)]
        terms = [y for x in sources if (y := values.get(x, x))]
        if node.name in _SUMS and len(terms) < 2:
            values[result] = terms[0] if terms else None
        elif not terms and _keeps_zeros(node):
            values[result] = None
        else:
            operands = list(node.operands)
            for source in sources:
                new = values.get(source, source) or emit(node, functools.partial(_zeros, source))
                operands[operands.index(source)] = new
            values[result] = clone(node, operands, node.graph)[-1]
    return values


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


@rule([*READS, "ragged_take"], Stage.SIMPLIFY, done=None)
def read_through_select(result: Value, context: Context) -> Rewrite | None:
    """Matches a read of a few rows of a select that nothing uses whole, to read its cases."""
    node = result.node
    if node is None or result is not node.results[0]:
        return None
    buffer = node.operands[0]
    select = buffer.node
    if select is None or select.name != "select_n" or not is_large(buffer):
        return None
    mask, *cases = select.operands
    if len(cases) != 2 or mask.dtype != np.bool_ or not any(map(_is_made_of_zeros, cases)):
        return None
    if not all(reads_little(buffer, x) or _only_takes(x, mask) for x in buffer.users):
        return None

    def apply() -> None:
        if read := Read.of(result):
            new = emit(node, functools.partial(_read_cases, read, select))
        else:
            taken = [clone(node, [x, *node.operands[1:]], node.graph)[0] for x in cases]
            new = emit(node, functools.partial(_either_taken, mask, *taken))
        result.graph.replace(result, new)

    return Rewrite(buffer, apply)


def _is_made_of_zeros(value: Value) -> bool:
    write = Write.of(value)
    return known(value) == 0 or (write is not None and _is_made_of_zeros(write.buffer))


def _only_takes(node: Node, mask: Value) -> bool:
    """Whether `node` is the transpose of a ragged copy that only reads, within lanes of `mask`."""
    if node.name != "ragged_take" or node.results[1].users:
        return False
    return RaggedWrite.from_node(node).can_mask(varies(mask))


def _read_cases(read: Read, select: Node) -> Array:
    windows = read.load()
    mask, if_false, if_true = (windows.sample(x) for x in select.operands)
    return read.arrange(windows, bits.select(mask, if_true, if_false))


def _either_taken(mask: Value, if_false: Value, if_true: Value) -> Array:
    """The mask varies only along the batch, with which both the buffer and what is taken start."""
    lanes = spelled_out(mask)
    leading = lanes.shape[: 1 + max(varies(mask), default=-1)]
    lanes = lanes.reshape(leading + (1,) * (len(if_true.shape) - len(leading)))
    return bits.select(lanes, if_true.load(), if_false.load())

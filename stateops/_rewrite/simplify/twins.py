"""Two carries that always hold the same values become one.

A solver keeps the state that it has accepted beside the one that it is trying, and selects between
them. Where both start alike and are updated alike, that is a select between versions of one buffer.

This is safe by induction: the two are equal at the start, and if they are equal before an
iteration, it computes both by the same operations from the same values.
"""

from stateops._rewrite.ir.axes import is_understood
from stateops._rewrite.ir.control import Carry, captured_from
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.versions import NESTED_SELECTS, Reach, common_version, steps_to
from stateops._rewrite.rule import Context, Rewrite, Stage, rule

Pair = tuple[Value, Value]


@rule(["select_n"], Stage.LOOPS, done="two carries that are always equal became one")
def merge_twins(result: Value, context: Context) -> Rewrite | None:
    """Matches a select between versions of two carries that can be shown to be equal."""
    node, reach = result.node, Reach(NESTED_SELECTS)
    if node is None or len(node.operands) != 3 or not is_large(result):
        return None
    cases = node.operands[1:]
    if node.graph.parent is None or common_version(cases, reach):
        return None
    first, second = (steps_to(case, reach)[0] for case in cases)
    if first is second or not Carry.of_input(first):
        return None
    pairs = _equal_pairs(first, second)
    if pairs is None:
        return None

    def apply() -> None:
        for pair in pairs:
            _merge(*pair)

    return Rewrite(first, apply)


def _equal_pairs(first: Value, second: Value) -> list[Pair] | None:
    """The pairs that are all equal, with this one among them, or `None` if that can't be shown."""
    pairs = [(first, second)]
    seen = set(pairs)
    for pair in pairs:
        premises = _premises(*pair)
        if premises is None:
            return None
        for a, b in premises:
            if a is not b and (a, b) not in seen:
                seen.add((a, b))
                pairs.append((a, b))
    return pairs


def _premises(a: Value, b: Value) -> list[Pair] | None:
    """The pairs that make `a` and `b` equal, if they are equal themselves."""
    if a.aval != b.aval:
        return None
    if (one := _carry(a)) and (other := _carry(b)):
        is_alike = one.loop is other.loop and a.node is b.node
        return [(one.initial, other.initial), (one.new, other.new)] if is_alike else None
    if (outer_a := captured_from(a)) and (outer_b := captured_from(b)):
        return [(outer_a, outer_b)]
    if a.node is None or b.node is None or not is_understood(a.node):
        return None
    if a.node.name != b.node.name or a.node.params != b.node.params:
        return None
    if len(a.node.operands) != len(b.node.operands):
        return None
    if a.node.results.index(a) != b.node.results.index(b):
        return None
    return list(zip(a.node.operands, b.node.operands, strict=True))


def _carry(value: Value) -> Carry | None:
    """The carry that `value` is, within its loop or after it."""
    return Carry.of(value) or Carry.of_input(value)


def _merge(a: Value, b: Value) -> None:
    """Has the users of the later of two equal values use the earlier."""
    if (one := _carry(a)) and (other := _carry(b)):
        kept, dropped = sorted((one, other), key=lambda carry: carry.number)
        for body in kept.loop.bodies:
            body.replace(dropped.seen_by(body), kept.seen_by(body))
        kept.loop.graph.replace(dropped.result, kept.result)
    elif a.node:
        earlier, later = sorted((a, b), key=lambda value: value.position)
        a.graph.replace(later, earlier)

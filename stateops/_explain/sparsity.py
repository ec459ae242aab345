"""Which arrays of a program hold one constant almost everywhere.

This is an abstract interpretation. A one-hot vector is 0 but for a small share of its elements, so
its product with anything is too, and adding that product to a buffer changes only that share of
the buffer. However a step spells a small change, it ends in an array whose usual value is neutral.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stateops._explain.flow import WRITES, Value, origin
from stateops._explain.thresholds import FEW

RESTATES = ("bitcast", "broadcast", "convert", "copy", "reshape", "transpose")
_SELECTS_ELEMENTS = ("slice", "dynamic-slice", "gather")
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "abs": abs,
    "add": operator.add,
    "and": lambda a, b: int(a) & int(b),
    "clamp": lambda low, x, high: min(max(x, low), high),
    "divide": operator.truediv,
    "exponential": math.exp,
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "negate": operator.neg,
    "not": operator.not_,
    "or": lambda a, b: int(a) | int(b),
    "power": math.pow,
    "sign": lambda x: (x > 0) - (x < 0),
    "sqrt": math.sqrt,
    "subtract": operator.sub,
    "tanh": math.tanh,
    "xor": lambda a, b: int(a) ^ int(b),
}
_COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
# For each operand, the value with which the result is the other operand.
NEUTRAL: dict[str, tuple[float | None, float]] = {
    "add": (0, 0),
    "and": (1, 1),
    "divide": (None, 1),
    "maximum": (-math.inf, -math.inf),
    "minimum": (math.inf, math.inf),
    "multiply": (1, 1),
    "or": (0, 0),
    "power": (None, 1),
    "subtract": (None, 0),
    "xor": (0, 0),
}
# For each operand, the value that is the result whatever the other one is.
_ABSORBING: dict[str, tuple[float, float | None]] = {
    "and": (0, 0),
    "divide": (0, None),
    "multiply": (0, 0),
    "or": (1, 1),
}


class Usual(NamedTuple):
    """A constant that most elements of an array hold."""

    value: float
    others: float = 0  # an upper bound on the share of elements that hold something else
    # False if it takes the right run-time bounds, as `positions < n` does to be mostly false.
    certain: bool = True
    is_mask: bool = False  # whether the others are spread evenly, so that a slice is as sparse
    is_gradient: bool = False  # whether differentiation made it sparse
    is_reduced: bool = False  # whether it has been summed across devices
    rows: int = 0  # the length of the first axis, if `others` is also a share of whole rows

    @property
    def is_uniform(self) -> bool:
        """Whether every element is the constant."""
        return self.certain and not self.others


class Sparsity:
    """The usual values of each array among `values`, which come in the order of the program."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._known: dict[Value, list[Usual]] = {}
        for value in values:
            found = [x for x in self._infer(value) if x.others <= FEW or x.is_mask]
            if found and not all(x.is_uniform for x in found) and value.is_gradient:
                found = [x._replace(is_gradient=True) for x in found if x.certain]
            if found:
                best = sorted(found, key=lambda x: (x.certain, -x.others))
                self._known[value] = list({x.value: x for x in best}.values())

    def usual(self, value: Value, constant: float | None) -> Usual | None:
        """The evidence that `value` is `constant` except at a few elements, if there is any."""
        matches = (x for x in self._known.get(value, ()) if x.value == constant)
        return next((x for x in matches if not x.is_uniform), None)

    def _infer(self, value: Value) -> list[Usual]:
        op, operands = value.op, value.operands
        if op == "constant":
            return [] if (number := _number(value)) is None else [Usual(number)]
        if op == "compare" and (mask := _positional_mask(value)):
            return mask
        known = [self._known.get(x, []) for x in operands]
        if not any(known):
            return []
        if op in RESTATES or op == "reverse":
            return [x if _keeps_rows(value, x) else x._replace(rows=0) for x in known[0]]
        if op == "all-reduce":
            return _summed_across_devices(value, known[0])
        if op in _SELECTS_ELEMENTS:
            return [x for x in known[0] if x.is_mask or x.is_uniform]
        if op == "pad":
            share = operands[0].shape.size / max(value.shape.size, 1)
            return [Usual(x.value, share) for x in known[1]]
        if op == "concatenate":
            return _joined(value, known)
        if op in WRITES and op != "kernel":
            return [_after_write(value, x) for x in known[0]]
        if op == "join" and value.instruction.opcode == "conditional":
            return _common(known)
        if op == "join":
            return _after_loop(value, known[0])
        if op in ("reduce", "reduce-window", "dot", "convolution", "library"):
            return _contracted(value, known)
        if op == "select":
            cases = ((p, x) for p in known[0] for x in known[1 if p.value else 2])
            return [*(_combined(x.value, p, x) for p, x in cases), *_common(known[1:])]
        return _elementwise(value, known)


def _number(constant: Value) -> float | None:
    text = constant.instruction.arguments
    with contextlib.suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text, text))
    return None


def _plus(x: Usual, share: float) -> Usual:
    return x._replace(others=x.others + share, is_mask=False, rows=0)


def _after_write(write: Value, x: Usual) -> Usual:
    """A scatter into the first axis alone, as for the gradient of a lookup, makes whole rows."""
    after = _plus(x, _written_share(write))
    by_rows = write.instruction.find(r"scatter_dims_to_operand_dims=\{([\d,]*)\}") == "0"
    is_whole = write.operands[-1].shape.dims[-1:] == write.shape.dims[-1:]
    if by_rows and is_whole and (x.is_uniform or x.rows):
        return after._replace(rows=write.shape.dims[0])
    return after


def _keeps_rows(value: Value, x: Usual) -> bool:
    """Whether each row of `value` comes from the same row of its operand, for which `x` holds."""
    if value.shape.dims[:1] != (x.rows,):
        return False
    axes = value.instruction.find(r"dimensions=\{([\d,]*)\}").split(",")
    if value.op in ("broadcast", "transpose"):
        return axes[0] == "0"
    return value.op != "reduce" or "0" not in axes


def _common(cases: list[list[Usual]]) -> list[Usual]:
    """The usual values of whichever of several arrays is chosen."""
    found = []
    for first in cases[0]:
        alike = [next((x for x in case if x.value == first.value), None) for case in cases]
        if all(x and x.certain for x in alike):
            parts = [x for x in alike if x]
            # Cases are mostly made from one array, as when it is clipped, so their rows coincide.
            most = max(x.others for x in parts)
            found.append(_combined(first.value, *parts)._replace(others=most))
    return found


def _summed_across_devices(value: Value, known: list[Usual]) -> list[Usual]:
    zeros = (x for x in known if x.value == 0 and x.certain and x.is_gradient)
    devices = value.instruction.group_size()
    return [x._replace(others=x.others * devices, is_reduced=True) for x in zeros]


def _combined(value: float, *parts: Usual) -> Usual:
    """`value`, wherever each of `parts` has its usual one."""
    varying = [x for x in parts if not x.is_uniform]
    rows = {x.rows for x in varying}
    # What is made of one gradient, such as its square and itself, differs in the same rows.
    is_one_gradient = all(x.is_gradient for x in varying) and len({x.others for x in varying}) == 1
    return Usual(
        value,
        varying[0].others if is_one_gradient else sum(x.others for x in parts),
        all(x.certain for x in parts),
        all(x.is_mask or x.is_uniform for x in parts),
        any(x.is_gradient for x in parts),
        any(x.is_reduced for x in parts),
        rows.pop() if len(rows) == 1 else 0,
    )


def _elementwise(value: Value, known: list[list[Usual]]) -> list[Usual]:
    pairs = zip(known, _ABSORBING.get(value.op, ()), strict=False)
    found = [x for usual, absorbing in pairs for x in usual if x.value == absorbing]
    if value.op == "or" and value.shape.dtype != "pred":
        found = []
    function = _FUNCTIONS.get(value.op) or _COMPARISONS.get(value.direction)
    if function and all(known):
        combinations: list[tuple[Usual, ...]] = [()]
        for usual in known:
            combinations = [(*parts, x) for parts in combinations for x in usual]
        for parts in combinations:
            with contextlib.suppress(ArithmeticError, ValueError):
                found.append(_combined(float(function(*(x.value for x in parts))), *parts))
    return found


def _joined(value: Value, known: list[list[Usual]]) -> list[Usual]:
    """The usual values of a concatenation, whose other parts count as exceptions."""
    shares: dict[float, float] = {}
    for operand, usual in zip(value.operands, known, strict=True):
        for x in usual:
            if x.certain:
                shares[x.value] = shares.get(x.value, 0) + operand.shape.size * (1 - x.others)
    return [Usual(x, 1 - size / max(value.shape.size, 1)) for x, size in shares.items()]


def _written_share(write: Value) -> float:
    update = write.operands[1 if write.op == "dynamic-update-slice" else -1]
    return update.shape.size / max(write.shape.size, 1)


def _after_loop(join: Value, initial: list[Usual]) -> list[Usual]:
    """The usual values of an array that a loop of known length only writes rows into."""
    if join.instruction.opcode != "while":
        return []
    share, value = 0.0, origin(join.operands[-1])
    while (
        value.op in ("dynamic-update-slice", "scatter") and value.loops[-1:] and value is not join
    ):
        if not value.loops[-1].is_counted:
            return []
        share += _written_share(value) * value.loops[-1].iterations
        value = origin(value.operands[0])
    return [_plus(x, share) for x in initial] if value is join else []


def _contracted(value: Value, known: list[list[Usual]]) -> list[Usual]:
    """A sum of mostly zeros, or of products with mostly zeros, is nonzero wherever a term is."""
    sizes = [x.shape.size for x in value.operands]
    if len(sizes) != 2 or not value.shape.size:
        return []
    if value.op in ("reduce", "reduce-window"):
        if not any(x.value == 0 for x in known[1]):
            return []
        if rows := [x for x in known[0] if x.value == 0 and _keeps_rows(value, x)]:
            return rows
        terms, known = sizes[0] / value.shape.size, known[:1]
    else:
        # [m, k] by [k, n] gives [m, n]. Batch axes only make this an overestimate of k.
        terms = math.sqrt(sizes[0] * sizes[1] / value.shape.size)
    zeros = (x for usual in known for x in usual if x.value == 0 and x.certain and x.others)
    return [x._replace(others=x.others * terms, is_mask=False, rows=0) for x in zeros]


def _positional_mask(compare: Value) -> list[Usual]:
    """The usual values of a comparison between positions and something else."""
    lengths = [_positions(x) for x in compare.operands]
    if not any(lengths):
        return []
    length, direction = max(lengths), compare.direction
    if direction in ("EQ", "NE"):
        return [Usual(float(direction == "NE"), 1 / length, is_mask=True)] if length > 2 else []
    if all(lengths):
        return []  # a triangle
    positions, bound = (origin(x, RESTATES) for x in compare.operands[:: 1 if lengths[0] else -1])
    if bound.op != "constant":
        # A loop's bounds checks compare its counter too, but those aren't masks.
        is_counter = compare.shape.size == 1
        return [] if is_counter else [Usual(x, certain=False, is_mask=True) for x in (0, 1)]
    if positions.op != "iota" or (limit := _number(bound)) is None:
        return []
    below = min(max((limit + 0.5) / length, 0), 1)
    true = below if (direction in ("LT", "LE")) == bool(lengths[0]) else 1 - below
    return [Usual(0, true), Usual(1, 1 - true)]


def _positions(value: Value) -> int:
    """How many positions `value` runs over, as an iota or a loop's counter does, or else 0."""
    for _ in range(4):
        value = origin(value, RESTATES)
        if value.op == "iota":
            return value.shape.dims[int(value.instruction.find(r"iota_dimension=(\d+)"))]
        if value.op == "join" and value.shape.size == 1 and value.instruction.opcode == "while":
            step = origin(value.operands[-1])
            counts = step.op == "add" and origin(step.operands[0]) is value and step.loops
            return step.loops[-1].iterations if counts else 0
        if value.op not in ("add", "subtract", "multiply"):
            break
        # Shifting or scaling them by one number keeps them distinct.
        value = max(value.operands, key=lambda x: origin(x, RESTATES).shape.size)
    return 0

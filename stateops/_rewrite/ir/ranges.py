"""Bounds on the numbers in a value, from the nodes that make it."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stateops._rewrite.ir.control import outermost
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.values import known

_MOST_NODES = 96  # that one question may visit
_ROUNDING = 2.0**-6  # more than the relative error of any operation in bfloat16
_FLOATS = (np.float64, np.float32, np.float16, jnp.bfloat16)
# Each element of their result is an element of their first operand.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "rev"}


class Range(NamedTuple):
    """Every element is from `low` to `high`, which may be infinite, or else NaN if `nan`."""

    low: float
    high: float
    nan: bool = False

    @property
    def is_finite(self) -> bool:
        return not self.nan and math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high


_ANYTHING = Range(-math.inf, math.inf, True)


def bounds(value: Value) -> Range:
    """A range that holds every element of `value`."""
    return _Search().bounds(value, {})


def column_bounds(index: Value, column: int) -> Range:
    """A range that holds `index[..., column]`."""
    return bounds(_column(index, column))


def _column(index: Value, column: int) -> Value:
    """`index`, or the part of it that has this column, if it is joined from several."""
    node = (index := outermost(index)).node
    if node and node.name == "concatenate" and node.params["dimension"] == len(index.shape) - 1:
        for part in node.operands:
            if column < part.shape[-1]:
                return part
            column -= part.shape[-1]
    return index


class _Search:
    def __init__(self) -> None:
        self._visits = 0

    def bounds(self, value: Value, assumed: Mapping[Value, Range]) -> Range:
        """The range of `value`, at the elements where the `assumed` ranges of other values hold."""
        if value in assumed:
            return assumed[value]
        value = outermost(value)
        whole = _range_of(value.dtype)
        if whole is _ANYTHING and value.dtype not in _FLOATS:
            return whole
        if (number := known(value)) is not None:
            return _fitted(Range(number.item(), number.item()), value.dtype, exact=True)
        self._visits += 1
        node = value.node
        if node is None or self._visits > _MOST_NODES:
            return whole
        if node.name == "slice" and value.shape[-1:] == (1,):
            return self.bounds(_column(node.operands[0], node.params["start_indices"][-1]), {})
        if node.name in _MOVES:
            return self.bounds(node.operands[0], {})  # an assumption is about other elements here
        if node.name in ("concatenate", "stack"):
            return _union([self.bounds(x, {}) for x in node.operands])
        if node.name == "reduce_sum" and value.size and value.dtype.kind in "iu":
            each, terms = self.bounds(node.operands[0], {}), node.operands[0].size // value.size
            return _fitted(Range(terms * each.low, terms * each.high), value.dtype)
        if node.name == "iota":
            return _fitted(Range(0, value.shape[node.params["dimension"]] - 1), value.dtype)
        if node.name == "select_n":
            cases = enumerate(node.operands[1:])
            return _union([self.bounds(x, {**assumed, **_implied(node, i)}) for i, x in cases])
        if node.name not in _RULES or (node.name == "div" and value.dtype not in _FLOATS):
            return whole
        operands = [self.bounds(x, assumed) for x in node.operands]
        found = _RULES[node.name](*operands)
        found = found._replace(nan=found.nan or any(x.nan for x in operands))
        return _fitted(found, value.dtype, exact=node.name in ("max", "min", "clamp"))


def _implied(select: Node, case: int) -> dict[Value, Range]:
    """What holds wherever a select takes `case`, if it compares a value with a number."""
    test = select.operands[0].node
    if test is None or test.name not in ("gt", "ge") or case != 1:
        return {}
    value, limit = test.operands[0], known(test.operands[1])
    if limit is None or value.shape != select.results[0].shape or value.dtype not in _FLOATS:
        return {}
    return {value: _fitted(Range(limit.item(), math.inf), value.dtype, exact=True)}


def _range_of(dtype: np.dtype) -> Range:
    if dtype == np.bool_:
        return Range(0, 1)
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer):
        return Range(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return _ANYTHING


def _fitted(found: Range, dtype: np.dtype, exact: bool = False) -> Range:
    """`found`, widened by what rounding, overflow and underflow in `dtype` can do to it."""
    whole = _range_of(dtype)
    if math.isnan(found.low) or math.isnan(found.high):
        return whole
    if whole is not _ANYTHING:
        if found.nan or not whole.low <= found.low <= found.high <= whole.high or dtype == np.bool_:
            return whole
        return Range(math.floor(found.low), math.ceil(found.high))
    info = jnp.finfo(dtype)

    def widened(limit: float, outward: int) -> float:
        limit += 0 if exact or math.isinf(limit) else outward * abs(limit) * _ROUNDING
        if abs(limit) < float(info.tiny):  # hardware may flush it to zero
            return outward * float(info.tiny) if limit * outward > 0 else 0
        if abs(limit) > float(info.max):
            return outward * math.inf if limit * outward > 0 else -outward * float(info.max)
        return limit

    return Range(widened(found.low, -1), widened(found.high, 1), found.nan)


def _union(ranges: list[Range]) -> Range:
    lows, highs, nans = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), any(nans))


def _add(a: Range, b: Range) -> Range:
    if (a.low == -math.inf and b.high == math.inf) or (a.high == math.inf and b.low == -math.inf):
        return _ANYTHING
    return Range(a.low + b.low, a.high + b.high)


def _negate(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _multiply(a: Range, b: Range) -> Range:
    if (a.has_zero and not b.is_finite) or (b.has_zero and not a.is_finite):
        return _ANYTHING
    products = [x * y for x, y in itertools.product(a[:2], b[:2])]
    return Range(min(products), max(products))


def _divide(a: Range, b: Range) -> Range:
    if b.has_zero:
        return _ANYTHING
    return _multiply(a, Range(1 / b.high, 1 / b.low))


def _absolute(a: Range) -> Range:
    sizes = abs(a.low), abs(a.high)
    return Range(0 if a.has_zero else min(sizes), max(sizes))


def _square(a: Range) -> Range:
    size = _absolute(a)
    return Range(size.low * size.low, size.high * size.high)


def _sqrt(a: Range) -> Range:
    return Range(math.sqrt(max(a.low, 0)), math.sqrt(max(a.high, 0)), a.low < 0)


def _maximum(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Range, b: Range) -> Range:
    return Range(min(a.low, b.low), min(a.high, b.high))


_RULES: dict[str, Callable[..., Range]] = {
    "abs": _absolute,
    "add": _add,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "convert_element_type": lambda a: a,
    "cos": lambda a: Range(-1, 1, not a.is_finite),
    "div": _divide,
    "max": _maximum,
    "min": _minimum,
    "mul": _multiply,
    "neg": _negate,
    "rsqrt": lambda a: _divide(Range(1, 1), _sqrt(a)),
    "sqrt": _sqrt,
    "square": _square,
    "sub": lambda a, b: _add(a, _negate(b)),
}

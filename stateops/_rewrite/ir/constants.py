"""Elementwise operations on single numbers, where XLA can't give any other result."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from stateops._rewrite.ir.graph import Node

_FLOATS = (np.float64, np.float32, np.float16, jnp.bfloat16)
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "real": lambda x: x,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": lambda x: x if x == 0 or x != x else None,
}
_LOGICAL = ("and", "or", "not")
_QUOTIENTS = ("div", "pow", "integer_pow")
_MOST_EXACT = 2.0**24  # larger integers may not survive the trip through a float


def is_foldable(dtype: np.dtype) -> bool:
    """Whether `dtype` is a boolean, an integer or a float that has NaN and infinity."""
    return dtype in _FLOATS or (isinstance(dtype, np.dtype) and dtype.kind in "biu")


def same_number(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    """Whether both are known, and are equal or both NaN."""
    return a is not None and b is not None and bool(a == b or (a != a and b != b))


def fold(node: Node, args: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The result of `node` for these operands, if it involves no rounding at all."""
    dtype = node.results[0].dtype
    numbers = [np.float64(x) for x in args if x is not None and _is_ordinary(x)]
    if len(numbers) < len(args) or (node.name in _LOGICAL and dtype != np.bool_):
        return None
    with np.errstate(all="ignore"):
        if node.name in ("integer_pow", "pow"):
            exponent = node.params["y"] if node.name == "integer_pow" else numbers[1]
            exact = numbers[0] ** exponent if numbers[0] in (0, 1) or np.isnan(numbers[0]) else None
        elif node.name in _FUNCTIONS:
            exact = _FUNCTIONS[node.name](*numbers)
        else:
            exact = None
        if exact is None:
            return None
        wide = np.asarray(exact, np.float64)
        if node.name in _QUOTIENTS and 0 in numbers and np.isinf(wide):
            return None  # its sign is that of the zero, which isn't tracked
        result = wide.astype(dtype)
    return result if same_number(result.astype(np.float64), wide) and _is_ordinary(result) else None


def _is_ordinary(x: np.ndarray) -> bool:
    """Whether float64 holds `x`, and no hardware flushes it to zero."""
    if not is_foldable(x.dtype):
        return False
    size = abs(float(x))
    if x.dtype in _FLOATS:
        return not 0 < size < float(jnp.finfo(x.dtype).tiny)
    return size <= _MOST_EXACT

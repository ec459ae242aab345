"""What can be told about a value from the nodes that make it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.constants import fold
from stateops._rewrite.ir.control import captured_from
from stateops._rewrite.ir.graph import Node, Value

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Each gives NaN wherever one of its operands is NaN.
ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh"),
    *("acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "floor", "ceil", "round"),
    *("one_minus_square", "log2", "bessel_i0e", "bessel_i1e"),
}
ELEMENTWISE = {
    *COMPARISONS,
    *ARITHMETIC,
    *("select_n", "convert_element_type", "reduce_precision", "is_finite", "pow", "integer_pow"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("population_count", "clz", "nextafter", "real", "imag", "complex", "conj", "le_to", "lt_to"),
}
PLACEMENTS = {"reshard", "sharding_constraint"}  # they keep every value
DEPTH = 8  # how far expressions are followed, since they may share operands

# For each axis of a value, the axis of the buffer that it runs along, or `None` if its size is 1.
Axes = Sequence[int | None]


def reshaped_from(value: Value) -> Value | None:
    """The value of which `value` is only another shape."""
    node = value.node
    if not node or node.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return None
    if node.name == "reshape" and node.params["dimensions"]:
        return None  # it transposes too
    order = node.params.get("broadcast_dimensions", ())
    if list(order) != sorted(order) or node.operands[0].size != value.size:
        return None
    return node.operands[0]


def unreshaped(value: Value) -> Value:
    """`value` before it was given any other shape."""
    while source := reshaped_from(value):
        value = source
    return value


def views(value: Value) -> list[Value]:
    """`value` and its reshapes, which share its memory."""
    found = [value]
    for view in found:
        results = (user.results[0] for user in view.users if len(user.results) == 1)
        found += [x for x in results if reshaped_from(x) is view]
    return found


def bare(value: Value) -> Value:
    """`value` before any axes of size 1 were added or removed."""
    while (source := reshaped_from(value)) and squeezed(source.shape) == squeezed(value.shape):
        value = source
    return value


def squeezed(shape: Sequence[int]) -> list[int]:
    """`shape` without its axes of size 1."""
    return [n for n in shape if n != 1]


def unbroadcast(value: Value, axes: Axes | None = None) -> tuple[Value, Axes]:
    """The value of which `value` is a broadcast, and the axes that it runs along.

    That value may belong to a graph around the one of `value`.
    """
    if axes is None or not value.shape:
        axes = range(len(value.shape))
    along = iter(axis for axis, n in zip(axes, value.shape, strict=True) if n != 1)
    value = bare(value)
    axes = [next(along) if n != 1 else None for n in value.shape]
    node = value.node
    if node and node.name == "broadcast_in_dim":
        order = list(node.params["broadcast_dimensions"])
        if order == sorted(order):
            return unbroadcast(node.operands[0], [axes[i] for i in order])
    if outer := captured_from(value):
        source, source_axes = unbroadcast(outer, axes)
        if source.size < value.size or source.size == 1:
            return source, source_axes
    return value, axes


def varies(value: Value, axes: Axes | None = None, depth: int = DEPTH) -> set[int]:
    """The axes along which `value` may differ."""
    value, axes = unbroadcast(value, axes)
    node = value.node
    if node and node.name == "iota":
        axes = [axes[node.params["dimension"]]]
    elif node and node.name in ELEMENTWISE and depth and value.size > 1:
        found: set[int] = set()
        for operand in node.operands:
            found |= varies(operand, axes, depth - 1)
            if len(found) == len(squeezed(value.shape)):
                break
        return found
    return {axis for axis in axes if axis is not None}


def known(value: Value, depth: int = DEPTH) -> np.ndarray | None:
    """The one number that all of `value` holds, or `None` if that isn't known."""
    value, _ = unbroadcast(value)
    if not isinstance(value.dtype, np.dtype):
        return None
    if value.constant is not None:
        return np.asarray(value.constant, value.dtype).reshape(()) if value.size == 1 else None
    node = value.node
    if node and node.name in PLACEMENTS:
        return known(node.operands[0], depth)
    if not node or not depth or node.name not in ELEMENTWISE:
        return None
    args = []
    for operand in node.operands:
        if (number := known(operand, depth - 1)) is None:
            return None
        args.append(number)
    if node.name == "select_n":
        return args[1 + int(np.clip(int(args[0]), 0, len(args) - 2))]
    return fold(node, args)


def holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Whether `dtype` has every value of the integer or float dtype `other`."""
    is_wide_float = dtype in (np.float32, np.float64)
    if jnp.issubdtype(other, jnp.floating):
        return is_wide_float and dtype.itemsize > other.itemsize
    if not jnp.issubdtype(other, jnp.integer):
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        wide, narrow = jnp.iinfo(dtype), jnp.iinfo(other)
        return wide.min <= narrow.min and narrow.max <= wide.max
    return is_wide_float and jnp.finfo(dtype).nmant >= jnp.iinfo(other).bits


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether the order of a sum in `dtype` matters enough that no rewrite may change it."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def same_index(a: Value, b: Value, depth: int = DEPTH) -> bool:
    """Whether two single integers are computed in the same way from the same values."""
    a, b = _before_widening(a), _before_widening(b)
    if a is b or (known(a) is not None and known(a) == known(b)):
        return True
    if not (a.node and b.node and depth) or a.made_by not in ELEMENTWISE:
        return False
    if (a.made_by, a.dtype, a.node.params) != (b.made_by, b.dtype, b.node.params):
        return False
    if len(a.node.operands) != len(b.node.operands):
        return False
    pairs = zip(a.node.operands, b.node.operands, strict=True)
    return all(x.dtype == y.dtype and same_index(x, y, depth - 1) for x, y in pairs)


def _before_widening(value: Value) -> Value:
    value = unbroadcast(value)[0]
    node = value.node
    if node and node.name == "convert_element_type" and holds(value.dtype, node.operands[0].dtype):
        return _before_widening(node.operands[0])
    return value


def apply(node: Node, operands: Sequence[Array]) -> Array:
    """The elementwise operation of `node` on other operands, which broadcast together."""
    if node.name == "convert_element_type":
        return lax.convert_element_type(operands[0], node.results[0].dtype)
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    return node.eqn.primitive.bind(*(jnp.broadcast_to(x, shape) for x in operands), **node.params)


def spelled_out(
    value: Value, axes: Axes | None = None, rank: int | None = None, depth: int = DEPTH
) -> Array:
    """`value`, computed again where it is needed so that it isn't stored, inside `emit`.

    It is a scalar if it varies along no axis, and otherwise has size 1 on those that it doesn't.
    """
    rank = len(value.shape) if rank is None else rank
    value, axes = unbroadcast(value, axes)
    node = value.node
    if node and node.name == "iota" and value.size > 1:
        axis = node.params["dimension"]
        shape = [value.shape[axis] if k == axes[axis] else 1 for k in range(rank)]
        return lax.iota(value.dtype, value.shape[axis]).reshape(shape)
    if node and node.name in ELEMENTWISE and value.size > 1 and depth:
        return apply(node, [spelled_out(x, axes, rank, depth - 1) for x in node.operands])
    if value.size == 1:
        return lax.reshape(value.load(), ())
    sizes = dict(zip(axes, value.shape, strict=True))
    return lax.reshape(value.load(), [sizes.get(axis, 1) for axis in range(rank)])

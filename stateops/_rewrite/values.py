"""What can be told about a value from the nodes that make it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stateops._core.arrays import LARGE_BYTES
from stateops._rewrite.graph import Graph, Missed, Value

ELEMENTWISE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n", "convert_element_type"),
    *("add", "add_any", "sub", "mul", "div", "neg"),
}
_FOLDS: dict[str, Any] = {"lt": np.less, "add": np.add, "neg": np.negative}
DEPTH = 8  # how far expressions are followed, since they may share operands

# For each axis of a value, the axis of the buffer that it runs along, or `None` if its size is 1.
Axes = Sequence[int | None]


def is_large(value: Value) -> bool:
    """Whether `value` is an array of numbers that is worth not copying."""
    if not isinstance(value.dtype, np.dtype) or value.size < 2:
        return False
    on_device = value.aval.memory_space == jax.memory.Space.Device
    return on_device and value.size * value.dtype.itemsize >= LARGE_BYTES


def require_untyped_sharding(graph: Graph, buffer: Value) -> None:
    """Refuses to add operations on explicit mesh axes, where each would need its own sharding."""
    if graph.has_explicit_axes:
        raise Missed("the mesh has explicit axes", buffer)


def reshaped_from(value: Value) -> Value | None:
    """The value of which `value` is only another shape."""
    node = value.node
    if not node or node.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return None
    order = node.params.get("broadcast_dimensions", ())
    if list(order) != sorted(order) or (node.name == "reshape" and node.params["dimensions"]):
        return None
    return node.operands[0] if node.operands[0].size == value.size else None


def bare(value: Value) -> Value:
    """`value` before any axes of size 1 were added or removed."""
    while (source := reshaped_from(value)) and squeezed(source.shape) == squeezed(value.shape):
        value = source
    return value


def squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]


def unbroadcast(value: Value, axes: Axes | None = None) -> tuple[Value, Axes]:
    """The value of which `value` is a broadcast, and the axes that it runs along."""
    axes = range(len(value.shape)) if axes is None or not value.shape else axes
    along = iter(axis for axis, n in zip(axes, value.shape, strict=True) if n != 1)
    value = bare(value)
    axes = [next(along) if n != 1 else None for n in value.shape]
    if (node := value.node) and node.name == "pvary":
        return unbroadcast(node.operands[0], axes)
    if node and node.name == "broadcast_in_dim":
        order = list(node.params["broadcast_dimensions"])
        if order == sorted(order):
            return unbroadcast(node.operands[0], [axes[i] for i in order])
    return value, axes


def varies(value: Value, axes: Axes | None = None, depth: int = DEPTH) -> set[int]:
    """The axes along which `value` may differ."""
    value, axes = unbroadcast(value, axes)
    if (node := value.node) and node.name == "iota":
        axes = [axes[node.params["dimension"]]]
    elif node and node.name in ELEMENTWISE and depth and value.size > 1:
        return set().union(*(varies(x, axes, depth - 1) for x in node.operands))
    return {axis for axis in axes if axis is not None}


def known(value: Value, depth: int = DEPTH) -> Any:
    """The one number that all of `value` holds, or `None` if that isn't known."""
    value, _ = unbroadcast(value)
    if not isinstance(value.dtype, np.dtype) or value.size != 1:
        return None
    if value.constant is not None:
        return np.asarray(value.constant, value.dtype).reshape(())
    if not (node := value.node) or node.name not in ELEMENTWISE or not depth:
        return None
    args = [known(x, depth - 1) for x in node.operands]
    if any(x is None for x in args):
        return None
    if node.name == "select_n" and 0 <= int(args[0]) < len(args) - 1:
        return args[1 + int(args[0])]
    with np.errstate(all="ignore"):
        if node.name == "convert_element_type" and np.can_cast(
            args[0].dtype, value.dtype, "same_kind"
        ):
            return args[0].astype(value.dtype)
        return _FOLDS[node.name](*args) if node.name in _FOLDS else None


def holds(dtype: Any, other: Any) -> bool:
    """Whether `dtype` has every value of the integer or float dtype `other`."""
    if jnp.issubdtype(other, jnp.floating):
        return dtype in (np.float32, np.float64) and dtype.itemsize > other.itemsize
    if not jnp.issubdtype(other, jnp.integer):
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        wide, narrow = jnp.iinfo(dtype), jnp.iinfo(other)
        return wide.min <= narrow.min and narrow.max <= wide.max
    return dtype in (np.float32, np.float64) and jnp.finfo(dtype).nmant >= jnp.iinfo(other).bits


def same_index(a: Value, b: Value, depth: int = DEPTH) -> bool:
    """Whether two single integers are computed in the same way from the same values."""
    a, b = _before_widening(a), _before_widening(b)
    if a is b or (known(a) is not None and known(a) == known(b)):
        return True
    if not (a.node and b.node and depth) or a.made_by not in ELEMENTWISE:
        return False
    alike = (a.made_by, a.dtype, len(a.node.operands)) == (b.made_by, b.dtype, len(b.node.operands))
    pairs = zip(a.node.operands, b.node.operands, strict=True)
    return alike and all(x.dtype == y.dtype and same_index(x, y, depth - 1) for x, y in pairs)


def _before_widening(value: Value) -> Value:
    value = unbroadcast(value)[0]
    node = value.node
    if node and node.name == "convert_element_type" and holds(value.dtype, node.operands[0].dtype):
        return _before_widening(node.operands[0])
    return value

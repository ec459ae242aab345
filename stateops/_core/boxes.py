"""Carrying through `jax.jit` what it can't take: leaves that aren't arrays, and shared nodes.

`box` replaces each with a pytree node that has no leaves, and `unbox` puts it back.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from stateops._core.types import PyTree

_NUMBERS = (bool, int, float, complex)
_TRACEABLE = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref, *_NUMBERS)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A leaf that is part of the compiled program. Unlike in Python, 1, 1.0 and True differ."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        if isinstance(self.value, _NUMBERS):
            return repr(self.value) == repr(other.value)  # tells -0.0 from 0.0, and matches NaN
        return self.value is other.value or (self.value == other.value) is True

    def __hash__(self) -> int:
        return hash(type(self.value))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tie:
    """A repeat of a mutable node, such as a tied NNX weight, which flattening would make two."""

    first: int  # the number of that node among the mutable ones, in depth-first order


def is_box(x: object) -> bool:
    """Whether `x` is a boxed leaf."""
    return type(x) is Static


def is_static(leaf: object) -> bool:
    """Whether `leaf` is neither an array nor a number."""
    return not isinstance(leaf, _TRACEABLE) and not hasattr(leaf, "dtype")


def is_lone_static(tree: PyTree) -> bool:
    """Whether `tree` is just one static leaf, as an object of an unregistered class is."""
    return is_leaf(tree) and is_static(tree)


def is_variable(x: object) -> bool:
    """Whether `x` is a mutable holder of arrays, as a Flax NNX Variable is."""
    return hasattr(type(x), "set_raw_value")


def box_statics(tree: PyTree) -> PyTree:
    """Boxes each static leaf. As for `filter_jit`, the numbers in an Equinox module are static."""
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def in_module(x: Any) -> Any:
        return Static(x) if type(x) in _NUMBERS or is_static(x) else x

    def outside(x: Any) -> Any:
        if isinstance(x, module):
            return jax.tree.map(in_module, x)
        return Static(x) if is_static(x) else x

    return jax.tree.map(outside, tree, is_leaf=lambda x: isinstance(x, module))


def unbox_statics(tree: PyTree) -> PyTree:
    """The inverse of `box_statics`."""
    return jax.tree.map(lambda x: x.value if is_box(x) else x, tree, is_leaf=is_box)


def has_boxes(tree: PyTree) -> bool:
    """Whether `tree` holds a boxed leaf."""
    return any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box)))


def has_ties(tree: PyTree) -> bool:
    """Whether one mutable node stands at two paths."""
    nodes: list[Any] = []

    def visit(node: Any) -> bool:
        nodes.extend([node] * _is_mutable(node))
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return len(set(map(id, nodes))) < len(nodes)


def box_ties(tree: PyTree) -> PyTree:
    """Replaces each repeat of a mutable node."""
    seen: dict[int, tuple[int, Any]] = {}  # the node is kept, so that its id isn't reused

    def visit(node: Any) -> Any:
        if _is_mutable(node):
            if id(node) in seen:
                return Tie(seen[id(node)][0])
            seen[id(node)] = len(seen), node
        return _map_children(visit, node)

    return visit(tree)


def unbox_ties(tree: PyTree) -> PyTree:
    """The inverse of `box_ties`."""
    nodes: list[Any] = []

    def visit(node: Any) -> Any:
        if type(node) is Tie:
            return nodes[node.first]
        if not _is_mutable(node):
            return _map_children(visit, node)
        number = len(nodes)
        nodes.append(None)
        nodes[number] = _map_children(visit, node)
        return nodes[number]

    return visit(tree)


def map_arrays(fun: Callable[[Any, Any], Any], tree: PyTree) -> PyTree:
    """A new `tree` with `fun(path, leaf)` for each leaf that isn't static. Ties stay tied."""
    tied = has_ties(tree)
    boxed = box_statics(box_ties(tree) if tied else tree)
    result = unbox_statics(jax.tree.map_with_path(fun, boxed))
    return unbox_ties(result) if tied else result


def is_leaf(node: object) -> bool:
    """Whether `node` is a leaf of a pytree."""
    return jax.tree_util.all_leaves([node])


def children_with_keys(node: PyTree) -> list[tuple[Any, PyTree]]:
    """Each child of a pytree node, after its key."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        # jax 0.10 gives every field of a named tuple the first one's key.
        return list(zip(map(jax.tree_util.GetAttrKey, node._fields), node, strict=True))
    return list(jax.tree_util.flatten_one_level_with_keys(node)[0])


def _map_children(fun: Callable[[Any], Any], node: Any) -> Any:
    return node if is_leaf(node) else jax.tree.map(fun, node, is_leaf=lambda x: x is not node)


def _is_mutable(node: object) -> bool:
    """Whether sharing `node` means something. Containers and frozen dataclasses are just values."""
    if node is None or isinstance(node, Mapping | list | tuple | jax.tree_util.Partial):
        return False
    if is_leaf(node) or getattr(getattr(node, "__dataclass_params__", None), "frozen", False):
        return False
    return bool(jax.tree.leaves(node, is_leaf=lambda x: type(x) in (Static, Tie)))

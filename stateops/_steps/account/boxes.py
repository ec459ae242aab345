"""Carrying through `jax.jit` what it can't take: leaves that aren't arrays, and shared nodes.

Boxing replaces each with a pytree node that has no leaves, and unboxing puts it back.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.tree_util import KeyPath, keystr

from stateops._core.trees import is_leaf, is_static, which_are_static
from stateops._core.types import PyTree
from stateops._steps.account.nnx_objects import is_variable
from stateops._steps.account.statics import Changeable, fingerprint


@jax.tree_util.register_static
class Static:
    """A leaf that is part of the compiled program. It raises `Changeable` if it can't be."""

    __slots__ = ("_fingerprint", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self._fingerprint = fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"Static({self.value!r})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tie:
    """A repeat of a mutable node, such as a tied NNX weight, which flattening would make two."""

    first: int  # the number of that node among the mutable ones, in depth-first order


def is_box(x: object) -> bool:
    """Whether `x` is a boxed leaf."""
    return type(x) is Static


def is_lone_static(tree: PyTree) -> bool:
    """Whether `tree` is just one static leaf, as an object of an unregistered class is."""
    return is_leaf(tree) and is_static(tree)


def box_statics(tree: PyTree, name: str) -> PyTree:
    """Boxes each static leaf of the value called `name`, and refuses one that could change."""
    static = which_are_static(tree)
    if not any(static):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    for i, leaf in enumerate(leaves):
        if not static[i]:
            continue
        try:
            leaves[i] = Static(leaf)
        except Changeable as changeable:
            path, _ = jax.tree.leaves_with_path(tree)[i]
            raise changeable.refusal(name + keystr(path)) from None
    return jax.tree.unflatten(structure, leaves)


def unbox_statics(tree: PyTree) -> PyTree:
    """The inverse of `box_statics`, in new containers."""
    return jax.tree.map(lambda x: x.value if is_box(x) else x, tree, is_leaf=is_box)


def has_boxes(tree: PyTree) -> bool:
    """Whether `tree` holds a boxed leaf."""
    return any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box)))


def has_ties(tree: PyTree) -> bool:
    """Whether one mutable node stands at two paths."""
    nodes: list[object] = []

    def visit(node: object) -> bool:
        if _is_mutable(node):
            nodes.append(node)
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return len(set(map(id, nodes))) < len(nodes)


# These recur through arguments, as a recursive closure would keep the arrays alive in a cycle.
def box_ties(tree: PyTree, seen: dict[int, tuple[int, object]] | None = None) -> PyTree:
    """Replaces each repeat of a mutable node."""
    if seen is None:
        seen = {}
    if _is_mutable(tree):
        if id(tree) in seen:
            number, _ = seen[id(tree)]
            return Tie(number)
        seen[id(tree)] = len(seen), tree  # the node is kept, so that its id isn't reused
    return _map_children(functools.partial(box_ties, seen=seen), tree)


def unbox_ties(tree: PyTree, nodes: list[object] | None = None) -> PyTree:
    """The inverse of `box_ties`."""
    if nodes is None:
        nodes = []
    if type(tree) is Tie:
        return nodes[tree.first]
    unbox_child = functools.partial(unbox_ties, nodes=nodes)
    if not _is_mutable(tree):
        return _map_children(unbox_child, tree)
    number = len(nodes)
    nodes.append(None)
    nodes[number] = _map_children(unbox_child, tree)
    return nodes[number]


def unbox(tree: PyTree) -> PyTree:
    """New containers for a boxed `tree`, with its static leaves and ties."""
    return unbox_ties(unbox_statics(tree))


def map_arrays(fun: Callable[[KeyPath, jax.Array], object], tree: PyTree, name: str) -> PyTree:
    """A new `tree` with `fun(path, leaf)` for each leaf that isn't static. Ties stay tied."""
    tied = has_ties(tree)
    if tied:
        tree = box_ties(tree)
    result = unbox_statics(jax.tree.map_with_path(fun, box_statics(tree, name)))
    if tied:
        return unbox_ties(result)
    return result


def array_names(tree: PyTree, seen: set[int]) -> Iterator[str]:
    """The path of each array. A Variable that is `seen`, or met a second time, is left out."""
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_variable):
        if not is_variable(x):
            yield keystr(path)
        elif id(x) not in seen:
            seen.add(id(x))
            for inner, _ in jax.tree.leaves_with_path(x):
                yield keystr((*path, *inner[1:]))


def _map_children(fun: Callable[[PyTree], PyTree], node: PyTree) -> PyTree:
    if is_leaf(node):
        return node
    return jax.tree.map(fun, node, is_leaf=lambda x: x is not node)


def _is_mutable(node: object) -> bool:
    """Whether sharing `node` means something. Containers and frozen dataclasses are just values."""
    if node is None or isinstance(node, Mapping | list | tuple | jax.tree_util.Partial):
        return False
    if is_leaf(node) or getattr(getattr(node, "__dataclass_params__", None), "frozen", False):
        return False
    return bool(jax.tree.leaves(node, is_leaf=lambda x: type(x) in (Static, Tie)))

"""Following a path of keys, positions and field names into a pytree."""

import difflib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from stateops._core.trees import children_with_keys, is_leaf
from stateops._core.types import PyTree
from stateops._ops.resources import Resources, replaced

Rebuild = Callable[[PyTree], PyTree]


def follow(state: PyTree, path: Sequence[Hashable]) -> tuple[PyTree, str, Rebuild]:
    """The subtree at `path`, its name for messages, and a function that replaces it in `state`."""
    node, name = state, "state"
    steps: list[Rebuild] = []
    for key in path:
        node, suffix, rebuild = _child(node, key, name)
        name += suffix
        steps.append(rebuild)

    def replace(subtree: PyTree) -> PyTree:
        for rebuild in reversed(steps):
            subtree = rebuild(subtree)
        return subtree

    return node, name, replace


def _child(node: PyTree, key: Any, name: str) -> tuple[PyTree, str, Rebuild]:
    if isinstance(key, jax.core.Tracer):
        raise TypeError(
            f"A path can't be traced, but the key after {name} is. To choose rows at run time, "
            "index them: at(state, ...)[i]."
        )
    if isinstance(node, Resources):
        if key not in node:
            raise _missing(name, key, list(node))
        id_ = next(x for x in node if x == key)
        return node[key], f"[{id_!r}]", lambda new: replaced(node, {id_: new})
    if is_leaf(node):
        raise KeyError(
            f"{name} is a leaf, so it has no {key!r}. To index it, use at(...)[{key!r}]."
        )
    entries = children_with_keys(node)
    labels = [_label(entry) for entry, _ in entries]
    positional = isinstance(node, list | tuple) and hasattr(key, "__index__")
    if positional and -len(entries) <= key < len(entries):
        i = key % len(entries)
    elif key in labels:
        i = labels.index(key)
    else:
        raise _missing(name, key, labels)
    children, tree = jax.tree.flatten(node, is_leaf=lambda x: x is not node)

    def rebuild(new: PyTree) -> PyTree:
        return jax.tree.unflatten(tree, [*children[:i], new, *children[i + 1 :]])

    return children[i], str(entries[i][0]), rebuild


def _label(entry: Hashable) -> Hashable:
    """What a user writes for an entry of a key path."""
    if isinstance(entry, GetAttrKey):
        return entry.name
    return getattr(entry, "idx", getattr(entry, "key", entry))


def _missing(name: str, key: Hashable, labels: Sequence[Hashable]) -> KeyError:
    by_text = {str(label): label for label in labels}
    nearest = difflib.get_close_matches(str(key), by_text, n=5, cutoff=0)
    known = ", ".join(repr(by_text[text]) for text in nearest)
    hint = f"The nearest names are {known}" if known else "It is empty"
    return KeyError(
        f"{name} has no {key!r}. {hint}. at creates nothing, and reaches no static field."
    )

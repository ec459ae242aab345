"""Checking, while a step is traced, that the state it returns can take over the state it got."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, PyTreeDef, keystr

from stateops._core.arrays import as_array, conform, describe
from stateops._ops.resources import Resources


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Growth:
    """The leaves that a state gained in a step, with what is needed to rebuild that state.

    JAX pairs donated inputs with outputs by order, so the compiled step returns the old structure
    first. A new leaf that sorted early would otherwise take its neighbour's buffer.
    """

    added: list[Array]
    tree: PyTreeDef = dataclasses.field(metadata={"static": True})
    # For each leaf of `tree`, its place among the old leaves followed by `added`.
    order: tuple[int, ...] = dataclasses.field(metadata={"static": True})


# The state in its old structure, what it gained, and the step's output.
Matched = tuple[Any, Growth | None, Any]


def rebuild(state: Any, growth: Growth | None, output: Any) -> tuple[Any, Any]:
    """The `(state, output)` that the step returned, from what `match` made of it."""
    if growth is None:
        return state, output
    leaves = jax.tree.leaves(state) + growth.added
    return growth.tree.unflatten(leaves[i] for i in growth.order), output


def match(step: str, before: tuple[list[Any], PyTreeDef], result: Any) -> Matched:
    """Checks a step's `result` against its flattened input state."""
    if not isinstance(result, tuple) or len(result) != 2:
        got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise TypeError(
            f"Step {step} must return (state, output), but it returned {got}. "
            "With no output, return (state, None)."
        )
    (old, tree), (state, output) = before, result
    refuse_ties(state, f"the state that step {step} returns")
    kept = [leaf for _, leaf in old]
    variables: set[KeyPath] = set()
    _compare(step, (), tree.unflatten(kept), state, variables)

    position = {path: i for i, (path, _) in enumerate(old)}
    new, new_tree = jax.tree.flatten_with_path(state)
    added: list[Array] = []
    order = []
    for path, leaf in new:
        name = f"state{keystr(path)}"
        i = position.get(path)
        if i is None or (path[:-2] in variables and describe(leaf) != describe(kept[i])):
            # A variable's old value stays among the outputs, to keep the later leaves paired.
            order.append(len(kept) + len(added))
            added.append(as_array(leaf, name))
        else:
            order.append(i)
            kept[i] = conform(leaf, kept[i], f"{name} after step {step}", "before it, the leaf")
    growth = Growth(added, new_tree, tuple(order)) if added or new_tree != tree else None
    return tree.unflatten(kept), growth, output


def _children(node: Any) -> tuple[dict[Any, Any], Any]:
    children, static = jax.tree_util.flatten_one_level_with_keys(node)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        # jax 0.10 gives every field of a named tuple the first one's key.
        return dict(zip(map(GetAttrKey, node._fields), node, strict=True)), static
    return dict(children), static


def _is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _compare(step: str, path: KeyPath, old: Any, new: Any, variables: set[KeyPath]) -> None:
    """Refuses every change of structure but a new mapping key or a filled `None`."""
    if old is None or (_is_leaf(old) and _is_leaf(new)):
        return
    name = f"state{keystr(path)}"
    if new is None:
        raise ValueError(f"Step {step} returns None for {name}. Return it, changed or not.")
    if type(old) is not type(new):
        was, now = ("an array" if _is_leaf(x) else f"a {type(x).__name__}" for x in (old, new))
        raise ValueError(f"Step {step} turns {name} from {was} into {now}. It must stay {was}.")
    if isinstance(old, Resources):
        variables.add(path)
    (before, old_static), (after, new_static) = _children(old), _children(new)
    if isinstance(old, list | tuple) and len(after) > len(before):
        raise ValueError(
            f"Step {step} grows {name} from {len(before)} items to {len(after)}, so every call "
            "would compile again. Return what grows as output; for linen's sow, keep that "
            "collection out of the state or pass a reduce_fn."
        )
    for key in before:
        if key not in after:
            raise ValueError(
                f"Step {step} drops {name}{key}. Return it, changed or not, or pass it as another "
                "argument if it isn't state."
            )
    if old_static != new_static and not (isinstance(old, Mapping) and len(after) > len(before)):
        raise ValueError(
            f"Step {step} changes a static field of {name}, from {old_static!r} to {new_static!r}, "
            "so the next call would compile again. Make the field an array, or keep it constant."
        )
    for key, child in before.items():
        _compare(step, (*path, key), child, after[key], variables)


def refuse_ties(state: Any, what: str) -> None:
    """Refuses one mutable node at two paths: flattening would silently make it two."""
    seen: dict[int, tuple[KeyPath, Any]] = {}

    def visit(path: KeyPath, node: Any) -> bool:
        if _has_identity(node) and jax.tree.leaves(node):
            first, _ = seen.setdefault(id(node), (path, node))
            if first != path:
                raise ValueError(
                    f"In {what}, state{keystr(first)} and state{keystr(path)} are one "
                    f"{type(node).__name__}, and would come back untied. To keep them tied, store "
                    "it once (nnx.split does); to untie them, copy it with jax.tree.map."
                )
        return False

    jax.tree.flatten_with_path(state, is_leaf=visit, is_leaf_takes_path=True)


def _has_identity(node: Any) -> bool:
    """Whether sharing `node` means something. Containers and frozen dataclasses are just values."""
    if isinstance(node, Mapping | list | tuple | jax.tree_util.Partial) or _is_leaf(node):
        return False
    return not getattr(getattr(node, "__dataclass_params__", None), "frozen", False)

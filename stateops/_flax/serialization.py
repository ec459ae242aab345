"""Saving and restoring our pytrees with `flax.serialization`."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from flax import serialization
from jax.tree_util import KeyPath, PyTreeDef, keystr
from jax.typing import ArrayLike

from stateops._core.arrays import as_array, describe, is_key
from stateops._core.placement import place, placement_of
from stateops._core.types import PyTree, Tree

Path = tuple[str, ...]
State = Mapping[str, PyTree]
Upgrade = Callable[[PyTree, State], State]


def register_with_flax(cls: type, upgrade: Upgrade | None = None) -> None:
    """Lets `flax.serialization` save and restore the pytree class `cls`.

    `upgrade(target, state)` gives a state of any earlier format the fields of today's.
    """

    def restore(target: Tree, state: State) -> Tree:
        if upgrade is not None:
            state = upgrade(target, state)
        return _from_state_dict(target, state)

    serialization.register_serialization_state(cls, _to_state_dict, restore, override=True)


def _to_state_dict(node: PyTree) -> dict[str, PyTree]:
    """The leaves of `node` in nested dicts, under the names that Orbax gives them."""
    state: dict[str, PyTree] = {}
    for path, leaf in jax.tree.leaves_with_path(node):
        *parents, name = _names(path)
        branch = state
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return state


def _from_state_dict(target: Tree, state: State) -> Tree:
    """`state` in the form of `target`. Flax itself would accept any shape, dtype or extra leaf."""
    root = serialization.current_path()
    found = jax.tree.leaves_with_path(state, is_leaf=lambda x: not isinstance(x, Mapping))
    stored = {_names(path): value for path, value in found}
    tree: PyTreeDef
    leaves, tree = jax.tree.flatten_with_path(target)
    wanted = {_names(path): leaf for path, leaf in leaves}

    def at(path: Path) -> str:
        return "/".join((root, *path))

    faults = [f"it lacks {at(path)}" for path in wanted if path not in stored]
    faults += [f"the target lacks {at(path)}" for path in stored if path not in wanted]
    if faults:
        raise ValueError(
            f"The checkpoint doesn't fit this {type(target).__name__}: {'; '.join(faults)}. "
            "Restore into a target with the leaves that were saved."
        )
    return tree.unflatten(_restored(at(path), leaf, stored[path]) for path, leaf in wanted.items())


def _restored(name: str, like: PyTree, value: ArrayLike) -> jax.Array:
    """A stored `value` as an array that has the type and placement of `like`."""
    data = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    if not isinstance(value, jax.Array):
        value = np.asarray(value)
    if (value.shape, value.dtype) != (data.shape, data.dtype):
        error = ValueError if value.shape != data.shape else TypeError
        raise error(
            f"{name} is {describe(value)} in the checkpoint, but the target needs "
            f"{describe(data)}. Restore into a target like the one that was saved."
        )
    array = as_array(value, name)
    if is_key(like):
        array = jax.random.wrap_key_data(array, dtype=like.dtype)
    placement = placement_of(like)
    if placement.committed:
        return place(array, placement)
    return array


def _names(path: KeyPath) -> Path:
    return tuple(keystr((key,), simple=True) for key in path)

"""Reading pytrees: their nodes, and which of their leaves are arrays."""

import sys
from collections.abc import Hashable
from types import ModuleType

import jax
import numpy as np

from stateops._core.types import PyTree

NUMBERS = (bool, int, float, complex)
_TRACEABLE = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref, *NUMBERS)


def is_leaf(node: object) -> bool:
    """Whether `node` is a leaf of a pytree."""
    return jax.tree_util.all_leaves([node])


def children_with_keys(node: PyTree) -> list[tuple[Hashable, PyTree]]:
    """Each child of a pytree node, after its key."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        # jax 0.10 gives every field of a named tuple the first one's key.
        return list(zip(map(jax.tree_util.GetAttrKey, node._fields), node, strict=True))
    return list(jax.tree_util.flatten_one_level_with_keys(node)[0])


def is_static(leaf: object) -> bool:
    """Whether `leaf` is neither an array nor a number."""
    if isinstance(leaf, _TRACEABLE):
        return False
    if isinstance(leaf, type | ModuleType):
        return True
    return not (hasattr(leaf, "dtype") and hasattr(leaf, "shape"))


def which_are_static(tree: PyTree) -> list[bool]:
    """For each leaf, whether it is static. As for `filter_jit`, an Equinox module's numbers are."""
    module = getattr(sys.modules.get("equinox"), "Module", ())  # nothing is an instance of ()
    flags = []
    for part in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, module)):
        if isinstance(part, module):
            flags += [type(x) in NUMBERS or is_static(x) for x in jax.tree.leaves(part)]
        else:
            flags.append(is_static(part))
    return flags

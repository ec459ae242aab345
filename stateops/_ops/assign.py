"""`assign`: the next value of an array or a pytree."""

from collections.abc import Hashable

import jax
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from stateops._core import trees
from stateops._core.arrays import as_buffer, conform, is_numbers
from stateops._core.ownership import fresh, unshared, updater
from stateops._core.placement import place, placement_of
from stateops._core.tracing import detached, is_eager, vary_like
from stateops._core.types import PyTree, Tree
from stateops._ops.forward_mode import with_vjp


def assign(lhs: Tree, rhs: PyTree) -> Tree:
    """Returns the values of `rhs` as the next value of `lhs`, leaf by leaf.

    Nothing is broadcast or cast, except that Python numbers and weakly typed values take the dtype
    of `lhs` where promotion allows. The gradient is zero for `lhs` and the cotangent for `rhs`.

    Args:
        lhs: An array or a pytree. A list of Python numbers counts as one array.
        rhs: Values of the same structure, shapes and dtypes.

    Returns:
        `rhs` with the dtype, sharding and layout of `lhs`; called eagerly, in fresh buffers.

    Raises:
        ValueError: A structure or shape differs, or a number doesn't fit its dtype.
        TypeError: A dtype differs.

    Examples:
        >>> state = so.assign({"step": jnp.int32(0)}, {"step": 5})
        >>> state["step"]
        Array(5, dtype=int32)
    """
    old, new, tree = _pair(lhs, rhs)
    if is_eager():
        return tree.unflatten(map(fresh, map(place, new, map(placement_of, old))))
    return tree.unflatten(map(overwrite, old, new))


def assign_inplace(lhs: Tree, rhs: PyTree) -> Tree:
    """As `assign`, but donates `lhs` and returns its buffers, refilled.

    `lhs` is consumed only outside transformations, and only once every check has passed.

    Examples:
        >>> old = jnp.zeros(2)
        >>> new = so.assign_inplace(old, [1.0, 2.0])
        >>> print(new, old.is_deleted())
        [1. 2.] True
    """
    if not is_eager():
        return assign(lhs, rhs)
    old, new, tree = _pair(lhs, rhs)
    placements = tuple(map(placement_of, old))
    old = unshared(old)
    new = unshared(map(place, new, placements), old)
    # One call for each set of devices, since a compiled program runs on just one.
    groups: dict[Hashable, list[int]] = {}
    for i, x in enumerate(old):
        mesh = getattr(x.sharding, "mesh", None)
        groups.setdefault(mesh or frozenset(x.devices()), []).append(i)
    for group in groups.values():
        refill = updater(_second, tuple(placements[i] for i in group), donate=True)
        with detached():
            refilled = refill([old[i] for i in group], [new[i] for i in group])
        for i, x in zip(group, refilled, strict=True):
            new[i] = x
    return tree.unflatten(new)


def overwrite(old: Array, new: Array) -> Array:
    """`assign` for one checked pair, under a transformation."""
    # Inside `shard_map`, the sharding of an array from outside means nothing.
    if isinstance(old, jax.core.Tracer) or not jax.sharding.get_abstract_mesh().manual_axes:
        new = place(new, placement_of(old))
    return _assign(old, vary_like(new, old))


def _second(old: Tree, new: Tree) -> Tree:
    return new


_assign = with_vjp(_second, lambda old, new: (new, None), lambda _, cotangent: (None, cotangent))


def _pair(lhs: PyTree, rhs: PyTree) -> tuple[list[Array], list[Array], PyTreeDef]:
    """The leaves of both sides as arrays, checked against each other."""
    tree: PyTreeDef
    leaves, tree = jax.tree.flatten_with_path(lhs, is_leaf=is_numbers)
    try:
        values = tree.flatten_up_to(rhs)
    except (ValueError, TypeError) as error:
        raise _structure_error(lhs, rhs) from error
    old, new = [], []
    for (path, leaf), value in zip(leaves, values, strict=True):
        if not isinstance(value, list | tuple) and not trees.is_leaf(value):
            raise _structure_error(lhs, rhs)
        at = keystr(path)
        old.append(as_buffer(leaf, f"lhs{at}"))
        new.append(conform(value, old[-1], f"rhs{at}", f"lhs{at}"))
    return old, new, tree


def _paths(side: PyTree) -> tuple[list[str], PyTreeDef]:
    leaves, tree = jax.tree.flatten_with_path(side, is_leaf=is_numbers)
    return [keystr(path) for path, _ in leaves], tree


def _structure_error(lhs: PyTree, rhs: PyTree) -> ValueError:
    left, left_tree = _paths(lhs)
    right, right_tree = _paths(rhs)
    lone = [f"lhs{path}" for path in left if path not in right][:3]
    lone += [f"rhs{path}" for path in right if path not in left][:3]
    detail = f"lhs is {left_tree} and rhs is {right_tree}"
    if lone:
        detail = f"there is no counterpart to {', '.join(lone)}"
    return ValueError(f"lhs and rhs must have the same structure, but {detail}.")

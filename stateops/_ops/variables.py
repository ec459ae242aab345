"""`assign_variable` and `read_variable`: the operators on `Resources`."""

from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef, keystr
from jax.typing import DTypeLike

from stateops._core import bits
from stateops._core.arrays import as_array, conform, describe, require_alive
from stateops._core.checks import Rule, Violation, check
from stateops._core.ownership import fresh
from stateops._core.tracing import is_eager
from stateops._core.types import PyTree
from stateops._ops.assign import overwrite
from stateops._ops.resources import ResourceId, Resources, as_id, as_variable, replaced


def assign_variable(resources: Resources, resource_id: ResourceId, value: PyTree) -> Resources:
    """Returns `resources` with one variable set to `value`.

    The first assignment creates the variable, and a later one may change its structure, shapes
    and dtypes. Gradients flow as for `assign`.

    Args:
        resources: The variables so far.
        resource_id: An `int`, a `str` or an integer array of one element. A traced id selects among
            the existing integer ids, whose values must be alike in structure and type. If it
            matches none, nothing changes and `checkify` reports it.
        value: An array or any pytree of them. A Python number takes the dtype that it replaces,
            where promotion allows. A list or tuple whose items can be stacked is one array.

    Returns:
        The next `Resources`; called eagerly, with every variable in a fresh buffer.

    Examples:
        >>> resources = so.assign_variable(so.Resources(), "count", 1)
        >>> print(resources["count"])
        1
    """
    key = _checked_id(resources, resource_id)
    if not isinstance(key, int | str):
        hits = _hits(resources, key)
        first = next(iter(hits))
        new = as_variable(value, "value", resources[first])
        _require_alike(new, resources[first], "value", f"variable {first}", "")
        return replaced(resources, {k: _select(hit, new, resources[k]) for k, hit in hits.items()})
    new = as_variable(value, "value", resources.get(key))
    if not is_eager():
        return replaced(resources, {key: jax.tree.map(overwrite, new, new)})
    for other in resources.keys() - {key}:
        for leaf in jax.tree.leaves(resources[other]):
            require_alive(leaf, f"Variable {other!r}")
    return jax.tree.map(fresh, replaced(resources, {key: new}))


def read_variable(
    resources: Resources, resource_id: ResourceId, dtype: DTypeLike | None = None
) -> PyTree:
    """Returns the value of one variable; called eagerly, in a fresh buffer.

    Args:
        resources: The variables.
        resource_id: As for `assign_variable`. A traced id that matches no variable reads NaN, or
            zero where the dtype has no NaN, and `checkify` reports it.
        dtype: The dtype that each array of the variable must have. Nothing is cast.

    Raises:
        KeyError: No variable has this id.
        TypeError: The variable's dtype isn't `dtype`.

    Examples:
        >>> print(so.read_variable(so.Resources({0: [1.0, 2.0]}), 0))
        [1. 2.]
    """
    key = _checked_id(resources, resource_id)
    if isinstance(key, int | str):
        name = f"Variable {key!r}"
        value = jax.tree.map(lambda x: as_array(x, name), resources[key])
    else:
        name = "Each variable with an integer id"
        hits = _hits(resources, key)
        value = jax.tree.map(_missing, resources[next(iter(hits))])
        for k, hit in hits.items():
            value = _select(hit, resources[k], value)
    if dtype is not None:
        wanted = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        for path, x in jax.tree.leaves_with_path(value):
            if x.dtype != wanted:
                raise TypeError(
                    f"{name}{keystr(path)} is {describe(x)}, but dtype asks for {wanted}. "
                    "Read it without dtype, and cast it with .astype()."
                )
    return jax.tree.map(fresh, value) if is_eager() else jax.tree.map(overwrite, value, value)


def _missing(like: Array) -> Array:
    inexact = jnp.issubdtype(like.dtype, jnp.inexact)
    return jnp.full_like(like, np.nan) if inexact else jnp.zeros_like(like)


def _require_alike(value: PyTree, like: PyTree, name: str, like_name: str, fix: str) -> None:
    """Refuses a `value` that a traced id couldn't choose in place of `like`."""
    tree: PyTreeDef = jax.tree.structure(value)
    like_tree: PyTreeDef = jax.tree.structure(like)
    try:
        if tree != like_tree:
            raise ValueError(f"{name} is {tree}, but {like_name} is {like_tree}.")
        pairs = zip(jax.tree.leaves_with_path(value), jax.tree.leaves(like), strict=True)
        for (path, x), y in pairs:
            conform(x, y, name + keystr(path), like_name + keystr(path))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}{fix}") from None


def _checked_id(resources: Resources, resource_id: ResourceId) -> int | str | Array:
    if not isinstance(resources, Resources):
        raise TypeError(
            f"resources must be a stateops.Resources; got {type(resources).__name__}. "
            "Start from stateops.Resources()."
        )
    return as_id(resource_id)


def _hits(resources: Resources, traced_id: Array) -> dict[int, Array]:
    """For each integer id, whether `traced_id` equals it."""
    keys = [key for key in resources if isinstance(key, int)]
    if not keys:
        raise KeyError(
            f"A traced id selects among integer ids, but the ids are {list(resources)}. "
            "Create the variables with known ids first."
        )
    fix = (
        " A traced id needs the variables with integer ids to have one shape and dtype: give the "
        "odd ones string ids."
    )
    for key in keys:
        _require_alike(
            resources[key], resources[keys[0]], f"Variable {key}", f"variable {keys[0]}", fix
        )
    (traced_id,) = check(Rule(_unknown_id, (tuple(keys),)), traced_id)
    return {key: _equals(traced_id, key) for key in keys}


def _select(hit: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: bits.select(hit, overwrite(old, new), old), new, old)


def _equals(traced_id: Array, key: int) -> Array:
    info = jnp.iinfo(traced_id.dtype)
    if info.min <= key <= info.max:
        return traced_id == np.array(key, traced_id.dtype)
    return jnp.zeros((), bool)


def _unknown_id(xp: ModuleType, keys: tuple[int, ...], traced_id: Array) -> Iterator[Violation]:
    found = xp.stack([_equals(traced_id, key) for key in keys]).any()
    message = f"No variable has the id {{id}}; the integer ids are {list(keys)}."
    yield Violation(~found, message, {"id": traced_id})

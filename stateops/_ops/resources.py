"""`Resources`: variables by id, as an immutable mapping and a pytree."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr

from stateops._core import trees
from stateops._core.arrays import as_array, is_numbers
from stateops._core.indices import read_integers
from stateops._core.ownership import fresh
from stateops._core.types import ArrayInput, PyTree, Shape
from stateops._display.summary import Displayed, Summary

ResourceId = str | ArrayInput


def as_id(resource_id: ResourceId) -> int | str | Array:
    """Returns an id as an `int` or a `str` or, if it is traced, as a scalar array."""
    if isinstance(resource_id, str):
        return str.__str__(resource_id)  # a subclass, such as an enum, isn't stored as its text
    value = read_integers(resource_id, "resource_id")
    if value.size != 1:
        raise ValueError(
            "resource_id must be an int, a str or an integer array of one element; "
            f"got shape {value.shape}."
        )
    return int(value.item()) if isinstance(value, np.ndarray) else value.reshape(())


def as_variable(value: PyTree, name: str, old: PyTree = None) -> PyTree:
    """`value` as a strongly typed array, or a pytree of them. Numbers take the dtypes of `old`.

    A list or tuple is one array if its items can be stacked, unless it replaces a list or tuple.
    """
    if _is_one_array(value) and not isinstance(old, list | tuple):
        return as_array(value, name, getattr(old, "dtype", None))
    before = dict(jax.tree.leaves_with_path(old))

    def leaf(path: KeyPath, x: object) -> Array:
        return as_array(x, name + keystr(path), getattr(before.get(path), "dtype", None))

    return jax.tree.map_with_path(leaf, value, is_leaf=lambda x: x is not value and is_numbers(x))


def _is_one_array(value: PyTree) -> bool:
    if type(value) not in (list, tuple):
        return value is None or trees.is_leaf(value)
    if not all(map(_is_one_array, value)):
        return False
    leaves = jax.tree.leaves(value, is_leaf=lambda x: x is None)
    if not any(hasattr(x, "dtype") for x in leaves):
        return True
    return all(x is not None for x in leaves) and len(set(map(_stacked_shape, value))) == 1


def _stacked_shape(x: PyTree) -> Shape:
    if not isinstance(x, list | tuple):
        return np.shape(x)
    if not x:
        return (0,)
    return len(x), *_stacked_shape(x[0])


@jax.tree_util.register_pytree_with_keys_class
class Resources(Displayed, Mapping[int | str, PyTree]):
    """Variables by id: an immutable mapping and a pytree. A variable is an array or any pytree.

    Write it with `assign_variable` and read it with `read_variable`. `resources[id]` is the stored
    value itself, which goes when `resources` is donated.

    Args:
        variables: The first variables, if any. They are copied.

    Examples:
        >>> resources = so.Resources({"count": 0, 7: jnp.ones(2)})
        >>> list(resources)
        [7, 'count']
    """

    # Checkpoints and `jax.export` take only text as keys, so 1 and "1" need a dict each. The names
    # are part of every leaf's path, and so of every checkpoint.
    __slots__ = ("_named", "_numbered")
    _numbered: dict[str, PyTree]
    _named: dict[str, PyTree]

    def __init__(self, variables: Mapping[Any, PyTree] | None = None) -> None:
        self._numbered, self._named = {}, {}
        for resource_id, value in (variables or {}).items():
            value = as_variable(value, f"variables[{resource_id!r}]")
            self._put(self._key(resource_id), jax.tree.map(fresh, value))

    @staticmethod
    def _key(resource_id: ResourceId) -> int | str:
        key = as_id(resource_id)
        if not isinstance(key, int | str):
            raise TypeError("A traced id can't index Resources; use read_variable(resources, id).")
        return key

    def _put(self, key: int | str, value: PyTree) -> None:
        if isinstance(key, int):
            self._numbered[str(key)] = value
        elif key.endswith("/"):
            raise ValueError(
                f"The id {key!r} ends in a slash, so Orbax would save it over {key[:-1]!r}. "
                "Leave the slash out."
            )
        else:
            self._named[key] = value
            self._refuse_clash(key)

    def _refuse_clash(self, key: str) -> None:
        """Orbax joins the keys of a path with dots, so `"a.b"` would be saved over `"a"`'s `b`."""
        stem = key.split(".")[0]
        related = {name: x for name, x in self._named.items() if name.split(".")[0] == stem}
        paths = [path for path, _ in jax.tree.leaves_with_path(related)]
        names = [keystr(path, simple=True, separator=".") for path in paths]
        if len(related) > 1 and len(set(names)) < len(names):
            raise ValueError(
                f"Among the ids {sorted(related)}, one is another's followed by the path of a leaf "
                "in it, so Orbax would save both under one name. Rename one."
            )

    def __getitem__(self, resource_id: ResourceId) -> PyTree:
        key = self._key(resource_id)
        try:
            return self._named[key] if isinstance(key, str) else self._numbered[str(key)]
        except KeyError:
            raise KeyError(
                f"No variable has the id {key!r}; the ids are {list(self)}. "
                "Create it with assign_variable."
            ) from None

    def __contains__(self, resource_id: object) -> bool:
        try:
            return super().__contains__(resource_id)
        except (TypeError, ValueError):
            return False

    def __iter__(self) -> Iterator[int | str]:
        yield from sorted(map(int, self._numbered))
        yield from sorted(self._named)

    def __len__(self) -> int:
        return len(self._numbered) + len(self._named)

    def _summary(self) -> Summary:
        leaves: list[tuple[str, object]] = []
        for key, value in self.items():
            if value is None:  # which has no leaves, but should still show
                leaves.append((repr(key), None))
            for path, leaf in jax.tree.leaves_with_path(value):
                leaves.append((repr(key) + keystr(path), leaf))
        return Summary("Resources", leaves)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, PyTree]], None]:
        return [(GetAttrKey("numbered"), self._numbered), (GetAttrKey("named"), self._named)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[PyTree]) -> Self:
        self = object.__new__(cls)
        self._numbered, self._named = children
        return self


def replaced(resources: Resources, variables: Mapping[Any, PyTree]) -> Resources:
    """`resources` with `variables` set, and nothing copied."""
    result = jax.tree.map(lambda value: value, resources)
    for key, value in variables.items():
        result._put(key, value)
    return result

"""`Resources`: variables by id, as an immutable mapping and a pytree."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from stateops._core.arrays import as_array
from stateops._core.indices import read_integers
from stateops._core.ownership import fresh
from stateops._core.types import ArrayInput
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


@jax.tree_util.register_pytree_with_keys_class
class Resources(Displayed, Mapping[int | str, Array]):
    """Variables by id: an immutable mapping and a pytree.

    Write it with `assign_variable` and read it with `read_variable`. `resources[id]` is the stored
    array itself, which goes when `resources` is donated.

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
    _numbered: dict[str, Array]
    _named: dict[str, Array]

    def __init__(self, variables: Mapping[Any, Any] | None = None) -> None:
        self._numbered, self._named = {}, {}
        for resource_id, value in (variables or {}).items():
            self._put(self._key(resource_id), fresh(as_array(value, f"variables[{resource_id!r}]")))

    @staticmethod
    def _key(resource_id: ResourceId) -> int | str:
        key = as_id(resource_id)
        if not isinstance(key, int | str):
            raise TypeError("A traced id can't index Resources; use read_variable(resources, id).")
        return key

    def _put(self, key: int | str, value: Array) -> None:
        if isinstance(key, int):
            self._numbered[str(key)] = value
        elif key.endswith("/"):
            raise ValueError(
                f"The id {key!r} ends in a slash, so Orbax would save it over {key[:-1]!r}. "
                "Leave the slash out."
            )
        else:
            self._named[key] = value

    def __getitem__(self, resource_id: ResourceId) -> Array:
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
        return Summary("Resources", [(repr(key), value) for key, value in self.items()])

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (None, (self._numbered, self._named))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], None]:
        return [(GetAttrKey("numbered"), self._numbered), (GetAttrKey("named"), self._named)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        self = object.__new__(cls)
        self._numbered, self._named = children
        return self


def replaced(resources: Resources, variables: Mapping[Any, Array]) -> Resources:
    """`resources` with `variables` set, and nothing copied."""
    result = jax.tree.map(lambda value: value, resources)
    for key, value in variables.items():
        result._put(key, value)
    return result

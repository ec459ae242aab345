"""A test that some containers haven't changed, which is quick enough for every call of a step."""

import copy
import operator
from collections.abc import Hashable
from typing import Any

import jax


class Slots:
    """A live list of the children of a pytree node that has no `__dict__`."""

    def __init__(self, node: object) -> None:
        self._node = node

    def children(self) -> list[object]:
        """Those that it has now."""
        return list(jax.tree_util.flatten_one_level(self._node)[0])

    def __getitem__(self, index: int) -> object:
        return self.children()[index]

    def __eq__(self, other: object) -> bool:
        return self.children() == other


Container = list[object] | set[object] | dict[Hashable, object]


class Watch:
    """Tells, in loops that run in C, that a new survey would find the same.

    It doesn't look inside Variables, and doesn't keep a surveyed object itself alive.
    """

    def __init__(self) -> None:
        # Each list, set, dict and `__dict__`, and a shallow copy of it.
        self._live: list[Container | Slots] = []
        self._copies: list[Container] = []
        # Where an equal child isn't enough: `parent[key]` must be `child` itself.
        self._parents: list[Any] = []
        self._keys: list[Hashable] = []
        self._children: list[object] = []

    def container(self, live: Container | Slots) -> Container:
        """Watches `live`, and returns a copy of it."""
        self._live.append(live)
        if isinstance(live, Slots):
            self._copies.append(live.children())
        else:
            self._copies.append(copy.copy(live))
        return self._copies[-1]

    def child(self, parent: Container | Slots, key: Hashable, child: object) -> None:
        """Watches that `parent[key]` stays `child`."""
        self._parents.append(parent)
        self._keys.append(key)
        self._children.append(child)

    def holds(self) -> bool:
        """Whether nothing has changed. It may say no after a change that doesn't matter."""
        try:
            children = map(operator.getitem, self._parents, self._keys)
            return all(map(operator.is_, children, self._children)) and self._live == self._copies
        except (LookupError, TypeError, ValueError):  # gone, or replaced by what can't be compared
            return False

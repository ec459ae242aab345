"""A description of Python objects by path, from which any change to them can be found and named."""

import argparse
import copy
import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from stateops._core.trees import is_leaf, is_static
from stateops._steps.account import nnx_objects
from stateops._steps.account.statics import Changeable, fingerprint

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref)
_ARRAY = "an array"
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

# Something comparable for each path. It holds no array that is a leaf of a pytree.
Outline = dict[str, object]


def differences(old: Outline, new: Outline) -> Iterator[str]:
    """The paths at which two outlines differ, each before those within it."""
    missing = object()
    return (path for path in new | old if old.get(path, missing) != new.get(path, missing))


def key_text(key: Hashable) -> str:
    """How an attribute or an item appears in a path."""
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


class Survey:
    """One walk over the containers, attributes and NNX Variables under some named values.

    Args:
        roots: The values, by name.
        values: Whether to look at what the Variables hold.
        plain: Whether to look inside objects that aren't pytrees, such as a configuration.

    Attributes:
        outline: What is at each path. Any array in a pytree is like any other here.
        arrays: The arrays, by path.
        objects: The NNX modules and Variables, each by its first path.
        owners: The innermost of those around each path that is inside one.
    """

    def __init__(
        self, roots: Mapping[str, object], *, values: bool = True, plain: bool = False
    ) -> None:
        self.outline: Outline = {}
        self.arrays: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.owners: dict[str, object] = {}
        self.watch = Watch()
        self._values, self._plain = values, plain
        self._first_paths: dict[int, str] = {}
        self._open: set[int] = set()  # the containers around the one being visited
        self._open_records = 0  # how many of those aren't pytrees
        for name, root in roots.items():
            self._visit(root, name, None)

    def replaced_arrays(self, later: "Survey") -> Iterator[str]:
        """The paths at which `later` has another array."""
        return (path for path, x in self.arrays.items() if later.arrays.get(path, x) is not x)

    def _visit(self, x: Any, path: str, owner: object) -> bool:
        """Records `x`, and returns whether any equal value could stand in for it."""
        if owner is not None:
            self.owners[path] = owner
        if nnx_objects.is_object(x):
            self._visit_object(x, path)
        elif isinstance(x, _ARRAYS) and self._open_records:
            self.outline[path] = _Leaf(x)  # it isn't traced, so it is compiled in
        elif isinstance(x, _ARRAYS):
            self.outline[path], self.arrays[path] = _ARRAY, x
        elif isinstance(x, set):
            self.outline[path] = self.watch.container(x)
        elif x is None or (is_leaf(x) and not (self._plain and _is_record(x))):
            self.outline[path] = _Leaf(x)
            return True
        else:
            self.outline[path] = type(x)
            is_record = is_leaf(x)
            self._open_records += is_record
            self._visit_children(x, path, owner)
            self._open_records -= is_record
        return False

    def _visit_object(self, x: Any, path: str) -> None:
        first = self._first_paths.setdefault(id(x), path)
        if first != path:
            self.outline[path] = "shared with", first
            return
        self.objects[path] = x
        if nnx_objects.is_module(x):
            self.outline[path] = type(x)
            self._visit_children(x, path, x)
            return
        self.owners[path] = x
        self.outline[path] = type(x), {name: _Leaf(v) for name, v in x.get_metadata().items()}
        if self._values:
            self._visit(x.get_raw_value(), f"{path}.value", x)

    def _visit_children(self, x: Any, path: str, owner: object) -> None:
        if id(x) in self._open:
            return
        self._open.add(id(x))
        if isinstance(x, tuple):
            for key, child in zip(getattr(x, "_fields", range(len(x))), x, strict=True):
                self._visit(child, path + key_text(key), owner)
        else:
            parent = x if isinstance(x, list | dict) else _attributes(x)
            held = self.watch.container(parent)
            for key, child in held.items() if isinstance(held, dict) else enumerate(held):
                # NNX's own paths don't tell the keys of a dict from attributes.
                text = f"[{key!r}]" if parent is x and owner is None else key_text(key)
                if not _is_incidental(x, key) and not self._visit(child, path + text, owner):
                    self.watch.child(parent, key, child)
        self._open.remove(id(x))


class Watch:
    """Tells, in loops that run in C, that a new survey would find the same.

    It doesn't look inside Variables, and doesn't keep a surveyed object itself alive.
    """

    def __init__(self) -> None:
        # Each list, set, dict and `__dict__`, and a shallow copy of it.
        self._live: list[object] = []
        self._copies: list[object] = []
        # Where an equal child isn't enough: `parent[key]` must be `child` itself.
        self._parents: list[Any] = []
        self._keys: list[Hashable] = []
        self._children: list[object] = []

    def container(self, live: Any) -> Any:
        """Watches `live`, and returns a copy of it."""
        self._live.append(live)
        self._copies.append(live[:] if isinstance(live, _Slots) else copy.copy(live))
        return self._copies[-1]

    def child(self, parent: object, key: Hashable, child: object) -> None:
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


class _Leaf:
    """A leaf, which compares as a static leaf does if it could be one, and otherwise by `==`."""

    def __init__(self, value: object) -> None:
        self._value = value
        try:
            self._fingerprint = fingerprint(value)
        except Changeable:
            self._fingerprint = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Leaf) or self._fingerprint != other._fingerprint:
            return False
        if self._fingerprint is not None or self._value is other._value:
            return True
        try:
            return bool(self._value == other._value)
        except (TypeError, ValueError):  # it holds arrays
            return False


class _Slots:
    """A live list of the children of a pytree node that has no `__dict__`."""

    def __init__(self, node: object) -> None:
        self._node = node

    def __getitem__(self, index: int | slice) -> object:
        return list(jax.tree_util.flatten_one_level(self._node)[0])[index]

    def __eq__(self, other: object) -> bool:
        return self[:] == other


def _attributes(x: object) -> dict[str, object] | _Slots:
    attributes = getattr(x, "__dict__", None)
    if attributes is not None and (attributes or is_leaf(x)):
        return attributes
    return _Slots(x)


def _is_incidental(x: object, key: Hashable) -> bool:
    """Whether an attribute is bookkeeping, which may change while `x` means the same."""
    if not isinstance(key, str) or isinstance(x, dict):
        return False
    if key.startswith(nnx_objects.OWN_ATTRIBUTES):
        return True
    return isinstance(getattr(type(x), key, None), functools.cached_property)


def _is_record(x: object) -> bool:
    """Whether the leaf `x` is a mutable holder of settings, and not a service or an owner."""
    if isinstance(x, list | dict):  # of a subclass that isn't registered
        return True
    if not is_static(x) or not isinstance(getattr(x, "__dict__", None), dict):
        return False
    is_standard = type(x).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and not isinstance(x, _NAMESPACES) and not dataclasses.is_dataclass(x):
        return False  # a logger, a file or a lock
    try:
        fingerprint(x)
    except Changeable:
        return not any(map(nnx_objects.is_object, vars(x).values()))
    return False

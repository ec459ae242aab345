"""A description of Python objects by path, from which any change to them can be found and named."""

import argparse
import dataclasses
import functools
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from stateops._core.trees import is_leaf, is_static
from stateops._core.types import PyTree
from stateops._steps.account import nnx_objects
from stateops._steps.account.statics import Changeable, fingerprint
from stateops._steps.account.watch import Container, Slots, Watch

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
    if isinstance(key, str) and key.isidentifier():
        return f".{key}"
    return f"[{key!r}]"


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
        self.arrays: dict[str, Any] = {}  # each is one of `_ARRAYS`
        self.objects: dict[str, object] = {}
        self.owners: dict[str, object] = {}
        self.watch = Watch()
        self._values = values
        self._plain = plain
        self._first_paths: dict[int, str] = {}
        self._open: set[int] = set()  # the containers around the one being visited
        self._open_records = 0  # how many of those aren't pytrees
        for name, root in roots.items():
            self._visit(root, name, None)

    def replaced_arrays(self, later: "Survey") -> Iterator[str]:
        """The paths at which `later` has another array."""
        return (path for path, x in self.arrays.items() if later.arrays.get(path, x) is not x)

    def _visit(self, x: PyTree, path: str, owner: object) -> bool:
        """Records `x`, and returns whether any equal value could stand in for it."""
        if owner is not None:
            self.owners[path] = owner
        if nnx_objects.is_object(x):
            self._visit_object(x, path)
        elif isinstance(x, _ARRAYS) and self._open_records:
            self.outline[path] = _Leaf(x)  # it isn't traced, so it is compiled in
        elif isinstance(x, _ARRAYS):
            self.outline[path] = _ARRAY
            self.arrays[path] = x
        elif isinstance(x, set):
            self.outline[path] = self.watch.container(x)
        elif x is None or (is_leaf(x) and not (self._plain and _is_record(x))):
            self.outline[path] = _Leaf(x)
            return True
        elif is_leaf(x):  # a record
            self.outline[path] = type(x)
            self._open_records += 1
            self._visit_children(x, path, owner)
            self._open_records -= 1
        else:
            self.outline[path] = type(x)
            self._visit_children(x, path, owner)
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

    def _visit_children(self, x: object, path: str, owner: object) -> None:
        if id(x) in self._open:
            return
        self._open.add(id(x))
        if isinstance(x, tuple):
            for key, child in zip(getattr(x, "_fields", range(len(x))), x, strict=True):
                self._visit(child, path + key_text(key), owner)
        else:
            self._visit_mutable_children(x, path, owner)
        self._open.remove(id(x))

    def _visit_mutable_children(self, x: object, path: str, owner: object) -> None:
        parent = _holder_of_children(x)
        for key, child in _items(self.watch.container(parent)):
            if _is_incidental(x, key):
                continue
            if parent is x and owner is None:
                child_path = f"{path}[{key!r}]"
            else:  # NNX's own paths don't tell the keys of a dict from attributes
                child_path = path + key_text(key)
            is_replaceable = self._visit(child, child_path, owner)
            if not is_replaceable:
                self.watch.child(parent, key, child)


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


def _holder_of_children(x: object) -> Container | Slots:
    if isinstance(x, list | dict):
        return x
    attributes = getattr(x, "__dict__", None)
    if attributes is not None and (attributes or is_leaf(x)):
        return attributes
    return Slots(x)


def _items(container: Container) -> Iterable[tuple[Hashable, object]]:
    if isinstance(container, dict):
        return container.items()
    return enumerate(container)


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

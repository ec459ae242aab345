"""Which leaves may be compiled into a program: those that can't change afterwards."""

import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Hashable

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from stateops._core.trees import NUMBERS

_PLACES = (jax.Device, Mesh, AbstractMesh, PartitionSpec, Sharding)
_BY_VALUE = (str, bytes, types.NoneType, enum.Enum, *_PLACES)
_BY_IDENTITY = (type, types.ModuleType, jax.Array)


class Changeable(Exception):
    """A value, or the part of it at `path`, could change after it was compiled in."""

    def __init__(self, path: str, value: object) -> None:
        super().__init__(path)
        self.path = path
        self.kind = type(value).__name__

    def refusal(self, name: str) -> TypeError:
        """The error for the user, who knows the whole value as `name`."""
        if self.path:
            problem = f"{name} can't be static, since {name}{self.path} is a {self.kind}"
        else:
            problem = f"{name} is a {self.kind}, which is neither an array nor a pytree"
        return TypeError(
            f"{problem}, and could change without the compiled step seeing it. To pass its arrays "
            "and numbers, register its class with jax.tree_util.register_dataclass, or use a dict. "
            "To compile it in, make it a frozen dataclass that holds tuples, not lists."
        )


def fingerprint(value: object, path: str = "") -> object:
    """Something that is equal for interchangeable values. Unlike in Python, 1, 1.0 and True differ.

    It may hold the `id` of a part of `value`, so keep that alive.

    Raises:
        Changeable: If `value` isn't immutable throughout.
    """
    kind = type(value)
    if isinstance(value, _BY_VALUE):
        return kind, value
    if isinstance(value, (*NUMBERS, np.generic)):
        return kind, repr(value)  # tells -0.0 from 0.0, and matches NaN
    if kind in (types.FunctionType, object) or isinstance(value, _BY_IDENTITY):
        return id(value)
    parts = _parts(value)
    if parts is not None:
        return kind, *((key, fingerprint(part, path + key)) for key, part in parts.items())
    if isinstance(value, frozenset):
        return kind, frozenset(fingerprint(item, f"{path}{{...}}") for item in value)
    if callable(value) and hasattr(value, "__name__"):  # a builtin, or a wrapped function
        if isinstance(value, Hashable):
            return kind, value
        return id(value)
    if _is_a_value(value):
        try:
            return kind, hash(value), value  # if it changes after all, so does the hash
        except TypeError:
            pass
    raise Changeable(path, value)


def _parts(value: object) -> dict[str, object] | None:
    """What a frozen container holds, by the text that leads to each part."""
    if isinstance(value, tuple):
        return {f"[{i}]": item for i, item in enumerate(value)}
    if isinstance(value, slice):
        return {".start": value.start, ".stop": value.stop, ".step": value.step}
    if isinstance(value, types.MethodType):
        return {".__func__": value.__func__, ".__self__": value.__self__}
    if isinstance(value, functools.partial):
        keywords = {f".keywords[{name!r}]": item for name, item in value.keywords.items()}
        return {".func": value.func, ".args": value.args} | keywords
    if dataclasses.is_dataclass(value) and _guards_attributes(value):  # as linen modules do too
        fields = {f".{x.name}": getattr(value, x.name, None) for x in dataclasses.fields(value)}
        if isinstance(value, getattr(sys.modules.get("flax.linen"), "Module", ())):
            return {key: _frozen(x) for key, x in fields.items()}
        return fields
    return None


def _frozen(field: object) -> object:
    """What a linen module's field holds now. Linen freezes a list or a dict before it uses one."""
    if isinstance(field, dict):
        return dict, *((key, _frozen(item)) for key, item in field.items())
    if type(field) is list or type(field) is tuple:
        return tuple(map(_frozen, field))
    return field


def _is_a_value(value: object) -> bool:
    """Whether the class presents itself as immutable, as those of paths, dtypes and meshes do."""
    if value is ...:
        return True
    if type(value).__eq__ is object.__eq__ or dataclasses.is_dataclass(value):
        return False
    return _guards_attributes(value) or not hasattr(value, "__dict__")


def _guards_attributes(value: object) -> bool:
    return isinstance(type(value).__setattr__, types.FunctionType)

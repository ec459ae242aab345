"""Finding some values wherever a function may have put them, and putting others in their place.

`in_place` runs a function on the caller's own objects, so each change that it makes is simply
there. Only the tracers among them need replacing afterwards.

The search follows all that objects hold. From user code it also follows the globals, classes and
attributes of modules that the code names. It leaves out those of installed libraries, which would
lead to the whole process.
"""

import collections
import contextlib
import functools
import gc
import logging
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

Key = TypeVar("Key")
Kind = TypeVar("Kind")

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(jax.__file__).parents[1]),
    f"{Path(__file__).parents[2]}/",
)
_DEAD_ENDS = (
    jax.Array,
    jax.core.Tracer,
    jax.core.Trace,
    Jaxpr,
    ClosedJaxpr,
    logging.Logger,
    types.FrameType,
    types.ModuleType,
)
_IMMUTABLE = (tuple, types.MethodType)


def _is_really(x: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """`isinstance`, without asking `x` for its `__class__`, which a proxy may fake."""
    return issubclass(type(x), kind)


class References:
    """The `wanted` values that can be reached from the list `roots`, and what holds each.

    Args:
        roots: Where to start. A root that is replaced is replaced in this list.
        wanted: Whether an object is one to find.
        package: An installed package to treat as user code.

    Attributes:
        found: Each wanted value, once.
    """

    def __init__(self, roots: list[object], wanted: Callable[[object], bool], package: str) -> None:
        self.found: list[object] = []
        self._package = package
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        seen: dict[int, object] = {}
        pending: collections.deque[object] = collections.deque([roots])
        while pending:
            for holder, x in self._edges(pending.popleft()):
                is_wanted = wanted(x)
                if is_wanted or issubclass(type(x), _IMMUTABLE):
                    self._holders[id(x)].append(holder)
                if id(x) in seen:
                    continue
                seen[id(x)] = x
                if is_wanted:
                    self.found.append(x)
                elif not issubclass(type(x), _DEAD_ENDS):
                    pending.append(x)

    def replace(self, values: Sequence[object]) -> None:
        """Puts each of `values` where the one `found` is. A tuple that holds one is made anew."""
        editable: dict[int, object] = {}
        stale: dict[int, object] = {}
        pending = list(self.found)
        while pending:
            for holder in self._holders[id(pending.pop())]:
                editable[id(holder)] = holder
                if issubclass(type(holder), _IMMUTABLE) and id(holder) not in stale:
                    stale[id(holder)] = holder
                    pending.append(holder)
        replacing = _Replacing(dict(zip(map(id, self.found), values, strict=True)), stale)
        for holder in editable.values():
            replacing.edit(holder)

    def _edges(self, x: object) -> Iterator[tuple[object, object]]:
        """Each object that `x` leads to, after the one that holds it."""
        if type(x) is types.FunctionType:
            held: Iterable[object] = (x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x))
            if self._is_users(x.__globals__):
                yield from self._named(x.__globals__, _names(x.__code__), set())
        elif _is_really(x, type):
            module = sys.modules.get(x.__module__)
            if module is not None and not self._is_users(vars(module)):
                return
            held = (*vars(x).values(), *x.__bases__)
        else:
            held = gc.get_referents(x)
        # What the collector doesn't track can't hold an object of a Python class.
        for item in filter(gc.is_tracked, held):
            yield x, item

    def _named(
        self, scope: dict[str, object], names: list[str], visited: set[int]
    ) -> Iterator[tuple[object, object]]:
        """The globals with one of `names`, also in the user's modules that those lead to."""
        visited.add(id(scope))
        for name in names:
            if name not in scope:
                continue
            x = scope[name]
            if not _is_really(x, types.ModuleType):
                yield scope, x
            elif id(vars(x)) not in visited and self._is_users(vars(x)):
                yield from self._named(vars(x), names, visited)

    def _is_users(self, scope: dict[str, object]) -> bool:
        """Whether these are the globals of a script, a notebook or a module of the user's."""
        package = str(scope.get("__name__")).partition(".")[0]
        if package == "__main__" or (package == self._package and package != "jax"):
            return True
        if scope.get("__file__") is None:
            return package not in sys.builtin_module_names
        return not str(scope["__file__"]).startswith(_LIBRARIES)


def _names(code: types.CodeType) -> list[str]:
    """The names of globals and of attributes that `code` and the functions inside it use."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names(constant)
    return names


class _Replacing:
    """Edits holders. It goes around their own methods, since to them nothing has changed."""

    def __init__(self, new: dict[int, object], stale: dict[int, object]) -> None:
        self._new = new  # by the id of what each replaces
        self._stale = stale  # the tuples and methods that must be made anew, by their ids

    def edit(self, holder: Any) -> None:
        kind = type(holder)
        if issubclass(kind, type):
            for name, x in self._changed(vars(holder).items()):
                type.__setattr__(holder, name, x)
            return
        if issubclass(kind, dict):
            for key, x in self._changed(dict.items(holder)):
                dict.__setitem__(holder, key, x)
        elif issubclass(kind, list | collections.deque):
            base: type[MutableSequence[object]] = (
                list if issubclass(kind, list) else collections.deque
            )
            for i, x in self._changed(enumerate(base.__iter__(holder))):
                base.__setitem__(holder, i, x)
        elif kind is types.CellType:
            holder.cell_contents = self._renewed(holder.cell_contents)
        elif kind is types.FunctionType:
            holder.__defaults__ = self._renewed(holder.__defaults__)
        elif issubclass(kind, functools.partial):
            state = functools.partial.__reduce__(holder)[2]
            functools.partial.__setstate__(holder, tuple(map(self._renewed, state)))  # type: ignore[attr-defined]
        self._edit_attributes(holder)

    def _edit_attributes(self, holder: object) -> None:
        with contextlib.suppress(AttributeError):  # it has no `__dict__`
            attributes = object.__getattribute__(holder, "__dict__")
            attributes.update(self._changed(attributes.items()))
        for kind in type(holder).__mro__:
            if "__slots__" not in vars(kind):
                continue
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # it isn't set
                        slot.__set__(holder, self._renewed(slot.__get__(holder)))

    def _changed(self, items: Iterable[tuple[Key, object]]) -> list[tuple[Key, object]]:
        changed = []
        for key, old in items:
            new = self._renewed(old)
            if new is not old:
                changed.append((key, new))
        return changed

    def _renewed(self, x: object) -> object:
        if id(x) in self._stale and id(x) not in self._new:
            self._new[id(x)] = self._rebuilt(x)
        return self._new.get(id(x), x)

    def _rebuilt(self, x: Any) -> object:
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, self._renewed(x.__self__))
        new = tuple.__new__(type(x), map(self._renewed, tuple.__iter__(x)))
        if hasattr(x, "__dict__"):
            new.__dict__ = x.__dict__
        return new

"""Live NNX modules as a pytree of values, and a quick test that they are still as they were.

`nnx.split` on every call is what makes `nnx.jit` slow. Here modules are split once, and a call only
compares their attributes with a copy, in loops that run in C.
"""

import collections
import copy
import dataclasses
import operator
from typing import Any, Self

import jax
import numpy as np

from stateops._core import boxes
from stateops._core.tracing import is_eager
from stateops._flax.import_nnx import nnx

# Flax's accessors cost microseconds for each Variable, so use the slots, as `nnx.jit_partial` does.
_get_value = operator.attrgetter("_raw_value")
_set_value = vars(nnx.Variable)["_raw_value"].__set__
_get_metadata = operator.attrgetter("_var_metadata")


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a trace depends on but the arrays."""

    graphdef: Any
    # What mutable containers hold. `graphdef` has a static list only by reference.
    contents: list[Any]
    names: tuple[str, ...]  # of the Variables
    is_variable: tuple[bool, ...]  # for each leaf of the graph; the others are bare arrays

    def __hash__(self) -> int:
        return len(self.names)

    def __eq__(self, other: Any) -> bool:
        return self is other or (isinstance(other, Layout) and vars(self) == vars(other))

    def merge(self, values: Any, constants: Any) -> Any:
        """New modules, whose Variables hold `values` and whose bare arrays are `constants`."""
        sources = iter(constants), iter(values)
        return nnx.merge(self.graphdef, [next(sources[kind]) for kind in self.is_variable])


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, slots=True)
class Values:
    """The value of each Variable, once, as a pytree whose paths are those in the modules."""

    layout: Layout
    values: Any

    def tree_flatten(self) -> tuple[Any, Layout]:
        return self.values, self.layout

    def tree_flatten_with_keys(self) -> tuple[Any, Layout]:
        return list(zip(self.layout.names, self.values, strict=True)), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, values: Any) -> Self:
        return cls(layout, values)


class Graph:
    """The Variables under `root`, and its structure at one moment. It doesn't keep `root` alive."""

    def __init__(self, root: Any) -> None:
        graphdef, flat = nnx.flatten(root, graph=True)
        leaves = {"".join(map(_key, path)): leaf for path, leaf in flat}
        variables = {path: x for path, x in leaves.items() if isinstance(x, nnx.Variable)}
        for path, x in variables.items():
            if x.ref or x.hijax:
                raise TypeError(
                    f"The Variable at {path} has ref=True or hijax=True, so it holds no array to "
                    "donate. Convert the module with nnx.vars_as(module, ref=False, hijax=False)."
                )
        self.variables = list(variables.values())
        self.ids = frozenset(map(id, self.variables))
        self.constants = {path: x for path, x in leaves.items() if path not in variables}
        survey = _Survey(root)
        kinds = tuple(path in variables for path in leaves)
        self.layout = Layout(graphdef, survey.contents, tuple(variables), kinds)
        self._survey = survey
        self._metadata = [dict(_get_metadata(x)) for x in self.variables]

    def is_current(self) -> bool:
        """Whether nothing has changed since, other than the values of the Variables."""
        try:
            metadata = list(map(_get_metadata, self.variables))
            return self._survey.holds() and metadata == self._metadata
        except (LookupError, TypeError, ValueError):  # gone, or replaced by what can't be compared
            return False

    def read(self) -> Values:
        """What the Variables hold now."""
        return Values(self.layout, list(map(_get_value, self.variables)))

    def write(self, new: Values) -> None:
        """Gives the Variables new values."""
        # Equal to ours, and the very object that the step will compare ours with next time.
        self.layout = new.layout
        # Under a transformation, let Flax refuse a Variable from outside it.
        setter = _set_value if is_eager() else nnx.Variable.set_raw_value
        collections.deque(map(setter, self.variables, new.values), maxlen=0)

    def difference(self, later: "Graph") -> str | None:
        """The first path at which `later` differs in anything but the values of Variables."""
        if self.layout == later.layout:
            pairs = zip(self.constants.items(), later.constants.values(), strict=True)
            return next((path for (path, old), new in pairs if old is not new), None)
        old, new, missing = self._survey.outline, later._survey.outline, object()
        return next((p for p in new | old if old.get(p, missing) != new.get(p, missing)), "")


def _key(key: Any) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


class _Survey:
    """One walk over everything that can be reached from `root`.

    Attributes:
        contents: The static values in mutable containers.
        outline: Something comparable for each path, with which to name a change.
    """

    def __init__(self, root: Any) -> None:
        self.contents: list[Any] = []
        self.outline: dict[str, Any] = {}
        self._first: dict[int, str] = {}
        # Each list, set, dict and `__dict__`, and a shallow copy of it.
        self._live: list[Any] = []
        self._copies: list[Any] = []
        # Where an equal child isn't enough: `parent[key]` must be `child` itself.
        self._parents: list[Any] = []
        self._keys: list[Any] = []
        self._children: list[Any] = []
        self._visit(root, "", contained=False)

    def holds(self) -> bool:
        """Whether a new walk would find the same."""
        children = map(operator.getitem, self._parents, self._keys)
        return all(map(operator.is_, children, self._children)) and self._live == self._copies

    def _visit(self, x: Any, path: str, contained: bool) -> bool:
        """Records `x`, and returns whether any equal value could stand in for it."""
        is_node = isinstance(x, nnx.Pytree | nnx.Variable)
        if is_node and self._first.setdefault(id(x), path) != path:
            self.outline[path] = "shared with", self._first[id(x)]
        elif isinstance(x, nnx.Variable):
            self.outline[path] = type(x), dict(_get_metadata(x))
        elif isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            self.outline[path] = jax.Array
        elif isinstance(x, set):
            self.outline[path] = self._watch(x)
            self.contents.append((path, self.outline[path]))
        elif not is_node and (x is None or boxes.is_leaf(x)):
            self.outline[path] = x
            if contained:
                self.contents.append((path, x))
            return True
        else:
            self.outline[path] = type(x)
            self._descend(x, path, not is_node and (contained or not isinstance(x, tuple)))
        return False

    def _descend(self, x: Any, path: str, contained: bool) -> None:
        if isinstance(x, tuple):
            for i, child in enumerate(x):
                self._visit(child, path + _key(i), contained)
            return
        parent = x if isinstance(x, list | dict) else getattr(x, "__dict__", None) or _Slots(x)
        children = self._watch(parent)
        for key, child in children.items() if isinstance(children, dict) else enumerate(children):
            is_flax_own = str(key).startswith("_pytree__")
            if not is_flax_own and not self._visit(child, path + _key(key), contained):
                self._parents.append(parent)
                self._keys.append(key)
                self._children.append(child)

    def _watch(self, container: Any) -> Any:
        self._live.append(container)
        self._copies.append(container[:] if isinstance(container, _Slots) else copy.copy(container))
        return self._copies[-1]


class _Slots:
    """A live list of the children of a pytree node that has no `__dict__`."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getitem__(self, index: Any) -> Any:
        return list(jax.tree_util.flatten_one_level(self._node)[0])[index]

    def __eq__(self, other: Any) -> bool:
        return self[:] == other

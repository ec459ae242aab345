"""Live NNX modules as a pytree of values, and a quick test that they are still as they were.

`nnx.split` on every call is what makes `nnx.jit` slow. Here modules are split once, and a call only
compares their attributes with a copy, in loops that run in C.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterable
from typing import Self

import jax

from stateops._core import compat
from stateops._core.tracing import is_eager
from stateops._core.trees import is_leaf
from stateops._core.types import PyTree
from stateops._flax.import_nnx import nnx
from stateops._steps import sparing
from stateops._steps.account.survey import Outline, Survey, differences, key_text
from stateops._steps.donation import Landing
from stateops._steps.interrupts import drain
from stateops._steps.packed import Packed

# Flax's accessors cost microseconds for each Variable, so use the slots, as `nnx.jit_partial` does.
_get_value = operator.attrgetter("_raw_value")
_set_value = vars(nnx.Variable)["_raw_value"].__set__
_get_metadata = operator.attrgetter("_var_metadata")


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a trace depends on but the arrays."""

    graphdef: nnx.GraphDef[PyTree]
    outline: Outline  # `graphdef` has a static list or a configuration only by reference
    names: tuple[str, ...]  # of the Variables
    is_variable: tuple[bool, ...]  # for each leaf of the graph; the others are bare arrays

    def __hash__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and vars(self) == vars(other))

    def merge(self, values: Iterable[PyTree], constants: Iterable[object]) -> PyTree:
        """New modules, whose Variables hold `values` and whose bare arrays are `constants`."""
        values, constants = iter(values), iter(constants)
        leaves = [next(values if is_variable else constants) for is_variable in self.is_variable]
        return nnx.merge(self.graphdef, leaves)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, slots=True)
class Values:
    """The value of each Variable, once, as a pytree whose paths are those in the modules."""

    layout: Layout
    values: list[PyTree]

    def tree_flatten(self) -> tuple[list[PyTree], Layout]:
        return self.values, self.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, PyTree]], Layout]:
        return list(zip(self.layout.names, self.values, strict=True)), self.layout

    def __stateops_objects__(self) -> PyTree:
        return self.layout.merge(self.values, itertools.repeat(None))

    @classmethod
    def tree_unflatten(cls, layout: Layout, values: list[PyTree]) -> Self:
        return cls(layout, values)


class Graph:
    """The Variables under `root`, and its structure at one moment. It doesn't keep `root` alive."""

    def __init__(self, root: PyTree) -> None:
        graphdef, flat = nnx.flatten(root, graph=True)
        leaves = {"".join(map(key_text, path)): leaf for path, leaf in flat}
        variables = {path: x for path, x in leaves.items() if isinstance(x, nnx.Variable)}
        for path, x in variables.items():
            if x.ref or x.hijax:
                raise TypeError(
                    f"The Variable at {path} has ref=True or hijax=True, so it holds no array to "
                    "donate. Convert the module with nnx.vars_as(module, ref=False, hijax=False)."
                )
        self.variables = list(variables.values())
        self.names = {id(x): f"state{path}" for path, x in variables.items()}
        self.constants = {path: x for path, x in leaves.items() if path not in variables}
        survey = Survey({"state": root}, values=False, plain=True)
        is_variable = tuple(path in variables for path in leaves)
        self.layout = Layout(graphdef, survey.outline, tuple(variables), is_variable)
        self._watch = survey.watch
        self._metadata = [dict(_get_metadata(x)) for x in self.variables]

    def is_current(self) -> bool:
        """Whether nothing has changed since, other than the values of the Variables."""
        try:
            return (
                self._watch.holds() and list(map(_get_metadata, self.variables)) == self._metadata
            )
        except (TypeError, ValueError):  # replaced by what can't be compared
            return False

    def read(self) -> Values:
        """What the Variables hold now."""
        return Values(self.layout, list(map(_get_value, self.variables)))

    def spare_held_arrays(self) -> None:
        """Gives the Variables a copy of each array that someone else holds too."""
        self._renew_containers(self.read().values)
        copies = sparing.copies_of_held(jax.tree.leaves(self.read().values))
        if copies:
            values = jax.tree.map(lambda x: copies.get(id(x), x), self.read().values)
            drain(map(_set_value, self.variables, values))

    def landing_from_c(self, values: Values) -> Landing | None:
        """How to write new `values` from C. It takes Python to build a key or a container."""
        kinds = set(map(type, values.values))
        if len(kinds) != 1 or not _is_plain_array(values.values[0]):
            return None
        results: list[Packed] = []
        leaves = itertools.chain.from_iterable(map(operator.itemgetter(0), results))
        then = map(_set_value, self.variables, leaves)
        return Landing(results, then, extra_references=len(values.values))

    def landing_in_python(self, values: Values) -> Landing | None:
        """For a call on `values` that `write` will follow. `None` if they are out of date."""
        if not all(map(operator.is_, map(_get_value, self.variables), values.values)):
            return None
        containers = self._renew_containers(values.values)
        return Landing([], (), extra_references=len(values.values) - containers)

    def _renew_containers(self, values: list[PyTree]) -> int:
        """Gives new containers to the Variables and to `values`, their list. Returns how many.

        If someone holds an old container, its arrays then have one more reference.
        """
        samples = dict(zip(map(type, values), values, strict=True))
        kinds = {kind for kind, x in samples.items() if not is_leaf(x)}
        if not kinds:
            return 0
        at = [i for i, x in enumerate(values) if type(x) in kinds]
        leaves, tree = jax.tree.flatten([values[i] for i in at])
        for i, value in zip(at, jax.tree.unflatten(tree, leaves), strict=True):
            values[i] = value
            _set_value(self.variables[i], value)
        return len(at)

    def write(self, new: Values) -> None:
        """Gives the Variables new values."""
        # Under a transformation, let Flax refuse a Variable from outside it.
        setter = _set_value if is_eager() else nnx.Variable.set_raw_value
        drain(map(setter, self.variables, new.values))

    def difference(self, later: "Graph") -> str | None:
        """The first path at which `later` differs in anything but the values of Variables."""
        if self.layout != later.layout:
            return next(differences(self.layout.outline, later.layout.outline), "state")
        pairs = zip(self.constants.items(), later.constants.values(), strict=True)
        for (path, old), new in pairs:
            if old is not new:
                return f"state{path}"
        return None


def _is_plain_array(x: object) -> bool:
    return isinstance(x, jax.Array) and not compat.is_concrete_key(x)

"""Finding what a traced function has written to the copies of its arguments, and would lose."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr

from stateops._core.types import PyTree
from stateops._steps.account import forwarding, nnx_objects
from stateops._steps.account.survey import Survey, differences

# The old and the new array at each path. Only the whole jaxpr tells whether they differ.
Suspects = dict[str, tuple[jax.Array, jax.Array]]


class Writes(NamedTuple):
    """The paths that have certainly changed, and those that may have."""

    certain: list[str]
    suspects: Suspects


class ReadOnly:
    """Arguments, by name, as they were before a call that can't pass changes to them back.

    As under `jax.jit`, a function may edit its copy of a plain container, unless that argument is
    one of the `strict` ones. A module or Variable that it returns takes its changes along.
    """

    def __init__(self, arguments: Mapping[str, PyTree], strict: tuple[str, ...] = ()) -> None:
        self._arguments = {
            name: x for name, x in arguments.items() if name in strict or nnx_objects.has_objects(x)
        }
        self._strict = strict
        self._before = Survey(self._arguments)

    def lost_writes(self, result: PyTree) -> Writes:
        """The changes since then that don't reach the caller through `result`."""
        if not self._arguments:
            return Writes([], {})
        before = self._before
        after = Survey(self._arguments)
        returned = set(map(id, Survey({"result": result}).objects.values()))

        def is_lost(path: str) -> bool:
            owner = after.owners.get(path, before.owners.get(path))
            if owner is None:
                return path.startswith(self._strict)
            return id(owner) not in returned

        certain = list(filter(is_lost, differences(before.outline, after.outline)))
        replaced = filter(is_lost, before.replaced_arrays(after))
        return Writes(certain, {x: (before.arrays[x], after.arrays[x]) for x in replaced})


def confirmed(jaxpr: ClosedJaxpr, paths: list[str]) -> list[str]:
    """Those `paths` that really change. The last outputs of `jaxpr` are their `Suspects`."""
    if not paths:
        return []
    found = forwarding.sources(jaxpr)[-2 * len(paths) :]
    pairs = zip(sorted(paths), found[::2], found[1::2], strict=True)
    return [path for path, old, new in pairs if old is None or old != new]


def variable_names(tree: PyTree, name: str) -> dict[int, str]:
    """The path of each Variable in the value called `name`, by its id."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=nnx_objects.is_variable)
    return {id(x): name + keystr(path) for path, x in leaves if nnx_objects.is_variable(x)}


def refuse_shared(
    step: str, variables: Mapping[int, str], arguments: PyTree, which: str = "another"
) -> None:
    """Refuses `arguments` that hold one of the state's `variables`, as `variable_names` gives."""
    for x in jax.tree.leaves(arguments, is_leaf=lambda x: id(x) in variables):
        if id(x) in variables:
            raise ValueError(
                f"The Variable {variables[id(x)]} is also in {which} argument of step {step}, "
                "which wouldn't see it change. Pass both in the state, or pass an nnx.clone."
            )

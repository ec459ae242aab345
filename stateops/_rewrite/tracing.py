"""Tracing a function whose arguments and results hold anything, and may be Flax NNX objects."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from stateops._core.boxes import is_variable
from stateops._core.types import PyTree


class _Outline:
    """A pytree as its JAX arrays and the rest. A Variable that it holds twice counts once."""

    def __init__(self, tree: PyTree) -> None:
        self._tree: Any
        self._parts: Any
        self._items, self._tree = jax.tree.flatten(tree, is_leaf=is_variable)
        self.variables = list({id(x): x for x in self._items if is_variable(x)}.values())
        plain = [x for x in self._items if not is_variable(x)]
        self._leaves, self._parts = jax.tree.flatten((self.variables, plain))
        self.arrays = [x for x in self._leaves if isinstance(x, Array)]
        # What an assignment to anything but a Variable's value would change.
        self.fingerprint = self._tree, [id(x) for x in self._items]

    def fill(self, arrays: Sequence[Array], instead: dict[int, Any]) -> PyTree:
        """The tree with other arrays. `instead` has, by `id`, Variables to use and not to copy."""
        rest = iter(arrays)
        leaves = [next(rest) if isinstance(x, Array) else x for x in self._leaves]
        copies, plain = self._parts.unflatten(leaves)
        new = dict(zip(map(id, self.variables), copies, strict=True)) | instead
        others = iter(plain)
        items = [new[id(x)] if is_variable(x) else next(others) for x in self._items]
        return self._tree.unflatten(items)


class Traced:
    """`fun(*args, **kwargs)` as a `jaxpr` of `arrays`."""

    def __init__(self, fun: Callable[..., Any], args: Any, kwargs: Any) -> None:
        given = _Outline((args, kwargs))

        def flat(*tracers: Array) -> list[Array]:
            args, kwargs = given.fill(tracers, {})
            self._copies = _Outline((args, kwargs)).variables
            values = [jax.tree.leaves(x) for x in self._copies]
            before = [(x, _Outline(x)) for x in (*args, *kwargs.values())]
            result = fun(*args, **kwargs)
            # Variables are the one kind of argument whose updates reach the caller.
            changed = {
                i: x.get_raw_value()
                for i, (x, old) in enumerate(zip(self._copies, values, strict=True))
                if list(map(id, jax.tree.leaves(x))) != list(map(id, old))
            }
            self._result = _Outline((result, changed))
            self.loses_updates = any(_is_lost(*x, self._result.arrays) for x in before)
            return self._result.arrays

        flat.__name__ = getattr(fun, "__name__", "in_place")
        self.arrays, self._variables = given.arrays, given.variables
        self.jaxpr = jax.make_jaxpr(flat)(*self.arrays)

    def result(self, outputs: Sequence[Array]) -> Any:
        """What the function returns, given the outputs of `jaxpr`. Updates the Variables."""
        originals = dict(zip(map(id, self._copies), self._variables, strict=True))
        result, changed = self._result.fill(outputs, originals)
        for i, value in changed.items():
            self._variables[i].set_raw_value(value)
        return result


def _is_lost(argument: PyTree, before: _Outline, outputs: list[Array]) -> bool:
    """Whether the function has assigned to its copy of `argument`, and doesn't return that."""
    try:
        after = _Outline(argument)
        changed = after.fingerprint != before.fingerprint
    except ValueError:  # an Equinox `State` that has been used up
        return False
    return changed and not set(map(id, after.arrays)) <= set(map(id, outputs))

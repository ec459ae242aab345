"""What `Store.state` returns: the store's arrays in new containers, which nobody may edit."""

import functools
import weakref

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from stateops._core.arrays import is_deleted, is_key
from stateops._core.ownership import fresh
from stateops._core.tracing import detached
from stateops._core.types import PyTree
from stateops._steps.account import boxes, nnx_objects
from stateops._steps.account.survey import Survey, differences

_NAME = "store.state"
_FIX = (
    "To change the store, use store.update, as in store.update(lambda model: model.eval()). For a "
    "copy of your own to change, use store.snapshot()."
)

# The loans whose arrays a store still owns, by their ids. Threads need no lock for a dict.
open_loans: dict[int, "weakref.ref[Loan]"] = {}


class Loan:
    """A `view` of a state. Once this object is gone, the view is its holder's to change.

    A write to an NNX object in it raises at once. A dict or a list must stay of that very type to
    be the same pytree, so an edit of one can only be found afterwards.
    """

    def __init__(self, state: PyTree) -> None:
        self.view = new_containers(state)
        self._survey = Survey({_NAME: self.view})
        self.array_ids = frozenset(map(id, self._survey.arrays.values()))
        open_loans[id(self)] = weakref.ref(self, functools.partial(open_loans.pop, id(self)))
        for path, x in self._survey.objects.items():
            nnx_objects.forbid_writes(x, f"{path} is read-only. {_FIX}", self)

    def edit(self) -> ValueError | None:
        """The error for the first edit of the view, if there has been one."""
        before = self._survey
        if not before.objects and before.watch.holds():
            return None
        after = Survey({_NAME: self.view})
        paths = list(differences(before.outline, after.outline))
        for path in before.replaced_arrays(after):
            # An NNX transform gives even a Variable that it has only read a new array.
            if path not in after.owners or not _are_equal(before.arrays[path], after.arrays[path]):
                paths.append(path)
        if not paths:
            return None
        return ValueError(f"{paths[0]} was edited, which has not changed the store. {_FIX}")


def without_lent_arrays(state: PyTree) -> PyTree:
    """`state` with a copy of each array that a store has lent, so that a step may consume it."""
    ids = set(map(id, jax.tree.leaves(state)))
    lent: set[int] = set()
    for reference in open_loans.copy().values():
        loan = reference()
        if loan is not None:
            lent |= ids & loan.array_ids
    if not lent:
        return state

    def spare(_: KeyPath, x: Array) -> Array:
        if id(x) in lent and not is_deleted(x):
            return fresh(x)
        return x

    return boxes.map_arrays(spare, state, "state")


def new_containers(state: PyTree) -> PyTree:
    """`state` with the same arrays, but no container or NNX object in common."""
    return boxes.map_arrays(lambda _, leaf: leaf, state, "state")


def _are_equal(old: Array, new: object) -> bool:
    if not isinstance(new, Array) or isinstance(new, jax.core.Tracer):
        return False
    if (old.shape, old.dtype) != (new.shape, new.dtype) or is_deleted(old) or is_deleted(new):
        return False
    with detached():
        if is_key(old):
            old, new = jax.random.key_data(old), jax.random.key_data(new)
        return bool(jnp.array_equal(old, new, equal_nan=True))

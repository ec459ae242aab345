"""The outputs of a program as plain arrays in plain containers.

JAX builds those in C++. A PRNG key or a registered class would take Python to build, after the old
state is gone and before the new one is stored, and a signal handler could then lose both.
"""

import dataclasses
import functools
import itertools

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from stateops._core import compat
from stateops._core.arrays import is_key
from stateops._core.types import PyTree
from stateops._steps import body
from stateops._steps.account import boxes
from stateops._steps.body import Flat, Outcome
from stateops._steps.signature import Keys, Signature, keys_among
from stateops._steps.structure import Recipe


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Label:
    """All that a program returns besides arrays. It travels as the key of a dict."""

    recipe: Recipe
    states: PyTreeDef  # of those that went in, and likewise the signature
    signature: Signature
    rest: PyTreeDef
    kept_keys: Keys
    added_keys: Keys
    rest_keys: Keys

    @functools.cached_property
    def is_simple(self) -> bool:
        """Whether the outputs need only be put in their containers."""
        has_keys = self.kept_keys or self.rest_keys
        return not has_keys and not self.recipe.boxed and self.recipe.tree is None

    def __repr__(self) -> str:
        return "'added'"  # it goes into the program's text, which keys the compilation cache


# The state's next leaves; the leaves that it gained; the other outputs, by `out_shardings`.
Packed = tuple[list[Array], dict[Label, list[Array]], list[list[Array]]]


def without_keys(arrays: list[Array], keys: Keys) -> list[Array]:
    """The concrete `arrays`, with the data of each of the `keys` in its place."""
    arrays = arrays.copy()
    for i, _ in keys:
        arrays[i] = compat.key_data(arrays[i])
    return arrays


def with_keys(arrays: list[Array], keys: Keys) -> list[Array]:
    """The inverse of `without_keys`, also for traced arrays."""
    if keys:
        arrays = arrays.copy()
        for i, dtype in keys:
            arrays[i] = compat.wrap_key_data(arrays[i], dtype)
    return arrays


def pack(flat: Flat, states: PyTreeDef, signature: Signature, groups: PyTreeDef) -> Packed:
    """A traced result. `groups` is a prefix of its other outputs, with a leaf for each sharding."""
    kept, (recipe, added), rest = flat
    others, rest_tree = jax.tree.flatten(rest)
    label = Label(
        recipe,
        states,
        signature,
        rest_tree,
        kept_keys=keys_among(kept),
        added_keys=keys_among(added),
        rest_keys=keys_among(others),
    )
    return _data(kept), {label: _data(added)}, list(map(_data, groups.flatten_up_to(rest)))


def _data(tree: PyTree) -> list[Array]:
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def label_of(packed: Packed) -> Label:
    """What says how to unpack `packed`."""
    _, (label,), _ = packed
    return label


def unpack(packed: Packed) -> tuple[Outcome, list[Array] | None]:
    """The outcome of a call, and the leaves of its state unless that has grown."""
    kept, (label,), groups = packed
    if label.is_simple and len(groups) == 1:
        states, rest = label.states.unflatten(kept), label.rest.unflatten(groups[0])
        return Outcome(states, rest, label.recipe.places), kept
    states, leaves = unpack_states(packed)
    return Outcome(states, unpack_rest(packed), label.recipe.places), leaves


def unpack_states(packed: Packed) -> tuple[tuple[PyTree, ...], list[Array] | None]:
    """The next states, and their leaves unless they have grown."""
    kept, labelled, _ = packed
    ((label, added),) = labelled.items()
    kept = with_keys(kept, label.kept_keys)
    added = with_keys(added, label.added_keys)
    states = body.unflatten(label.states, (kept, (label.recipe, added), None)).states
    if label.recipe.tree is not None:
        return states, None
    return states, kept


def unpack_rest(packed: Packed) -> PyTree:
    """The result, with `None` in place of the states."""
    _, (label,), groups = packed
    if label.is_simple and len(groups) == 1:
        return label.rest.unflatten(groups[0])
    others = with_keys(list(itertools.chain.from_iterable(groups)), label.rest_keys)
    rest = label.rest.unflatten(others)
    if label.recipe.boxed:
        return boxes.unbox_statics(rest)
    return rest

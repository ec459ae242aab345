"""Which states steps have returned and consumed.

It spares a state that a step just returned a second inspection, and lets the error for a stale
state name the step that consumed it. No result depends on it.
"""

import collections
import dataclasses
import functools
import operator
import weakref
from typing import Any

import jax
from jax import Array
from jax.tree_util import keystr

from stateops._core.arrays import is_deleted
from stateops._core.types import PyTree
from stateops._steps.preparation import Signature


@dataclasses.dataclass(slots=True)
class Entry:
    """The leaves of one state."""

    # Weak references would take a fifth of a call, so a small leaf is kept until the entry goes.
    small: list[Array]
    watched: list[weakref.ref[Array]]
    signature: Signature | None
    consumer: str | None = None

    def holds(self, leaf: Array) -> bool:
        """Whether `leaf` is one of them."""
        return any(x is leaf for x in (*self.small, *map(operator.call, self.watched)))


# An entry lasts as long as its first leaf, by whose id it is found. The last few consumed ones stay
# anyway, for when just a part of a state was kept. Every operation on these is atomic, so threads
# need no lock.
_entries: dict[int, Entry] = {}
_recent: collections.deque[Entry] = collections.deque(maxlen=4)


def record(leaves: list[Array], signature: Signature | None = None) -> Entry:
    """Enters a state. With a `signature`, it is one that a step has just returned."""
    if not leaves:
        return Entry([], [], signature)
    small, large = signature.by_size(leaves) if signature else ([], leaves[1:])
    key = id(leaves[0])
    first = weakref.ref(leaves[0], functools.partial(_entries.pop, key))
    entry = _entries[key] = Entry(small, [first, *map(weakref.ref, large)], signature)
    return entry


def find(leaves: list[Any]) -> Entry | None:
    """The entry of `leaves`, if they are exactly what a step returned and none has consumed."""
    entry = _entries.get(id(leaves[0])) if leaves else None
    if not entry or not entry.signature or len(entry.signature.shapes) != len(leaves):
        return None
    small, large = entry.signature.by_size(leaves)
    same = all(map(operator.is_, entry.small, small))
    return (
        entry
        if same and all(map(operator.is_, map(operator.call, entry.watched[1:]), large))
        else None
    )


def consume(entry: Entry, step: str) -> None:
    """Notes that `step` has consumed the state."""
    entry.signature, entry.consumer = None, step
    _recent.append(entry)


def refuse_stale(step: str, name: str, tree: PyTree) -> None:
    """Refuses a deleted array, naming it and the step that consumed it."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_deleted(leaf):
            consumers = (
                f"step {entry.consumer} consumed it"
                for entry in (*reversed(_recent.copy()), *_entries.copy().values())
                if entry.consumer and entry.holds(leaf)
            )
            cause = next(consumers, "an earlier call consumed or deleted it")
            raise RuntimeError(
                f"Step {step} got a stale {name}{keystr(path)}: {cause}. Carry on from the state "
                "that call returned, as in `state, out = step(state)`. To use a value twice, copy "
                "it first with jax.tree.map(jnp.copy, state)."
            )

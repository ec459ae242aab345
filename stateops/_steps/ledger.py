"""Which states steps have returned and consumed, by weak reference.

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


@dataclasses.dataclass(slots=True)
class Entry:
    """The leaves of one state."""

    leaves: list[weakref.ref[Array]]
    signature: Any
    consumer: str | None = None


# An entry lasts as long as its first leaf, by whose id it is found: watching every leaf would slow
# each call. The last few consumed ones stay anyway, for when just a part of a state was kept.
# Every operation on these is atomic, so threads need no lock.
_entries: dict[int, Entry] = {}
_recent: collections.deque[Entry] = collections.deque(maxlen=4)


def record(leaves: list[Array], signature: Any = None) -> Entry:
    """Enters a state. With a `signature`, it is one that a step has just returned."""
    entry = Entry(list(map(weakref.ref, leaves)), signature)
    if leaves:
        key = id(leaves[0])
        entry.leaves[0] = weakref.ref(leaves[0], functools.partial(_entries.pop, key))
        _entries[key] = entry
    return entry


def find(leaves: list[Any]) -> Entry | None:
    """The entry of `leaves`, if they are exactly what a step returned and none has consumed."""
    entry = _entries.get(id(leaves[0])) if leaves else None
    if entry is None or entry.signature is None or len(entry.leaves) != len(leaves):
        return None
    return entry if all(map(operator.is_, map(operator.call, entry.leaves), leaves)) else None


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
                if entry.consumer and any(ref() is leaf for ref in entry.leaves)
            )
            cause = next(consumers, "an earlier call consumed or deleted it")
            raise RuntimeError(
                f"Step {step} got a stale {name}{keystr(path)}: {cause}. Carry on from the state "
                "that call returned, as in `state, out = step(state)`. To use a value twice, copy "
                "it first with jax.tree.map(jnp.copy, state)."
            )

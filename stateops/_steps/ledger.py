"""Which states steps have returned and consumed, and what each consumed one became.

It spares a state that a step just returned a second inspection, names the step that consumed a
stale state, and keeps that step's result for `recover`.
"""

import collections
import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from stateops._core.arrays import is_deleted
from stateops._core.types import PyTree
from stateops._steps.packed import Packed
from stateops._steps.signature import Signature

Reference = Callable[[], object]  # gives a leaf, or `None` once that is gone


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False)
class Entry:
    """The leaves of one state. It lasts as long as one of them, by whose id it is found.

    Attributes:
        signature: That of a state which a step has returned, while the entry vouches for it.
        consumer: What messages call the step that it was last given to.
        tree: The structure of that step's states, which these are the leaves of.
        results: What that step's program returned, once it has. They are kept, because an interrupt
            may keep them from the caller, until they are consumed in turn or this entry goes.
        origin: The entry whose `results` these leaves are.
    """

    # Weak references would take a tenth of a call, so a small leaf is kept with the entry.
    small: list[Array]
    watched: list[Reference]
    is_watched: Sequence[bool]  # for each leaf
    signature: Signature | None = None
    origin: "weakref.ref[Entry] | None" = None
    consumer: str | None = None
    tree: PyTreeDef | None = None
    results: Sequence[Packed] = ()

    def leaves(self) -> list[object]:
        """The leaves in order, with `None` for one that is gone."""
        small, watched = iter(self.small), map(operator.call, self.watched)
        return [next(watched) if flag else next(small) for flag in self.is_watched]


_MOST_INSPECTED = 64  # each new one looks at all of these, so that cost must be bounded
_MOST_RECENT = 4  # each keeps a weak reference for every large leaf

# Every operation on these is atomic, so threads need no lock.
_entries: dict[int, Entry] = {}
_inspected: collections.deque[weakref.ref[Entry]] = collections.deque(maxlen=_MOST_INSPECTED)
# The last few consumers stay known anyway, for when just a part of a state was kept.
_recent: collections.deque[tuple[str | None, list[Reference]]]
_recent = collections.deque(maxlen=_MOST_RECENT)


def record(
    leaves: list[Array], signature: Signature, origin: weakref.ref[Entry] | None = None
) -> None:
    """Enters a state that a step has returned."""
    key = id(leaves[0])
    watched: list[Reference] = [weakref.ref(leaves[0], functools.partial(_entries.pop, key))]
    if signature.has_large:
        small = list(itertools.compress(leaves, signature.small))
        watched += map(weakref.ref, itertools.compress(leaves, signature.large))
    else:
        small = leaves[1:]
    _entries[key] = Entry(small, watched, signature.watched, signature, origin)


def record_consumed(leaves: list[object]) -> Entry:
    """Enters any other state, once a step has run on it."""
    watched: list[Reference] = [
        weakref.ref(x) if isinstance(x, Array) else _nothing for x in leaves
    ]
    entry = Entry([], watched, [True] * len(leaves))
    first = next((i for i, x in enumerate(leaves) if is_deleted(x)), None)
    if first is not None:
        key = id(leaves[first])
        watched[first] = weakref.ref(leaves[first], functools.partial(_entries.pop, key))
        _entries[key] = entry
    # Results that share a leaf with the next would otherwise keep each other alive in a chain.
    for earlier in map(operator.call, _inspected.copy()):
        if earlier and earlier.results:
            kept, _, _ = earlier.results[0]
            if any(x.is_deleted() for x in kept):
                earlier.results = ()
    _inspected.append(weakref.ref(entry))
    return entry


def _nothing() -> None:
    return None


def find(leaves: list[Array]) -> Entry | None:
    """The entry of `leaves`, if they are exactly what a step returned and none has consumed."""
    if not leaves:
        return None
    entry = _entries.get(id(leaves[0]))
    if entry is None or entry.results:
        return None
    signature = entry.signature
    if signature is None or len(signature.small) != len(leaves) or leaves[0].is_deleted():
        return None
    if not signature.has_large:  # so the entry has every leaf but the first
        if all(map(operator.is_, reversed(entry.small), reversed(leaves))):
            return entry
        return None
    small = itertools.compress(leaves, signature.small)
    if not all(map(operator.is_, entry.small, small)):
        return None
    large = itertools.compress(leaves, signature.large)
    if not all(map(operator.is_, map(operator.call, entry.watched[1:]), large)):
        return None
    return entry


def forget(leaves: list[Array]) -> Signature | None:
    """Drops every reference to `leaves`, and returns what `record` needs to enter them again."""
    entry = find(leaves)
    if entry is None:
        return None
    _entries.pop(id(leaves[0]), None)
    if entry.origin and (origin := entry.origin()):
        origin.signature, origin.results = None, ()
    return entry.signature


def note_consumed(entry: Entry, others: Sequence[Array] = ()) -> None:
    """Tidies up after the step named by `entry.consumer`.

    `others` are small leaves for which it should be named, even if they outlive the entry.
    """
    entry.signature = None
    if entry.origin and (origin := entry.origin()):
        origin.signature, origin.results = None, ()
    watched = entry.watched
    if others:
        watched = watched.copy()
        watched += map(weakref.ref, others)
    _recent.append((entry.consumer, watched))


def consumed_with(leaf: object) -> Entry | None:
    """The entry of the state that held the deleted `leaf` when a step was given it."""
    entries = (_entries.get(id(leaf)), *reversed(_entries.copy().values()))
    for entry in entries:
        if entry and entry.consumer and any(x is leaf for x in entry.leaves()):
            return entry
    return None


def _consumer_of(leaf: object) -> str | None:
    for consumer, watched in reversed(_recent.copy()):
        if any(reference() is leaf for reference in watched):
            return consumer
    entry = consumed_with(leaf)
    if entry is None:
        return None
    return entry.consumer


def refuse_stale(step: str, name: str, tree: PyTree) -> None:
    """Refuses a deleted array, naming it and the step that consumed it."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_deleted(leaf):
            consumer = _consumer_of(leaf)
            if consumer:
                cause = f"step {consumer} consumed"
            else:
                cause = "an earlier call consumed or deleted"
            raise RuntimeError(
                f"Step {step} got a stale {name}{keystr(path)}: {cause} it. Carry on from the "
                "state that call returned, as in `state, out = step(state)`. If an interrupt kept "
                "that from you, `state = stateops.recover(state)` gets it. To use a value twice, "
                "copy it first with jax.tree.map(jnp.copy, state)."
            )

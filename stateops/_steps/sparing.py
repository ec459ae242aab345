"""Sparing the arrays of a state that someone besides its owner holds, by their reference counts."""

import itertools
import operator
import sys
from collections.abc import Iterator

from jax import Array

from stateops._core import compat
from stateops._core.arrays import is_deleted
from stateops._core.ownership import fresh
from stateops._steps import ledger
from stateops._steps.signature import keys_among

# What `map(sys.getrefcount, items)` gives for an item that only the list holds.
_LISTED = next(map(sys.getrefcount, [object()]))
_LISTED_AND_OWNED = _LISTED + 1


def have_references(leaves: list[Array], references: int) -> Iterator[bool]:
    """Yields whether `leaves` have that many references in all, besides those of the list.

    It counts only when it is advanced, and in C.
    """
    totals = map(sum, [map(sys.getrefcount, leaves)])
    return map(operator.eq, totals, [references + _LISTED * len(leaves)])


def copies_of_held(leaves: list[object]) -> dict[int, Array]:
    """A copy, by its id, of each array that is held by more than one owner and the list `leaves`.

    It empties that list. The owner must put the copies in its state.
    """
    arrays = list({id(x): x for x in leaves if isinstance(x, Array)}.values())
    leaves.clear()
    signature = ledger.forget(arrays)
    held = [count > _LISTED_AND_OWNED for count in map(sys.getrefcount, arrays)]
    keys = [i for i, _ in (signature.keys if signature else keys_among(arrays))]
    data = [compat.key_data(arrays[i]) for i in keys]
    for i, count in zip(keys, map(sys.getrefcount, data), strict=True):
        if count > _LISTED_AND_OWNED:
            held[i] = True
    copies = {id(x): fresh(x) for x in itertools.compress(arrays, held) if not is_deleted(x)}
    if signature is not None:  # a copy is placed as its original is
        ledger.record([copies.get(id(x), x) for x in arrays], signature)
    return copies

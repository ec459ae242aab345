"""Finding the entries of an index that name the same place."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.checks import Indices, are_known
from stateops._core.unchecked import unchecked_indices

_COMPARE_ALL = 64  # up to this many entries, comparing every pair is faster than sorting


def last_entries(coordinates: Sequence[Indices], sizes: Sequence[int]) -> Indices:
    """For each entry, the position of the last one with the same coordinates.

    Args:
        coordinates: For each axis, an int32 vector with an entry for each place.
        sizes: For each axis, a number that all its coordinates are below. None is negative.
    """
    xp = np if are_known(*coordinates) else jnp
    keys = xp.stack(coordinates)
    count = keys.shape[1]
    entries = xp.arange(count, dtype=np.int32)
    if count <= _COMPARE_ALL:
        same = (keys[:, :, None] == keys[:, None, :]).all(0)
        return xp.where(same, entries[None, :], 0).max(1, initial=0)
    entry_bits = (count - 1).bit_length()
    if xp is jnp and (math.prod(sizes) << entry_bits) <= 2**32:
        # XLA's CPU back end sorts one vector several times faster than keys with values. So each
        # number holds a place, and the position of its entry in the low bits.
        places = jnp.zeros(count, np.uint32)
        for size, coordinate in zip(sizes, coordinates, strict=True):
            places = places * np.uint32(size) + coordinate.astype(np.uint32)
        packed = lax.sort((places << entry_bits) | entries.astype(np.uint32), is_stable=False)
        order = (packed & (2**entry_bits - 1)).astype(np.int32)
        ordered = packed[None] >> entry_bits
    else:
        order = xp.lexsort(keys).astype(np.int32)  # stable, so equal keys stay in order
        ordered = keys[:, order]
    is_last = xp.append((ordered[:, 1:] != ordered[:, :-1]).any(0), True)
    ends = xp.minimum.accumulate(xp.where(is_last, entries, count)[::-1])[::-1]
    if xp is np:
        return order[ends][np.argsort(order)]
    return _unsorted(order[ends], order)


@unchecked_indices
def _unsorted(values: Array, order: Array) -> Array:
    return jnp.zeros_like(order).at[order].set(values, unique_indices=True)

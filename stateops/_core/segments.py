"""The segments of a ragged copy: reading them from the user, checking them, and clipping them."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core.arrays import describe, has_tracer
from stateops._core.checks import Indices, Rule, Violation
from stateops._core.indices import MAX_INDEX, read_integers, saturate
from stateops._core.types import ArrayInput, Shaped

# The number of rows in the source and in the destination.
Rows = tuple[int, int]


class Segments(NamedTuple):
    """Three integer arrays of shape `[*batch, segments]`.

    The arrays that they index have shape `[*batch, rows, *inner]`, with size 1 on any batch axis
    along which an array is shared.
    """

    n: Indices
    source_offset: Indices
    destination_offset: Indices

    @property
    def axis(self) -> int:
        """The row axis of the arrays."""
        return self.n.ndim - 1

    def reversed(self) -> "Segments":
        """The segments that copy the same rows back."""
        return Segments(self.n, self.destination_offset, self.source_offset)


def read_segments(*vectors: ArrayInput) -> Segments:
    """The user's three vectors, with one length. Those whose values are known are in NumPy."""
    result = []
    for name, vector in zip(Segments._fields, vectors, strict=True):
        if isinstance(vector, list | tuple) and has_tracer(vector):
            # Convert item by item: converting the whole list would wrap large Python integers.
            vector = jnp.concatenate([saturate(_read_vector(name, item)) for item in vector])
        result.append(_read_vector(name, vector))
    if len({len(vector) for vector in result}) > 1:
        pairs = zip(Segments._fields, result, strict=True)
        got = ", ".join(f"{len(vector)} in {name}" for name, vector in pairs)
        raise ValueError(f"The three index vectors need one entry for each segment; got {got}.")
    return Segments(*result)


def _read_vector(name: str, value: ArrayInput) -> Indices:
    vector = read_integers(value, name)
    require_fixed_shape(vector, name)
    if vector.ndim > 1:
        raise ValueError(f"{name} must be a vector or a scalar; got shape {vector.shape}.")
    if not vector.size:
        return np.zeros(0, np.int32)
    return vector.reshape(-1)


def require_fixed_shape(x: Shaped, name: str) -> None:
    """Refuses the symbolic shapes of `jax.export`: the kernels are chosen and tiled by size."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ValueError(
            f"sequence_slice needs fixed shapes, but {name} is {describe(x)}. Export it for the "
            "largest size: the lengths are run-time values, and a segment may be empty."
        )


def clip(xp: ModuleType, rows: Rows, *vectors: Indices) -> Segments:
    """Int32 segments, cut down to the rows within both arrays. `xp` is `numpy` or `jax.numpy`."""
    n, read, at = map(saturate, vectors)
    source_rows, destination_rows = rows
    not_negative = (read >= 0) & (at >= 0)
    read = xp.clip(read, 0, source_rows)
    at = xp.clip(at, 0, destination_rows)
    room = xp.minimum(source_rows - read, destination_rows - at)
    return Segments(xp.where(not_negative, xp.clip(n, 0, room), 0), read, at)


def segment_rule(rows: Rows) -> Rule:
    """The rule that every segment lies within both arrays, and that no row is written twice."""
    return Rule(_violations, (rows,))


def _violations(
    xp: ModuleType, rows: Rows, n: Indices, read: Indices, at: Indices
) -> Iterator[Violation]:
    valid = clip(xp, rows, n, read, at)
    yield Violation(
        valid.n != saturate(n),
        "sequence_slice: segment {i} (n={n}, source_offset={read}, destination_offset={at}) is out "
        f"of range: the source has {rows[0]} rows and the destination {rows[1]}, and nothing may "
        'be negative. Correct it, or pass mode="drop" to leave such rows out.',
        {"n": n, "read": read, "at": at},
    )
    # After sorting by offset, with empty segments last, any overlap shows between neighbours.
    order = xp.argsort(xp.where(valid.n > 0, valid.destination_offset, MAX_INDEX), stable=True)
    n, at = valid.n[order], valid.destination_offset[order]
    yield Violation(
        (n[1:] > 0) & (at[1:] < (at + n)[:-1]),
        "sequence_slice: segments {first} and {second} overlap: both write destination row {row}. "
        "Each row may be written once.",
        {"first": order[:-1], "second": order[1:], "row": at[1:]},
    )


def end_to_end(n: Array, rows: int) -> tuple[Array, Array]:
    """The lengths and offsets of runs of `n` that lie end to end, cut off after `rows`."""
    n = jnp.clip(n, 0, rows)
    starts = jnp.minimum(jnp.cumsum(n) - n, rows)
    return jnp.minimum(n, rows - starts), starts

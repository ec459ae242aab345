"""What every implementation of the ragged copy is given."""

import math
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

MAX_INDEX = 2**31 - 1

Action = Literal["copy", "add", "zero"]


class Segments(NamedTuple):
    """Three int32 arrays of shape `[*batch, segments]`.

    The arrays they index have shape `[*batch, rows, *inner]`, with 1 for a batch axis along which
    an array is shared. A kernel may rely on every segment lying within both arrays.
    """

    n: Array
    source_offset: Array
    destination_offset: Array

    @property
    def axis(self) -> int:
        """The row axis of the arrays."""
        return self.n.ndim - 1

    def reversed(self) -> "Segments":
        """The segments that copy the same rows back."""
        return Segments(self.n, self.destination_offset, self.source_offset)


class Kernel(Protocol):
    """One implementation of the ragged copy."""

    def __call__(
        self, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        """Returns `destination` with the segments' rows updated.

        `"copy"` writes the rows of `source`. `"add"` adds them, in the dtype of `destination`, and
        may hit a row many times. `"zero"` writes zeros, but not until `source` is computed.
        """


def like(x: Array) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output. Inside `shard_map`, Pallas needs its manual axes too."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def never(x: Array) -> Array:
    """False for every element of `x`, by a test that XLA can't fold.

    XLA copies a whole buffer unless it knows that a read of it comes before the write. Making the
    write depend on this test of what was read tells it so.
    """
    return (x.real < 0) & (x.real > 0)


def flat(source: Array, destination: Array, segments: Segments) -> Segments:
    """The segments of the whole batch as vectors, for arrays whose batch is folded into rows."""

    def fold(offset: Array, x: Array) -> Array:
        batch, rows = x.shape[: segments.axis], x.shape[segments.axis]
        first = jnp.arange(math.prod(batch), dtype=jnp.int32) * rows
        return (offset + first.reshape(*batch, 1)).ravel()

    n, reads, writes = segments
    return Segments(n.ravel(), fold(reads, source), fold(writes, destination))

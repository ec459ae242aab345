"""What every implementation of the ragged copy is given."""

import math
from typing import Literal, NamedTuple, Protocol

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
        may hit a row many times. `"zero"` writes zeros, and uses only the shape of `source`.
        """


def total_rows(shape: tuple[int, ...], axis: int) -> int:
    """The rows of an array over its whole batch."""
    return math.prod(shape[: axis + 1])


def fold(offset: Array, x: Array) -> Array:
    """Turns offsets into each batch element of `x` into flat offsets into all of its rows."""
    axis = offset.ndim - 1
    first = jnp.arange(math.prod(x.shape[:axis]), dtype=jnp.int32) * x.shape[axis]
    return (offset + first.reshape(*x.shape[:axis], 1)).ravel()

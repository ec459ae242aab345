"""How the GPU kernels divide the work: by rows, however uneven the segments are."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.segments import Segments
from stateops._ops.ragged_copy.backend import flat

# Enough to keep eight blocks on each multiprocessor of an H100.
BLOCKS = 132 * 8


def numbered(source: Array, destination: Array, segments: Segments, parts: int = 1) -> list[Array]:
    """Numbers the rows to move, each split into `parts`, in the order of the segments.

    Returns, for each segment, the number at which it ends, and what to add to a number in it to
    get the source row and the destination row.
    """
    n, reads, writes = (x * parts for x in flat(source, destination, segments))
    ends = jnp.cumsum(n, dtype=np.int32)
    return [ends, reads - (ends - n), writes - (ends - n)]


def find_segment(ends: Array, number: Array) -> Array:
    """Inside a kernel, the segment of each row `number`, by binary search of the ref `ends`."""
    count = ends.shape[0]
    steps = (count - 1).bit_length()

    def halve(step: Array, found: Array) -> Array:
        probe = jnp.minimum(found + (np.int32(1 << steps >> 1) >> step), count - 1)
        return jnp.where(ends[jnp.maximum(probe - 1, 0)] <= number, probe, found)

    first = jnp.zeros(number.shape, np.int32)
    return lax.fori_loop(np.int32(0), np.int32(steps), halve, first) if steps else first

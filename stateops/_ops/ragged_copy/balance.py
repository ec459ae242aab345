"""How the GPU kernels divide the work: evenly, however uneven the segments are."""

import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax

# Enough to keep eight blocks on each multiprocessor of an H100.
BLOCKS = 132 * 8


def find_segment(ends: Ref, number: Array) -> Array:
    """Inside a kernel, the segment of each `number`, by binary search of the ref `ends`."""
    count = ends.shape[0]
    steps = (count - 1).bit_length()

    def halve(step: Array, found: Array) -> Array:
        probe = jnp.minimum(found + (np.int32(2 ** (steps - 1)) >> step), count - 1)
        return jnp.where(ends[jnp.maximum(probe - 1, 0)] <= number, probe, found)

    first = jnp.zeros(number.shape, np.int32)
    if not steps:
        return first
    return lax.fori_loop(np.int32(0), np.int32(steps), halve, first)

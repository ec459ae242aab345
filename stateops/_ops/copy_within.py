"""A ragged copy from an array to itself."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.indices import MAX_INDEX
from stateops._core.tracing import mesh_of, vary_like
from stateops._core.unchecked import unchecked_indices
from stateops._dispatch.target import Target, target_of
from stateops._ops.rows import copy_rows, row_sharding, zero_rows

# This much is read at a time. XLA would hand the clearing of a larger buffer to other threads.
_CHUNK_BYTES = 64 << 10


class _Progress(NamedTuple):
    """What the loop over chunks carries."""

    done: Array | np.int32  # the rows of each segment that have moved
    buffer: Array
    chunk: Array


def in_chunks(x: Array) -> bool:
    """Whether a copy within `x` can loop over the rows that move. On a GPU, the host would wait."""
    plain = not mesh_of(jax.typeof(x)).explicit_axes and math.prod(x.shape[:-1]) < MAX_INDEX
    return plain and target_of(x) == Target("cpu")


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def copy_within(x: Array, n: Array, reads: Array, writes: Array, most: int) -> Array:
    """Copies segments of up to `most` rows. A read and a write are disjoint or start together."""
    if x.ndim > 1 and x.shape[-1] == 1:  # XLA may copy to "transpose" that axis
        return copy_within(x.reshape(x.shape[:-1]), n, reads, writes, most).reshape(x.shape)
    size = most
    if in_chunks(x):
        size = int(np.clip(_CHUNK_BYTES * len(x) // (len(n) * x.nbytes), 1, most))
    inside = np.arange(len(n), dtype=np.int32) * size

    def move(progress: _Progress) -> _Progress:
        done, buffer, chunk = progress
        count = jnp.minimum(n - done, size)
        rows = buffer.reshape(x.shape)
        chunk = copy_rows(rows, chunk, count, reads + done, inside)
        rows = copy_rows(chunk, rows, count, inside, writes + done)
        return _Progress(done + size, rows.reshape(buffer.shape), chunk)

    def start(buffer: Array) -> _Progress:
        chunk = zero_rows(len(n) * size, x)
        operands = x, n, reads, writes
        return _Progress(np.int32(0), vary_like(buffer, *operands), vary_like(chunk, *operands))

    if size == most:
        return move(start(x)).buffer
    # A loop carries `x` flat. XLA copies a matrix that is then reshaped to have an axis of 1.
    first = start(x.ravel())
    longest = n.max()
    last = lax.while_loop(lambda progress: progress.done < longest, move, first)
    return last.buffer.reshape(x.shape)


@copy_within.defjvp
def _copy_within_jvp(
    most: int, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    x, n, reads, writes = primals
    tangent = tangents[0]
    if tangent.dtype != jax.dtypes.float0:
        origin = _origins(len(x), n, reads, writes, most)
        sharding = row_sharding(1, x)
        tangent = jnp.asarray(tangent).at[origin].get(mode="clip", out_sharding=sharding)
    return copy_within(x, n, reads, writes, most), tangent


@unchecked_indices
def _origins(rows: int, n: Array, reads: Array, writes: Array, most: int) -> Array:
    """For each of `rows` rows, the row whose value it has after the copy."""
    step = np.arange(most, dtype=np.int32)[None]
    at = jnp.where(step < n[:, None], writes[:, None] + step, rows)
    return jnp.arange(rows, dtype=np.int32).at[at].set(reads[:, None] + step, mode="drop")

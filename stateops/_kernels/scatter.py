"""The ragged copy as a gather and a scatter of rows, in a few large chunks.

Batch axes stay axes, so that XLA can partition the work along any sharding.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._kernels.segments import Action, Segments

# No static bound on the rows moved is cheap, so loops take chunks of falling size until done.
_CHUNK_BYTES = (16 << 20, 1 << 20, 64 << 10)


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Numbers the rows to move, and moves them a chunk at a time. See `Kernel`."""
    axis = segments.axis
    ends = jnp.cumsum(segments.n, axis=axis, dtype=np.int32)
    total = ends[..., -1].max()

    def turn(carry: tuple[Array, Array], chunk: int) -> tuple[Array, Array]:
        done, buffer = carry
        locate = functools.partial(_locate, done + jnp.arange(chunk, dtype=np.int32))
        for _ in range(axis):
            locate = jax.vmap(locate)
        reads, writes, valid = locate(ends, segments)
        if action == "zero":
            rows = jnp.zeros(reads.shape + buffer.shape[axis + 1 :], buffer.dtype)
        else:
            rows = _gather(source, jnp.where(valid, reads, 0)).astype(buffer.dtype)
        writes = jnp.where(valid, writes, buffer.shape[axis])
        return done + jnp.minimum(chunk, total - done), _scatter(
            buffer, writes, rows, action == "add"
        )

    chunks = _chunks(source, destination, segments)
    carry = jnp.int32(0), destination
    for chunk, smaller in zip(chunks, [*chunks[1:], 0], strict=True):
        # A part-filled chunk is worth it once the smaller one would need more than four turns.
        enough = min(4 * smaller, chunk - 1)
        carry = lax.while_loop(
            lambda carry, enough=enough: total - carry[0] > enough,  # type: ignore[misc]
            functools.partial(turn, chunk=chunk),
            carry,
        )
    return carry[1]


def _chunks(source: Array, destination: Array, segments: Segments) -> list[int]:
    """The chunk sizes in rows of each batch element, largest first."""
    *batch, count = segments.n.shape
    rows = source.shape[segments.axis], destination.shape[segments.axis]
    row_bytes = math.prod((*batch, *destination.shape[segments.axis + 1 :]))
    # A narrow row costs more in indices than in data.
    row_bytes = max(row_bytes * destination.dtype.itemsize, 16 * math.prod(batch))
    likely = max(min(rows), min(count, max(rows)))
    return sorted({min(likely, max(1, size // row_bytes)) for size in _CHUNK_BYTES}, reverse=True)


def _locate(numbers: Array, ends: Array, segments: Segments) -> tuple[Array, Array, Array]:
    """The source row and destination row of each numbered row, and whether there is such a row."""
    method = "compare_all" if len(ends) <= 32 else "scan"
    which = jnp.searchsorted(ends, numbers, side="right", method=method)
    n, read, at, end = (x.at[which].get(mode="clip") for x in (*segments, ends))
    step = numbers - (end - n)
    return read + step, at + step, (step >= 0) & (step < n)


def _by_batch(x: Array, axis: int) -> tuple[Array, tuple[int, ...]]:
    """`x` without the batch axes along which it is shared, and the batch axes that remain."""
    own = tuple(i for i in range(axis) if x.shape[i] != 1)
    return lax.squeeze(x, [i for i in range(axis) if i not in own]), own


def _gather(x: Array, index: Array) -> Array:
    inner = x.shape[index.ndim :]
    x, own = _by_batch(x, index.ndim - 1)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim, index.ndim + len(inner))),
        collapsed_slice_dims=(len(own),),
        start_index_map=(len(own),),
        operand_batching_dims=tuple(range(len(own))),
        start_indices_batching_dims=own,
    )
    sizes = (1,) * (len(own) + 1) + inner
    return lax.gather(x, index[..., None], numbers, sizes, mode="promise_in_bounds")


def _scatter(x: Array, index: Array, rows: Array, add: bool) -> Array:
    shape = x.shape
    x, own = _by_batch(x, index.ndim - 1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(index.ndim, rows.ndim)),
        inserted_window_dims=(len(own),),
        scatter_dims_to_operand_dims=(len(own),),
        operand_batching_dims=tuple(range(len(own))),
        scatter_indices_batching_dims=own,
    )
    scatter = lax.scatter_add if add else lax.scatter
    return scatter(x, index[..., None], rows, numbers, mode="drop").reshape(shape)

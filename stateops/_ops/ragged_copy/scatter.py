"""The ragged copy as a gather and a scatter of rows, in a few large chunks.

Batch axes stay axes, so that XLA can partition the work along any sharding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.ordering import opaque_false
from stateops._core.segments import Segments
from stateops._ops.ragged_copy.backend import Action, Backend
from stateops._ops.ragged_copy.case import Case

# The row count is dynamic, so loop over large chunks, then smaller ones.
_CHUNK_BYTES = (16 << 20, 1 << 20, 64 << 10)

_Fetch = Callable[[Array], Any]  # from source row numbers to what is written for them


class _Scatter(Backend):
    def obstacle(self, case: Case) -> None:
        return None

    def waits_for_source(self, case: Case) -> bool:
        return case.target.partitioned

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        kernel = write_partitioned if case.target.partitioned else write
        return kernel(source, destination, segments, action)


IMPLEMENTATION = _Scatter()


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Numbers the rows to move, and moves them a chunk at a time. See `Backend.kernel`."""
    fetch = functools.partial(_gather, source) if action != "zero" else lambda _: 0
    return _until_done(fetch, destination, segments, action, _chunks(source, destination, segments))


def write_partitioned(
    source: Array, destination: Array, segments: Segments, action: Action
) -> Array:
    """As `write`, with nothing in it that makes the shards of a batch or of a row communicate."""
    axis, chunks = segments.axis, _chunks(source, destination, segments)

    def fetch(index: Array) -> Array:
        if action == "zero":
            return opaque_false(lax.slice_in_dim(source, 0, 1, axis=axis))
        if action == "add":
            return _gather(source, index)
        # Or XLA would move the cast to bits out of the loop, and make it for the whole source.
        return _gather_bits(*lax.optimization_barrier((source, index)))

    if not axis:
        return _until_done(fetch, destination, segments, action, chunks)
    # A dynamic trip count would need a collective, so use the largest that can be needed.
    rows = source.shape[axis], destination.shape[axis]
    most = min(segments.n.shape[-1] * min(rows), rows[action != "add"])
    iterations, ends = -(-most // chunks[0]), _ends(segments)
    chunk = -(-most // iterations)

    def move_chunk(i: Array, buffer: Array) -> Array:
        return _move(fetch, buffer, segments, ends, action, i * chunk, chunk)

    return lax.fori_loop(0, iterations, move_chunk, destination, unroll=iterations == 1)


def _ends(segments: Segments) -> Array:
    return jnp.cumsum(segments.n, axis=segments.axis, dtype=np.int32)


def _until_done(
    fetch: _Fetch, destination: Array, segments: Segments, action: Action, chunks: list[int]
) -> Array:
    ends = _ends(segments)
    total = ends[..., -1].max()

    def move_chunk(carry: tuple[Array, Array], chunk: int) -> tuple[Array, Array]:
        done, buffer = carry
        buffer = _move(fetch, buffer, segments, ends, action, done, chunk)
        return done + jnp.minimum(chunk, total - done), buffer

    carry = jnp.int32(0), destination
    for chunk, smaller in zip(chunks, [*chunks[1:], 0], strict=True):
        # A part-filled chunk is worth it if the smaller one would need over four iterations.
        enough = min(4 * smaller, chunk - 1)
        carry = lax.while_loop(
            lambda carry, enough=enough: total - carry[0] > enough,  # type: ignore[misc]
            functools.partial(move_chunk, chunk=chunk),
            carry,
        )
    return carry[1]


def _move(
    fetch: _Fetch,
    buffer: Array,
    segments: Segments,
    ends: Array,
    action: Action,
    first: Array,
    chunk: int,
) -> Array:
    """Moves the rows numbered from `first`, `chunk` of them in each batch element."""
    axis = segments.axis
    locate = functools.partial(_locate, (first + jnp.arange(chunk)).astype(np.int32))
    for _ in range(axis):
        locate = jax.vmap(locate)
    reads, writes, valid = locate(ends, segments)
    rows = jnp.asarray(fetch(jnp.where(valid, reads, 0))).astype(buffer.dtype)
    rows = jnp.broadcast_to(rows, reads.shape + buffer.shape[axis + 1 :])
    return _scatter(buffer, jnp.where(valid, writes, buffer.shape[axis]), rows, action == "add")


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


def _gather_bits(x: Array, index: Array) -> Array:
    """XLA gathers across shards by a sum, which as floats would lose -0.0 and NaN payloads."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_gather_bits(x.real, index), _gather_bits(x.imag, index))
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize * 8 != jnp.finfo(x.dtype).bits:
        return _gather(x, index)
    bits = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_gather(bits, index), x.dtype)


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

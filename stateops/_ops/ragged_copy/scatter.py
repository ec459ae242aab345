"""The ragged copy as a gather and a scatter of rows, at once or in a few large chunks.

Batch axes stay axes, so that XLA can partition the work along any sharding.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.arrays import ceil_div
from stateops._core.segments import Segments
from stateops._ops.ragged_copy.backend import Action, Backend
from stateops._ops.ragged_copy.case import Case
from stateops._xla.ordering import after

# The row count is dynamic, so loop over large chunks, then smaller ones.
_CHUNK_BYTES = (16 << 20, 1 << 20, 64 << 10)

_Fetch = Callable[[Array], Array | int]  # from source row numbers to what is written for them


class _Scatter(Backend):
    def obstacle(self, case: Case) -> None:
        return None

    def waits_for_source(self, case: Case) -> bool:
        return case.target.partitioned

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        fixed = case.target.host_runs_control_flow
        if case.target.partitioned:
            return write_partitioned(source, destination, segments, action, fixed)
        if fixed:
            return write_at_once(source, destination, segments, action)
        return write(source, destination, segments, action)


IMPLEMENTATION = _Scatter()


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Numbers the rows to move, and moves them a chunk at a time. See `Backend.kernel`."""
    chunks = _chunks(source, destination, segments)
    return _until_done(_fetch(source, action), destination, segments, action, chunks)


def write_at_once(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """As `write`, with no loop: one scatter of the most rows that can move, which skips the rest.

    A GPU fuses the gather into it, and touches only the rows that do move.
    """
    axis, fetch = segments.axis, _fetch(source, action)
    longest = min(source.shape[axis], destination.shape[axis])
    bounded, most = _bounded(source, destination, segments, action)
    if most < segments.n.shape[-1] * longest:
        rows = _number(bounded, _ends(bounded), np.int32(0), most, unroll=True)
    else:
        n, read, at = (x[..., None] for x in segments)
        step = lax.broadcasted_iota(np.int32, (*segments.n.shape, longest), axis + 1)
        rows = [x.reshape(*x.shape[:axis], -1) for x in (read + step, at + step, step < n)]
    return _move(fetch, destination, rows, action, unique=action != "add")


def write_partitioned(
    source: Array, destination: Array, segments: Segments, action: Action, fixed: bool
) -> Array:
    """As `write`, with nothing in it that makes the shards of a batch or of a row communicate.

    With `fixed`, the trip count of its loop is static.
    """
    axis, chunks = segments.axis, _chunks(source, destination, segments)

    def fetch(index: Array) -> Array:
        if action == "zero":
            first = lax.slice_in_dim(source, 0, 1, axis=axis)
            return after(first, jnp.zeros(first.shape, bool), batch_axes=first.ndim)
        if action == "add":
            return _gather(source, index)
        # Or XLA would move the cast to bits out of the loop, and make it for the whole source.
        return _gather_bits(*lax.optimization_barrier((source, index)))

    if not axis and not fixed:
        return _until_done(fetch, destination, segments, action, chunks)
    # A dynamic trip count would need a collective, so use the largest that can be needed.
    segments, most = _bounded(source, destination, segments, action)
    ends = _ends(segments)
    iterations = ceil_div(most, chunks[0])
    chunk = ceil_div(most, iterations)

    def move_chunk(i: Array, buffer: Array) -> Array:
        return _move(fetch, buffer, _number(segments, ends, i * chunk, chunk, fixed), action)

    return lax.fori_loop(0, iterations, move_chunk, destination, unroll=iterations == 1)


def _fetch(source: Array, action: Action) -> _Fetch:
    if action == "zero":
        return lambda _: 0
    return functools.partial(_gather, source)


def _bounded(
    source: Array, destination: Array, segments: Segments, action: Action
) -> tuple[Segments, int]:
    """The segments, and the most rows that they move in each batch element."""
    rows = source.shape[segments.axis], destination.shape[segments.axis]
    most = segments.n.shape[-1] * min(rows)
    written = rows[0] if action == "add" else rows[1]  # in the forward pass
    if most <= written:
        return segments, most
    # Overlapping writes would use up the rows that are counted for the other segments.
    if action == "add":
        return _disjoint(segments.reversed()).reversed(), written
    return _disjoint(segments), written


def _disjoint(segments: Segments) -> Segments:
    """The segments in the order of their writes, without the rows that an earlier one writes."""
    n, read, at = segments
    at, n, read = lax.sort((at, n, read), is_stable=False)
    reach = lax.cummax(at + n, segments.axis)
    reach_before = jnp.pad(reach[..., :-1], [(0, 0)] * segments.axis + [(1, 0)])
    skipped = jnp.clip(reach_before - at, 0, n)
    return Segments(n - skipped, read + skipped, at + skipped)


def _ends(segments: Segments) -> Array:
    return jnp.cumsum(segments.n, axis=segments.axis, dtype=np.int32)


def _until_done(
    fetch: _Fetch, destination: Array, segments: Segments, action: Action, chunks: list[int]
) -> Array:
    ends = _ends(segments)
    total = ends[..., -1].max()

    def move_chunk(carry: tuple[Array, Array], chunk: int) -> tuple[Array, Array]:
        done, buffer = carry
        buffer = _move(fetch, buffer, _number(segments, ends, done, chunk), action)
        return done + jnp.minimum(chunk, total - done), buffer

    def has_more_than(rows: int, carry: tuple[Array, Array]) -> Array:
        done, _ = carry
        return total - done > rows

    carry = jnp.int32(0), destination
    for chunk, smaller in zip(chunks, [*chunks[1:], 0], strict=True):
        # A part-filled chunk is worth it if the smaller one would need over four iterations.
        enough = min(4 * smaller, chunk - 1)
        goes_on = functools.partial(has_more_than, enough)
        carry = lax.while_loop(goes_on, functools.partial(move_chunk, chunk=chunk), carry)
    return carry[1]


def _number(
    segments: Segments, ends: Array, first: Array | np.int32 | int, count: int, unroll: bool = False
) -> list[Array]:
    """`_locate` for the rows numbered from `first`, `count` of them in each batch element."""
    locate = functools.partial(_locate, unroll, (first + jnp.arange(count)).astype(np.int32))
    for _ in range(segments.axis):
        locate = jax.vmap(locate)
    return locate(ends, segments)


def _move(
    fetch: _Fetch, buffer: Array, located: list[Array], action: Action, unique: bool = False
) -> Array:
    """Moves the rows that `_locate` found. A GPU stores `unique` ones without atomics."""
    reads, writes, valid = located
    axis = reads.ndim - 1
    rows = jnp.asarray(fetch(jnp.where(valid, reads, 0))).astype(buffer.dtype)
    rows = jnp.broadcast_to(rows, reads.shape + buffer.shape[axis + 1 :])
    outside = ~lax.broadcasted_iota(np.int32, reads.shape, axis) if unique else buffer.shape[axis]
    return _scatter(buffer, jnp.where(valid, writes, outside), rows, action == "add", unique)


def _chunks(source: Array, destination: Array, segments: Segments) -> list[int]:
    """The chunk sizes in rows of each batch element, largest first."""
    *batch, count = segments.n.shape
    rows = source.shape[segments.axis], destination.shape[segments.axis]
    row_bytes = math.prod((*batch, *destination.shape[segments.axis + 1 :]))
    # A narrow row costs more in indices than in data.
    row_bytes = max(row_bytes * destination.dtype.itemsize, 16 * math.prod(batch))
    likely = max(min(rows), min(count, max(rows)))
    return sorted({min(likely, max(1, size // row_bytes)) for size in _CHUNK_BYTES}, reverse=True)


def _locate(unroll: bool, numbers: Array, ends: Array, segments: Segments) -> list[Array]:
    """The source row and destination row of each numbered row, and whether there is such a row."""
    if len(ends) <= 32:
        method = "compare_all"
    elif unroll:
        method = "scan_unrolled"
    else:
        method = "scan"
    which = jnp.searchsorted(ends, numbers, side="right", method=method)
    n, read, at, end = (x.at[which].get(mode="clip") for x in (*segments, ends))
    step = numbers - (end - n)
    return [read + step, at + step, (step >= 0) & (step < n)]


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
    integers = bits.view(x, bits.unsigned(x.dtype))
    return bits.view(_gather(integers, index), x.dtype)


def _scatter(x: Array, index: Array, rows: Array, add: bool, unique: bool) -> Array:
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
    x = scatter(x, index[..., None], rows, numbers, unique_indices=unique, mode="drop")
    return x.reshape(shape)

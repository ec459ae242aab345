"""The ragged copy as a host callback that writes straight into XLA's buffer, on the CPU.

It serves the dtypes for which XLA's own operations convert the whole buffer to write one row.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from stateops._core.arrays import nbytes
from stateops._core.segments import Segments
from stateops._ops.ragged_copy import slices
from stateops._ops.ragged_copy.backend import (
    GATHERS_SHARDS,
    Action,
    HostBackend,
    flat,
    in_a_loop,
)
from stateops._ops.ragged_copy.case import Case
from stateops._xla.versions import cpu_converts

# Converting this much takes less time than calling back into Python.
_CHEAP_TO_CONVERT_BYTES = 32 << 10


class _Callback(HostBackend):
    def drawback(self, case: Case) -> str | None:
        if case.target.partitioned:
            return GATHERS_SHARDS
        if not cpu_converts(case.dtype):
            return f"XLA moves {case.dtype} as it is"
        if max(nbytes(case.source), nbytes(case.destination)) <= _CHEAP_TO_CONVERT_BYTES:
            return "the arrays are small enough to convert"
        return None

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        if case.target.exported:
            # Not an obstacle, which would fall back silently to a pass over the whole buffer.
            raise ValueError(
                f'A CPU would write {case.dtype} by "callback", a host callback, which can\'t be '
                'exported. Give sequence_slice implementation="slices", which may convert the '
                "whole buffer. For `at` or a buffer, store the rows in another dtype."
            )
        return write(source, destination, segments, action)


IMPLEMENTATION = _Callback()


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Moves each segment with one `memcpy`. See `Backend.kernel`."""
    bits = jax.dtypes.itemsize_bits((source if action == "add" else destination).dtype)
    if action == "add" and bits < 8:
        # NumPy can't read packed numbers. The sum's own dtype is wide, so XLA doesn't convert it.
        return slices.write(source, destination, segments, action)
    table = jnp.stack(flat(source, destination, segments))
    width = math.prod(destination.shape[segments.axis + 1 :])
    run = functools.partial(_RUN[action], width if action == "add" else width * bits // 8)
    like = jax.ShapeDtypeStruct(destination.shape, destination.dtype)
    call = buffer_callback(run, like, input_output_aliases={0: 0})
    operands = (table,) if action == "zero" else (table, source)
    return in_a_loop(lambda x: call(x, *operands), destination)


def _spans(table: Buffer, row: int) -> Iterator[tuple[int, ...]]:
    """The start and stop of each segment in the source and then in the destination."""
    n, reads, writes = np.asarray(table).astype(np.int64) * row
    return zip(*(x.tolist() for x in (reads, reads + n, writes, writes + n)), strict=True)


def _bytes(buffer: Buffer) -> np.ndarray:
    # XLA packs sub-byte numbers, though the array that it shows claims a byte for each. Only the
    # front of this view is then real memory, and spans counted in packed bytes stay within it.
    return np.asarray(buffer).reshape(-1).view(np.uint8)


def _copy(
    row_bytes: int,
    _context: ExecutionContext,
    out: Buffer,
    _old: Buffer,
    table: Buffer,
    source: Buffer,
) -> None:
    to, rows = _bytes(out).data, _bytes(source).data  # a memoryview slices twice as fast
    for start, stop, at, end in _spans(table, row_bytes):
        to[at:end] = rows[start:stop]


def _zero(
    row_bytes: int, _context: ExecutionContext, out: Buffer, _old: Buffer, table: Buffer
) -> None:
    to = _bytes(out)
    for _, _, at, end in _spans(table, row_bytes):
        to[at:end] = 0


def _add(
    width: int, _context: ExecutionContext, out: Buffer, _old: Buffer, table: Buffer, source: Buffer
) -> None:
    to, rows = (np.asarray(x).reshape(-1) for x in (out, source))
    with np.errstate(all="ignore"):
        for start, stop, at, end in _spans(table, width):
            to[at:end] += rows[start:stop].astype(to.dtype, copy=False)


_RUN: dict[Action, Callable[..., None]] = {"copy": _copy, "zero": _zero, "add": _add}

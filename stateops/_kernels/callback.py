"""The ragged copy as a host callback that writes straight into XLA's buffer, on the CPU.

It serves the dtypes for which XLA's own operations convert the whole buffer to write one row.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from stateops._kernels import slices
from stateops._kernels.case import Case
from stateops._kernels.segments import Action, Segments, flat


def obstacle(case: Case) -> str | None:
    """Why the callback can't serve `case`, if it can't."""
    bits = jax.dtypes.itemsize_bits(case.dtype)
    if math.prod(case.inner) * bits % 8 or bits == 6:
        return "its rows aren't whole bytes"
    return None


def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
    """Moves each segment with one `memcpy`. See `Kernel`."""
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
    # Outside a loop, XLA copies a destination that has been reshaped before a call may alias it.
    turns = table[0].any().astype(np.int32)
    return lax.fori_loop(np.int32(0), turns, lambda _, x: call(x, *operands), destination)


def _spans(table: Any, row: int) -> Any:
    """The start and stop of each segment in the source and then in the destination."""
    n, reads, writes = np.asarray(table).astype(np.int64) * row
    return zip(*(x.tolist() for x in (reads, reads + n, writes, writes + n)), strict=True)


def _bytes(buffer: Any) -> np.ndarray:
    # XLA packs sub-byte numbers, though the array that it shows claims a byte for each. Only the
    # front of this view is then real memory, and spans counted in packed bytes stay within it.
    return np.asarray(buffer).reshape(-1).view(np.uint8)


def _copy(row_bytes: int, _context: Any, out: Any, _old: Any, table: Any, source: Any) -> None:
    to, rows = _bytes(out).data, _bytes(source).data  # a memoryview slices twice as fast
    for start, stop, at, end in _spans(table, row_bytes):
        to[at:end] = rows[start:stop]


def _zero(row_bytes: int, _context: Any, out: Any, _old: Any, table: Any) -> None:
    to = _bytes(out)
    for _, _, at, end in _spans(table, row_bytes):
        to[at:end] = 0


def _add(width: int, _context: Any, out: Any, _old: Any, table: Any, source: Any) -> None:
    to, rows = (np.asarray(x).reshape(-1) for x in (out, source))
    with np.errstate(all="ignore"):
        for start, stop, at, end in _spans(table, width):
            to[at:end] += rows[start:stop].astype(to.dtype, copy=False)


_RUN: dict[Action, Any] = {"copy": _copy, "zero": _zero, "add": _add}

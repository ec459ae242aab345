"""From the index vectors that users pass to `sequence_slice` to valid segments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from stateops._arrays import describe, has_tracer, known_or_traced
from stateops._kernels.segments import MAX_INDEX, Segments
from stateops._ops.runtime_checks import insist, report

# The rows of the source and of the destination.
Rows = tuple[int, int]

_OUT_OF_RANGE = (
    "sequence_slice: segment {i} (n={n}, source_offset={read}, destination_offset={at}) is out of "
    "range: the source has {0} rows and the destination {1}, and nothing may be negative. "
    'Correct it, or pass mode="drop" to leave such rows out.'
)
_OVERLAP = (
    "sequence_slice: segments {first} and {second} overlap: both write destination row {row}. "
    "Each row may be written once."
)


def read_indices(*vectors: Any) -> tuple[Any, ...]:
    """The three vectors with one length: in NumPy, and exact, wherever their values are known."""
    result = []
    for name, vector in zip(Segments._fields, vectors, strict=True):
        if isinstance(vector, list | tuple) and has_tracer(vector):
            # Item by item: converting the list whole would wrap the numbers in it.
            vector = jnp.concatenate([saturate(_read(name, item)) for item in vector])
        result.append(_read(name, vector))
    if len({len(vector) for vector in result}) > 1:
        got = ", ".join(
            f"{len(v)} in {name}" for name, v in zip(Segments._fields, result, strict=True)
        )
        raise ValueError(f"The three index vectors need one entry for each segment; got {got}.")
    return tuple(result)


def _read(name: str, vector: Any) -> Any:
    vector, kind = known_or_traced(vector, name)
    require_fixed(vector, name)
    if kind is not int and vector.size:
        got = f"{kind.__name__}s" if kind else describe(vector)
        raise TypeError(f"{name} must hold integers; got {got}.")
    if vector.ndim > 1:
        raise ValueError(f"{name} must be a vector or a scalar; got shape {vector.shape}.")
    return vector.reshape(-1) if vector.size else np.zeros(0, np.int32)


def require_fixed(x: Any, name: str) -> None:
    """Refuses the symbolic shapes of `jax.export`: the kernels are chosen and tiled by size."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ValueError(
            f"sequence_slice needs fixed shapes, but {name} is {describe(x)}. Export it for the "
            "largest size: the lengths are run-time values, and a segment may be empty."
        )


def saturate(vector: Any) -> Any:
    """`vector` as int32. Values beyond that are out of range anyway, and must stay so."""
    if isinstance(vector, np.ndarray):
        wide = vector if vector.dtype in (object, np.uint64) else vector.astype(np.int64)
        return np.clip(wide, 0 if wide.dtype == np.uint64 else -MAX_INDEX, MAX_INDEX).astype(
            np.int32
        )
    info = jnp.iinfo(vector.dtype)
    if info.max > MAX_INDEX:
        vector = jnp.clip(vector, max(info.min, -MAX_INDEX), MAX_INDEX)
    return vector.astype(np.int32)


def clip(xp: Any, rows: Rows, n: Any, read: Any, at: Any) -> Segments:
    """Cuts int32 segments down to the rows within both arrays. `xp` is `numpy` or `jax.numpy`."""
    forward = (read >= 0) & (at >= 0)
    read, at = xp.clip(read, 0, rows[0]), xp.clip(at, 0, rows[1])
    room = xp.minimum(rows[0] - read, rows[1] - at)
    return Segments(xp.where(forward, xp.clip(n, 0, room), 0), read, at)


def _overlaps(xp: Any, n: Any, at: Any) -> tuple[Any, dict[str, Any]]:
    """Whether any two segments write one row, and the first two that do."""
    # Some pair overlaps only if neighbours do, once sorted with the empty segments last.
    order = xp.argsort(xp.where(n > 0, at, MAX_INDEX), stable=True)
    n, at = n[order], at[order]
    clash = (n[1:] > 0) & (at[1:] < (at + n)[:-1])
    i = xp.argmax(clash)
    return clash.any(), {"first": order[i], "second": order[i + 1], "row": at[i + 1]}


def raise_if_bad(rows: Rows, n: np.ndarray, read: np.ndarray, at: np.ndarray) -> None:
    """Raises `IndexError` for the first segment that is out of range or overlaps another."""
    length, start, offset = map(saturate, (n, read, at))
    bad = clip(np, rows, length, start, offset).n != length
    if bad.any():
        i = bad.argmax()
        raise IndexError(_OUT_OF_RANGE.format(*rows, i=i, n=n[i], read=read[i], at=at[i]))
    if len(n) > 1:
        clash, details = _overlaps(np, length, offset)
        if clash:
            raise IndexError(_OVERLAP.format(**details))


def _checkify(rows: Rows, n: Array, read: Array, at: Array) -> None:
    length, start, offset = map(saturate, (n, read, at))
    valid = clip(jnp, rows, length, start, offset)
    bad = valid.n != length
    i = bad.argmax()
    message = _OUT_OF_RANGE.replace("{0}", str(rows[0])).replace("{1}", str(rows[1]))
    checkify.check(~bad.any(), message, i=i, n=n[i], read=read[i], at=at[i])
    if len(n) > 1:
        clash, details = _overlaps(jnp, valid.n, valid.destination_offset)
        checkify.check(~clash, _OVERLAP, **details)


def valid_segments(
    source: Array, destination: Array, mode: str | None, n: Array, read: Array, at: Array
) -> Segments:
    """Traced indices as valid segments, with the run-time check that `mode` asks for."""
    rows = len(source), len(destination)
    if mode != "drop":
        n, read, at = report(functools.partial(_checkify, rows), n, read, at)
    if mode == "raise":
        # The lengths depend on the check, so that no row is written before it returns.
        n = jnp.where(insist(functools.partial(raise_if_bad, rows), n, read, at), 0, n)
    return clip(jnp, rows, *map(saturate, (n, read, at)))

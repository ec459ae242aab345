"""Sequences of different lengths, end to end or padded."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.tree_util import keystr

from stateops._arrays import as_array, describe, is_numbers, known_or_traced
from stateops._buffers.arguments import check_mode, integers, static_size
from stateops._buffers.rows import copy_rows, zero_rows
from stateops._kernels.segments import MAX_INDEX
from stateops._ops.runtime_checks import report
from stateops._ops.segment_checks import saturate
from stateops._placement import replicated
from stateops._tracing import vary_like

_DROP = 'or pass mode="drop" to leave such rows out.'
_TOO_LONG = "Sequence {i} has {n} rows, but a padded one holds {limit}. Pad to more, " + _DROP
_TOO_MANY = "Sequence {i} ends past the {limit} packed rows. Pack into more, " + _DROP


def pack(padded: Any, lengths: Any, size: int, *, mode: Literal["drop"] | None = None) -> Any:
    """Puts the first `lengths[i]` rows of each `padded[i]` end to end.

    Args:
        padded: An array `[B, T, ...]`, or a pytree of them.
        lengths: `[B]` integers.
        size: The number of rows in the result.
        mode: Rows that don't fit in `T` or `size` are left out, and never move another sequence.
            With `None`, they raise instead if `lengths` is known, and `checkify` reports them if it
            isn't. `"drop"` allows them.

    Returns:
        `[size, ...]` for each array, with zeros after the last row.
    """
    padded, (count, max_length) = _read_arrays(padded, "padded", "[B, T, ...]", 2)
    size = static_size(size, "size")
    lengths = _read_lengths(lengths, size, max_length, mode)
    if len(lengths) != count:
        raise ValueError(f"padded holds {count} sequences, but lengths has {len(lengths)} entries.")
    return _pack(padded, lengths, size)


def unpack(
    packed: Any, lengths: Any, max_length: int, *, mode: Literal["drop"] | None = None
) -> Any:
    """The inverse of `pack`: gives each sequence `max_length` rows, padded with zeros.

    Args:
        packed: An array `[size, ...]`, or a pytree of them.
        lengths: `[B]` integers.
        max_length: The number of rows for each sequence.
        mode: As for `pack`. A longer sequence keeps its first `max_length` rows.

    Returns:
        `[B, max_length, ...]` for each array.
    """
    packed, (size,) = _read_arrays(packed, "packed", "[size, ...]", 1)
    max_length = static_size(max_length, "max_length")
    return _unpack(packed, _read_lengths(lengths, size, max_length, mode), max_length)


def packed_map(
    fn: Callable[[Any, Array], Any],
    packed: Any,
    lengths: Any,
    max_length: int,
    batch_size: int,
    *,
    mode: Literal["drop"] | None = None,
) -> Any:
    """Applies a function of padded sequences to packed ones, `batch_size` at a time.

    Only one batch is ever padded, so memory follows `batch_size`. This is PopART's
    `packedDataBlock`. As with `lax.map`, a last, smaller batch gets a call of its own, and a
    gradient keeps each batch's intermediate values unless `fn` is under `jax.checkpoint`.
    Like it too, it compiles on every call unless it is under `jit`.

    Args:
        fn: Takes zero-padded sequences, `[b, max_length, ...]`, and their int32 lengths, `[b]`.
            Returns an array `[b, max_length, ...]` or a pytree of them, whose padding is ignored.
            It is traced, so it must be pure: a Flax module goes in as `module.apply`.
        packed: An array `[size, ...]`, or a pytree of them.
        lengths: `[B]` integers.
        max_length: The number of rows for each padded sequence.
        batch_size: The most sequences that `fn` gets at once.
        mode: As for `pack`. `fn` sees the first `max_length` rows of a longer sequence, and the
            results for the rest are zero.

    Returns:
        The results of `fn`, `[size, ...]`, each in the row of its input; zeros after the last.
    """
    packed, (size,) = _read_arrays(packed, "packed", "[size, ...]", 1)
    max_length = static_size(max_length, "max_length")
    batch_size = static_size(batch_size, "batch_size", 1)
    segments = _segments(_read_lengths(lengths, size, max_length, mode), size, max_length)
    count = len(segments[0])
    batch_size = min(batch_size, count)
    whole = count - count % batch_size if count else 0

    @jax.jit  # so that `fn` is traced once for its shapes and for the loop
    def apply(padded: Any, n: Array) -> Any:
        result, shape = _read_arrays(fn(padded, n), "fn's result", "[b, max_length, ...]", 2)
        if shape != (len(n), max_length):
            raise ValueError(
                f"fn's result starts with the axes {list(shape)}, but it must keep those of its "
                f"input, {[len(n), max_length]}."
            )
        return result

    def run(n: Array, starts: Array) -> Any:
        return apply(_to_padded(packed, n, starts, max_length), n)

    def step(out: Any, batch: tuple[Array, Array]) -> tuple[Any, None]:
        return _to_packed(run(*batch), out, *batch), None

    like = jax.eval_shape(run, *(x[:batch_size] for x in segments))
    out = jax.tree.map(lambda x: vary_like(zero_rows(size, x, 2), x, *segments), like)
    if whole:
        out = lax.scan(step, out, tuple(x[:whole].reshape(-1, batch_size) for x in segments))[0]
    if whole < count:
        out = step(out, (segments[0][whole:], segments[1][whole:]))[0]
    return out


def segment_ids(lengths: Any, size: int, *, mode: Literal["drop"] | None = None) -> Array:
    """For each of `size` packed rows, the index of its sequence, in int32.

    Rows after the last sequence get `len(lengths)`, which `jax.ops.segment_sum` leaves out. `mode`
    is as for `pack`.
    """
    size = static_size(size, "size")
    return _locate(_read_lengths(lengths, size, MAX_INDEX, mode), size)[0]


def segment_positions(lengths: Any, size: int, *, mode: Literal["drop"] | None = None) -> Array:
    """For each of `size` packed rows, its position within its sequence, in int32.

    Rows after the last sequence get 0. `mode` is as for `pack`.
    """
    size = static_size(size, "size")
    return _locate(_read_lengths(lengths, size, MAX_INDEX, mode), size)[1]


def _read_arrays(tree: Any, name: str, needs: str, axes: int) -> tuple[Any, tuple[int, ...]]:
    """`tree` with arrays for leaves, and the first `axes` sizes, which they must share."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_numbers)
    if not leaves:
        raise ValueError(f"{name} must have at least one array; got {tree!r}.")
    arrays = [as_array(x, name + keystr(path)) for path, x in leaves]
    for (path, _), x in zip(leaves, arrays, strict=True):
        got = f"{name}{keystr(path)} is {describe(x)}"
        if x.ndim < axes:
            raise ValueError(f"{got}, but it must be {needs}.")
        if x.shape[:axes] != arrays[0].shape[:axes]:
            first = f"{name}{keystr(leaves[0][0])} is {describe(arrays[0])}"
            raise ValueError(f"{got} and {first}, but both must be {needs}.")
    return structure.unflatten(arrays), arrays[0].shape[:axes]


def _read_lengths(lengths: Any, size: int, max_length: int, mode: str | None) -> Any:
    check_mode(mode)
    if mode == "drop":
        given, kind = known_or_traced(lengths, "lengths")
        lengths = saturate(given).clip(0) if kind is int else lengths
    lengths = integers(lengths, "lengths", None, MAX_INDEX, "it counts rows")
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be a vector; got shape {lengths.shape}.")
    if mode == "drop" or not len(lengths):
        return lengths
    if not isinstance(lengths, np.ndarray):
        return report(_checker(size, max_length), lengths)[0]
    if (bad := lengths > max_length).any():
        raise IndexError(_TOO_LONG.format(i=bad.argmax(), n=lengths[bad][0], limit=max_length))
    if (bad := np.cumsum(lengths, dtype=np.int64) > size).any():
        raise IndexError(_TOO_MANY.format(i=bad.argmax(), limit=size))
    return lengths


@functools.lru_cache(maxsize=256)
def _checker(size: int, max_length: int) -> Callable[[Array], None]:
    def check(lengths: Array) -> None:
        i = jnp.argmax(bad := lengths > max_length)
        checkify.check(~bad.any(), _TOO_LONG, i=i, n=lengths[i], limit=jnp.int32(max_length))
        i = jnp.argmax(bad := _ends(lengths, size + 1) > size)
        checkify.check(~bad.any(), _TOO_MANY, i=i, limit=jnp.int32(size))

    return check


def _ends(lengths: Array, size: int) -> Array:
    """The running sum of `lengths`, up to `size`."""
    ends = jnp.minimum(jnp.cumsum(jnp.clip(lengths, 0, size), dtype=np.uint32), size)
    # A sum that wraps has reached `size` first.
    return (lax.cummax(ends) if len(lengths) * size > MAX_INDEX else ends).astype(np.int32)


@functools.partial(jax.jit, static_argnames=("size", "max_length"))
def _segments(lengths: Array, size: int, max_length: int) -> tuple[Array, Array]:
    """How many rows of each sequence fit both forms, and where it starts when packed."""
    edges = jnp.pad(_ends(replicated(lengths), size), (1, 0))
    return jnp.minimum(edges[1:] - edges[:-1], max_length), edges[:-1]


def _to_packed(padded: Any, packed: Any, n: Array, starts: Array) -> Any:
    count, max_length = jax.tree.leaves(padded)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(count * max_length, *x.shape[2:]), padded)
    return copy_rows(rows, packed, n, jnp.arange(count, dtype=np.int32) * max_length, starts)


def _to_padded(packed: Any, n: Array, starts: Array, max_length: int) -> Any:
    count = len(n)
    blank = jax.tree.map(lambda x: zero_rows(count * max_length, x), packed)
    rows = copy_rows(packed, blank, n, starts, jnp.arange(count, dtype=np.int32) * max_length)
    return jax.tree.map(lambda x: x.reshape(count, max_length, *x.shape[1:]), rows)


@functools.partial(jax.jit, static_argnames="size")
def _pack(padded: Any, lengths: Array, size: int) -> Any:
    blank = jax.tree.map(lambda x: zero_rows(size, x, 2), padded)
    max_length = jax.tree.leaves(padded)[0].shape[1]
    return _to_packed(padded, blank, *_segments(lengths, size, max_length))


@functools.partial(jax.jit, static_argnames="max_length")
def _unpack(packed: Any, lengths: Array, max_length: int) -> Any:
    size = len(jax.tree.leaves(packed)[0])
    n, starts = _segments(lengths, size, max_length)
    return _to_padded(packed, n, starts, max_length)


@functools.partial(jax.jit, static_argnames="size")
def _locate(lengths: Array, size: int) -> tuple[Array, Array]:
    edges, row = jnp.pad(_ends(replicated(lengths), size), (1, 0)), jnp.arange(size, dtype=np.int32)
    ids = jnp.cumsum(jnp.zeros_like(row).at[edges[1:]].add(1, mode="drop"))
    return ids, jnp.where(ids < len(lengths), row - edges[ids], 0)

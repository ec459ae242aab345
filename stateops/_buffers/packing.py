"""Sequences of different lengths, end to end or padded."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef, keystr

from stateops._core.arrays import as_array, describe, is_numbers
from stateops._core.checks import Indices, Rule, Violation, check
from stateops._core.indices import (
    MAX_INDEX,
    DropMode,
    bounded_integers,
    check_mode,
    read_integers,
    saturate,
    static_size,
)
from stateops._core.placement import replicated
from stateops._core.tracing import vary_like
from stateops._core.types import ArrayInput, Result, Shape, Tree
from stateops._core.unchecked import unchecked_indices
from stateops._ops.read_rows import read_runs
from stateops._ops.rows import copy_rows, zero_rows


def pack(padded: Tree, lengths: ArrayInput, size: int, *, mode: DropMode = None) -> Tree:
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

    Examples:
        >>> print(so.pack(jnp.array([[1, 2, 9], [3, 9, 9]]), [2, 1], size=4))
        [1 2 3 0]
    """
    padded, (count, max_length) = _read_arrays(padded, "padded", "[B, T, ...]", 2)
    size = static_size(size, "size")
    lengths = _read_lengths(lengths, size, max_length, mode)
    if len(lengths) != count:
        raise ValueError(f"padded holds {count} sequences, but lengths has {len(lengths)} entries.")
    return _pack(padded, lengths, size)


def unpack(packed: Tree, lengths: ArrayInput, max_length: int, *, mode: DropMode = None) -> Tree:
    """The inverse of `pack`: gives each sequence `max_length` rows, padded with zeros.

    Args:
        packed: An array `[size, ...]`, or a pytree of them.
        lengths: `[B]` integers.
        max_length: The number of rows for each sequence.
        mode: As for `pack`. A longer sequence keeps its first `max_length` rows.

    Returns:
        `[B, max_length, ...]` for each array.

    Examples:
        >>> print(so.unpack(jnp.array([1, 2, 3]), [2, 1], max_length=3))
        [[1 2 0]
         [3 0 0]]
    """
    packed, (size,) = _read_arrays(packed, "packed", "[size, ...]", 1)
    max_length = static_size(max_length, "max_length")
    return _unpack(packed, _read_lengths(lengths, size, max_length, mode), max_length)


def packed_map(
    fn: Callable[[Tree, Array], Result],
    packed: Tree,
    lengths: ArrayInput,
    max_length: int,
    batch_size: int,
    *,
    mode: DropMode = None,
) -> Result:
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

    Examples:
        >>> running_sum = lambda x, n: jnp.cumsum(x, axis=1)
        >>> print(so.packed_map(running_sum, jnp.ones(5, int), [3, 2], max_length=3, batch_size=1))
        [1 2 3 1 2]
    """
    packed, (size,) = _read_arrays(packed, "packed", "[size, ...]", 1)
    max_length = static_size(max_length, "max_length")
    batch_size = static_size(batch_size, "batch_size", 1)
    n, starts = _segments(_read_lengths(lengths, size, max_length, mode), size, max_length)
    count = len(n)
    batch_size = min(batch_size, count)
    whole = count - count % batch_size if count else 0  # the sequences in full batches

    @jax.jit  # so that `fn` is traced once for its shapes and for the loop
    def apply(padded: Tree, n: Array) -> Result:
        result, shape = _read_arrays(fn(padded, n), "fn's result", "[b, max_length, ...]", 2)
        if shape != (len(n), max_length):
            raise ValueError(
                f"fn's result starts with the axes {list(shape)}, but it must keep those of its "
                f"input, {[len(n), max_length]}."
            )
        return result

    def run(n: Array, starts: Array) -> Result:
        return apply(_to_padded(packed, n, starts, max_length), n)

    def step(out: Result, batch: tuple[Array, Array]) -> tuple[Result, None]:
        return _to_packed(run(*batch), out, *batch), None

    like = jax.eval_shape(run, n[:batch_size], starts[:batch_size])
    out = jax.tree.map(lambda x: vary_like(zero_rows(size, x, 2), x, n, starts), like)
    if whole:
        batches = n[:whole].reshape(-1, batch_size), starts[:whole].reshape(-1, batch_size)
        out, _ = lax.scan(step, out, batches)
    if whole < count:
        out, _ = step(out, (n[whole:], starts[whole:]))
    return out


def segment_ids(lengths: ArrayInput, size: int, *, mode: DropMode = None) -> Array:
    """For each of `size` packed rows, the index of its sequence, in int32.

    Rows after the last sequence get `len(lengths)`, which `jax.ops.segment_sum` leaves out. `mode`
    is as for `pack`.

    Examples:
        >>> print(so.segment_ids([2, 1], size=4))
        [0 0 1 2]
    """
    size = static_size(size, "size")
    ids, _ = _locate(_read_lengths(lengths, size, MAX_INDEX, mode), size)
    return ids


def segment_positions(lengths: ArrayInput, size: int, *, mode: DropMode = None) -> Array:
    """For each of `size` packed rows, its position within its sequence, in int32.

    Rows after the last sequence get 0. `mode` is as for `pack`.

    Examples:
        >>> print(so.segment_positions([2, 1], size=4))
        [0 1 0 0]
    """
    size = static_size(size, "size")
    _, positions = _locate(_read_lengths(lengths, size, MAX_INDEX, mode), size)
    return positions


def _read_arrays(tree: Tree, name: str, needs: str, axes: int) -> tuple[Tree, Shape]:
    """`tree` with arrays for leaves, and the first `axes` sizes, which they must share."""
    structure: PyTreeDef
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


def _read_lengths(lengths: ArrayInput, size: int, max_length: int, mode: DropMode) -> Indices:
    check_mode(mode)
    if mode == "drop":
        lengths = saturate(read_integers(lengths, "lengths")).clip(0)
    counts = bounded_integers(lengths, "lengths", None, MAX_INDEX, "it counts rows")
    if counts.ndim != 1:
        raise ValueError(f"lengths must be a vector; got shape {counts.shape}.")
    if mode == "drop":
        return counts
    return check(Rule(_overflows, (size, max_length)), counts)[0]


def _overflows(xp: ModuleType, size: int, max_length: int, n: Indices) -> Iterator[Violation]:
    fix = 'or pass mode="drop" to leave such rows out.'
    too_long = f"Sequence {{i}} has {{n}} rows, but a padded one holds {max_length}."
    yield Violation(n > max_length, f"{too_long} Pad to more, {fix}", {"n": n})
    ends = np.cumsum(n, dtype=np.int64) if xp is np else _ends(n, size + 1)
    too_many = f"Sequence {{i}} ends past the {size} packed rows."
    yield Violation(ends > size, f"{too_many} Pack into more, {fix}", {})


def _ends(lengths: Array, size: int) -> Array:
    """The running sum of `lengths`, up to `size`."""
    ends = jnp.minimum(jnp.cumsum(jnp.clip(lengths, 0, size), dtype=np.uint32), size)
    if len(lengths) * size > MAX_INDEX:
        ends = lax.cummax(ends)  # a sum that wraps has reached `size` first
    return ends.astype(np.int32)


def _edges(lengths: Array, size: int) -> Array:
    """Where each packed sequence starts, and then where the last one ends."""
    return jnp.pad(_ends(replicated(lengths), size), (1, 0))


@functools.partial(jax.jit, static_argnames=("size", "max_length"))
def _segments(lengths: Array, size: int, max_length: int) -> tuple[Array, Array]:
    """How many rows of each sequence fit both forms, and where it starts when packed."""
    edges = _edges(lengths, size)
    return jnp.minimum(edges[1:] - edges[:-1], max_length), edges[:-1]


def _to_packed(padded: Tree, packed: Tree, n: Array, starts: Array) -> Tree:
    count, max_length = jax.tree.leaves(padded)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(count * max_length, *x.shape[2:]), padded)
    return copy_rows(rows, packed, n, jnp.arange(count, dtype=np.int32) * max_length, starts)


def _to_padded(packed: Tree, n: Array, starts: Array, max_length: int) -> Tree:
    def pad(x: Array) -> Array:
        return read_runs(x, n, starts, max_length).reshape(len(n), max_length, *x.shape[1:])

    return jax.tree.map(pad, packed)


@functools.partial(jax.jit, static_argnames="size")
def _pack(padded: Tree, lengths: Array, size: int) -> Tree:
    blank = jax.tree.map(lambda x: zero_rows(size, x, 2), padded)
    max_length = jax.tree.leaves(padded)[0].shape[1]
    return _to_packed(padded, blank, *_segments(lengths, size, max_length))


@functools.partial(jax.jit, static_argnames="max_length")
def _unpack(packed: Tree, lengths: Array, max_length: int) -> Tree:
    size = len(jax.tree.leaves(packed)[0])
    n, starts = _segments(lengths, size, max_length)
    return _to_padded(packed, n, starts, max_length)


@functools.partial(jax.jit, static_argnames="size")
@unchecked_indices
def _locate(lengths: Array, size: int) -> tuple[Array, Array]:
    edges = _edges(lengths, size)
    row = jnp.arange(size, dtype=np.int32)
    ids = jnp.cumsum(jnp.zeros_like(row).at[edges[1:]].add(1, mode="drop"))
    return ids, jnp.where(ids < len(lengths), row - edges[ids], 0)

"""What the methods of `RingBuffer` compute, once it has checked their arguments."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.arrays import is_key
from stateops._core.placement import replicated
from stateops._core.tracing import mesh_of
from stateops._core.types import PyTree, Shape
from stateops._core.unchecked import unchecked_indices
from stateops._dispatch.target import Target, target_of
from stateops._ops.read_rows import read_rows
from stateops._ops.rows import copy_rows, on_numbers, zero_rows
from stateops._xla import versions
from stateops._xla.ordering import after

_MOST_SCATTERED = 4096  # more consecutive rows than this move much faster as segments


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RingRows:
    """The fields of a `RingBuffer`, which documents them."""

    stored: PyTree
    cursor: Array
    size: Array

    @property
    def capacity(self) -> int:
        """The most rows that the ring holds."""
        return jax.tree.leaves(self.stored)[0].shape[self.cursor.ndim]


Ring = TypeVar("Ring", bound=RingRows)


def _advance(index: Array, by: Array | int, capacity: int) -> Array:
    """`(index + by) % capacity`, whose sum may not fit in int32."""
    index = index - capacity + by % capacity
    return jnp.where(index < 0, index + capacity, index)


def _around(
    start: Array, n: Array, outside: Array | int, capacity: int
) -> tuple[Array, Array, Array]:
    """The two runs that `n` rows from `start` make: their lengths, and offsets inside and out."""
    first = jnp.minimum(n, capacity - start)
    lengths = jnp.stack([first, n - first])
    return lengths, jnp.stack([start, 0 * start]), jnp.stack([outside, outside + first])


def _read(ring: RingRows, index: Array, segments: Sequence[Array]) -> PyTree:
    """The rows at `index`, which `segments` copy. An index of `capacity` gives zeros."""
    return jax.tree.map(lambda x: read_rows(x, index, segments), ring.stored)


def _read_run(ring: RingRows, count: int, start: Array, n: Array) -> PyTree:
    """`n` rows from index `start` of the ring, and then zeros, to make `count`."""
    steps = jnp.arange(count, dtype=np.int32)
    index = jnp.where(steps < n, _advance(start, steps, ring.capacity), ring.capacity)
    return _read(ring, index, _around(start, n, 0, ring.capacity))


def _uses_indices(ring: RingRows) -> bool:
    """Whether to gather and scatter rows, and not copy segments.

    XLA then runs a read before a later write, where it would copy the ring for a loop or a kernel.
    """
    dtypes = [x.dtype for x in jax.tree.leaves(ring.stored) if not is_key(x)]
    exact = all(bits.carrier(x) == x and not versions.cpu_converts(x) for x in dtypes)
    return versions.CPU_ORDERS_READS and exact and _on_one_cpu(ring)


def _gather(ring: RingRows, index: Array) -> PyTree:
    """The rows at `index`, with zeros where that is out of range."""

    def gather(x: Array) -> Array:
        return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return jax.tree.map(functools.partial(on_numbers, gather), ring.stored)


def _scatter(ring: RingRows, rows: PyTree, n: Array) -> PyTree:
    """The stored rows, with the first `n` of `rows`, which all fit, written from the cursor on."""
    t = jnp.arange(row_count(rows), dtype=np.int32)
    index = _advance(ring.cursor, t, ring.capacity)

    @unchecked_indices
    def scatter(x: Array, new: Array) -> Array:
        # The other rows get their own values back, so that every index is in range.
        wanted = jnp.expand_dims(t < n, range(1, x.ndim))
        old = x.at[index].get(mode="promise_in_bounds", unique_indices=True)
        new = jnp.where(wanted, new, old)
        return x.at[index].set(new, mode="promise_in_bounds", unique_indices=True)

    return jax.tree.map(functools.partial(on_numbers, scatter), ring.stored, rows)


def row_count(rows: PyTree) -> int:
    """The size of the leading axis that the leaves of `rows` share."""
    return len(jax.tree.leaves(rows)[0])


def _one_loop(ring: RingRows) -> bool:
    """Whether to write all the leaves in one loop over the two runs.

    A CPU makes one kernel of that, where handing each leaf to a thread would double a small push.
    """
    return (
        versions.CPU_FUSES_WIDE_LOOPS
        and _on_one_cpu(ring)
        and len(jax.tree.leaves(ring.stored)) > 1
    )


def _on_one_cpu(ring: RingRows) -> bool:
    leaves = jax.tree.leaves(ring.stored)
    return target_of(*leaves) == Target("cpu") and mesh_of(*map(jax.typeof, leaves)).empty


@jax.jit
def push(ring: Ring, rows: PyTree, n: Array, evicted: PyTree = None) -> Ring:
    """Adds `n` rows. The writes wait for `evicted`, a pytree like `rows` read from the ring."""
    capacity = ring.capacity
    n = jnp.clip(n, 0, row_count(rows))
    kept = jnp.minimum(n, capacity)
    start = _advance(ring.cursor, n - kept, capacity)
    lengths, inside, outside = _around(start, kept, n - kept, capacity)

    def write(stored: PyTree, run: tuple[Array, Array, Array]) -> tuple[PyTree, None]:
        length, source, destination = run

        def leaf(new: Array, old: Array, read: Array | None = None) -> Array:
            n = length if read is None else after(read, length)
            return copy_rows(new, old, n, source, destination)

        if evicted is None:
            return jax.tree.map(leaf, rows, stored), None
        return jax.tree.map(leaf, rows, stored, evicted), None

    runs = lengths, outside, inside
    if (
        evicted is None
        and row_count(rows) <= min(_MOST_SCATTERED, capacity)
        and _uses_indices(ring)
    ):
        stored = _scatter(ring, rows, n)
    elif _one_loop(ring):
        stored, _ = lax.scan(write, ring.stored, runs)
    else:
        stored, _ = write(ring.stored, runs)
    return dataclasses.replace(
        ring,
        stored=stored,
        cursor=_advance(ring.cursor, n, capacity),
        size=ring.size + jnp.minimum(n, capacity - ring.size),
    )


@jax.jit
def swap(ring: Ring, rows: PyTree, n: Array) -> tuple[Ring, PyTree]:
    """As `push`, and also returns the rows overwritten."""
    capacity = ring.capacity
    count = row_count(rows)
    n = jnp.clip(n, 0, count)
    evicted = _read_run(ring, count, ring.cursor, jnp.minimum(n, capacity))
    if count > capacity:
        evicted = copy_rows(rows, evicted, n - capacity, np.int32(0), np.int32(capacity))
    return push(ring, rows, n, evicted), evicted


@functools.partial(jax.jit, static_argnames="k")
def latest(ring: RingRows, k: int) -> PyTree:
    """The last `k` rows."""
    # Rows not yet filled are zero, and lie just before index 0.
    start = _advance(ring.cursor, -k, ring.capacity)
    if k <= _MOST_SCATTERED and _uses_indices(ring):
        return _gather(ring, _advance(start, jnp.arange(k, dtype=np.int32), ring.capacity))
    return _read_run(ring, k, start, jnp.int32(k))


def _blank(count: int, like: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(zero_rows, count), like)


def _compaction(chosen: Array) -> tuple[Array, Array, Array]:
    """The segments that move the chosen rows to the front, in order."""
    n = replicated(chosen).astype(np.int32)
    return n, jnp.arange(len(n), dtype=np.int32), jnp.cumsum(n, dtype=np.int32) - n


@jax.jit
def push_chosen(ring: Ring, rows: PyTree, chosen: Array) -> Ring:
    """Adds the rows for which `chosen` is true."""
    n, given, front = _compaction(chosen)
    compact = copy_rows(rows, _blank(len(chosen), rows), n, given, front)
    return push(ring, compact, n.sum(dtype=np.int32))


@jax.jit
def swap_chosen(ring: Ring, rows: PyTree, chosen: Array) -> tuple[Ring, PyTree]:
    """As `push_chosen`, and also returns the row that each chosen one has replaced."""
    n, given, front = _compaction(chosen)
    blank = _blank(len(chosen), rows)
    ring, evicted = swap(ring, copy_rows(rows, blank, n, given, front), n.sum(dtype=np.int32))
    return ring, copy_rows(evicted, blank, n, front, given)


def _in_shape(rows: PyTree, shape: Shape) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), rows)


@jax.jit
def get(ring: RingRows, index: Array) -> PyTree:
    """The rows at `index`. Rows not yet filled are zero, and a bad index leaves a row zero too."""
    if _uses_indices(ring):
        return _gather(ring, index)
    flat = replicated(index).ravel()
    segments = jnp.ones_like(flat), flat, jnp.arange(len(flat), dtype=np.int32)
    return _in_shape(_read(ring, jnp.where(flat < 0, ring.capacity, flat), segments), index.shape)


@functools.partial(jax.jit, static_argnames=("k", "length"))
def sample_runs(ring: RingRows, key: Array, size: Array, k: int, length: int) -> PyTree:
    """`k` runs of `length` rows, each within the last `size` rows of the stream."""
    age = jax.random.randint(key, (k,), length, size + 1, np.int32)  # of each run's first row
    starts = _advance(ring.cursor, -age, ring.capacity)
    index = _advance(starts[:, None], jnp.arange(length, dtype=np.int32)[None], ring.capacity)
    index = jnp.where(size >= length, index, ring.capacity)
    if _uses_indices(ring):
        return _gather(ring, index)
    n = jnp.broadcast_to(jnp.where(size >= length, np.int32(length), 0), (k,))
    segments = _around(starts, n, jnp.arange(k, dtype=np.int32) * length, ring.capacity)
    rows = _read(ring, index.ravel(), [x.T.ravel() for x in segments])
    return _in_shape(rows, (k, length))

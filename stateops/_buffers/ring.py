"""`RingBuffer`: the latest rows of a stream."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr

from stateops._buffers.rows import copy_rows, placed_zeros, read_sharding, zero_rows
from stateops._core import compat
from stateops._core.arrays import as_array, describe, require_alive
from stateops._core.indices import bounded_integers, static_size
from stateops._core.ordering import opaque_false
from stateops._core.tracing import is_known, mesh_of
from stateops._core.types import ArrayInput, PyTree
from stateops._dispatch.target import Target, target_of
from stateops._display.summary import Displayed, Gauge, Summary, is_array, named_leaves, peek


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RingBuffer(Displayed):
    """The latest rows of a stream, for replay buffers and sliding windows. Make one with `create`.

    It is an immutable pytree: a method returns the next ring, in place inside a donated step and as
    a copy anywhere else. It keeps no running total, so there is no count to overflow.

    Attributes:
        stored: A pytree like the example, with a leading axis of `capacity` rows on each leaf. Rows
            fill it from index 0, and the rest are zero.
        cursor: The index that the next row goes to, an int32 scalar.
        size: The number of rows held, an int32 scalar.

    Examples:
        >>> ring = so.RingBuffer.create(3, example=0).push(jnp.arange(5))
        >>> print(ring.latest(2), ring.size)
        [3 4] 3
    """

    stored: PyTree
    cursor: Array
    size: Array

    @classmethod
    def create(
        cls,
        capacity: int,
        example: PyTree,
        *,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> Self:
        """Returns an empty ring.

        Args:
            capacity: The most rows that it holds.
            example: A pytree of one row: arrays, numbers or `jax.ShapeDtypeStruct`s. Only the
                shapes and dtypes matter.
            sharding: How to spread each stored leaf, `[capacity, ...]`, over a mesh. A leaf with
                fewer axes than the spec takes its first ones.
        """
        capacity = static_size(capacity, "capacity", 1)
        if not jax.tree.leaves(example):
            raise ValueError(f"example must have at least one array; got {example!r}.")
        on_mesh = None if sharding is None else read_sharding(sharding)

        def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
            if on_mesh is None:
                return placed_zeros(shape, dtype, None)
            spec = PartitionSpec(*tuple(on_mesh.spec)[: len(shape)])
            return placed_zeros(shape, dtype, on_mesh.update(spec=spec))

        def store(path: Any, x: Any) -> Array:
            if not isinstance(x, jax.ShapeDtypeStruct):
                x = as_array(x, f"example{keystr(path)}")
            return zeros((capacity, *x.shape), x.dtype)

        return cls(jax.tree.map_with_path(store, example), zeros((), np.int32), zeros((), np.int32))

    @property
    def capacity(self) -> int:
        """The most rows that the ring holds."""
        return jax.tree.leaves(self.stored)[0].shape[self.cursor.ndim]

    def push(self, rows: PyTree, n: ArrayInput | None = None) -> Self:
        """Returns the ring with the first `n` of `rows` added, over the oldest once it is full.

        Args:
            rows: A pytree like the example, with a leading axis of `T` rows on each leaf.
            n: From 0 to `T`; `None` means `T`. Of more than `capacity` rows, the last are kept.
        """
        return _push(self, *self._read_rows(rows, n))

    def swap(self, rows: PyTree, n: ArrayInput | None = None) -> tuple[Self, PyTree]:
        """As `push`, and also returns the rows overwritten, copying no others.

        Returns:
            The next ring, and a pytree like `rows`. Its row `t` is the one that `rows[t]` replaced,
            which came `capacity` rows earlier in the stream. It is zero if there was none, for
            `t < capacity - size`, and from `n` on.
        """
        return _swap(self, *self._read_rows(rows, n))

    def latest(self, k: int) -> PyTree:
        """The last `k` rows, oldest first. If the ring holds fewer, zeros come before them."""
        self._check()
        if (k := static_size(k, "k")) > self.capacity:
            raise IndexError(f"k is {k}, but the ring holds at most {self.capacity} rows.")
        return _latest(self, k)

    def sample(self, key: Array, k: int) -> PyTree:
        """`k` of the rows held, drawn uniformly and with replacement.

        Raises:
            IndexError: The ring is known to be empty. A traced empty ring gives zeros.
        """
        self._check()
        if is_known(self.size) and not np.array(self.size):
            raise IndexError("The ring is empty, so there is nothing to sample. Push rows first.")
        return _sample(self, key, static_size(k, "k"))

    def _summary(self) -> Summary:
        leaves = named_leaves(self)
        arrays = is_array(self.cursor) and all(is_array(x) for _, x in leaves)
        if not (arrays and leaves[0][1].ndim > self.cursor.ndim):
            return Summary("RingBuffer", leaves)
        facts: dict[str, Any] = {"capacity": self.capacity}
        gauges = []
        if (size := peek(self.size)) is not None:
            facts["size"] = size.ravel().tolist() if size.ndim else int(size)
            gauges = [
                Gauge(f"rows {', '.join(map(str, i))}".strip(), int(n), self.capacity)
                for i, n in np.ndenumerate(size)
            ]
        return Summary("RingBuffer", leaves, facts, gauges, inline=len(leaves) - 2)

    def _check(self) -> None:
        for path, leaf in jax.tree.leaves_with_path(self):
            require_alive(leaf, f"The RingBuffer's {keystr(path)[1:]}")
        if self.cursor.ndim:
            raise ValueError(
                f"This RingBuffer has extra leading axes: its size is {describe(self.size)}. "
                "Use it under jax.vmap."
            )

    def _read_rows(self, rows: PyTree, n: ArrayInput | None) -> tuple[Any, Any]:
        self._check()
        structure: Any
        stored, structure = jax.tree.flatten_with_path(self.stored)
        try:
            given = structure.flatten_up_to(rows)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"rows must have the structure of the ring's example, {structure}. {error}"
            ) from None
        arrays: list[Array] = []
        for (path, leaf), value in zip(stored, given, strict=True):
            name = f"rows{keystr(path)}"
            x = as_array(value, name, leaf.dtype)
            if x.ndim != leaf.ndim or x.shape[1:] != leaf.shape[1:]:
                needs = ", ".join(map(str, ("T", *leaf.shape[1:])))
                raise ValueError(
                    f"{name} is {describe(x)}, but it must be [{needs}], for T rows. "
                    "Give a single row a leading axis, with x[None]."
                )
            if arrays and len(x) != len(arrays[0]):
                raise ValueError(
                    f"{name} has {len(x)} rows, but rows{keystr(stored[0][0])} has "
                    f"{len(arrays[0])}. Every leaf needs the same number."
                )
            if x.dtype != leaf.dtype:
                raise TypeError(
                    f"{name} is {describe(x)}, but the ring holds {leaf.dtype} there. "
                    "Cast it with .astype(), if you mean to."
                )
            arrays.append(x)
        count = len(arrays[0])
        n = bounded_integers(count if n is None else n, "n", (), count, f"{count} rows are given")
        return structure.unflatten(arrays), n


def _advance(index: Array, by: Any, capacity: int) -> Array:
    """`(index + by) % capacity`, whose sum may not fit in int32."""
    index = index - capacity + by % capacity
    return jnp.where(index < 0, index + capacity, index)


def _around(start: Array, n: Array, outside: Any, capacity: int) -> tuple[Array, Array, Array]:
    """The two runs that `n` rows from `start` make: their lengths, and offsets inside and out."""
    first = jnp.minimum(n, capacity - start)
    pairs = (first, n - first), (start, 0 * start), (outside, outside + first)
    return tuple(jnp.stack(pair) for pair in pairs)  # type: ignore[return-value]


def _read(ring: RingBuffer, count: int, start: Array, n: Array, at: Any) -> Any:
    """`count` rows of zeros, with `n` rows from index `start` of the ring put at `at`."""
    blank = jax.tree.map(functools.partial(zero_rows, count), ring.stored)
    return copy_rows(ring.stored, blank, *_around(start, n, at, ring.capacity))


def _count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _one_loop(ring: RingBuffer) -> bool:
    """Whether to write all the leaves in one loop over the two runs.

    A CPU makes one kernel of that, where handing each leaf to a thread would double a small push.
    """
    leaves = jax.tree.leaves(ring.stored)
    alone = target_of(*leaves) == Target("cpu") and mesh_of(*map(jax.typeof, leaves)).empty
    return compat.CPU_FUSES_WIDE_LOOPS and alone and len(leaves) > 1


@jax.jit
def _push(ring: RingBuffer, rows: PyTree, n: Array, after: PyTree = None) -> Any:
    """`after` is a pytree like `rows`, read from the ring, that the writes wait for."""
    capacity, n = ring.capacity, jnp.clip(n, 0, _count(rows))
    kept = jnp.minimum(n, capacity)
    start = _advance(ring.cursor, n - kept, capacity)
    lengths, inside, outside = _around(start, kept, n - kept, capacity)

    def write(stored: PyTree, run: tuple[Array, Array, Array]) -> tuple[Any, None]:
        def leaf(new: Array, old: Array, read: Array | None = None) -> Array:
            n = run[0] if read is None else jnp.where(opaque_false(read[:1]).any(), 0, run[0])
            return copy_rows(new, old, n, *run[1:])

        return jax.tree.map(leaf, rows, stored, *([] if after is None else [after])), None

    runs = lengths, outside, inside
    stored, _ = lax.scan(write, ring.stored, runs) if _one_loop(ring) else write(ring.stored, runs)
    return dataclasses.replace(
        ring,
        stored=stored,
        cursor=_advance(ring.cursor, n, capacity),
        size=ring.size + jnp.minimum(n, capacity - ring.size),
    )


@jax.jit
def _swap(ring: RingBuffer, rows: PyTree, n: Array) -> Any:
    capacity, count = ring.capacity, _count(rows)
    n = jnp.clip(n, 0, count)
    evicted = _read(ring, count, ring.cursor, jnp.minimum(n, capacity), 0)
    if count > capacity:
        evicted = copy_rows(rows, evicted, n - capacity, np.int32(0), np.int32(capacity))
    return _push(ring, rows, n, evicted), evicted


@functools.partial(jax.jit, static_argnames="k")
def _latest(ring: RingBuffer, k: int) -> PyTree:
    # Rows not yet filled are zero, and lie just before index 0.
    return _read(ring, k, _advance(ring.cursor, -k, ring.capacity), jnp.int32(k), 0)


@functools.partial(jax.jit, static_argnames="k")
def _sample(ring: RingBuffer, key: Array, k: int) -> PyTree:
    index = jax.random.randint(key, (k,), 0, ring.size, np.int32)
    blank = jax.tree.map(functools.partial(zero_rows, k), ring.stored)
    return copy_rows(ring.stored, blank, jnp.ones_like(index), index, jnp.arange(k, dtype=np.int32))

"""`RingBuffer`: the latest rows of a stream."""

import dataclasses
from collections.abc import Iterator
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, PyTreeDef, keystr
from jax.typing import DTypeLike

from stateops._buffers import ring_rows
from stateops._core.arrays import (
    as_array,
    describe,
    is_numbers,
    known_or_traced,
    require_fields_alive,
)
from stateops._core.checks import Indices, Rule, Violation, are_known, check
from stateops._core.indices import bounded_integers, in_range, read_integers, saturate, static_size
from stateops._core.types import ArrayInput, ArraySpec, PyTree, Shape
from stateops._display.summary import Displayed, Gauge, Summary, is_array, named_leaves, peek
from stateops._ops.at.api import at
from stateops._ops.rows import placed_zeros, read_sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RingBuffer(ring_rows.RingRows, Displayed):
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

        def zeros(shape: Shape, dtype: DTypeLike) -> Array:
            if on_mesh is None:
                return placed_zeros(shape, dtype, None)
            spec = PartitionSpec(*tuple(on_mesh.spec)[: len(shape)])
            return placed_zeros(shape, dtype, on_mesh.update(spec=spec))

        def store(path: KeyPath, x: ArraySpec) -> Array:
            if not isinstance(x, jax.ShapeDtypeStruct):
                x = as_array(x, f"example{keystr(path)}")
            return zeros((capacity, *x.shape), x.dtype)

        stored = jax.tree.map_with_path(store, example)
        return cls(stored, cursor=zeros((), np.int32), size=zeros((), np.int32))

    def push(self, rows: PyTree, n: ArrayInput | None = None) -> Self:
        """Returns the ring with the first `n` of `rows` added, over the oldest once it is full.

        Args:
            rows: A pytree like the example, with a leading axis of `T` rows on each leaf.
            n: From 0 to `T`; `None` means `T`. Or a boolean for each row, to add those for which it
                is true. Of more than `capacity` rows, the last are kept.
        """
        rows, n = self._read_push(rows, n)
        if n.dtype == bool:
            return ring_rows.push_chosen(self, rows, n)
        return ring_rows.push(self, rows, n)

    def swap(self, rows: PyTree, n: ArrayInput | None = None) -> tuple[Self, PyTree]:
        """As `push`, and also returns the rows overwritten, copying no others.

        Returns:
            The next ring, and a pytree like `rows`. Its row `t` is the one that `rows[t]` replaced,
            which came `capacity` rows earlier in the stream. It is zero if there was none, for
            `t < capacity - size`, and for a row that `n` leaves out.
        """
        rows, n = self._read_push(rows, n)
        if n.dtype == bool:
            return ring_rows.swap_chosen(self, rows, n)
        return ring_rows.swap(self, rows, n)

    def latest(self, k: int) -> PyTree:
        """The last `k` rows, oldest first. If the ring holds fewer, zeros come before them."""
        self._check()
        k = static_size(k, "k")
        if k > self.capacity:
            raise IndexError(f"k is {k}, but the ring holds at most {self.capacity} rows.")
        return ring_rows.latest(self, k)

    def sample(self, key: Array, k: int, length: int | None = None) -> PyTree:
        """`k` of the rows held, or `k` runs of them, drawn uniformly and with replacement.

        Args:
            key: A PRNG key.
            k: The number of draws.
            length: Makes each draw this many consecutive rows, oldest first, so that a leaf is
                `[k, length, ...]`. A run never crosses from the newest row to the oldest.

        Raises:
            IndexError: The ring is known to hold too few rows. If its size is traced, the result
                is zeros, and `checkify` reports it.
        """
        k = static_size(k, "k")
        if length is None:
            return ring_rows.get(self, self.sample_indices(key, k))
        length = static_size(length, "length", 1)
        if length > self.capacity:
            raise IndexError(
                f"length is {length}, but the ring holds at most {self.capacity} rows."
            )
        return ring_rows.sample_runs(self, key, self._size_for(length), k, length)

    def sample_indices(self, key: Array, k: int) -> Array:
        """The indices into `stored` of the rows that `sample(key, k)` gives, for `get` and `set`.

        An index names the same row until a push overwrites it.
        """
        return jax.random.randint(key, (static_size(k, "k"),), 0, self._size_for(1), np.int32)

    def get(self, indices: ArrayInput) -> PyTree:
        """The rows at `indices`, of any shape, each from 0 to `size - 1`.

        Raises:
            IndexError: An index is known to hold no row. A traced one gives zeros, and `checkify`
                reports it.
        """
        return ring_rows.get(self, self._read_indices(indices))

    def set(self, indices: ArrayInput, rows: PyTree) -> Self:
        """Returns the ring with the rows at `indices` replaced. Of repeated ones, the last wins.

        Args:
            indices: As for `get`. A traced one that holds no row is left out.
            rows: A pytree like the example, with the axes of `indices` leading on each leaf. A part
                that is `None` stays as it is, as when only priorities change.
        """
        index = self._read_indices(indices)
        held = (index >= 0) & (index < self.size)

        def write(rows: PyTree, stored: PyTree) -> PyTree:
            if rows is None:
                return stored
            return at(stored)[jnp.where(held, index, 0)].set(rows, where=held)

        def is_part(x: object) -> bool:
            return x is None or is_numbers(x)

        try:
            jax.tree.map(lambda *_: None, rows, self.stored, is_leaf=is_part)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"rows must have the structure of the ring's example. {error}"
            ) from None
        stored = jax.tree.map(write, rows, self.stored, is_leaf=is_part)
        return dataclasses.replace(self, stored=stored)

    def _size_for(self, rows: int) -> Indices:
        """The size, once it is checked to be enough to sample a run of `rows`."""
        self._check()
        size, _ = known_or_traced(self.size, "size")
        return check(Rule(_too_few, (rows,)), size)[0]

    def _read_indices(self, indices: ArrayInput) -> Indices:
        self._check()
        index = read_integers(indices, "indices")
        size, _ = known_or_traced(self.size, "size")
        if are_known(index):
            why = f"the ring's capacity is {self.capacity}"
            (index,) = check(in_range("indices", 0, self.capacity - 1, why), index)
            index = saturate(index)
        return saturate(check(Rule(_not_held), index, size)[0])

    def _summary(self) -> Summary:
        leaves = named_leaves(self)
        arrays = is_array(self.cursor) and all(is_array(x) for _, x in leaves)
        if not (arrays and leaves[0][1].ndim > self.cursor.ndim):
            return Summary("RingBuffer", leaves)
        facts: dict[str, object] = {"capacity": self.capacity}
        gauges = []
        size = peek(self.size)
        if size is not None:
            facts["size"] = size.ravel().tolist() if size.ndim else int(size)
            gauges = [
                Gauge(f"rows {', '.join(map(str, i))}".strip(), int(n), self.capacity)
                for i, n in np.ndenumerate(size)
            ]
        return Summary("RingBuffer", leaves, facts, gauges, inline=len(leaves) - 2)

    def _check(self) -> None:
        require_fields_alive(self)
        if self.cursor.ndim:
            raise ValueError(
                f"This RingBuffer has extra leading axes: its size is {describe(self.size)}. "
                "Use it under jax.vmap."
            )

    def _read_push(self, rows: PyTree, n: ArrayInput | None) -> tuple[PyTree, Indices]:
        self._check()
        rows = self._read_rows(rows)
        return rows, _read_n(n, ring_rows.row_count(rows))

    def _read_rows(self, rows: PyTree) -> PyTree:
        structure: PyTreeDef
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
        return structure.unflatten(arrays)


def _read_n(n: ArrayInput | None, count: int) -> Indices:
    """How many of `count` rows to push, or a boolean for each."""
    if n is None:
        n = count
    else:
        chosen, kind = known_or_traced(n, "n")
        if kind is bool and chosen.ndim:
            if chosen.shape != (count,):
                raise ValueError(
                    f"n must have a boolean for each of {count} rows; got shape {chosen.shape}."
                )
            return chosen.astype(bool)
    return bounded_integers(n, "n", (), count, f"{count} rows are given")


def _too_few(xp: ModuleType, rows: int, size: Indices) -> Iterator[Violation]:
    message = "The ring is empty, so there is nothing to sample. Push rows first."
    if rows > 1:
        message = f"The ring holds {{size}} rows, too few for a run of {rows}. Push more first."
    yield Violation(xp.asarray(size < rows), message, {"size": size})


def _not_held(xp: ModuleType, index: Indices, size: Indices) -> Iterator[Violation]:
    yield Violation(
        xp.asarray((saturate(index) < 0) | (saturate(index) >= size)),
        "The ring has no row at index {index}: it holds {size} rows, from index 0.",
        {"index": index, "size": xp.broadcast_to(size, index.shape)},
    )

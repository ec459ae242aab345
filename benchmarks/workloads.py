"""The six ragged copies that are measured, and the JAX and PyTorch idioms for them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

# (source, destination, n, source_offset, destination_offset) -> destination
Copy = Callable[..., Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    source_rows: int
    destination_rows: int
    width: int
    n: np.ndarray
    source_offset: np.ndarray
    destination_offset: np.ndarray

    @property
    def vectors(self) -> list[Array]:
        return [
            jnp.asarray(x, "int32") for x in (self.n, self.source_offset, self.destination_offset)
        ]

    @property
    def spans(self) -> list[list[int]]:
        return np.stack([self.n, self.source_offset, self.destination_offset], 1).tolist()

    @property
    def packs(self) -> bool:
        """Whether the segments fill the destination, in order."""
        in_order = np.array_equal(self.destination_offset, _packed(self.n))
        return in_order and self.n.sum() == self.destination_rows

    def nbytes(self, dtype: str) -> int:
        """The bytes that are moved."""
        return int(self.n.sum()) * self.width * np.dtype(dtype).itemsize

    def source(self, dtype: str) -> np.ndarray:
        shape = self.source_rows, self.width
        return np.random.default_rng(1).integers(1, 7, shape, dtype=np.int8).astype(dtype)

    def expected(self, source: np.ndarray) -> np.ndarray:
        result = np.zeros((self.destination_rows, self.width), source.dtype)
        for n, read, at in self.spans:
            result[at : at + n] = source[read : read + n]
        return result


def _packed(n: np.ndarray) -> np.ndarray:
    return np.cumsum(n) - n


def into_slots(n: np.ndarray, slot: int, width: int) -> Workload:
    """From packed rows to a random place in each slot."""
    at = np.arange(len(n)) * slot + np.random.default_rng(2).integers(0, slot - n + 1)
    return Workload(int(n.sum()), len(n) * slot, width, n, _packed(n), at)


def from_slots(n: np.ndarray, slot: int, width: int) -> Workload:
    """From the start of each slot to packed rows."""
    return Workload(len(n) * slot, int(n.sum()), width, n, np.arange(len(n)) * slot, _packed(n))


def decode(slot: int = 512) -> Workload:
    return into_slots(np.ones(32, int), slot, 1024)


def workloads(elements: int = 0) -> dict[str, Workload]:
    """The bulk workloads repeat their lengths until they move `elements`; the others are short."""
    rng = np.random.default_rng(0)
    few = rng.integers(1, 65, 8)

    def bulk(layout: Callable[..., Workload], n: np.ndarray, slot: int, width: int) -> Workload:
        return layout(np.tile(n, max(1, -(-elements // int(n.sum() * width)))), slot, width)

    return {
        "decode": decode(),
        "prefill": bulk(into_slots, rng.integers(16, 512, 16), 1024, 1024),
        "pack": bulk(
            from_slots, rng.lognormal(np.log(100), 0.8, 64).clip(1, 512).astype(int), 512, 768
        ),
        "sparse": Workload(
            65536, int(few.sum()), 256, few, rng.integers(0, 65472, 8), _packed(few)
        ),
        "tiny": bulk(from_slots, rng.integers(1, 17, 8192), 16, 16),
        "tokens": bulk(from_slots, rng.integers(1, 513, 4096), 512, 1),
    }


def gather_scatter(source: Array, destination: Array, n: Array, read: Array, at: Array) -> Array:
    """A gather and a scatter over as many rows as the source has."""
    row, ends = jnp.arange(len(source)), jnp.cumsum(n)
    segment = jnp.searchsorted(ends, row, side="right")
    step = row - (ends - n)[segment]
    target = jnp.where(row < ends[-1], at[segment] + step, len(destination))
    return destination.at[target].set(source[read[segment] + step], mode="drop")


def where_take(source: Array, destination: Array, n: Array, read: Array, at: Array) -> Array:
    """`where` and `take` over every destination row. It needs `at` sorted, as it is here."""
    row = jnp.arange(len(destination))
    segment = jnp.searchsorted(at, row, side="right") - 1
    step = row - at[segment]
    rows = jnp.take(source, read[segment] + step, axis=0, mode="clip")
    return jnp.where(((step >= 0) & (step < n[segment]))[:, None], rows, destination)


def row_scatter(source: Array, destination: Array, n: Array, read: Array, at: Array) -> Array:
    """One row scatter. It serves only packed segments of one row each."""
    return destination.at[at].set(source)


def idioms(workload: Workload) -> dict[str, Copy]:
    usable = [gather_scatter, where_take, *[row_scatter] * bool((workload.n == 1).all())]
    return {idiom.__name__: idiom for idiom in usable}


def torch_idioms(workload: Workload, source: Any, destination: Any) -> dict[str, Callable[[], Any]]:
    """In-place copies between two tensors. Those that slice have the segments as Python numbers."""
    import torch

    spans, total = workload.spans, int(workload.n.sum())
    n, read, at = torch.tensor(spans).T.contiguous()

    def rows(*offsets: Any) -> list[Any]:
        step, starts = torch.arange(total), n.cumsum(0) - n
        return [step + torch.repeat_interleave(x - starts, n, output_size=total) for x in offsets]

    def copy_each() -> None:
        for n, read, at in spans:
            destination[at : at + n] = source[read : read + n]

    def cat() -> None:
        torch.cat([source[read : read + n] for n, read, _ in spans], out=destination)

    def index_select() -> None:
        torch.index_select(source, 0, *rows(read), out=destination)

    def index_copy() -> None:
        destination.index_copy_(0, at if total == len(spans) else rows(at)[0], source)

    def index_put() -> None:
        destination[at if total == len(spans) else rows(at)[0]] = source

    # Every workload either fills its destination or uses all of its source, in order.
    usable = [copy_each, *([cat, index_select] if workload.packs else [index_copy, index_put])]
    return {idiom.__name__: idiom for idiom in usable}

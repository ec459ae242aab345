"""How the TPU kernel cuts a segment into pieces, and moves one.

A TPU tiles the last two axes of an array. Rows with axes of their own are whole tiles, and pass
through unchanged. Flat rows share their tiles, so they are shifted into windows of the destination.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


class Transfer(NamedTuple):
    """One DMA between two refs."""

    source: Ref
    destination: Ref
    needed: Array | bool = True


class Piece(NamedTuple):
    """One trip through a slot of the buffers."""

    start: Array  # its first row in the destination
    fetches: list[Transfer]
    prepare: Callable[[], None]
    stores: list[Transfer]


class Chunks(NamedTuple):
    """Up to `size` rows that are whole tiles, with one DMA for each bit of their count."""

    size: int

    def reach(self, n: Array, at: Array) -> Array:
        return n

    def piece(
        self,
        segment: Sequence[Array],
        j: Array,
        band: Array,
        source: Ref | None,
        out: Ref,
        via: Sequence[Ref],
    ) -> Piece:
        n, read, at = segment
        done = j * self.size
        count = jnp.minimum(n - done, self.size)
        fetches, stores = [], []
        for rows in (1 << bit for bit in range(self.size.bit_length())):
            before = count & (-2 * rows)  # the rows of the higher bits
            needed = (count & rows) != 0
            held = via[0].at[pl.ds(before, rows)]
            stores.append(Transfer(held, out.at[pl.ds(at + done + before, rows)], needed))
            if source is not None:
                fetches.append(Transfer(source.at[pl.ds(read + done + before, rows)], held, needed))

        def prepare() -> None:
            if source is None:
                via[0][...] = jnp.zeros(via[0].shape, out.dtype)

        return Piece(at + done, fetches, prepare, stores)


class Windows(NamedTuple):
    """`size` flat rows of the destination that begin at a tile, which are all written back."""

    size: int
    tile: int
    width: int
    across: int  # 1 if rows lie along the last axis, with a band of `width` for each of a batch

    def reach(self, n: Array, at: Array) -> Array:
        return jnp.where(n > 0, (at & (self.tile - 1)) + n, 0)

    def _aligned(self, ref: Ref, row: Array, count: int, band: Array) -> tuple[Array, Ref]:
        last = ref.shape[self.across] - count
        start = pl.multiple_of(jnp.clip(row & -self.tile, 0, last), self.tile)
        rows = pl.ds(start, count)
        columns = pl.ds(pl.multiple_of(band * self.width, self.width), self.width)
        if self.across:
            return start, ref.at[columns, rows]
        return start, ref.at[rows, columns]

    def piece(
        self,
        segment: Sequence[Array],
        j: Array,
        band: Array,
        source: Ref | None,
        out: Ref,
        via: Sequence[Ref],
    ) -> Piece:
        n, read, at = segment
        window, incoming = via
        longer = self.size + self.tile
        out_band, origin = band, 0
        if self.across:
            out_band = lax.div(at, np.int32(out.shape[1]))
            origin = out_band * out.shape[1]
        start, rows = self._aligned(out, at - origin + j * self.size, self.size, out_band)
        start = start + origin
        fetches = [Transfer(rows, window)]
        if source is not None:
            wanted = start - at + read
            found, source_rows = self._aligned(source, wanted, longer, band)
            fetches.append(Transfer(source_rows, incoming))

        def prepare() -> None:
            new = jnp.zeros(window.shape, np.int32)
            if source is not None:
                shift = lax.rem(found - wanted + 2 * longer, np.int32(longer))
                new = pltpu.roll(_widen(incoming[...]), shift, self.across)
                new = new[: window.shape[0], : window.shape[1]]
            row = start + lax.broadcasted_iota(np.int32, window.shape, self.across)
            merged = jnp.where((row >= at) & (row < at + n), new, _widen(window[...]))
            window[...] = lax.bitcast_convert_type(merged.astype(_integer(window)), window.dtype)

        return Piece(start, fetches, prepare, [Transfer(window, rows)])


def _integer(x: Array | Ref) -> np.dtype:
    return np.dtype(f"int{8 * x.dtype.itemsize}")


def _widen(x: Array) -> Array:
    """The bits of `x` in 32-bit lanes, the only ones that roll by single rows."""
    return lax.bitcast_convert_type(x, _integer(x)).astype(np.int32)

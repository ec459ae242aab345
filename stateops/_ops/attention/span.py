"""Some tiles of queries against consecutive rows of their slots: the reads and the softmax."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.tracing import broadcasting
from stateops._ops.attention import products
from stateops._ops.attention.case import Operands, Options
from stateops._ops.attention.slices import Run, Slices
from stateops._ops.attention.tiling import Sums, Tiles

ROWS = "k", "v", "k_scales", "v_scales"
Parts = Mapping[str, Array]  # of the operands with these names


@dataclasses.dataclass(frozen=True)
class Span:
    """`count` rows of each slot, from row `start`. Position `p` has row `p % capacity`."""

    x: Operands
    options: Options
    tiles: Tiles
    start: Array | np.int32
    count: int
    repeated: Array | None = None  # so many at its start belong to the span before

    @classmethod
    def whole(cls, x: Operands, options: Options, tiles: Tiles) -> "Span":
        return cls(x, options, tiles, np.int32(0), options.capacity)

    def positions(self) -> Array:
        """`[1 or tiles, count]`, counted as `Tiles.first` is."""
        rows = jnp.arange(self.count, dtype=np.int32)[None] + self.start
        if self.tiles.origin is None:
            return rows
        return (rows - self.tiles.origin) % self.options.capacity

    @broadcasting()
    def between(self, first: Array, stop: Array) -> Array:
        """For bounds of `[tiles, T]`, which rows lie within them: `[tiles, T, count]`."""
        positions = self.positions()[:, None]
        inside = (first[..., None] <= positions) & (positions < stop[..., None])
        if self.repeated is None:
            return inside
        return inside & (jnp.arange(self.count, dtype=np.int32) >= self.repeated)

    def where(self, name: str) -> Slices:
        """The part of an operand that the span uses."""
        x, tiles = self.x, self.tiles
        if name == "bias":
            return self._in_bias()
        if x.table is None:
            run = Run(2, x.held_layer * self.options.capacity + self.start, self.count)
            return Slices({} if tiles.slot is None else {0: tiles.slot}, run)
        size = x.k.shape[1]
        pages = tiles.of_slots(x.pages)
        positions = self.positions()
        if tiles.origin is None:
            return Slices({0: pages[:, positions[0] // size], 1: positions % size})
        positions += tiles.origin
        entries = positions // size % pages.shape[1]
        return Slices({0: jnp.take_along_axis(pages, entries, 1, mode="clip"), 1: positions % size})

    def _in_bias(self) -> Slices:
        slot, token = self.tiles.slot, self.tiles.token
        slots, _, tokens, _ = self.x.bias.shape
        picks = {}
        if token is not None and tokens > 1:
            picks = {2: token[0]} if slot is None else {0: slot[:, None], 2: token}
        elif slot is not None and slots > 1:
            picks = {0: slot}
        return Slices(picks, Run(3, self.start, self.count))

    @broadcasting()
    def read(self, *names: str) -> Parts:
        """The parts of those of these operands that the call has, in the dtype of the sums."""
        parts = {}
        for name in names:
            operand = getattr(self.x, name)
            if operand is not None:
                parts[name] = self.where(name).read(operand).astype(self.x.sum_dtype)
        return parts

    @broadcasting()
    def rows(self, parts: Parts | None = None) -> list[Array]:
        """The keys and the values, `[tiles, heads, count, ...]`, zero where no query sees them."""
        x, tiles = self.x, self.tiles
        parts = parts or self.read(*ROWS)
        seen = self.between(tiles.first.min(1, keepdims=True), tiles.stop.max(1, keepdims=True))

        def by_head(name: str, odd: int) -> Array:
            if x.table is None:
                return parts[name]
            found = parts[name.replace("v", "k")]  # pages hold the values beside the keys
            return found.reshape(*found.shape[:2], x.heads, 2, -1)[:, :, :, odd].swapaxes(1, 2)

        def widened(name: str, odd: int, width: int) -> Array:
            rows = by_head(name, odd)[..., :width]
            if x.k_scales is not None:
                rows *= by_head(f"{name}_scales", odd)
            return jnp.where(seen[..., None], rows, 0)

        return [widened("k", 0, x.q.shape[-1]), widened("v", 1, self.options.value_dim)]

    def bias(self, parts: Parts | None = None) -> Array:
        """It broadcasts to `[tiles, heads, group, T, count]`."""
        bias = (parts or self.read("bias"))["bias"]
        return bias.reshape(len(bias), min(self.x.heads, bias.shape[1]), -1, *bias.shape[2:])

    @broadcasting()
    def scores(self, products: Array, parts: Parts | None = None) -> Array:
        """The scores, given the `products` of the queries and the keys. Hidden ones are -inf."""
        scores, cap = products, self.options.soft_cap
        visible = self.between(self.tiles.first, self.tiles.stop)[:, None, None]
        if cap is not None:
            scores = cap * jnp.tanh(scores / cap)
        if self.x.bias is not None:
            bias = self.bias(parts)
            scores = scores + bias
            visible = visible & (bias != -np.inf)
        return jnp.where(visible, scores, -np.inf)

    def sums(self, rows: list[Array], product: products.Product = products.matrix) -> Sums:
        """The softmax over the keys and values `rows`."""
        scores = self.scores(product(self.tiles.q, rows[0], 3))
        peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
        weights = jnp.exp(scores - peak)
        return Sums(peak, weights.sum(-1, keepdims=True), product(weights, rows[1], 2))

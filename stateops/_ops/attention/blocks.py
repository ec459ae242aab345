"""Attention and its gradient in plain JAX, with the memory of one block of scores at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core.tracing import broadcasting
from stateops._ops.attention import products, tiling
from stateops._ops.attention.case import Case, Operands, Saved, TrainingBackend, over_batch
from stateops._ops.attention.loops import Loops, follows_lengths
from stateops._ops.attention.span import ROWS, Parts, Span
from stateops._ops.attention.tiling import Sums, Tiles

Read = TypeVar("Read")


class _Blocks(TrainingBackend):
    def attend(self, case: Case, x: Operands) -> Array:
        def one(x: Operands) -> Array:
            return tiling.attend(x, case.options, functools.partial(_quickest_sums, case, x))

        return over_batch(one, x)

    def save(self, case: Case, x: Operands) -> Saved:
        def one(x: Operands) -> Saved:
            return tiling.save(x, case.options, functools.partial(_sums, case, x, products.matrix))

        return over_batch(one, x)

    def gradients(
        self, case: Case, x: Operands, statistics: Array, cotangent: Array
    ) -> Mapping[str, Array]:
        return over_batch(functools.partial(_gradients, case), x, statistics, cotangent)


IMPLEMENTATION = _Blocks()


def _sums(
    case: Case, x: Operands, product: products.Product, tiles: Tiles, uneven: bool = False
) -> Sums:
    loops = Loops.plan(case, x, tiles, uneven)

    def add(span: Span, sums: Sums) -> Sums:
        return sums.merge(span.sums(_late(case, span, span.rows), product))

    def of_part(_: None, tiles: Tiles) -> tuple[None, Sums]:
        return None, loops.over_rows(add, _empty(case, tiles), tiles)

    return loops.over_queries(of_part, None, tiles)[1]


def _empty(case: Case, tiles: Tiles) -> Sums:
    zeros = jnp.zeros_like(tiles.q[..., :1])
    values = jnp.broadcast_to(zeros, (*zeros.shape[:-1], case.options.value_dim))
    return Sums(zeros + jnp.finfo(zeros.dtype).min, zeros, values)


def _late(case: Case, span: Span, read: Callable[[], Read]) -> Read:
    """`read()`. Without a branch in the way, XLA may convert all the rows before the loop."""
    is_wide = span.x.k.dtype == span.x.sum_dtype
    if is_wide or span.repeated is None or case.target.host_runs_control_flow:
        return read()
    return lax.cond(span.repeated >= 0, read, lambda: jax.tree.map(jnp.zeros_like, read()))


def _quickest_sums(case: Case, x: Operands, tiles: Tiles) -> Sums:
    capacity = case.options.capacity
    _, _, group, tokens, head_dim = tiles.q.shape
    sums = functools.partial(_sums, case, x, products.fastest(case), tiles)
    as_stored = x.table is None and x.k.shape[2] == capacity and x.k.dtype == tiles.q.dtype
    few_queries = 8 * group * tokens <= head_dim
    if x.packed or not (follows_lengths(case) and few_queries):
        return sums()
    seen = jnp.maximum(tiles.stop.max(1) - tiles.first.min(1), 0).astype(np.float32)

    def by_blocks() -> Sums:
        if Loops.plan(case, x, tiles).tiles == Loops.plan(case, x, tiles, uneven=True).tiles:
            return sums()
        # Slots that take turns cost twice as much for each row, since their blocks use one core.
        return lax.cond(2 * seen.mean() < seen.max(), functools.partial(sums, uneven=True), sums)

    if not as_stored:
        return by_blocks()
    # XLA can read these rows without a copy, twice as fast as by blocks, but only unmasked.
    # A stale value has a weight of 0, so it either adds nothing or shows as NaN.
    empty = _empty(case, tiles)
    quick = lax.cond(
        2 * seen.mean() > capacity,
        lambda: Span.whole(x, case.options, tiles).sums([x.k, x.v]),
        lambda: empty._replace(values=empty.values + np.nan),
    )
    return lax.cond(jnp.isnan(quick.values).any(), by_blocks, lambda: quick)


@broadcasting()
def _gradients(case: Case, x: Operands, statistics: Array, cotangent: Array) -> Parts:
    layout = tiling.Tiling(x, case.options)
    loops = Loops.plan(case, x, layout.tiles)

    def of_part(
        totals: Parts, tiles: Tiles, statistics: Array, cotangent: Array
    ) -> tuple[Parts, Array]:
        def add(span: Span, carry: tuple[Parts, Array]) -> tuple[Parts, Array]:
            totals, dq = carry
            parts = _late(case, span, lambda: span.read(*ROWS, "bias"))
            moving = {name: parts[name] for name in totals}
            share = functools.partial(_share, span, parts, statistics, cotangent)
            more, more_dq = jax.grad(share, (0, 1))(moving, tiles.q)
            totals = {name: span.where(name).add(a, more[name]) for name, a in totals.items()}
            return totals, dq + more_dq

        return loops.over_rows(add, (totals, jnp.zeros_like(tiles.q)), tiles)

    names = [name for name in (*ROWS, "bias") if name in case.wanted]
    zeros: Parts = {name: jnp.zeros_like(getattr(x, name), x.sum_dtype) for name in names}
    given = layout.tiled(statistics), layout.tiled(cotangent)
    totals, dq = loops.over_queries(of_part, zeros, layout.tiles, *given)
    return {**totals, "q": layout.untiled(dq)}


def _share(
    span: Span, parts: Parts, statistics: Array, cotangent: Array, moving: Parts, q: Array
) -> Array:
    """A number whose gradient is the span's share of that of `cotangent . out`.

    The peak and the total are constants here. Subtracting `mean` makes up for that.
    """
    parts = {**parts, **moving}
    peak, inverse, mean = jnp.split(statistics, 3, -1)
    k, v = span.rows(parts)
    shifted = span.scores(products.matrix(q, k, 3), parts) - peak
    # The forward pass may have summed in another order, and rounded a score down.
    shifted -= lax.stop_gradient(jnp.maximum(shifted, 0))
    return (jnp.exp(shifted) * inverse * (products.matrix(cotangent, v, 3) - mean)).sum()

"""Attention in plain JAX, with no loop. It is the reference, and gives higher derivatives."""

from jax import Array

from stateops._ops.attention import products, tiling
from stateops._ops.attention.case import Backend, Case, Operands, Options, over_batch
from stateops._ops.attention.span import Span


def reference(options: Options, x: Operands, product: products.Product = products.matrix) -> Array:
    """Attention over the whole capacity at once, in the dtype of the sums."""

    def one(x: Operands) -> Array:
        def over_rows(tiles: tiling.Tiles) -> tiling.Sums:
            span = Span.whole(x, options, tiles)
            return span.sums(span.rows(), product)

        return tiling.save(x, options, over_rows).out

    return over_batch(one, x)


class _Xla(Backend):
    def attend(self, case: Case, x: Operands) -> Array:
        return reference(case.options, x, products.fastest(case)).astype(x.q.dtype)


IMPLEMENTATION = _Xla()

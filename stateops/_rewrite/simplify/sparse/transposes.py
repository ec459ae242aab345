"""The gradients of a static slice and of a ragged read become writes into zeros.

JAX pads the first, and our own kernel makes the second. As writes, the other rules see how few rows
they have. Only values are moved, except that a row's terms may be summed in another order.
"""

import jax.numpy as jnp
from jax import Array

from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.ir.thresholds import is_large, is_sparse
from stateops._rewrite.ir.values import is_narrow_float, known
from stateops._rewrite.ir.writes import RaggedWrite
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["pad"], Stage.SIMPLIFY, done=None)
def pad_as_write(result: Value, context: Context) -> Rewrite | None:
    """Matches a small value that is padded with zeros to be added to a cotangent."""
    node = result.node
    if node is None or not is_large(result) or not _is_a_term(result):
        return None
    (part, padding), config = node.operands, node.params["padding_config"]
    if known(padding) != 0 or not part.size or not is_sparse(result, 1, part.shape):
        return None
    if any(low < 0 or high < 0 for low, high, _ in config):
        return None
    key = tuple(
        slice(low, size - high, gap + 1)
        for (low, high, gap), size in zip(config, result.shape, strict=True)
    )

    def written() -> Array:
        return jnp.broadcast_to(padding.load(), result.shape).at[key].set(part.load())

    return Rewrite(result, lambda: result.graph.replace(result, emit(node, written)))


@rule(["ragged_take"], Stage.SIMPLIFY, done=None)
def take_as_write(result: Value, context: Context) -> Rewrite | None:
    """Matches the cotangent of a large source, of which a ragged copy has read a few rows."""
    node = result.node
    if node is None or result is not node.results[0] or not is_large(result):
        return None
    take = RaggedWrite.from_node(node)
    if not _is_a_term(result) or is_narrow_float(result.dtype) or not take.capacity:
        return None
    if not is_sparse(result, take.count, take.sizes):
        return None

    def written() -> Array:
        source, destination = take.load_both()
        rows = destination.read(take.buffer.load()).reshape(source.count, *source.sizes)
        return source.add(jnp.zeros(result.shape, result.dtype), rows)

    return Rewrite(result, lambda: result.graph.replace(result, emit(node, written)))


def _is_a_term(value: Value) -> bool:
    return all(user.name == "add_any" for user in value.users)

"""Causal attention over keys and values that are stored head-major."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def attention(q: Array, k: Array, v: Array, last: Array, first_row: Array, capacity: int) -> Array:
    """Attention for one head of one slot.

    Args:
        q: Scaled queries, `[queries, head_dim]`.
        k: Keys, `[rows, head_dim]`.
        v: Values, the same. Those that no query may see must be finite.
        last: The last position that each query may see.
        first_row: The row at position 0.
        capacity: The number of positions.
    """
    k, v = (lax.dynamic_slice_in_dim(x, first_row, capacity).astype(q.dtype) for x in (k, v))
    scores = jnp.where(jnp.arange(capacity) <= last[:, None], q @ k.T, -jnp.inf)
    return jax.nn.softmax(scores) @ v

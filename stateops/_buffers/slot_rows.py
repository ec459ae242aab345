"""Writing to, and moving between, the slots of an array `[slots, heads, rows, width]`.

The layers of a head lie end to end in its rows, so that a layer is only an offset, while slots and
heads stay axes that a mesh can split.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core import bits
from stateops._core.tracing import mesh_of
from stateops._ops.copy_within import copy_within, in_chunks
from stateops._ops.ragged_copy.api import sequence_slice

_copy = functools.partial(sequence_slice, mode="drop")


def write(x: Array, source: Array, axes: tuple[Any, Any], *segments: Array) -> Array:
    """Copies the same `[slots, ...]` segments for each head. `axes` are the source's for both."""
    heads = jax.vmap(_copy, (axes[1], 0, None, None, None))
    return jax.vmap(heads, (axes[0], 0, 0, 0, 0))(source, x, *segments)


def take(x: Array, parents: Array, n: Array) -> Array:
    """Gives slot `i` the first `n[i, layer]` rows of each layer of its parent.

    `parents` has a valid index for each slot, or one for all.
    """
    mesh, (slots, heads, _, width) = mesh_of(jax.typeof(x)), x.shape
    capacity = x.shape[2] // n.shape[1]
    if in_chunks(x):
        own = jnp.arange(slots * heads * n.shape[1], dtype=np.int32).reshape(slots, -1) * capacity
        reads = jnp.broadcast_to(own[parents], own.shape)
        segments = (y.ravel() for y in (jnp.tile(n, (1, heads)), reads, own))
        return copy_within(x.reshape(-1, width), *segments, capacity).reshape(x.shape)

    # With no loop of unknown length. As a gather, so that only the parents travel between devices.
    def gather(parents: Array, x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        spec = jax.P(*sharding.spec[:1] * (len(parents) > 1) or [None], *sharding.spec[1:])
        out = sharding.update(spec=spec) if mesh.explicit_axes else None
        return x.at[parents].get(mode="clip", out_sharding=out)

    rows = bits.exactly(gather, parents)(x)
    starts = 0 * n + jnp.arange(n.shape[1], dtype=np.int32)[None] * capacity
    source, axis = (rows, 0) if len(parents) > 1 else (rows[0], None)
    return write(x, source, (axis, 0), n, starts, starts)

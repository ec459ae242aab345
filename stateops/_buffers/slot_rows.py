"""Writing to, and moving between, the slots of an array `[slots, heads, rows, width]`.

The layers of a head lie end to end in its rows, so that a layer is only an offset, while slots and
heads stay axes that a mesh can split.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._core.tracing import mesh_of, vary_like
from stateops._dispatch.target import Target, target_of
from stateops._ops.ragged_copy.api import sequence_slice

_CHUNK_BYTES = 512 << 10  # this much is read at a time, and stays in the cache until it is written
_copy = functools.partial(sequence_slice, mode="drop")


def write(x: Array, source: Array, axes: tuple[Any, Any], *segments: Array) -> Array:
    """Copies the same `[slots, ...]` segments for each head. `axes` are the source's for both."""
    heads = jax.vmap(_copy, (axes[1], 0, None, None, None))
    return jax.vmap(heads, (axes[0], 0, 0, 0, 0))(source, x, *segments)


def take(x: Array, parents: Array, n: Array) -> Array:
    """Gives slot `i` the first `n[i, layer]` rows of each layer of its parent.

    `parents` has a valid index for each slot, or one for all.
    """
    mesh = mesh_of(jax.typeof(x))
    if target_of(x) == Target("cpu") and not mesh.explicit_axes and x.size < MAX_INDEX:
        return _in_chunks(x, jnp.broadcast_to(parents, n.shape[:1]), n)

    # With no loop of unknown length. As a gather, so that only the parents travel between devices.
    def gather(parents: Array, x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        spec = jax.P(*sharding.spec[:1] * (len(parents) > 1) or [None], *sharding.spec[1:])
        out = sharding.update(spec=spec) if mesh.explicit_axes else None
        return x.at[parents].get(mode="clip", out_sharding=out)

    rows = bits.exactly(gather, parents)(x)
    starts = 0 * n + jnp.arange(n.shape[1], dtype=np.int32)[None] * (x.shape[2] // n.shape[1])
    source, axis = (rows, 0) if len(parents) > 1 else (rows[0], None)
    return write(x, source, (axis, 0), n, starts, starts)


@jax.custom_jvp
def _in_chunks(x: Array, parents: Array, n: Array) -> Array:
    """`take` through a small buffer, as far as the longest sequence that moves."""
    (slots, heads, rows, width), layers = x.shape, n.shape[1]
    capacity, runs = rows // layers, slots * heads * layers
    size = int(np.clip(_CHUNK_BYTES // (runs * width * x.dtype.itemsize), 1, capacity))
    own = jnp.arange(runs, dtype=np.int32).reshape(slots, -1)
    reads, writes = (own[parents] * capacity).ravel(), (own * capacity).ravel()
    n, inside = jnp.tile(n, (1, heads)).ravel(), own.ravel() * size

    def move(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, chunk = carry
        count = jnp.clip(n - i * size, 0, size)
        chunk = _copy(x, chunk, count, reads + i * size, inside)
        return _copy(chunk, x, count, inside, writes + i * size), chunk

    carry = x.reshape(-1, width), jnp.zeros((runs * size, width), x.dtype)
    carry = jax.tree.map(lambda a: vary_like(a, x, reads, n), carry)
    return lax.fori_loop(np.int32(0), -(-n.max() // size), move, carry)[0].reshape(x.shape)


@_in_chunks.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (x, parents, n), tangent = primals, tangents[0]
    if tangent.dtype != jax.dtypes.float0:
        held = jnp.arange(x.shape[2] // n.shape[1], dtype=np.int32)[None, None] < n[..., None]
        tangent = jnp.where(held.reshape(len(x), 1, -1, 1), tangent[parents], tangent)
    return _in_chunks(x, parents, n), tangent

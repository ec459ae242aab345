"""Writing to, erasing, and moving between the slots of an array `[slots, heads, rows, width]`.

The layers of a head lie end to end in its rows, so that a layer is only an offset, while slots and
heads stay axes that a mesh can split.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from stateops._core import bits, compat
from stateops._core.arrays import ceil_div
from stateops._core.tracing import broadcasting, mesh_of, vary_like
from stateops._dispatch.target import target_of
from stateops._ops.copy_within import copy_within, in_chunks
from stateops._ops.ragged_copy.api import sequence_slice
from stateops._ops.rows import zero_rows
from stateops._xla import versions

_ZERO_BYTES = 16 << 10  # the zeros that a CPU copies from, again and again
_GATHER_BYTES = 128 << 20  # the most to gather at once, where the work can't follow the rows held

_copy = functools.partial(sequence_slice, mode="drop")


def write(x: Array, source: Array, axes: tuple[int | None, int | None], *segments: Array) -> Array:
    """Copies the same `[slots, ...]` segments for each head. `axes` are the source's for both."""
    heads = jax.vmap(_copy, (axes[1], 0, None, None, None))
    return jax.vmap(heads, (axes[0], 0, 0, 0, 0))(source, x, *segments)


@jax.custom_jvp
@broadcasting()
def erase(x: Array, n: Array, starts: Array) -> Array:
    """Zeroes runs of `n` rows, `[slots, layers, runs]`, from `starts` within each layer."""
    target = target_of(x)
    if target.partitioned and not mesh_of(jax.typeof(x)).explicit_axes:
        return _erase_partitioned(x, _in_runs(x, n, starts), target.platform)
    slots, layers, _ = n.shape
    capacity = x.shape[2] // layers
    starts += capacity * jnp.arange(layers, dtype=np.int32)[:, None]
    n, starts = n.reshape(slots, -1), starts.reshape(slots, -1)
    size = capacity
    if in_chunks(x):
        # Each pass visits every slot, so many slots get fewer and longer passes.
        size = min(capacity, max(_ZERO_BYTES // (x.shape[3] * x.dtype.itemsize), slots))
    zeros = zero_rows(size, x, skip=3)

    def erase_some(x: Array, done: Array | int) -> Array:
        return write(x, zeros, (None, None), jnp.minimum(n - done, size), 0 * n, starts + done)

    if not in_chunks(x):
        return erase_some(x, 0)

    # The loop carries `x` flat. XLA would copy an array of scales to "transpose" its axis of 1.
    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, flat = carry
        return done + size, erase_some(flat.reshape(x.shape), done).ravel()

    longest = _longest_p.bind(n.max())
    start = jnp.int32(0), vary_like(x.ravel(), n, starts)
    _, flat = lax.while_loop(lambda carry: carry[0] < longest, advance, start)
    return flat.reshape(x.shape)


# Under `vmap` it gives the largest of the batch, since `checkify` refuses a loop of batched length.
_longest_p = Primitive("stateops_longest")
_longest_p.def_impl(lambda n: n)
_longest_p.def_abstract_eval(lambda n: n)
mlir.register_lowering(_longest_p, lambda ctx, n: [n])
compat.def_batching(_longest_p, lambda xs, _: (_longest_p.bind(xs[0].max(initial=0)), None))


@erase.defjvp
@broadcasting()
def _(primals: tuple[Array, Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, n, starts = primals
    tangent = tangents[0]
    if tangent.dtype != jax.dtypes.float0:
        tangent = jnp.where(_in_runs(x, n, starts)[:, None, :, None], 0, tangent)
    return erase(x, n, starts), tangent


def _in_runs(x: Array, n: Array, starts: Array) -> Array:
    """Which rows of each slot the runs cover, `[slots, rows]`."""
    row = jnp.arange(x.shape[2] // n.shape[1], dtype=np.int32) - starts[..., None]
    return ((row >= 0) & (row < n[..., None])).any(2).reshape(len(x), -1)


def _erase_partitioned(x: Array, erased: Array, platform: str) -> Array:
    """On automatic mesh axes, where a loop over the rows that go would need a collective."""
    if platform == "tpu" or (platform == "cpu" and versions.cpu_converts(x.dtype)):
        return bits.select(erased[:, None, :, None], jnp.zeros_like(x), x)  # a scatter costs more
    count = x.shape[2]
    rows = jnp.where(erased, jnp.arange(count, dtype=np.int32), count)

    def scatter(x: Array, rows: Array) -> tuple[Array, None]:
        return jax.vmap(lambda slot, rows: slot.at[:, rows].set(0, mode="drop"))(x, rows), None

    if platform != "cpu":
        return scatter(x, rows)[0]
    # A CPU makes an array of the zeros that a scatter may write, so it takes a block at a time.
    size = min(count, max(1, _ZERO_BYTES // (x.shape[3] * x.dtype.itemsize)))
    rows = jnp.pad(rows, [(0, 0), (0, -count % size)], constant_values=count)
    return lax.scan(scatter, x, rows.reshape(len(x), -1, size).swapaxes(0, 1))[0]


@broadcasting()
def take(x: Array, parents: Array, n: Array) -> Array:
    """Gives slot `i` the first `n[i, layer]` rows of each layer of its parent.

    `parents` has a valid index for each slot, or one for all.
    """
    slots, heads, rows, width = x.shape
    capacity = rows // n.shape[1]
    if in_chunks(x):
        own = jnp.arange(slots * heads * n.shape[1], dtype=np.int32).reshape(slots, -1) * capacity
        reads = jnp.broadcast_to(own[parents], own.shape)
        segments = (y.ravel() for y in (jnp.tile(n, (1, heads)), reads, own))
        return copy_within(x.reshape(-1, width), *segments, capacity).reshape(x.shape)

    # With no loop of unknown length. As a gather, so that only the parents travel between devices.
    size = int(np.clip(_GATHER_BYTES // (len(parents) * heads * width * x.dtype.itemsize), 1, rows))
    starts = 0 * n + capacity * jnp.arange(n.shape[1], dtype=np.int32)

    def move_block(i: Array, x: Array) -> Array:
        begin = jnp.minimum(i * size, rows - size)  # the last block may step back
        block = bits.exactly(functools.partial(_gather, size), parents, begin)(x)
        low = jnp.maximum(starts, i * size)
        count = jnp.minimum(starts + n, begin + size) - low
        if len(parents) == 1:
            return write(x, block[0], (None, 0), count, low - begin, low)
        return write(x, block, (0, 0), count, low - begin, low)

    if size == rows:
        return move_block(jnp.int32(0), x)
    blocks = jnp.arange(ceil_div(rows, size), dtype=np.int32)
    return lax.scan(lambda x, i: (move_block(i, x), None), vary_like(x, parents, n), blocks)[0]


def _gather(size: int, parents: Array, begin: Array, x: Array) -> Array:
    """`size` rows of each of the `parents`."""
    sharding = jax.typeof(x).sharding
    out_sharding = None
    if mesh_of(jax.typeof(x)).explicit_axes:
        slots, *others = sharding.spec
        out_sharding = sharding.update(spec=jax.P(slots if len(parents) > 1 else None, *others))
    block = lax.dynamic_slice_in_dim(x, begin, size, 2)
    return block.at[parents].get(mode="clip", out_sharding=out_sharding)

"""Attention over pages by JAX's `ragged_paged_attention`, a Pallas kernel for TPUs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from stateops._ops.attention import tiling
from stateops._ops.attention.case import ROWS_IN_A_CIRCLE, Case, KernelBackend, Operands

_LANES = 128
# Blocks that fit the default limit on vector memory. JAX's tuned ones assume a raised limit.
_BLOCK_ROWS, _BLOCK_TOKENS = 256, 32


class _RaggedPaged(KernelBackend):
    platform = "tpu"

    def obstacle(self, case: Case) -> str | None:
        x, options = case.types, case.options
        if case.target.platform == "cpu":  # JAX's kernel reshapes refs, which no interpreter does
            return "it doesn't run on cpu"
        if why := super().obstacle(case):
            return why
        if x.table is None:
            return "it needs a PagedKVCache"
        if x.forgotten is not None:
            return ROWS_IN_A_CIRCLE
        if x.q.dtype != x.k.dtype or x.k.dtype.name not in ("bfloat16", "float32"):
            return "the queries and the stored rows must both be bfloat16, or both float32"
        if options.value_dim != x.q.shape[-1] or options.value_dim % _LANES:
            return f"head_dim and value_dim must be the same multiple of {_LANES}"
        if not options.causal or x.bias is not None or x.sinks is not None:
            return "it is causal, and takes no bias, mask or sinks"
        if x.window is not None and options.window is None:
            return "its window must be a Python int"
        try:
            kernel.get_min_heads_per_blk(x.q.shape[-2], 2 * x.heads, x.q.dtype, x.k.dtype)
        except ValueError:
            return f"it doesn't take {x.heads} heads of {x.k.dtype}"
        return None

    def attend(self, case: Case, x: Operands) -> Array:
        return tiling.attend_by_library(x, case.options, functools.partial(_over_rows, case, x))


IMPLEMENTATION = _RaggedPaged()


def _over_rows(case: Case, x: Operands, tiles: tiling.Tiles) -> Array:
    """The kernel takes the queries that see rows end to end, and only the slots that have some."""
    slots = len(x.n)
    q = jnp.moveaxis(tiles.q, 3, 1)
    sees = tiles.stop > 0
    slot = np.arange(slots) if tiles.slot is None else tiles.slot
    zeros = np.zeros(slots, np.int32)
    counts = jnp.asarray(zeros).at[slot].add(sees.sum(1, np.int32))
    lengths = jnp.asarray(zeros).at[slot].max(tiles.stop.max(1))
    (busy,) = jnp.nonzero(counts, size=slots)
    place = jnp.cumsum(sees).reshape(sees.shape) - 1
    tokens = x.q.size // q[0, 0].size
    packed = jnp.zeros((tokens, *q.shape[2:]), x.q.dtype)
    packed = packed.at[jnp.where(sees, place, tokens)].set(q.astype(x.q.dtype), mode="drop")
    with jax.default_matmul_precision("highest" if x.q.dtype == np.float32 else "default"):
        # With no sequence it would never wait for its first DMA, so it always gets one.
        out = kernel.ragged_paged_attention(
            packed.reshape(tokens, *x.q.shape[-2:]),
            x.k,
            jnp.maximum(lengths[busy], 1),
            x.pages[busy],
            jnp.cumulative_sum(jnp.maximum(counts[busy], 1), include_initial=True),
            jnp.maximum((counts > 0).sum(keepdims=True), 1),
            sm_scale=x.q.shape[-1] ** -0.5,
            sliding_window=case.options.window,
            soft_cap=case.options.soft_cap,
            num_kv_pages_per_block=min(max(_BLOCK_ROWS // x.k.shape[1], 1), x.table.shape[-1]),
            num_queries_per_block=min(_BLOCK_TOKENS, tokens),
        )
    return jnp.moveaxis(out.at[place].get(mode="clip").reshape(q.shape), 1, 3)

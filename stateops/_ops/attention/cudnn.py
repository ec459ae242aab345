"""Attention for prompts by cuDNN, through `jax.nn.dot_product_attention`.

That function takes token-major rows, and aligns causal queries with the first rows, not the last.
So it gets a copy of the rows and a mask, which cost little beside a prompt's products.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from stateops._core import compat
from stateops._dispatch.target import AMPERE, HOPPER
from stateops._ops.attention import tiling
from stateops._ops.attention.case import Case, KernelBackend, Operands
from stateops._ops.attention.span import Span


class _CuDNN(KernelBackend):
    platform = "cuda"
    on_a_cpu = "with XLA in place of cuDNN"

    def obstacle(self, case: Case) -> str | None:
        x, options = case.types, case.options
        on_gpu = case.target.platform == "cuda"
        if why := super().obstacle(case):
            return why
        if on_gpu and case.target.capability < AMPERE:
            return f"it needs an NVIDIA card from Ampere on, and this is {case.target.kind}"
        if x.q.dtype.name not in ("bfloat16", "float16"):
            return f"the queries must be bfloat16 or float16, not {x.q.dtype}"
        if x.k.dtype != x.q.dtype and x.k.dtype.itemsize > 1:
            return f"it would round rows of {x.k.dtype} to {x.q.dtype}"
        widest = 128 if on_gpu and case.target.capability < HOPPER else 256
        if options.value_dim != x.q.shape[-1] or options.value_dim not in range(8, widest + 1, 8):
            return f"head_dim and value_dim must be the same multiple of 8, up to {widest}"
        if options.soft_cap is not None or x.sinks is not None:
            return "it takes neither soft_cap nor sinks"
        return None

    def attend(self, case: Case, x: Operands) -> Array:
        return tiling.attend_by_library(x, case.options, functools.partial(_over_rows, case, x))

    def lowering_context(self, ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
        return compat.with_a_device(ctx)


IMPLEMENTATION = _CuDNN()


def _over_rows(case: Case, x: Operands, tiles: tiling.Tiles) -> Array:
    count, heads, group, tokens, width = tiles.q.shape
    capacity = case.options.capacity
    span = Span.whole(x, case.options, tiles)
    q = tiles.q.reshape(count, heads * group, tokens, width)
    visible = span.between(tiles.first, tiles.stop)[:, None]
    bias = None
    if x.bias is not None:
        bias = span.bias()
        bias = bias.reshape(len(bias), -1, *bias.shape[3:])
        visible &= bias != -np.inf
        bias = jnp.where(visible, bias, 0).astype(x.q.dtype)
    q, k, v = (a.swapaxes(1, 2).astype(x.q.dtype) for a in (q, *span.rows()))
    last = tiles.stop if tiles.origin is None else tiles.stop + tiles.origin % capacity
    out = jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias=bias,
        mask=visible,
        key_value_seq_lengths=jnp.clip(last.max(1), 1, capacity),
        implementation="cudnn" if case.target.platform == "cuda" else "xla",
    )
    return jnp.where(visible.any(-1, keepdims=True), out.swapaxes(1, 2), 0).reshape(tiles.q.shape)

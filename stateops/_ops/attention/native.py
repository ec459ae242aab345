"""Attention as a C++ kernel on XLA's thread pool, for the CPU."""

import math

import jax
import numpy as np
from jax import Array

from stateops._native import library
from stateops._ops.attention.case import GATHERS_SHARDS, Backend, Case, Operands

# In the order of `Format` in attention.h.
_FORMATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8")


class _Native(Backend):
    def obstacle(self, case: Case) -> str | None:
        if case.target.platform != "cpu":
            return f"it doesn't run on {case.target.platform}"
        if case.target.exported:
            return "a call to the native library can't be exported"
        if case.target.partitioned:
            return GATHERS_SHARDS
        if case.types.sum_dtype != np.float32:
            return "it doesn't sum in float64"
        if case.types.k.dtype.name not in _FORMATS:
            return f"it doesn't read {case.types.k.dtype}"
        return library.load()

    def attend(self, case: Case, x: Operands) -> Array:
        options, axes, (slots, layers) = case.options, x.batch_axes, x.lengths.shape[-2:]
        tokens, q_heads, head_dim = x.q.shape[-3:]
        sizes = [slots, tokens, q_heads, x.heads, head_dim, options.value_dim, layers]
        sizes += [options.capacity, *((1, 1, 1) if x.bias is None else x.bias.shape[-4:-1])]
        sizes += [] if x.table is None else [x.k.shape[-4] // layers, x.k.shape[-3]]
        shape = *x.q.shape[:-1], options.value_dim

        # As vectors, which have one layout. XLA may copy to "transpose" an axis of size 1.
        def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
            return *shape[:axes], math.prod(shape[axes:])

        operands = jax.tree.leaves(x._replace(q=x.q.astype(np.float32)))
        out = jax.ffi.ffi_call("stateops_attention", jax.ShapeDtypeStruct(flat(shape), np.float32))(
            *(a.reshape(flat(a.shape)) for a in operands),
            sizes=np.array(sizes, np.int64),
            format=np.int64(_FORMATS.index(x.k.dtype.name)),
            present=np.int64(sum(1 << i for i, a in enumerate(x) if a is not None)),
            packed=x.packed,
            causal=options.causal,
            soft_cap=np.float32(options.soft_cap or 0),
        )
        return out.reshape(shape).astype(x.q.dtype)


IMPLEMENTATION = _Native()

"""Attention as a C++ kernel on XLA's thread pool, for the CPU."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from stateops._native import library
from stateops._ops.attention.case import GATHERS_SHARDS, Case, Operands, Saved, TrainingBackend
from stateops._ops.attention.span import ROWS

# In the order of `Format` in attention_call.h.
_FORMATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8")
# In the order of `TakeArrays` in attention.cc.
_ARRAYS = (*Operands._fields, "saved", "cotangent", "out", "statistics", "dq", "dk", "dv")


class _Native(TrainingBackend):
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
        if "bias" in case.wanted:
            return "it gives no gradient for a bias"
        if case.types.k_scales is not None and set(ROWS) & set(case.wanted):
            return "it gives no gradient for codes or scales"
        return library.load()

    def attend(self, case: Case, x: Operands) -> Array:
        shape = *x.q.shape[:-1], case.options.value_dim
        return _call(case, x, {}, {"out": shape}, _queries_dtype(x))["out"].astype(x.q.dtype)

    def save(self, case: Case, x: Operands) -> Saved:
        queries = x.q.shape[:-1]
        shapes = {"out": (*queries, case.options.value_dim), "statistics": (*queries, 2)}
        return Saved(**_call(case, x, {}, shapes))

    def gradients(
        self, case: Case, x: Operands, statistics: Array, cotangent: Array
    ) -> Mapping[str, Array]:
        shapes = {"dq": x.q.shape}
        if {"k", "v"} & set(case.wanted):
            shapes["dk"] = x.whole_batch(x.k)
            if x.v is not None:
                shapes["dv"] = x.whole_batch(x.v)
        found = _call(case, x, {"saved": statistics, "cotangent": cotangent}, shapes)
        return {name.removeprefix("d"): gradient for name, gradient in found.items()}


IMPLEMENTATION = _Native()


def _queries_dtype(x: Operands) -> DTypeLike:
    """The kernel reads queries, and writes their results, in these two."""
    return x.q.dtype if x.q.dtype.name == "bfloat16" else np.float32


def _call(
    case: Case,
    x: Operands,
    more: dict[str, Array],
    results: dict[str, tuple[int, ...]],
    dtype: DTypeLike = np.float32,
) -> dict[str, Array]:
    """Runs the kernel with `more` operands, for `results` of these shapes."""
    options, axes = case.options, x.batch_axes
    slots, layers = x.lengths.shape[-2:]
    tokens, q_heads, head_dim = x.q.shape[-3:]
    sizes = [slots, tokens, q_heads, x.heads, head_dim, options.value_dim, layers]
    bias_sizes = (1, 1, 1) if x.bias is None else x.bias.shape[-4:-1]
    sizes += [options.capacity, *bias_sizes]
    if x.table is not None:
        sizes += [x.k.shape[-4] // layers, x.k.shape[-3], x.table.shape[-1]]

    # As vectors, which have one layout. XLA may copy to "transpose" an axis of size 1.
    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:axes], math.prod(shape[axes:])

    given = x._replace(q=x.q.astype(_queries_dtype(x)))._asdict() | more
    operands = {name: a for name, a in given.items() if a is not None}
    types = [jax.ShapeDtypeStruct(flat(shape), dtype) for shape in results.values()]
    found = jax.ffi.ffi_call("stateops_attention", types)(
        *(a.reshape(flat(a.shape)) for a in operands.values()),
        sizes=np.array(sizes, np.int64),
        format=np.int64(_FORMATS.index(x.k.dtype.name)),
        present=np.int64(sum(1 << _ARRAYS.index(name) for name in (*operands, *results))),
        packed=x.packed,
        causal=options.causal,
        soft_cap=np.float32(options.soft_cap or 0),
    )
    return {name: a.reshape(results[name]) for name, a in zip(results, found, strict=True)}

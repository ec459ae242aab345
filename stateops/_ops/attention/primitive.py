"""Attention as a primitive."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.interpreters import ad
from jax.tree_util import PyTreeDef

from stateops._core.tracing import vary_like
from stateops._ops.attention import binding, derivatives
from stateops._ops.attention.case import Operands, Options
from stateops._ops.attention.registry import BACKENDS


def attention(x: Operands, options: Options) -> Array:
    """The result for each query: zero for padding, and NaN if a row that it needs isn't held."""
    arrays, tree = jax.tree.flatten(x)
    arrays = [vary_like(a, *arrays) for a in arrays]
    return attention_p.bind(*arrays, tree=tree, options=options, wanted=())[0]


def _jvp(
    primals: Sequence[Array],
    tangents: derivatives.Tangents,
    *,
    tree: PyTreeDef,
    options: Options,
    wanted: tuple[()],
) -> tuple[list[Array], list[Array]]:
    out, tangent = derivatives.jvp(primals, tangents, tree, options)
    dtype = jax.typeof(primals[0]).dtype
    return [out.astype(dtype)], [tangent.astype(dtype)]


attention_p = binding.define(
    "attention",
    lambda x, options, _: [binding.by_query(x, options.value_dim, x.q.dtype)],
    lambda case: BACKENDS.resolve(case.options.implementation, case),
    lambda backend, case, x: [backend.attend(case, x)],
)
ad.primitive_jvps[attention_p] = _jvp

"""Attention as a primitive. Its back end is chosen while lowering, where the target is known."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from stateops._core.primitives import (
    define_eager,
    define_lowering,
    lower_plain,
    with_result_shardings,
)
from stateops._core.tracing import mesh_of, vary_like
from stateops._core.unchecked import unchecked_indices
from stateops._dispatch.target import lowering_target
from stateops._ops.attention.case import Case, Operands, Options
from stateops._ops.attention.registry import BACKENDS
from stateops._ops.attention.xla import reference

attention_p = Primitive("stateops_attention")


def attention(x: Operands, options: Options) -> Array:
    """The result for each query: zero for padding, and NaN if a row that it needs isn't held."""
    arrays, tree = jax.tree.flatten(x)
    return attention_p.bind(*(vary_like(a, *arrays) for a in arrays), tree=tree, options=options)


def _type(q: Any, *_: Any, tree: Any, options: Options) -> Any:
    return q.update(shape=(*q.shape[:-1], options.value_dim), weak_type=False)


def _jvp(primals: Any, tangents: Any, *, tree: Any, options: Options) -> tuple[Array, Array]:
    # A gradient is as large as the cache anyway, and a loop of unknown length has no transpose.
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    types = [jax.typeof(a) for a in primals]
    mesh, context = mesh_of(*types), contextlib.ExitStack()

    @unchecked_indices
    def plain(*arrays: Array) -> Array:
        return reference(options, tree.unflatten(arrays))

    fun: Any = plain
    if mesh.explicit_axes:
        context.enter_context(jax.sharding.use_abstract_mesh(mesh))
        spec = types[0].sharding.spec
        fun = jax.sharding.auto_axes(plain, axes=mesh.explicit_axes, out_sharding=spec)

    def of_moving(*arrays: Array) -> Array:
        given = dict(zip(moving, arrays, strict=True))
        return fun(*(given.get(i, a) for i, a in enumerate(primals)))

    with context:
        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(axis_data: Any, arrays: Sequence[Array], axes: Any, **params: Any) -> Any:
    if all(axis is None for axis in axes):
        return attention_p.bind(*arrays, **params), None
    q = batching.bdim_at_front(arrays[0], axes[0], axis_data.size, axis_data.explicit_mesh_axis)
    pairs = zip(arrays[1:], axes[1:], strict=True)
    rest = (
        jnp.expand_dims(a, 0) if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs
    )
    return attention_p.bind(q, *rest, **params), 0


def _lower(platform: str, ctx: Any, *operands: Any, tree: Any, options: Options) -> Any:
    case = Case(lowering_target(platform, ctx), tree.unflatten(ctx.avals_in), options)
    backend, mesh = BACKENDS.resolve(options.implementation, case), mesh_of(*ctx.avals_in)

    def plain(*arrays: Array) -> list[Array]:
        result = backend.attend(case, tree.unflatten(arrays))
        return with_result_shardings([result], mesh, ctx)

    with jax.enable_x64(case.types.sum_dtype == np.float64):
        return lower_plain(plain, mesh, backend.lowering_context(ctx), *operands)


define_eager(attention_p)
attention_p.def_abstract_eval(_type)
ad.primitive_jvps[attention_p] = _jvp
batching.fancy_primitive_batchers[attention_p] = _batch
define_lowering(attention_p, _lower)

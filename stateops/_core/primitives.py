"""What the library's own JAX primitives share."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

# For each operand or result under `vmap`, the axis that is mapped, if any.
BatchAxes: TypeAlias = Sequence[int | None]


class AxisData(Protocol):
    """What JAX tells a batching rule about the `vmap`."""

    size: int
    explicit_mesh_axis: tuple[Hashable, ...] | None


def batch_in_front(x: Array, axis: int | None) -> Array:
    """`x` with its mapped `axis` first. If the batch shares `x`, that axis has size 1."""
    if axis is None:
        return jnp.expand_dims(x, 0)
    return jnp.moveaxis(x, axis, 0)


def define_eager(primitive: Primitive) -> None:
    """Has `primitive` compile and run itself when it is bound outside a trace."""

    @functools.lru_cache(maxsize=256)
    def compiled(**params: Hashable) -> Callable[..., Array | list[Array]]:
        return jax.jit(lambda *operands: primitive.bind(*operands, **params))

    def impl(*operands: Array, **params: Hashable) -> Array | list[Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(impl)


def define_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lowers `primitive` everywhere by `rule`, which is first given the name of the platform."""
    mlir.register_lowering(primitive, functools.partial(rule, "this accelerator"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)


def operand_types(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    """The types of the operands of a primitive that takes only arrays."""
    avals: Sequence[Any] = ctx.avals_in  # JAX allows for tokens and refs too
    return avals


def lower_plain(
    fun: Callable[..., list[Array]],
    mesh: AbstractMesh,
    ctx: mlir.LoweringRuleContext,
    *operands: object,
) -> Sequence[mlir.Value]:
    """Emits `fun` under `mesh`. It sees plain arrays: explicit axes become automatic ones."""
    if mesh.explicit_axes:
        mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(mesh):
        avals = [ShapedArray(x.shape, x.dtype) for x in operand_types(ctx)]
        inner = ctx.replace(avals_in=avals)
        results = mlir.lower_fun(fun)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def with_result_shardings(
    results: list[Array], mesh: AbstractMesh, ctx: mlir.LoweringRuleContext
) -> list[Array]:
    """Within `lower_plain`, constrains `results` to the explicit shardings of their types."""
    if mesh.auto_axes or not mesh.explicit_axes:  # a constraint would gather automatic axes
        return results
    automatic = jax.sharding.get_abstract_mesh()
    shardings = [NamedSharding(automatic, aval.sharding.spec) for aval in ctx.avals_out]
    return lax.with_sharding_constraint(results, shardings)


def depends_on(x: Array, unused: Sequence[Array]) -> Array:
    """`x`, at no cost, but JAX takes it to need `unused` and so doesn't prune those inputs."""
    return _depends_p.bind(x, *unused)


_depends_p = Primitive("stateops_depends_on")
_depends_p.def_impl(lambda x, *_: x)
_depends_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(_depends_p, lambda ctx, x, *_: [x])
ad.primitive_jvps[_depends_p] = lambda xs, tangents: (_depends_p.bind(*xs), tangents[0])

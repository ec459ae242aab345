"""What the library's own JAX primitives share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding


def define_eager(primitive: Primitive) -> None:
    """Has `primitive` compile and run itself when it is bound outside a trace."""

    @functools.lru_cache(maxsize=256)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(lambda *operands: primitive.bind(*operands, **params))

    def impl(*operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(impl)


def define_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lowers `primitive` everywhere by `rule`, which is first given the name of the platform."""
    mlir.register_lowering(primitive, functools.partial(rule, "this accelerator"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)


def lower_plain(
    fun: Callable[..., list[Array]], mesh: AbstractMesh, ctx: Any, *operands: Any
) -> Any:
    """Emits `fun` under `mesh`. It sees plain arrays: explicit axes become automatic ones."""
    if mesh.explicit_axes:
        mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(mesh):
        inner = ctx.replace(avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in])
        results = mlir.lower_fun(fun)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def with_result_shardings(results: list[Array], mesh: AbstractMesh, ctx: Any) -> list[Array]:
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

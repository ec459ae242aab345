"""Giving every device all the rows of a sparse update, so that they needn't exchange a table."""

from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

# A primitive, because the devices may be known only when the program is lowered.
_share_p = Primitive("stateops_share")
_share_p.def_impl(lambda x: x)
_share_p.def_abstract_eval(lambda x: x)


def share(x: Array) -> Array:
    """`x`, with its first axis whole on every device."""
    return _share_p.bind(x)


def _lower(ctx: mlir.LoweringRuleContext, x: mlir.ir.Value) -> Sequence[mlir.ir.Value]:
    mesh, (aval,) = jax.sharding.get_abstract_mesh(), ctx.avals_in
    spec = jax.P(None, *[jax.P.UNCONSTRAINED] * (aval.ndim - 1))  # type: ignore[attr-defined]
    if mesh.empty:  # only the arguments have one. To be whole everywhere is the same on any mesh.
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        mesh, spec = AbstractMesh((devices,), ("devices",), (AxisType.Auto,)), jax.P()
    if not mesh.auto_axes:
        return [x]

    def constrained(x: Array) -> Array:
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

    return mlir.lower_fun(constrained, multiple_results=False)(ctx, x)


mlir.register_lowering(_share_p, _lower, cacheable=False)

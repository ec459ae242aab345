"""Emitting the chosen kernel into a program, forward and backward."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

from stateops._kernels.choose import Target, choose
from stateops._kernels.segments import Kernel, Segments


def run_copy(kernel: Kernel, source: Array, destination: Array, *segments: Array) -> list[Array]:
    """The ragged copy."""
    return [kernel(source, destination, Segments(*segments), "copy")]


def run_take(kernel: Kernel, cotangent: Array, *indices: Array, source: Any) -> list[Array]:
    """Its transpose: the cotangents of a source of type `source`, and of the destination."""
    segments = Segments(*indices)
    # Narrow floats are summed in float32: in bfloat16, 256 + 1 is 256.
    dtype = np.float32 if source.dtype.itemsize < 4 else source.dtype
    taken = kernel(cotangent, jnp.zeros(source.shape, dtype), segments.reversed(), "add")
    # XLA copies the whole cotangent unless it knows that the read comes before the write. So the
    # lengths depend on what was read, through a test that never holds and that XLA can't fold.
    probe = taken[(..., *(0,) * (taken.ndim - segments.axis), None)].real
    n = jnp.where((probe < 0) & (probe > 0), 0, segments.n)
    rest = kernel(taken, cotangent, segments._replace(n=n), "zero")
    return [taken.astype(source.dtype), rest]


def _is_partitioned(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return any(size > 1 for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def lower(
    run: Callable[..., list[Array]],
    is_cpu: bool,
    ctx: Any,
    *operands: Any,
    implementation: str | None,
    **params: Any,
) -> Any:
    """The lowering rule that emits `run` with the kernel that suits the target."""
    module = ctx.module_context
    target = Target(
        is_cpu, _is_partitioned(module.axis_context), module.lowering_parameters.for_export
    )
    arrays = [*ctx.avals_in[:-3], *params.values()]
    kernel = choose(implementation, target, arrays, ctx.avals_in[-1].ndim - 1)

    # The kernels see plain arrays, with explicit mesh axes left to XLA to partition.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = next((a.sharding.mesh for a in ctx.avals_in if not a.sharding.mesh.empty), mesh)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def plain(*args: Array) -> list[Array]:
        results = run(kernel, *args, **params)
        if not mesh.explicit_axes:
            return results
        shardings = [NamedSharding(automatic, aval.sharding.spec) for aval in ctx.avals_out]
        return lax.with_sharding_constraint(results, shardings)

    with jax.sharding.use_abstract_mesh(automatic):
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        inner = ctx.replace(avals_in=avals)
        results = mlir.lower_fun(plain)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results

"""Emitting the chosen kernel into a program, forward and backward."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from stateops import _compat
from stateops._kernels.case import Case, Target
from stateops._kernels.choose import kernel_for
from stateops._kernels.segments import Kernel, Segments
from stateops._kernels.sharded import split_of
from stateops._primitives import lower_plain
from stateops._tracing import mesh_of

_NEED_X64 = ("int64", "uint64", "float64", "complex128")


def run_copy(kernel: Kernel, source: Array, destination: Array, *indices: Array) -> list[Array]:
    """The ragged copy."""
    segments = Segments(*indices)
    if not (source.size and destination.size):
        return [destination]
    source = source.reshape(_with_rows_like(source, destination, segments))
    return [kernel(source, destination, segments, "copy")]


def run_take(kernel: Kernel, cotangent: Array, *indices: Array, source: Any) -> list[Array]:
    """Its transpose: the cotangents of a source of type `source`, and of the destination."""
    segments = Segments(*indices)
    if not (source.size and cotangent.size):
        return [jnp.zeros(source.shape, source.dtype), cotangent]
    # Narrow floats are summed in float32: in bfloat16, 256 + 1 is 256.
    dtype = np.float32 if source.dtype.itemsize < 4 else source.dtype
    zeros = jnp.zeros(_with_rows_like(source, cotangent, segments), dtype)
    taken = kernel(cotangent, zeros, segments.reversed(), "add")
    rest = kernel(taken, cotangent, segments, "zero")
    return [taken.astype(source.dtype).reshape(source.shape), rest]


def _with_rows_like(x: Any, other: Any, segments: Segments) -> tuple[int, ...]:
    return x.shape[: segments.axis + 1] + other.shape[segments.axis + 1 :]


def _is_partitioned(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return any(size > 1 for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def lower(
    run: Callable[..., list[Array]],
    platform: str,
    ctx: Any,
    *operands: Any,
    implementation: str | None,
    **params: Any,
) -> Any:
    """The lowering rule that emits `run` with the kernel that suits the target."""
    module = ctx.module_context
    partitioned = _is_partitioned(module.axis_context)
    target = Target(platform, partitioned, module.lowering_parameters.for_export)
    source, destination = params.get("source", ctx.avals_in[0]), ctx.avals_in[-4]
    case, mesh = Case(target, source, destination, ctx.avals_in[-1].shape), mesh_of(*ctx.avals_in)
    if split := split_of(case, mesh, implementation):
        kernel = split.per_shard(kernel_for(implementation, split.local))
    else:
        kernel = kernel_for(implementation, case)

    def plain(*args: Array) -> list[Array]:
        results = run(kernel, *args, **params)
        if mesh.auto_axes or not mesh.explicit_axes:  # a constraint would gather automatic axes
            return results
        automatic = jax.sharding.get_abstract_mesh()
        shardings = [NamedSharding(automatic, aval.sharding.spec) for aval in ctx.avals_out]
        return lax.with_sharding_constraint(results, shardings)

    # The Mosaic back ends expect 32-bit indices, even in a program with x64 on.
    with jax.enable_x64(destination.dtype.name in _NEED_X64), _compat.quiet_triton():
        return lower_plain(plain, mesh, ctx, *operands)

"""Emitting the chosen back end into a program, forward and backward."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from stateops._core import compat
from stateops._core.arrays import NEED_X64
from stateops._core.primitives import lower_plain, operand_types, with_result_shardings
from stateops._core.segments import Segments, clip
from stateops._core.tracing import mesh_of
from stateops._core.types import Shape, Shaped
from stateops._dispatch.target import lowering_target
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.sharded import Plan, plan_for


def emit_copy(plan: Plan, source: Array, destination: Array, *indices: Array) -> list[Array]:
    """The ragged copy."""
    if not (source.size and destination.size):
        return [destination]
    segments = _segments(plan, source, destination, indices)
    source = source.reshape(_with_rows_like(source, destination, segments))
    return [plan.write(source, destination, segments, "copy")]


def emit_take(plan: Plan, cotangent: Array, *indices: Array, source: ShapedArray) -> list[Array]:
    """Its transpose: the cotangents of a source of type `source`, and of the destination."""
    if not (source.size and cotangent.size):
        return [jnp.zeros(source.shape, source.dtype), cotangent]
    if source.dtype == jax.dtypes.float0:  # `linear_transpose` of integers, which have no sum
        zeros = jnp.zeros(source.shape, cotangent.dtype)
        return [jnp.zeros(source.shape, source.dtype), *emit_copy(plan, zeros, cotangent, *indices)]
    segments = _segments(plan, source, cotangent, indices)
    result = jax.ShapeDtypeStruct(_with_rows_like(source, cotangent, segments), source.dtype)
    taken = plan.sum(cotangent, result, segments.reversed())
    rest = plan.write(taken, cotangent, segments, "zero")
    return [taken.reshape(source.shape), rest]


def _segments(
    plan: Plan, source: Shaped, destination: Array, indices: tuple[Array, ...]
) -> Segments:
    axis = Segments(*indices).axis
    rows = source.shape[axis], destination.shape[axis]
    return Segments(*indices) if plan.clips else clip(jnp, rows, *indices)


def _with_rows_like(x: Shaped, other: Shaped, segments: Segments) -> Shape:
    return x.shape[: segments.axis + 1] + other.shape[segments.axis + 1 :]


def lower(
    emit: Callable[..., list[Array]],
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.Value,
    implementation: str | None,
    **params: ShapedArray,
) -> Sequence[mlir.Value]:
    """The lowering rule that calls `emit` with the back end that suits the target."""
    types = operand_types(ctx)
    *_, destination, _n, _reads, writes = types
    source = params.get("source", types[0])  # for the transpose, it isn't an operand
    case = Case(lowering_target(platform, ctx), source, destination, writes.shape)
    mesh = mesh_of(*types)
    plan = plan_for(case, mesh, implementation)

    def plain(*args: Array) -> list[Array]:
        return with_result_shardings(emit(plan, *args, **params), mesh, ctx)

    # The Mosaic back ends expect 32-bit indices, even in a program with x64 on.
    with jax.enable_x64(destination.dtype.name in NEED_X64), compat.quiet_triton():
        return lower_plain(plain, mesh, ctx, *operands)

"""The ragged copy on int32 segments, as two linear primitives that are each other's transpose.

    copy(source, destination) -> destination with the segments' rows replaced
    take(destination)         -> (those rows, summed back into a source; the rest)

The implementation is chosen while lowering, beneath every transformation, because only there are
the platform and the devices known. Rows that are out of bounds are left out there too.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching

from stateops._core.primitives import AxisData, BatchAxes, define_eager, define_lowering
from stateops._core.segments import require_fixed_shape
from stateops._core.tracing import mesh_of
from stateops._ops.forward_mode import with_vjp
from stateops._ops.ragged_copy.lowering import emit_copy, emit_take, lower

copy_p = Primitive("ragged_copy")
take_p = Primitive("ragged_take")
copy_p.multiple_results = take_p.multiple_results = True


def _copy(implementation: str | None, source: Array, destination: Array, *segments: Array) -> Array:
    return copy_p.bind(source, destination, *segments, implementation=implementation)[0]


def _take(
    implementation: str | None, like: ShapedArray, cotangent: Array, *segments: Array
) -> list[Array]:
    return take_p.bind(cotangent, *segments, source=like, implementation=implementation)


@jax.tree_util.register_static
class _Type:
    """The abstract value of the source, which is all that the backward pass needs of it."""

    def __init__(self, x: Array) -> None:
        self.aval = jax.typeof(x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Type) and self.aval == other.aval

    def __hash__(self) -> int:
        return hash(self.aval)


_Residuals = tuple[_Type, tuple[Array, ...]]  # the source and the segments


def _copy_fwd(
    implementation: str | None, source: Array, destination: Array, *segments: Array
) -> tuple[Array, _Residuals]:
    return _copy(implementation, source, destination, *segments), (_Type(source), segments)


def _copy_bwd(
    implementation: str | None, residuals: _Residuals, cotangent: Array
) -> tuple[Array | None, ...]:
    source, segments = residuals
    if cotangent.dtype == jax.dtypes.float0:
        return (None,) * 5
    return *_take(implementation, source.aval, cotangent, *segments), None, None, None


ragged_copy = with_vjp(_copy, _copy_fwd, _copy_bwd, static=1)


# Derivatives. Both primitives are linear in their arrays.


def _jvp(
    primitive: Primitive,
    primals: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    **params: object,
) -> tuple[list[Array], list[Array]]:
    arrays = map(ad.instantiate_zeros, tangents[:-3])
    segments = primals[-3:]
    return primitive.bind(*primals, **params), primitive.bind(*arrays, *segments, **params)


def _copy_transpose(
    cotangents: Sequence[Array | ad.Zero],
    source: Array | ad.UndefinedPrimal,
    destination: Array | ad.UndefinedPrimal,
    *segments: Array,
    implementation: str | None,
) -> list[Array | None]:
    like = source.aval if isinstance(source, ad.UndefinedPrimal) else jax.typeof(source)
    taken, rest = _take(implementation, like, ad.instantiate_zeros(cotangents[0]), *segments)
    for_source = taken if ad.is_undefined_primal(source) else None
    for_destination = rest if ad.is_undefined_primal(destination) else None
    return [for_source, for_destination, None, None, None]


def _take_transpose(
    cotangents: Sequence[Array | ad.Zero],
    _: ad.UndefinedPrimal,
    *segments: Array,
    source: ShapedArray,
    implementation: str | None,
) -> list[Array | None]:
    arrays = map(ad.instantiate_zeros, cotangents)
    return [_copy(implementation, *arrays, *segments), None, None, None]


# Batching. Each `vmap` adds a leading axis to every operand, so the batch stays one call.


def _batched(axis_data: AxisData, operands: Sequence[Array], axes: BatchAxes) -> list[Array]:
    for x in operands:
        require_fixed_shape(x, "an argument under vmap")
    return [
        batching.bdim_at_front(x, axis, axis_data.size, axis_data.explicit_mesh_axis)
        for x, axis in zip(operands, axes, strict=True)
    ]


def _copy_batch(
    axis_data: AxisData, operands: Sequence[Array], axes: BatchAxes, **params: object
) -> tuple[list[Array], BatchAxes]:
    if all(axis is None for axis in axes):
        return copy_p.bind(*operands, **params), [None]
    # A source that the batch shares is not repeated.
    source = operands[0][None] if axes[0] is None else jnp.moveaxis(operands[0], axes[0], 0)
    return copy_p.bind(source, *_batched(axis_data, operands[1:], axes[1:]), **params), [0]


def _take_batch(
    axis_data: AxisData,
    operands: Sequence[Array],
    axes: BatchAxes,
    *,
    source: ShapedArray,
    **params: object,
) -> tuple[list[Array], BatchAxes]:
    if all(axis is None for axis in axes):
        return take_p.bind(*operands, source=source, **params), [None, None]
    if axis_data.explicit_mesh_axis:  # an array from the host has no mesh of its own
        mesh = mesh_of(*map(jax.typeof, operands))
        source = source.update(sharding=source.sharding.update(mesh=mesh))
    batched = unmapped_aval(axis_data.size, 0, source, axis_data.explicit_mesh_axis)
    return take_p.bind(*_batched(axis_data, operands, axes), source=batched, **params), [0, 0]


def _register(primitive: Primitive, emit: Callable[..., list[Array]]) -> None:
    define_eager(primitive)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    define_lowering(primitive, functools.partial(lower, emit))


_register(copy_p, emit_copy)
_register(take_p, emit_take)
copy_p.def_abstract_eval(lambda source, destination, *segments, **params: [destination])
take_p.def_abstract_eval(lambda cotangent, *segments, source, **params: [source, cotangent])
ad.primitive_transposes[copy_p] = _copy_transpose
ad.primitive_transposes[take_p] = _take_transpose
batching.fancy_primitive_batchers[copy_p] = _copy_batch
batching.fancy_primitive_batchers[take_p] = _take_batch

"""`tensor_remap`: the same values in another placement."""

from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from stateops._core.arrays import as_array, require_alive
from stateops._core.indices import check_option
from stateops._core.ownership import fresh
from stateops._core.placement import Placement, named, place, placement_of
from stateops._core.tracing import is_eager
from stateops._core.types import ArrayInput, ArraySpec
from stateops._ops.forward_mode import with_vjp

Remap = Literal["fwd_bwd_reverse", "fwd_bwd", "fwd"]
Destination = ArraySpec | Sharding | PartitionSpec | Layout | Format | None


def tensor_remap(
    x: ArrayInput, to: Destination = None, *, remap: Remap = "fwd_bwd_reverse"
) -> Array:
    """Returns the values of `x` with another sharding or layout.

    Under `jit`, JAX shows an array's sharding only on explicit mesh axes, and never its layout. A
    traced reference, and the way back to a traced `x`, then follow just what can be seen.

    Args:
        x: An array.
        to: A reference array of the same shape, which gets no gradient, or a `Sharding`,
            `PartitionSpec`, `Layout` or `Format`. `None` leaves the choice to the compiler.
        remap: Where the cotangent goes: back to the placement of `x` (`"fwd_bwd_reverse"`), to
            `to` (`"fwd_bwd"`), or nowhere new (`"fwd"`). On explicit mesh axes it always ends
            sharded as `x` is, because there the sharding is part of its type.

    Returns:
        The remapped array; called eagerly, in a fresh buffer.

    Examples:
        >>> sharding = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))
        >>> so.tensor_remap(jnp.ones(4), sharding).sharding == sharding
        True
    """
    check_option(remap, "remap", get_args(Remap))
    x = as_array(x, "x")
    target = _target(to, x)
    if is_eager():
        return fresh(_move(remap, x, target))
    return _remap(remap, x, target)


def _target(to: Any, x: Array) -> Placement | Array:
    """The placement that `to` stands for, or a traced reference, which may show more later."""
    if isinstance(to, PartitionSpec):
        to = named(to, x, "to")
    if to is None or isinstance(to, Sharding):
        target = Placement(to)
    elif isinstance(to, Layout):
        target = Placement(layout=to)
    elif isinstance(to, Format) and isinstance(to.layout, Layout | None):
        target = Placement(to.sharding, to.layout)
    elif isinstance(
        to, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | list | int | float
    ):
        if np.shape(to) != x.shape:
            raise ValueError(
                f"to has shape {np.shape(to)}, but a reference needs the shape of x, {x.shape}. "
                "Pass its .sharding or .format instead."
            )
        if isinstance(to, jax.core.Tracer):
            return to
        if isinstance(to, Array):
            require_alive(to, "to")
        return placement_of(to)
    else:
        raise TypeError(
            "to must be a reference array, a Sharding, a PartitionSpec, a concrete Layout or "
            f"Format, or None; got {to!r}."
        )
    if target.layout and sorted(target.layout.major_to_minor) != list(range(x.ndim)):
        raise ValueError(f"to is {target.layout}, but it must order the {x.ndim} axes of x.")
    sharding = target.sharding
    if isinstance(sharding, NamedSharding) and not sharding.mesh.manual_axes:
        try:
            sharding.check_compatible_aval(x.shape)
            sharding.shard_shape(x.shape)
        except ValueError as error:
            raise ValueError(f"to can't shard x of shape {x.shape}: {error}") from None
    return target


def _resolve(target: Placement | Array) -> Placement:
    return target if isinstance(target, Placement) else placement_of(target)


def _move(remap: Remap, x: Array, target: Placement | Array) -> Array:
    return place(x, _resolve(target))


def _move_fwd(remap: Remap, x: Array, target: Placement | Array) -> tuple[Array, list[Placement]]:
    # An eager `grad` passes concrete arrays here, so their whole placement can be seen.
    own = placement_of(x)
    stops = {"fwd_bwd_reverse": [own], "fwd_bwd": [_resolve(target)], "fwd": []}[remap]
    moved = _move(remap, x, target)
    if any(jax.typeof(y).sharding.mesh.explicit_axes for y in (x, moved)):
        stops.append(Placement(own.sharding, committed=own.committed))
    return moved, stops


def _move_bwd(remap: Remap, stops: list[Placement], cotangent: Array) -> tuple[Array, None]:
    if getattr(cotangent, "dtype", None) != jax.dtypes.float0:
        for stop in stops:
            cotangent = place(as_array(cotangent, "the cotangent"), stop)
    return cotangent, None


_remap = with_vjp(_move, _move_fwd, _move_bwd, static=1)

"""What JAX's transformations are doing around a call."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, get_opaque_trace_state
from jax.sharding import AbstractMesh, Mesh

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no transformation is active, so that a buffer may be consumed."""
    return get_opaque_trace_state() == _EAGER


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Runs operations at once and on their operands' own devices, whatever trace or mesh is set."""
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def concrete_mesh() -> Mesh:
    """`jax.sharding.get_mesh()`, which itself refuses eager code whose programs are intercepted."""
    with jax.core.eval_context():
        return jax.sharding.get_mesh()


def using_mesh(mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """`jax.set_mesh(mesh)`, which itself refuses eager code whose programs are intercepted."""
    with jax.core.eval_context():
        return jax.set_mesh(mesh)


@contextlib.contextmanager
def broadcasting() -> Iterator[None]:
    """A decorator for code that broadcasts as NumPy does, though the user forbids it in theirs."""
    with jax.numpy_rank_promotion("allow"):
        yield


def is_known(x: object) -> bool:
    """Whether this process can read the value of `x` now."""
    if isinstance(x, jax.core.Tracer):
        return False
    if not isinstance(x, Array) or x.is_fully_addressable:
        return True
    return x.is_fully_replicated and bool(x.sharding.addressable_devices)


def mesh_of(*avals: Any) -> AbstractMesh:
    """The current mesh or, where none is set, that of the first array which has one."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def vary_like(x: Array, *others: Array) -> Array:
    """Inside `shard_map`, marks `x` as varying over every axis that one of `others` does."""
    axes = {axis for other in others for axis in _varying(other)} - _varying(x)
    if not axes:
        return x
    return lax.pcast(x, tuple(sorted(axes, key=str)), to="varying")


def type_like(x: Array) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output. Inside `shard_map`, Pallas needs its manual axes too."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def _varying(x: Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def embedded(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Any]:
    """The constants, literals and parameters of a jaxpr and of all those nested in it."""
    yield from getattr(jaxpr, "consts", ())
    for eqn in jaxpr.eqns:
        yield from (var.val for var in eqn.invars if hasattr(var, "val"))
        for param in eqn.params.values():
            items = param if isinstance(param, tuple | list) else [param]
            for item in items:
                if hasattr(item, "eqns"):
                    yield from embedded(item)
                else:
                    yield item

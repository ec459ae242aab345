"""Where an array lives: reading its sharding and layout, and moving it to others."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from stateops._core import bits
from stateops._core.arrays import is_key
from stateops._core.tracing import concrete_mesh, detached, is_eager


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placement:
    """A sharding and a layout. `None` leaves either to the compiler."""

    sharding: Sharding | None = None
    layout: Layout | None = None
    # False for an array that is on the default device only because it had to be somewhere.
    committed: bool = True

    @property
    def pin(self) -> Format | Sharding | None:
        """What to give `jax.jit` so that an output lands here."""
        if not self.committed:
            return None
        if self.layout is None:
            return self.sharding
        return Format(self.layout, self.sharding)


def placement_of(x: object) -> Placement:
    """As much of the placement of `x` as JAX shows: under a trace, only explicit mesh axes."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding
        return Placement(sharding if sharding.mesh.explicit_axes else None)
    sharding = getattr(x, "sharding", None)
    layout = getattr(getattr(x, "format", None), "layout", None)  # PRNG keys have none
    return Placement(sharding, layout, getattr(x, "committed", sharding is not None))


def place(x: Array, to: Placement) -> Array:
    """Returns `x` at `to`, bit for bit. The result may share the buffer of `x`."""
    abstract = isinstance(getattr(to.sharding, "mesh", None), AbstractMesh)
    if isinstance(x, jax.core.Tracer) or abstract:
        if not to.committed or to == Placement():
            return x
        return bits.exactly(functools.partial(_constrain, to=to))(x)
    with detached():
        x = jnp.asarray(x)  # derivative rules can be handed NumPy arrays
        if to.sharding is not None and x.sharding != to.sharding:
            if has_custom_layout(x):
                # `device_put` in jax 0.10 mislabels a custom layout that it moves.
                x = jax.device_put(x, Format(Layout(tuple(range(x.ndim))), x.sharding))
            x = _move(x, to.sharding)
        if to.layout is not None and placement_of(x).layout != to.layout:
            return jax.device_put(x, Format(to.layout, to.sharding or x.sharding))
        if to.sharding is not None and to.committed and not x.committed:
            return jax.device_put(x, to.sharding)
    return x


def _move(x: Array, sharding: Sharding) -> Array:
    """`device_put`, bit for bit. A narrow float crosses devices as bits, in their own memory."""
    involves_host = in_host_memory(x.sharding) or in_host_memory(sharding)
    if not involves_host or bits.carrier(x.dtype) == x.dtype:
        return bits.exactly(functools.partial(_put, sharding=sharding))(x)
    here = x.sharding.with_memory_kind("device")
    there = sharding.with_memory_kind("device")
    if here != there:
        x = _move(jax.device_put(x, here), there)
    return jax.device_put(x, sharding)


def _put(x: Array, sharding: Sharding) -> Array:
    """`device_put`, which spreads over processes neither a key nor a NaN, as unequal to itself."""
    if sharding.is_fully_addressable or not x.is_fully_addressable:
        return jax.device_put(x, sharding)
    if is_key(x):
        data = _put(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_put(x.real, sharding), _put(x.imag, sharding))
    if x.dtype.itemsize < 4:  # a narrow float comes here as its bits already
        return jax.device_put(x, sharding)
    as_integers = bits.view(x, bits.unsigned(x.dtype))
    return bits.view(jax.device_put(as_integers, sharding), x.dtype)


def has_custom_layout(x: Array) -> bool:
    """Whether `x` is stored in another order than row-major."""
    layout = placement_of(x).layout
    return layout is not None and list(layout.major_to_minor) != sorted(layout.major_to_minor)


def on_cpu(x: Array) -> bool:
    """Whether `x` is on CPU devices, where it can share its memory with a NumPy array."""
    device: Any = next(iter(x.sharding.device_set))
    return device.platform == "cpu"


def in_host_memory(sharding: Sharding) -> bool:
    """Whether `sharding` keeps an array outside the memory of its devices."""
    return sharding.memory_kind not in (None, "device")


def _constrain(x: Array, to: Placement) -> Array:
    """`place`, under a trace."""
    if to.sharding is not None:
        x = _constrain_sharding(x, to.sharding)
        if in_host_memory(to.sharding):
            x = jax.device_put(x, to.sharding)  # a constraint doesn't move data to the host
    if to.layout is None:
        return x
    if to.sharding is not None:
        return with_layout_constraint(x, to.layout)
    # With no sharding, a `jit` could return this layout in an uncommitted array, which JAX then
    # reads as row-major. The barriers keep it from the outputs, forward and transposed.
    return lax.optimization_barrier(with_layout_constraint(lax.optimization_barrier(x), to.layout))


def _constrain_sharding(x: Array, sharding: Sharding) -> Array:
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        x = jax.sharding.reshard(x, _on_axes(sharding, sharding.mesh.explicit_axes))
        automatic = _on_axes(sharding, sharding.mesh.auto_axes)
        if any(automatic.spec):
            x = lax.with_sharding_constraint(x, automatic)
        return x
    if sharding.num_devices == 1 and not hasattr(sharding, "mesh"):
        return jax.device_put(x, sharding)
    if x.dtype in (jnp.uint8, jnp.uint16):
        # If these are a narrow float's bits, XLA would otherwise move them as floats.
        x = lax.optimization_barrier(x)
    return lax.with_sharding_constraint(x, sharding)


def _on_axes(sharding: NamedSharding, axes: tuple[Hashable, ...]) -> NamedSharding:
    """`sharding`, as far as these mesh axes go."""
    spec = []
    for entry in sharding.spec:
        kept = tuple(axis for axis in mesh_axes(entry) if axis in axes)
        spec.append(kept or None)
    return sharding.update(spec=PartitionSpec(*spec))


def mesh_axes(entry: Hashable) -> tuple[Hashable, ...]:
    """The mesh axes that one entry of a `PartitionSpec` names."""
    if entry is None:
        return ()
    if isinstance(entry, tuple):
        return entry
    return (entry,)


def visible_sharding(x: Array | jax.ShapeDtypeStruct) -> Sharding:
    """The sharding of `x` or, if it is traced, of its type."""
    if isinstance(x, jax.core.Tracer):
        return jax.typeof(x).sharding
    return x.sharding


def named(spec: PartitionSpec, x: Array | jax.ShapeDtypeStruct, name: str) -> NamedSharding:
    """Puts `spec` on the current mesh or, where none is set, on the mesh of `x`."""
    mesh: Mesh | AbstractMesh = concrete_mesh() if is_eager() else jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = getattr(visible_sharding(x), "mesh", mesh)
    if mesh.empty:
        raise ValueError(
            f"{name} is {spec}, which needs a mesh, and none is set. "
            "Pass NamedSharding(mesh, spec), or call under `with jax.set_mesh(mesh):`."
        )
    return NamedSharding(mesh, spec)


def replicated(x: Array) -> Array:
    """`x` whole on each device, as far as explicit mesh axes go."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))

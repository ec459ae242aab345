"""Where an array lives: reading its sharding and layout, and moving it to others."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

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
        return self.sharding if self.layout is None else Format(self.layout, self.sharding)


def placement_of(x: Any) -> Placement:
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
    if (
        not (in_host_memory(x.sharding) or in_host_memory(sharding))
        or bits.carrier(x.dtype) == x.dtype
    ):
        return bits.exactly(functools.partial(_put, sharding=sharding))(x)
    here, there = (s.with_memory_kind("device") for s in (x.sharding, sharding))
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
    unsigned = jnp.dtype(f"uint{8 * x.dtype.itemsize}") if x.dtype.itemsize >= 4 else x.dtype
    return bits.view(jax.device_put(bits.view(x, unsigned), sharding), x.dtype)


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
    sharding = to.sharding
    if isinstance(sharding, NamedSharding) and (explicit := sharding.mesh.explicit_axes):
        x = jax.sharding.reshard(x, _on_axes(sharding, explicit))
        if any((automatic := _on_axes(sharding, sharding.mesh.auto_axes)).spec):
            x = lax.with_sharding_constraint(x, automatic)
    elif sharding is not None and sharding.num_devices == 1 and not hasattr(sharding, "mesh"):
        x = jax.device_put(x, sharding)
    elif sharding is not None:
        if x.dtype in (jnp.uint8, jnp.uint16):
            # If these are a narrow float's bits, XLA would otherwise move them as floats.
            x = lax.optimization_barrier(x)
        x = lax.with_sharding_constraint(x, sharding)
    if sharding is not None and in_host_memory(sharding):
        x = jax.device_put(x, sharding)  # a constraint doesn't move data to the host
    if to.layout is None:
        return x
    if sharding is not None:
        return with_layout_constraint(x, to.layout)
    # With no sharding, a `jit` could return this layout in an uncommitted array, which JAX then
    # reads as row-major. The barriers keep it from the outputs, forward and transposed.
    return lax.optimization_barrier(with_layout_constraint(lax.optimization_barrier(x), to.layout))


def _on_axes(sharding: NamedSharding, axes: tuple[Any, ...]) -> NamedSharding:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in sharding.spec)
    spec = (tuple(axis for axis in entry if axis in axes) or None for entry in entries)
    return sharding.update(spec=PartitionSpec(*spec))


def named(spec: PartitionSpec, x: Any, name: str) -> NamedSharding:
    """Puts `spec` on the current mesh or, where none is set, on the mesh of `x`."""
    mesh: Any = concrete_mesh() if is_eager() else jax.sharding.get_abstract_mesh()
    if mesh.empty:
        own = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
        mesh = getattr(own, "mesh", mesh)
    if mesh.empty:
        raise ValueError(
            f"{name} is {spec}, which needs a mesh, and none is set. "
            "Pass NamedSharding(mesh, spec), or call under `with jax.set_mesh(mesh):`."
        )
    return NamedSharding(mesh, spec)


def replicated(x: Array) -> Array:
    """`x` whole on each device, as far as explicit mesh axes go."""
    sharding = jax.typeof(x).sharding
    return (
        jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
    )

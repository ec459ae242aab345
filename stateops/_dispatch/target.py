"""The hardware, and the kind of program, that an operator is being compiled for."""

import dataclasses
import re
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.backend import get_default_device
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, Sharding

from stateops._core.placement import visible_sharding

# The first compute capability of each generation of NVIDIA's cards.
AMPERE = 8
HOPPER = 9

# Compute capabilities by name, for cross-compiling. A local card reports its own.
_CAPABILITIES = {
    "V100": 7.0,
    "T4": 7.5,
    "A100|A30": 8.0,
    "A10": 8.6,
    "L4|L40|GeForce RTX 4090": 8.9,
    "H100|H200|GH200": 9.0,
    "B200|GB200": 10.0,
    "B300|GB300": 10.3,
    "RTX 5090|RTX PRO 6000": 12.0,
}


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being compiled for."""

    platform: str  # "cpu", "cuda", "tpu", or another accelerator
    partitioned: bool = False  # XLA will spread the operation over several devices
    exported: bool = False

    @property
    def host_runs_control_flow(self) -> bool:
        """Whether the host waits for the device at each branch, and each test of a `while`."""
        return self.platform not in ("cpu", "tpu")

    @property
    def kind(self) -> str:
        """The name of the card or chip: that of the abstract mesh, or else of the local device."""
        device = jax.sharding.get_abstract_mesh().abstract_device or get_default_device()
        return device.device_kind

    @property
    def capability(self) -> float:
        """The compute capability of a CUDA card, such as 8.6, or 0 if it is unknown."""
        local = [device for device in jax.local_devices() if device.platform == "gpu"]
        if any(device.device_kind == self.kind for device in local):
            return min(float(device.compute_capability) for device in local)
        for names, capability in _CAPABILITIES.items():
            if re.search(rf"\b({names})\b", self.kind):
                return capability
        return 0


def target_of(*arrays: Array | jax.ShapeDtypeStruct) -> Target:
    """The target of a call on `arrays`, as far as it can be told before lowering."""
    mesh = jax.sharding.get_abstract_mesh()
    shardings = [visible_sharding(x) for x in arrays if _is_placed(x)]
    meshes = [mesh, *(sharding.mesh for sharding in shardings if hasattr(sharding, "mesh"))]
    device = _first_device(shardings)
    platform = (mesh.abstract_device or device).platform
    if platform == "gpu" and "rocm" not in device.client.platform_version:
        platform = "cuda"
    return Target(platform, partitioned=any(map(_partitions, meshes)))


def _is_placed(x: Array | jax.ShapeDtypeStruct) -> bool:
    """Whether the sharding of `x` says where it is used."""
    return isinstance(x, jax.core.Tracer) or getattr(x, "committed", x.sharding is not None)


def _partitions(mesh: Mesh | AbstractMesh) -> bool:
    """Whether XLA itself spreads work over `mesh`, as it doesn't along manual axes."""
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def _first_device(shardings: Sequence[Sharding]) -> jax.Device:
    for sharding in shardings:
        if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            return next(iter(sharding.device_set))
    return get_default_device()


def lowering_target(platform: str, ctx: mlir.LoweringRuleContext) -> Target:
    """The target of a lowering rule for `platform`."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = [size for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes]
    else:
        sizes = [getattr(axes, "num_devices", 1)]
    exported = ctx.module_context.lowering_parameters.for_export
    return Target(platform, any(size > 1 for size in sizes), exported)

"""What the choice of an implementation depends on: the arrays' types and the hardware."""

import dataclasses
import math
import re
from typing import Any

import jax
from jax.extend.backend import get_default_device
from jax.sharding import AbstractMesh

# For compiling for a card that isn't here. A local card reports its own capability.
_CAPABILITIES = {
    "V100|T4": 7,
    "A100|A30|A10|L4|L40|RTX 4090": 8,
    "H100|H200|GH200": 9,
    "B200|GB200|B300|GB300": 10,
}


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being compiled for."""

    platform: str  # "cpu", "cuda", "tpu", or another accelerator
    partitioned: bool = False  # XLA will spread the operation over several devices
    exported: bool = False

    @property
    def kind(self) -> str:
        """The name of the card or chip: that of the abstract mesh, or else of the local device."""
        if abstract := jax.sharding.get_abstract_mesh().abstract_device:
            return abstract.device_kind
        return get_default_device().device_kind

    @property
    def capability(self) -> int:
        """The major compute capability of a CUDA card, or 0 if it is unknown."""
        local = [d for d in jax.local_devices() if d.platform == "gpu"]
        if self.kind in (device.device_kind for device in local):
            return min(int(device.compute_capability.split(".")[0]) for device in local)
        known = (v for names, v in _CAPABILITIES.items() if re.search(rf"\b({names})\b", self.kind))
        return next(known, 0)


def target_of(*arrays: Any) -> Target:
    """The target of a call on `arrays`, as far as it can be told before lowering."""
    mesh = jax.sharding.get_abstract_mesh()
    shardings = [
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
        for x in arrays
        if isinstance(x, jax.core.Tracer) or getattr(x, "committed", x.sharding is not None)
    ]
    meshes = [mesh, *(s.mesh for s in shardings if hasattr(s, "mesh"))]
    partitioned = any(n > 1 for m in meshes for a, n in m.shape.items() if a not in m.manual_axes)
    concrete = (s for s in shardings if not isinstance(getattr(s, "mesh", None), AbstractMesh))
    device = next((d for s in concrete for d in s.device_set), None) or get_default_device()
    platform = (mesh.abstract_device or device).platform
    if platform == "gpu" and "rocm" not in device.client.platform_version:
        platform = "cuda"
    return Target(platform, partitioned)


@dataclasses.dataclass(frozen=True)
class Case:
    """One ragged copy, by its types. The arrays are shaped as `Segments` describes."""

    target: Target
    source: Any
    destination: Any
    indices: tuple[int, ...]  # the shape of each index array

    @property
    def axis(self) -> int:
        """The row axis of the arrays."""
        return len(self.indices) - 1

    @property
    def dtype(self) -> Any:
        """The dtype of both arrays."""
        return self.destination.dtype

    @property
    def inner(self) -> tuple[int, ...]:
        """The shape of a row."""
        return self.destination.shape[self.axis + 1 :]

    @property
    def rows(self) -> int:
        """The rows of the longer array, over its whole batch."""
        return max(math.prod(x.shape[: self.axis + 1]) for x in (self.source, self.destination))

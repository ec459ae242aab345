"""Running a back end on each shard of arrays that are sharded on explicit mesh axes."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from stateops._core import bits
from stateops._core.placement import mesh_axes
from stateops._core.segments import Segments
from stateops._core.types import Shape, Shaped
from stateops._ops.ragged_copy.backend import Action, Backend, sum_by_adding
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.registry import BACKENDS

_Spec = tuple[tuple[Hashable, ...], ...]  # for each axis of an array, the mesh axes that split it


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a ragged copy runs. This base class leaves any partitioning to XLA."""

    implementation: str | None
    case: Case  # the copy that the back end sees

    @property
    def backend(self) -> Backend:
        return BACKENDS.resolve(self.implementation, self.case)

    @property
    def clips(self) -> bool:
        """See `Backend.clips`."""
        return self.backend.clips(self.case)

    def write(self, source: Array, destination: Array, segments: Segments, action: Action) -> Array:
        """See `Backend.kernel`."""
        return self.backend.write(self.case, source, destination, segments, action)

    def sum(self, source: Array, result: Shaped, segments: Segments) -> Array:
        """See `Backend.sum`."""
        return self.backend.sum(self.case, source, result, segments)


@dataclasses.dataclass(frozen=True)
class _PerShard(Plan):
    """Each shard of the destination copies its own rows, and holds all the rows of the source."""

    mesh: AbstractMesh
    source: _Spec
    destination: _Spec
    gathers: bool  # whether the source has to be sent between devices

    @property
    def clips(self) -> bool:
        return False

    def write(self, source: Array, destination: Array, segments: Segments, action: Action) -> Array:
        # A sum runs from the destination's cotangent back into the source's.
        specs = [PartitionSpec(*self.source), PartitionSpec(*self.destination)]
        if action == "add":
            specs.reverse()
        write_shard = functools.partial(self._write_shard, source.dtype, action)
        if action == "copy" and self.gathers and self.case.target.platform == "cpu":
            # A CPU widens narrow floats to send them, which alters their NaNs.
            source = lax.optimization_barrier(bits.view(source, bits.carrier(source.dtype)))
        return jax.shard_map(
            write_shard,
            in_specs=(*specs, PartitionSpec(*self.destination[: segments.axis])),
            out_specs=specs[1],
            axis_names=frozenset(self.mesh.explicit_axes),
            check_vma=False,
        )(source, destination, segments)

    def sum(self, source: Array, result: Shaped, segments: Segments) -> Array:
        # The shards' parts are rounded only once they have been added together.
        return sum_by_adding(self.write, source, result, segments)

    def _write_shard(
        self, dtype: np.dtype, action: Action, source: Array, destination: Array, segments: Segments
    ) -> Array:
        source = bits.view(source, dtype)
        if action != "add":
            return super().write(source, destination, self._own(segments), action)
        part = super().write(source, destination, self._own(segments.reversed()).reversed(), action)
        pairs = zip(self.destination, self.source, strict=True)
        return lax.psum(part, sum((axes for axes, kept in pairs if not kept), ()))

    def _own(self, segments: Segments) -> Segments:
        """The part of each segment that writes to this shard's rows."""
        axes = self.destination[segments.axis]
        if not axes:
            return segments
        n, read, at = segments
        rows = self.case.destination.shape[segments.axis]
        at -= lax.axis_index(axes) * rows
        start, stop = jnp.clip(at, 0, rows), jnp.clip(at + n, 0, rows)
        return Segments(stop - start, read + jnp.clip(start - at, 0, n), start)


def plan_for(case: Case, mesh: AbstractMesh, implementation: str | None) -> Plan:
    """How `case` is divided over the explicit axes of `mesh`, if it has any."""
    axis, source, destination = case.axis, case.source, case.destination
    if not (case.target.partitioned and mesh.explicit_axes):
        return Plan(implementation, case)
    is_larger = math.prod(source.shape) > math.prod(destination.shape)
    if implementation is None and _spec(source)[axis] and is_larger:
        return Plan(implementation, case)  # XLA's gather sends just the rows that move
    written = _spec(destination)
    batch = (
        axes if size > 1 else () for axes, size in zip(written[:axis], source.shape, strict=False)
    )
    read = (*batch, (), *written[axis + 1 :])

    def shard(shape: Shape, spec: _Spec) -> Shape:
        parts = (math.prod(mesh.shape[name] for name in axes) for axes in spec)
        return tuple(size // part for size, part in zip(shape, parts, strict=True))

    local = Case(
        dataclasses.replace(
            case.target, partitioned=any(mesh.shape[name] > 1 for name in mesh.auto_axes)
        ),
        jax.ShapeDtypeStruct(shard(source.shape[: axis + 1] + case.inner, read), source.dtype),
        jax.ShapeDtypeStruct(shard(destination.shape, written), destination.dtype),
        shard(case.indices, (*written[:axis], ())),
    )
    gathers = any(_spec(source)) and _spec(source) != read
    return _PerShard(implementation, local, mesh, read, written, gathers)


def _spec(aval: Any) -> _Spec:
    named = tuple(mesh_axes(entry) for entry in aval.sharding.spec)
    return named + ((),) * (aval.ndim - len(named))

"""Running a kernel on each shard of arrays whose types show their sharding."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from stateops import _bits
from stateops._kernels.case import Case
from stateops._kernels.segments import Action, Kernel, Segments

_Spec = tuple[tuple[Any, ...], ...]  # for each axis of an array, the mesh axes that split it


@dataclasses.dataclass(frozen=True)
class Split:
    """How a ragged copy is shared out: as its destination is, with the source's rows whole."""

    mesh: AbstractMesh
    source: _Spec
    destination: _Spec
    gathers: bool  # whether the source has to travel
    local: Case  # the copy that each shard makes

    def per_shard(self, kernel: Kernel) -> Kernel:
        """The kernel for whole arrays that runs `kernel`, one for the `local` case, per shard."""

        def write(source: Array, destination: Array, segments: Segments, action: Action) -> Array:
            # A sum runs from the destination's cotangent back into the source's.
            specs = [PartitionSpec(*self.source), PartitionSpec(*self.destination)]
            specs = specs[::-1] if action == "add" else specs
            dtype = source.dtype
            if action == "copy" and self.gathers and self.local.target.platform == "cpu":
                # A CPU widens narrow floats to send them, which alters their NaNs.
                source = lax.optimization_barrier(_bits.view(source, _bits.carrier(dtype)))
            return jax.shard_map(
                lambda rows, x, own: self._write(kernel, _bits.view(rows, dtype), x, own, action),
                in_specs=(*specs, PartitionSpec(*self.destination[: segments.axis])),
                out_specs=specs[1],
                axis_names=frozenset(self.mesh.explicit_axes),
                check_vma=False,
            )(source, destination, segments)

        return write

    def _write(
        self, kernel: Kernel, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        if action != "add":
            return kernel(source, destination, self._own(segments), action)
        part = kernel(source, destination, self._own(segments.reversed()).reversed(), action)
        pairs = zip(self.destination, self.source, strict=True)
        return lax.psum(part, sum((axes for axes, kept in pairs if not kept), ()))

    def _own(self, segments: Segments) -> Segments:
        """The part of each segment that writes to this shard's rows."""
        if not (axes := self.destination[segments.axis]):
            return segments
        n, read, at = segments
        rows = self.local.destination.shape[segments.axis]
        at -= lax.axis_index(axes) * rows
        start, stop = jnp.clip(at, 0, rows), jnp.clip(at + n, 0, rows)
        return Segments(stop - start, read + jnp.clip(start - at, 0, n), start)


def split_of(case: Case, mesh: AbstractMesh, implementation: str | None) -> Split | None:
    """How `case` is shared out over the explicit axes of `mesh`, or `None` to leave that to XLA."""
    axis, source, destination = case.axis, case.source, case.destination
    if not (case.target.partitioned and mesh.explicit_axes):
        return None
    if implementation is None and _spec(source)[axis] and source.size > destination.size:
        return None  # XLA's gather sends just the rows that move
    written = _spec(destination)
    batch = (
        axes if size > 1 else () for axes, size in zip(written[:axis], source.shape, strict=False)
    )
    read = (*batch, (), *written[axis + 1 :])

    def shard(shape: tuple[int, ...], spec: _Spec) -> tuple[int, ...]:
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
    return Split(mesh, read, written, any(_spec(source)) and _spec(source) != read, local)


def _spec(aval: Any) -> _Spec:
    entries = [*aval.sharding.spec, *[None] * aval.ndim][: aval.ndim]
    return tuple(() if x is None else x if isinstance(x, tuple) else (x,) for x in entries)

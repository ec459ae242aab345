"""A part of an array, which is read in the forward pass and added to in the backward one."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


class Run(NamedTuple):
    """Consecutive indices along one axis."""

    axis: int
    start: ArrayLike
    size: int


class Slices(NamedTuple):
    """The indices `picks` of some axes, and perhaps a `run` of another. Both are clipped.

    The picks broadcast to one axis for each of them, so the part has the axes of the whole.
    """

    picks: dict[int, Array]
    run: Run | None = None

    def read(self, x: Array) -> Array:
        if self.run is not None and not self.picks:
            return lax.dynamic_slice_in_dim(x, self.run.start, self.run.size, self.run.axis)
        sizes = [1 if axis in self.picks else size for axis, size in enumerate(x.shape)]
        if self.run is not None:
            sizes[self.run.axis] = self.run.size
        indices, axes = self._indices(x)
        return lax.gather(x, indices, lax.GatherDimensionNumbers(*axes), sizes, mode="clip")

    def add(self, x: Array, part: Array) -> Array:
        if self.run is not None and not self.picks:
            total = self.read(x) + part
            return lax.dynamic_update_slice_in_dim(x, total, self.run.start, self.run.axis)
        indices, axes = self._indices(x)
        return lax.scatter_add(x, indices, part, lax.ScatterDimensionNumbers(*axes), mode="clip")

    def _indices(self, x: Array) -> tuple[Array, list[tuple[int, ...]]]:
        """The indices of a gather or scatter, and the axes that are kept, picked and indexed."""
        starts: dict[int, ArrayLike] = dict(self.picks)
        if self.run is not None:
            starts[self.run.axis] = self.run.start
        indices = jnp.stack(jnp.broadcast_arrays(*starts.values()), -1, dtype=np.int32)
        kept = tuple(axis for axis in range(x.ndim) if axis not in self.picks)
        return indices, [kept, tuple(self.picks), tuple(starts)]

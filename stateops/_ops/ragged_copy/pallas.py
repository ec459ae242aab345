"""What the Pallas back ends share."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core.segments import Segments, clip
from stateops._ops.ragged_copy import scatter
from stateops._ops.ragged_copy.backend import GATHERS_SHARDS, Action, Backend
from stateops._ops.ragged_copy.case import Case


class PallasBackend(Backend):
    """A kernel for one accelerator. On a CPU it runs in the Pallas interpreter.

    Args:
        platform: The platform that it compiles for.
        write: `write(source, destination, segments, action, interpret)`, which copies or zeroes.
    """

    def __init__(self, platform: str, write: Callable[..., Array]) -> None:
        self.platform = platform
        self._write = write

    @abc.abstractmethod
    def moves(self, dtype: np.dtype) -> bool:
        """Whether it takes arrays of `dtype`."""

    def obstacle(self, case: Case) -> str | None:
        if case.target.platform not in ("cpu", self.platform):
            return f"it doesn't run on {case.target.platform}"
        if case.target.partitioned:
            return GATHERS_SHARDS
        if not self.moves(case.dtype):
            return f"it doesn't move {case.dtype}"
        return super().obstacle(case)

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        if action == "add":
            return self.add(case, source, destination, segments)
        return self._write(source, destination, segments, action, case.target.platform == "cpu")

    def add(self, case: Case, source: Array, destination: Array, segments: Segments) -> Array:
        """Sums with XLA's own operations, since blocks that add to one row would race."""
        if self.clips(case):
            rows = source.shape[segments.axis], destination.shape[segments.axis]
            segments = clip(jnp, rows, *segments)
        return scatter.write_at_once(source, destination, segments, "add")

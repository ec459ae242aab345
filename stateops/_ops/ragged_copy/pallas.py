"""What the Pallas back ends share."""

from collections.abc import Callable, Set

import jax
from jax import Array

from stateops._core.segments import Segments
from stateops._ops.ragged_copy import scatter
from stateops._ops.ragged_copy.backend import GATHERS_SHARDS, Action, Backend
from stateops._ops.ragged_copy.case import Case


class PallasBackend(Backend):
    """A kernel for one accelerator. On a CPU it runs in the Pallas interpreter.

    Args:
        platform: The platform that it compiles for.
        dtypes: The names of the dtypes that it moves.
        write: `write(source, destination, segments, action, interpret)`, which copies or zeroes.
    """

    def __init__(self, platform: str, dtypes: Set[str], write: Callable[..., Array]) -> None:
        self.platform, self.dtypes, self._write = platform, dtypes, write

    def obstacle(self, case: Case) -> str | None:
        if case.target.platform not in ("cpu", self.platform):
            return f"it doesn't run on {case.target.platform}"
        if case.target.partitioned:
            return GATHERS_SHARDS
        if case.dtype.name not in self.dtypes:
            return f"it doesn't move {case.dtype}"
        return super().obstacle(case)

    def drawback(self, case: Case) -> str | None:
        return "an exported program may run on other hardware" if case.target.exported else None

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        if action == "add":
            return self.add(case, source, destination, segments)
        return self._write(source, destination, segments, action, case.target.platform == "cpu")

    def add(self, case: Case, source: Array, destination: Array, segments: Segments) -> Array:
        """Sums with XLA's own operations, since blocks that add to one row would race."""
        return scatter.write(source, destination, segments, "add")


def output_like(x: Array) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output. Inside `shard_map`, Pallas needs its manual axes too."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)

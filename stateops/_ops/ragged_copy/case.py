"""What the choice of a back end depends on: the types of the arrays, and the target."""

import dataclasses
import math

import numpy as np

from stateops._core.types import Shape, Shaped
from stateops._dispatch.target import Target


@dataclasses.dataclass(frozen=True)
class Case:
    """One ragged copy, by its types. The arrays are shaped as `Segments` describes."""

    target: Target
    source: Shaped
    destination: Shaped
    indices: Shape  # the shape of each index array

    @property
    def axis(self) -> int:
        """The row axis of the arrays."""
        return len(self.indices) - 1

    @property
    def dtype(self) -> np.dtype:
        """The dtype of both arrays."""
        return self.destination.dtype

    @property
    def inner(self) -> Shape:
        """The shape of a row."""
        return self.destination.shape[self.axis + 1 :]

    @property
    def rows(self) -> int:
        """The rows of the longer array, over its whole batch."""
        return max(math.prod(x.shape[: self.axis + 1]) for x in (self.source, self.destination))

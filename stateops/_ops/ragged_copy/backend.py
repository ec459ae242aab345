"""The interface of a back end of the ragged copy, and what back ends share."""

import abc
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core import bits, compat
from stateops._core.indices import MAX_INDEX
from stateops._core.ordering import opaque_false
from stateops._core.segments import Segments
from stateops._dispatch.registry import Implementation
from stateops._ops.ragged_copy.case import Case

Action = Literal["copy", "add", "zero"]

GATHERS_SHARDS = "it would gather arrays that are sharded on automatic mesh axes"


class Backend(Implementation[Case], abc.ABC):
    """One implementation of the ragged copy. It may rely on every segment being within bounds."""

    def obstacle(self, case: Case) -> str | None:
        return "the batch has 2**31 rows or more" if case.rows > MAX_INDEX else None

    @abc.abstractmethod
    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        """Returns `destination` with the rows of the segments updated.

        `"copy"` writes the rows of `source`. `"add"` adds them, in the dtype of `destination`, and
        may hit a row many times. `"zero"` writes zeros.
        """

    def write(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        """Runs `kernel`, keeping every bit, and zeroing only after `source` has been computed."""
        if action == "zero" and not self.waits_for_source(case):
            # In the backward pass, `source` was read from the rows that are now cleared.
            first = source[(..., *(0,) * (source.ndim - segments.axis), None)]
            segments = segments._replace(n=jnp.where(opaque_false(first), 0, segments.n))
        if action == "add" or self.keeps_bits(case):
            return self.kernel(case, source, destination, segments, action)
        source, buffer = (bits.view(x, bits.carrier(x.dtype)) for x in (source, destination))
        return bits.view(self.kernel(case, source, buffer, segments, action), destination.dtype)

    def waits_for_source(self, case: Case) -> bool:
        """Whether the `"zero"` action of `kernel` has a data dependency on `source`."""
        return False

    def keeps_bits(self, case: Case) -> bool:
        """Whether `kernel` is bit-exact. If not it runs on integers, which costs a full pass."""
        return case.target.platform != "cpu" or not cpu_converts(case.dtype)


def cpu_converts(dtype: np.dtype) -> bool:
    """Whether XLA's CPU back end converts a whole buffer of `dtype` to write one row."""
    if dtype == jnp.bfloat16:
        return not compat.CPU_MOVES_BFLOAT16
    return dtype.name.startswith(("float8", "float4", "int4", "uint4"))


def flat(source: Array, destination: Array, segments: Segments) -> Segments:
    """The segments of the whole batch as vectors, for arrays whose batch is folded into rows."""

    def fold(offset: Array, x: Array) -> Array:
        batch, rows = x.shape[: segments.axis], x.shape[segments.axis]
        first = jnp.arange(math.prod(batch), dtype=jnp.int32) * rows
        return (offset + first.reshape(*batch, 1)).ravel()

    n, reads, writes = segments
    return Segments(n.ravel(), fold(reads, source), fold(writes, destination))

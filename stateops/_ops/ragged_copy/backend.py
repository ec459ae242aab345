"""The interface of a back end of the ragged copy, and what back ends share."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Segments
from stateops._core.types import Shaped
from stateops._dispatch.registry import Implementation
from stateops._ops.ragged_copy.case import Case
from stateops._xla.ordering import after
from stateops._xla.versions import cpu_converts

Action = Literal["copy", "add", "zero"]

GATHERS_SHARDS = "it would gather arrays that are sharded on automatic mesh axes"


class Backend(Implementation[Case], abc.ABC):
    """One implementation of the ragged copy. Unless it `clips`, its segments are within bounds."""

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
            segments = segments._replace(n=after(first, segments.n, segments.axis))
        if action == "add" or self.keeps_bits(case):
            return self.kernel(case, source, destination, segments, action)
        source, buffer = (bits.view(x, bits.carrier(x.dtype)) for x in (source, destination))
        return bits.view(self.kernel(case, source, buffer, segments, action), destination.dtype)

    def sum(self, case: Case, source: Array, result: Shaped, segments: Segments) -> Array:
        """The `"add"` action on zeros, as a new array with the shape and dtype of `result`."""
        return sum_by_adding(functools.partial(self.write, case), source, result, segments)

    def clips(self, case: Case) -> bool:
        """Whether `kernel` leaves out rows that are out of bounds, so that nothing else has to."""
        return False

    def waits_for_source(self, case: Case) -> bool:
        """Whether the `"zero"` action of `kernel` has a data dependency on `source`."""
        return False

    def keeps_bits(self, case: Case) -> bool:
        """Whether `kernel` is bit-exact. If not it runs on integers, which costs a full pass."""
        return case.target.platform != "cpu" or not cpu_converts(case.dtype)


class HostBackend(Backend):
    """A back end that moves the bytes of XLA's buffers itself, on the CPU."""

    def obstacle(self, case: Case) -> str | None:
        if case.target.platform != "cpu":
            return f"it doesn't run on {case.target.platform}"
        if case.target.partitioned:
            return GATHERS_SHARDS
        bits = jax.dtypes.itemsize_bits(case.dtype)
        if math.prod(case.inner) * bits % 8 or bits == 6:
            return "its rows aren't whole bytes"
        return super().obstacle(case)

    def keeps_bits(self, case: Case) -> bool:
        return True


def in_a_loop(update: Callable[[Array], Array], buffer: Array) -> Array:
    """`update(buffer)`, as the only iteration of a loop.

    Outside a loop, XLA copies a buffer that has been reshaped before a custom call may alias it.
    It would unroll a loop with a counter, but doesn't count the iterations of one with a flag.
    """
    return lax.while_loop(lambda x: x[0], lambda x: (False, update(x[1])), (True, buffer))[1]


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Narrow numbers are summed in float32: in bfloat16, 256 + 1 is 256."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def sum_by_adding(
    write: Callable[..., Array], source: Array, result: Shaped, segments: Segments
) -> Array:
    """`Backend.sum` through the `"add"` action of `write`."""
    zeros = jnp.zeros(result.shape, sum_dtype(result.dtype))
    return write(source, zeros, segments, "add").astype(result.dtype)


def flat(source: Shaped, destination: Shaped, segments: Segments) -> Segments:
    """The segments of the whole batch as vectors, for arrays whose batch is folded into rows."""

    def fold(offset: Array, x: Shaped) -> Array:
        batch, rows = x.shape[: segments.axis], x.shape[segments.axis]
        first = jnp.arange(math.prod(batch), dtype=jnp.int32) * rows
        return (offset + first.reshape(*batch, 1)).ravel()

    n, reads, writes = segments
    return Segments(n.ravel(), fold(reads, source), fold(writes, destination))

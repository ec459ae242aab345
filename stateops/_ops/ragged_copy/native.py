"""The ragged copy as a C++ kernel on XLA's thread pool, for the CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core.arrays import nbytes
from stateops._core.segments import Segments
from stateops._core.types import Shaped
from stateops._native import library
from stateops._ops.ragged_copy import slices
from stateops._ops.ragged_copy.backend import (
    Action,
    HostBackend,
    flat,
    in_a_loop,
    sum_dtype,
)
from stateops._ops.ragged_copy.case import Case
from stateops._xla import versions
from stateops._xla.versions import cpu_converts

# A custom call costs about 0.4 us, and keeps XLA from compiling a loop around it into one kernel.
# So "slices" is faster for this many segments of this many bytes in all,
_SMALL_SEGMENTS = 8 if versions.CPU_FUSES_WIDE_LOOPS else 4
_SMALL_BYTES = 4 << 10 if versions.CPU_FUSES_WIDE_LOOPS else 1 << 10
# and for this many segments of one row each.
_SINGLE_ROWS = 32 if versions.CPU_FUSES_WIDE_LOOPS else 1
_SINGLE_ROW_BYTES = 16 << 10


class _Native(HostBackend):
    def obstacle(self, case: Case) -> str | None:
        if case.target.exported:
            return 'a call to the native library can\'t be exported, as "slices" can'
        if why := super().obstacle(case) or library.load():
            return why
        return None if case.dtype.name in library.DTYPES else f"it doesn't move {case.dtype}"

    def drawback(self, case: Case) -> str | None:
        return "a write this small is faster as XLA's own code" if _is_small(case) else None

    def clips(self, case: Case) -> bool:
        return not case.axis  # a batch is folded into rows, which hides the bounds of each element

    def waits_for_source(self, case: Case) -> bool:
        return True

    def kernel(
        self, case: Case, source: Array, destination: Array, segments: Segments, action: Action
    ) -> Array:
        target, operands = str(action), [*flat(source, destination, segments), source]
        if action == "add":
            target, operands = "sum", [*operands, _values(source.dtype)]

        def update(buffer: Array) -> Array:
            return _call(case, target, buffer, *operands, buffer, aliased=True)

        # As a vector, which has one layout. XLA may copy to "transpose" an axis of size 1.
        return in_a_loop(update, destination.ravel()).reshape(destination.shape)

    def sum(self, case: Case, source: Array, result: Shaped, segments: Segments) -> Array:
        # One pass over the result, which the kernel also zeroes and, for bfloat16, rounds.
        dtype = result.dtype if result.dtype == jnp.bfloat16 else sum_dtype(result.dtype)
        operands = *flat(source, result, segments), source, _values(source.dtype)
        total = _call(case, "sum", jax.ShapeDtypeStruct(result.shape, dtype), *operands)
        return total.astype(result.dtype)


IMPLEMENTATION = _Native()


def _is_small(case: Case) -> bool:
    count, width = math.prod(case.indices), math.prod(case.inner)
    smaller, larger = sorted(map(nbytes, (case.source, case.destination)))
    if cpu_converts(case.dtype):  # "slices" then passes over both arrays
        return count <= _SMALL_SEGMENTS and larger <= _SMALL_BYTES
    row = width * case.dtype.itemsize
    single = count <= _SINGLE_ROWS and smaller <= count * row and row <= _SINGLE_ROW_BYTES
    if single and (count == 1 or width >= slices.VECTOR):
        return True
    return count <= _SMALL_SEGMENTS and smaller <= _SMALL_BYTES


def _call(
    case: Case, target: str, result: Shaped, *operands: Array | np.ndarray, aliased: bool = False
) -> Array:
    """Calls a handler. If `aliased`, it updates its last operand in place."""
    return jax.ffi.ffi_call(
        f"stateops_ragged_{target}",
        jax.ShapeDtypeStruct(result.shape, result.dtype),
        input_output_aliases={len(operands) - 1: 0} if aliased else None,
    )(*operands, width=np.int64(math.prod(case.inner)))


def _values(dtype: np.dtype) -> np.ndarray:
    """The value of each bit pattern of a narrow dtype, so that one kernel can sum them all."""
    bits = jax.dtypes.itemsize_bits(dtype)
    if bits > 8:
        return np.zeros(1, np.float32)  # unused; an empty array crashes jax 0.11.2's partitioner
    with np.errstate(invalid="ignore"):
        return np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)

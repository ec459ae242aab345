"""Lets one suite run through every implementation, by padding rows to what a kernel needs."""

import functools
import math
import os

import jax.numpy as jnp
import pytest
from versions import holds

import stateops as so
from stateops._core import bits
from stateops._native import library
from stateops._ops.ragged_copy.registry import BACKENDS

PALLAS = {"mosaic_gpu": "cuda", "triton": "cuda", "mosaic_tpu": "tpu"}
# CI sets the variable, so that a missing library fails the tests instead of skipping them.
HAS_NATIVE = os.environ.get("STATEOPS_REQUIRE_NATIVE") == "1" or library.PATH.exists()
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason="the native library wasn't built")
_PRESENT = {"triton": holds("Pallas has Triton"), "native": HAS_NATIVE}
IMPLEMENTATIONS = [x for x in BACKENDS.names if _PRESENT.get(x, True)]


def moves(implementation, dtype):
    """Whether the implementation takes this dtype."""
    if implementation not in PALLAS:
        return True
    return BACKENDS[implementation].moves(dtype)


@functools.cache
def fitted(implementation):
    copy = functools.partial(so.sequence_slice, implementation=implementation)
    if not implementation.startswith("mosaic"):
        return copy

    def padded(source, destination, *vectors, **options):
        so.which_implementation(source, destination)  # refuses arrays that don't fit together
        source, destination = jnp.asarray(source), jnp.asarray(destination)
        width = math.prod(destination.shape[1:])
        # On a TPU, odd widths take the kernel for flat rows, and even ones that for tiled rows.
        flat = implementation == "mosaic_gpu" or width % 2
        inner = (width + 128 - width % 128,) if flat else (8 + width // 1024 * 8, 128)

        def widen(x, more_rows):
            more = (0, more_rows), (0, math.prod(inner) - width)
            return bits.exactly(lambda x: jnp.pad(x.reshape(len(x), width), more))(x).reshape(
                len(x) + more_rows, *inner
            )

        more_rows = -len(destination) % 32 if flat and implementation == "mosaic_tpu" else 0
        result = copy(widen(source, 0), widen(destination, more_rows), *vectors, **options)
        result = result.reshape(len(result), math.prod(inner))
        cut = bits.exactly(lambda x: x[: len(destination), :width].reshape(destination.shape))
        return cut(result)

    return padded

"""Lets one suite run through every implementation, by padding rows to what a kernel needs."""

import functools
import math

import jax.numpy as jnp
from versions import holds

import stateops as so
from stateops._core import bits
from stateops._ops.ragged_copy.registry import BACKENDS

PALLAS = {"mosaic_gpu": "cuda", "triton": "cuda", "mosaic_tpu": "tpu"}
IMPLEMENTATIONS = [x for x in BACKENDS.names if x != "triton" or holds("Pallas has Triton")]


def moves(implementation, dtype):
    """Whether the implementation takes this dtype."""
    if implementation not in PALLAS:
        return True
    return dtype.name in BACKENDS[implementation].dtypes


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

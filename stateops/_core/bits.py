"""Moving narrow floats as integers, which XLA would otherwise widen and so alter their NaNs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def carrier(dtype: Any) -> Any:
    """The dtype in which XLA moves values of `dtype` without touching their bits."""
    if jnp.issubdtype(dtype, jnp.floating) and (bits := jnp.finfo(dtype).bits) in (8, 16):
        return np.dtype(f"uint{bits}")
    return dtype


def has_bytes(dtype: np.dtype) -> bool:
    """Whether JAX can view an array of `dtype` as bytes: not bool, complex or packed numbers."""
    return dtype.kind not in "bc" and jax.dtypes.itemsize_bits(dtype) % 8 == 0


def view(x: Array, dtype: Any) -> Array:
    """The bits of `x` as `dtype`, which has the same width."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def select(pred: Array, x: Array, y: Array) -> Array:
    """A bit-exact, differentiable `jnp.where` for two arrays of one dtype."""
    return exactly(jnp.where, pred)(x, y)


def exactly(move: Callable[..., Array], *fixed: Array) -> Callable[..., Array]:
    """Makes `move(*fixed, *arrays)`, which only rearranges arrays of one dtype, bit-exact."""

    @jax.custom_jvp
    def on_bits(fixed: tuple[Array, ...], *arrays: Array) -> Array:
        dtype = arrays[0].dtype
        return view(move(*fixed, *(view(x, carrier(dtype)) for x in arrays)), dtype)

    @on_bits.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return on_bits(*primals), move(*primals[0], *tangents[1:])

    def apply(*arrays: Array) -> Array:
        if carrier(arrays[0].dtype) == arrays[0].dtype:
            return move(*fixed, *arrays)
        return on_bits(fixed, *arrays)

    return apply

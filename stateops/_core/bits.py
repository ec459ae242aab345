"""Moving narrow floats as integers, which XLA would otherwise widen and so alter their NaNs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from stateops._core.types import PyTree


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which XLA moves values of `dtype` without touching their bits."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16):
        return unsigned(dtype)
    return dtype


def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned integers that have as many bytes as `dtype`."""
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def has_bytes(dtype: np.dtype) -> bool:
    """Whether JAX can view an array of `dtype` as bytes: not bool, complex or packed numbers."""
    return dtype.kind not in "bc" and jax.dtypes.itemsize_bits(dtype) % 8 == 0


def view(x: Array, dtype: DTypeLike) -> Array:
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
    def on_bits_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        fixed, *arrays = primals
        return on_bits(fixed, *arrays), move(*fixed, *tangents[1:])

    def apply(*arrays: Array) -> Array:
        if carrier(arrays[0].dtype) == arrays[0].dtype:
            return move(*fixed, *arrays)
        return on_bits(fixed, *arrays)

    return apply

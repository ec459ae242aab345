"""Rows that are stored in 8 bits, with a scale for each."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array that equals `codes * scales`. It is a pytree, and moves as an array's rows do.

    Attributes:
        codes: int8 or a float8.
        scales: float32, with a last axis of size 1.
        row_dtype: The name of the dtype in which rows are given and read. It is static.
    """

    codes: Array
    scales: Array
    row_dtype: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.row_dtype)


Stored = Array | Quantized


def empty(
    zeros: Callable[[int, DTypeLike], Array],
    width: int,
    dtype: DTypeLike,
    storage: DTypeLike | None,
) -> Stored:
    """Storage for rows of `dtype`, from a function that makes zeros of a given width and dtype."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"dtype must be a floating type; got {jnp.dtype(dtype)}. To keep the rows in 8 bits, "
            'pass storage="int8".'
        )
    if storage is None:
        return zeros(width, dtype)
    name = jnp.dtype(storage).name
    if name != "int8" and not (name.startswith("float8") and jnp.finfo(storage).min < 0):
        raise TypeError(f"storage must be int8, a signed float8 or None; got {name}.")
    return Quantized(zeros(width, storage), zeros(1, np.float32), jnp.dtype(dtype).name)


def parts(x: Stored) -> tuple[Array, Array | None]:
    """The codes and the scales. Plain rows have no scales."""
    if isinstance(x, Quantized):
        return x.codes, x.scales
    return x, None


def encode(rows: Array, like: Stored) -> Stored:
    """`rows` in the form of `like`. The largest element of a row gets the largest code."""
    if not isinstance(like, Quantized):
        return rows
    x = _constant(rows).astype(np.float32)
    dtype = like.codes.dtype
    limit = 127.0 if dtype == np.int8 else float(jnp.finfo(dtype).max)
    scales = jnp.abs(x).max(-1, keepdims=True) / limit
    x = jnp.clip(x / jnp.where(scales == 0, 1, scales), -limit, limit)
    if dtype == np.int8:
        x = jnp.round(x)
    return Quantized(x.astype(dtype), scales, like.row_dtype)


@jax.custom_jvp
def _constant(rows: Array) -> Array:
    return rows


@_constant.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "Keys and values can't be differentiated through a cache with quantised storage, since "
        "rounding has no useful derivative. Train with a cache that has no `storage`, or append "
        "jax.lax.stop_gradient(k) and jax.lax.stop_gradient(v) to treat them as constants."
    )


def decode(x: Stored) -> Array:
    """The rows that `x` stands for."""
    if not isinstance(x, Quantized):
        return x
    return (x.codes.astype(np.float32) * x.scales).astype(x.dtype)

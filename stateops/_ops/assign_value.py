"""`assign_value`: a constant from a flat list."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from stateops._core.arrays import cast, kind_of, known_or_traced
from stateops._core.ownership import fresh
from stateops._core.placement import replicated
from stateops._core.tracing import is_eager
from stateops._core.types import ArrayInput, Shape

_DEFAULTS: dict[type | None, DTypeLike] = {
    bool: np.bool_,
    int: np.int32,
    float: np.float32,
    complex: np.complex64,
}


def assign_value(
    shape: int | Sequence[int], values: ArrayInput, dtype: DTypeLike | None = None
) -> Array:
    """Returns a constant of `shape`, filled in row-major order from `values`.

    Args:
        shape: The sizes of the axes. None may be negative.
        values: A flat list or array with exactly as many numbers as `shape` has elements.
        dtype: By default float32 for floats, int32 for integers and bool for booleans.

    Returns:
        A strongly typed array; called eagerly, in a fresh buffer that is safe to donate.

    Raises:
        ValueError: The count is wrong, or `dtype` can't hold a value, such as 0.5 or 300 in int8.
        TypeError: `values` aren't numbers, or they are complex and `dtype` isn't.

    Examples:
        >>> so.assign_value((2, 2), [1, 2, 3, 4], jnp.int8)
        Array([[1, 2],
               [3, 4]], dtype=int8)
    """
    sizes = _sizes(shape)
    array, kind = known_or_traced(values, "values")
    if array.ndim > 1:
        raise ValueError(f"values must be flat, but has shape {array.shape}. Ravel it first.")
    if array.size != math.prod(sizes):
        raise ValueError(f"shape {sizes} needs {math.prod(sizes)} values; got {array.size}.")
    target = np.dtype(_DEFAULTS.get(kind, object) if dtype is None else dtype)
    if kind is None or kind_of(target) is None:
        raise TypeError(f"assign_value makes arrays of numbers; got {array.dtype} for {target}.")
    if kind is complex and kind_of(target) is not complex:
        raise TypeError(f"values are complex, which {target} can't hold. Use a complex dtype.")
    if isinstance(array, np.ndarray):
        constant = jnp.asarray(cast(array, target, "values").reshape(sizes))
        # JAX may have adopted NumPy's memory, which a donation can't reuse.
        return fresh(constant) if is_eager() else constant
    target = jax.dtypes.canonicalize_dtype(target)
    if kind_of(target) is int and not np.can_cast(array.dtype, target):
        raise TypeError(
            f"values is a traced {array.dtype} array, or spans processes, so it can't be "
            f"checked to fit {target}. Cast it with .astype() first."
        )
    array = replicated(array)  # explicit axes restrict a reshape
    return fresh(array.astype(target).reshape(sizes))


def _sizes(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be integers that are known now; got {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative size; got {sizes}.")
    return sizes

"""Turning what users pass into strongly typed arrays, without changing a value."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from stateops._core.tracing import is_known
from stateops._core.types import ArrayInput, Shape, Shaped, Typed

# From this size, copying an array costs more than dispatching a step.
LARGE_BYTES = 64 << 10

# The dtypes that exist only with `jax_enable_x64`.
NEED_X64 = frozenset({"int64", "uint64", "float64", "complex128"})

# The Python type of the numbers in each family of dtypes. Each promotes to those after it.
_FAMILIES: dict[type, DTypeLike] = {
    bool: jnp.bool_,
    int: jnp.integer,
    float: jnp.floating,
    complex: jnp.inexact,
}
_KINDS = tuple(_FAMILIES)


def describe(x: Typed) -> str:
    """The type of an array for a message, such as `float32[2, 3]`."""
    return f"{x.dtype}{list(x.shape)}"


def is_numbers(value: object) -> bool:
    """Whether `value` is a Python number, or a list that holds only such numbers and lists."""
    if isinstance(value, list):
        return bool(value) and all(map(is_numbers, value))
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def has_tracer(value: object) -> bool:
    """Whether `value`, an array or nested lists of them, is traced in any part."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_key(x: object) -> bool:
    """Whether `x` holds PRNG keys."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_deleted(x: object) -> bool:
    """Whether `x` is an array whose buffer is gone."""
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def require_alive(x: Array, name: str) -> None:
    """Refuses an array whose buffer is gone."""
    if is_deleted(x):
        raise RuntimeError(
            f"{name} has been deleted, most likely by a call that it was donated to. "
            "Use the value which that call returned."
        )


def require_fields_alive(container: object) -> None:
    """Refuses a dataclass that holds such an array."""
    for path, leaf in jax.tree.leaves_with_path(container):
        require_alive(leaf, f"The {type(container).__name__}'s {jax.tree_util.keystr(path)[1:]}")


def broadcasts_to(x: Shaped, shape: Shape) -> bool:
    """Whether the array `x` broadcasts to exactly `shape`."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    return x.ndim <= len(shape) and all(n in (1, size) for n, size in pairs)


def on_host(value: object, name: str) -> tuple[np.ndarray, type]:
    """Returns `value` in NumPy, and the Python type of its numbers.

    Python numbers stay objects, because NumPy would round a list of large integers to floats.
    """
    if isinstance(value, Array):
        require_alive(value, name)
    if not hasattr(value, "dtype"):
        host = np.asarray(value, dtype=object)
    elif hasattr(value, "shape"):
        host = np.asarray(value)
    else:  # such as a cache
        raise TypeError(f"{name} must be an array; got a {type(value).__name__}.")
    kinds = _kinds_in(host, name)
    if None in kinds:
        raise TypeError(f"{name} must be an array, a list of numbers or a number; got {value!r}.")
    widest = next(kind for kind in reversed(_KINDS) if kind in kinds)
    return host, widest


def _kinds_in(host: np.ndarray, name: str) -> set[type | None]:
    """The `kind_of` each element of `host`."""
    if host.dtype != object:
        return {kind_of(host.dtype)}
    if not host.size:
        return {float}
    one_of_each_type = {type(item): item for item in host.flat}.values()
    if any(np.ndim(item) for item in one_of_each_type):
        raise _ragged_error(name)
    return {kind_of(getattr(item, "dtype", type(item))) for item in one_of_each_type}


def _ragged_error(name: str) -> ValueError:
    return ValueError(f"{name} has rows of different lengths; it must be rectangular.")


def kind_of(dtype: DTypeLike) -> type | None:
    """The Python type of the numbers in a dtype, or `None` if it holds no numbers."""
    if isinstance(dtype, type):
        return next((kind for kind in _KINDS if issubclass(dtype, kind)), None)
    for kind, family in _FAMILIES.items():
        if jnp.issubdtype(dtype, family):
            return kind
    return None


def cast(host: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    """A private copy of `host` in `dtype`. Floats may round; nothing may wrap or overflow."""
    wanted = np.dtype(dtype)
    stored = jax.dtypes.canonicalize_dtype(dtype)
    if host.dtype == stored:
        return host.copy()
    with np.errstate(all="ignore"):
        if stored == np.bool_:
            return host.astype(stored)
        if jnp.issubdtype(stored, jnp.integer):
            result, bad = _cast_to_integers(host, stored)
        else:
            result, bad = _cast_to_floats(host, stored, name)
    if not bad.any():
        return result
    if wanted == stored:
        fix = "Use a dtype that can."
    else:
        fix = f'JAX stores {wanted} as {stored} unless jax.config.update("jax_enable_x64", True).'
    raise ValueError(f"{name} has the value {host[bad][0]}, which {stored} can't hold. {fix}")


def _cast_to_integers(host: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`host` in `dtype`, and which of its elements don't fit."""
    info = jnp.iinfo(dtype)
    exact = host
    if host.dtype.kind not in "iuO":
        # Python compares integers with floats exactly; NumPy rounds the integer first.
        exact = host.astype(np.float64).astype(object)
    bad = ~np.asarray((exact >= info.min) & (exact <= info.max) & (exact % 1 == 0))
    widest = np.int64 if info.min < 0 else np.uint64
    return np.where(bad, 0, exact).astype(widest).astype(dtype), bad


def _cast_to_floats(host: np.ndarray, dtype: np.dtype, name: str) -> tuple[np.ndarray, np.ndarray]:
    """As `_cast_to_integers`, for a real or complex `dtype`."""
    try:
        wide = host.astype(np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError:
        raise ValueError(f"{name} has an integer that {dtype} can't hold.") from None
    result = wide.astype(dtype)
    # Some narrow floats have no infinity or NaN, and saturate instead.
    info = jnp.finfo(dtype)
    huge = np.isfinite(wide) & (abs(wide.real) / (1 + float(info.eps)) > float(info.max))
    changed = (np.isinf(wide) != np.isinf(result)) | (np.isnan(wide) != np.isnan(result))
    return result, huge | changed


def as_array(value: object, name: str, prefer: DTypeLike | None = None) -> Array:
    """Returns `value` as a strongly typed array, which never shares memory with NumPy's.

    Python numbers and weakly typed arrays take the dtype `prefer` where promotion allows.
    """
    if isinstance(value, list | tuple) and any(hasattr(x, "dtype") for x in jax.tree.leaves(value)):
        return _stack(value, name, prefer)
    if isinstance(value, Array):
        require_alive(value, name)
        if jax.typeof(value).weak_type:
            return _strongly_typed(value, name, prefer)
        return value
    host, kind = on_host(value, name)
    dtype: DTypeLike
    if host.dtype != object and not getattr(value, "weak_type", False):
        dtype = host.dtype
    elif prefer is not None and _promotes(kind if host.size else bool, prefer):
        dtype = prefer  # an empty list counts as booleans, which promote to any number
    else:
        dtype = kind
    return jnp.asarray(cast(host, dtype, name))


def _strongly_typed(weak: Array, name: str, prefer: DTypeLike | None) -> Array:
    if prefer is None or not _promotes(kind_of(weak.dtype), prefer) or prefer == weak.dtype:
        return lax.convert_element_type(weak, weak.dtype)
    if is_known(weak):
        cast(np.array(weak), prefer, name)  # refuses what doesn't fit
    return lax.convert_element_type(weak, prefer)


def known_or_traced(value: ArrayInput, name: str) -> tuple[Any, type | None]:
    """`value`, in NumPy if it is known, and the Python type of its numbers."""
    if not all(map(is_known, jax.tree.leaves(value))):
        value = as_array(value, name)
        return value, kind_of(value.dtype)
    return on_host(value, name)


def as_buffer(value: ArrayInput, name: str) -> Array:
    """As `as_array`, but leaves a weakly typed array as it is, so that it can be donated."""
    if not isinstance(value, Array):
        return as_array(value, name)
    require_alive(value, name)
    return value


def _stack(items: Sequence[object], name: str, prefer: DTypeLike | None) -> Array:
    """A list that holds arrays, item by item: converting it whole would wrap the numbers in it."""
    for leaf in jax.tree.leaves(items):
        if hasattr(leaf, "dtype") and not getattr(leaf, "weak_type", False):
            prefer = leaf.dtype
            break
    arrays = [as_array(item, f"{name}[{i}]", prefer) for i, item in enumerate(items)]
    if len({x.shape for x in arrays}) > 1:
        raise _ragged_error(name)
    return jnp.stack(arrays)


def _promotes(kind: type | None, dtype: DTypeLike) -> bool:
    """Whether Python numbers of this `kind` take `dtype` when they meet an array of it."""
    target = kind_of(dtype)
    if kind is None or target is None:
        return False
    return _KINDS.index(kind) <= _KINDS.index(target)


def conform(value: ArrayInput, like: Shaped, name: str, like_name: str) -> Array:
    """Returns `value` as an array with the shape and dtype of `like`, or refuses it."""
    array = as_array(value, name, like.dtype)
    mismatch = f"{name} is {describe(array)}, but {like_name} is {describe(like)}."
    if array.shape != like.shape:
        raise ValueError(f"{mismatch} The shapes must match: reshape or broadcast it explicitly.")
    if array.dtype != like.dtype:
        raise TypeError(
            f"{mismatch} The dtypes must match: cast it with .astype(), if you mean to."
        )
    return array


def nbytes(x: Any) -> int:
    """The size of an array, or of its abstract value, in bytes."""
    bits = 8 * x.dtype.itemsize if is_key(x) else jax.dtypes.itemsize_bits(x.dtype)
    return ceil_div(math.prod(x.shape) * bits, 8)


def ceil_div(total: int, size: int) -> int:
    """The number of parts of `size` that cover `total`."""
    return -(-total // size)

"""Turning what users pass into strongly typed arrays, without changing a value."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from stateops._core.tracing import is_known
from stateops._core.types import ArrayInput

# From this size, copying an array costs more than dispatching a step.
LARGE_BYTES = 64 << 10

# The dtypes that exist only with `jax_enable_x64`.
NEED_X64 = frozenset({"int64", "uint64", "float64", "complex128"})

_KINDS = ((jnp.bool_, bool), (jnp.integer, int), (jnp.floating, float), (jnp.inexact, complex))


def describe(x: Any) -> str:
    """The type of an array for a message, such as `float32[2, 3]`."""
    return f"{x.dtype}{list(x.shape)}"


def is_numbers(value: object) -> bool:
    """Whether `value` is a Python number, or a list that holds only such numbers and lists."""
    if isinstance(value, list):
        return bool(value) and all(map(is_numbers, value))
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def has_tracer(value: Any) -> bool:
    """Whether `value`, an array or nested lists of them, is traced in any part."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_key(x: Any) -> bool:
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


def require_fields_alive(container: Any) -> None:
    """Refuses a dataclass that holds such an array."""
    for path, leaf in jax.tree.leaves_with_path(container):
        require_alive(leaf, f"The {type(container).__name__}'s {jax.tree_util.keystr(path)[1:]}")


def broadcasts_to(x: Any, shape: tuple[int, ...]) -> bool:
    """Whether the array `x` broadcasts to exactly `shape`."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    return x.ndim <= len(shape) and all(n in (1, size) for n, size in pairs)


def on_host(value: Any, name: str) -> tuple[np.ndarray, type]:
    """Returns `value` in NumPy, and the Python type of its numbers.

    Python numbers stay objects, because NumPy would round a list of large integers to floats.
    """
    if isinstance(value, Array):
        require_alive(value, name)
    if hasattr(value, "dtype") and not hasattr(value, "shape"):  # such as a cache
        raise TypeError(f"{name} must be an array; got a {type(value).__name__}.")
    host = np.asarray(value, dtype=None if hasattr(value, "dtype") else object)
    if host.dtype != object:
        kinds = {kind_of(host.dtype)}
    else:
        samples = {type(item): item for item in host.flat}.values()
        if any(np.ndim(item) for item in samples):
            raise ValueError(f"{name} has rows of different lengths; it must be rectangular.")
        kinds = {kind_of(getattr(item, "dtype", type(item))) for item in samples} or {float}
    if None in kinds:
        raise TypeError(f"{name} must be an array, a list of numbers or a number; got {value!r}.")
    return host, next(kind for _, kind in reversed(_KINDS) if kind in kinds)


def kind_of(dtype: Any) -> type | None:
    """The Python type of the numbers in a dtype, or `None` if it holds no numbers."""
    if isinstance(dtype, type):
        return next((kind for _, kind in _KINDS if issubclass(dtype, kind)), None)
    return next((kind for family, kind in _KINDS if jnp.issubdtype(dtype, family)), None)


def cast(host: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    """A private copy of `host` in `dtype`. Floats may round; nothing may wrap or overflow."""
    wanted, dtype = np.dtype(dtype), jax.dtypes.canonicalize_dtype(dtype)
    if host.dtype == dtype:
        return host.copy()
    with np.errstate(all="ignore"):
        if jnp.issubdtype(dtype, jnp.integer):
            info = jnp.iinfo(dtype)
            # Python compares integers with floats exactly; NumPy rounds the integer first.
            exact = host if host.dtype.kind in "iuO" else host.astype(np.float64).astype(object)
            bad = ~np.asarray((exact >= info.min) & (exact <= info.max) & (exact % 1 == 0))
            result = np.where(bad, 0, exact).astype("i8" if info.min else "u8").astype(dtype)
        elif dtype == np.bool_:
            return host.astype(dtype)
        else:
            try:
                wide = host.astype(np.complex128 if dtype.kind == "c" else np.float64)
            except OverflowError:
                raise ValueError(f"{name} has an integer that {dtype} can't hold.") from None
            result = wide.astype(dtype)
            # Some narrow floats have no infinity or NaN, and saturate instead.
            floats = jnp.finfo(dtype)
            huge = np.isfinite(wide) & (
                abs(wide.real) / (1 + float(floats.eps)) > float(floats.max)
            )
            bad = huge | (np.isinf(wide) != np.isinf(result)) | (np.isnan(wide) != np.isnan(result))
    if bad.any():
        fix = "Use a dtype that can."
        if wanted != dtype:
            fix = (
                f'JAX stores {wanted} as {dtype} unless jax.config.update("jax_enable_x64", True).'
            )
        raise ValueError(f"{name} has the value {host[bad][0]}, which {dtype} can't hold. {fix}")
    return result


def as_array(value: Any, name: str, prefer: DTypeLike | None = None) -> Array:
    """Returns `value` as a strongly typed array, which never shares memory with NumPy's.

    Python numbers and weakly typed arrays take the dtype `prefer` where promotion allows.
    """
    if isinstance(value, list | tuple) and any(hasattr(x, "dtype") for x in jax.tree.leaves(value)):
        return _stack(value, name, prefer)
    if isinstance(value, Array):
        require_alive(value, name)
        if not jax.typeof(value).weak_type:
            return value
        if prefer is None or not _promotes(kind_of(value.dtype), prefer) or prefer == value.dtype:
            return lax.convert_element_type(value, value.dtype)
        if is_known(value):
            cast(np.array(value), prefer, name)  # refuses what doesn't fit
        return lax.convert_element_type(value, prefer)
    host, kind = on_host(value, name)
    dtype: Any = host.dtype
    if host.dtype == object or getattr(value, "weak_type", False):
        dtype = prefer if _promotes(kind if host.size else bool, prefer) else kind
    return jnp.asarray(cast(host, dtype, name))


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


def _stack(items: Any, name: str, prefer: Any) -> Array:
    """A list that holds arrays, item by item: converting it whole would wrap the numbers in it."""
    typed = (x for x in jax.tree.leaves(items) if hasattr(x, "dtype"))
    prefer = next((x.dtype for x in typed if not getattr(x, "weak_type", False)), prefer)
    arrays = [as_array(item, f"{name}[{i}]", prefer) for i, item in enumerate(items)]
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"{name} has rows of different lengths; it must be rectangular.")
    return jnp.stack(arrays)


def _promotes(kind: type | None, dtype: Any) -> bool:
    order = [kind for _, kind in _KINDS]
    target = None if dtype is None else kind_of(dtype)
    return kind in order and target in order and order.index(kind) <= order.index(target)


def conform(value: ArrayInput, like: Any, name: str, like_name: str) -> Array:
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
    return -(-math.prod(x.shape) * bits // 8)

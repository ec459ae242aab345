"""Reading the sizes, counts and indices that the buffers take."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from stateops._arrays import kind_of, known_or_traced
from stateops._kernels.segments import MAX_INDEX
from stateops._ops.runtime_checks import report
from stateops._ops.segment_checks import saturate


def static_size(value: Any, name: str, least: int = 0) -> int:
    """`value` as the size of an axis."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it can't be traced. Pass a Python int.")
    if np.ndim(value) or kind_of(getattr(value, "dtype", type(value))) is not int:
        raise TypeError(f"{name} must be an int; got {value!r}.")
    if not least <= (size := operator.index(value)) < MAX_INDEX:
        raise ValueError(f"{name} must be from {least} to 2**31 - 2; got {size}.")
    return size


def check_mode(mode: Any) -> None:
    """Refuses an unknown `mode`."""
    if mode not in (None, "drop"):
        raise ValueError(f'mode must be None or "drop"; got {mode!r}.')


def integers(value: Any, name: str, shape: tuple[int, ...] | None, most: int, why: str) -> Any:
    """`value` as int32 from 0 to `most`, in NumPy if it is known.

    A known value out of range raises. A traced one is returned as it is, and `checkify` reports it.

    Args:
        value: What the user passed.
        name: The argument's name.
        shape: The shape it needs, unless it is a scalar. `None` allows any.
        most: The largest value allowed.
        why: The reason for that limit, as a clause.
    """
    value, kind = known_or_traced(value, name)
    if kind is not int and value.size:
        raise TypeError(f"{name} must hold integers; got {getattr(kind, '__name__', value.dtype)}.")
    if shape is not None and value.shape not in ((), shape):
        needs = f"a scalar or have shape {shape}" if shape else "a scalar"
        raise ValueError(f"{name} must be {needs}; got shape {value.shape}.")
    rule = f"{name} must be from 0 to {most}, as {why}"
    if not isinstance(value, np.ndarray):
        return report(_checker(rule, most), saturate(value))[0]
    if (bad := np.asarray((value < 0) | (value > most))).any():
        raise IndexError(f"{rule}; got {value[bad][0]}{_where(bad)}.")
    return value.astype(np.int32)


def _where(bad: np.ndarray) -> str:
    return f" at index {bad.argmax()}" if bad.ndim else ""


@functools.lru_cache(maxsize=256)
def _checker(rule: str, most: int) -> Any:
    def check(x: Array) -> None:
        checkify.check(jnp.all((x >= 0) & (x <= most)), rule + "; got {}.", x)

    return check

"""Reading the sizes, counts, indices and options that users pass."""

import operator
import reprlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from stateops._core.arrays import describe, kind_of, known_or_traced
from stateops._core.checks import Indices, Rule, Violation, check
from stateops._core.types import ArrayInput

MAX_INDEX = 2**31 - 1

# What happens to rows that don't fit: an error where one is possible, or they are left out.
DropMode: TypeAlias = Literal["drop"] | None


def check_option(value: object, name: str, options: Sequence[str | None]) -> None:
    """Refuses a `value` that isn't one of `options`."""
    if value in options:
        return
    *first, last = ("None" if x is None else f'"{x}"' for x in options)
    listed = f"{', '.join(first)} or {last}"
    if len(options) > 2:
        listed = f"one of {listed}"
    raise ValueError(f"{name} must be {listed}; got {value!r}.")


def check_mode(mode: DropMode) -> None:
    """Refuses an unknown `mode`."""
    check_option(mode, "mode", (None, "drop"))


def static_int(value: Any, name: str, least: int = 0, most: int | None = None) -> int:
    """`value` as a Python int, which must be known while tracing and within the given range."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is static, so it can't be traced. Pass a Python int.")
    if np.ndim(value) or kind_of(getattr(value, "dtype", type(value))) is not int:
        raise TypeError(f"{name} must be an integer; got {_briefly(value)}.")
    number = operator.index(value)
    if most is None and number < least:
        raise ValueError(f"{name} must be {least} or more; got {number}.")
    if most is not None and not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}; got {number}.")
    return number


def _briefly(value: object) -> str:
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array, {describe(value)}"
    return reprlib.repr(value)


def static_size(value: object, name: str, least: int = 0) -> int:
    """`value` as the size of an axis that int32 can index."""
    return static_int(value, name, least, MAX_INDEX - 1)


def read_integers(value: ArrayInput, name: str) -> Indices:
    """`value` as an array of integers: in NumPy, and exact, if it is known."""
    array, kind = known_or_traced(value, name)
    if kind is not int and array.size:
        got = f"{kind.__name__}s" if kind else describe(array)
        raise TypeError(f"{name} must hold integers; got {got}.")
    return array


def saturate(x: Indices) -> Indices:
    """`x` as int32. A larger value is clamped, so it stays out of range instead of wrapping."""
    if isinstance(x, np.ndarray):
        if x.dtype not in (object, np.uint64):
            x = x.astype(np.int64)
        least = 0 if x.dtype == np.uint64 else -MAX_INDEX
        return np.asarray(np.clip(x, least, MAX_INDEX)).astype(np.int32)
    info = jnp.iinfo(x.dtype)
    if info.max > MAX_INDEX:
        x = jnp.clip(x, max(info.min, -MAX_INDEX), MAX_INDEX)
    return x.astype(np.int32)


def bounded_integers(
    value: ArrayInput, name: str, shape: tuple[int, ...] | None, most: int, why: str
) -> Indices:
    """`value` as int32 from 0 to `most`, in NumPy if it is known.

    A known value out of range raises. A traced one is returned as it is, and `checkify` reports it.

    Args:
        value: What the user passed.
        name: The argument's name.
        shape: The shape it needs, unless it is a scalar. `None` allows any.
        most: The largest value allowed.
        why: The reason for that limit, as a clause.
    """
    array = read_integers(value, name)
    if shape is not None and array.shape not in ((), shape):
        needs = f"a scalar or have shape {shape}" if shape else "a scalar"
        raise ValueError(f"{name} must be {needs}; got shape {array.shape}.")
    (array,) = check(in_range(name, 0, most, why), array)
    return saturate(array)


def in_range(name: str, least: int, most: int, why: str) -> Rule:
    """The rule that every element is from `least` to `most`, for the reason `why`."""
    message = f"{name} must be from {least} to {most}, as {why}"
    template = message.replace("{", "{{").replace("}", "}}")
    return Rule(_out_of_range, (least, most, template))


def _out_of_range(
    xp: ModuleType, least: int, most: int, message: str, x: Indices
) -> Iterator[Violation]:
    exact = x if xp is np else saturate(x)
    if x.ndim:
        message += "; got {value} at index {i}."
    else:
        message += "; got {value}."
    yield Violation(xp.asarray((exact < least) | (exact > most)), message, {"value": x})

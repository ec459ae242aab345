"""`buffer`: a linen variable that `init` leaves as it was created."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import flax.linen as nn
from flax.core.scope import in_filter

from stateops._core.types import Args

Value = TypeVar("Value")


class Variable(Protocol[Value]):
    """What `buffer` returns."""

    value: Value


@dataclasses.dataclass
class _Scratch(Generic[Value]):
    """A variable whose writes aren't kept."""

    value: Value


@dataclasses.dataclass
class _Immutable(Generic[Value]):
    """A variable that refuses a write, and says how to allow it."""

    _value: Value
    _refusal: str

    @property
    def value(self) -> Value:
        return self._value

    @value.setter
    def value(self, _: Value) -> None:
        raise ValueError(self._refusal)


def buffer(
    module: nn.Module,
    collection: str,
    name: str,
    create: Callable[Args, Value],
    /,
    *args: Args.args,
    **kwargs: Args.kwargs,
) -> Variable[Value]:
    """`module.variable`, except that `init` leaves it as created: a cache or a ring stays empty.

    Args:
        module: The module that owns the variable, usually `self`.
        collection: Its collection.
        name: Its name.
        create: Makes the first value from `*args` and `**kwargs`, as `KVCache.create` does.
        *args: For `create`.
        **kwargs: For `create`.

    Returns:
        An object with a `value` to read and assign. During `init`, only it sees what is assigned.

    Examples:
        >>> class Log(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         ring = stateops.linen.buffer(self, "log", "ring", so.RingBuffer.create, 8, x[0])
        ...         ring.value = ring.value.push(x)
        >>> print(Log().init(jax.random.key(0), jnp.ones(3))["log"]["ring"].size)
        0
    """
    is_mutable = module.is_mutable_collection(collection)
    refusal = (
        f'{type(module).__name__} can\'t write "{name}", because collection "{collection}" isn\'t '
        f'mutable. Add "{collection}" to `mutable`, and to the `variable_axes` of any nn.scan or '
        "nn.vmap around the module."
    )
    if not is_mutable and not module.has_variable(collection, name):
        raise ValueError(refusal)
    if not module.has_variable(collection, name) and _is_carried(collection):
        raise ValueError(
            f'{type(module).__name__} can\'t create "{name}" inside an nn.scan that has collection '
            f'"{collection}" in its variable_carry, since a carry must exist before the loop. Call '
            "init on the module without the scan, and pass the variables that it gives to apply."
        )
    variable = module.variable(collection, name, lambda: create(*args, **kwargs))
    if module.is_initializing():
        return _Scratch(variable.value)
    if not is_mutable:
        return _Immutable(variable.value, refusal)
    return variable


def _is_carried(collection: str) -> bool:
    """Whether an enclosing `nn.scan` carries `collection`. Only its stack frame knows."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "flax.core.lift":
            filters = frame.f_locals.get("in_variable_filters")
            if frame.f_locals.get("name") == "scan" and filters:
                broadcast, carried = (in_filter(x, collection) for x in filters[:2])
                if carried and not broadcast:
                    return True
    return False

"""Recognising and guarding Flax NNX objects without importing NNX, which may not be importable."""

import traceback
import weakref
from typing import Any, Protocol

import jax

from stateops._core.types import PyTree

# What a module keeps for Flax itself, which is no part of its state.
OWN_ATTRIBUTES = "_pytree__"

_TRANSFORMS = ("flax.nnx.transforms", "flax.nnx.extract")


def is_variable(x: object) -> bool:
    """Whether `x` is a Variable: a mutable holder of arrays."""
    return hasattr(type(x), "set_raw_value")


def is_module(x: object) -> bool:
    """Whether `x` is a module, an optimiser, a stream of random numbers or the like."""
    return hasattr(type(x), "_pytree__is_pytree")


def is_object(x: object) -> bool:
    """Whether `x` is either. Their users expect a change to one to reach the caller."""
    return is_variable(x) or is_module(x)


def has_objects(tree: PyTree) -> bool:
    """Whether `tree` holds a module or a Variable."""
    return any(map(is_object, jax.tree.leaves(tree, is_leaf=is_object)))


def forbid_writes(x: Any, message: str, lifetime: object) -> None:
    """Has a write to the module or Variable `x` raise `message`, while `lifetime` exists."""
    holder = x if is_variable(x) else x._pytree__state
    guard = _Guard(holder._trace_state, message, weakref.ref(lifetime))
    object.__setattr__(holder, "_trace_state", guard)


class _TraceState(Protocol):
    def is_valid(self) -> bool: ...


class _Guard:
    """Stands in for the `TraceState` that NNX consults before each write."""

    def __init__(self, state: _TraceState, message: str, lifetime: weakref.ref[object]) -> None:
        self._state = state
        self._message = message
        self._lifetime = lifetime

    def is_valid(self) -> bool:
        if self._lifetime() is not None and not _in_a_transform():
            raise ValueError(self._message)
        return self._state.is_valid()

    def __getattr__(self, name: str) -> object:
        return getattr(self._state, name)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self._state), ()


def _in_a_transform() -> bool:
    """Whether `nnx.jit` or the like is asking. It writes back even what it has only read."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(_TRANSFORMS) for name in modules)

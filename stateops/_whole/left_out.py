"""Noticing the programs that run while a block is open, but that it can't intercept."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import jax

from stateops._core import compat
from stateops._core.interception import Params, is_accounted_for, unobserved
from stateops._core.tracing import is_eager
from stateops._core.watching import Watcher, watching
from stateops._explain.sources import is_in_stateops
from stateops._rewrite.primitive import has_large_values


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """A program, why it wasn't intercepted, and what to do about that."""

    name: str
    reason: str
    operands: Sequence[object] = ()
    params: Params | None = None  # of its `jit`, unless it was compiled ahead of time


Listener = Callable[[LeftOut], None]

_lock = threading.Lock()
_listeners: list[tuple[threading.Thread, Listener]] = []


@contextlib.contextmanager
def noticing_left_out(block: str, listener: Listener) -> Iterator[None]:
    """Tells `listener` of each such program that has a large array, at least once."""
    if not is_eager():
        raise RuntimeError(
            f"stateops.{block} is for code that runs programs, but this code is being traced, as "
            f"by jit, grad or vmap. Put the block around the outermost call, or use "
            f"stateops.{block.removesuffix('_all')} on the function."
        )
    entry = threading.current_thread(), listener
    with watching(*_watchers()):
        with _lock:
            _listeners.append(entry)
            # Other threads now miss the C++ cache once for each program, and so are seen.
            compat.dispatch_key().set_global(object())
        try:
            yield
        finally:
            with _lock:
                _listeners.remove(entry)
                if not _listeners:
                    compat.dispatch_key().set_global(None)


@functools.cache
def _watchers() -> tuple[Watcher, Watcher]:
    compiled = jax.stages.Compiled.__call__.__code__
    return Watcher(compat.jit_runner(), _jit_started), Watcher(compiled, _compiled_started)


def _jit_started(frame: FrameType) -> None:
    if is_accounted_for():
        return
    params = dict(frame.f_locals)
    file = compat.open_jaxpr(params["jaxpr"]).debug_info.func_filename or ""
    if is_in_stateops(file):  # a helper, such as the one by which a step copies a shared leaf
        return
    if not has_large_values(params["jaxpr"]):
        return
    here = threading.current_thread()
    for thread, listener in [*_listeners]:
        if thread is here:
            reason = "ran outside JAX's dispatch, as in a shard_map with no jit around it. Add one."
        else:
            reason = f"ran in another thread, {here.name}. Open a block in that thread."
        with unobserved():
            listener(LeftOut(params["name"], reason, params["args"], params))


def _compiled_started(frame: FrameType) -> None:
    if is_accounted_for():
        return
    name = compat.compiled_name(frame.f_locals["self"])
    reason = "was compiled ahead of time. Call the jitted function itself."
    for _, listener in [*_listeners]:
        listener(LeftOut(name, reason))

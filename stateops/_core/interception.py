"""Seeing each program that eager code runs, those of functions compiled earlier included.

A trace without tracers receives them. It is local to its thread, and passes for JAX's own eager
trace with everything but the dispatch of a `jit` that it needs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace
from jax.extend.core.primitives import jit_p

from stateops._core import compat, watching
from stateops._core.types import Params, PyTree
from stateops._core.watching import Watcher

# Takes the concrete operands of a `jit` and its parameters. Returns those, or others to run with.
Editor = Callable[[Sequence[object], Params], Params]
# Is told of each primitive before it runs. It may return a function to be given the results.
Observer = Callable[[Primitive, Sequence[object], Params], Callable[[PyTree], None] | None]

# Like a loop, these run as a `jit` of themselves, which copies the whole array to write a part.
_WRITES = ("dynamic_update_slice", "scatter")

# Values of `compat.dispatch_key`. All traces here look alike to `jit`, whose cache would otherwise
# run programs unseen. A program that has been seen runs as outside, so it isn't compiled again.
# A block with only editors has those as its key, and caches the programs that they leave alone.
_OBSERVED = "observed"
_SEEN = None


@contextlib.contextmanager
def intercepting(*, edit: Editor | None = None, observe: Observer | None = None) -> Iterator[None]:
    """Passes every program that the eager code inside runs through `edit`, and then to `observe`.

    Blocks may nest. In whichever order they do, observers see what all the editors have made.
    """
    outer = compat.current_trace()
    if isinstance(outer, _Interceptor):
        eager, editors, observers = outer.eager, [*outer.editors], [*outer.observers]
    else:
        eager, editors, observers = outer, [], []
    if edit and edit not in editors:
        editors.insert(0, edit)
    if observe:
        observers.insert(0, observe)
    trace = _Interceptor(eager, editors, observers)
    key = _OBSERVED if observers else tuple(editors)
    with watching.watching(*_watchers()), _dispatch_key(key), compat.passing_for(outer, trace):
        yield


def is_intercepted() -> bool:
    """Whether the program that a `jit` compiled ahead of time may not be the one that it runs."""
    return isinstance(compat.current_trace(), _Interceptor)


def is_accounted_for() -> bool:
    """Whether a program that is being dispatched has been seen, or is one of our own helpers."""
    return compat.dispatch_key().value is _SEEN


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Runs the code inside as if no block were open."""
    trace = compat.current_trace()
    eager = trace.eager if isinstance(trace, _Interceptor) else trace
    with _dispatch_key(_SEEN), set_current_trace(eager):
        yield


class _Interceptor(jax.core.Trace):
    """A trace that has no tracers, and leaves the work to the eager one."""

    def __init__(
        self, eager: jax.core.Trace, editors: list[Editor], observers: list[Observer]
    ) -> None:
        super().__init__()
        self.eager = eager
        self.editors = editors
        self.observers = observers

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[object], params: Params, /
    ) -> object:
        if primitive is not jit_p and (primitive.name in _WRITES or compat.has_jaxprs(params)):
            # A loop or a branch comes back as a `jit` of itself, and a `checkpoint` as its parts.
            with set_current_trace(self):
                return primitive.impl(*operands, **params)
        key = compat.dispatch_key()
        watching.pause()
        before = key.swap_local(_SEEN)  # a context manager would cost a tenth of the call
        try:
            with set_current_trace(self.eager):
                return self._run(primitive, operands, params)
        finally:
            key.set_local(before)
            watching.resume()

    def _run(self, primitive: Primitive, operands: Sequence[object], params: Params) -> object:
        if primitive is jit_p:
            for edit in self.editors:
                params = edit(operands, params)
        waiting = [observe(primitive, operands, params) for observe in self.observers]
        results = self.eager.process_primitive(primitive, operands, params)
        for receive in filter(None, waiting):
            receive(results)
        return results

    def needs(self, operands: Sequence[object], params: Params) -> bool:
        """Whether it has to be given this `jit`, which JAX could otherwise dispatch from C++."""
        if self.observers:
            return True
        with unobserved():
            return any(edit(operands, params) is not params for edit in self.editors)

    def process_custom_jvp_call(
        self, _: Primitive, fun: Any, *rest: Any, **options: object
    ) -> object:
        with set_current_trace(self):
            return fun.call_wrapped(*rest[-1])  # the rules come before the operands

    process_custom_vjp_call = process_custom_jvp_call

    def process_call(
        self, primitive: Primitive, fun: object, operands: Sequence[object], params: Params, /
    ) -> object:
        with set_current_trace(self):
            return primitive.impl(fun, *operands, **params)

    def stage_value(self, value: object) -> object:
        with _dispatch_key(_SEEN), set_current_trace(self.eager):
            return self.eager.stage_value(value)

    def process_shard_map(self, *args: object, **params: object) -> object:
        eager: Any = self.eager
        with set_current_trace(eager):
            return eager.process_shard_map(*args, **params)


@functools.cache
def _watchers() -> list[Watcher]:
    if not watching.SLOWS_ALL_CODE:
        return [_eager_when_asked()]
    return [_eager_when_asked(), Watcher(compat.jit_tracer(), _pause_until_bound)]


def _pause_until_bound(frame: FrameType) -> None:
    """Nothing is watched for while a `jit` is traced, and its `bind` comes here next."""
    if is_intercepted() and compat.is_calling_jit(frame):
        watching.pause()


def _eager_when_asked() -> Watcher:
    """Has the interceptor step aside while JAX asks whether code is eager.

    Otherwise `jax.set_mesh` would refuse to run, and `pmap` wouldn't place its arguments.
    """
    aside = threading.local()

    def started(frame: FrameType) -> None:
        trace = compat.current_trace()
        aside.trace = None
        if not isinstance(trace, _Interceptor):
            return
        jit = compat.jit_being_dispatched(frame)
        if jit is None or not trace.needs(*jit):
            aside.trace = trace
            compat.set_trace(trace.eager)

    def returning(_: FrameType) -> None:
        trace = vars(aside).pop("trace", None)
        if trace:
            compat.set_trace(trace)

    return Watcher(compat.eagerness_test(), started, returning)


@contextlib.contextmanager
def _dispatch_key(value: object) -> Iterator[None]:
    setting = compat.dispatch_key()
    before = setting.swap_local(value)
    try:
        yield
    finally:
        setting.set_local(before)

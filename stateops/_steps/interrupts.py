"""Deferring signal handlers during a donation, and letting them run during a compile."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum lookups
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from stateops._core import compat

Result = TypeVar("Result")

_SIGNALS = [int(number) for number in _signal.valid_signals()]


def _handles_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Relay:
    """Stands in for every Python signal handler during one call."""

    __slots__ = ("active", "deferred", "defers", "handlers", "raised")

    def __init__(self, defers: bool) -> None:
        self.defers, self.active = defers, True
        self.deferred: dict[int, Any] = {}
        self.raised: list[BaseException] = []
        handled = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
        self.handlers = {number: _signal.getsignal(number) for number in handled}

    def __call__(self, number: int, frame: Any) -> None:
        if self.active and self.defers:
            self.deferred[number] = frame
            return
        try:
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised.append(error)
            raise

    def run(self, fun: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        try:
            try:
                for number in self.handlers:
                    _signal.signal(number, self)
                return fun(*args)
            finally:
                self._restore()
        except BaseException:
            self._restore()  # a handler that was back may have raised before the others were
            raise
        finally:
            self.active = False  # so a relay that a second signal leaves in place is harmless
            if self.deferred:
                self._deliver()

    def _restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:  # or `fun` has set a new one
                _signal.signal(number, handler)

    def _deliver(self) -> None:
        with contextlib.ExitStack() as stack:  # runs them all, even if one raises
            for number, frame in reversed(self.deferred.items()):
                stack.callback(self.handlers[number], number, frame)


def uninterrupted(fun: Callable[..., Result], *args: Any) -> Result:
    """Returns `fun(*args)`. A signal that arrives meanwhile reaches its handler afterwards."""
    if not _handles_signals():
        return fun(*args)
    return _Relay(defers=True).run(fun, args)


def undisguised(fun: Callable[..., Result], *args: Any) -> Result:
    """Returns `fun(*args)`, or raises what a signal handler raised meanwhile.

    JAX's caches turn such an exception into a `ValueError`, and a garbage collector's callback
    drops it.
    """
    if not _handles_signals():
        return fun(*args)
    relay = _Relay(defers=False)
    try:
        return relay.run(fun, args)
    finally:
        if relay.raised:
            raise relay.raised[0]


def interruptible(fun: Callable[[], Any]) -> None:
    """Runs `fun` in another thread, where an interrupt leaves it to finish in the background.

    Python handles a signal only between its own instructions, and a compile has none.
    """
    # An executor won't do: interrupted as it starts a worker, it keeps the process from exiting.
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    run = compat.with_thread_settings(fun)

    def work() -> None:
        try:
            run()
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    uninterrupted(threading.Thread(target=work, name="stateops-compile").start)
    while True:
        try:
            error = outcome.get(timeout=0.05)  # a signal on another thread doesn't end a wait
        except queue.Empty:
            continue
        if error is None:
            return
        raise error

"""Keeping Ctrl-C away from a donation, and letting it through during a compile."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum lookups
import queue
import threading
from collections.abc import Callable
from typing import Any

from stateops._core import compat


def _replace_handler(new: Callable[..., Any]) -> Callable[..., Any] | None:
    """Has `new` handle SIGINT, and returns the old handler, unless that couldn't raise here."""
    if callable(_signal.getsignal(_signal.SIGINT)):
        try:
            return _signal.signal(_signal.SIGINT, new)
        except ValueError:  # not the main thread
            pass
    return None


def uninterrupted(fun: Callable[..., Any], *args: Any) -> Any:
    """Returns `fun(*args)`. A SIGINT that comes meanwhile reaches its handler afterwards."""
    held: dict[int, Any] = {}
    handler = _replace_handler(held.__setitem__)
    try:
        return fun(*args)
    finally:
        if handler:
            _signal.signal(_signal.SIGINT, handler)
            if held:
                handler(*held.popitem())


def undisguised(fun: Callable[..., Any], *args: Any) -> Any:
    """Returns `fun(*args)`, or raises the interrupt that came meanwhile.

    JAX's caches turn one into a `ValueError`, and a garbage collector's callback drops it.
    """
    handler = _signal.getsignal(_signal.SIGINT)
    raised: list[BaseException] = []

    def relay(*received: Any) -> None:
        try:
            handler(*received)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        _replace_handler(relay)
        return fun(*args)
    finally:
        _replace_handler(handler)
        if raised:
            raise raised[0]


def interruptible(fun: Callable[[], Any]) -> None:
    """Runs `fun` in another thread, where an interrupt leaves it to finish unwatched.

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

"""Keeping signal handlers out of a donation, without touching them.

Python runs a handler only in the main thread, and only between its own instructions. So none runs
while iterators written in C call each other, nor while that thread waits in C for another one.
"""

import collections
import contextvars
import functools
import itertools
import operator
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from stateops._core import compat

Result = TypeVar("Result")

_POLL_SECONDS = 0.05  # a signal on another thread doesn't end a wait, so waits are this short

# Exhausts an iterator. If that and all that it calls are written in C, no handler runs meanwhile.
drain: Callable[[Iterable[object]], None] = collections.deque[object](maxlen=0).extend


def uninterrupted(fun: Callable[..., Result], *args: object) -> Result:
    """Returns `fun(*args)`. A signal that arrives meanwhile reaches its handler afterwards."""
    if not _handles_signals():
        return fun(*args)
    job = _Job(functools.partial(fun, *args))
    _worker(os.getpid()).run(job)
    return job.result()


def interruptible(fun: Callable[[], object]) -> None:
    """Runs `fun` in a new thread, where an interrupt leaves it to finish in the background.

    A compile has no Python instructions, so in this thread it would hold every handler up.
    """
    if not _handles_signals():
        fun()
        return
    # An executor won't do: interrupted as it starts a worker, it keeps the process from exiting.
    job = _Job(fun)
    done = queue.SimpleQueue[None]()

    def work() -> None:
        job.run()
        done.put(None)

    uninterrupted(threading.Thread(target=work, name="stateops-compile").start)
    while True:
        try:
            done.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        job.result()
        return


def reraise_signal_errors(error: Exception, earlier: BaseException | None) -> None:
    """Raises any `KeyboardInterrupt` or `SystemExit` that has caused `error`.

    JAX turns whatever is raised while it compares the keys of its caches into a `ValueError`.

    Args:
        error: What a call has raised.
        earlier: The `sys.exception()` from before that call, which is no cause.
    """
    cause = error.__cause__ or error.__context__
    while cause is not None and cause is not earlier:
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            raise cause from None
        cause = cause.__cause__ or cause.__context__


def _handles_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Job(Generic[Result]):
    """A call for another thread, with the settings of this one. It keeps nothing afterwards."""

    def __init__(self, fun: Callable[[], Result]) -> None:
        self._pending = [fun]
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._context = contextvars.copy_context()
        self._adopt_settings = compat.thread_state()

    def run(self) -> None:
        try:
            self._adopt_settings()
            self._results.append(self._context.run(self._pending.pop()))
        except BaseException as error:
            self._errors.append(error)

    def result(self) -> Result:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class _Worker:
    """A thread that holds a new lock for each job, and releases it when that job is done."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._locks: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="stateops-dispatch", daemon=True).start()

    def run(self, job: _Job[Result]) -> None:
        locks = itertools.starmap(self._locks.get, [()])
        submitted = zip(locks, map(self._jobs.put, [job.run]), strict=True)
        # `acquire` would run handlers. This is how a `Condition` takes its lock back without them.
        wait = operator.methodcaller("_acquire_restore", (1, threading.get_ident()))
        drain(map(wait, map(operator.itemgetter(0), submitted)))

    def _serve(self) -> None:
        lock = self._new_lock()
        while True:
            self._jobs.get()()
            lock, finished = self._new_lock(), lock
            finished.release()

    def _new_lock(self) -> "threading.RLock":
        lock = threading.RLock()
        lock.acquire()
        self._locks.put(lock)
        return lock


@functools.cache
def _worker(process: int) -> _Worker:
    """One for each process, since a fork leaves threads behind."""
    return _Worker()

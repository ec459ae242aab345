"""Being told when a function starts and returns, through Python's interface for profilers."""

import collections
import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType


@dataclasses.dataclass(frozen=True)
class Watcher:
    """What to call, in the thread that runs `code` and with its frame."""

    code: CodeType
    started: Callable[[FrameType], None]
    returning: Callable[[FrameType], None] | None = None


# Python 3.11 can only watch every function of a thread, which makes Python code slower.
SLOWS_ALL_CODE = sys.version_info < (3, 12)

_lock = threading.Lock()
_open_blocks: collections.Counter[int] = collections.Counter()
_watchers: dict[int, Watcher] = {}  # by the id of the code, whose own hash is slow


@contextlib.contextmanager
def watching(*watchers: Watcher) -> Iterator[None]:
    """Runs `watchers` while any such block is open. A function has one watcher."""
    with _lock:
        for watcher in watchers:
            key = id(watcher.code)
            _watchers[key] = watcher
            if not _open_blocks[key]:
                _set_events(watcher.code, on=True)
            _open_blocks[key] += 1
    try:
        with _in_this_thread():
            yield
    finally:
        with _lock:
            for watcher in watchers:
                key = id(watcher.code)
                _open_blocks[key] -= 1
                if not _open_blocks[key]:
                    _set_events(watcher.code, on=False)


if sys.version_info >= (3, 12):
    _in_this_thread = contextlib.nullcontext

    def pause() -> None:
        """Lets this thread go unwatched until `resume`, where that makes it faster."""

    def resume() -> None:
        """Undoes `pause`."""

    def _set_events(code: CodeType, on: bool) -> None:
        events = sys.monitoring.events
        wanted = events.PY_START | events.PY_RETURN if on else events.NO_EVENTS
        sys.monitoring.set_local_events(_tool(), code, wanted)

    @functools.cache
    def _tool() -> int:
        monitoring = sys.monitoring
        unreserved = 3, 4  # the other ids are for debuggers, coverage, profilers and optimisers
        free = [tool for tool in unreserved if monitoring.get_tool(tool) is None]
        if not free:
            users = " and ".join(str(monitoring.get_tool(tool)) for tool in unreserved)
            raise RuntimeError(f"stateops needs an id of sys.monitoring, but {users} hold them.")
        tool = free[0]
        monitoring.use_tool_id(tool, "stateops")
        monitoring.register_callback(tool, monitoring.events.PY_START, _started)
        monitoring.register_callback(tool, monitoring.events.PY_RETURN, _returning)
        return tool

    def _started(code: CodeType, _offset: int) -> None:
        _watchers[id(code)].started(sys._getframe(1))

    def _returning(code: CodeType, _offset: int, _result: object) -> None:
        returning = _watchers[id(code)].returning
        if returning:
            returning(sys._getframe(1))

else:
    _paused = threading.local()

    def pause() -> None:
        if sys.getprofile() is _profile:
            sys.setprofile(None)
            _paused.now = True

    def resume() -> None:
        if vars(_paused).pop("now", False):
            sys.setprofile(_profile)

    def _set_events(code: CodeType, on: bool) -> None:
        if not on:
            del _watchers[id(code)]
        if threading.getprofile() in (None, _profile):
            threading.setprofile(_profile if _watchers else None)

    @contextlib.contextmanager
    def _in_this_thread() -> Iterator[None]:
        resume()
        if sys.getprofile() is not None:  # an outer block, or a profiler that must keep its hook
            yield
            return
        sys.setprofile(_profile)
        try:
            yield
        finally:
            resume()
            if sys.getprofile() is _profile:
                sys.setprofile(None)

    def _profile(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            if not _watchers:  # a thread that has outlived the blocks
                sys.setprofile(None)
            elif watcher := _watchers.get(id(frame.f_code)):
                watcher.started(frame)
        elif event == "return":
            watcher = _watchers.get(id(frame.f_code))
            if watcher and watcher.returning:
                watcher.returning(frame)

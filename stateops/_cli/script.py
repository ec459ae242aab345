"""Running a script or a module in this process, as `python` would."""

import dataclasses
import importlib.util
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, TracebackType

_INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it


class ScriptNotFound(Exception):
    """There is no such file or module."""


@dataclasses.dataclass(frozen=True)
class Script:
    """A file, or a module that `sys.path` leads to."""

    name: str
    arguments: Sequence[str]
    is_module: bool

    def run(self) -> int:
        """Runs it as `__main__`, prints any error as Python does, and returns its exit status."""
        sys.argv = [self.name, *self.arguments]
        status = self._status()
        # As the interpreter does on exit: `join` would wait for good for a pool's idle workers.
        threading._shutdown()  # type: ignore[attr-defined]
        return status

    def _execute(self) -> None:
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        elif pkgutil.get_importer(self.name):  # a folder or a zip file
            runpy.run_path(self.name, run_name="__main__")
        else:  # `run_path` would take `__main__` away again before the threads and exit handlers
            path = os.path.abspath(self.name)
            module = sys.modules["__main__"] = ModuleType("__main__")
            module.__file__ = path
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))

    def _status(self) -> int:
        try:
            self._execute()
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException as error:
            error.__traceback__ = _from_the_script_on(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


def find_script(name: str, arguments: Sequence[str], is_module: bool) -> Script:
    """Also puts first on `sys.path` what `python` would."""
    if not is_module and not os.path.exists(name):
        raise ScriptNotFound(f"can't open {name!r}: there is no such file")
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    # Finding a submodule would import its package, which is for the run to do.
    if is_module and (name.startswith(".") or not importlib.util.find_spec(name.split(".")[0])):
        raise ScriptNotFound(f"there is no module named {name!r}")
    return Script(name, arguments, is_module)


def _from_the_script_on(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback

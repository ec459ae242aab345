"""The lines of the user's code, and of the libraries that it calls, that made a value."""

import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax

Frame = tuple[str, int]  # a file and a line

_PACKAGE = Path(__file__).parents[1]
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/](([^\\/]+).*)")
# A library's innermost line is often in a helper, so the line of the file before it is given too.
_FILES_OF_A_LIBRARY, _MOST_LINES = 2, 4


def _folders(*paths: Path) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_HIDDEN = _folders(_PACKAGE, Path(jax.__file__).parent)
# What lies beyond these called `explain` or a step, and isn't part of the program.
_CALLERS = _folders(*(_PACKAGE / folder for folder in ("_cli", "_explain", "_steps")))
_OPERATORS = _folders(_PACKAGE / "_ops", _PACKAGE / "_buffers")


class Source(NamedTuple):
    """Where something is written. Each place is a `file:line`."""

    line: str | None = None  # in the user's code, or else the nearest in a library
    library: tuple[str, ...] = ()  # the lines inside the libraries that it leads to, innermost last

    def __str__(self) -> str:
        if self.library:
            return in_package(self.library[0])
        return short_source(self.line) if self.line else "a line that the program doesn't name"


def source_of(stacks: Iterable[Iterable[Frame]], through_steps: bool = False) -> Source:
    """From the first of `stacks` that reaches the user's code. Each starts innermost.

    A stack ends where `explain` or a step of ours called the function, unless `through_steps`.
    """
    fallback = Source()
    for stack in stacks:
        libraries: dict[str, dict[str, str]] = {}
        own = None
        for file, line in stack:
            if file.startswith(_CALLERS) and not through_steps:
                break
            if file.startswith(_HIDDEN):
                continue
            if installed := _INSTALLED.match(file):
                libraries.setdefault(installed[2], {}).setdefault(file, f"{file}:{line}")
            elif not file.startswith((_STANDARD, "<frozen ")):
                own = f"{file}:{line}"
                break
        lines = (list(files.values())[:_FILES_OF_A_LIBRARY] for files in libraries.values())
        inner = tuple(itertools.chain.from_iterable(lines))[:_MOST_LINES]
        if own:
            return Source(own, inner[::-1])
        if inner and not fallback.line:
            fallback = Source(inner[0], inner[::-1])
    return fallback


def is_our_operator(stack: Iterable[Frame]) -> bool:
    """Whether this is the stack of something that one of our own operators or buffers does."""
    return any(file.startswith(_OPERATORS) for file, _ in stack)


def is_in_jax(file: str) -> bool:
    """Whether `file` is one of JAX's own."""
    return file.startswith(_HIDDEN[1])


def is_in_stateops(file: str) -> bool:
    """Whether `file` is one of our own."""
    return file.startswith(_HIDDEN[0])


def in_package(source: str) -> str:
    """`file:line` from the folder of its installed package on."""
    installed = _INSTALLED.match(source)
    return installed[1] if installed else short_source(source)


def short_source(source: str) -> str:
    """`file:line` without its folders. A notebook's cell goes by its number, as in a traceback."""
    file, colon, line = source.rpartition(":")
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return (cell[1] if cell else re.split(r"[\\/]", file)[-1]) + colon + line

"""The line of the user's code that made a value of the program."""

import itertools
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import jax

from stateops._explain.flow import Value
from stateops._explain.hlo import Module

_PACKAGE = Path(__file__).parents[1]
_OURS = tuple(os.path.join(folder, "") for folder in (_PACKAGE, Path(jax.__file__).parent))
_CALLERS = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("_explain", "_steps"))
_INSTALLED = re.compile(
    rf"[\\/](site|dist)-packages[\\/]|^{re.escape(sysconfig.get_path('stdlib'))}"
)


def source_line(module: Module, values: Iterable[Value]) -> str | None:
    """The first `file:line` in the step's own code or else in a library other than ours."""
    fallback = None
    for value in itertools.islice(values, 32):
        for file, line in module.stack(value.instruction):
            if file.startswith(_CALLERS):
                break
            if not file.startswith(_OURS):
                if not _INSTALLED.search(file):
                    return f"{file}:{line}"
                fallback = fallback or f"{file}:{line}"
    return fallback

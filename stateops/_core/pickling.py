"""Pickles that name a class by its public path, and so open wherever its code has moved.

Setting `__module__` would do that too, but would hide the class's source from `inspect`.
"""

import copyreg
import pkgutil
from typing import Any


def pickle_as(path: str, cls: type) -> None:
    """Has pickles of instances of `cls` call it `path`, such as `"stateops:KVCache"`."""

    def reduce(x: Any) -> tuple[Any, ...]:
        _new, (_cls, *args), *state = x.__reduce_ex__(2)
        return new_instance, (path, *args), *state

    copyreg.pickle(cls, reduce)


def new_instance(path: str, *args: object) -> object:
    """An instance of the class at `path`, without its state. Pickles name this function."""
    cls = pkgutil.resolve_name(path)
    return cls.__new__(cls, *args)

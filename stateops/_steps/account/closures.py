"""Finding the arrays that a step closes over, which must survive if they are also in its state."""

import dataclasses
import dis
import functools
import types
from collections.abc import Iterator

import jax

_MOST_ITEMS = 1000  # of one container: a longer one is data, not configuration


def referenced(fun: object) -> Iterator[jax.Array]:
    """The arrays that `fun` reaches through its closure, defaults and global names.

    A trace shows most of these, but not one that is read as a Python number, such as a trip count.
    Only the globals of the module that defines `fun` are followed.
    """
    seen: dict[int, object] = {}
    pending = [fun]
    scope = None  # the globals of the first function met
    while pending:
        x = pending.pop()
        if id(x) in seen:
            continue
        seen[id(x)] = x
        found: list[object] = []
        if isinstance(x, functools.partial):
            found = [x.func, x.args, x.keywords]
        elif isinstance(x, types.MethodType):
            found = [x.__func__, x.__self__]
        elif isinstance(x, types.FunctionType):
            if scope is None:
                scope = x.__globals__
            found = [x.__defaults__, x.__kwdefaults__, *_cell_contents(x)]
            if x.__globals__ is scope:
                found += [scope.get(name) for name in _global_names(x.__code__)]
        elif isinstance(x, jax.stages.Wrapped):
            found = [getattr(x, "__wrapped__", None)]
        # Not `jax.tree.leaves`, which refuses unsortable keys and follows cycles.
        elif isinstance(x, dict):
            found = list(x.values())[:_MOST_ITEMS]
        elif isinstance(x, list | tuple):
            found = list(x)[:_MOST_ITEMS]
        elif isinstance(x, jax.Array):
            yield x
        elif dataclasses.is_dataclass(x):
            found = list(getattr(x, "__dict__", {}).values())
        pending += found


def _cell_contents(fun: types.FunctionType) -> Iterator[object]:
    for cell in fun.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable isn't assigned yet
            continue


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)

"""Running the rewriter as it would be after one edit of its source."""

import contextlib
import importlib
import inspect
import types

from stateops._rewrite.driver import all_stages


@contextlib.contextmanager
def mutated(module, old, new):
    """Runs the module's functions and methods as they would be after one edit of its source."""
    all_stages()
    module = importlib.import_module(f"stateops._rewrite.{module}")
    source = inspect.getsource(module)
    assert source.count(old) == 1, f"{old!r} must occur once in {module.__name__}"
    edited = dict(_codes(compile(source.replace(old, new), module.__file__, "exec")))
    originals = {x: x.__code__ for x in _functions(module, module.__name__)}
    try:
        for function in originals:
            function.__code__ = edited.get(function.__qualname__, function.__code__)
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _codes(code):
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield inner.co_qualname, inner
            yield from _codes(inner)


def _functions(holder, name):
    for item in vars(holder).values():
        item = getattr(item, "fget", None) or getattr(item, "__func__", item)
        if getattr(item, "__module__", None) != name:
            continue
        if inspect.isclass(item):
            yield from _functions(item, name)
        elif inspect.isfunction(item) and "_rewrite" in item.__code__.co_filename:
            yield item

"""Writes `api.md` from the docstrings. Run it after changing one."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = "# API reference\n\nWritten from the docstrings by `python docs/make_api.py`."


def _call(name: str, thing: Any) -> str:
    """How `thing` is called, without the annotations, whose text depends on the versions."""
    target = thing.__init__ if inspect.isclass(thing) else thing
    parameters = []
    for p in inspect.signature(target).parameters.values():
        default = p.default
        if default is not p.empty and callable(default):
            default = f"<{getattr(default, '__qualname__', '').replace('.<locals>.init', '')}>"
        if p.name not in ("self", "parent"):
            parameters.append(p.replace(annotation=p.empty, default=default))
    text = re.sub(r"'<(\w+)>'", r"\1", str(inspect.Signature(parameters)))
    return name + text.replace("*call,", "step, state, *args,")  # they may also take options alone


def _markdown(doc: str) -> str:
    """Turns each section of a Google-style docstring into a list or a paragraph."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], re.sub(r"(?m)^    ", "", match[2])
        if title == "Returns":
            return f"**Returns:** {body}"
        body = re.sub(r"(?m)^([\w*, ]+): ", r"- `\1`: ", body.replace("\n    ", "\n  "))
        return f"**{title}:**\n\n{body}"

    return re.sub(r"(?m)^(Args|Attributes|Options|Returns|Raises):\n((?:    .*\n?)+)", section, doc)


def _entries(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not hasattr(thing, "create"):  # such a class isn't built by its constructor
        yield f"`{_call(name, thing)}`"
    yield _markdown(inspect.getdoc(thing) or "")
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        bound = getattr(thing, member, None)
        ours = (getattr(bound, "__module__", None) or "").startswith("stateops")
        if member.startswith("_") and (member != "__call__" or not ours):
            continue
        if isinstance(value, property) and value.__doc__:
            yield f"#### `{name}.{member}`"
        elif inspect.isroutine(bound) and ours and bound.__doc__:
            yield f"#### `{_call(f'{name}.{member}', bound)}`"
        else:
            continue
        yield _markdown(inspect.getdoc(bound) or "")


def render() -> str:
    blocks = [_INTRODUCTION]
    for module in map(importlib.import_module, ("stateops", "stateops.linen", "stateops.nnx")):
        blocks += [f"## `{module.__name__}`", module.__doc__ or ""]
        for name in sorted(module.__all__, key=str.lower):
            blocks += _entries(name, getattr(module, name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())

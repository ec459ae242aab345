"""What is found out about a state, as plain data."""

import dataclasses
from typing import Literal

Verdict = Literal[
    "in place",
    "unchanged",
    "created",
    "not donated",
    "not reused",
    "copied",
    "converted",
    "rewritten",
    "stacked",
    "gathered",
    "unknown",
]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a call does with one leaf of the state. Bytes are those of one device.

    Attributes:
        path: Such as `state['cache'].k`. It starts with `state` for the first argument, and with
            the parameter's name for any other.
        nbytes: Its size.
        verdict: What happens to its buffer.
        ok: False if it fails the report.
        extra_bytes: What a call writes that an in-place update wouldn't.
        in_loop: Whether some of that is written inside a loop.
        source: The nearest `file:line` of the caller's code, if the program names one.
        remedy: The cause and what to do about it, or None for a healthy leaf.
        library: Each `file:line` inside installed libraries that `source` leads to.
        per_iteration: Whether `extra_bytes` counts just one iteration of a loop whose length is
            known only at run time.
        cured_bytes: How much of `extra_bytes` `in_place` would remove.
    """

    path: str
    nbytes: int
    verdict: Verdict
    ok: bool = True
    extra_bytes: int = 0
    in_loop: bool = False
    source: str | None = None
    remedy: str | None = None
    library: tuple[str, ...] = ()
    per_iteration: bool = False
    cured_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Temporary:
    """A large temporary that no verdict counts, and so doesn't fail a report.

    Attributes:
        path: The leaf whose data it holds, or None if it is something else.
        operation: The HLO operation that makes it, such as `transpose`; `gradient` for a
            table-sized gradient; or `other scratch` for the rest of the compiler's own figure.
        nbytes: What it writes in a call.
        in_loop: Whether it is made inside a loop.
        source: As for a leaf.
        remedy: What to do about it, where that is known.
        library: As for a leaf.
        per_iteration: As for a leaf.
    """

    path: str | None
    operation: str
    nbytes: int
    in_loop: bool
    source: str | None
    remedy: str | None = None
    library: tuple[str, ...] = ()
    per_iteration: bool = False

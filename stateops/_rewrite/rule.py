"""What a rule is, and how it is registered.

A rule looks at one value, and changes nothing. It returns `None` if the value isn't of its kind,
raises `Missed` if it is but the rewrite isn't safe, and otherwise returns a `Rewrite`, which the
driver applies at once. It checks everything that it relies on, so it is right whichever rules have
run before. Its stage only says when it does the most good.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol, TypeVar

from stateops._dispatch.target import Target
from stateops._rewrite.ir.graph import Graph, Value

Analysis = TypeVar("Analysis")

ANY_VALUE = "any value"  # in place of a primitive, for a rule that looks at inputs too


class Stage(enum.IntEnum):
    """Each stage runs until none of its rules applies."""

    LOOPS = enum.auto()  # while each element of a batch can still be followed
    SIMPLIFY = enum.auto()
    ARRANGE = enum.auto()  # once it is settled what each loop reads and writes
    LOWER = enum.auto()  # from here on, writes take forms that the rules above don't know
    ORDER = enum.auto()
    FUSE = enum.auto()


class Context:
    """What the rules of one run share."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._analyses: dict[tuple[object, Graph], object] = {}

    def analysis(self, make: Callable[[Graph], Analysis], graph: Graph) -> Analysis:
        """`make(graph)`, computed once in each stage. It must stay valid as the graph changes."""
        if (make, graph) not in self._analyses:
            self._analyses[make, graph] = make(graph)
        return self._analyses[make, graph]  # type: ignore[return-value]

    def forget_analyses(self) -> None:
        self._analyses.clear()


class Rewrite(NamedTuple):
    """A match: `apply()` changes how `buffer` is updated."""

    buffer: Value
    apply: Callable[[], None]


class Match(Protocol):
    """The function of a rule."""

    __name__: str

    def __call__(self, value: Value, context: Context, /) -> Rewrite | None: ...


@dataclasses.dataclass(frozen=True)
class Rule:
    """A registered rule. `rule` documents the fields."""

    match: Match
    primitives: frozenset[str]
    stage: Stage
    done: str | None

    @property
    def name(self) -> str:
        return self.match.__name__


REGISTERED: list[Rule] = []


def rule(primitives: Collection[str], stage: Stage, done: str | None) -> Callable[[Match], Match]:
    """Registers a rule.

    Args:
        primitives: It is tried on each large result of these, and on the small ones of any that has
            a large operand.
        stage: When it runs.
        done: What it has done, for a report. `None` if it only prepares for other rules, so that a
            program in which nothing else applies is left as it was written.
    """

    def register(match: Match) -> Match:
        REGISTERED.append(Rule(match, frozenset(primitives), stage, done))
        return match

    return register

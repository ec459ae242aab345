"""Runs the rules over a program, until none applies.

Each stage visits every large value once, the bodies of a loop before its results. After that it
goes back only to the values that a rewrite may have affected.
"""

import collections
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import Jaxpr

from stateops._dispatch.target import Target
from stateops._rewrite.ir.from_jaxpr import from_jaxpr
from stateops._rewrite.ir.graph import Graph, Missed, Node, Value
from stateops._rewrite.ir.prune import prune
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.to_jaxpr import to_jaxpr
from stateops._rewrite.notes import Notary, Note
from stateops._rewrite.rule import ANY_VALUE, REGISTERED, Context, Rule, Stage

# More rewrites than this for each large value means that some rules undo each other.
_MOST_REWRITES = 64

Stages = Sequence[Sequence[Rule]]


@functools.cache
def all_stages() -> Stages:
    """The rules of each stage. Every file in `simplify` and `legalize` registers its own."""
    for folder in ("simplify", "legalize"):
        package = importlib.import_module(f"{__package__}.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    rules = sorted(REGISTERED, key=lambda rule: rule.name)
    return [[rule for rule in rules if rule.stage == stage] for stage in Stage]


def rewrite(
    jaxpr: Jaxpr,
    target: Target,
    stages: Stages | None = None,
    check: Callable[[Graph], None] | None = None,
) -> tuple[Jaxpr, list[Note]]:
    """The closed `jaxpr` rewritten for `target`, or itself if nothing applies, and the notes.

    If a rule fails, it warns and returns `jaxpr` as it is.

    Args:
        jaxpr: The program.
        target: What it will be compiled for.
        stages: The rules to run, by default all of them.
        check: Called with the graph after each rewrite.
    """
    run = _Run(Context(target), check)
    try:
        graph = from_jaxpr(jaxpr)
        for rules in all_stages() if stages is None else stages:
            run.stage(graph, rules)
        run.doing = "writing out the program"
        return to_jaxpr(graph) if run.made else jaxpr, run.notes()
    except Missed as missed:
        return jaxpr, [Note("rewrite", False, str(missed))]
    except Exception as error:
        reason = f"{run.doing} failed with {type(error).__name__}: {error}"
        warnings.warn(
            f"stateops.in_place leaves this program as it was written, because {reason}. The "
            "results are unaffected. This is a fault in stateops: please report it.",
            RuntimeWarning,
            stacklevel=2,
        )
        return jaxpr, [Note("rewrite", False, reason)]


class _Run:
    def __init__(self, context: Context, check: Callable[[Graph], None] | None) -> None:
        self.doing = "reading the program"
        self.made: list[Note] = []
        self._context = context
        self._check = check
        self._notary = Notary()
        self._missed: dict[tuple[Value, Rule], Note] = {}

    def notes(self) -> list[Note]:
        return [*self.made, *self._missed.values()]

    def stage(self, graph: Graph, rules: Sequence[Rule]) -> None:
        """Applies `rules` until none matches."""
        self._context.forget_analyses()
        worklist = _Worklist(graph)
        allowed = _MOST_REWRITES * len(worklist)
        while value := worklist.pop():
            for rule in rules:
                is_its_kind = value.made_by in rule.primitives or ANY_VALUE in rule.primitives
                if is_its_kind and self._attempt(rule, value):
                    prune(graph.journal)
                    if self._check:
                        self._check(graph)
                    worklist.revisit([value, *graph.journal.changed])
                    graph.journal.changed.clear()
                    allowed -= 1
                    break
            if allowed < 0:
                raise RuntimeError("it never stops matching")

    def _attempt(self, rule: Rule, value: Value) -> bool:
        self.doing = f"its rule {rule.name}"
        self._missed.pop((value, rule), None)
        note = functools.partial(self._notary.note, rule.name)
        try:
            found = rule.match(value, self._context)
        except Missed as missed:
            self._missed[value, rule] = note(False, str(missed), value, missed.buffer)
            return False
        if found is None:
            return False
        if rule.done:
            self.made.append(note(True, rule.done, value, found.buffer))
        for other in REGISTERED:
            self._missed.pop((value, other), None)
        found.apply()
        return True


class _Worklist:
    """The values that rules have yet to see, first in, first out."""

    def __init__(self, graph: Graph) -> None:
        self._queue = collections.deque(_candidates(graph))
        self._queued = set(self._queue)

    def __len__(self) -> int:
        return len(self._queue)

    def pop(self) -> Value | None:
        while self._queue:
            value = self._queue.popleft()
            self._queued.remove(value)
            if _is_used(value) and value.graph.output.alive:
                return value
        return None

    def revisit(self, changed: list[Value]) -> None:
        """Adds the candidates among `changed`, and what is made of them.

        It stops at those that are waiting already, so it costs no more than the visits do.
        """
        pending = collections.deque(x for x in changed if _is_used(x) and _is_candidate(x))
        while pending:
            value = pending.popleft()
            if value in self._queued:
                continue
            self._queued.add(value)
            self._queue.append(value)
            if is_large(value):
                pending.extend(x for user in value.users for x in _made_of(value, user))


def _candidates(graph: Graph) -> Iterator[Value]:
    yield from filter(is_large, graph.inputs)
    for node in graph.nodes():
        for body in node.bodies:
            yield from _candidates(body)
        yield from filter(_is_candidate, node.results)


def _is_used(value: Value) -> bool:
    """A carry may be used only inside its loop, as the cache is when a model generates text."""
    node = value.node
    if value.users or node is None or not node.alive:
        return bool(value.users)
    return value in node.results[: node.carries]


def _is_candidate(value: Value) -> bool:
    """Whether `value` is large, or is computed straight from a value that is."""
    if is_large(value):
        return True
    node = value.node
    return node is not None and not node.bodies and any(map(is_large, node.operands))


def _made_of(value: Value, user: Node) -> list[Value]:
    """The values that follow directly from one use of `value`."""
    if user.bodies:
        return [body.inputs[i] for i in user.positions(value) for body in user.bodies]
    parent = user.graph.parent
    if user.name != "output" or parent is None:
        return user.results
    if parent.name == "while" and user.graph is parent.bodies[0]:
        return []
    return [parent.results[i] for i in user.positions(value)]

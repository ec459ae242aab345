"""A stack that one `scan` saves only for another is replaced by what it can be computed from.

This is safe because the second loop then holds, in each iteration, the very version of the buffer
that the first had in the iteration of the same number, and repeats the same operations on it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax import lax

from stateops._rewrite.ir.control import (
    add_carry,
    add_scanned_input,
    add_scanned_output,
    branch_outputs,
    captured_from,
    is_scanned,
    is_within,
    outermost,
    sliced_from,
    stacked_from,
)
from stateops._rewrite.ir.from_jaxpr import clone, emit
from stateops._rewrite.ir.graph import Graph, Node, Value
from stateops._rewrite.ir.thresholds import is_minor
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.undo.log import History, out_of_branch, play
from stateops._rewrite.simplify.undo.recipes import Recipe


class _Link(NamedTuple):
    """A `scan` that saves a stack and one that takes it, perhaps inside an `outer` pair."""

    saver: Node
    taker: Node
    outer: "_Link | None"

    def beside_taker(self, value: Value) -> Value:
        """A value from beside the saver, where the taker can use it."""
        value = outermost(value)
        if (
            self.outer is None
            or value.constant is not None
            or is_within(self.taker.graph, value.graph)
        ):
            return value
        return self.outer.in_taker(value)

    def in_taker(self, value: Value) -> Value:
        """A value of the saver's body, or of a branch in it, in the taker's matching iteration."""
        body = self.saver.bodies[0]
        while value.graph is not body and value.graph.parent and is_within(value.graph, body):
            cond = value.graph.parent
            value = out_of_branch(cond, cond.bodies.index(value.graph), value)
        if value.graph is not body:
            return self.taker.bodies[0].capture(self.beside_taker(value))
        stack = sliced_from(value) or add_scanned_output(self.saver, value)
        return add_scanned_input(self.taker, self.beside_taker(stack))


class _Use(NamedTuple):
    """A value of a taker, or of one of its branches, and how to compute it."""

    link: _Link
    value: Value
    recipe: Recipe


@rule(
    ["scan"], Stage.SIMPLIFY, done="a stack of saved buffers became a log of the rows overwritten"
)
def undo_writes(stack: Value, context: Context) -> Rewrite | None:
    """Matches a stack among the `ys` of a `scan` that only other scans use, as their `xs`."""
    scan, saved = stack.node, stacked_from(stack)
    if scan is None or saved is None or (takers := _takers(stack)) is None:
        return None
    uses = [
        use
        for taker, position, outer in takers
        for use in _uses(
            _Link(scan, taker, outer), taker.bodies[0].inputs[position], saved, context
        )
    ]
    if not uses or not all(use.recipe.is_complete for use in uses):
        return None
    if not any(use.recipe.is_worth_it for use in uses):
        return None
    histories = {x.carry.result: x for use in uses for x in use.recipe.versions.values()}
    each = sum(x.size for x in {x for use in uses for x in use.recipe.small})
    each += sum(x.logged() for x in histories.values())
    if not is_minor(stack.shape[0] * each + sum(x.size for x in histories), stack.size):
        return None
    buffer = next((x.carry.initial for x in histories.values()), stack)

    def apply() -> None:
        for use in uses:
            states = context.analysis(_states, use.link.taker.bodies[0])
            use.value.graph.replace(use.value, _compute(use, states))

    return Rewrite(buffer, apply)


def _takers(stack: Value) -> list[tuple[Node, int, _Link | None]] | None:
    """Each scan that takes `stack`, with its position and the loops around, if only those do."""
    found: list[tuple[Node, int, _Link | None]] = []
    for user in stack.users:
        for position in user.positions(stack):
            around = user.graph.parent
            if is_scanned(user, position):
                found.append((user, position, None))
            elif user.name == "output" and around and stacked_from(around.results[position]):
                outer_takers = _takers(around.results[position])
                if outer_takers is None:
                    return None
                for outer, at, outermost_link in outer_takers:
                    inner = _takers(outer.bodies[0].inputs[at])
                    if inner is None or any(link for _, _, link in inner):
                        return None
                    found += [(x, i, _Link(around, outer, outermost_link)) for x, i, _ in inner]
            else:
                return None
    return found


def _uses(link: _Link, value: Value, saved: Value, context: Context) -> Iterator[_Use]:
    """Where the taker needs `saved`. What leaves a branch is needed only in the same branch."""
    source = saved.node
    conds = [user for user in value.users if source and _takes_the_same_branch(link, user, source)]
    recipe = Recipe(link.saver, saved, context.analysis(_states, link.taker.bodies[0]))
    if source is None or recipe.is_complete or len(conds) < len(value.users):
        yield _Use(link, value, recipe)
        return
    for cond in conds:
        for body, output in zip(cond.bodies, branch_outputs(source, saved), strict=True):
            for position in cond.positions(value):
                if body.inputs[position].users:
                    yield from _uses(link, body.inputs[position], output, context)


def _takes_the_same_branch(link: _Link, node: Node, other: Node) -> bool:
    if node.name != "cond" or other.name != "cond" or len(node.bodies) != len(other.bodies):
        return False
    return _is_same(link, node.operands[0], other.operands[0])


def _is_same(link: _Link | None, taken: Value, saved: Value) -> bool:
    """Whether `taken` is `saved`, as the taker gets it in the iteration of the same number."""
    taken, saved = outermost(taken), outermost(saved)
    if taken is saved:
        return True
    if link is None:
        return False
    if taken.graph.parent is not link.taker or saved.graph.parent is not link.saver:
        return _is_same(link.outer, taken, saved)
    if (stack := sliced_from(taken)) is None:
        return False
    if own := sliced_from(saved):
        return _is_same(link.outer, stack, own)
    scan = link.saver
    stacks = (scan.results[i] for i in saved.graph.output.positions(saved) if i >= scan.carries)
    return any(_is_same(link.outer, stack, x) for x in stacks)


def _states(body: Graph) -> dict[Value, Value]:
    """For each version that the body of a taker has been given already, its own value for that."""
    return {}


def _compute(use: _Use, states: dict[Value, Value]) -> Value:
    link, recipe, graph = use.link, use.recipe, use.value.graph
    values = {x: link.in_taker(x) for x in recipe.small}
    values |= {x: link.beside_taker(x) for x in recipe.constants}
    for version, history in recipe.versions.items():
        if version not in states or not states[version].users:
            states.update(_replay(link, history))
        values[version] = states[version]

    def computed(value: Value) -> Value:
        while value not in values and (outer := captured_from(value)):
            value = outer
        return values[value]

    for node in recipe.nodes:
        (values[node.results[0]],) = clone(node, [computed(x) for x in node.operands], graph)
    return computed(recipe.saved)


def _replay(link: _Link, history: History) -> dict[Value, Value]:
    """Has the taker carry the buffer, and returns its value for each version."""
    undoes = link.saver.params["reverse"] != link.taker.params["reverse"]
    versions = history.versions()
    entries = [entry.moved(link.in_taker) for entry in history.record(undoes)]
    start = history.carry.result if undoes else history.carry.initial
    carry = add_carry(link.taker, link.beside_taker(start))
    states = [carry.old]
    for entry in reversed(entries) if undoes else entries:
        states.append(play(entry, states[-1], undoes, link.taker))
    carry.set_new(states[-1])
    if undoes:
        states.reverse()
    return {x: _reshaped(states[count], x, link.taker) for x, count in versions.items()}


def _reshaped(state: Value, like: Value, at: Node) -> Value:
    return emit(at, lambda: lax.reshape(state.load(), like.shape), inside=state.graph)

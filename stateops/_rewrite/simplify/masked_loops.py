"""A select moves into the loops and branches that it follows: only their writes are then masked.

`where(p, loop(x), x)` becomes a loop in which each write is kept only where `p`. `vmap` makes such
a select of a `cond`, and of a `while_loop` when it is lowered, so that one is made explicit first.

The loop then leaves `x` as it is where `p` is false, which is what the select gives. But whatever
reads the buffer on the way sees other values there. So this is safe when `lanes` shows that all of
those are discarded too. A loop whose test depends on them stops at once where `p` is false.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax import Array, lax

from stateops._rewrite.ir.axes import reshaped_axis
from stateops._rewrite.ir.batched_loops import add_selects
from stateops._rewrite.ir.control import Carry, batch_shape, outermost
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Node, Value
from stateops._rewrite.ir.lanes import Choice, Lanes, Spread
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.values import reshaped_from
from stateops._rewrite.ir.versions import (
    NESTED_SELECTS,
    Reach,
    Step,
    all_steps,
    common_version,
    is_returned,
    steps_to,
    writes_in,
)
from stateops._rewrite.ir.writes import RaggedWrite, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["while"], Stage.LOOPS, done=None)
def show_selects(result: Value, context: Context) -> Rewrite | None:
    """Matches a carry of a batched `while` that the body changes only by steps."""
    loop, carry = result.node, Carry.of(result)
    if loop is None or carry is None or loop.masks_itself or not batch_shape(loop):
        return None
    origin, steps = steps_to(carry.new, Reach(NESTED_SELECTS))
    if origin is not carry.old or not steps:
        return None
    if any(node.has_effects for node in loop.bodies[0].nodes()):
        raise Missed("the loop's test has an effect", carry.initial)
    return Rewrite(carry.initial, functools.partial(add_selects, loop))


@rule(["while"], Stage.SIMPLIFY, done=None)
def show_selects_of_new_writes(result: Value, context: Context) -> Rewrite | None:
    """As `show_selects`, once other rules have turned what the body does into writes."""
    return show_selects(result, context)


@rule(["select_n"], Stage.LOOPS, done="a select became masked writes inside a loop or branch")
def mask_loop(result: Value, context: Context) -> Rewrite | None:
    """Matches a select between versions of a buffer, one of which comes out of a loop or branch.

    It rewrites every such select on the same mask, since each may discard what the others read.
    """
    first = _match(result)
    if first is None:
        return None
    plans, taken = [first], set(first.changed)
    for other in _selects_on(first.choice, first.select):
        try:
            plan = _match(other.results[0])
        except Missed:
            continue
        if plan and plan.choice == first.choice and taken.isdisjoint(plan.changed):
            plans.append(plan)
            taken.update(plan.changed)
    changed = {value: lanes for plan in plans for value, lanes in plan.changed.items()}
    spread = Spread(result.graph, first.choice, changed)
    if not spread.leaks.isdisjoint(first.changed):
        raise Missed(
            "what a loop reads from it is used even where the select discards it", first.base
        )
    plans = [plan for plan in plans if spread.leaks.isdisjoint(plan.changed)]
    # Only the loops that these reach may be stopped early.
    changed = {value: lanes for plan in plans for value, lanes in plan.changed.items()}
    loops = Spread(result.graph, first.choice, changed).loops

    def apply() -> None:
        for loop, lanes in loops.items():
            _stop_discarded(loop, first.choice, lanes)
        for plan in plans:
            plan.apply()

    return Rewrite(first.base, apply)


@rule(["select_n"], Stage.SIMPLIFY, done="a select became masked writes inside a loop or branch")
def mask_loop_of_new_writes(result: Value, context: Context) -> Rewrite | None:
    """As `mask_loop`, once other rules have turned what the loop does into writes."""
    return mask_loop(result, context)


class _Plan(NamedTuple):
    select: Node
    choice: Choice
    base: Value
    arms: list[list[Step]]
    changed: dict[Value, Lanes]  # the result of each write that will be masked

    def apply(self) -> None:
        for write in writes_in(self.arms[self.choice.case]):
            users = list(write.result.users)
            masked = emit(write.node, functools.partial(self._masked, write))
            write.result.graph.replace(write.result, masked, users)
        self.select.graph.replace(self.select.results[0], emit(self.select, self._result))

    def _masked(self, write: Write) -> Array:
        mask = self.choice.mask(write.result.shape, self.changed[write.result])
        return lax.select(mask, write.result.load(), write.buffer.load())

    def _result(self) -> Array:
        """The masked case is the buffer wherever another is chosen, so those can start from it."""
        which, masked = self.select.operands[0], self.select.operands[1 + self.choice.case].load()
        cases = []
        for case, arm in enumerate(self.arms):
            x = masked
            for write in writes_in(arm) if case != self.choice.case else ():
                windows, updates = write.load(x.shape)
                x = windows.write(x, updates, like=write.node)
            cases.append(x)
        return lax.select_n(which.load(), *cases)


def _match(result: Value) -> _Plan | None:
    select = result.node
    if select is None or not is_large(result):
        return None
    found = common_version(select.operands[1:], Reach(NESTED_SELECTS))
    if found is None:
        return None
    base, arms = found
    nested = [case for case, arm in enumerate(arms) if any(x.node.bodies for x in all_steps(arm))]
    if not nested:
        return None
    case = nested[0]
    others = [step for k, arm in enumerate(arms) if k != case for step in arm]
    if not all(step.write for step in others):
        raise Missed("two cases of the select each come out of a loop or branch", base)
    if is_returned(base):
        raise Missed("the old value is returned too", base)
    for write in writes_in(others):
        write.require_windows(result.shape, base)
    choice, lanes = Choice.of(select, case)
    if _comes_after(choice.which, arms[case]):
        raise Missed("the select's condition is known only after the loop or branch", base)
    changed = {x.result: _lanes_of(x, result, lanes, base) for x in writes_in(arms[case])}
    return _Plan(select, choice, base, arms, changed)


def _comes_after(which: Value, steps: list[Step]) -> bool:
    graph = steps[0].node.graph
    if which.node is None or which.graph is not graph:
        return False
    nodes = [step.node for step in all_steps(steps) if step.node.graph is graph]
    return any(graph.depends_on(which.node, node) for node in nodes)


def _lanes_of(write: Write, result: Value, lanes: Lanes, base: Value) -> Lanes:
    """The `lanes` of `result` in the shape that `write` gives the buffer."""
    found = [reshaped_axis(result.shape, axis, write.result.shape) for axis in lanes]
    kept = tuple(axis for axis in found if axis is not None)
    if len(kept) < len(found):
        raise Missed("a write merges the axis along which the select chooses", base)
    if not (isinstance(write, RaggedWrite) and write.can_mask(kept)):
        write.require_windows(write.result.shape, base)
    return kept


def _selects_on(choice: Choice, select: Node) -> Iterator[Node]:
    """The other selects of the same graph whose first operand is a broadcast of the same value."""
    masks = [choice.which]
    for mask in masks:
        for user in mask.users:
            if user.name == "select_n" and user.graph is select.graph and user is not select:
                yield user
            elif user.name == "broadcast_in_dim" or (
                user.results and reshaped_from(user.results[0])
            ):
                masks.append(user.results[0])
            elif user.bodies and mask.graph is not select.graph:
                inputs = (body.inputs[i] for body in user.bodies for i in user.positions(mask))
                masks += [x for x in inputs if outermost(x) is outermost(mask)]


def _stop_discarded(loop: Node, choice: Choice, lanes: Lanes) -> None:
    test = loop.bodies[0]
    (going,) = test.output.operands
    test.output.set(0, emit(loop, lambda: going.load() & choice.mask(going.shape, lanes), test))

"""The versions of a buffer: the values that writes, loops and branches make of one another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stateops._rewrite.ir.control import Carry, branch_outputs, captured_from
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.layers import SLICES
from stateops._rewrite.ir.values import reshaped_from, unreshaped, views
from stateops._rewrite.ir.writes import WRITES, Write

NESTED_SELECTS = 8  # each level of `vmap` of `cond` or `while_loop` adds one
_PASS_ON = {
    *("reshape", "squeeze", "broadcast_in_dim", "stack", "concatenate"),
    *("select_n", "add_any"),  # other rules may make writes of these
}
_MOST_PASSED = 16  # a value that is handed on by more nodes than this is taken to be stored


class Reach(NamedTuple):
    """What counts as a step, beside writes, loops and branches.

    Attributes:
        selects: How deep selects between versions may nest.
        resets: Whether a select or a branch may give fresh contents instead.
        earlier: For any further kind of step, the version from which it makes a value.
    """

    selects: int = 0
    resets: bool = False
    earlier: Callable[[Value], Value | None] | None = None


_WRITES_ONLY = Reach()


class Step(NamedTuple):
    """A write, loop, `cond` or select that makes the version `new` by changing part of `old`.

    `arms` has the steps that it takes within: in the body of the loop, in each branch, or on the
    way to each case of the select.
    """

    node: Node
    old: Value
    new: Value
    arms: Sequence[list["Step"]] = ()

    @property
    def write(self) -> Write | None:
        return Write.of(self.new)


def step_to(value: Value, reach: Reach = _WRITES_ONLY) -> Step | None:
    """The step that makes `value`, if one does."""
    node = value.node
    if node is None:
        return None
    if (write := Write.of(value)) and write.is_partial:
        return Step(node, write.buffer, value)
    if carry := Carry.of(value):
        origin, steps = steps_to(carry.new, reach)
        return Step(node, carry.initial, value, [steps]) if origin is carry.old else None
    if node.name == "cond":
        origins, arms = zip(*(steps_to(x, reach) for x in branch_outputs(node, value)), strict=True)
        olds = {captured_from(x) for x in origins if not (reach.resets and _is_fresh(x))}
        old = olds.pop() if len(olds) == 1 else None
        return Step(node, old, value, arms) if old else None
    if reach.resets and (old := reset_from(value)):
        return Step(node, old, value)
    if reach.earlier and (old := reach.earlier(value)):
        return Step(node, old, value)
    if node.name != "select_n" or not reach.selects:
        return None
    found = common_version(node.operands[1:], reach._replace(selects=reach.selects - 1))
    return Step(node, found[0], value, found[1]) if found else None


def reset_from(value: Value) -> Value | None:
    """The version of a buffer that `value` keeps, if it selects between that and fresh contents."""
    node = value.node
    if node is None or node.name != "select_n" or len(node.operands) != 3:
        return None
    kept = [x for x in node.operands[1:] if not _is_fresh(x)]
    if len(kept) == 2 and node.graph.parent is None:
        # Of two different arguments, the one that the function hasn't written is the fresh one.
        origins = {steps_to(x, Reach(NESTED_SELECTS))[0] for x in kept}
        if len(origins) == 2 and not any(x.node for x in origins):
            kept = [x for x in kept if unreshaped(x).node]
    return kept[0] if len(kept) == 1 else None


def _is_fresh(value: Value) -> bool:
    """Whether `value` is the same in every iteration, or is a few rows in a broadcast."""
    while (write := Write.of(value := unreshaped(value))) and write.is_partial:
        value = write.buffer
    if outer := captured_from(value):
        assert value.graph.parent is not None
        return value.graph.parent.name != "cond" or _is_fresh(outer)
    return value.constant is not None or value.made_by in ("broadcast_in_dim", "iota")


def steps_to(value: Value, reach: Reach = _WRITES_ONLY) -> tuple[Value, list[Step]]:
    """The value from which steps and reshapes make `value`, and those steps in order."""
    steps = []
    while step := step_to(value := unreshaped(value), reach):
        steps.append(step)
        value = step.old
    return value, steps[::-1]


def all_steps(steps: Sequence[Step]) -> list[Step]:
    """`steps`, and those within them at any depth."""
    found = list(steps)
    for step in found:
        found += [inner for arm in step.arms for inner in arm]
    return list({step.new: step for step in found}.values())


def writes_in(steps: Sequence[Step]) -> list[Write]:
    """The writes among `steps`, and within them."""
    return [write for step in all_steps(steps) if (write := step.write)]


def common_version(
    values: list[Value], reach: Reach = _WRITES_ONLY
) -> tuple[Value, list[list[Step]]] | None:
    """The latest value from which steps make each of `values`, and the steps for each.

    It goes back no further than that, so a long history costs nothing.
    """
    heads = [unreshaped(x) for x in values]
    arms: list[list[Step]] = [[] for _ in values]
    while len(set(heads)) > 1:
        latest = max(heads, key=lambda x: x.position)
        if not (step := step_to(latest, reach)):
            return None
        for i, head in enumerate(heads):
            if head is latest:
                arms[i].append(step)
                heads[i] = unreshaped(step.old)
    return heads[0], [arm[::-1] for arm in arms]


def is_buffer(value: Value) -> bool:
    """Whether `value` is in memory anyway. XLA would otherwise compute it where it is used."""
    while (node := value.node) and not node.bodies:
        if node.name in WRITES or node.name == "optimization_barrier":
            return True
        if node.name not in SLICES and not reshaped_from(value):
            return False
        value = node.operands[0]
    return value.constant is None


def is_stored(value: Value) -> bool:
    """Whether `value` goes on as a buffer: to an output, a write, a loop or a branch."""
    values = [value]
    for passed in values:
        for user in passed.users:
            if (
                user.name in ("output", "optimization_barrier")
                or user.name in WRITES
                or user.bodies
            ):
                return True
            if user.name in _PASS_ON and user.results[0] not in values:
                values.append(user.results[0])
        if len(values) > _MOST_PASSED:
            return True
    return False


def is_handed_on(value: Value) -> bool:
    """Whether `value` goes straight on as a buffer, so that XLA couldn't fuse it into its user."""
    return any(
        is_returned(view) or any(x.name in WRITES or x.bodies for x in view.users)
        for view in views(value)
    )


def is_returned(value: Value) -> bool:
    """Whether `value` outlives its graph, other than among the `ys` that a `scan` copies out."""
    graph = value.graph
    positions = graph.output.positions(value)
    if graph.parent and graph.parent.name == "scan":
        return any(position < graph.parent.carries for position in positions)
    return bool(positions)

"""The versions of a buffer: the values that writes, loops and branches make of one another."""

from collections.abc import Sequence
from typing import NamedTuple

from stateops._rewrite.ir.control import Carry, branch_outputs, captured_from
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.values import reshaped_from, unreshaped
from stateops._rewrite.ir.writes import WRITES, Write

SLICES = {"slice", "dynamic_slice", "unstack", "split"}
NESTED_SELECTS = 8  # for `step_to`; each level of `vmap` of `cond` or `while_loop` adds one
_PASS_ON = {
    *("reshape", "squeeze", "broadcast_in_dim", "stack", "concatenate"),
    *("select_n", "add", "add_any", "sub"),
}
_MOST_PASSED = 16  # a value that is handed on by more nodes than this is taken to be stored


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


def step_to(value: Value, selects: int = 0) -> Step | None:
    """The step that makes `value`, if one does. `selects` is how deep those may nest in it."""
    node = value.node
    if node is None:
        return None
    if write := Write.of(value):
        return Step(node, write.buffer, value) if write.is_partial else None
    if carry := Carry.of(value):
        origin, steps = steps_to(carry.new, selects)
        return Step(node, carry.initial, value, [steps]) if origin is carry.old else None
    if node.name == "cond":
        origins, arms = zip(
            *(steps_to(x, selects) for x in branch_outputs(node, value)), strict=True
        )
        old, *others = {captured_from(origin) for origin in origins}
        return Step(node, old, value, arms) if old and not others else None
    if node.name != "select_n" or not selects:
        return None
    found = common_version(node.operands[1:], selects - 1)
    return Step(node, found[0], value, found[1]) if found else None


def steps_to(value: Value, selects: int = 0) -> tuple[Value, list[Step]]:
    """The value from which steps and reshapes make `value`, and those steps in order."""
    steps = []
    while step := step_to(value := unreshaped(value), selects):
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


def common_version(values: list[Value], selects: int = 0) -> tuple[Value, list[list[Step]]] | None:
    """The latest value from which steps make each of `values`, and the steps for each.

    It goes back no further than that, so a long history costs nothing.
    """
    heads = [unreshaped(x) for x in values]
    arms: list[list[Step]] = [[] for _ in values]
    while len(set(heads)) > 1:
        latest = max(heads, key=lambda x: x.position)
        if not (step := step_to(latest, selects)):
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


def is_returned(value: Value) -> bool:
    """Whether `value` outlives its graph, other than among the `ys` that a `scan` copies out."""
    graph = value.graph
    positions = graph.output.positions(value)
    if graph.parent and graph.parent.name == "scan":
        return any(position < graph.parent.carries for position in positions)
    return bool(positions)

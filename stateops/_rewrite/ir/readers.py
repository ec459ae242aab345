"""What reads a buffer while a loop hands it on from one version to the next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stateops._rewrite.ir.control import Carry, branch_outputs
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.thresholds import iterations
from stateops._rewrite.ir.values import reshaped_from, unreshaped, views
from stateops._rewrite.ir.versions import Step, all_steps


class Reader(NamedTuple):
    """A node that uses `view`, a version of the buffer in some shape, about `runs` times."""

    node: Node
    view: Value
    runs: int


def readers_in(loop: Step) -> list[Reader]:
    """The uses of the versions inside `loop`, other than by the steps that it takes."""
    versions = dict(_versions_in(loop, 1))
    made = {step.new for step in all_steps([loop])}
    return [
        Reader(user, view, runs)
        for version, runs in versions.items()
        for view in views(version)
        for user in view.users
        if not all(_hands_on(user, i, versions, made) for i in user.positions(view))
    ]


def branch_origins(cond: Step) -> list[Value]:
    """The version with which each branch starts."""
    outputs = branch_outputs(cond.node, cond.new)
    pairs = zip(cond.arms, outputs, strict=True)
    return [unreshaped(arm[0].old if arm else output) for arm, output in pairs]


def _versions_in(step: Step, runs: int) -> Iterator[tuple[Value, int]]:
    origins: Sequence[Value] = ()
    if carry := Carry.of(step.new):
        runs *= iterations(step.node)
        origins = [carry.seen_by(body) for body in step.node.bodies]
    elif step.node.name == "cond":
        origins = branch_origins(step)
    yield from ((x, runs) for x in origins)
    for inner in {x.new: x for arm in step.arms for x in arm}.values():
        yield inner.new, runs
        yield from _versions_in(inner, runs)


def _hands_on(user: Node, position: int, versions: dict[Value, int], made: set[Value]) -> bool:
    if user.name == "output":
        parent = user.graph.parent
        return parent is not None and parent.results[position] in made
    if user.bodies:
        inputs = [body.inputs[position] for body in user.bodies]
        return all(x in versions or not x.users for x in inputs)
    return any(x in made or reshaped_from(x) for x in user.results)

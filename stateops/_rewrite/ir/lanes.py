"""Showing that a change to some elements of a batch can't be seen.

Under `vmap`, a loop or a branch runs for the whole batch, and a select then discards what it has
computed for the elements that weren't meant to take it. Call each element a lane. A value may be
changed in the discarded lanes if all that is computed from it stays within its lane, and ends at
such a select. `vmap` usually makes that so, but a collective or a custom rule can mix lanes.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.axes import follow_axis, is_understood
from stateops._rewrite.ir.control import Carry, is_scanned, is_within, outermost
from stateops._rewrite.ir.graph import Graph, Node, Shape, Value
from stateops._rewrite.ir.values import squeezed, unbroadcast
from stateops._rewrite.ir.windows import clamp

Lanes = tuple[int, ...]  # the axes of a value that count the lanes


class Choice(NamedTuple):
    """The lanes in which `which` picks `case`, out of `cases`. The others are discarded."""

    which: Value
    case: int
    cases: int

    @staticmethod
    def of(select: Node, case: int) -> tuple["Choice", Lanes]:
        """The choice of one case of `select`, and the lanes of its result."""
        which, axes = unbroadcast(select.operands[0])
        lanes = tuple(axis for axis in axes if axis is not None)
        return Choice(outermost(which), case, len(select.operands) - 1), lanes

    def mask(self, shape: Shape, lanes: Lanes) -> Array:
        """Whether each element of an array is in a chosen lane, inside `emit`."""
        which = lax.reshape(self.which.load(), squeezed(self.which.shape))
        return lax.broadcast_in_dim(is_chosen(which, self.case, self.cases), shape, lanes)


def is_chosen(which: Array, case: int, cases: int) -> Array:
    """Where the first operand of a select picks `case`."""
    if which.dtype == np.bool_:
        return which if case else lax.bitwise_not(which)
    return lax.eq(clamp(which, cases - 1)[0], np.int32(case))


class Spread:
    """All that is computed from values of `graph` that change in the lanes which `choice` discards.

    Attributes:
        leaks: The values whose change could be seen.
        loops: The loops whose test it reaches. They might never end for a discarded lane.
    """

    def __init__(self, graph: Graph, choice: Choice, changed: Mapping[Value, Lanes]) -> None:
        self._graph, self._choice = graph, choice
        self._lanes = dict(changed)
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        self.leaks: set[Value] = set()
        self.loops: dict[Node, Lanes] = {}
        pending = list(changed)
        while pending:
            value = pending.pop()
            for later, lanes in self._next(value):
                if later is None or self._lanes.get(later, lanes) != lanes:
                    self._leak(value)
                    continue
                self._sources[later].append(value)
                if later in self.leaks:
                    self._leak(value)
                if later not in self._lanes:
                    self._lanes[later] = lanes
                    pending.append(later)

    def _leak(self, value: Value) -> None:
        pending = [value]
        while pending:
            if (value := pending.pop()) not in self.leaks:
                self.leaks.add(value)
                pending += self._sources[value]

    def _next(self, value: Value) -> Iterator[tuple[Value | None, Lanes]]:
        """Each value that follows directly from `value`, with its lanes. `None` is a leak."""
        lanes = self._lanes[value]
        for user in value.users:
            for position in user.positions(value):
                if user.name == "output":
                    yield from self._out_of(user.graph, position, lanes)
                elif user.bodies:
                    yield from self._into(user, position, lanes)
                elif not self._discards(user, position, lanes):
                    yield from _through(user, position, lanes)

    def _discards(self, node: Node, position: int, lanes: Lanes) -> bool:
        if node.name != "select_n" or not position:
            return False
        return Choice.of(node, position - 1) == (self._choice, lanes)

    def _into(
        self, node: Node, position: int, lanes: Lanes
    ) -> Iterator[tuple[Value | None, Lanes]]:
        if node.name == "shard_map" or (node.name == "cond" and not position and node.has_effects):
            yield None, lanes
        elif node.name == "cond" and not position:
            yield from ((x, lanes) for x in node.results)
        elif is_scanned(node, position):
            inside = None if 0 in lanes else node.bodies[0].inputs[position]
            yield inside, tuple(axis - 1 for axis in lanes)
        else:
            yield from ((body.inputs[position], lanes) for body in node.bodies)
            if node.consts <= position < node.consts + node.carries:
                yield node.results[position - node.consts], lanes

    def _out_of(
        self, body: Graph, index: int, lanes: Lanes
    ) -> Iterator[tuple[Value | None, Lanes]]:
        node = body.parent
        if node is None or body is self._graph:
            yield None, lanes
        elif node.name == "while" and body is node.bodies[0]:
            yield from self._out_of_test(node, lanes)
        elif node.name == "scan" and index >= node.carries:
            yield node.results[index], tuple(axis + 1 for axis in lanes)
        else:
            yield node.results[index], lanes
            if carry := Carry.of(node.results[index]):
                yield from ((carry.seen_by(x), lanes) for x in node.bodies)

    def _out_of_test(self, loop: Node, lanes: Lanes) -> Iterator[tuple[Value | None, Lanes]]:
        if (
            loop.has_effects
            or not is_within(loop.graph, self._graph)
            or list(lanes) != sorted(lanes)
        ):
            yield None, lanes
            return
        self.loops[loop] = lanes
        yield from ((x, lanes) for x in loop.results)
        for body in loop.bodies:
            yield from ((x, lanes) for x in body.inputs[loop.consts :])


def _through(node: Node, position: int, lanes: Lanes) -> Iterator[tuple[Value | None, Lanes]]:
    found = [follow_axis(node, position, axis) for axis in lanes]
    if None in found or not is_understood(node):
        yield None, lanes
    else:
        yield from ((x, tuple(axis for axis in found if axis is not None)) for x in node.results)

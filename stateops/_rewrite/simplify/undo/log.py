"""A log of the writes that an iteration makes to a carry, with which to undo or redo them.

An entry has the windows of a write and what they held before it or, to redo it, after. Putting
those back only moves bits, so it is exact whatever the write did, and however its indices repeat.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from stateops._rewrite.ir.control import Carry, add_branch_result, add_scanned_output
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import Missed, Node, Shape, Value
from stateops._rewrite.ir.versions import Step, all_steps, steps_to, writes_in
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write


@dataclasses.dataclass(frozen=True)
class Entry:
    """The rows of one write."""

    sizes: Shape
    index: Value
    rows: Value

    def values(self) -> list[Value]:
        return [self.index, self.rows]

    def moved(self, move: Callable[[Value], Value]) -> "Entry":
        return Entry(self.sizes, move(self.index), move(self.rows))

    def play(self, x: Array, arrays: dict[Value, Array], undoes: bool) -> Array:
        return Windows.at(x.shape, self.sizes, arrays[self.index]).write(x, arrays[self.rows])


@dataclasses.dataclass(frozen=True)
class Repeated:
    """The entries of an inner `scan`, stacked."""

    entries: Sequence["Entry | Repeated"]
    reverse: bool

    def values(self) -> list[Value]:
        return [value for entry in self.entries for value in entry.values()]

    def moved(self, move: Callable[[Value], Value]) -> "Repeated":
        return Repeated([entry.moved(move) for entry in self.entries], self.reverse)

    def play(self, x: Array, arrays: dict[Value, Array], undoes: bool) -> Array:
        values = self.values()

        def iteration(x: Array, slices: list[Array]) -> tuple[Array, None]:
            for entry in reversed(self.entries) if undoes else self.entries:
                x = entry.play(x, dict(zip(values, slices, strict=True)), undoes)
            return x, None

        return lax.scan(iteration, x, [arrays[v] for v in values], reverse=self.reverse != undoes)[
            0
        ]


class History(NamedTuple):
    """The steps that each iteration takes on a carry."""

    carry: Carry
    steps: list[Step]

    @staticmethod
    def of(carry: Carry) -> "History":
        """The history of `carry`, if it can be logged."""
        origin, steps = steps_to(carry.new)
        if origin is not carry.old:
            raise Missed("the loop changes it other than by writing a few rows", carry.initial)
        for step in all_steps(steps):
            if write := step.write:
                write.require_windows(carry.result.shape, carry.initial)
            elif step.node.name == "while":
                raise Missed("an inner loop of unknown length writes it", carry.initial)
        return History(carry, steps)

    def versions(self) -> dict[Value, int]:
        """For each version, in the body or in its branches, how many entries come before it."""
        found = {self.carry.old: 0}
        _number(self.steps, 0, found)
        return found

    def logged(self) -> int:
        """How many elements the log of one iteration has."""
        return _logged(self.steps)

    def record(self, undoes: bool) -> list[Entry | Repeated]:
        """Has the body compute the entries of an iteration."""
        return _record(self.steps, self.carry.result.shape, undoes)


def _number(steps: Sequence[Step], count: int, found: dict[Value, int]) -> int:
    for step in steps:
        if step.node.name == "cond":
            for arm in step.arms:
                count = _number(arm, count, found)
        elif writes_in([step]):
            count += 1
        found[step.new] = count
    return count


def _logged(steps: Sequence[Step]) -> int:
    total = 0
    for step in steps:
        if write := step.write:
            total += write.capacity + write.count * len(write.indexed)
        else:
            total += step.node.params.get("length", 1) * sum(map(_logged, step.arms))
    return total


def _record(steps: Sequence[Step], shape: Shape, undoes: bool) -> list[Entry | Repeated]:
    entries: list[Entry | Repeated] = []
    for step in steps:
        node = step.node
        if write := step.write:
            entries.append(_entry(write, shape, undoes))
        elif node.name == "cond":
            for k, arm in enumerate(step.arms):
                out = functools.partial(out_of_branch, node, k)
                entries += [entry.moved(out) for entry in _record(arm, shape, undoes)]
        elif inner := _record(step.arms[0], shape, undoes):
            out_of_loop = functools.partial(add_scanned_output, node)
            entries.append(Repeated(inner, node.params["reverse"]).moved(out_of_loop))
    return entries


def _entry(write: Write, shape: Shape, undoes: bool) -> Entry:
    version = write.buffer if undoes else write.result

    def parts() -> list[Array]:
        windows, _ = write.load(shape)
        return [windows.index(), windows.read(lax.reshape(version.load(), shape))]

    index, rows = emit_all(write.node, parts)
    return Entry(rows.shape[1:], index, rows)


def out_of_branch(cond: Node, branch: int, value: Value) -> Value:
    """`value`, of one branch, as a result of `cond`.

    The other branches give a number that is out of bounds as an index, so their entries do nothing.
    """

    def filler() -> Array:
        return jnp.full(value.shape, -1 if value.dtype == jnp.int32 else 0, value.dtype)

    values = [value if k == branch else emit(cond, filler, x) for k, x in enumerate(cond.bodies)]
    return add_branch_result(cond, values)


def play(entry: Entry | Repeated, state: Value, undoes: bool, at: Node) -> Value:
    """The buffer `state` with `entry` undone, or done again."""

    def played() -> Array:
        return entry.play(state.load(), {x: x.load() for x in entry.values()}, undoes)

    return emit(at, played, inside=state.graph)

"""A loop carries a queue as it lies, with an offset, and rotates it once at the end.

This is safe because row `i` of every version is row `(i + offset) % n` of what is stored. A shift
adds to the offset, and each read and write is moved by it. Branches and selects choose an offset
together with the rows. Under `vmap`, each element of the batch has its own.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._rewrite.ir.axes import reshaped_axis
from stateops._rewrite.ir.control import Carry, add_branch_result, add_carry, captured_from
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import LOOPS, Missed, Node, Value
from stateops._rewrite.ir.layers import Layer
from stateops._rewrite.ir.readers import branch_origins, readers_in
from stateops._rewrite.ir.thresholds import is_amortised, iterations
from stateops._rewrite.ir.values import varies, views
from stateops._rewrite.ir.versions import (
    NESTED_SELECTS,
    Reach,
    Step,
    all_steps,
    step_to,
)
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.queues.queue import Queue
from stateops._rewrite.simplify.queues.shifts import Shift, rotate


def _shifted_from(value: Value) -> Value | None:
    shift = Shift.of(value)
    return shift.old if shift else None


@rule(LOOPS, Stage.LOOPS, done="a queue that shifts has an offset instead")
def carry_offset(result: Value, context: Context) -> Rewrite | None:
    """Matches a carry that each iteration shifts, and of which it reads only a few rows."""
    carry = Carry.of(result)
    if carry is None or not is_amortised(iterations(carry.loop)):
        return None
    loop = step_to(result, Reach(NESTED_SELECTS, resets=True, earlier=_shifted_from))
    steps = all_steps([loop]) if loop else []
    shifts = {step.new: shift for step in steps if (shift := Shift.of(step.new))}
    if loop is None or not shifts:
        return None
    queue = Queue.of(list(shifts.values()), steps, carry.initial)
    inner = {shift.inner for shift in shifts.values()}
    for node, view, _ in readers_in(loop):
        read = [x for x in node.results if x.users and x not in inner]
        if node.name == "output" or not all(queue.is_lookup(x, view) for x in read):
            raise Missed("the loop reads most of the queue, in its order", carry.initial)
    queue.require_few_writes(list(shifts.values()), steps, carry.initial)
    return Rewrite(carry.initial, lambda: _Offsets(queue, shifts).rewrite(loop))


class _State(NamedTuple):
    stored: Value
    offset: Value  # of the rank of `stored`, and from 0 to `n - 1`


class _Offsets:
    """Builds the state for every version, and then has their readers use those."""

    def __init__(self, queue: Queue, shifts: dict[Value, Shift]) -> None:
        self._queue, self._shifts = queue, shifts
        self._states: dict[Value, _State] = {}
        self._carries: list[Carry] = []

    def rewrite(self, loop: Step) -> None:
        self._take([loop], self._fresh(loop.old, loop.node))
        for version, state in self._states.items():
            if version is not loop.new:
                self._replace_lookups(version, state)
        for version, state in self._states.items():
            at = version.node or loop.node
            whole = emit(at, functools.partial(self._in_order, state, version), version.graph)
            version.graph.replace(version, whole)
        for carry in self._carries:
            carry.set_new(carry.old)

    def _fresh(self, value: Value, at: Node) -> _State:
        """The state for a buffer whose rows are in their order."""

        def state() -> list[Array]:
            offset = lax.full(self._queue.offset_shape, 0, np.int32)
            return [value.load().reshape(self._queue.shape), offset]

        return _State(*emit_all(at, state, inside=value.graph))

    def _in_order(self, state: _State, version: Value) -> Array:
        whole = rotate(state.stored.load(), self._queue.axis, state.offset.load())
        return whole.reshape(version.shape)

    def _replace_lookups(self, version: Value, state: _State) -> None:
        def looked_up(value: Value, view: Value) -> Array:
            return self._queue.look_up(state.stored.load(), state.offset.load(), value, view)

        for view in views(version):
            for user in list(view.users):
                for value in user.results:
                    if value.users and self._queue.is_lookup(value, view):
                        new = emit(user, functools.partial(looked_up, value, view))
                        value.graph.replace(value, new)

    def _take(self, steps: Sequence[Step], state: _State) -> _State:
        for step in steps:
            if step.new not in self._states:  # the cases of a select may share steps
                self._states[step.new] = self._after(step, state)
            state = self._states[step.new]
        return state

    def _after(self, step: Step, state: _State) -> _State:
        node = step.node
        if shift := self._shifts.get(step.new):
            return _State(*emit_all(node, lambda: self._shifted(state, shift)))
        if write := step.write:
            return state._replace(stored=emit(node, lambda: self._written(state, write)))
        if carry := Carry.of(step.new):
            return self._through_loop(step, carry, state)
        if node.name == "cond":
            return self._through_branches(step, state)
        return self._through_select(step, state)

    def _shifted(self, state: _State, shift: Shift) -> list[Array]:
        queue, x = self._queue, state.stored.load()
        offset = queue.advanced(state.offset.load(), shift.load())
        for at, source, first, count in shift.fills:
            rows = lax.slice_in_dim(source.load(), first, first + count, axis=queue.axis)
            window = Layer({queue.axis: at}, rows.shape).window(queue.shape)
            x = self._write(x, offset, window, rows[None], None)
        return [x, offset]

    def _written(self, state: _State, write: Write) -> Array:
        windows, updates = write.load(self._queue.shape)
        return self._write(state.stored.load(), state.offset.load(), windows, updates, write.node)

    def _write(
        self, x: Array, offset: Array, windows: Windows, updates: Array, like: Node | None
    ) -> Array:
        windows, updates = self._queue.locate(offset, windows, updates)
        return windows.write(x, updates, like)

    def _through_loop(self, step: Step, old: Carry, state: _State) -> _State:
        stored, offset = (add_carry(step.node, x) for x in state)
        for body in step.node.bodies:
            self._states[old.seen_by(body)] = _State(stored.seen_by(body), offset.seen_by(body))
        end = self._take(step.arms[0], self._states[old.old])
        stored.set_new(end.stored)
        offset.set_new(end.offset)
        self._carries.append(old)
        return _State(stored.result, offset.result)

    def _through_branches(self, step: Step, state: _State) -> _State:
        ends = []
        for origin, arm in zip(branch_origins(step), step.arms, strict=True):
            if captured_from(origin) is step.old:
                start = self._states[origin] = state
            else:
                start = self._fresh(origin, step.node)
            ends.append(self._take(arm, start))
        stored, offsets = zip(*ends, strict=True)
        return _State(add_branch_result(step.node, stored), add_branch_result(step.node, offsets))

    def _through_select(self, step: Step, state: _State) -> _State:
        which, *cases = step.node.operands
        if step.arms:
            states = [self._take(arm, state) for arm in step.arms]
        else:  # a reset
            states = [state if x is step.old else self._fresh(x, step.node) for x in cases]

        def chosen() -> list[Array]:
            shape, axes = self._queue.shape, varies(which)
            lanes = {reshaped_axis(step.new.shape, axis, shape) for axis in axes}
            choice = Windows.along(step.new.shape, axes).sample(which)
            choice = choice.reshape([n if axis in lanes else 1 for axis, n in enumerate(shape)])
            return [
                lax.select_n(jnp.broadcast_to(choice, cases[0].shape), *(x.load() for x in cases))
                for cases in zip(*states, strict=True)
            ]

        return _State(*emit_all(step.node, chosen))

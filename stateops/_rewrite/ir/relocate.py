"""Keeping a buffer in another form through a run of steps, loops and branches included.

Each write is made to the new form, and whatever read a version of the buffer reads it from there.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

from jax import Array, lax

from stateops._rewrite.ir.batched_loops import make_test_scalar, require_any_carry
from stateops._rewrite.ir.control import Carry, add_branch_result, add_carry
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Node, Shape, Value
from stateops._rewrite.ir.readers import branch_origins
from stateops._rewrite.ir.versions import Step, all_steps
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import Write


class Form(Protocol):
    """How a buffer of `shape` is held in another array. Its methods run inside `emit`."""

    @property
    def shape(self) -> Shape: ...

    def read(self, stored: Array) -> Array:
        """The buffer."""

    def locate(self, stored: Array, windows: Windows, updates: Array) -> tuple[Windows, Array]:
        """Where windows of the buffer lie in `stored`, and their `updates` as they lie there."""


def require_relocatable(steps: Sequence[Step], shape: Shape, buffer: Value) -> None:
    """Refuses the steps that `relocate` can't take to a form of this `shape`."""
    for step in all_steps(steps):
        if write := step.write:
            write.require_windows(shape, buffer)
        else:
            require_any_carry(step.node, buffer)


def read_from(stored: Value, form: Form, version: Value, at: Node, users: Sequence[Node]) -> None:
    """Has the `users` of a `version` of the buffer read it from `stored`."""

    def read() -> Array:
        return lax.reshape(form.read(stored.load()), version.shape)

    if users:
        version.graph.replace(version, emit(at, read, inside=version.graph), users)


def relocate(stored: Value, form: Form, steps: Sequence[Step]) -> Value:
    """Takes `steps` on `stored`, which holds the version that they start from."""
    for step in steps:
        if write := step.write:
            stored = emit(step.node, functools.partial(_write, stored, form, write))
        elif carry := Carry.of(step.new):
            stored = _through_loop(stored, form, step, carry)
        else:
            stored = _through_branches(stored, form, step)
        read_from(stored, form, step.new, step.node, list(step.new.users))
    return stored


def _write(stored: Value, form: Form, write: Write) -> Array:
    x = stored.load()
    windows, updates = form.locate(x, *write.load(form.shape))
    return windows.write(x, updates, like=write.node)


def _through_loop(stored: Value, form: Form, step: Step, old: Carry) -> Value:
    loop = step.node
    make_test_scalar(loop)
    new = add_carry(loop, stored)
    for body in loop.bodies:
        version = old.seen_by(body)
        read_from(new.seen_by(body), form, version, loop, list(version.users))
    new.set_new(relocate(new.old, form, step.arms[0]))
    old.set_new(old.old)
    return new.result


def _through_branches(stored: Value, form: Form, step: Step) -> Value:
    cond, results = step.node, []
    for body, steps, version in zip(cond.bodies, step.arms, branch_origins(step), strict=True):
        inside = body.capture(stored)
        read_from(inside, form, version, cond, list(version.users))
        results.append(relocate(inside, form, steps))
    return add_branch_result(cond, results)

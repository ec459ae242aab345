"""Ahead-of-time stages of a step, which take and return what the step function does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from stateops._core import compat
from stateops._core.types import PyTree
from stateops._steps import body
from stateops._steps.account import boxes
from stateops._steps.executor import Executor
from stateops._steps.protocol import Call


def trace(call: Call) -> jax.stages.Traced:
    """Traces `call`, as JAX's own stage wherever that gives each leaf its own buffer."""
    (program, _, args, kwargs), traced = call.executor.trace(call.args, call.kwargs)
    flat = traced.out_info
    _, (recipe, _), rest = flat
    if recipe.tree is not None:
        why = (
            "it adds or replaces leaves and so couldn't take what it returns. Export it for the "
            "state that it returns, which jax.eval_shape gives"
        )
    elif recipe.boxed or boxes.has_boxes((args, kwargs)):
        why = "it has static leaves or tied weights. Split those off, and close over them"
    elif not _pairs_by_order(call.executor, program.tree, flat):
        why = "an earlier output would take the buffer of a leaf. Return the state first"
    elif call.objects is not None:
        why = "it is live objects. Export a function of what nnx.split gives"
    else:
        return program.natural(recipe.places, rest).trace(*args, **kwargs)
    describe = call.objects.describer() if call.objects else None
    return _Rebuilding(traced, _Context(call.executor, program.tree, why, describe))  # type: ignore[return-value]


def _pairs_by_order(executor: Executor, tree: PyTreeDef, flat: body.Flat) -> bool:
    """Whether JAX gives each leaf its own buffer: the first output of its type that has none."""
    outcome = body.unflatten(tree, flat)
    by_position = dict(zip(executor.arguments.state, outcome.states, strict=True))
    outputs = jax.tree.leaves(outcome.result())
    for leaf in jax.tree.leaves(by_position):
        first = next(
            i for i, x in enumerate(outputs) if (x.shape, x.dtype) == (leaf.shape, leaf.dtype)
        )
        if outputs.pop(first) is not leaf:
            return False
    return True


class _Context(NamedTuple):
    executor: Executor
    tree: PyTreeDef
    why: str  # the reason that it can't be exported
    describe: Callable[[PyTree], PyTree] | None  # makes abstract objects of an abstract state


class _Rebuilding:
    """A traced, lowered or compiled program whose arguments and results need converting."""

    def __init__(self, stage: Any, context: _Context) -> None:
        self._stage = stage
        self._context = context

    def __getattr__(self, name: str) -> object:
        return getattr(self._stage, name)

    @property
    def out_info(self) -> PyTree:
        outcome = body.unflatten(self._context.tree, self._stage.out_info)
        describe = self._context.describe
        if describe is not None:
            outcome.states = tuple(map(describe, outcome.states))
        return outcome.result()

    def lower(self, **options: object) -> "_Rebuilding":
        if compat.lowers_for_export(options):
            raise ValueError(
                f"Step {self._context.executor.name} can't be exported for this state, because "
                f"{self._context.why}."
            )
        return _Rebuilding(self._stage.lower(**options), self._context)

    def compile(self, *args: object, **kwargs: object) -> "_Rebuilding":
        return _Rebuilding(self._stage.compile(*args, **kwargs), self._context)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        args, kwargs = self._context.executor.box_compiled(args, kwargs)
        return body.unflatten(self._context.tree, self._stage(*args, **kwargs)).result()

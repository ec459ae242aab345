"""Ahead-of-time stages of a step, which take and return what the step function does."""

from typing import Any

import jax

from stateops._core import boxes, compat
from stateops._steps import tracing
from stateops._steps.executor import Executor
from stateops._steps.protocol import Call


def trace(call: Call) -> jax.stages.Traced:
    """Traces `call`, as JAX's own stage wherever that gives each leaf its own buffer."""
    (program, _, args, kwargs), traced = call.executor.trace(call.args, call.kwargs)
    _, (recipe, _), rest = flat = traced.out_info
    if recipe.tree is not None:
        why = (
            "it adds or replaces leaves and so couldn't take what it returns. Export it for the "
            "state that it returns, which jax.eval_shape gives"
        )
    elif recipe.boxed or boxes.has_boxes((args, kwargs)):
        why = "it has static leaves or tied weights. Split those off, and close over them"
    elif not _pairs_by_order(call.executor, program.tree, flat):
        why = "an earlier output would take the buffer of a leaf. Return the state first"
    else:
        return program.natural(recipe.places, rest).trace(*args, **kwargs)
    return _Rebuilding(traced, call.executor, program.tree, why)  # type: ignore[return-value]


def _pairs_by_order(executor: Executor, tree: Any, flat: tracing.Flat) -> bool:
    """Whether JAX gives each leaf its own buffer: the first output of its type that has none."""
    states, rest, places = tracing.unflatten(tree, flat)
    by_position = sorted(zip(executor.arguments.state, states, strict=True), key=lambda x: x[0])
    outputs = jax.tree.leaves(tracing.result_of(states, rest, places))
    for leaf in jax.tree.leaves([state for _, state in by_position]):
        first = next(
            i for i, x in enumerate(outputs) if (x.shape, x.dtype) == (leaf.shape, leaf.dtype)
        )
        if outputs.pop(first) is not leaf:
            return False
    return True


class _Rebuilding:
    """A traced, lowered or compiled program whose arguments and results need converting."""

    def __init__(self, stage: Any, executor: Executor, tree: Any, why: str) -> None:
        self._stage, self._context = stage, (executor, tree, why)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> "_Rebuilding":
        executor, _, why = self._context
        if compat.lowers_for_export(options):
            raise ValueError(
                f"Step {executor.name} can't be exported for this state, because {why}."
            )
        return _Rebuilding(self._stage.lower(**options), *self._context)

    def compile(self, *args: Any, **kwargs: Any) -> "_Rebuilding":
        return _Rebuilding(self._stage.compile(*args, **kwargs), *self._context)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        executor, tree, _ = self._context
        args, kwargs = executor.box_compiled(args, kwargs)
        return tracing.result_of(*tracing.unflatten(tree, self._stage(*args, **kwargs)))

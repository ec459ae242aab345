"""How a `Store` turns the functions that it is given into calls of steps."""

import inspect

import jax

from stateops._core import compat
from stateops._core.types import PyTree
from stateops._steps.account import nnx_objects
from stateops._steps.account.survey import Survey, differences
from stateops._steps.arguments import Args, JitOptions, Kwargs, StepFunction, name_of
from stateops._steps.body import looks_like
from stateops._steps.executor import Executor
from stateops._steps.jit import Step, jit
from stateops._steps.protocol import StepLike, is_step


def require_callable(method: str, fun: object) -> None:
    """Refuses what the store's `method` can't call."""
    if not callable(fun):
        raise TypeError(f"Store.{method} needs a function of the state; got {type(fun).__name__}.")


def step_for(method: str, fun: StepFunction) -> StepLike:
    """The step with which the store's `method` runs `fun`."""
    require_callable(method, fun)
    if compat.has_shardings(fun):
        raise TypeError(
            "A Store can't apply the shardings of a jax.jit function to its state. Compile the "
            "step with stateops.jit instead, which takes the same options."
        )
    options = compat.static_options(fun)
    if method == "run":
        return jit(fun, **options)
    if method == "update":
        return _updating_step(fun, options)
    return _evaluating_step(fun, options)


def _updating_step(fun: StepFunction, options: JitOptions) -> StepLike:
    if is_step(fun):
        return fun

    @looks_like(fun)
    def update(state: PyTree, /, *args: object, **kwargs: object) -> PyTree:
        return updated(fun, state, args, kwargs)

    whole_result = ()
    return Step(Executor(update, argnums=(0,), places=(whole_result,), options=options))


def _evaluating_step(fun: StepFunction, options: JitOptions) -> StepLike:
    # With an empty state of its own, this step takes the store's as an ordinary argument.
    def evaluate(nothing: tuple[()], state: PyTree, /, *args: object, **kwargs: object) -> PyTree:
        return nothing, fun(state, *args, **kwargs)

    evaluate.__name__ = name_of(fun)
    if isinstance(fun, Step):
        options = fun._executor.arguments.static_options
    if options:
        options["static_argnums"] = [i + 1 if i >= 0 else i for i in options["static_argnums"]]
    return Step(Executor(evaluate, argnums=(0,), places=((0,),), options=options, evaluates=True))


def updated(fun: StepFunction, state: PyTree, args: Args, kwargs: Kwargs) -> PyTree:
    """The next state for `Store.update`: what `fun` returns, or else the `state` that it edits."""
    before = Survey({"state": state})
    result = fun(state, *args, **kwargs)
    if not before.objects:
        is_state = result is not None
    else:  # NNX's own methods edit, and some return other things too
        is_state = type(result) is type(state) and nnx_objects.has_objects(result)
    if is_state:
        return result
    after = Survey({"state": state})
    if any(differences(before.outline, after.outline)) or any(before.replaced_arrays(after)):
        return state
    if before.objects and not jax.tree.leaves(result):  # such as a second eval()
        return state
    raise TypeError(
        f"Store.update needs a function that edits the state or returns the next one, but "
        f"{name_of(fun)} left it as it was and returned a {type(result).__name__}."
    )


def with_state(step: StepLike, state: PyTree, args: Args) -> Args:
    """The positional arguments of `step`, with `state` at its `state_argnums`."""
    positions = step.state_argnums
    if positions == (0,):
        return state, *args
    states = [state] if len(positions) == 1 else state
    if not isinstance(states, tuple | list) or len(states) != len(positions):
        raise TypeError(
            f"This step has state_argnums={positions}, so the store's state must be a tuple "
            f"of {len(positions)} items, one for each; it is a {type(state).__name__}."
        )
    joined = list(args)
    for i, item in sorted(zip(positions, states, strict=True), key=lambda pair: pair[0]):
        if i > len(joined):
            raise TypeError(f"Give the step's arguments before number {i} by position.")
        joined.insert(i, item)
    return tuple(joined)


def without_state(step: StepLike, args: Args) -> Args:
    """The positional arguments of `step`, with `None` at its `state_argnums`."""
    positions = step.state_argnums
    if positions == (0,):
        return None, *args
    if len(positions) == 1:
        return with_state(step, None, args)
    return with_state(step, [None] * len(positions), args)


def fits_signature(step: StepLike, args: Args, kwargs: Kwargs) -> bool:
    """Whether the function of `step` takes its states and these other arguments."""
    if not isinstance(step, Step):
        return True  # an adapter spreads the state over the parameters itself
    try:
        inspect.signature(step).bind(*step.state_argnums, *args, **kwargs)
    except TypeError:
        return False
    return True

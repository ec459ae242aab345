"""`jit`: a compiled step that updates its state in place."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, overload

import jax

from stateops._steps import stages
from stateops._steps.arguments import Args, Kwargs, StepFunction, read_positions
from stateops._steps.executor import Executor
from stateops._steps.interrupts import reraise_signal_errors
from stateops._steps.loans import open_loans, without_lent_arrays
from stateops._steps.pairing import Place
from stateops._steps.protocol import Call, run_recoverably

Params = ParamSpec("Params")
Result = TypeVar("Result")
Transform = Callable[[StepFunction], StepFunction]


class Stepping:
    """What every kind of compiled step has, given its `__stateops_call__`."""

    state_argnums: tuple[int, ...] = (0,)

    def __stateops_call__(self, args: Args, kwargs: Kwargs, consuming: bool = False) -> Call:
        """The call that these arguments stand for. It consumes nothing, and changes no value.

        With `consuming`, the call is about to be made, so the arrays that it must spare are copied.
        """
        raise NotImplementedError

    def _transformed(self, transform: Transform) -> StepFunction:
        """The same kind of step, with the same options, of `transform(fun)`."""
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.MethodType(self, instance)  # type: ignore[arg-type]

    # Like a function, a step is its own copy.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def trace(self, /, *args: object, **kwargs: object) -> jax.stages.Traced:
        """As for `jax.jit`: traces the program that a call would run, and consumes nothing."""
        return stages.trace(self.__stateops_call__(args, kwargs))

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """As for `jax.jit`: lowers the program that a call would run, and consumes nothing."""
        return self.trace(*args, **kwargs).lower()


class Step(Stepping, Generic[Params, Result]):
    """A step compiled by `stateops.jit`."""

    def __init__(self, executor: Executor) -> None:
        functools.update_wrapper(self, executor.fun, updated=())
        self._executor = executor
        self.state_argnums = executor.arguments.state

    def __repr__(self) -> str:
        return f"stateops.jit({self._executor.name})"

    def __stateops_call__(self, args: Args, kwargs: Kwargs, consuming: bool = False) -> Call:
        return Call(self._executor, args, kwargs)

    def _transformed(self, transform: Transform) -> StepFunction:
        old = self._executor
        return Step(Executor(transform(old.fun), self.state_argnums, old.places, old.options))

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        """Runs the step, and consumes its state."""
        executor, earlier = self._executor, sys.exception()
        call: tuple[Args, Kwargs] = args, kwargs
        try:
            if open_loans:
                call = self._sparing_stores(*call)
            outcome = executor.run_cached(*call) or run_recoverably(executor, *call)
        except Exception as error:
            reraise_signal_errors(error, earlier)
            raise
        return outcome.result()

    def _sparing_stores(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments, such that `step(store.state)` doesn't consume the store's own arrays."""
        arguments = self._executor.arguments
        states, args, kwargs = arguments.split(args, kwargs)
        return arguments.join(without_lent_arrays(states), args), kwargs


class _Decorator(Protocol):
    def __call__(self, fun: Callable[Params, Result], /) -> Step[Params, Result]: ...


@overload
def jit(
    fun: Callable[Params, Result],
    /,
    *,
    state_argnums: int | Sequence[int] = ...,
    state_outnums: int | Sequence[int] | None = ...,
    **options: object,
) -> Step[Params, Result]: ...
@overload
def jit(
    *,
    state_argnums: int | Sequence[int] = ...,
    state_outnums: int | Sequence[int] | None = ...,
    **options: object,
) -> _Decorator: ...
def jit(
    fun: StepFunction | None = None,
    /,
    *,
    state_argnums: int | Sequence[int] = 0,
    state_outnums: int | Sequence[int] | None = None,
    **options: object,
) -> Callable[..., object]:
    """Compiles a function that takes a state and returns the next one, with that state donated.

    The result may be the state alone, or a tuple that holds it. Unlike with `jax.jit` and
    `donate_argnums`, each returned leaf takes over the buffer, dtype, sharding and layout of the
    input leaf at the same path, and the step compiles once. A leaf that would change shape or
    dtype, or vanish, is refused before anything is donated. Leaves may be added under new mapping
    keys or in place of `None`, and a variable in `Resources` may change. Leaves that aren't arrays
    or numbers are static, and must be immutable: functions, strings, enums or frozen values.

    Args:
        fun: The function. Leave it out to get a decorator.
        state_argnums: The position of the state argument, or those of several.
        state_outnums: The position of each in the returned tuple. It is needed only where more
            than one item would fit. `(state, output)` is always the first reading.
        **options: Those of `jax.jit`. `donate_argnums` and `donate_argnames` add to the state.

    Returns:
        The compiled step, with `lower` and `trace`. It takes and returns what `fun` does. A call
        consumes the state passed in, except under another transformation. If an interrupt loses
        the result, `stateops.recover` returns the new state.

    Examples:
        >>> @so.jit(state_argnums=(0, 1))
        ... def step(weights, count, gradient):
        ...     return weights - gradient, count + 1, gradient.sum()
        >>> old = jnp.ones(3)
        >>> weights, count, total = step(old, 0, jnp.ones(3))
        >>> print(weights, count, old.is_deleted())
        [0. 0. 0.] 1 True
    """
    if fun is None:
        return functools.partial(
            jit, state_argnums=state_argnums, state_outnums=state_outnums, **options
        )
    if not callable(fun):
        raise TypeError(f"jit needs a step function; got {type(fun).__name__}.")
    argnums = read_positions(state_argnums, "state_argnums")
    places: tuple[Place, ...] | None = None
    if state_outnums is not None:
        places = tuple((i,) for i in read_positions(state_outnums, "state_outnums"))
        if len(places) != len(argnums):
            raise ValueError(
                f"state_outnums needs one position for each of state_argnums={state_argnums}; "
                f"got {state_outnums}."
            )
    return Step(Executor(fun, argnums, places, options))

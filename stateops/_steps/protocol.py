"""The ways to make a call of a step, whether it takes pytrees or live objects.

Each keeps signal handlers from running between the donation and the storing of the new state. A
call that JAX dispatches from C++ stores it from C. Any other is made in another thread.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeGuard

from stateops._core.tracing import is_eager
from stateops._core.types import PyTree
from stateops._steps.arguments import Args, Kwargs
from stateops._steps.body import Outcome
from stateops._steps.donation import can_donate
from stateops._steps.executor import Executor
from stateops._steps.interrupts import uninterrupted


class LiveObjects(Protocol):
    """The caller's own objects, from which a call reads its state and to which it writes it."""

    def run_cached(self, call: "Call") -> Outcome | None:
        """As `Executor.run_cached`, with the new state written to them before any handler runs."""

    def write(self, outcome: Outcome) -> Outcome:
        """Writes the new state to them, and returns `outcome` with them for its state."""

    def describer(self) -> Callable[[PyTree], PyTree]:
        """A function that makes abstract objects like these from an abstract state."""


class Call(NamedTuple):
    """One call of a step, in terms of pytrees."""

    executor: Executor
    args: Args
    kwargs: Kwargs
    objects: LiveObjects | None = None


class StepLike(Protocol):
    """A compiled step: `stateops.jit`'s own, or an adapter around one."""

    state_argnums: tuple[int, ...]

    def __stateops_call__(self, args: Args, kwargs: Kwargs, consuming: bool = False) -> Call:
        """The call that these arguments stand for."""


def is_step(fun: object) -> TypeGuard[StepLike]:
    """Whether `fun` is a compiled step."""
    return hasattr(type(fun), "__stateops_call__")


def run_recoverably(executor: Executor, args: Args, kwargs: Kwargs) -> Outcome:
    """Makes a call whose state nothing owns. After an interrupt, `recover` finds its result."""
    if not can_donate():
        return executor.run_nested(args, kwargs)
    outcome = uninterrupted(executor.run_compiled, args, kwargs)
    if outcome is not None:
        return outcome
    return uninterrupted(executor.run, args, kwargs, executor.compile(args, kwargs))


def run_objects_cached(step: StepLike, args: Args, kwargs: Kwargs) -> Outcome | None:
    """Makes a call on live objects, if JAX can dispatch it from C++."""
    if not is_eager():  # traced objects would be surveyed twice
        return None
    call = step.__stateops_call__(args, kwargs)
    if call.objects is None:
        return None
    return call.objects.run_cached(call)


def _compile(call: Call) -> None:
    # `call` must be gone before the holders of its arrays are counted.
    call.executor.compile(call.args, call.kwargs)


def run_atomically(
    bind: Callable[[bool], Call], commit: Callable[[Outcome], None] | None = None
) -> Outcome:
    """Makes the call `bind(consuming)`, writes to any live objects, and calls `commit`.

    A signal handler finds the state as it was before all that, or after. Handlers do run while the
    step is traced and compiled, and may change the state, so it is bound again afterwards.
    """

    def run(method: Callable[[Executor, Args, Kwargs], Outcome | None]) -> Outcome | None:
        consuming = method is not Executor.run_nested
        call = bind(consuming)
        outcome = method(call.executor, call.args, call.kwargs)
        if outcome is None:
            return None
        if call.objects is not None:
            outcome = call.objects.write(outcome)
        if commit is not None:
            commit(outcome)
        return outcome

    if can_donate():
        outcome = uninterrupted(run, Executor.run_compiled)
    else:
        outcome = run(Executor.run_nested)
    while outcome is None:
        _compile(bind(False))
        outcome = uninterrupted(run, Executor.run)
    return outcome

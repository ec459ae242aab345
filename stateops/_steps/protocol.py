"""What `Store` and `explain` need of a step, whether it takes pytrees or live objects."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeGuard

from stateops._steps.arguments import Args, Kwargs
from stateops._steps.executor import Executor, NeedsCompile, Outcome
from stateops._steps.interrupts import undisguised, uninterrupted


class Call(NamedTuple):
    """One call of a step, in terms of pytrees."""

    executor: Executor
    args: Args
    kwargs: Kwargs
    # Takes the executor's outcome to the caller's, as by writing new values into live objects.
    finish: Callable[[Outcome], Outcome] | None = None


class StepLike(Protocol):
    """A compiled step: `stateops.jit`'s own, or an adapter around one."""

    state_argnums: tuple[int, ...]

    def __stateops_call__(self, args: Args, kwargs: Kwargs) -> Call:
        """The call that these arguments stand for. It consumes and changes nothing."""


def is_step(fun: object) -> TypeGuard[StepLike]:
    """Whether `fun` is a compiled step."""
    return hasattr(type(fun), "__stateops_call__")


def run_atomically(bind: Callable[[], Call], commit: Callable[[Outcome], Any]) -> Any:
    """Makes the call `bind()`, and returns `commit` of its outcome.

    No signal handler runs between the donation and the end of `commit`, so none can lose the state
    or find it missing. Handlers do run while the step is traced and compiled.
    """

    def run(compiled_only: bool) -> Any:
        executor, args, kwargs, finish = bind()  # in here, since a handler may change the state
        outcome = (executor.run_compiled if compiled_only else executor.run)(args, kwargs)
        return commit(outcome if finish is None else finish(outcome))

    try:
        return uninterrupted(run, True)
    except NeedsCompile:
        pass
    executor, args, kwargs, _ = bind()
    undisguised(executor.compile, args, kwargs)
    return uninterrupted(run, False)

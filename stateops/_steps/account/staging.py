"""Running a function through its jaxpr, so that Python can't tell it from a direct call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from stateops._core import compat
from stateops._steps.account.references import References

Result = TypeVar("Result")


def staged(
    fun: Callable[..., Result],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    evaluate: Callable[[ClosedJaxpr], Sequence[jax.Array]],
    traced_for: str,
) -> Result:
    """Returns `fun(*args, **kwargs)`, with all its operations done by one call of `evaluate`.

    `fun` gets the arguments themselves, so the arrays that it reads are constants of the jaxpr.
    The outputs are the arrays that it has returned or stored, which are then put in their places.
    """
    outer = compat.current_trace()
    checks_leaks = jax.check_tracer_leaks.value
    roots: list[Any] = [None, args, kwargs, fun]  # the first will be the result
    searches: list[References] = []
    errors: list[Exception] = []

    def run() -> list[object]:
        inner = compat.current_trace()
        try:
            with compat.passing_for(outer, inner), jax.check_tracer_leaks(checks_leaks):
                roots[0] = fun(*args, **kwargs)
        except Exception as error:  # the caller may carry on with what `fun` has changed so far
            errors.append(error)
        searches.append(References(roots, functools.partial(_is_value_of, inner), _package(fun)))
        return searches[0].found

    compat.set_debug_info(run, jax.api_util.debug_info(traced_for, fun, (), {}))
    with jax.check_tracer_leaks(False):  # they outlive the trace only until the next line
        jaxpr = jax.make_jaxpr(run)()
    searches.pop().replace(evaluate(jaxpr))
    if errors:
        raise errors.pop()
    return roots[0]


def _is_value_of(trace: jax.core.Trace, x: object) -> bool:
    """Whether `x` is a tracer that can be returned. A `Ref` can't outlive its trace."""
    return compat.belongs_to(x, trace) and not isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _package(fun: Callable[..., object]) -> str:
    if isinstance(fun, functools.partial):
        fun = fun.func
    module = getattr(inspect.unwrap(fun), "__module__", "")
    return str(module).partition(".")[0]

"""`in_place`: the wrapper that runs a function so that its programs are rewritten."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stateops._core.interception import intercepting
from stateops._core.tracing import is_eager
from stateops._rewrite import primitive
from stateops._steps.account.staging import staged
from stateops._steps.jit import Stepping

Args = ParamSpec("Args")
Result = TypeVar("Result")

# JAX's errors say this of a tracer, such as one that is left in an installed library's globals.
_TRACED_FOR = "stateops.in_place (stateops.in_place_all rewrites a program without tracing it)"


def in_place(fun: Callable[Args, Result]) -> Callable[Args, Result]:
    """Transforms `fun` so that XLA can update its large buffers without copying them.

    It orders reads before writes, turns selects, masks and shifts into writes of rows, keeps sparse
    gradients sparse, and has the gradient of a loop save only the rows that it overwrites. What
    it can't improve it leaves as it is. It neither compiles nor donates: put `stateops.jit`, or
    `jax.jit` with donation, around it. Given a step of stateops, it returns a step like it.

    Args:
        fun: Any function. It runs once, on the caller's own arguments, and whatever it changes
            stays changed. An eager call rewrites each `jit`, loop and branch that it runs.

    Returns:
        A function with the signature of `fun` and the same results. Integers, booleans and values
        that are only moved keep their bits, and NaN and infinity are in the same places. Float
        arithmetic is the same operations on the same numbers: only the order of a sum, and the
        fusing of a multiply with an add, may differ, as between any two XLA programs. It never
        changes which updates are summed first in a narrow type, and never sums in a narrower one.

    Examples:
        >>> def remember(rows, i, row):
        ...     return jnp.where(row.any(), rows.at[i].set(row), rows), rows[i]
        >>> args = jnp.zeros((4096, 128)), jnp.arange(2), jnp.ones(128)
        >>> so.explain(remember, *args).ok, so.explain(so.in_place(remember), *args).ok
        (False, True)
    """
    if not callable(fun):
        raise TypeError(
            f"in_place takes a function, but got {type(fun).__name__}. Use in_place(fun)(*args)."
        )
    if isinstance(fun, Stepping):  # traced from outside, it would no longer donate
        return fun._transformed(in_place)

    # Not the attributes of a jitted `fun`: its `lower` and `trace` would skip the rewrites.
    @functools.wraps(fun, updated=())
    def transformed(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if not is_eager():
            return staged(fun, args, kwargs, primitive.call, _TRACED_FOR)
        # Single operations can't be done in place, but loops and jitted functions are compiled.
        with intercepting(edit=primitive.with_rewritten_body):
            return fun(*args, **kwargs)

    return transformed

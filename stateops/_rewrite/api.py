"""`in_place`: a call primitive whose body is rewritten when it is lowered.

By then every other transformation has run on the original program. So derivatives and `checkify`
see what the user wrote, the selects that an outer `vmap` adds are rewritten too, and the platform
is known.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from stateops._core import compat
from stateops._core.tracing import is_eager
from stateops._dispatch.target import Target, lowering_target, target_of
from stateops._rewrite.graph import BODIES
from stateops._rewrite.interpreter import rewrite
from stateops._rewrite.tracing import Traced
from stateops._steps.jit import Stepping

Args = ParamSpec("Args")
Result = TypeVar("Result")

in_place_p = compat.call_primitive("in_place")


def in_place(fun: Callable[Args, Result]) -> Callable[Args, Result]:
    """Transforms `fun` so that XLA can update its large buffers without copying them.

    It orders reads before writes, turns selects and masks into writes of rows, keeps layers in
    their stack, and keeps sparse gradients sparse, at any depth of calls, loops and branches. What
    it can't improve it leaves as it is. It neither compiles nor donates: put `stateops.jit`, or
    `jax.jit` with donation, around it. Given a step of stateops, it returns a step like it.

    Args:
        fun: A function that `jax.jit` could trace. Arguments and results that aren't JAX arrays
            pass through, and updates to Flax NNX Variables in its arguments are kept.

    Returns:
        A function with the signature of `fun` and equal results: `==`, with NaN in the same places.
        What is only moved keeps its bits.

    Examples:
        >>> def remember(rows, i, row):
        ...     return jnp.where(row.any(), rows.at[i].set(row), rows), rows[i]
        >>> args = jnp.zeros((4096, 128)), jnp.arange(2), jnp.ones(128)
        >>> so.explain(remember, *args).ok, so.explain(so.in_place(remember), *args).ok
        (False, True)
    """
    if not callable(fun):
        raise TypeError(f"in_place takes a function, but got {fun!r}. Use in_place(fun)(*args).")
    if isinstance(fun, Stepping):  # traced from outside, it would no longer donate
        return fun._transformed(in_place)

    # Not the attributes of a jitted `fun`: its `lower` and `trace` would skip the rewrites.
    @functools.wraps(fun, updated=())
    def transformed(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        traced = Traced(fun, args, kwargs)
        if traced.loses_updates:
            warnings.warn(
                f"in_place leaves {getattr(fun, '__name__', fun)} as it is, because it assigns to "
                "an argument that it doesn't return. Return the objects that it changes.",
                stacklevel=2,
            )
            return fun(*args, **kwargs)
        return traced.result(_call(traced.jaxpr, traced.arrays))

    return transformed


def _call(jaxpr: Any, arrays: list[Array]) -> list[Array]:
    if is_eager():
        # Single operations can't be done in place, but loops and jitted functions are compiled.
        target = target_of(*arrays)
        eqns = [eqn.replace(params=_with_rewritten_bodies(eqn, target)) for eqn in jaxpr.eqns]
        return jaxpr_as_fun(jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns)))(*arrays)
    jaxpr, consts = compat.separate_consts(jaxpr)
    params = in_place_p.get_bind_params({"call_jaxpr": jaxpr})
    results = in_place_p.bind(*consts, *arrays, **params)
    # An array that is returned as it came stays the same array, as it does without this call.
    given = dict(zip(jaxpr.jaxpr.invars, [*consts, *arrays], strict=True))
    outvars = jaxpr.jaxpr.outvars
    return [
        x if hasattr(v, "val") else given.get(v, x) for v, x in zip(outvars, results, strict=True)
    ]


def _with_rewritten_bodies(eqn: Any, target: Target) -> dict[str, Any]:
    params = dict(eqn.params)
    if eqn.primitive.name == "cond":
        params["branches"] = tuple(_rewritten(x, target) for x in params["branches"])
    elif eqn.primitive.name in ("jit", "scan", "while"):
        params |= {key: _rewritten(params[key], target) for key in BODIES[eqn.primitive.name]}
    return params


_cache: weakref.WeakKeyDictionary[Any, dict[Target, Any]] = weakref.WeakKeyDictionary()


def _rewritten(jaxpr: Any, target: Target) -> Any:
    """The same object for the same `jaxpr`, so that JAX compiles it once."""
    results = _cache.setdefault(jaxpr, {})
    if target not in results:
        new, _ = rewrite(jaxpr, target)
        results[target] = None if new is jaxpr else new  # or the entry would keep its key alive
    return results[target] or jaxpr


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call_jaxpr: Any, **_: Any) -> Any:
    platform, *others = ctx.platforms or ctx.module_context.platforms
    target = lowering_target("several platforms" if others else platform, ctx)
    jaxpr = _rewritten(call_jaxpr, target)
    return mlir.core_call_lowering(ctx, *operands, name="in_place", call_jaxpr=jaxpr)


mlir.register_lowering(in_place_p, _lower, cacheable=False)

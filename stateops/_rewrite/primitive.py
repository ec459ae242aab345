"""A call primitive whose body is rewritten when it is lowered, and its eager counterpart.

By then every other transformation has run on the original program. So derivatives and `checkify`
see what the user wrote, the selects that an outer `vmap` adds are rewritten too, and the platform
is known.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from stateops._core import compat
from stateops._core.interception import Params
from stateops._dispatch.target import Target, lowering_target, target_of
from stateops._rewrite.driver import rewrite

in_place_p = compat.call_primitive("in_place")

# The parameters that hold the body, for each primitive that is compiled when it is run eagerly.
_PROGRAMS = {"jit": ("jaxpr",), "scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


def call(jaxpr: Any) -> list[Array]:
    """Binds the primitive for a closed `jaxpr` that has only constants for inputs."""
    jaxpr, consts = compat.separate_consts(jaxpr)
    return in_place_p.bind(*consts, **in_place_p.get_bind_params({"call_jaxpr": jaxpr}))


def with_rewritten_bodies(
    primitive: Primitive, operands: Sequence[object], params: Params
) -> Params:
    """The parameters with which eager code should bind `primitive`, for `intercepting`."""
    if primitive.name != "cond" and primitive.name not in _PROGRAMS:
        return params
    target = target_of(*(x for x in operands if isinstance(x, jax.Array)))
    if primitive.name == "cond":
        return params | {"branches": tuple(_rewritten(x, target) for x in params["branches"])}
    return params | {key: _rewritten(params[key], target) for key in _PROGRAMS[primitive.name]}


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

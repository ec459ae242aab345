"""A call primitive whose body is rewritten when it is lowered, and its eager counterpart.

By then every other transformation has run on the original program. So derivatives and `checkify`
see what the user wrote, the selects that an outer `vmap` adds are rewritten too, and the platform
is known.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence

import jax
from jax import Array
from jax.extend.core import Jaxpr, subjaxprs
from jax.extend.mlir import ir
from jax.interpreters import mlir

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, nbytes
from stateops._core.interception import Params
from stateops._dispatch.target import Target, lowering_target, target_of
from stateops._rewrite.driver import rewrite

in_place_p = compat.call_primitive("in_place")


def call(jaxpr: Jaxpr) -> list[Array]:
    """Binds the primitive for a closed `jaxpr` that has only constants for inputs."""
    jaxpr, consts = compat.separate_consts(jaxpr)
    return in_place_p.bind(*consts, **in_place_p.get_bind_params({"call_jaxpr": jaxpr}))


def with_rewritten_body(operands: Sequence[object], params: Params) -> Params:
    """The parameters with which eager code should run a `jit`, for `intercepting`."""
    jaxpr = params["jaxpr"]
    rewrites = _rewrites_of(jaxpr)
    if not rewrites.may_apply:
        return params
    # Finding the target costs more than the rest of a call.
    placement = jax.sharding.get_abstract_mesh(), params["out_shardings"], shardings_of(operands)
    if placement not in rewrites.targets:
        rewrites.targets[placement] = target_of_jit(operands, params)
    rewritten = _rewritten(jaxpr, rewrites.targets[placement])
    return params if rewritten is jaxpr else params | {"jaxpr": rewritten}


def target_of_jit(operands: Sequence[object], params: Params) -> Target:
    """What a `jit` with these concrete operands is compiled for."""
    asked = [*params["in_shardings"], *params["out_shardings"]]
    placed = [
        jax.ShapeDtypeStruct((), bool, sharding=x.update(spec=jax.P()))
        for x in asked
        if isinstance(x, jax.NamedSharding)
    ]
    return target_of(*(x for x in operands if isinstance(x, Array)), *placed)


def has_large_values(jaxpr: Jaxpr, min_bytes: int = LARGE_BYTES) -> bool:
    """Whether `jaxpr` takes or makes, at any depth, an array that is worth not copying."""
    jaxpr = compat.open_jaxpr(jaxpr)
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    for var in (*jaxpr.constvars, *jaxpr.invars, *made):
        if hasattr(var.aval, "dtype") and nbytes(var.aval) >= min_bytes:
            return True
    return any(has_large_values(inner, min_bytes) for inner in subjaxprs(jaxpr))


def shardings_of(operands: Sequence[object]) -> frozenset[object]:
    """A key for where `operands` are."""
    return frozenset([getattr(x, "sharding", None) for x in operands])


@dataclasses.dataclass
class _Rewrites:
    """What is known of one jaxpr. It mustn't hold that jaxpr, which would then never be freed."""

    may_apply: bool
    targets: dict[Hashable, Target] = dataclasses.field(default_factory=dict)
    jaxprs: dict[Target, Jaxpr | None] = dataclasses.field(default_factory=dict)


_cache: weakref.WeakKeyDictionary[Jaxpr, _Rewrites] = weakref.WeakKeyDictionary()


def _rewrites_of(jaxpr: Jaxpr) -> _Rewrites:
    if (found := _cache.get(jaxpr)) is None:
        found = _cache[jaxpr] = _Rewrites(has_large_values(jaxpr))
    return found


def _rewritten(jaxpr: Jaxpr, target: Target) -> Jaxpr:
    """The same object for the same `jaxpr`, so that JAX compiles it once."""
    if (known := _cache.get(jaxpr)) is None:
        known = _cache[jaxpr] = _Rewrites(may_apply=True)
    if target not in known.jaxprs:
        new, _ = rewrite(jaxpr, target)
        known.jaxprs[target] = None if new is jaxpr else new
    return known.jaxprs[target] or jaxpr


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value, call_jaxpr: Jaxpr, **_: object
) -> Sequence[ir.Value]:
    platform, *others = ctx.platforms or ctx.module_context.platforms
    target = lowering_target("several platforms" if others else platform, ctx)
    jaxpr = _rewritten(call_jaxpr, target)
    return mlir.core_call_lowering(ctx, *operands, name="in_place", call_jaxpr=jaxpr)


mlir.register_lowering(in_place_p, _lower, cacheable=False)

"""Keeping our own use of out-of-range indices from `checkify`.

A scatter drops, and a gather clips or fills, an index that is out of range, and some operations
rely on that for valid input. `checkify.index_checks` reports every such index whatever the mode,
and fails with an error of its own on a scatter under `vmap`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import mlir

from stateops._core import compat
from stateops._core.tracing import is_eager
from stateops._core.types import Args, Result

_unchecked_p = compat.call_primitive("stateops_unchecked")
compat.skip_index_checks(_unchecked_p)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.Value, call_jaxpr: ClosedJaxpr, **_: object
) -> Sequence[mlir.Value]:
    return mlir.core_call_lowering(ctx, *operands, name="unchecked", call_jaxpr=call_jaxpr)


mlir.register_lowering(_unchecked_p, _lower, cacheable=False)


def unchecked_indices(fun: Callable[Args, Result]) -> Callable[Args, Result]:
    """`fun`, whose indices `checkify` doesn't check, nor those of its derivatives.

    `fun` returns a pytree of arrays. Check the user's indices before the call.
    """

    @functools.wraps(fun)
    def unchecked(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if is_eager():
            return fun(*args, **kwargs)
        closed, types = jax.make_jaxpr(lambda: fun(*args, **kwargs), return_shape=True)()
        jaxpr, operands = compat.separate_consts(closed)
        params = _unchecked_p.get_bind_params({"call_jaxpr": jaxpr})
        return jax.tree.unflatten(jax.tree.structure(types), _unchecked_p.bind(*operands, **params))

    return unchecked

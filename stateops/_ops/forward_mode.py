"""`forward_mode`, and the `custom_vjp` wrapper that it switches off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from stateops._core import compat
from stateops._core.types import PyTree, Result

# A user context is part of the key of every JAX cache, so no trace is reused across modes.
_forward = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Lets `jax.jvp` and `jax.jacfwd` through the operators, in this thread.

    JAX refuses forward-mode differentiation of a `custom_vjp`, so inside this context the operators
    leave that wrapper out. Values and gradients stay the same, but `tensor_remap` leaves the
    placement of cotangents to JAX.

    Examples:
        >>> with so.forward_mode():
        ...     print(jax.jacfwd(lambda x: so.assign(x, 2 * x))(1.0))
        2.0
    """
    with _forward(True):
        yield


def with_vjp(
    fun: Callable[..., Result],
    fwd: Callable[..., tuple[Result, PyTree]],
    bwd: Callable[..., tuple[PyTree, ...]],
    static: int = 0,
) -> Callable[..., Result]:
    """`fun` with a `custom_vjp`, except in forward mode. `static` arguments lead the rest."""
    wrapped = jax.custom_vjp(fun, nondiff_argnums=tuple(range(static)))
    wrapped.defvjp(fwd, bwd)

    @functools.wraps(fun)
    def call(*args: object) -> Result:
        if _forward.value:
            return fun(*args)
        return wrapped(*args[:static], *jax.tree.map(_guarded, args[static:]))

    return call


# JAX's own error for forward mode names only `custom_vjp`, which the user never wrote. So tangents
# first pass through a primitive that can be transposed, but raises our error if it is evaluated.


def _guarded(x: object) -> object:
    if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact):
        return _primal_p.bind(x)
    return x


def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "stateops differentiates its operators with custom_vjp, which has no forward mode. Call "
        "jax.jvp, jax.jacfwd or jax.linearize inside `with stateops.forward_mode():`."
    )


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    ad.primitive_transposes[primitive] = lambda cotangent, x: [cotangent]
    return primitive


_primal_p = _identity("stateops_guard")
_tangent_p = _identity("stateops_reverse_only")
_primal_p.def_impl(lambda x: x)
mlir.register_lowering(_primal_p, lambda ctx, x: [x])
compat.def_batching(_primal_p, lambda xs, axes: (_primal_p.bind(*xs), axes[0]))
# Differentiating removes the `custom_vjp` from the primal, and so the guard too.
ad.primitive_jvps[_primal_p] = lambda xs, tangents: (xs[0], _tangent_p.bind(*tangents))
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
compat.def_batching(_tangent_p, _refuse)  # as under `jacfwd`

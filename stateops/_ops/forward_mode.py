"""`forward_mode`, and the `custom_vjp` wrapper that it switches off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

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
    fun: Callable[..., Any], fwd: Callable[..., Any], bwd: Callable[..., Any], static: int = 0
) -> Callable[..., Any]:
    """`fun` with a `custom_vjp`, except in forward mode. `static` arguments lead the rest."""
    wrapped = jax.custom_vjp(fun, nondiff_argnums=tuple(range(static)))
    wrapped.defvjp(fwd, bwd)

    @functools.wraps(fun)
    def call(*args: Any) -> Any:
        if _forward.value:
            return fun(*args)
        leaves, tree = jax.tree.flatten(args[static:])
        return wrapped(*args[:static], *jax.tree.unflatten(tree, _reverse_only(*leaves)))

    return call


# JAX's own error for forward mode names only `custom_vjp`, which the user never wrote. So tangents
# first pass through a primitive that can be transposed, but raises our error if it is evaluated.


@jax.custom_jvp
def _reverse_only(*arrays: Array) -> tuple[Array, ...]:
    return arrays


def _guard_tangents(primals: Any, tangents: Any) -> Any:
    moving = [x for x in tangents if not isinstance(x, jax.custom_derivatives.SymbolicZero)]
    guarded = iter(_tangents_p.bind(*moving) if moving else ())
    return primals, tuple(next(guarded) if any(x is y for y in moving) else x for x in tangents)


def _refuse(*_: Any) -> Any:
    raise TypeError(
        "stateops differentiates its operators with custom_vjp, which has no forward mode. Call "
        "jax.jvp, jax.jacfwd or jax.linearize inside `with stateops.forward_mode():`."
    )


def _transpose(cotangents: Any, *tangents: Any) -> list[Any]:
    pairs = zip(cotangents, tangents, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


_reverse_only.defjvp(_guard_tangents, symbolic_zeros=True)
_tangents_p = Primitive("stateops_reverse_only")
_tangents_p.multiple_results = True
_tangents_p.def_impl(_refuse)
_tangents_p.def_abstract_eval(lambda *tangents: tangents)
mlir.register_lowering(_tangents_p, _refuse)
ad.primitive_transposes[_tangents_p] = _transpose
batching.primitive_batchers[_tangents_p] = _refuse  # as under `jacfwd`

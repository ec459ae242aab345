"""`forward_mode`, and the `custom_vjp` wrapper that it switches off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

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
        return fun(*args) if _forward.value else wrapped(*args)

    return call

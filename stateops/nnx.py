"""Flax NNX: attention with a ragged cache, and a function of modules as a step."""

import functools
from collections.abc import Callable
from typing import overload

from stateops._buffers.cache import Cache
from stateops._core.pickling import pickle_as
from stateops._core.types import PyTree
from stateops._flax.caches import CacheFunction, map_cache
from stateops._flax.import_nnx import nnx
from stateops._flax.module_step import ModuleStep
from stateops._flax.nnx_layer import CachedAttention
from stateops._steps.arguments import StepFunction

__all__ = ["CachedAttention", "as_step", "update_caches"]

pickle_as("stateops.nnx:CachedAttention", CachedAttention)


def update_caches(fun: CacheFunction, module: PyTree) -> None:
    """Sets each Variable of `module` that holds a cache to `fun(cache)`, as to reset them all.

    Where `nnx.vmap` has given a cache leading axes, `fun` is mapped over them.

    Examples:
        >>> layer = stateops.nnx.CachedAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        >>> layer.init_cache(slots=1, capacity=16)
        >>> _ = layer(jnp.ones((1, 3, 8)))
        >>> stateops.nnx.update_caches(lambda cache: cache.reset(), layer)
        >>> print(layer.kv.get_value().lengths)
        [0]
    """
    variables = [x for _, x in nnx.iter_graph(module, graph=True) if isinstance(x, nnx.Variable)]
    caches = [x for x in variables if isinstance(x.get_raw_value(), Cache)]
    values = [map_cache(fun, x.get_value()) for x in caches]  # all or none
    for variable, value in zip(caches, values, strict=True):
        variable.set_value(value)


@overload
def as_step(fun: StepFunction, /, **options: object) -> ModuleStep: ...
@overload
def as_step(**options: object) -> Callable[[StepFunction], ModuleStep]: ...
def as_step(fun: StepFunction | None = None, /, **options: object) -> Callable[..., object]:
    """Compiles `fun(*modules, *args) -> output` as `step(state, *args) -> (state, output)`.

    `state` is a module or a tuple of them, such as `(model, optimizer)`. A call donates the arrays
    of their Variables, puts the new ones in the same Variables, and returns the same modules.
    Shared Variables stay shared, and attributes set on the modules between calls are seen. Unlike
    under `nnx.jit`, `fun` may change nothing in them but the values of Variables. An array that
    you still hold, as in an `nnx.clone`, is copied first and stays valid.

    Args:
        fun: The function. Leave it out to get a decorator.
        **options: Those of `jax.jit`. Argument numbers count the whole state as number 0.

    Returns:
        The compiled step, with `lower` and `trace`.

    Examples:
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> norm, y = stateops.nnx.as_step(lambda norm, x: norm(x))(norm, jnp.ones((4, 1)))
        >>> print(norm.mean[...])
        [0.5]
    """
    if fun is None:
        return functools.partial(as_step, **options)
    return ModuleStep(fun, options)

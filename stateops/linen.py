"""Flax linen: attention with a ragged cache, buffers as variables, and `apply` as a step."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import errors
from flax.core import FrozenDict
from flax.core.scope import CollectionFilter, in_filter

from stateops._buffers.cache import Cache
from stateops._core.pickling import pickle_as
from stateops._core.types import PyTree, Tree
from stateops._flax.caches import CacheFunction, map_cache
from stateops._flax.linen_buffer import buffer
from stateops._flax.linen_layer import CachedAttention
from stateops._steps.jit import Step, jit

__all__ = ["CachedAttention", "as_step", "buffer", "map_caches"]

pickle_as("stateops.linen:CachedAttention", CachedAttention)


def map_caches(fun: CacheFunction, variables: Tree) -> Tree:
    """Returns `variables` with `fun(cache)` for each cache, to reset or truncate them all.

    Where `nn.scan` or `nn.vmap` has given a cache leading axes, `fun` is mapped over them.

    Examples:
        >>> x = jnp.ones((1, 3, 2, 4))
        >>> variables = {"cache": {"kv": so.KVCache.create(1, 8, 2, 4).append(x, x)}}
        >>> variables = stateops.linen.map_caches(lambda cache: cache.truncate(2), variables)
        >>> print(variables["cache"]["kv"].lengths)
        [2]
    """
    return jax.tree.map(
        lambda x: map_cache(fun, x), variables, is_leaf=lambda x: isinstance(x, Cache)
    )


def as_step(
    module: nn.Module,
    mutable: CollectionFilter,
    method: Callable[..., object] | str | None = None,
    **options: Any,
) -> Step[..., tuple[PyTree, PyTree]]:
    """Compiles `module.apply` as `step(state, variables, *args, **kwargs) -> (state, output)`.

    `state` holds the mutable collections, and is donated; `{}` has the first call create them.
    `variables` holds the others, such as `"params"`, and is left alone. The remaining arguments,
    `rngs` among them, go to `apply`.

    Args:
        module: The linen module.
        mutable: The collections that it may write, as for `apply`.
        method: The method to call, as for `apply`.
        **options: Those of `jax.jit`.

    Examples:
        >>> norm, x = nn.BatchNorm(use_running_average=False, momentum=0.5), jnp.ones((4, 1))
        >>> variables = norm.init(jax.random.key(0), x)
        >>> state = {"batch_stats": variables.pop("batch_stats")}
        >>> state, y = stateops.linen.as_step(norm, "batch_stats")(state, variables, x)
        >>> print(state["batch_stats"]["mean"])
        [0.5]
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"as_step needs an instance of a linen Module; got {module!r}.")

    def step(
        state: PyTree, variables: PyTree, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, PyTree]:
        _check_collections(state, variables, mutable)
        try:
            output, new = module.apply(
                {**variables, **state}, *args, method=method, mutable=mutable or [], **kwargs
            )
        except errors.ModifyScopeVariableError as error:
            error.add_note(
                f"This step has {mutable=}. Add the collection to as_step's `mutable`, and pass it "
                "in the state rather than among the variables. If it is there already, add it to "
                "the `variable_axes` of any nn.scan or nn.vmap around the module."
            )
            raise
        return _like(state, new), output

    step.__name__ = f"{type(module).__name__}.{getattr(method, '__name__', method or 'apply')}"
    return jit(step, state_outnums=0, **options)


def _like(old: PyTree, new: PyTree) -> PyTree:
    """`new` with the kinds of mapping that `old` has: `apply` turns a FrozenDict into a dict."""
    if not isinstance(old, dict | FrozenDict):
        return new
    return type(old)({key: _like(old.get(key), value) for key, value in new.items()})


def _check_collections(state: PyTree, variables: PyTree, mutable: CollectionFilter) -> None:
    for name, collections in (("state", state), ("variables", variables)):
        if not isinstance(collections, Mapping):
            raise TypeError(
                f"Call step(state, variables, *args), where {name} is a dict of collections, {{}} "
                f"if there are none; got a {type(collections).__name__}."
            )
    for name in state:
        if not in_filter(mutable, name):
            raise ValueError(
                f'The state has a collection "{name}", but {mutable=}. Pass it among the '
                "variables, the second argument, or add it to as_step's `mutable`."
            )
    for name in variables:
        if in_filter(mutable, name):
            raise ValueError(
                f'Collection "{name}" is mutable, so it belongs in the state and not among the '
                f'variables. Move it: state = {{"{name}": variables.pop("{name}")}}.'
            )

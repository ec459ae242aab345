"""Making the cache of a layer, and finding the caches of a model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from stateops._buffers.cache import Cache
from stateops._buffers.kv_cache import KVCache
from stateops._buffers.paged_cache import PagedKVCache
from stateops._core.indices import static_size

# It is given whichever kind of cache the model has, so its parameter may be annotated with either.
CacheFunction = Callable[[Any], Cache]


def create(
    slots: int,
    capacity: int,
    heads: int,
    head_dim: int,
    dtype: DTypeLike,
    /,
    *,
    pages: int | None = None,
    page_size: int | None = None,
    **options: Any,
) -> Cache:
    """A `KVCache` or, with either option for pages, a `PagedKVCache`."""
    if pages is None and page_size is None:
        return KVCache.create(slots, capacity, heads, head_dim, dtype, **options)
    if page_size is not None:
        options["page_size"] = page_size
    return PagedKVCache.create(slots, capacity, heads, head_dim, dtype, pages=pages, **options)


def window_for(window: object, capacity: int) -> int | None:
    """The window of a layer's new cache. It has none if that is traced, or exceeds the capacity."""
    if isinstance(window, int | np.integer) and 1 <= window <= static_size(capacity, "capacity", 1):
        return int(window)
    return None


def map_cache(fun: CacheFunction, x: object) -> object:
    """`fun(x)` if `x` is a cache, mapped over any leading axes that it has gained; else `x`."""
    if not isinstance(x, Cache):
        return x
    for _ in range(x.lengths.ndim - x._count_axes):
        fun = jax.vmap(fun)
    result = fun(x)
    if not isinstance(result, Cache):
        kind = type(x).__name__
        raise TypeError(f"fun must return the next {kind}; got a {type(result).__name__}.")
    return result

"""Making the cache of a layer, and finding the caches of a model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from stateops._buffers.cache import Cache
from stateops._buffers.kv_cache import KVCache
from stateops._buffers.paged_cache import PagedKVCache
from stateops._core.indices import static_size


def create(*sizes: Any, pages: Any = None, page_size: Any = None, **options: Any) -> Any:
    """A `KVCache` or, with either option for pages, a `PagedKVCache`."""
    paging = {k: v for k, v in {"pages": pages, "page_size": page_size}.items() if v is not None}
    kind: Any = PagedKVCache if paging else KVCache
    return kind.create(*sizes, **paging, **options)


def window_for(window: object, capacity: int) -> int | None:
    """The window of a layer's new cache. It has none if that is traced, or exceeds the capacity."""
    if isinstance(window, int | np.integer) and 1 <= window <= static_size(capacity, "capacity", 1):
        return int(window)
    return None


def map_cache(fun: Callable[[Any], Any], x: Any) -> Any:
    """`fun(x)` if `x` is a cache, mapped over any leading axes that it has gained; else `x`."""
    if not isinstance(x, Cache):
        return x
    for _ in range(x.lengths.ndim - (2 if x.layers else 1)):
        fun = jax.vmap(fun)
    if not isinstance(result := fun(x), Cache):
        kind = type(x).__name__
        raise TypeError(f"fun must return the next {kind}; got a {type(result).__name__}.")
    return result

"""What `CachedAttention` does between its projections, for linen and NNX alike."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import dot_product_attention
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from stateops._buffers.kv_cache import KVCache
from stateops._core.arrays import describe
from stateops._core.indices import bounded_integers, static_size
from stateops._core.tracing import broadcasting
from stateops._core.types import ArrayInput

Rotary = Callable[[Array, Array], Array]


def head_shapes(
    num_heads: int, num_kv_heads: int | None, qkv_features: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """`(heads, head_dim)` for the queries, and for the keys and values."""
    heads = static_size(num_heads, "num_heads", 1)
    kv_heads = heads if num_kv_heads is None else static_size(num_kv_heads, "num_kv_heads", 1)
    if static_size(qkv_features, "qkv_features", 1) % heads:
        raise ValueError(f"qkv_features is {qkv_features}; make it a multiple of {num_heads=}.")
    if heads % kv_heads:
        raise ValueError(f"num_heads is {heads}; make it a multiple of {num_kv_heads=}.")
    return (heads, qkv_features // heads), (kv_heads, qkv_features // heads)


def check_input(x: Array) -> None:
    """Refuses an input that isn't sequences of tokens."""
    if x.ndim < 2:
        raise ValueError(f"x is {describe(x)}, but it must be [batch..., length, features].")


def empty_cache(k: Array, capacity: int) -> KVCache:
    """A cache for keys like `k`, whose slots and heads are on the same explicit mesh axes."""
    k = k.reshape(math.prod(k.shape[:-3]), *k.shape[-3:])
    slots, _, heads, head_dim = k.shape
    like = jax.typeof(k).sharding
    sharding = like.update(spec=PartitionSpec(*tuple(like.spec)[::2])) if any(like.spec) else None
    return KVCache.create(slots, capacity, heads, head_dim, k.dtype, sharding=sharding)


def refuse_in_decode(mask: ArrayLike | None, positions: ArrayLike | None) -> None:
    """Refuses the options that the cache has no record of for earlier tokens."""
    if mask is not None or positions is not None:
        raise ValueError(
            f"{'positions' if mask is None else 'mask'} can't be used with decode=True, where the "
            "cache decides what a token sees and where it stands. Pad on the right, and pass the "
            "number of real tokens in each row as n."
        )


@broadcasting()
def uncached(
    q: Array,
    k: Array,
    v: Array,
    n: ArrayInput | None,
    rotary: Rotary | None,
    mask: ArrayLike | None,
    positions: ArrayLike | None,
) -> Array:
    """Causal attention among `[batch..., length, heads, head_dim]`. Padding gives zeros."""
    *batch, length, heads, _ = q.shape
    t = jnp.arange(length, dtype="int32")
    if rotary is not None:
        positions = t if positions is None else jnp.asarray(positions)
        positions = _broadcast(positions, "positions", (*batch, length))
        q, k = (_rotated(rotary, x, positions) for x in (q, k))
    elif positions is not None:
        raise ValueError("positions are only for the rotary hook, and this layer has none.")
    visible = t[:, None] >= t
    if mask is not None:
        mask = jnp.asarray(mask, bool)
        if mask.ndim not in (2, q.ndim):  # or a batch axis could be taken for the heads
            raise ValueError(
                f"mask is {describe(mask)}, but it must be [length, length] or "
                "[batch..., 1 or heads, length, length]."
            )
        visible &= _broadcast(mask, "mask", (*batch, heads, length, length))
    if n is not None:
        real = (t < _read_n(n, q)[..., None])[..., None, None]
        q, k, v = (jnp.where(real, x, 0) for x in (q, k, v))  # a weight of 0 doesn't stop a NaN
    if (group := heads // k.shape[-2]) > 1:
        k, v = (jnp.repeat(x, group, axis=-2) for x in (k, v))
    y = dot_product_attention(q, k, v, mask=visible)
    return y if n is None else jnp.where(real, y, 0)


@broadcasting()
def cached(
    cache: KVCache,
    q: Array,
    k: Array,
    v: Array,
    n: ArrayInput | None,
    rotary: Rotary | None,
    layer: ArrayLike | None = None,
) -> tuple[KVCache, Array]:
    """Appends to `cache`, whose slots are the batch axes flattened, and attends over it."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a stateops.KVCache; got a {type(cache).__name__}.")
    *batch, length, _, _ = q.shape
    needed = math.prod(batch), *k.shape[-2:]
    if (held := (cache.slots, cache.heads, cache.head_dim)) != needed:
        raise ValueError(
            f"The cache has (slots, heads, head_dim) = {held}, but this input and layer need "
            f"{needed}. Give every slot a row, with n = 0 for an idle one, or make a new cache."
        )
    n = _read_n(length if n is None else n, q).reshape(-1)
    if rotary is not None:
        start = _next_positions(cache, layer).reshape(*batch, 1)
        q, k = (_rotated(rotary, x, start + jnp.arange(length, dtype="int32")) for x in (q, k))
    k, v = (x.reshape(cache.slots, *x.shape[-3:]).astype(cache.dtype) for x in (k, v))
    cache = cache.append(k, v, n, layer=layer, mode="drop")
    y = cache.attend(q.reshape(cache.slots, *q.shape[-3:]), n, layer=layer)
    return cache, y.reshape(q.shape)


def _next_positions(cache: KVCache, layer: ArrayLike | None) -> Array:
    # A missing or needless `layer` is refused by the append that follows.
    if cache.layers is None:
        return cache.lengths
    return jnp.take(cache.lengths, 0 if layer is None else layer, axis=1, mode="clip")


def _read_n(n: ArrayInput, q: Array) -> Any:
    *batch, length, _, _ = q.shape
    n = bounded_integers(n, "n", tuple(batch), length, f"each row of x has {length} tokens")
    return jnp.broadcast_to(n, batch)


def _broadcast(x: Array, name: str, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(x, shape)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {describe(x)}, but it must broadcast to {shape}.") from None


def _rotated(rotary: Rotary, x: Array, positions: Array) -> Array:
    y = rotary(x, positions)
    if y.shape != x.shape:
        raise ValueError(f"rotary must keep the shape of {describe(x)}; it gave {describe(y)}.")
    return y.astype(x.dtype)  # sines in float32 would otherwise widen the whole attention


def map_cache(fun: Callable[[KVCache], KVCache], x: Any) -> Any:
    """`fun(x)` if `x` is a cache, mapped over any leading axes that it has gained; else `x`."""
    if not isinstance(x, KVCache):
        return x
    for _ in range(x.lengths.ndim - (2 if x.layers else 1)):
        fun = jax.vmap(fun)
    if not isinstance(result := fun(x), KVCache):
        raise TypeError(f"fun must return the next KVCache; got a {type(result).__name__}.")
    return result

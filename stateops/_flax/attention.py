"""What `CachedAttention` does between its projections, for linen and NNX alike."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stateops._buffers import reads
from stateops._buffers.cache import Cache, read_window
from stateops._buffers.kv_cache import KVCache
from stateops._buffers.packing import segment_ids, segment_positions
from stateops._core.arrays import describe
from stateops._core.indices import bounded_integers, static_size
from stateops._core.tracing import broadcasting
from stateops._core.types import ArrayInput
from stateops._flax.attention_fn import Function, hiding

Rotary = Callable[[Array, Array], Array]


class Layer(Protocol):
    """The options that both kinds of layer have."""

    rotary: Rotary | None
    window: int | None
    soft_cap: float | None


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The optional arrays of one call of a layer. The layers document them."""

    n: ArrayInput | None
    n_kv: ArrayInput | None
    mask: ArrayLike | None
    bias: ArrayLike | None
    sinks: ArrayLike | None
    positions: ArrayLike | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Arguments):
    """Those arrays, with the options of the layer."""

    rotary: Rotary | None
    causal: bool
    window: int | None
    soft_cap: float | None
    fn: Function
    needs_fn: str | None  # an option in use that only `fn` can serve

    @staticmethod
    def of(
        layer: Layer,
        given: Arguments,
        crosses: bool,
        decode: bool,
        causal: bool | None,
        fn: Function,
        needs: dict[str, bool],
    ) -> "Call":
        """A call of `layer`. It `crosses` if it has `inputs_k`."""
        if causal is None:
            causal = decode or not crosses
        if given.n_kv is not None and (not crosses or (decode and causal)):
            raise ValueError("n_kv is for the inputs_k of cross-attention. Here n counts the keys.")
        if not crosses:
            given = dataclasses.replace(given, n_kv=given.n)
        return Call(
            **vars(given),
            rotary=layer.rotary,
            causal=causal,
            window=layer.window,
            soft_cap=layer.soft_cap,
            fn=fn,
            needs_fn=next((name for name, is_used in needs.items() if is_used), None),
        )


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


def read_inputs(
    x: Any, n: Any, inputs_q: Any, inputs_k: Any, inputs_v: Any
) -> tuple[Array, Any, Array | None, Array | None]:
    """`x`, `n`, `inputs_k` and `inputs_v`, from a call in our form or in Flax's."""
    if (x is None) == (inputs_q is None):
        raise TypeError("Pass the input once: first, or as inputs_q.")
    if hasattr(n, "dtype") and n.ndim > 1 and jnp.issubdtype(n.dtype, jnp.floating):
        if inputs_k is not None:
            raise TypeError("The second argument holds floats, so it is inputs_k, given twice.")
        n, inputs_k = None, n
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k.")
    x, inputs_v = inputs_q if x is None else x, inputs_k if inputs_v is None else inputs_v
    for name, array in (("x", x), ("inputs_k", inputs_k), ("inputs_v", inputs_v)):
        if array is not None and array.ndim < 2:
            raise ValueError(
                f"{name} is {describe(array)}, but it must be [batch..., length, features]."
            )
    return x, n, inputs_k, inputs_v


def is_packed(q: Array, n: Any) -> bool:
    """Whether `q` is `[tokens, heads, head_dim]`, with a count in `n` for each slot."""
    return q.ndim == 3 and np.ndim(n) == 1


@broadcasting()
def uncached(call: Call, q: Array, k: Array, v: Array) -> Array:
    """Attention among `[batch..., length, heads, head_dim]`. Padding gives zeros."""
    _refuse_what_fn_lacks(call)
    (*batch, length, _, _), rows = q.shape, k.shape[-3]
    t, r = np.arange(length, dtype=np.int32), np.arange(rows, dtype=np.int32)
    if call.rotary is not None:
        at = t if call.positions is None else jnp.asarray(call.positions)
        q = _rotated(call.rotary, q, _broadcast(at, "positions", (*batch, length)))
        k = _rotated(call.rotary, k, jnp.broadcast_to(at if rows == length else r, k.shape[:-2]))
    elif call.positions is not None:
        raise ValueError("positions are only for the rotary hook, and this layer has none.")
    mask, bias = _read_logits(call, q, rows)
    if (window := read_window(call.window, call.causal)) is not None:
        mask = hiding(mask, jnp.subtract(t[:, None], r) < window, q, k)
    if call.n is not None:
        real = (t < _read_n(call.n, q)[..., None])[..., None, None]
        q = jnp.where(real, q, 0)
    if call.n_kv is not None:
        held = r < _read_n(call.n_kv, k, "n_kv")[..., None]
        k, v = (jnp.where(held[..., None, None], x, 0) for x in (k, v))  # 0 * NaN is NaN
        mask = hiding(mask, held[..., None, None, :], q, k)
    if call.soft_cap is None and call.sinks is None:
        y = call.fn(q, k, v, mask, bias, call.causal)
    else:
        if call.causal:
            mask = hiding(mask, jnp.tri(length, rows, dtype=bool), q, k)
        y = _through_a_cache(call, q, k, v, mask, bias)
    return y if call.n is None else jnp.where(real, y, 0)


def _refuse_what_fn_lacks(call: Call) -> None:
    if call.needs_fn and (call.soft_cap is not None or call.sinks is not None):
        raise ValueError(
            f"soft_cap and sinks can't be used with {call.needs_fn}, which needs Flax's attention "
            "function. That function has neither."
        )


def _through_a_cache(
    call: Call, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None
) -> Array:
    """Attention over the rows that `mask` shows, with the options that only a cache has."""
    batch = q.shape[:-3]
    lengths = np.full(math.prod(batch), k.shape[-3], np.int32)
    rows: Any = (*(_by_slot(x, batch).swapaxes(1, 2) for x in (k, v)), lengths, 0 * lengths)
    visible = None if mask is None else mask.astype(bool)
    logits = {"mask": _by_slot(visible, batch), "bias": _by_slot(bias, batch), "sinks": call.sinks}
    y = KVCache(*rows).attend(_by_slot(q, batch), causal=False, soft_cap=call.soft_cap, **logits)
    return y.reshape(*q.shape[:-1], -1)


@broadcasting()
def cached(
    call: Call, cache: Any, q: Array, k: Any, v: Any, layer: ArrayLike | None = None
) -> tuple[Any, Array]:
    """Stores `k` and `v`, if given, in a cache whose slots are the batch, and attends over it."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a KVCache or a PagedKVCache; got a {type(cache).__name__}.")
    _refuse_what_fn_lacks(call)
    if call.positions is not None:
        raise ValueError(
            "positions can't be used with decode=True, where the cache decides where a token "
            "stands. Pad on the right, and pass the number of real tokens in each row as n."
        )
    packed, batch = is_packed(q, call.n), q.shape[:-3]
    slots = np.size(call.n) if packed else math.prod(batch)  # type: ignore[arg-type]
    needed = slots, cache.heads if k is None else k.shape[-2], q.shape[-1]
    if (held := (cache.slots, cache.heads, cache.head_dim)) != needed:
        raise ValueError(
            f"The cache has (slots, heads, head_dim) = {held}, but this input and layer need "
            f"{needed}. Give every slot a row, with n = 0 for an idle one, or make a new cache."
        )
    if packed and (call.needs_fn or not call.causal):
        raise ValueError(f"Packed tokens can't be used with {call.needs_fn or 'causal=False'}.")
    n: Any = call.n if packed else _read_n(call.n, q).reshape(-1)
    if call.rotary is not None:
        at = _positions(call, cache, q, n, layer)
        q, k = (_rotated(call.rotary, x, at) for x in (q, k))

    def by_slot(x: Any) -> Any:
        return x if packed else _by_slot(x, batch)

    if k is not None:
        count = n if call.causal else _read_n(call.n_kv, k, "n_kv").reshape(-1)
        cache = cache if call.causal else _forget(cache, count > 0, layer)
        rows = (by_slot(_saturated(x, cache.dtype)) for x in (k, v))
        cache = cache.append(*rows, count, layer=layer, mode="drop")
    mask, bias = (call.mask, call.bias) if packed else _read_logits(call, q, cache.capacity)
    if call.needs_fn:
        return cache, _through_views(call, cache, q, n, layer, mask, bias)
    if mask is not None and not packed:
        mask = jnp.asarray(mask, bool)
    options = {name: getattr(call, name) for name in ("causal", "window", "soft_cap", "sinks")}
    y = cache.attend(by_slot(q), n, layer=layer, mask=by_slot(mask), bias=by_slot(bias), **options)
    # The caller may be a step of its own, after which another one resets slots.
    return reads.waiting(cache), y.reshape(*q.shape[:-1], -1)


def _through_views(
    call: Call, cache: Cache, q: Array, n: Array, layer: Any, mask: Any, bias: Any
) -> Array:
    """Attention by `call.fn`, which is given a copy of the whole cache."""
    (*batch, length, _, _), r = q.shape, jnp.arange(cache.capacity, dtype=np.int32)
    k, v, lengths, dropped = (
        _of_layer(cache, x, layer) for x in (cache.k, cache.v, cache.lengths, cache.dropped)
    )
    real = jnp.arange(length, dtype=np.int32) < n[:, None]
    visible, held = (r < lengths[:, None])[:, None, None], real & (dropped == 0)[:, None]
    window = cache._read_window(call.window, call.causal)
    if call.causal:
        visible = cache._mask(length, n, cache._read_layer(layer), window)
        held = visible[:, 0].any(-1)
    k, v, visible, real, held = (
        x.reshape(*batch, *x.shape[1:]) for x in (k, v, visible, real, held)
    )
    mask = hiding(mask, visible, q, k)
    y = call.fn(q, k.astype(q.dtype), v.astype(q.dtype), mask, bias, False)
    otherwise = jnp.where(real, np.nan, 0).astype(y.dtype)
    return jnp.where(held[..., None, None], y, otherwise[..., None, None])


def _positions(call: Call, cache: Cache, q: Array, n: Any, layer: Any) -> Array:
    if not call.causal:
        raise ValueError("rotary can't be used with a cached memory, which gives no position.")
    start, length = _of_layer(cache, cache.lengths, layer), q.shape[-3]
    if is_packed(q, call.n):
        slot = jnp.minimum(segment_ids(n, length), len(start) - 1)  # padding has no slot
        return start[slot] + segment_positions(n, length)
    return start.reshape(*q.shape[:-3], 1) + jnp.arange(length, dtype=np.int32)


def _of_layer(cache: Cache, x: Array, layer: Any) -> Array:
    # A missing or needless `layer` is refused by the cache's own methods.
    if cache.layers is None:
        return x
    return jnp.take(x, 0 if layer is None else layer, axis=1, mode="clip")


def _forget(cache: Cache, slots: Array, layer: Any) -> Cache:
    if cache.layers is None or layer is None:
        return cache.reset(slots)
    chosen = slots[:, None] & (np.arange(cache.layers, dtype=np.int32) == layer)
    return cache.truncate(jnp.where(chosen, 0, cache.lengths + cache.dropped))


def _saturated(x: Array, dtype: Any) -> Array:
    """`x` as `dtype`. A finite value that is too large becomes the largest, and not NaN."""
    if (most := float(jnp.finfo(dtype).max)) < float(jnp.finfo(x.dtype).max):
        x = jnp.where(jnp.isinf(x), x, jnp.clip(x, -most, most))
    return x.astype(dtype)


def _read_n(n: ArrayInput | None, x: Array, name: str = "n") -> Any:
    *batch, length, _, _ = x.shape
    why = f"each row has {length} tokens"
    n = bounded_integers(length if n is None else n, name, tuple(batch), length, why)
    return jnp.broadcast_to(n, batch)


def _read_logits(call: Call, q: Array, rows: int) -> tuple[Any, Any]:
    """The mask and the bias, checked against `[batch..., heads, length, rows]`."""
    *batch, length, heads, _ = q.shape

    def read(x: ArrayLike | None, name: str) -> Array | None:
        if x is None:
            return None
        if (x := jnp.asarray(x)).ndim not in (2, q.ndim):  # or a batch could pass for heads
            raise ValueError(
                f"{name} is {describe(x)}, but it must be [length, keys] or "
                "[batch..., 1 or heads, length, keys]. With decode=True, keys is the capacity."
            )
        _broadcast(x, name, (*batch, heads, length, rows))
        return x

    return read(call.mask, "mask"), read(call.bias, "bias")


def _by_slot(x: Any, batch: Any) -> Any:
    """`[batch..., a, b, c]`, or what broadcasts to it, with one axis for the batch."""
    if x is None:
        return None
    inner = (1, *x.shape)[-3:]
    return jnp.broadcast_to(x, (*batch, *inner)).reshape(math.prod(batch), *inner)


def _broadcast(x: Any, name: str, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(x, shape)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {describe(x)}, but it must broadcast to {shape}.") from None


def _rotated(rotary: Rotary, x: Array, positions: Array) -> Array:
    y = rotary(x, positions)
    if y.shape != x.shape:
        raise ValueError(f"rotary must keep the shape of {describe(x)}; it gave {describe(y)}.")
    return y.astype(x.dtype)  # sines in float32 would otherwise widen the whole attention

"""What `CachedAttention` does between its projections, for linen and NNX alike."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from stateops._buffers import reads
from stateops._buffers.cache import Cache, read_window
from stateops._buffers.kv_cache import KVCache
from stateops._buffers.packing import segment_ids, segment_positions
from stateops._core.arrays import describe
from stateops._core.checks import Indices
from stateops._core.indices import bounded_integers, static_size
from stateops._core.tracing import broadcasting
from stateops._core.types import ArrayInput, Shape
from stateops._flax.attention_fn import Function, hiding

Rotary = Callable[[Array, Array], Array]
SameCache = TypeVar("SameCache", bound=Cache)


class Layer(Protocol):
    """The options that both kinds of layer have."""

    rotary: Rotary | None
    window: int | None
    soft_cap: float | None


class Inputs(NamedTuple):
    """What a layer projects to queries, keys and values: `[batch..., length, features]`."""

    q: Array
    k: Array
    v: Array
    crosses: bool  # whether the call gave `inputs_k`


class NewRows(NamedTuple):
    """The keys and values of a call: `[batch..., length, heads, head_dim]`."""

    k: Array
    v: Array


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
    crosses: bool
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
            crosses=crosses,
            causal=causal,
            window=layer.window,
            soft_cap=layer.soft_cap,
            fn=fn,
            needs_fn=next((name for name, is_used in needs.items() if is_used), None),
        )

    @property
    def reads_memory(self) -> bool:
        """With a cache, whether the call only attends to a memory that is there already."""
        return not self.causal and not self.crosses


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
    head_dim = qkv_features // heads
    return (heads, head_dim), (kv_heads, head_dim)


def read_inputs(
    x: Array | None,
    n: ArrayInput | None,
    inputs_q: Array | None,
    inputs_k: Array | None,
    inputs_v: Array | None,
) -> tuple[Inputs, ArrayInput | None]:
    """The inputs and `n`, from a call in our form or in Flax's."""
    if x is None and inputs_q is not None:
        x = inputs_q
    elif x is None or inputs_q is not None:
        raise TypeError("Pass the input once: first, or as inputs_q.")
    if _is_features(n):
        if inputs_k is not None:
            raise TypeError("The second argument holds floats, so it is inputs_k, given twice.")
        inputs_k = n
        n = None
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k.")
    for name, array in (("x", x), ("inputs_k", inputs_k), ("inputs_v", inputs_v)):
        if array is not None and array.ndim < 2:
            raise ValueError(
                f"{name} is {describe(array)}, but it must be [batch..., length, features]."
            )
    if inputs_k is None:
        return Inputs(x, x, x, crosses=False), n
    if inputs_v is None:
        inputs_v = inputs_k
    return Inputs(x, inputs_k, inputs_v, crosses=True), n


def _is_features(x: object) -> TypeGuard[Array]:
    """Whether `x` is an array of floats such as a layer projects, and so holds no counts."""
    if not (hasattr(x, "dtype") and hasattr(x, "ndim")):
        return False
    return x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)


def packed_slots(q: Array, n: Any) -> int | None:
    """The number of slots, if `q` is `[tokens, heads, head_dim]` and `n` has a count for each."""
    if q.ndim == 3 and np.ndim(n) == 1:
        return len(n)
    return None


@broadcasting()
def uncached(call: Call, q: Array, k: Array, v: Array) -> Array:
    """Attention among `[batch..., length, heads, head_dim]`. Padding gives zeros."""
    _refuse_what_fn_lacks(call)
    *batch, length, _, _ = q.shape
    rows = k.shape[-3]
    token = np.arange(length, dtype=np.int32)
    row = np.arange(rows, dtype=np.int32)
    if call.rotary is not None:
        q_at = token if call.positions is None else jnp.asarray(call.positions)
        k_at = q_at if rows == length else row
        q = _rotated(call.rotary, q, _broadcast(q_at, "positions", (*batch, length)))
        k = _rotated(call.rotary, k, jnp.broadcast_to(k_at, k.shape[:-2]))
    elif call.positions is not None:
        raise ValueError("positions are only for the rotary hook, and this layer has none.")
    mask, bias = _read_logits(call, q, rows)
    window = read_window(call.window, call.causal)
    if window is not None:
        mask = hiding(mask, jnp.subtract(token[:, None], row) < window, q, k)
    if call.n is not None:
        real = (token < _read_n(call.n, q)[..., None])[..., None, None]
        q = jnp.where(real, q, 0)
    if call.n_kv is not None:
        held = row < _read_n(call.n_kv, k, "n_kv")[..., None]
        k, v = (jnp.where(held[..., None, None], x, 0) for x in (k, v))  # 0 * NaN is NaN
        mask = hiding(mask, held[..., None, None, :], q, k)
    if call.soft_cap is None and call.sinks is None:
        y = call.fn(q, k, v, mask, bias, call.causal)
    else:
        if call.causal:
            mask = hiding(mask, jnp.tri(length, rows, dtype=bool), q, k)
        y = _through_a_cache(call, q, k, v, mask, bias)
    if call.n is not None:
        y = jnp.where(real, y, 0)
    return y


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
    lengths: Indices = np.full(math.prod(batch), k.shape[-3], np.int32)
    stored_k, stored_v = (_by_slot(x, batch).swapaxes(1, 2) for x in (k, v))
    cache = KVCache(stored_k, stored_v, lengths, dropped=0 * lengths)
    if mask is not None:
        mask = mask.astype(bool)
    y = cache.attend(
        _by_slot(q, batch),
        causal=False,
        soft_cap=call.soft_cap,
        sinks=call.sinks,
        mask=_by_slot(mask, batch),
        bias=_by_slot(bias, batch),
    )
    return y.reshape(*q.shape[:-1], -1)


@broadcasting()
def cached(
    call: Call, cache: SameCache, q: Array, new: NewRows | None, layer: ArrayLike | None = None
) -> tuple[SameCache, Array]:
    """Stores any `new` rows in a cache whose slots are the batch, and attends over it."""
    _check_cache(call, cache, q, new)
    if packed_slots(q, call.n) is None:
        cache, y = _padded(call, cache, q, new, layer)
    else:
        cache, y = _packed(call, cache, q, new, layer)
    if call.needs_fn:
        return cache, y
    # The caller may be a step of its own, after which another one resets slots.
    return reads.waiting(cache), y.reshape(*q.shape[:-1], -1)


def _check_cache(call: Call, cache: Cache, q: Array, new: NewRows | None) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a KVCache or a PagedKVCache; got a {type(cache).__name__}.")
    _refuse_what_fn_lacks(call)
    if call.positions is not None:
        raise ValueError(
            "positions can't be used with decode=True, where the cache decides where a token "
            "stands. Pad on the right, and pass the number of real tokens in each row as n."
        )
    slots = packed_slots(q, call.n)
    if slots is None:
        slots = math.prod(q.shape[:-3])
    heads = cache.heads if new is None else new.k.shape[-2]
    needed = slots, heads, q.shape[-1]
    held = cache.slots, cache.heads, cache.head_dim
    if held != needed:
        raise ValueError(
            f"The cache has (slots, heads, head_dim) = {held}, but this input and layer need "
            f"{needed}. Give every slot a row, with n = 0 for an idle one, or make a new cache."
        )


def _packed(
    call: Call, cache: SameCache, q: Array, new: NewRows | None, layer: ArrayLike | None
) -> tuple[SameCache, Array]:
    """`cached` for `[tokens, heads, head_dim]`."""
    if call.needs_fn or not call.causal:
        raise ValueError(f"Packed tokens can't be used with {call.needs_fn or 'causal=False'}.")
    assert new is not None and call.n is not None
    k, v = new
    if call.rotary is not None:
        start = _of_layer(cache, cache.lengths, layer)
        slot = jnp.minimum(segment_ids(call.n, len(q)), len(start) - 1)  # padding has no slot
        positions = start[slot] + segment_positions(call.n, len(q))
        q, k = (_rotated(call.rotary, x, positions) for x in (q, k))
    k, v = (_saturated(x, cache.dtype) for x in (k, v))
    cache = cache.append(k, v, call.n, layer=layer, mode="drop")
    return cache, _attend(call, cache, q, call.n, layer, call.mask, call.bias)


def _padded(
    call: Call, cache: SameCache, q: Array, new: NewRows | None, layer: ArrayLike | None
) -> tuple[SameCache, Array]:
    """`cached` for `[batch..., length, heads, head_dim]`."""
    *batch, length, _, _ = q.shape
    n = _read_n(call.n, q).reshape(-1)
    if call.rotary is not None and not call.causal:
        raise ValueError("rotary can't be used with a cached memory, which gives no position.")
    if new is not None:
        k, v = new
        if call.rotary is not None:
            start = _of_layer(cache, cache.lengths, layer)
            positions = start.reshape(*batch, 1) + jnp.arange(length, dtype=np.int32)
            q, k = (_rotated(call.rotary, x, positions) for x in (q, k))
        count = n
        if not call.causal:  # a new memory replaces the old one
            count = _read_n(call.n_kv, k, "n_kv").reshape(-1)
            cache = _forget(cache, count > 0, layer)
        k, v = (_by_slot(_saturated(x, cache.dtype), batch) for x in (k, v))
        cache = cache.append(k, v, count, layer=layer, mode="drop")
    mask, bias = _read_logits(call, q, cache.capacity)
    if call.needs_fn:
        return cache, _through_views(call, cache, q, n, layer, mask, bias)
    if mask is not None:
        mask = jnp.asarray(mask, bool)
    q, mask, bias = _by_slot(q, batch), _by_slot(mask, batch), _by_slot(bias, batch)
    return cache, _attend(call, cache, q, n, layer, mask, bias)


def _attend(
    call: Call,
    cache: Cache,
    q: Array,
    n: ArrayInput,
    layer: ArrayLike | None,
    mask: ArrayLike | None,
    bias: ArrayLike | None,
) -> Array:
    return cache.attend(
        q,
        n,
        layer=layer,
        mask=mask,
        bias=bias,
        causal=call.causal,
        window=call.window,
        soft_cap=call.soft_cap,
        sinks=call.sinks,
    )


def _through_views(
    call: Call,
    cache: Cache,
    q: Array,
    n: Array,
    layer: ArrayLike | None,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    """Attention by `call.fn`, which is given a copy of the whole cache."""
    *batch, length, _, _ = q.shape
    row = jnp.arange(cache.capacity, dtype=np.int32)
    k, v, lengths, dropped = (
        _of_layer(cache, x, layer) for x in (cache.k, cache.v, cache.lengths, cache.dropped)
    )
    real = jnp.arange(length, dtype=np.int32) < n[:, None]
    window = cache._read_window(call.window, call.causal)
    if call.causal:
        visible = cache._mask(length, n, cache._read_layer(layer), window)
        held = visible[:, 0].any(-1)
    else:
        visible = (row < lengths[:, None])[:, None, None]
        held = real & (dropped == 0)[:, None]
    k, v, visible, real, held = (
        x.reshape(*batch, *x.shape[1:]) for x in (k, v, visible, real, held)
    )
    mask = hiding(mask, visible, q, k)
    y = call.fn(q, k.astype(q.dtype), v.astype(q.dtype), mask, bias, False)
    otherwise = jnp.where(real, np.nan, 0).astype(y.dtype)
    return jnp.where(held[..., None, None], y, otherwise[..., None, None])


def _of_layer(cache: Cache, x: Array, layer: ArrayLike | None) -> Array:
    # A missing or needless `layer` is refused by the cache's own methods.
    if cache.layers is None:
        return x
    return jnp.take(x, 0 if layer is None else layer, axis=1, mode="clip")


def _forget(cache: SameCache, slots: Array, layer: ArrayLike | None) -> SameCache:
    if cache.layers is None or layer is None:
        return cache.reset(slots)
    chosen = slots[:, None] & (np.arange(cache.layers, dtype=np.int32) == layer)
    return cache.truncate(jnp.where(chosen, 0, cache.lengths + cache.dropped))


def _saturated(x: Array, dtype: DTypeLike) -> Array:
    """`x` as `dtype`. A finite value that is too large becomes the largest, and not NaN."""
    most = float(jnp.finfo(dtype).max)
    if most < float(jnp.finfo(x.dtype).max):
        x = jnp.where(jnp.isinf(x), x, jnp.clip(x, -most, most))
    return x.astype(dtype)


def _read_n(n: ArrayInput | None, x: Array, name: str = "n") -> Array:
    *batch, length, _, _ = x.shape
    why = f"each row has {length} tokens"
    counts = bounded_integers(length if n is None else n, name, tuple(batch), length, why)
    return jnp.broadcast_to(counts, batch)


def _read_logits(call: Call, q: Array, rows: int) -> tuple[Array | None, Array | None]:
    """The mask and the bias, checked against `[batch..., heads, length, rows]`."""
    *batch, length, heads, _ = q.shape

    def read(x: ArrayLike | None, name: str) -> Array | None:
        if x is None:
            return None
        x = jnp.asarray(x)
        if x.ndim not in (2, q.ndim):  # or a batch could pass for heads
            raise ValueError(
                f"{name} is {describe(x)}, but it must be [length, keys] or "
                "[batch..., 1 or heads, length, keys]. With decode=True, keys is the capacity."
            )
        _broadcast(x, name, (*batch, heads, length, rows))
        return x

    return read(call.mask, "mask"), read(call.bias, "bias")


@overload
def _by_slot(x: Array, batch: Sequence[int]) -> Array: ...
@overload
def _by_slot(x: None, batch: Sequence[int]) -> None: ...
def _by_slot(x: Array | None, batch: Sequence[int]) -> Array | None:
    """`[batch..., a, b, c]`, or what broadcasts to it, with one axis for the batch."""
    if x is None:
        return None
    inner = (1, *x.shape)[-3:]
    return jnp.broadcast_to(x, (*batch, *inner)).reshape(math.prod(batch), *inner)


def _broadcast(x: Array | np.ndarray, name: str, shape: Shape) -> Array:
    try:
        return jnp.broadcast_to(x, shape)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {describe(x)}, but it must broadcast to {shape}.") from None


def _rotated(rotary: Rotary, x: Array, positions: Array) -> Array:
    y = rotary(x, positions)
    if y.shape != x.shape:
        raise ValueError(f"rotary must keep the shape of {describe(x)}; it gave {describe(y)}.")
    return y.astype(x.dtype)  # sines in float32 would otherwise widen the whole attention

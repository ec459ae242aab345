"""`CachedAttention` for linen."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import DotGeneralT, Dtype, Initializer, PrecisionLike
from jax import Array
from jax.typing import ArrayLike

from stateops._buffers.cache import Cache
from stateops._core.types import ArrayInput
from stateops._flax import attention, caches
from stateops._flax.attention import Inputs, NewRows, SameCache
from stateops._flax.attention_fn import LinenFunction
from stateops._flax.linen_buffer import buffer

Default = TypeVar("Default")
_Factory = Callable[..., Callable[..., Array]]


def _keyword(default: Default) -> Default:
    """A field that doesn't move `name` and `parent`, which can be given by position."""
    return dataclasses.field(default=default, kw_only=True)


class CachedAttention(nn.Module):
    """Attention with the options, parameters and results of `nn.MultiHeadDotProductAttention`.

    Unlike that layer's, its self-attention is causal by default. Its cache takes many tokens at
    once, a different number in each row, and gives NaN for a token that doesn't fit. The attributes
    that aren't listed here are Flax's own.

    Attributes:
        num_kv_heads: The number of key and value heads, a divisor of `num_heads`.
        rotary: `rotary(x, positions)`, applied to the queries and keys. `x` is
            `[batch..., length, heads, head_dim]` and `positions` is `[batch..., length]`.
        decode: Whether to keep keys and values, as the variable `"kv"` of collection `"cache"`.
        capacity: The most tokens for each row in a cache that the layer creates. `None` means the
            length of the input to `init`. A cache that it is given keeps its own.
        causal: Whether a token sees only itself and those before it. `None` means yes, except for
            cross-attention without `decode`. With `causal=False` and `decode`, the cache holds a
            memory: a call with `inputs_k` replaces it, and one without attends to it.
        window: As for `KVCache.create`: the cache forgets, and a row's tokens have no limit.
        soft_cap: As for `KVCache.attend`.
        value_dim: The size of a head of values. `None` means that of the keys.
        storage: As for `KVCache.create`.
        pages: Makes the cache a `PagedKVCache` with this many pages.
        page_size: The same, with this many rows in a page.

    Examples:
        >>> layer = stateops.linen.CachedAttention(num_heads=2, decode=True, capacity=16)
        >>> x = jnp.ones((1, 3, 8))
        >>> y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="cache")
        >>> print(y.shape, state["cache"]["kv"].lengths)
        (1, 3, 8) [3]
    """

    num_heads: int
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    qkv_features: int | None = None
    out_features: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = True
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros
    out_kernel_init: Initializer | None = None
    out_bias_init: Initializer | None = None
    rotary: attention.Rotary | None = None
    decode: bool = False
    capacity: int | None = None
    causal: bool | None = _keyword(None)
    window: int | None = _keyword(None)
    soft_cap: float | None = _keyword(None)
    value_dim: int | None = _keyword(None)
    storage: Dtype | None = _keyword(None)
    pages: int | None = _keyword(None)
    page_size: int | None = _keyword(None)
    broadcast_dropout: bool = _keyword(True)
    dropout_rate: float = _keyword(0.0)
    deterministic: bool | None = _keyword(None)
    precision: PrecisionLike = _keyword(None)
    attention_fn: Callable[..., Array] = _keyword(nn.dot_product_attention)
    normalize_qk: bool = _keyword(False)
    force_fp32_for_softmax: bool = _keyword(False)
    qkv_dot_general: DotGeneralT | None = _keyword(None)
    out_dot_general: DotGeneralT | None = _keyword(None)
    qkv_dot_general_cls: _Factory | None = _keyword(None)
    out_dot_general_cls: _Factory | None = _keyword(None)
    qk_attn_weights_einsum_cls: _Factory | None = _keyword(None)
    attn_weights_value_einsum_cls: _Factory | None = _keyword(None)

    @nn.compact
    def __call__(
        self,
        x: Array | None = None,
        n: ArrayInput | None = None,
        inputs_v: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        n_kv: ArrayInput | None = None,
        inputs_q: Array | None = None,
        inputs_k: Array | None = None,
        inputs_kv: None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
    ) -> Array:
        """Attends from each token of `x`, to the cached ones too.

        Args:
            x: `[batch..., length, features]`. With `decode` it may be packed, `[tokens, features]`.
            n: The number of real tokens in each row, or in all; the rest is padding, which attends
                to nothing. `None` means `length`. Floats here are `inputs_k`, as in Flax.
            inputs_v: As in Flax.
            mask: Hides more, as in Flax: `[batch..., 1 or heads, length, keys]`. With `decode`,
                `keys` is the capacity.
            positions: For `rotary`, in place of `0, 1, 2...`. Not with `decode`.
            bias: Is added to the scores, and is shaped as `mask` is.
            sinks: As for `KVCache.attend`.
            n_kv: The number of real tokens in each row of `inputs_k`. A row with none keeps the
                memory that its slot holds.
            inputs_q: Flax's name for `x`.
            inputs_k: As in Flax.
            inputs_kv: Is refused, since Flax has deprecated it.
            deterministic: As in Flax.
            dropout_rng: As in Flax.
            sow_weights: As in Flax.

        Returns:
            `[batch..., length, out_features]`.
        """
        if inputs_kv is not None:
            raise TypeError("Flax has deprecated inputs_kv. Pass that array as inputs_k.")
        inputs, n = attention.read_inputs(x, n, inputs_q, inputs_k, inputs_v)
        given = attention.Arguments(n, n_kv, mask, bias, sinks, positions)
        call = self._call(given, inputs, self.decode, deterministic, dropout_rng, sow_weights)
        q = self._queries(inputs)
        if not self.decode:
            k, v = self._new_rows(inputs)
            return self._out(attention.uncached(call, q, k, v), inputs)
        new = None if call.reads_memory else self._new_rows(inputs)
        cache = buffer(self, "cache", "kv", self._empty_cache, new, n)
        cache.value, y = attention.cached(call, cache.value, q, new)
        return self._out(y, inputs)

    @nn.compact
    def with_cache(
        self,
        cache: SameCache,
        x: Array,
        n: ArrayInput | None = None,
        *,
        layer: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        n_kv: ArrayInput | None = None,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        deterministic: bool | None = None,
    ) -> tuple[SameCache, Array]:
        """Decodes with a cache that the caller keeps, and returns `(cache, output)`.

        This is the copy-free form of a scan over layers: carry a stacked cache, and give the index
        of the `layer`. It ignores `decode` and the options for creating a cache.
        """
        inputs, n = attention.read_inputs(x, n, None, inputs_k, inputs_v)
        given = attention.Arguments(n, n_kv, mask, bias, sinks)
        call = self._call(given, inputs, True, deterministic)
        q = self._queries(inputs)
        new = None if call.reads_memory else self._new_rows(inputs)
        cache, y = attention.cached(call, cache, q, new, layer)
        return cache, self._out(y, inputs)

    @nn.nowrap
    def _call(
        self,
        given: attention.Arguments,
        inputs: Inputs,
        decode: bool,
        deterministic: bool | None,
        rng: Array | None = None,
        sow_weights: bool = False,
    ) -> attention.Call:
        drops = False
        if self.dropout_rate > 0:
            drops = not nn.merge_param("deterministic", self.deterministic, deterministic)
        if drops and rng is None:
            rng = self.make_rng("dropout")
        options: dict[str, object] = {
            "dropout_rate": self.dropout_rate,
            "broadcast_dropout": self.broadcast_dropout,
            "dtype": self.dtype,
            "precision": self.precision,
            "force_fp32_for_softmax": self.force_fp32_for_softmax,
            "deterministic": not drops,
            "dropout_rng": rng,
        }
        needs = {
            "attention_fn": self.attention_fn is not nn.dot_product_attention,
            "dropout": drops,
            "sow_weights": sow_weights,
        }
        for name in ("qk_attn_weights_einsum", "attn_weights_value_einsum"):
            make_einsum = getattr(self, f"{name}_cls")
            options[name] = None if make_einsum is None else make_einsum()
            needs[f"{name}_cls"] = options[name] is not None
        fn = LinenFunction(self.attention_fn, options, self if sow_weights else None)
        return attention.Call.of(self, given, inputs.crosses, decode, self.causal, fn, needs)

    @nn.nowrap
    def _head_shapes(self, inputs: Inputs) -> tuple[tuple[int, int], tuple[int, int]]:
        features = self.qkv_features or inputs.q.shape[-1]
        return attention.head_shapes(self.num_heads, self.num_kv_heads, features)

    @nn.nowrap
    def _queries(self, inputs: Inputs) -> Array:
        shape, _ = self._head_shapes(inputs)
        return self._normalized(self._projected(inputs.q, shape, "query"), "query_ln")

    @nn.nowrap
    def _new_rows(self, inputs: Inputs) -> NewRows:
        _, (heads, head_dim) = self._head_shapes(inputs)
        k = self._normalized(self._projected(inputs.k, (heads, head_dim), "key"), "key_ln")
        v = self._projected(inputs.v, (heads, self.value_dim or head_dim), "value")
        return NewRows(k, v)

    @nn.nowrap
    def _normalized(self, x: Array, name: str) -> Array:
        if not self.normalize_qk:
            return x
        norm = nn.LayerNorm(
            use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype, name=name
        )
        return norm(x)

    @nn.nowrap
    def _projected(self, x: Array, shape: tuple[int, int], name: str) -> Array:
        return self._dense(
            shape,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
            name=name,
        )(x)

    @nn.nowrap
    def _out(self, y: Array, inputs: Inputs) -> Array:
        return self._dense(
            self.out_features or inputs.q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
            name="out",
        )(y)

    @nn.nowrap
    def _dense(self, features: int | tuple[int, int], **options: Any) -> nn.DenseGeneral:
        return nn.DenseGeneral(
            features,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            use_bias=self.use_bias,
            precision=self.precision,
            **options,
        )

    @nn.nowrap
    def _empty_cache(self, new: NewRows | None, n: ArrayInput | None) -> Cache:
        """A cache for rows like `new`, whose slots and heads are on the same explicit mesh axes."""
        if new is None:
            raise ValueError("With causal=False the cache holds a memory. First pass inputs_k.")
        if self.capacity is None and not self.is_initializing():
            raise ValueError(
                "decode=True needs capacity, the most tokens to keep for each row, or a cache from "
                "init on an input of that length."
            )
        k = new.k.reshape(math.prod(new.k.shape[:-3]), *new.k.shape[-3:])
        batch, length, heads, head_dim = k.shape
        slots = attention.packed_slots(new.k, n)
        if slots is None:
            slots = batch
        capacity = length if self.capacity is None else self.capacity
        like = jax.typeof(k).sharding
        sharding = None
        if any(like.spec):
            slot_axes, _, head_axes, _ = like.spec
            sharding = like.update(spec=jax.P(slot_axes, head_axes))
        return caches.create(
            slots,
            capacity,
            heads,
            head_dim,
            k.dtype,
            value_dim=new.v.shape[-1],
            storage=self.storage,
            pages=self.pages,
            page_size=self.page_size,
            window=caches.window_for(self.window, capacity),
            sharding=sharding,
        )

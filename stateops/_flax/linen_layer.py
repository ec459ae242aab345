"""`CachedAttention` for linen."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array
from jax.typing import ArrayLike

from stateops._core.types import ArrayInput, Tree
from stateops._flax import attention, caches
from stateops._flax.attention_fn import LinenFunction
from stateops._flax.linen_buffer import buffer

_EINSUMS = ("qk_attn_weights_einsum", "attn_weights_value_einsum")


def _keyword(default: Any) -> Any:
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
    qkv_dot_general: Any = _keyword(None)
    out_dot_general: Any = _keyword(None)
    qkv_dot_general_cls: Any = _keyword(None)
    out_dot_general_cls: Any = _keyword(None)
    qk_attn_weights_einsum_cls: Any = _keyword(None)
    attn_weights_value_einsum_cls: Any = _keyword(None)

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
        x, n, inputs_k, inputs_v = attention.read_inputs(x, n, inputs_q, inputs_k, inputs_v)
        given = attention.Arguments(n, n_kv, mask, bias, sinks, positions)
        call = self._call(given, inputs_k, self.decode, deterministic, dropout_rng, sow_weights)
        q, k, v = self._project(x, inputs_k, inputs_v, self.decode and not call.causal)
        if not self.decode:
            return self._out(attention.uncached(call, q, k, v), x)
        cache = buffer(self, "cache", "kv", self._empty_cache, k, v, n)
        cache.value, y = attention.cached(call, cache.value, q, k, v)
        return self._out(y, x)

    @nn.compact
    def with_cache(
        self,
        cache: Tree,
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
    ) -> tuple[Tree, Array]:
        """Decodes with a cache that the caller keeps, and returns `(cache, output)`.

        This is the copy-free form of a scan over layers: carry a stacked cache, and give the index
        of the `layer`. It ignores `decode` and the options for creating a cache.
        """
        x, n, inputs_k, inputs_v = attention.read_inputs(x, n, None, inputs_k, inputs_v)
        given = attention.Arguments(n, n_kv, mask, bias, sinks)
        call = self._call(given, inputs_k, True, deterministic)
        q, k, v = self._project(x, inputs_k, inputs_v, not call.causal)
        cache, y = attention.cached(call, cache, q, k, v, layer)
        return cache, self._out(y, x)

    @nn.nowrap
    def _call(
        self,
        given: attention.Arguments,
        inputs_k: Array | None,
        decode: bool,
        deterministic: bool | None,
        rng: Array | None = None,
        sow_weights: bool = False,
    ) -> attention.Call:
        merge = functools.partial(nn.merge_param, "deterministic", self.deterministic)
        drops = self.dropout_rate > 0 and not merge(deterministic)
        names = "dropout_rate", "broadcast_dropout", "dtype", "precision", "force_fp32_for_softmax"
        options = {name: getattr(self, name) for name in names} | {"deterministic": not drops}
        options["dropout_rng"] = self.make_rng("dropout") if drops and rng is None else rng
        options |= {x: (cls := getattr(self, f"{x}_cls")) and cls() for x in _EINSUMS}
        needs = {"attention_fn": self.attention_fn is not nn.dot_product_attention}
        needs |= {"dropout": drops, "sow_weights": sow_weights}
        needs |= {f"{x}_cls": options[x] is not None for x in _EINSUMS}
        fn = LinenFunction(self.attention_fn, options, self if sow_weights else None)
        return attention.Call.of(self, given, inputs_k is not None, decode, self.causal, fn, needs)

    @nn.nowrap
    def _project(self, x: Array, inputs_k: Any, inputs_v: Any, memory: bool) -> tuple[Any, ...]:
        """The queries, keys and values. A `memory` that isn't given is in the cache already."""
        features = self.qkv_features or x.shape[-1]
        q_shape, kv = attention.head_shapes(self.num_heads, self.num_kv_heads, features)
        options = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}
        dense: Any = functools.partial(self._dense, "qkv", **options)

        def norm(x: Array, name: str) -> Array:
            dtypes: Any = {"dtype": self.dtype, "param_dtype": self.param_dtype}
            return nn.LayerNorm(use_bias=False, name=name, **dtypes)(x) if self.normalize_qk else x

        q = norm(dense(q_shape, name="query")(x), "query_ln")
        if memory and inputs_k is None:
            return q, None, None
        k = norm(dense(kv, name="key")(x if inputs_k is None else inputs_k), "key_ln")
        value = dense((kv[0], self.value_dim or kv[1]), name="value")
        return q, k, value(x if inputs_v is None else inputs_v)

    @nn.nowrap
    def _empty_cache(self, k: Array | None, v: Array, n: Any) -> Any:
        """A cache for keys like `k`, whose slots and heads are on the same explicit mesh axes."""
        if k is None:
            raise ValueError("With causal=False the cache holds a memory. First pass inputs_k.")
        if self.capacity is None and not self.is_initializing():
            raise ValueError(
                "decode=True needs capacity, the most tokens to keep for each row, or a cache from "
                "init on an input of that length."
            )
        packed = attention.is_packed(k, n)
        k = k.reshape(math.prod(k.shape[:-3]), *k.shape[-3:])
        (slots, length, *head), like = k.shape, jax.typeof(k).sharding
        sharding = like.update(spec=jax.P(*tuple(like.spec)[::2])) if any(like.spec) else None
        options = {name: getattr(self, name) for name in ("storage", "pages", "page_size")}
        capacity = length if self.capacity is None else self.capacity
        options["window"] = caches.window_for(self.window, capacity)
        sizes = len(n) if packed else slots, capacity, *head, k.dtype
        return caches.create(*sizes, value_dim=v.shape[-1], sharding=sharding, **options)

    @nn.nowrap
    def _out(self, y: Array, x: Array) -> Array:
        return self._dense(
            "out",
            self.out_features or x.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            name="out",
        )(y)

    @nn.nowrap
    def _dense(self, kind: str, features: Any, **options: Any) -> nn.DenseGeneral:
        options |= {x: getattr(self, x) for x in ("dtype", "param_dtype", "use_bias", "precision")}
        options |= {x: getattr(self, f"{kind}_{x}") for x in ("dot_general", "dot_general_cls")}
        return nn.DenseGeneral(features, **options)

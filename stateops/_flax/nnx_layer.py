"""`CachedAttention` for NNX."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from stateops._core.indices import static_size
from stateops._core.types import ArrayInput
from stateops._flax import attention, caches
from stateops._flax.attention import Inputs, NewRows, SameCache
from stateops._flax.attention_fn import Function, NnxFunction, WideSoftmax
from stateops._flax.import_nnx import nnx

_Sharding = NamedSharding | PartitionSpec


class CachedAttention(nnx.MultiHeadAttention):
    """Attention with the options, parameters and results of `nnx.MultiHeadAttention`.

    Unlike that layer's, its self-attention is causal by default. Its cache takes many tokens at
    once, a different number in each row, and gives NaN for a token that doesn't fit. Call
    `init_cache` before decoding.

    Args:
        num_heads: The number of query heads.
        in_features: The input's features.
        qkv_features: `num_heads` times the size of a head. `None` means `in_features`.
        out_features: The output's features. `None` means `in_features`.
        num_kv_heads: The number of key and value heads, a divisor of `num_heads`.
        in_kv_features: The features of `inputs_k` and `inputs_v`. `None` means `in_features`.
        dtype: The dtype of the computation and the cache. `None` infers it.
        param_dtype: The dtype of the parameters.
        use_bias: Whether the four projections have biases.
        kernel_init: The initializer of the kernels.
        bias_init: The initializer of the biases.
        out_kernel_init: The output projection's, if it differs.
        out_bias_init: The same for its bias.
        rotary: `rotary(x, positions)`, applied to the queries and keys. `x` is
            `[batch..., length, heads, head_dim]` and `positions` is `[batch..., length]`.
        decode: Whether to keep keys and values, in the `nnx.Cache` `kv`.
        capacity: The most tokens that the cache holds for each row, unless `init_cache` says.
        causal: As for `stateops.linen.CachedAttention`.
        window: As for `KVCache.create`: the cache forgets, and a row's tokens have no limit.
        soft_cap: As for `KVCache.attend`.
        value_dim: The size of a head of values. `None` means that of the keys.
        storage: As for `KVCache.create`.
        rngs: For the parameters and dropout.
        **options: The other options of `nnx.MultiHeadAttention`.

    Examples:
        >>> layer = stateops.nnx.CachedAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        >>> layer.init_cache(slots=1, capacity=16)
        >>> print(layer(jnp.ones((1, 3, 8))).shape, layer.kv.get_value().lengths)
        (1, 3, 8) [3]
    """

    # What a layer that was pickled in format 1 lacks.
    causal = window = soft_cap = storage = deterministic = precision = dtype = rngs = None
    dropout_rate = 0.0
    broadcast_dropout = True
    normalize_qk = False
    attention_fn = staticmethod(nnx.dot_product_attention)

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        kernel_init: Initializer = nnx.nn.linear.default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        out_kernel_init: Initializer | None = None,
        out_bias_init: Initializer | None = None,
        rotary: attention.Rotary | None = None,
        decode: bool = False,
        capacity: int | None = None,
        causal: bool | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        value_dim: int | None = None,
        storage: Dtype | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        features = qkv_features or in_features
        (heads, head_dim), _ = attention.head_shapes(num_heads, num_kv_heads, features)
        options.update(
            out_features=out_features,
            num_kv_heads=num_kv_heads,
            in_kv_features=in_kv_features,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            kernel_init=kernel_init,
            out_kernel_init=out_kernel_init,
            bias_init=bias_init,
            out_bias_init=out_bias_init,
            rngs=rngs,
        )
        super().__init__(num_heads, in_features, qkv_features, decode=decode, **options)
        if value_dim is not None and value_dim != head_dim:
            # Flax has one size for all heads, so these come from a layer that has the other.
            other = nnx.MultiHeadAttention(num_heads, in_features, heads * value_dim, **options)
            self.value = other.value
            self.out = other.out
        del self.cached_key, self.cached_value, self.cache_index
        self.rotary = rotary
        self.capacity = capacity
        self.causal = causal
        self.window = window
        self.soft_cap = soft_cap
        self.storage = storage
        self.kv: nnx.Cache[Any] | None = nnx.data(None)

    def init_cache(  # type: ignore[override]
        self,
        slots: int | Sequence[int] | None = None,
        capacity: int | Dtype | None = None,
        dtype: Dtype | None = None,
        **options: Any,
    ) -> None:
        """Gives the layer an empty cache. It also takes Flax's `(input_shape, dtype)`.

        Args:
            slots: The product of the input's batch axes.
            capacity: The most tokens to keep for each row. `None` means the layer's.
            dtype: The cache's. `None` means the layer's `dtype`, or else float32 or wider.
            **options: Those of `KVCache.create`. `pages` or `page_size` makes it a `PagedKVCache`.
        """
        shape = options.pop("input_shape", slots)
        if isinstance(shape, Sequence):  # Flax's form, whose second argument is the dtype
            if dtype is None:
                dtype = capacity
            slots = math.prod(shape[:-2])
            capacity = shape[-2]
        if capacity is None:
            capacity = self.capacity
        if capacity is None:
            raise ValueError("Give the layer or init_cache a capacity: the most tokens in a row.")
        slots = static_size(slots, "slots", 1)
        capacity = static_size(capacity, "capacity", 1)
        dtype = dtype or self.key.dtype or jnp.promote_types(self.key.param_dtype, jnp.float32)
        heads, head_dim = self.key.out_features
        options.setdefault("value_dim", self.value.out_features[1])
        options.setdefault("storage", self.storage)
        options.setdefault("window", caches.window_for(self.window, capacity))
        self.kv = nnx.Cache(caches.create(slots, capacity, heads, head_dim, dtype, **options))

    def set_view(  # type: ignore[override]
        self,
        decode: bool | None = None,
        batch_size: int | tuple[int, ...] | None = None,
        max_length: int | None = None,
        deterministic: bool | None = None,
    ) -> None:
        """Lets `nnx.view` switch every layer of a model, with the keywords of Flax's attention.

        Args:
            decode: Whether to use the cache.
            batch_size: Gives the view an empty cache of its own, for a batch of this shape.
            max_length: The capacity of that cache, in place of the layer's.
            deterministic: Whether to leave out dropout.
        """
        if batch_size is not None:
            shape = batch_size if isinstance(batch_size, tuple | list) else (batch_size,)
            self.init_cache(math.prod(shape), max_length)
        elif max_length is not None:
            raise ValueError("max_length is the capacity of a new cache. Pass batch_size too.")
        if decode is not None:
            self.decode = decode
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(  # type: ignore[override]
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
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: _Sharding | None = None,
        qkv_sharding: _Sharding | None = None,
        input_positions: Array | None = None,
    ) -> Array:
        """Attends from each token of `x`, to the cached ones too.

        It takes the arguments of `stateops.linen.CachedAttention`, and those of Flax's layer.
        Without `decode`, `is_causal` takes the place of the layer's `causal`.
        """
        inputs, n = attention.read_inputs(x, n, inputs_q, inputs_k, inputs_v)
        decode = bool(self.decode if decode is None else decode)
        has_flag = is_causal is not None
        causal = is_causal if has_flag and not decode else self.causal
        fn, needs = self._function(deterministic, rngs, sow_weights, input_positions, has_flag)
        given = attention.Arguments(n, n_kv, mask, bias, sinks, positions)
        call = attention.Call.of(self, given, inputs.crosses, decode, causal, fn, needs)
        q = self._projected("query", inputs.q, qkv_sharding)
        if not decode:
            k, v = self._new_rows(inputs, qkv_sharding)
            return self.out(attention.uncached(call, q, k, v), out_sharding=out_sharding)
        new = None if call.reads_memory else self._new_rows(inputs, qkv_sharding)
        if self.kv is None:
            raise ValueError(
                "decode=True needs a cache. Call init_cache(slots) on the layer, or make one for "
                "every layer with nnx.view(model, decode=True, batch_size=slots)."
            )
        cache, y = attention.cached(call, self.kv.get_value(), q, new)
        self.kv.set_value(cache)
        return self.out(y, out_sharding=out_sharding)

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
        of the `layer`. It ignores `decode` and the layer's own cache.
        """
        inputs, n = attention.read_inputs(x, n, None, inputs_k, inputs_v)
        fn, needs = self._function(deterministic)
        given = attention.Arguments(n, n_kv, mask, bias, sinks)
        call = attention.Call.of(self, given, inputs.crosses, True, self.causal, fn, needs)
        q = self._projected("query", inputs.q)
        new = None if call.reads_memory else self._new_rows(inputs)
        cache, y = attention.cached(call, cache, q, new, layer)
        return cache, self.out(y)

    def _function(
        self,
        deterministic: bool | None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        input_positions: Array | None = None,
        has_flag: bool = False,
    ) -> tuple[Function, dict[str, bool]]:
        """The attention function with its options, and those that nothing else can serve."""
        if deterministic is None:
            deterministic = self.deterministic
        if self.dropout_rate > 0 and deterministic is None:
            raise ValueError("dropout_rate needs deterministic, in the call or in the layer.")
        drops = self.dropout_rate > 0 and not deterministic
        needs = {
            "attention_fn": self.attention_fn is not nnx.dot_product_attention,
            "dropout": drops,
            "sow_weights": sow_weights,
            "input_positions": input_positions is not None,
        }
        if not any(needs.values()):
            return WideSoftmax(self.precision), needs
        if rngs is None:
            rngs = self.rngs
        elif isinstance(rngs, nnx.Rngs):
            rngs = rngs.dropout
        dropout_rng = None
        if drops:
            if rngs is None:
                raise ValueError("With keep_rngs=False, dropout needs rngs in the call.")
            dropout_rng = rngs()
        options = {
            "dropout_rate": self.dropout_rate,
            "broadcast_dropout": self.broadcast_dropout,
            "dtype": self.dtype,
            "precision": self.precision,
            "dropout_rng": dropout_rng,
            "deterministic": not drops,
            "module": self if sow_weights else None,
        }
        if input_positions is not None:
            options["input_positions"] = input_positions
        return NnxFunction(self.attention_fn, options, has_flag), needs

    def _new_rows(self, inputs: Inputs, sharding: _Sharding | None = None) -> NewRows:
        k = self._projected("key", inputs.k, sharding)
        v = self._projected("value", inputs.v, sharding)
        return NewRows(k, v)

    def _projected(self, name: str, x: Array, sharding: _Sharding | None = None) -> Array:
        linear = getattr(self, name)
        if x.shape[-1:] != linear.in_features:
            raise ValueError(
                f"The input of the {name} has {x.shape[-1]} features, but "
                f"{linear.in_features[0]} are needed."
            )
        y = linear(x, out_sharding=sharding)
        if self.normalize_qk and name != "value":
            return getattr(self, f"{name}_ln")(y)
        return y

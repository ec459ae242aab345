"""Flax NNX: attention with a ragged cache, and a function of modules as a step."""

import functools
import math
from collections.abc import Callable
from typing import Any, overload

import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from stateops._buffers.kv_cache import KVCache
from stateops._core.types import ArrayInput, PyTree
from stateops._flax import attention
from stateops._flax.import_nnx import nnx
from stateops._flax.module_step import ModuleStep

__all__ = ["CachedAttention", "as_step", "update_caches"]


class CachedAttention(nnx.Module):
    """Causal self-attention, with the parameters and results of `nnx.MultiHeadAttention`.

    Unlike that layer's, its cache takes many tokens at once, a different number in each row, and
    gives NaN for a token that doesn't fit. Call `init_cache` before decoding.

    Args:
        num_heads: The number of query heads.
        in_features: The input's features.
        qkv_features: `num_heads` times the size of a head. `None` means `in_features`.
        out_features: The output's features. `None` means `in_features`.
        num_kv_heads: The number of key and value heads, a divisor of `num_heads`.
        dtype: The dtype of the computation and the cache. `None` infers it.
        param_dtype: The dtype of the parameters.
        use_bias: Whether the four projections have biases.
        kernel_init: The initializer of the kernels.
        bias_init: The initializer of the biases.
        out_kernel_init: The output projection's, if it differs.
        out_bias_init: The same for its bias.
        rotary: `rotary(x, positions)`, applied to the queries and keys. `x` is
            `[batch..., length, heads, head_dim]` and `positions` is `[batch..., length]`.
        decode: Whether to keep keys and values, as the `KVCache` in the `nnx.Cache` `kv`.
        capacity: The most tokens that the cache holds for each row, unless `init_cache` says.
        rngs: For the parameters.

    Examples:
        >>> layer = stateops.nnx.CachedAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        >>> layer.init_cache(slots=1, capacity=16)
        >>> print(layer(jnp.ones((1, 3, 8))).shape, layer.kv.get_value().lengths)
        (1, 3, 8) [3]
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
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
        rngs: nnx.Rngs,
    ) -> None:
        q, kv = attention.head_shapes(num_heads, num_kv_heads, qkv_features or in_features)
        linear = functools.partial(
            nnx.LinearGeneral,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.query, self.key, self.value = (linear(in_features, x) for x in (q, kv, kv))
        self.out = linear(
            q,
            out_features or in_features,
            axis=(-2, -1),
            kernel_init=out_kernel_init or kernel_init,
            bias_init=out_bias_init or bias_init,
        )
        self.rotary, self.decode, self.capacity = rotary, decode, capacity
        self.kv: nnx.Cache[KVCache] | None = nnx.data(None)

    def init_cache(
        self, slots: int, capacity: int | None = None, dtype: Dtype | None = None, **options: Any
    ) -> None:
        """Gives the layer an empty cache for a batch of `slots` rows.

        Args:
            slots: The product of the input's batch axes.
            capacity: The most tokens to keep for each row. `None` means the layer's.
            dtype: The cache's. `None` means the layer's `dtype`, or else float32 or wider.
            **options: `sharding`, as for `KVCache.create`.
        """
        if capacity is None and (capacity := self.capacity) is None:
            raise ValueError("Give the layer or init_cache a capacity: the most tokens in a row.")
        dtype = dtype or self.key.dtype or jnp.promote_types(self.key.param_dtype, jnp.float32)
        heads, head_dim = self.key.out_features
        self.kv = nnx.Cache(KVCache.create(slots, capacity, heads, head_dim, dtype, **options))

    def set_view(
        self,
        decode: bool | None = None,
        batch_size: int | tuple[int, ...] | None = None,
        max_length: int | None = None,
    ) -> None:
        """Lets `nnx.view` switch every layer of a model, with the keywords of Flax's attention.

        Args:
            decode: Whether to use the cache.
            batch_size: Gives the view an empty cache of its own, for a batch of this shape.
            max_length: The capacity of that cache, in place of the layer's.
        """
        if batch_size is not None:
            shape = batch_size if isinstance(batch_size, tuple | list) else (batch_size,)
            self.init_cache(math.prod(shape), max_length)
        elif max_length is not None:
            raise ValueError("max_length is the capacity of a new cache. Pass batch_size too.")
        if decode is not None:
            self.decode = decode

    def __call__(
        self,
        x: Array,
        n: ArrayInput | None = None,
        *,
        mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> Array:
        """Attends from each token to itself and those before it, cached ones included.

        Args:
            x: `[batch..., length, in_features]`.
            n: The number of real tokens in each row, or in all; the rest is padding, which attends
                to nothing. `None` means `length`.
            mask: Hides more, as for Flax: `[batch..., 1 or heads, length, length]`. Not with
                `decode`.
            positions: For `rotary`, in place of `0, 1, 2...`. Not with `decode`.

        Returns:
            `[batch..., length, out_features]`.
        """
        if not self.decode:
            return self.out(attention.uncached(*self._project(x), n, self.rotary, mask, positions))
        attention.refuse_in_decode(mask, positions)
        if self.kv is None:
            raise ValueError(
                "decode=True needs a cache. Call init_cache(slots) on the layer, or make one for "
                "every layer with nnx.view(model, decode=True, batch_size=slots)."
            )
        cache, y = attention.cached(self.kv.get_value(), *self._project(x), n, self.rotary)
        self.kv.set_value(cache)
        return self.out(y)

    def with_cache(
        self,
        cache: KVCache,
        x: Array,
        n: ArrayInput | None = None,
        *,
        layer: ArrayLike | None = None,
    ) -> tuple[KVCache, Array]:
        """Decodes with a cache that the caller keeps, and returns `(cache, output)`.

        This is the copy-free form of a scan over layers: carry a stacked cache, and give the index
        of the `layer`. It ignores `decode` and the layer's own cache.
        """
        cache, y = attention.cached(cache, *self._project(x), n, self.rotary, layer)
        return cache, self.out(y)

    def _project(self, x: Array) -> tuple[Array, Array, Array]:
        attention.check_input(x)
        if x.shape[-1:] != self.query.in_features:
            raise ValueError(
                f"x has {x.shape[-1]} features, but {self.query.in_features[0]} are needed."
            )
        return self.query(x), self.key(x), self.value(x)


def update_caches(fun: Callable[[KVCache], KVCache], module: PyTree) -> None:
    """Sets each Variable of `module` that holds a `KVCache` to `fun(cache)`, as to reset them all.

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
    caches = [x for x in variables if isinstance(x.get_raw_value(), KVCache)]
    values = [attention.map_cache(fun, x.get_value()) for x in caches]  # all or none
    for variable, value in zip(caches, values, strict=True):
        variable.set_value(value)


@overload
def as_step(fun: Callable[..., Any], /, **options: Any) -> ModuleStep: ...
@overload
def as_step(**options: Any) -> Callable[[Callable[..., Any]], ModuleStep]: ...
def as_step(fun: Any = None, /, **options: Any) -> Any:
    """Compiles `fun(*modules, *args) -> output` as `step(state, *args) -> (state, output)`.

    `state` is a module or a tuple of them, such as `(model, optimizer)`. A call donates the arrays
    of their Variables, puts the new ones in the same Variables, and returns the same modules.
    Shared Variables stay shared, and attributes set on the modules between calls are seen. Unlike
    under `nnx.jit`, `fun` may change nothing in them but the values of Variables.

    Args:
        fun: The function. Leave it out to get a decorator.
        **options: Those of `stateops.jit`. Argument numbers count the whole state as number 0.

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

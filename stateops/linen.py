"""Flax linen: attention with a ragged cache, buffers as variables, and `apply` as a step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors
from flax.core import FrozenDict
from flax.core.scope import CollectionFilter, in_filter
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from stateops._buffers.kv_cache import KVCache
from stateops._core.types import ArrayInput, PyTree, Tree
from stateops._flax import attention
from stateops._steps.jit import Step, jit

__all__ = ["CachedAttention", "as_step", "buffer", "map_caches"]


class CachedAttention(nn.Module):
    """Causal self-attention, with the parameters and results of `nn.MultiHeadDotProductAttention`.

    Unlike that layer's, its cache takes many tokens at once, a different number in each row, and
    gives NaN for a token that doesn't fit.

    Attributes:
        num_heads: The number of query heads.
        dtype: The dtype of the computation and the cache. `None` infers it from the input and the
            parameters.
        param_dtype: The dtype of the parameters.
        qkv_features: `num_heads` times the size of a head. `None` means the input's features.
        out_features: The output's features. `None` means the input's.
        num_kv_heads: The number of key and value heads, a divisor of `num_heads`.
        use_bias: Whether the four projections have biases.
        kernel_init: The initializer of the kernels.
        bias_init: The initializer of the biases.
        out_kernel_init: The output projection's, if it differs.
        out_bias_init: The same for its bias.
        rotary: `rotary(x, positions)`, applied to the queries and keys. `x` is
            `[batch..., length, heads, head_dim]` and `positions` is `[batch..., length]`.
        decode: Whether to keep keys and values, as the `KVCache` `"kv"` of collection `"cache"`.
        capacity: The most tokens for each row in a cache that the layer creates. Needed with
            `decode`. A cache that it is given keeps its own.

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

    @nn.compact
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
            x: `[batch..., length, features]`.
            n: The number of real tokens in each row, or in all; the rest is padding, which attends
                to nothing. `None` means `length`.
            mask: Hides more, as for Flax: `[batch..., 1 or heads, length, length]`. Not with
                `decode`.
            positions: For `rotary`, in place of `0, 1, 2...`. Not with `decode`.

        Returns:
            `[batch..., length, out_features]`.
        """
        q, k, v = self._project(x)
        if not self.decode:
            return self._out(attention.uncached(q, k, v, n, self.rotary, mask, positions), x)
        attention.refuse_in_decode(mask, positions)
        if self.capacity is None:
            raise ValueError("decode=True needs capacity, the most tokens to keep for each row.")
        cache = buffer(self, "cache", "kv", attention.empty_cache, k, self.capacity)
        cache.value, y = attention.cached(cache.value, q, k, v, n, self.rotary)
        return self._out(y, x)

    @nn.compact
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
        of the `layer`. It ignores `decode` and `capacity`.
        """
        cache, y = attention.cached(cache, *self._project(x), n, self.rotary, layer)
        return cache, self._out(y, x)

    @nn.nowrap
    def _project(self, x: Array) -> tuple[Array, Array, Array]:
        attention.check_input(x)
        features = self.qkv_features or x.shape[-1]
        q, kv = attention.head_shapes(self.num_heads, self.num_kv_heads, features)
        dense = functools.partial(
            self._dense, kernel_init=self.kernel_init, bias_init=self.bias_init
        )
        return dense(q, name="query")(x), dense(kv, name="key")(x), dense(kv, name="value")(x)

    @nn.nowrap
    def _out(self, y: Array, x: Array) -> Array:
        return self._dense(
            self.out_features or x.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            name="out",
        )(y)

    @nn.nowrap
    def _dense(self, features: Any, **options: Any) -> nn.DenseGeneral:
        options |= {"dtype": self.dtype, "param_dtype": self.param_dtype}
        return nn.DenseGeneral(features, use_bias=self.use_bias, **options)


@dataclasses.dataclass
class _Scratch:
    """A variable whose writes aren't kept."""

    value: Any


@dataclasses.dataclass
class _Immutable:
    """A variable that refuses a write, and says how to allow it."""

    _value: Any
    _refusal: str

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, _: Any) -> None:
        raise ValueError(self._refusal)


def buffer(
    module: nn.Module,
    collection: str,
    name: str,
    create: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`module.variable`, except that `init` leaves it as created: a cache or a ring stays empty.

    Args:
        module: The module that owns the variable, usually `self`.
        collection: Its collection.
        name: Its name.
        create: Makes the first value from `*args` and `**kwargs`, as `KVCache.create` does.
        *args: For `create`.
        **kwargs: For `create`.

    Returns:
        An object with a `value` to read and assign. During `init`, only it sees what is assigned.

    Examples:
        >>> class Log(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         ring = stateops.linen.buffer(self, "log", "ring", so.RingBuffer.create, 8, x[0])
        ...         ring.value = ring.value.push(x)
        >>> print(Log().init(jax.random.key(0), jnp.ones(3))["log"]["ring"].size)
        0
    """
    is_mutable = module.is_mutable_collection(collection)
    refusal = (
        f'{type(module).__name__} can\'t write "{name}", because collection "{collection}" isn\'t '
        f'mutable. Add "{collection}" to `mutable`, and to the `variable_axes` of any nn.scan or '
        "nn.vmap around the module."
    )
    if not is_mutable and not module.has_variable(collection, name):
        raise ValueError(refusal)
    variable = module.variable(collection, name, lambda: create(*args, **kwargs))
    if module.is_initializing():
        return _Scratch(variable.value)
    return variable if is_mutable else _Immutable(variable.value, refusal)


def map_caches(fun: Callable[[KVCache], KVCache], variables: Tree) -> Tree:
    """Returns `variables` with `fun(cache)` for each `KVCache`, to reset or truncate them all.

    Where `nn.scan` or `nn.vmap` has given a cache leading axes, `fun` is mapped over them.

    Examples:
        >>> x = jnp.ones((1, 3, 2, 4))
        >>> variables = {"cache": {"kv": so.KVCache.create(1, 8, 2, 4).append(x, x)}}
        >>> variables = stateops.linen.map_caches(lambda cache: cache.truncate(2), variables)
        >>> print(variables["cache"]["kv"].lengths)
        [2]
    """
    return jax.tree.map(
        lambda x: attention.map_cache(fun, x), variables, is_leaf=lambda x: isinstance(x, KVCache)
    )


def as_step(
    module: nn.Module,
    mutable: CollectionFilter,
    method: Callable[..., Any] | str | None = None,
    **options: Any,
) -> Step[..., tuple[PyTree, Any]]:
    """Compiles `module.apply` as `step(state, variables, *args, **kwargs) -> (state, output)`.

    `state` holds the mutable collections, and is donated; `{}` has the first call create them.
    `variables` holds the others, such as `"params"`, and is left alone. The remaining arguments,
    `rngs` among them, go to `apply`.

    Args:
        module: The linen module.
        mutable: The collections that it may write, as for `apply`.
        method: The method to call, as for `apply`.
        **options: Those of `stateops.jit`.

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

    def step(state: PyTree, variables: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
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


def _like(old: PyTree, new: PyTree) -> Any:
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

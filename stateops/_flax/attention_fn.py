"""Calling a layer's `attention_fn` as Flax's own layer of that kind calls it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import PrecisionLike
from jax import Array


class Function(Protocol):
    """Attention among `[batch..., length, heads, head_dim]`, with a layer's options."""

    def __call__(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, causal: bool
    ) -> Array: ...


@dataclasses.dataclass(frozen=True)
class LinenFunction:
    """Linen gives a function only the options that its signature names, and no grouped heads."""

    fn: Callable[..., Array]
    options: Mapping[str, object]
    module: object | None  # the layer, if it sows the weights

    def __call__(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, causal: bool
    ) -> Array:
        if causal:
            mask = _causal(mask, q, k)
        takes = inspect.signature(self.fn).parameters
        options = {name: x for name, x in self.options.items() if name in takes}
        takes_any = any(x.kind is x.VAR_KEYWORD for x in takes.values())
        if "mask" in takes or (takes_any and mask is not None):
            options["mask"] = mask
        elif mask is not None:
            raise TypeError(
                "attention_fn has no `mask` parameter, but this call hides some keys from some "
                "queries. Add the parameter. If the function is causal by itself, give the layer "
                "causal=False and no mask."
            )
        if bias is not None:
            options["bias"] = bias
        if self.module is not None:
            options["module"] = self.module
        return self.fn(q, _ungrouped(k, q), _ungrouped(v, q), **options)


@dataclasses.dataclass(frozen=True)
class NnxFunction:
    """NNX gives a function every option, `is_causal` among them, and the heads as they are."""

    fn: Callable[..., Array]
    options: Mapping[str, object]
    # Whether the call said `is_causal`, as Flax's does. If the layer is causal unasked, the mask
    # says so too, since a function that was written for masks may ignore the flag.
    has_flag: bool

    def __call__(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, causal: bool
    ) -> Array:
        if causal and not self.has_flag:
            mask = _causal(mask, q, k)
        options = {**self.options, "mask": mask, "is_causal": causal}
        if bias is not None:
            options["bias"] = bias
        return self.fn(q, k, v, **options)


@dataclasses.dataclass(frozen=True)
class WideSoftmax:
    """What NNX's default function computes: scores and softmax in float32 or wider.

    That function itself takes no values of their own size, and on jax 0.10.2 it doesn't compile
    for a CPU in float16.
    """

    precision: PrecisionLike

    def __call__(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, causal: bool
    ) -> Array:
        if causal:
            mask = _causal(mask, q, k)
        k, v = _ungrouped(k, q), _ungrouped(v, q)
        wide = jnp.promote_types(q.dtype, np.float32)
        scores = jnp.einsum(
            "...qhd,...khd->...hqk", q, k, precision=self.precision, preferred_element_type=wide
        )
        scores *= q.shape[-1] ** -0.5
        if bias is not None:
            scores += bias.astype(wide)
        if mask is not None:
            scores = jnp.where(mask, scores, jnp.finfo(wide).min)
        weights = jax.nn.softmax(scores).astype(v.dtype)
        return jnp.einsum("...hqk,...khd->...qhd", weights, v, precision=self.precision)


def hiding(mask: Array | None, visible: Array | np.ndarray, q: Array, k: Array) -> Array:
    """`mask` without what isn't `visible`, as booleans `[batch..., 1 or heads, length, keys]`."""
    if mask is not None:
        visible = visible & mask.astype(bool)
    shape = *q.shape[:-3], 1, q.shape[-3], k.shape[-3]
    return jnp.broadcast_to(visible, jnp.broadcast_shapes(visible.shape, shape))


def _causal(mask: Array | None, q: Array, k: Array) -> Array:
    return hiding(mask, jnp.tri(q.shape[-3], k.shape[-3], dtype=bool), q, k)


def _ungrouped(rows: Array, q: Array) -> Array:
    """Keys or values with a head for each head of `q`."""
    group = q.shape[-2] // rows.shape[-2]
    return rows if group == 1 else jnp.repeat(rows, group, axis=-2)

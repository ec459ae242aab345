"""The byte-level transformer that tiny_lm.py trains, and sampling from it through its cache."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops.linen import CachedAttention, as_step


def rotate(x: Array, positions: Array) -> Array:
    """Rotary positions for `x` of shape [batch, length, heads, head_dim]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 300.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Model(nn.Module):
    width: int = 96
    layers: int = 2
    heads: int = 3
    context: int = 128
    decode: bool = False

    @nn.compact
    def __call__(
        self, tokens: Array, documents: Array | None = None, n: Array | None = None
    ) -> Array:
        """Logits. A byte sees only its own document or, when decoding, what its row was fed."""
        if self.is_mutable_collection("stats"):
            seen = self.variable("stats", "bytes_seen", jnp.zeros, 256, "int32")
            if not self.is_initializing():
                seen.value = seen.value.at[tokens].add(documents > 0)
        mask = None
        if documents is not None:
            mask = documents[:, None, :, None] == documents[:, None, None, :]
        x = nn.Embed(256, self.width)(tokens)
        for _ in range(self.layers):
            attention = CachedAttention(
                self.heads, use_bias=False, rotary=rotate, decode=self.decode, capacity=self.context
            )
            x += attention(nn.RMSNorm()(x), n, mask=mask)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(3 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(256)(nn.RMSNorm()(x))

    def next_logits(self, tokens: Array, n: Array) -> Array:
        """Feeds row i its first n[i] tokens, and returns the logits after the last of them."""
        return self(tokens, n=n)[jnp.arange(len(n)), n - 1]


def decode_step(model: Model) -> Any:
    """`step(cache, variables, tokens, n)`. Given `{}` for a cache, it creates one."""
    return as_step(model.clone(decode=True), mutable="cache", method="next_logits")


def generate(model: Model, params: Any, prompts: list[str], count: int) -> list[str]:
    """Continues all the prompts at once, by `count` bytes each."""
    encoded = [prompt.encode() for prompt in prompts]
    n = np.array([len(prompt) for prompt in encoded])
    if n.min() == 0 or n.max() + count > model.context:
        raise ValueError(f"Each prompt needs 1 to {model.context - count} bytes; got {n}.")
    tokens = np.array([list(prompt.ljust(n.max())) for prompt in encoded])
    step, cache, rng, sampled = decode_step(model), {}, np.random.default_rng(2), []
    for _ in range(count):
        cache, logits = step(cache, {"params": params}, tokens, n)
        scores = jax.device_get(logits) / 0.5 + rng.gumbel(size=logits.shape)
        tokens, n = scores.argmax(-1, keepdims=True), np.ones_like(n)
        sampled.append(tokens)
    rows = np.concatenate(sampled, axis=1).astype(np.uint8)
    return [row.tobytes().decode(errors="replace") for row in rows]

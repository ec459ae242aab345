"""Serves a queue of prompts with GPT-2, written in Flax with `CachedAttention`.

Install the `gpt2` extra to run it. The serving loop is in `serving.py`.
"""

import argparse
import json
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import serving
from jax import Array

import stateops as so
from stateops.linen import CachedAttention

PROMPTS = [
    "Hello",
    "Scientists have discovered that",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "1, 2, 3, 4, 5, 6,",
    "Thanks for reading, and see you all next week!",
    "Q: What is the best way to learn the piano?\nA:",
]


class GPT2(nn.Module):
    """The fields are those of Hugging Face's config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float
    eos_token_id: int

    @nn.nowrap
    def empty_cache(self, slots: int, capacity: int, pages: int | None = None) -> so.PagedKVCache:
        if not 0 < capacity <= self.n_positions:
            raise ValueError(f"capacity must be from 1 to {self.n_positions}; got {capacity}.")
        sizes = slots + 1, capacity, self.n_head, self.n_embd // self.n_head
        return so.PagedKVCache.create(*sizes, pages=pages, layers=self.n_layer)

    @so.jit(state_argnums=1, static_argnums=0)
    def step(self, cache: so.PagedKVCache, params: Any, *args: Array) -> Any:
        cache, logits = self.apply({"params": params}, cache, *args)
        return cache, logits.argmax(-1)

    @nn.compact
    def __call__(self, cache: so.PagedKVCache, tokens: Array, n: Array, last: Array) -> Any:
        def norm(name: str) -> nn.Module:
            return nn.LayerNorm(self.layer_norm_epsilon, use_fast_variance=False, name=name)

        embed = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        positions = cache.lengths[so.segment_ids(n, len(tokens)), 0]
        positions += so.segment_positions(n, len(tokens))
        positions = jnp.minimum(positions, self.n_positions - 1)  # padding may stand past the last
        x = embed(tokens) + nn.Embed(self.n_positions, self.n_embd, name="wpe")(positions)
        for i in range(self.n_layer):
            attention = CachedAttention(self.n_head, name=f"attn{i}")
            cache, y = attention.with_cache(cache, norm(f"ln_1{i}")(x), n, layer=i)
            x += y
            hidden = nn.Dense(4 * self.n_embd, name=f"c_fc{i}")(norm(f"ln_2{i}")(x))
            x += nn.Dense(self.n_embd, name=f"c_proj{i}")(nn.gelu(hidden))
        return cache, jnp.einsum("se,ve->sv", norm("ln_f")(x[last]), embed.embedding)


def convert(config: dict[str, Any], tensors: dict[str, Any]) -> tuple[GPT2, Any]:
    """The model and its parameters, from Hugging Face's configuration and weights."""
    serving.require(config, model_type="gpt2", activation_function="gelu_new", n_inner=None)
    serving.require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    serving.require(config, tie_word_embeddings=True)
    model = GPT2(
        **{name: config[name] for name in GPT2.__annotations__.keys() - {"name", "parent"}}
    )
    w = {name.removeprefix("transformer."): x for name, x in tensors.items()}

    def layer(name: str, weight: str = "kernel") -> dict[str, Any]:
        return {weight: w[f"{name}.weight"], "bias": w[f"{name}.bias"]}

    def heads(x: np.ndarray, part: int) -> np.ndarray:
        return x.reshape(*x.shape[:-1], 3, model.n_head, -1)[..., part, :, :]

    params = {name: {"embedding": w[f"{name}.weight"]} for name in ("wte", "wpe")}
    params["ln_f"] = layer("ln_f", "scale")
    for i in range(model.n_layer):
        qkv, out = layer(f"h.{i}.attn.c_attn"), layer(f"h.{i}.attn.c_proj")
        params[f"attn{i}"] = {
            name: {key: heads(x, part) for key, x in qkv.items()}
            for part, name in enumerate(("query", "key", "value"))
        } | {"out": out | {"kernel": out["kernel"].reshape(model.n_head, -1, model.n_embd)}}
        params |= {f"{name}{i}": layer(f"h.{i}.{name}", "scale") for name in ("ln_1", "ln_2")}
        params |= {f"{name}{i}": layer(f"h.{i}.mlp.{name}") for name in ("c_fc", "c_proj")}
    return model, jax.device_put(jax.tree.map(lambda x: x.astype(np.float32), params))


def load(name: str) -> tuple[GPT2, Any, Any]:
    """The model, parameters and tokenizer in the folder `name`, or else on the Hugging Face hub."""
    folder, weights, tokenizer = serving.load(name)
    return *convert(json.loads((folder / "config.json").read_bytes()), weights), tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most new tokens for a prompt")
    parser.add_argument("--slots", type=int, default=4, help="prompts served at once")
    parser.add_argument("--capacity", type=int, default=256, help="the most tokens in a slot")
    options = parser.parse_args()
    try:
        model, params, tokenizer = load(options.model)
        cache = model.empty_cache(options.slots, options.capacity)
        requests = [(tokenizer.encode(text).ids, options.tokens) for text in options.prompts]
        start, count = time.perf_counter(), 0
        for r in serving.serve(model, params, cache, requests):
            count += 1
            if r.done:
                print(f"[{options.prompts[r.number]}]{tokenizer.decode(r.generated).rstrip()}\n")
    except ImportError as error:
        parser.error(f"{error}. In the clone, run: pip install -e '.[gpt2]'")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, compilation included")


if __name__ == "__main__":
    main()

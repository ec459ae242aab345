"""Serves a queue of prompts with GPT-2, written in Flax with `CachedAttention`.

Install the `gpt2` extra to run it. The serving loop is in `serving.py`.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import serving
from jax import Array
from model_folder import ModelFolder, Weights, require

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
    """The sizes have the names that they have in Hugging Face's config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    n_inner: int
    layer_norm_epsilon: float
    stop_tokens: tuple[int, ...]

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
            hidden = nn.Dense(self.n_inner, name=f"c_fc{i}")(norm(f"ln_2{i}")(x))
            x += nn.Dense(self.n_embd, name=f"c_proj{i}")(nn.gelu(hidden))
        return cache, jnp.einsum("se,ve->sv", norm("ln_f")(x[last]), embed.embedding)


def describe(config: dict[str, Any], stop_tokens: tuple[int, ...]) -> GPT2:
    """The model that Hugging Face's configuration describes."""
    require(config, activation_function="gelu_new", tie_word_embeddings=True)
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    sizes = "vocab_size", "n_positions", "n_embd", "n_head", "n_layer", "layer_norm_epsilon"
    if config["n_embd"] % config["n_head"]:
        raise ValueError(f"n_head is {config['n_head']}, which must divide n_embd.")
    return GPT2(
        **{name: config[name] for name in sizes},
        n_inner=config["n_inner"] or 4 * config["n_embd"],
        stop_tokens=stop_tokens,
    )


def parameters(model: GPT2, weights: Weights) -> Any:
    """The parameters of `model`, as Flax arranges them."""
    width = model.n_embd

    def norm(name: str) -> dict[str, np.ndarray]:
        scale = weights.get(f"{name}.weight", width)
        return {"scale": scale, "bias": weights.get(f"{name}.bias", width)}

    def dense(name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        kernel = weights.get(f"{name}.weight", inputs, outputs)
        return {"kernel": kernel, "bias": weights.get(f"{name}.bias", outputs)}

    def heads(x: np.ndarray, part: int) -> np.ndarray:
        return x.reshape(*x.shape[:-1], 3, model.n_head, -1)[..., part, :, :]

    def attention(name: str) -> dict[str, Any]:
        qkv, out = dense(f"{name}.c_attn", width, 3 * width), dense(f"{name}.c_proj", width, width)
        params = {"out": out | {"kernel": out["kernel"].reshape(model.n_head, -1, width)}}
        for part, role in enumerate(("query", "key", "value")):
            params[role] = {key: heads(x, part) for key, x in qkv.items()}
        return params

    embedding, head = weights.embedding_and_head("wte.weight", (model.vocab_size, width), tied=True)
    if not np.array_equal(embedding, head):
        raise ValueError("This example needs lm_head.weight to equal wte.weight, and it doesn't.")
    params: dict[str, Any] = {
        "wte": {"embedding": embedding},
        "wpe": {"embedding": weights.get("wpe.weight", model.n_positions, width)},
        "ln_f": norm("ln_f"),
    }
    for i in range(model.n_layer):
        params[f"ln_1{i}"] = norm(f"h.{i}.ln_1")
        params[f"attn{i}"] = attention(f"h.{i}.attn")
        params[f"ln_2{i}"] = norm(f"h.{i}.ln_2")
        params[f"c_fc{i}"] = dense(f"h.{i}.mlp.c_fc", width, model.n_inner)
        params[f"c_proj{i}"] = dense(f"h.{i}.mlp.c_proj", model.n_inner, width)
    return jax.device_put(params)


def load(name: str) -> tuple[GPT2, Any, Callable[[str], list[int]], Callable[[list[int]], str]]:
    """The model, its parameters, and functions from text to tokens and back."""
    folder = ModelFolder(name)
    model = describe(folder.config("gpt2"), folder.stop_tokens())
    tokenizer = folder.tokenizer()
    params = parameters(model, Weights(folder.tensors(), "transformer."))
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    return model, params, tokenizer.encode, decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most new tokens for a prompt")
    parser.add_argument("--slots", type=int, default=4, help="prompts served at once")
    parser.add_argument("--capacity", type=int, default=256, help="the most tokens in a slot")
    options = parser.parse_args()
    try:
        model, params, encode, decode = load(options.model)
        cache = model.empty_cache(options.slots, options.capacity)
        requests = [(encode(text), options.tokens) for text in options.prompts]
        start, count = time.perf_counter(), 0
        for r in serving.serve(model, params, cache, requests):
            count += 1
            if r.done:
                print(f"[{options.prompts[r.number]}]{decode(r.generated).rstrip()}\n")
    except ImportError as error:
        parser.error(f"{error}. In the clone, run: pip install -e '.[gpt2]'")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, compilation included")


if __name__ == "__main__":
    main()

"""Answers one message, or a queue of them, with a Llama-style chat model on a paged cache.

Install the `chat` extra to run it. The serving loop is in `serving.py`.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import serving
from jax import Array
from model_folder import ModelFolder, Weights, require
from tqdm import tqdm

import stateops as so

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Llama:
    """The sizes have the names that they have in Hugging Face's config.json."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    stop_tokens: tuple[int, ...]

    def empty_cache(self, slots: int, capacity: int, pages: int | None = None) -> so.PagedKVCache:
        sizes = slots + 1, capacity, self.num_key_value_heads, self.head_dim
        return so.PagedKVCache.create(*sizes, pages=pages, layers=self.num_hidden_layers)

    def step(
        self, cache: so.PagedKVCache, params: Any, tokens: Array, n: Array, last: Array
    ) -> Any:
        # One layer is compiled, and called for each. A `scan` would copy each layer's weights.
        x = embed(params["embedding"], tokens)
        for i, weights in enumerate(params["layers"]):
            cache, x = layer(cache, self, weights, i, x, n)
        return cache, likeliest(self, params["norm"], params["head"], x, last)

    def norm(self, x: Array, weight: Array) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.rms_norm_eps) * weight

    def rotate(self, x: Array, positions: Array) -> Array:
        frequencies = self.rope_theta ** -(jnp.arange(0, self.head_dim, 2) / self.head_dim)
        angles, (a, b) = positions[:, None, None] * frequencies, jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@jax.jit
def embed(embedding: Array, tokens: Array) -> Array:
    return embedding[tokens]


@so.jit(static_argnums=1)
def layer(cache: so.PagedKVCache, model: Llama, w: Any, i: int, x: Array, n: Array) -> Any:
    count, heads = len(x), model.num_attention_heads
    positions = cache.lengths[so.segment_ids(n, count), i] + so.segment_positions(n, count)
    qkv = (model.norm(x, w["norm_1"]) @ w["qkv"]).reshape(count, -1, model.head_dim)
    q, k, v = jnp.split(qkv, [heads, heads + model.num_key_value_heads], 1)
    cache = cache.append(model.rotate(k, positions), v, n, layer=i)
    x += cache.attend(model.rotate(q, positions), n, layer=i).reshape(count, -1) @ w["out"]
    gate, up = jnp.split(model.norm(x, w["norm_2"]) @ w["gate_up"], 2, -1)
    return cache, x + (jax.nn.silu(gate) * up) @ w["down"]


@jax.jit(static_argnums=0)
def likeliest(model: Llama, norm: Array, head: Array, x: Array, last: Array) -> Array:
    return (model.norm(x[last], norm) @ head).argmax(-1)


def describe(config: dict[str, Any], stop_tokens: tuple[int, ...]) -> Llama:
    """The model that Hugging Face's configuration describes."""
    rope = config["rope_parameters"]
    require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
    require(rope, rope_type="default", partial_rotary_factor=1)
    values = config | {"rope_theta": float(rope["rope_theta"]), "stop_tokens": stop_tokens}
    return Llama(**{field.name: values[field.name] for field in dataclasses.fields(Llama)})


def parameters(model: Llama, weights: Weights, tied: bool) -> Any:
    """The parameters of `model`. With `tied`, a checkpoint may leave out the head."""
    width = model.hidden_size
    q_width = model.num_attention_heads * model.head_dim
    kv_width = model.num_key_value_heads * model.head_dim

    def of_layer(i: int) -> dict[str, np.ndarray]:
        def matrix(name: str, outputs: int | None, inputs: int) -> np.ndarray:
            return weights.get(f"layers.{i}.{name}_proj.weight", outputs, inputs).T

        q = matrix("self_attn.q", q_width, width)
        k = matrix("self_attn.k", kv_width, width)
        v = matrix("self_attn.v", kv_width, width)
        gate = matrix("mlp.gate", None, width)
        hidden = gate.shape[1]
        return {
            "norm_1": weights.get(f"layers.{i}.input_layernorm.weight", width),
            "qkv": np.concatenate([q, k, v], 1),
            "out": matrix("self_attn.o", width, q_width),
            "norm_2": weights.get(f"layers.{i}.post_attention_layernorm.weight", width),
            "gate_up": np.concatenate([gate, matrix("mlp.up", hidden, width)], 1),
            "down": matrix("mlp.down", width, hidden),
        }

    embedding, head = weights.embedding_and_head(
        "embed_tokens.weight", (model.vocab_size, width), tied
    )
    params = {
        "embedding": embedding,
        "layers": [of_layer(i) for i in range(model.num_hidden_layers)],
        "norm": weights.get("norm.weight", width),
        "head": head.T,
    }
    return jax.device_put(params)


def load(name: str) -> tuple[Llama, Any, Callable[..., list[int]], Callable[[list[int]], str]]:
    """The model, its parameters, and functions from a message to tokens and from tokens to text."""
    folder = ModelFolder(name)
    config = folder.config("llama")
    model = describe(config, folder.stop_tokens())
    tokenizer = folder.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template. Use a model that is tuned for chat.")
    params = parameters(model, Weights(folder.tensors(), "model."), config["tie_word_embeddings"])

    def encode(message: str, system: str | None = None) -> list[int]:
        turns = [{"role": "user", "content": message}]
        if system:
            turns.insert(0, {"role": "system", "content": system})
        with folder.reading("the chat template"):
            return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    return model, params, encode, functools.partial(tokenizer.decode, skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument("--system", help="a system prompt, which all the chats share")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens in an answer")
    parser.add_argument("--slots", type=int, default=16, help="chats served at once")
    parser.add_argument("--capacity", type=int, default=2048, help="the most tokens in a chat")
    parser.add_argument("--pages", type=int, default=256, help="pages of 16 tokens, for all chats")
    options = parser.parse_args()
    messages, shown = options.messages, 0
    try:
        model, params, encode, decode = load(options.model)
        cache = model.empty_cache(options.slots, options.capacity, options.pages)
        requests = [(encode(message, options.system), options.tokens) for message in messages]
        with tqdm(total=len(messages), unit="chat", disable=len(messages) == 1) as progress:
            for r in serving.serve(model, params, cache, requests):
                if len(messages) == 1:  # a character that spans tokens waits for its last one
                    text = decode(r.generated).rstrip("\ufffd")
                    print(text[shown:], end="\n" * r.done, flush=True)
                    shown = len(text)
                elif r.done:
                    progress.write(f"> {messages[r.number]}\n{decode(r.generated)}\n")
                    progress.update()
    except ImportError as error:
        sys.exit(f"{error}. In the clone, run: pip install -e '.[chat]'")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

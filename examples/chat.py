"""Answers one message, or a queue of them, with a Llama-style chat model on a paged cache.

Install the `chat` extra to run it. The serving loop is in `serving.py`.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import serving
from jax import Array
from tqdm import tqdm

import stateops as so

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Llama:
    """The fields are those of Hugging Face's config.json."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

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


def convert(config: dict[str, Any], w: dict[str, np.ndarray]) -> tuple[Llama, Any]:
    """The model and its parameters, from Hugging Face's configuration and weights."""
    serving.require(config, model_type="llama", hidden_act="silu", rope_scaling=None)
    serving.require(config, attention_bias=False, mlp_bias=False, rope_interleaved=False)
    model = Llama(**{field.name: config[field.name] for field in dataclasses.fields(Llama)})

    def weights(at: str) -> dict[str, np.ndarray]:
        def joined(*names: str) -> np.ndarray:
            return np.concatenate([w[f"{at}.{name}_proj.weight"] for name in names]).T

        return {
            "norm_1": w[f"{at}.input_layernorm.weight"],
            "qkv": joined("self_attn.q", "self_attn.k", "self_attn.v"),
            "out": joined("self_attn.o"),
            "norm_2": w[f"{at}.post_attention_layernorm.weight"],
            "gate_up": joined("mlp.gate", "mlp.up"),
            "down": joined("mlp.down"),
        }

    embedding = w["model.embed_tokens.weight"]
    params: dict[str, Any] = {"embedding": embedding, "head": w.get("lm_head.weight", embedding).T}
    params["layers"] = [weights(f"model.layers.{i}") for i in range(model.num_hidden_layers)]
    return model, jax.device_put(params | {"norm": w["model.norm.weight"]})


def load(name: str) -> tuple[Llama, Any, Callable[..., list[int]], Callable[[list[int]], str]]:
    """The model, its parameters, and functions from a message to tokens and from tokens to text."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    folder, weights, tokenizer = serving.load(name, "tokenizer_config.json")
    config, chat = (
        json.loads((folder / f"{x}config.json").read_bytes()) for x in ("", "tokenizer_")
    )
    if "chat_template" not in chat:
        raise ValueError(f"{name} has no chat_template in its tokenizer_config.json.")
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(chat["chat_template"])

    def encode(message: str, system: str | None = None) -> list[int]:
        turns = [("system", system)] * bool(system) + [("user", message)]
        messages = [{"role": role, "content": content} for role, content in turns]
        text = template.render(chat, messages=messages, add_generation_prompt=True)
        return tokenizer.encode(text, add_special_tokens=False).ids

    return *convert(config, weights), encode, tokenizer.decode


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

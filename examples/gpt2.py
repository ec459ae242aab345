"""Serves a queue of prompts with GPT-2, by continuous batching on a ragged key-value cache.

In one step, some slots read a piece of their prompt while others generate a token, and a slot that
has finished takes the next prompt. Install the `gpt2` extra to run it.
"""

import argparse
import collections
import dataclasses
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import stateops as so
from stateops.linen import CachedAttention, map_caches

PROMPTS = [
    "Hello",
    "Scientists have discovered that",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "1, 2, 3, 4, 5, 6,",
    "Thanks for reading, and see you all next week!",
    "Q: What is the best way to learn the piano?\nA:",
]
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The options of a GPT-2 configuration that this model has no switch for.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class GPT2(nn.Module):
    """The fields are those of Hugging Face's config.json, and `capacity` tokens fit in a slot."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float
    eos_token_id: int
    capacity: int

    @nn.compact
    def __call__(self, tokens: Array, n: Array, start: Array) -> Array:
        """Feeds slot i `n[i]` tokens from position `start[i]`, and gives the logits that follow."""

        def norm(name: str) -> nn.Module:
            return nn.LayerNorm(self.layer_norm_epsilon, use_fast_variance=False, name=name)

        embed = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        # Padding may stand past the last position.
        positions = jnp.minimum(start[:, None] + jnp.arange(tokens.shape[1]), self.n_positions - 1)
        x = embed(tokens) + nn.Embed(self.n_positions, self.n_embd, name="wpe")(positions)
        for i in range(self.n_layer):
            attn = CachedAttention(
                self.n_head, decode=True, capacity=self.capacity, name=f"attn{i}"
            )
            x += attn(norm(f"ln_1{i}")(x), n)
            hidden = nn.Dense(4 * self.n_embd, name=f"c_fc{i}")(norm(f"ln_2{i}")(x))
            x += nn.Dense(self.n_embd, name=f"c_proj{i}")(nn.gelu(hidden))
        last = norm("ln_f")(x[jnp.arange(len(x)), n - 1])
        return jnp.einsum("se,ve->sv", last, embed.embedding)


def convert(config: dict[str, Any], tensors: dict[str, Any], capacity: int) -> tuple[GPT2, Any]:
    """The model and its parameters, from Hugging Face's configuration and weights."""
    for name, value in ASSUMED.items():
        if config.get(name, value) != value:
            raise ValueError(
                f"This example needs {name}={value!r}; the model has {config[name]!r}."
            )
    if not 0 < capacity <= config["n_positions"]:
        raise ValueError(f"capacity must be from 1 to {config['n_positions']}; got {capacity}.")
    fields = GPT2.__annotations__.keys() - {"capacity", "name", "parent"}
    model = GPT2(**{name: config[name] for name in fields}, capacity=capacity)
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


def load(name: str, capacity: int) -> tuple[GPT2, Any, Any]:
    """The model, parameters and tokenizer in the folder `name`, or else on the Hugging Face hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise FileNotFoundError(f"{name} has no {' or '.join(missing)}.")
    config, weights, vocabulary = (folder / file for file in FILES)
    model, params = convert(json.loads(config.read_text()), load_file(weights), capacity)
    tokenizer = Tokenizer.from_file(str(vocabulary))
    # From version 1 of tokenizers, only a compiled one encodes.
    return model, params, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@so.jit(static_argnums=1)
def step(
    cache: Any, model: GPT2, params: Any, tokens: Array, n: Array, start: Array
) -> tuple[Any, Array]:
    """Gives each slot's likeliest next token. A slot at position 0 forgets its last request."""
    cache = map_caches(lambda kv: kv.reset(start == 0), cache)
    logits, cache = model.apply({"params": params, **cache}, tokens, n, start, mutable="cache")
    return cache, logits.argmax(-1)


def empty_cache(model: GPT2, slots: int) -> Any:
    sizes = slots, model.capacity, model.n_head, model.n_embd // model.n_head
    return {"cache": {f"attn{i}": {"kv": so.KVCache.create(*sizes)} for i in range(model.n_layer)}}


@dataclasses.dataclass
class Request:
    number: int
    prompt: list[int]
    limit: int
    generated: list[int] = dataclasses.field(default_factory=list)
    fed: int = 0  # how many of its tokens the cache holds


def serve(
    model: GPT2,
    params: Any,
    requests: Iterable[tuple[list[int], int]],
    slots: int = 4,
    chunk: int = 16,
) -> Iterator[Request]:
    """Continues each `(prompt, limit)` greedily, and yields the requests as they finish.

    Whatever the queue holds, just two programs run: one `chunk` tokens wide, while any slot is
    reading its prompt, and one a single token wide.
    """
    if min(slots, chunk) < 1:
        raise ValueError(f"slots and chunk must be 1 or more; got {slots} and {chunk}.")
    queue = collections.deque(Request(i, list(p), limit) for i, (p, limit) in enumerate(requests))
    for r in queue:
        # The last token is never fed, so it needs no room.
        if not r.prompt or r.limit < 1 or len(r.prompt) + r.limit - 1 > model.capacity:
            raise ValueError(
                f"Request {r.number} has {len(r.prompt)} tokens and asks for {r.limit} more. Each "
                f"must be 1 or more, and their sum at most {model.capacity + 1}. Raise --capacity."
            )
        if not all(0 <= token < model.vocab_size for token in r.prompt):
            raise IndexError(f"Request {r.number} has a token outside 0 to {model.vocab_size - 1}.")
    cache, active = empty_cache(model, slots), {}
    while queue or active:
        for slot in range(slots):
            if slot not in active and queue:
                active[slot] = queue.popleft()
        pieces = {slot: (r.prompt + r.generated)[r.fed :][:chunk] for slot, r in active.items()}
        tokens = np.zeros((slots, chunk if max(map(len, pieces.values())) > 1 else 1), np.int32)
        n, start = np.zeros((2, slots), np.int32)
        for slot, piece in pieces.items():
            tokens[slot, : len(piece)], n[slot], start[slot] = piece, len(piece), active[slot].fed
        cache, best = step(cache, model, params, tokens, n, start)
        best = best.tolist()
        for slot, r in list(active.items()):
            r.fed += len(pieces[slot])
            if r.fed >= len(r.prompt):
                r.generated.append(best[slot])
                if best[slot] == model.eos_token_id or len(r.generated) == r.limit:
                    yield active.pop(slot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most new tokens for a prompt")
    parser.add_argument("--slots", type=int, default=4, help="prompts served at once")
    parser.add_argument("--capacity", type=int, default=256, help="the most tokens in a slot")
    options = parser.parse_args()
    try:
        model, params, tokenizer = load(options.model, options.capacity)
        requests = [(tokenizer.encode(text).ids, options.tokens) for text in options.prompts]
        start, count = time.perf_counter(), 0
        for r in serve(model, params, requests, options.slots):
            print(f"[{options.prompts[r.number]}]{tokenizer.decode(r.generated).rstrip()}\n")
            count += len(r.generated)
    except ImportError as error:
        parser.error(f"{error}. In the clone, run: pip install -e '.[gpt2]'")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{count} tokens in {time.perf_counter() - start:.1f} s, compilation included")


if __name__ == "__main__":
    main()

"""Trains a small byte-level transformer on Python's own documentation, then samples from it.

stateops packs the documents into batches, updates the training state in place, and writes the
key-value cache.
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import trange

import stateops as so

PROMPTS = ["The ", "A class ", "If the exception is ", "When a function is called, the "]
BATCH, LENGTH = 16, 64


class Corpus(NamedTuple):
    rows: Array  # [bytes, 2]: each byte, and the number of its document, counted from 1
    starts: Array
    lengths: Array


def load_corpus() -> Corpus:
    """The prose paragraphs of the language reference, one document each."""
    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    documents = [f"{p}\n".encode() for p in sorted(paragraphs) if len(p) > 60 and p[0].isalpha()]
    lengths = np.array([len(document) for document in documents])
    numbers = np.repeat(np.arange(1, len(documents) + 1), lengths)
    rows = np.stack([np.frombuffer(b"".join(documents), np.uint8), numbers], axis=1)
    return Corpus(*(jnp.asarray(x, "int32") for x in (rows, np.cumsum(lengths) - lengths, lengths)))


def pack_batch(corpus: Corpus, key: Array) -> tuple[Array, Array]:
    """Random documents laid end to end: their bytes and their numbers, each [BATCH, LENGTH + 1]."""
    chosen = jax.random.randint(key, (2 * BATCH,), 0, len(corpus.lengths))
    n = corpus.lengths[chosen]
    batch = jnp.zeros((BATCH * (LENGTH + 1), 2), "int32")
    # More is drawn than fits, and "drop" cuts it off where the batch ends.
    batch = so.sequence_slice(
        corpus.rows, batch, n, corpus.starts[chosen], n.cumsum() - n, mode="drop"
    )
    batch = batch.reshape(BATCH, LENGTH + 1, 2)
    return batch[..., 0], batch[..., 1]


def rotate(x: Array, positions: Array) -> Array:
    """Rotary positions for `x` of shape [batch, length, heads, head_dim]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 300.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Attention(nn.Module):
    """Causal attention over the last LENGTH bytes: within `documents`, or through the cache."""

    heads: int
    capacity: int

    @nn.compact
    def __call__(self, x: Array, documents: Array | None, n: Array | None) -> Array:
        batch, length, width = x.shape
        qkv = nn.DenseGeneral((3, self.heads, width // self.heads), use_bias=False)(x)
        q, k, v = jnp.unstack(qkv, axis=2)
        positions = key_positions = jnp.arange(length)[None]
        if n is None:
            k = rotate(k, positions)
            visible = documents[:, :, None] == documents[:, None, :]
        else:
            shape = batch, self.capacity, *k.shape[2:]
            keys, values = (self.variable("cache", name, jnp.zeros, shape) for name in "kv")
            filled = self.variable("cache", "filled", jnp.zeros, batch, "int32")
            positions = positions + filled.value[:, None]
            # Row i of the batch appends its first n[i] tokens, after those that it already has.
            append = jax.vmap(lambda new, old, n, at: so.sequence_slice(new, old, n, 0, at))
            k = keys.value = append(rotate(k, positions), keys.value, n, filled.value)
            v = values.value = append(v, values.value, n, filled.value)
            filled.value += n
            key_positions, visible = jnp.arange(self.capacity)[None], True
        age = positions[:, :, None] - key_positions[:, None, :]
        mask = visible & (age >= 0) & (age < LENGTH)
        y = nn.dot_product_attention(rotate(q, positions), k, v, mask=mask[:, None])
        return nn.DenseGeneral(width, axis=(-2, -1), use_bias=False)(y)


class Model(nn.Module):
    width: int = 96
    layers: int = 2
    heads: int = 3
    capacity: int = 192

    @nn.compact
    def __call__(
        self, tokens: Array, documents: Array | None = None, n: Array | None = None
    ) -> Array:
        if self.is_mutable_collection("stats"):
            seen = self.variable("stats", "bytes_seen", jnp.zeros, 256, "int32")
            if not self.is_initializing():
                seen.value = seen.value.at[tokens].add(documents > 0)
        x = nn.Embed(256, self.width)(tokens)
        for _ in range(self.layers):
            x += Attention(self.heads, self.capacity)(nn.RMSNorm()(x), documents, n)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(3 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(256)(nn.RMSNorm()(x))


def train(model: Model, steps: int) -> tuple[dict[str, Any], list[float]]:
    """Returns the final training state and the loss of each step."""
    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 10, steps, 3e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))

    @so.jit
    def train_step(state: dict[str, Any], corpus: Corpus) -> tuple[dict[str, Any], Array]:
        tokens, documents = pack_batch(corpus, jax.random.fold_in(jax.random.key(1), state["step"]))
        counted = (documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] > 0)

        def loss_of(params: Any) -> tuple[Array, Any]:
            variables = {"params": params, "stats": state["stats"]}
            logits, new = model.apply(variables, tokens[:, :-1], documents[:, :-1], mutable="stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
            return losses.mean(where=counted), new["stats"]

        (loss, stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        average = optax.incremental_update(params, state["average"], 0.05)
        new = {"params": params, "average": average, "optimizer": moments, "stats": stats}
        return new | {"step": state["step"] + 1}, loss

    blank = jnp.zeros((1, 1), "int32")
    state = jax.jit(model.init)(jax.random.key(0), blank, blank)
    # The average starts as the very same arrays; the step gives it buffers of its own.
    state |= {"average": state["params"], "optimizer": optimizer.init(state["params"]), "step": 0}
    corpus, losses = load_corpus(), []
    for _ in (progress := trange(steps, desc="training")):
        state, loss = train_step(state, corpus)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
    return state, losses


@so.jit(static_argnums=1)
def decode_step(
    cache: Any, model: Model, params: Any, tokens: Array, n: Array
) -> tuple[Any, Array]:
    """Feeds row i its first n[i] tokens, and returns the logits after the last of them."""
    logits, cache = model.apply({"params": params, **cache}, tokens, n=n, mutable="cache")
    return cache, logits[jnp.arange(len(n)), n - 1]


def generate(model: Model, params: Any, prompts: list[str], count: int) -> list[str]:
    """Continues all the prompts at once, by `count` bytes each."""
    encoded = [prompt.encode() for prompt in prompts]
    n = np.array([len(prompt) for prompt in encoded])
    if n.min() == 0 or n.max() + count > model.capacity:
        raise ValueError(f"Each prompt needs 1 to {model.capacity - count} bytes; got {n}.")
    tokens = np.array([list(prompt.ljust(n.max())) for prompt in encoded])
    cache: Any = {}  # the first call creates it
    sampled = []
    for key in jax.random.split(jax.random.key(2), count):
        cache, logits = decode_step(cache, model, params, tokens, n)
        tokens, n = jax.random.categorical(key, logits / 0.5)[:, None], np.ones_like(n)
        sampled.append(tokens)
    rows = np.concatenate(sampled, axis=1).astype(np.uint8)
    return [row.tobytes().decode(errors="replace") for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps, 20 or more")
    steps = parser.parse_args().steps
    if steps < 20:
        parser.error("--steps must be 20 or more")
    start, model = time.perf_counter(), Model()
    state, losses = train(model, steps)
    seen = state["stats"]["bytes_seen"].sum()
    print(f"loss {losses[0]:.2f} -> {np.mean(losses[-20:]):.2f} nats a byte, on {seen:,} bytes\n")
    for prompt, text in zip(PROMPTS, generate(model, state["average"], PROMPTS, 120), strict=True):
        print(f"[{prompt}]{text.splitlines()[0]}")
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()

"""Trains a small byte-level transformer on Python's own documentation, then samples from it.

stateops packs the documents into batches, updates the training state in place on all the devices
there are, and writes the key-value cache. Orbax saves and resumes the run.
"""

import argparse
import contextlib
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tiny_model import Model, generate
from tqdm import trange

import stateops as so

PROMPTS = ["The ", "A class ", "If the exception is ", "When a function is called, the "]
BATCH = 8  # rounded up to a multiple of the devices
State = dict[str, Any]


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


def pack_batch(corpus: Corpus, key: Array, rows: int, length: int) -> tuple[Array, Array]:
    """Random documents laid end to end: their bytes and their numbers, each [rows, length]."""
    chosen = jax.random.randint(key, (rows * length // 60 + 1,), 0, len(corpus.lengths))
    n = corpus.lengths[chosen]
    batch = jnp.zeros((rows * length, 2), "int32")
    # More is drawn than fits, and "drop" cuts it off where the batch ends.
    batch = so.sequence_slice(
        corpus.rows, batch, n, corpus.starts[chosen], n.cumsum() - n, mode="drop"
    )
    batch = batch.reshape(rows, length, 2)
    return batch[..., 0], batch[..., 1]


class Run(NamedTuple):
    """What stays fixed while training."""

    model: Model
    steps: int
    mesh: Mesh  # each device along "data" takes some rows of the batch, and holds the whole state

    def optimizer(self) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, self.steps // 10, self.steps, 3e-4)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))


@jax.jit(static_argnums=0)
def initialize(run: Run) -> State:
    blank = jnp.zeros((1, 1), "int32")
    state = run.model.init(jax.random.key(0), blank, blank)
    return state | {"optimizer": run.optimizer().init(state["params"]), "step": jnp.int32(0)}


@so.jit(static_argnums=1)
def train_step(state: State, run: Run, corpus: Corpus) -> tuple[State, Array]:
    # The batch follows from the step's number, so a resumed run draws the same ones.
    key = jax.random.fold_in(jax.random.key(1), state["step"])
    tokens, documents = jax.lax.with_sharding_constraint(
        pack_batch(corpus, key, BATCH + -BATCH % run.mesh.size, run.model.context + 1),
        NamedSharding(run.mesh, PartitionSpec("data")),
    )
    counted = documents[:, 1:] == documents[:, :-1]

    def loss_of(params: Any) -> tuple[Array, Any]:
        variables = {"params": params, "stats": state["stats"]}
        logits, new = run.model.apply(variables, tokens[:, :-1], documents[:, :-1], mutable="stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=counted), new["stats"]

    (loss, stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
    updates, moments = run.optimizer().update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    average = optax.incremental_update(params, state["average"], 0.05)
    new = {"params": params, "average": average, "optimizer": moments, "stats": stats}
    return new | {"step": state["step"] + 1}, loss


def train(
    run: Run, directory: Path | None = None, every: int = 100, resume: bool = False
) -> tuple[State, list[float]]:
    """Returns the final state and the losses, saving to `directory` after `every` so many steps."""
    replicated = NamedSharding(run.mesh, PartitionSpec())
    state, corpus = jax.device_put((initialize(run), load_corpus()), replicated)
    state["average"] = state["params"]  # the very same buffers, which jax.jit couldn't donate
    settings, losses = {"model": repr(run.model), "steps": run.steps}, []
    with contextlib.ExitStack() as stack:
        if directory:
            options = ocp.CheckpointManagerOptions(max_to_keep=2)
            manager = ocp.CheckpointManager(
                directory.resolve(), options=options, item_handlers=ocp.StandardCheckpointHandler()
            )
            stack.enter_context(manager)
            if (latest := manager.latest_step()) is not None:
                if not resume:
                    raise FileExistsError(f"{directory} holds a run. Pass --resume to continue it.")
                if (saved := manager.metadata(latest).custom_metadata) != settings:
                    raise FileExistsError(f"{directory} holds another run, which had {saved}.")
                state = manager.restore(latest, args=ocp.args.StandardRestore(state))
        print(so.explain(train_step, state, run, corpus))
        for step in (progress := trange(int(state["step"]) + 1, run.steps + 1, desc="training")):
            state, loss = train_step(state, run, corpus)
            losses.append(float(loss))
            progress.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
            if directory and (step % every == 0 or step == run.steps):
                manager.save(step, args=ocp.args.StandardSave(state), custom_metadata=settings)
    return state, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps, 20 or more")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="where to save the run")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--resume", action="store_true", help="go on from the last save, if any")
    options = parser.parse_args()
    if options.steps < 20 or options.save_every < 1:
        parser.error("--steps must be 20 or more, and --save-every 1 or more")
    if options.resume and not options.checkpoints:
        parser.error("--resume needs --checkpoints")
    start, run = time.perf_counter(), Run(Model(), options.steps, Mesh(jax.devices(), "data"))
    try:
        state, losses = train(run, options.checkpoints, options.save_every, options.resume)
    except FileExistsError as error:
        parser.error(str(error))
    if losses:
        print(f"loss {losses[0]:.2f} -> {np.mean(losses[-20:]):.2f} nats a byte")
    print(f"{state['stats']['bytes_seen'].sum():,} bytes seen, on {run.mesh.size} device(s)\n")
    params = jax.device_put(state["average"], jax.devices()[0])
    for prompt, text in zip(PROMPTS, generate(run.model, params, PROMPTS, 96), strict=True):
        print(f"[{prompt}]{text.splitlines()[0]}")
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()

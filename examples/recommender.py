"""Trains a two-tower recommender whose tables have a million rows, at the cost of a batch's rows.

The model is plain Flax. Two lines make it sparse: `lazy` around the tables' optimiser, and
`in_place` around the step.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax.training.train_state import TrainState
from jax import Array
from tqdm import trange

import stateops as so
from stateops.optax import lazy

WIDTH, BATCH, CANDIDATES, TOP = 32, 512, 100, 10
Step = Callable[[TrainState, Array], tuple[TrainState, Array]]


class Tower(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        x = nn.Embed(self.rows, WIDTH, name="table")(ids)
        return x + nn.Dense(WIDTH, kernel_init=nn.initializers.zeros)(nn.relu(x))


class TwoTowers(nn.Module):
    users: int
    items: int

    @nn.compact
    def __call__(self, users: Array, items: Array) -> Array:
        """The score of each item for each user."""
        return Tower(self.users)(users) @ Tower(self.items)(items).T


def train_step(state: TrainState, pairs: Array) -> tuple[TrainState, Array]:
    def loss(params: optax.Params) -> Array:
        # The other items of the batch serve as each user's negatives.
        scores = state.apply_fn(params, pairs[:, 0], pairs[:, 1])
        return optax.softmax_cross_entropy_with_integer_labels(
            scores, jnp.arange(len(pairs))
        ).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


def create(data: "Interactions", for_tables: optax.GradientTransformation) -> TrainState:
    def label(path: tuple[object, ...], _: Array) -> str:
        return "table" if "table" in jax.tree_util.keystr(path) else "dense"

    model = TwoTowers(data.users, data.items)
    params = model.init(jax.random.key(0), data.pairs[:1, 0], data.pairs[:1, 1])
    optimisers = {"table": for_tables, "dense": optax.adam(1e-3)}
    tx = optax.partition(optimisers, jax.tree.map_with_path(label, params))
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


class Interactions(NamedTuple):
    pairs: np.ndarray  # [n, 2]: a user, and an item that they chose
    users: int
    items: int


def invent(rows: int, count: int = 400_000, tastes: int = 50) -> Interactions:
    """Users who mostly choose items of their own taste. A few make up most of the pairs."""
    rng = np.random.default_rng(0)
    users = (rng.zipf(1.2, count) + rng.integers(0, 2000, count)) % rows
    taste = np.where(rng.random(count) < 0.9, users % tastes, rng.integers(0, tastes, count))
    items = (rng.zipf(1.3, count) * tastes + taste) % rows
    return Interactions(np.stack([users, items], 1).astype(np.int32), rows, rows)


def read(path: Path, user: str, item: str) -> Interactions:
    """The pairs in a CSV file. Ids are any text, and are compared exactly."""
    try:
        table = pd.read_csv(path, dtype=str, na_filter=False, skipinitialspace=True, header=None)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Can't read {path} as a UTF-8 file of comma-separated values: {str(error).strip()}"
        )
    table = table.apply(lambda column: column.str.strip())
    header = table.iloc[0].tolist()
    for name in (user, item):
        if header.count(name) != 1:
            sys.exit(
                f"{path} needs one column named {name!r}, but its first row is {header}. Separate "
                "the columns with commas, name them in that row, and pick with --user and --item."
            )
    table = table.iloc[1:][[header.index(user), header.index(item)]]
    table = table[(table != "").any(axis=1)]
    if len(lacking := table[(table == "").any(axis=1)]):
        sys.exit(f"Row {lacking.index[0] + 1} of {path} lacks a user or an item.")
    if len(table) < 2:
        sys.exit(f"{path} needs at least 2 interactions, and has {len(table)}.")
    (users, user_ids), (items, item_ids) = (pd.factorize(table[x]) for x in table)
    return Interactions(np.stack([users, items], 1).astype(np.int32), len(user_ids), len(item_ids))


def recall(state: TrainState, held_out: np.ndarray, others: np.ndarray) -> float:
    """How often a user's own item is in the top ten, among items that other users chose."""

    def rank(pair: Array) -> Array:
        scores = state.apply_fn(state.params, pair[:1], jnp.append(pair[1], others))[0]
        return jnp.sum((scores[1:] >= scores[0]) & (others != pair[1]))

    return float(jnp.mean(jax.vmap(rank)(held_out) < TOP))


def train(
    step: Step, state: TrainState, pairs: np.ndarray, steps: int, name: str
) -> tuple[TrainState, float]:
    """Returns the trained state, and the median seconds of a step."""
    rng, seconds = np.random.default_rng(0), []
    for number in (progress := trange(steps, desc=name, unit="step")):
        batch = pairs[rng.integers(0, len(pairs), BATCH)]
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - start)
        if number % 100 == 0:
            progress.set_postfix(loss=float(loss))
    return state, float(np.median(seconds))


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more; got {number}")
    return number


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="interactions; invented if left out")
    parser.add_argument("--user", default="user", help="the name of the column of users")
    parser.add_argument("--item", default="item", help="the name of the column of items")
    parser.add_argument("--rows", type=positive, default=1_000_000, help="of each invented table")
    parser.add_argument("--steps", type=positive, default=2000)
    options = parser.parse_args(argv)

    data = read(options.csv, options.user, options.item) if options.csv else invent(options.rows)
    print(f"{len(data.pairs):,} interactions of {data.users:,} users with {data.items:,} items")
    rng = np.random.default_rng(0)
    held_out, pairs = np.split(rng.permutation(data.pairs), [min(2000, len(data.pairs) // 10 + 1)])
    others = rng.choice(pairs[:, 1], CANDIDATES - 1)

    step = jax.jit(train_step, donate_argnums=0)
    _, before = train(step, create(data, optax.adam(0.02)), pairs, 9, "plain Adam")

    state = create(data, lazy(optax.adam(0.02)))
    step = jax.jit(so.in_place(train_step), donate_argnums=0)
    untrained = recall(state, held_out, others)
    state, after = train(step, state, pairs, options.steps, "lazy Adam, in place")

    trained = recall(state, held_out, others)
    print(f"recall@{TOP} among {CANDIDATES} items: {trained:.3f}, from {untrained:.3f} untrained")
    print(f"a step: {before * 1e3:.2f} ms as it is, {after * 1e3:.2f} ms with lazy and in_place")


if __name__ == "__main__":
    main()

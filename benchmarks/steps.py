"""The cost of calling a step."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from timing import Row, Threaded, race, show

import stateops as so


def _step(state: Any, by: Any = 1) -> tuple[Any, None]:
    return jax.tree.map(lambda x: x + by, state), None


def call() -> Iterator[Row]:
    for label, args in {"no argument": (), "an array argument": (jnp.ones(()),)}.items():
        runs = {}
        for name, step in {
            "ours": so.jit(_step),
            "jax.jit": jax.jit(_step, donate_argnums=0),
        }.items():
            state = {f"leaf{i}": jnp.zeros(16) for i in range(100)}
            runs[name] = Threaded(
                lambda state, f=step, args=args: f(state, *args)[0], state, calls=20
            )
            np.testing.assert_array_equal(jax.tree.leaves(runs[name]()), np.full((100, 16), 20))
        times = {name: seconds / 20 for name, seconds in race(runs, rounds=60).items()}
        ratio = times["ours"] / times["jax.jit"]
        yield Row(f"100-leaf step / jax.jit, {label}", ratio, 1.3, detail=show(times))


def store() -> Iterator[Row]:
    step = so.jit(_step)
    for count in (1, 100):
        state = {f"leaf{i}": jnp.zeros(16) for i in range(count)}
        kept = so.Store(state)

        def stored(kept: so.Store[Any] = kept) -> None:
            for _ in range(50):
                kept.run(step)
            jax.block_until_ready(kept.state)

        runs = {"Store": stored, "step": Threaded(lambda state: step(state)[0], state, calls=50)}
        stored()
        np.testing.assert_array_equal(*map(jax.tree.leaves, (kept.state, runs["step"]())))
        times = {name: seconds / 50 for name, seconds in race(runs, rounds=60).items()}
        extra = (times["Store"] - times["step"]) * 1e6
        yield Row(f"Store.run - step, {count} leaves (us)", extra, 10, detail=show(times))

    kept, resident = so.Store(jnp.zeros(16), snapshot_every=1000), []
    for steps in (10_000, 100_000):
        for _ in range(steps):
            kept.run(step)
        assert kept.state[0] >= steps
        resident.append(psutil.Process().memory_info().rss)
    yield Row("Store: growth over 100,000 steps (MiB)", (resident[1] - resident[0]) / 2**20, 1)

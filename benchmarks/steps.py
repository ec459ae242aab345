"""The cost of calling a step."""

import functools
import timeit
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
        plain = Threaded(lambda state: step(state)[0], state)
        runs = {"Store": functools.partial(kept.run, step), "step": plain.advance}
        # A few microseconds in hundreds show only in the differences between neighbouring turns.
        turns: dict[str, list[float]] = {name: [] for name in runs}
        for number in range(600):
            for name, run in list(runs.items())[:: (-1) ** number]:
                turns[name].append(timeit.timeit(run, number=20) / 20)
                jax.block_until_ready((kept.state, plain.state))
        np.testing.assert_array_equal(*map(jax.tree.leaves, (kept.state, plain.state)))
        extra = np.median(np.subtract(turns["Store"], turns["step"])) * 1e6
        detail = show({name: np.median(times) for name, times in turns.items()})
        yield Row(f"Store.run - step, {count}-leaf state (us)", float(extra), 10, detail=detail)

    kept, resident = so.Store(jnp.zeros(16), snapshot_every=1000), []
    for steps in (10_000, 100_000):
        for _ in range(steps):
            kept.run(step)
        assert kept.state[0] >= steps
        resident.append(psutil.Process().memory_info().rss)
    yield Row("Store: growth over 100,000 steps (MiB)", (resident[1] - resident[0]) / 2**20, 1)

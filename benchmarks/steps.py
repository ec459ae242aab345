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


def _pair(params: Any, x: Any, moments: Any) -> tuple[Any, ...]:
    return x, _step(params, x)[0], _step(moments, x)[0]


def call() -> Iterator[Row]:
    x = jnp.ones(())
    # For each signature: the function, its state's positions, and a call from state to state.
    signatures: dict[str, Any] = {
        "(state, output)": (_step, (0,), lambda f, s: [f(s[0])[0]]),
        "with an array argument": (_step, (0,), lambda f, s: [f(s[0], x)[0]]),
        "the state alone": (lambda s: _step(s)[0], (0,), lambda f, s: [f(s[0])]),
        "the state last": (lambda x, s: _step(s, x)[::-1], (1,), lambda f, s: [f(x, s[0])[1]]),
        "two states": (_pair, (0, 2), lambda f, s: f(s[0], x, s[1])[1:]),
    }
    for label, (fun, argnums, advance) in signatures.items():
        runs = {}
        for name, step in {
            "ours": so.jit(fun, state_argnums=argnums),
            "jax.jit": jax.jit(fun, donate_argnums=argnums),
        }.items():
            count = 100 // len(argnums)
            state = [{f"leaf{i}_{k}": jnp.zeros(16) for i in range(count)} for k in argnums]
            runs[name] = Threaded(functools.partial(advance, step), state, calls=20)
            np.testing.assert_array_equal(jax.tree.leaves(runs[name]()), np.full((100, 16), 20))
        times = {name: seconds / 20 for name, seconds in race(runs, rounds=60).items()}
        ratio = times["ours"] / times["jax.jit"]
        yield Row(f"100-leaf step / jax.jit, {label}", ratio, 1.25, detail=show(times))


def store() -> Iterator[Row]:
    step = so.jit(_step)
    first = so.jit(lambda state: (state, state["leaf0"].sum()))
    for count in (1, 100):
        state = {f"leaf{i}": jnp.zeros(16) for i in range(count)}
        kept = so.Store(state)
        plain = Threaded(lambda state: step(state)[0], state)
        runs = {"Store": functools.partial(kept.run, step), "step": plain.advance}
        # A few microseconds in hundreds show only in the differences between neighbouring rounds.
        rounds: dict[str, list[float]] = {name: [] for name in runs}
        for number in range(600):
            for name, run in list(runs.items())[:: (-1) ** number]:
                rounds[name].append(timeit.timeit(run, number=20) / 20)
                plain.state, total = first(plain.state)
                jax.block_until_ready((kept.run(first), total))
        np.testing.assert_array_equal(*map(jax.tree.leaves, (kept.state, plain.state)))
        extra = np.median(np.subtract(rounds["Store"], rounds["step"])) * 1e6
        detail = show({name: np.median(times) for name, times in rounds.items()})
        yield Row(f"Store.run - step, {count}-leaf state (us)", float(extra), 10, detail=detail)

    kept, resident = so.Store(jnp.zeros(16), snapshot_every=1000), []
    for steps in (10_000, 100_000):
        for _ in range(steps):
            kept.run(step)
        assert kept.state[0] >= steps
        resident.append(psutil.Process().memory_info().rss)
    yield Row("Store: growth over 100,000 steps (MiB)", (resident[1] - resident[0]) / 2**20, 1)

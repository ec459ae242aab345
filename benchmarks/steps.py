"""The cost of calling a step."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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

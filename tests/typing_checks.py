"""What a user's editor knows. The type checker reads this file, and nothing runs it.

Each `type: ignore` marks a mistake that must be caught: an unused one fails the check.
"""

from typing import NamedTuple, assert_type

import jax.numpy as jnp
from jax import Array

import stateops as so


class State(NamedTuple):
    weights: Array


def update(state: State, x: Array, scale: float = 1.0) -> tuple[State, Array]:
    return State(state.weights + scale * x), x.sum()


state, x = State(jnp.zeros(3)), jnp.ones(3)

step = so.jit(update)
assert_type(step(state, x, scale=2.0), tuple[State, Array])
assert_type(so.jit(static_argnames="scale")(update)(state, x), tuple[State, Array])
step(state)  # type: ignore[call-arg]
step(state, x, scale="2")  # type: ignore[arg-type]

store = so.Store(state)
assert_type(store.run(step, x), Array)
assert_type(store.snapshot(), State)
store.run(update, "x")  # type: ignore[call-overload]

assert_type(so.assign(state, state), State)
assert_type(so.pack(state, [1, 2], 3), State)
assert_type(so.sequence_slice(x, x, [1, 2], jnp.arange(2), [0, 1]), Array)
so.sequence_slice(x, {"x": x}, 1, 0, 0)  # type: ignore[arg-type]
so.sequence_slice(x, x, 1, 0, 0, mode="clip")  # type: ignore[arg-type]
assert_type(so.KVCache.create(1, 8, 1, 4, jnp.bfloat16).reset(), so.KVCache)

"""QDax's replay buffer, which rolls its rows once it is full."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from programs.driver import Run, Transform

ROWS, BATCH, OBSERVATION, ACTION = 250_000, 128, 27, 8


def _transitions(*shape: int) -> Any:
    from qdax.core.neuroevolution.buffers.buffer import Transition

    keys = iter(jax.random.split(jax.random.key(0), 6))

    def field(*size: int) -> Array:
        return jax.random.normal(next(keys), (*shape, *size))

    return Transition(
        obs=field(OBSERVATION),
        next_obs=field(OBSERVATION),
        rewards=field(),
        dones=field(),
        truncations=field(),
        actions=field(ACTION),
    )


def _empty() -> Any:
    from qdax.core.neuroevolution.buffers.buffer import ReplayBuffer, Transition

    return ReplayBuffer.init(ROWS, Transition.init_dummy(OBSERVATION, ACTION))


def qdax_filling(transform: Transform) -> Run:
    """QDax's `ReplayBuffer` of 250,000 rows, one insert while it fills"""
    insert = _donating(transform, lambda buffer, batch: buffer.insert(batch))
    buffer, batch, inserts = _empty(), _transitions(BATCH), 0

    def run() -> Any:
        nonlocal buffer, inserts
        if inserts == ROWS // BATCH:  # it is timed more often than it has room for
            buffer, inserts = buffer.replace(current_position=jnp.int32(0)), 0
        buffer, inserts = insert(buffer, batch), inserts + 1
        return buffer

    return run


def qdax_full(transform: Transform) -> Run:
    """QDax's `ReplayBuffer` of 250,000 rows, a `scan` of 256 inserts when it is full"""

    def insert_all(buffer: Any, batches: Any) -> Any:
        return jax.lax.scan(lambda buffer, batch: (buffer.insert(batch), None), buffer, batches)[0]

    insert = _donating(transform, insert_all)
    # A position that wraps to exactly 0 would stop the rolling, so it is filled to its last batch.
    buffer = _empty().insert(_transitions(ROWS // BATCH * BATCH))
    batches = _transitions(256, BATCH)

    def run() -> Any:
        nonlocal buffer
        buffer = insert(buffer.replace(current_position=jnp.int32(ROWS // BATCH * BATCH)), batches)
        return buffer

    return run


def _donating(transform: Transform, fun: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return jax.jit(transform(fun), donate_argnums=0)

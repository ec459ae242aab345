"""A run that resumes from its checkpoints: `resume.py DIRECTORY between|saving` kills itself."""

import itertools
import os
import re
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import tensorstore

import stateops as so

# The function that the manual gives its readers.
_page = (Path(__file__).parents[2] / "docs/how-to/save-and-resume.md").read_text()
exec(re.search(r"```python\n(.*?)```", _page, re.DOTALL)[1], _scope := {})
restore = _scope["restore"]

STEPS = 8


def manager_for(directory):
    return ocp.CheckpointManager(directory, item_handlers=ocp.StandardCheckpointHandler())


def first_state():
    return {
        "cache": so.KVCache.create(2, 256, 1, 16),
        "ring": so.RingBuffer.create(5, jnp.zeros(16)),
        "variables": so.Resources({1: jnp.ones(16), "1": jax.random.key(0)}),
        "count": 0,
    }


@so.jit
def step(state, i):
    key, draw = jax.random.split(state["variables"]["1"])
    rows = jax.random.normal(draw, (2, 16)) * i + 0.5 * state["variables"][1]
    return {
        "cache": state["cache"].append(*[rows[:, None, None]] * 2),
        "ring": state["ring"].push(rows),
        "variables": so.Resources({1: rows.mean(0), "1": key}),
        "count": state["count"] + 1,
    }, None


def train(directory, after_step=lambda done, manager: None):
    state = first_state()
    with manager_for(directory) as manager:
        if done := manager.latest_step() or 0:
            state = restore(manager, done, step.lower(state, 0).out_info[0])
        for i in range(done, STEPS):
            state, _ = step(state, i)
            after_step(i + 1, manager)
            if i % 2:
                manager.save(i + 1, args=ocp.args.StandardSave(state))
    return done, state


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_between_saves(done, manager):
    if done == 3:
        manager.wait_until_finished()
        die()


def die_while_saving(done, manager):
    """Dies in the save of step 6, with some arrays opened on disk and others not."""
    if done == 6:
        manager.wait_until_finished()
        real, opened = tensorstore.open, itertools.count(1)

        async def open_then_die(*args, **kwargs):
            store = await real(*args, **kwargs)
            if next(opened) == 4:
                die()
            return store

        tensorstore.open = open_then_die


if __name__ == "__main__":
    train(sys.argv[1], {"between": die_between_saves, "saving": die_while_saving}[sys.argv[2]])

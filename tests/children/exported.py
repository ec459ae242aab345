"""Runs exported steps without stateops: `exported.py FILE` turns its cases into results."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp


def run(blob, state, args):
    step = jax.jit(jax.export.deserialize(blob).call, donate_argnums=0)
    state = jax.tree.map(lambda x: jnp.copy(jnp.asarray(x)), state)
    compiled = step.lower(state, *args).compile()
    leaves = jax.tree.leaves(state)
    before = [x.unsafe_buffer_pointer() for x in leaves]
    state, output = step(state, *args)
    memory = compiled.memory_analysis()
    return {
        "deleted": all(x.is_deleted() for x in leaves),
        "kept": [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)] == before,
        "aliased": memory.alias_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "result": jax.device_get((state, output)),
    }


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps([run(*case) for case in pickle.loads(file.read_bytes())]))
    assert "stateops" not in sys.modules

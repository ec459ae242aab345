"""Whether the clock agrees with `explain`, and what its analysis costs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
import ordinary
import traps
from timing import Row, show

import stateops as so

ROWS = 512, 65_536  # 256 KiB and 32 MiB of float32
# A CPU tests every row of these but skips those that stay, which costs little at these sizes.
ROW_MASKS = "mask", "mask in a branch"


def growth() -> Iterator[Row]:
    """How much longer each step of the corpus takes on a buffer 128 times as large."""
    # The sharded traps need several devices, which only a new process can ask for.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(traps.SHARDS)}
    steps = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    masks = [x for name, _, x in steps if name in ROW_MASKS]
    steps = [step for step in steps if step[0] not in ROW_MASKS]
    passed, failed = (sorted((x, name) for name, ok, x in steps if ok == o) for o in (True, False))
    label = "time at 128 times the buffer"
    (most, slowest), (least, fastest) = passed[-1], failed[0]
    yield Row(f"{label}, worst of {len(passed)} passed steps", most, 3, detail=slowest)
    yield Row(f"{label}, best of {len(failed)} failed steps", least, at_least=8, detail=fastest)
    yield Row(f"{label}, best of {len(masks)} failed row masks", min(masks))


def analysis() -> Iterator[Row]:
    train, state, x = ordinary.training(optax.adam(1e-3), layers=56, width=128)
    step = so.jit(train)
    lowered = step.lower(state, x)
    start = time.perf_counter()
    lowered.compile()
    times = {"compile": time.perf_counter() - start}
    so.explain(step, state, x)  # it compiles a program of its own, which JAX then keeps
    start = time.perf_counter()
    report = so.assert_in_place(step, state, x)
    times["analysis"] = time.perf_counter() - start
    label = f"explain's analysis / compile, {len(report.leaves):,} leaves"
    yield Row(label, times["analysis"] / times["compile"], 1, detail=show(times))


def _filled(types: Any) -> Any:
    arrays = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype, device=x.sharding), types)
    return jax.block_until_ready(arrays)


def _seconds(step: Any, types: Any) -> float:
    """The least time of a call. Waiting for a core only adds to it, and would swamp a short one."""
    state, *args = _filled(types)
    times: list[float] = []
    while len(times) < 10 or (len(times) < 300 and sum(times) < 0.3):
        start = time.perf_counter()
        following, _ = jax.block_until_ready(step(state, *args))
        times.append(time.perf_counter() - start)
        # A state whose dtype has drifted would run another program.
        drifted = following["buffer"].dtype != types[0]["buffer"].dtype
        state = _filled(types[0]) if drifted else following
    return min(times)


def _measure() -> Iterator[tuple[str, bool, float]]:
    for name, trap in traps.TRAPS.items():
        for label, step in {name: trap.faulty, f"{name}, fixed": trap.fixed}.items():
            step = step if hasattr(step, "lower") else so.jit(step)
            report = so.explain(step, *trap.inputs(ROWS[1]))
            if all(leaf.verdict != "created" for leaf in report.leaves):  # or it must grow
                small, large = (_seconds(step, trap.inputs(rows)) for rows in ROWS)
                yield label, report.ok, large / small


if __name__ == "__main__":
    print(json.dumps(list(_measure())))

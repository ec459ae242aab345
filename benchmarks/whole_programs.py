"""What `in_place_all` and `explain_all` add to a call, and how much of `in_place`'s gain they keep.

python benchmarks/whole_programs.py [PROGRAM ...]
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from programs import DRIVERS
from programs.driver import TOLERANCE, difference, unchanged
from timing import Row, race, show

import stateops as so

BLOCKS = {
    "outside": contextlib.nullcontext,
    "in_place_all": so.in_place_all,
    "explain_all": so.explain_all,
}
CALLS, TURNS = 300, 5


def _write(state: list[jax.Array], i: jax.Array) -> list[jax.Array]:
    rows, *others = state
    return [jnp.where(jnp.arange(len(rows))[:, None] == i, 1.0, rows), *(x + 1 for x in others)]


def _count(state: list[jax.Array], i: jax.Array) -> list[jax.Array]:
    rows, *others = state
    return [rows.at[i].set(1), *(x + 1 for x in others)]


def _seconds(step: Callable[..., list[jax.Array]], leaves: int, block: str) -> float:
    """The median time to dispatch a call. The program is light, so that nothing else counts."""
    state, i = [jnp.zeros((128, 128)), *(jnp.zeros(4) for _ in range(leaves - 1))], jnp.int32(1)
    times = []
    with BLOCKS[block]():
        for _ in range(CALLS):
            start = time.perf_counter()
            state = step(state, i)
            times.append(time.perf_counter() - start)
            state[0].block_until_ready()
    return statistics.median(times)


def overhead() -> Iterator[Row]:
    steps = {
        "a rewritten jax.jit": (jax.jit(_write, donate_argnums=0), (1, 10, 100)),
        "a rewritten stateops.jit": (so.jit(_write), (10,)),
        "a jax.jit with nothing to rewrite": (jax.jit(_count, donate_argnums=0), (100,)),
    }
    for name, leaves in ((name, n) for name, (_, sizes) in steps.items() for n in sizes):
        turns = [{x: _seconds(steps[name][0], leaves, x) for x in BLOCKS} for _ in range(TURNS)]
        times = {x: min(turn[x] for turn in turns) for x in BLOCKS}
        for block in ("in_place_all", "explain_all"):
            more = (times[block] - times["outside"]) * 1e6
            label = f"{block}: us more for a call of {name}, {leaves} arrays"
            yield Row(label, more, at_most=100, detail=show(times))


def gain(name: str, rounds: int) -> Row:
    """The time that `in_place_all` saves, as a share of what `in_place` saves."""
    plain, placed = DRIVERS[name](unchanged), DRIVERS[name](so.in_place)
    runs = {"plain": plain, "in_place": placed, "in_place_all": so.in_place_all()(plain)}
    if (apart := difference(runs["in_place_all"](), plain())) > TOLERANCE:
        raise AssertionError(f"{name} gives other results under in_place_all, by {apart:.0e}")
    waited = {key: lambda run=run: jax.block_until_ready(run()) for key, run in runs.items()}
    times = race(waited, rounds)
    share = (times["plain"] - times["in_place_all"]) / (times["plain"] - times["in_place"])
    detail = f"{show(times)}; results differ by {apart:.0e}"
    return Row(f"{name}: share of in_place's gain", share, at_least=0.9, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="*", default=["numpyro", "mctx", "keras-hub"])
    parser.add_argument("--rounds", type=int, default=15, help="slow programs run in every fifth")
    options = parser.parse_args()
    names = options.programs
    if unknown := set(names) - set(DRIVERS):
        parser.error(f"no program is called {', '.join(unknown)}; choose from {', '.join(DRIVERS)}")
    for name in names:
        print(gain(name, options.rounds).line(40), flush=True)


if __name__ == "__main__":
    main()

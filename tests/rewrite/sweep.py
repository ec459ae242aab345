"""Compares random programs with their rewritten forms. As a script, it runs a range of seeds."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import random
import warnings
from unittest import mock

import generator
import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from reference import evaluate

from stateops._dispatch.target import Target
from stateops._rewrite.driver import all_stages, rewrite
from stateops._rewrite.ir import thresholds
from stateops._rewrite.ir.verify import verify
from stateops._xla import versions

TRIALS = 4


def watched(rule):
    """`rule`, which reports every rewrite, and must not edit the graph while it matches."""

    @functools.wraps(rule.match)
    def match(value, context):
        journal = value.graph.journal
        before = len(journal.changed), len(journal.released)
        try:
            return rule.match(value, context)
        finally:
            assert (len(journal.changed), len(journal.released)) == before, rule.name

    return dataclasses.replace(rule, match=match, done=rule.name)


def stages_for(rng):
    """The rules as users get them, or all in a shuffled order, or a few of them alone."""
    stages = [list(map(watched, rules)) for rules in all_stages()]
    rules = [rule for stage in stages for rule in stage]
    rng.shuffle(rules)
    return rng.choice(
        [
            *[stages] * 4,
            [rng.sample(stage, len(stage)) for stage in stages],
            [[rule] for rule in rules],
            [[rule] for rule in rules[: len(rules) // 3]],
        ]
    )


@contextlib.contextmanager
def settings_for(rng):
    """Thresholds that some of a small program's values are above, and any version's habits."""
    sizes = {
        "LARGE_BYTES": rng.choice([16, 16, 16, 64, 128]),
        "WINDOW_COST": rng.choice([0, 0, 0, 2]),
        "MERGE_COST": 1,
        "AMORTISED": 1,
        "LEAST_BLOCK_BYTES": 2,
        "LEAST_BLOCK_BYTES_WITHOUT_KERNEL": 2,
    }
    is_new = rng.random() < 0.5
    habits = {name: is_new for name in vars(versions) if name.startswith("CPU_")}
    with mock.patch.multiple(thresholds, **sizes), mock.patch.multiple(versions, **habits):
        yield Target(rng.choice(["cpu"] * 7 + ["cuda"]))


@functools.lru_cache(maxsize=4)
def traced(seed):
    return jax.make_jaxpr(generator.program(seed))(*generator.arguments(seed))


def check(seed, compiled=False, stages=None):
    """Checks one program on several inputs, and returns the names of the rules that rewrote it.

    The original always runs in NumPy. With `compiled` it and the rewritten program run through XLA,
    and otherwise the rewritten one runs in NumPy too.
    """
    jaxpr, rng = traced(seed), random.Random(seed)
    with settings_for(rng) as target, warnings.catch_warnings(action="error"):
        rewritten, notes = rewrite(jaxpr, target, stages or stages_for(rng), verify)
    if rewritten is jaxpr:
        return set()
    runs = {"rewritten": functools.partial(evaluate, rewritten)}
    if compiled:
        runs["original"] = jax.jit(jaxpr_as_fun(jaxpr))
        runs["rewritten"] = jax.jit(jaxpr_as_fun(rewritten), donate_argnums=0)
    for trial in range(TRIALS):
        args = generator.arguments(seed, trial)
        expected = evaluate(jaxpr, *args)
        for name, run in runs.items():
            for x, y in zip(run(*args), expected, strict=True):
                assert x.dtype == y.dtype
                x, y = (np.asarray(z).astype(np.float64) for z in (x, y))
                np.testing.assert_array_equal(x, y, f"{name}: seed {seed}, trial {trial}")
    return {note.rule for note in notes if note.made}


def sweep(seeds, compiled):
    """Checks each program. Returns in how many of them each rewrite was made."""
    made = collections.Counter()
    for seed in seeds:
        try:
            rules = check(seed, compiled)
        except Exception as error:
            error.add_note(f"In the program of seed {seed}.")
            raise
        made.update(["programs", *rules, *["rewritten"] * bool(rules)])
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--compiled", action="store_true", help="run the programs through XLA")
    options = parser.parse_args()
    print(json.dumps(sweep(range(options.start, options.stop), options.compiled)))

"""Compares random programs with their rewritten forms. As a script, it runs a range of seeds."""

import argparse
import collections
import functools
import json
from unittest import mock

import jax
import numpy as np
import programs
from jax.extend.core import check_jaxpr, jaxpr_as_fun
from reference import evaluate

from stateops._dispatch.target import Target
from stateops._rewrite.driver import rewrite
from stateops._rewrite.ir import thresholds
from stateops._rewrite.ir.verify import verify

TRIALS = 4


def sweep(seeds, compiled):
    """Checks each program on several inputs. Returns in how many of them each rewrite was made.

    The original always runs in NumPy. With `compiled` it and the rewritten program run through XLA,
    and otherwise the rewritten one runs in NumPy too.
    """
    made = collections.Counter()
    for seed in seeds:
        jaxpr = jax.make_jaxpr(programs.program(seed))(*programs.arguments(seed))
        with (
            mock.patch.object(thresholds, "LARGE_BYTES", 16),
            mock.patch.object(thresholds, "WINDOW_COST", 0),
        ):
            rewritten, notes = rewrite(jaxpr, Target("cpu"), check=verify)
        made.update({note.rule for note in notes if note.made} | {"programs"})
        if rewritten is jaxpr:
            continue
        made["rewritten"] += 1
        check_jaxpr(rewritten.jaxpr)
        runs = {"rewritten": functools.partial(evaluate, rewritten)}
        if compiled:
            runs["original"] = jax.jit(jaxpr_as_fun(jaxpr))
            runs["rewritten"] = jax.jit(jaxpr_as_fun(rewritten), donate_argnums=0)
        for trial in range(TRIALS):
            args = programs.arguments(seed, trial)
            expected = evaluate(jaxpr, *args)
            for name, run in runs.items():
                for x, y in zip(run(*args), expected, strict=True):
                    assert x.dtype == y.dtype
                    x, y = (np.asarray(z).astype(np.float64) for z in (x, y))
                    np.testing.assert_array_equal(x, y, f"{name}: seed {seed}, trial {trial}")
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--compiled", action="store_true", help="run the programs through XLA")
    options = parser.parse_args()
    jax.config.update("jax_disable_most_optimizations", True)
    print(json.dumps(sweep(range(options.start, options.stop), options.compiled)))

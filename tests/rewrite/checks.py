"""What the tests of `in_place` share."""

import jax
import numpy as np
from helpers import normal

import stateops as so
from stateops._dispatch.target import Target
from stateops._rewrite.driver import rewrite
from stateops._rewrite.ir.verify import verify

ROWS, WIDTH = 512, 64  # 128 KiB of float32
BAD_INDICES = 3, -1, ROWS, -ROWS - 1, 2**31 - 1


def table(*shape, seed=0):
    return normal(*shape, ROWS, WIDTH, seed=seed)


def notes(fun, *args, target=Target("cpu")):  # noqa: B008
    return rewrite(jax.make_jaxpr(fun)(*args), target, check=verify)[1]


def made(fun, *args, platform="cpu"):
    return {note.rule for note in notes(fun, *args, target=Target(platform)) if note.made}


def compiled(fun, *args, donate=()):
    return jax.jit(fun, donate_argnums=donate).lower(*args).compile()


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def assert_close(actual, expected, tolerance=1e-5):
    """Equal but for the order of sums, with NaN and infinity in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = (np.asarray(z).astype(np.float64) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        np.testing.assert_array_equal(*(np.asarray(z).astype(np.float64) for z in (x, y)))


def assert_cured(step, *calls):
    """`step(state, *args)` is in place once transformed, and equal for each tuple of arguments."""
    ours, plain = so.jit(so.in_place(step)), jax.jit(step)
    so.assert_in_place(ours, *calls[0])
    for state, *args in calls:
        assert_equal(ours(jax.tree.map(jax.numpy.copy, state), *args), plain(state, *args))

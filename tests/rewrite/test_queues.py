"""Queues that shift and buffers that are reset cost only the rows that change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_equal, compiled, made, notes
from helpers import host_waits, normal
from hlo_passes import in_loops, passes
from jax import lax

import stateops as so

ROWS, WIDTH, LANES = 1024, 32, 4
SIZE = ROWS * WIDTH


def replay(x, row, i):
    """As QDax inserts: it rolls by nothing until the buffer is full."""
    position = jnp.minimum(ROWS - 6 + 2 * i, ROWS)
    shift = jnp.minimum(0, ROWS - position - 2)
    rows = jnp.stack([row, -row])
    return lax.dynamic_update_slice_in_dim(jnp.roll(x, shift, 0), rows, position + shift, 0)


def only_if_full(x, row, i):
    x = lax.cond(i > 2, lambda: jnp.roll(x, -i, 0), lambda: x)
    return x.at[ROWS - 1 - i].add(row)


def with_a_reset(x, row, i):
    x = jnp.roll(x, 1, 0).at[0].set(row)
    return lax.cond(i % 5 == 3, jnp.zeros_like, lambda x: x, x)


def in_an_inner_loop(x, row, i):
    return lax.fori_loop(0, i % 3, lambda k, x: jnp.concatenate([x[1:], k * row[None]]), x)


PUSHES = {
    "roll": lambda x, row, i: jnp.roll(x, 1, 0).at[0].set(row),
    "roll back": lambda x, row, i: jnp.roll(x, -2, 0).at[-1].add(row),
    "traced roll": lambda x, row, i: jnp.roll(x, 500 * i - 2000, 0).at[i].set(row),
    "flat roll": lambda x, row, i: jnp.where(row[0] > 0, jnp.roll(x, WIDTH).at[0].set(row), x),
    "append": lambda x, row, i: jnp.concatenate([x[1:], row[None]]),
    "prepend": lambda x, row, i: jnp.vstack([row, x[:-1]]),
    "append and cut": lambda x, row, i: jnp.concatenate([x, row[None]])[-ROWS:],
    "overwrite": lambda x, row, i: x.at[1:].set(x[:-1]).at[0].add(row),
    "our operator": lambda x, row, i: so.at(jnp.roll(x, 1, 0))[jax.ds(i, 2)].set(row),
    "replay": replay,
    "cond": only_if_full,
    "where": lambda x, row, i: jnp.where(row[0] > 0, jnp.concatenate([x[1:], row[None]]), x),
    "reset": with_a_reset,
    "inner loop": in_an_inner_loop,
}


def filling(push):
    def fill(x, rows, first):
        def step(x, item):
            row, i = item
            seen = x[-1] + x[i] + x[jnp.array([0, 3])].sum(0)
            x = push(x, row, i)
            return x, seen + x[:2].sum(0)

        return lax.scan(step, x, (rows, first + jnp.arange(len(rows))))

    return fill


def whole_numbers(*shape, seed=0):
    return jnp.round(8 * normal(*shape, seed=seed))


@pytest.mark.parametrize("batch", [(), (LANES,)], ids=["alone", "vmap"])
@pytest.mark.parametrize("name", PUSHES)
@pytest.mark.sweep(4)
def test_a_loop_moves_no_rows(name, batch):
    fill = jax.vmap(filling(PUSHES[name])) if batch else filling(PUSHES[name])
    first = np.arange(LANES) if batch else 0
    args = whole_numbers(*batch, ROWS, WIDTH), whole_numbers(*batch, 9, WIDTH, seed=1), first
    ours = compiled(so.in_place(fill), *args)
    assert not in_loops(ours, args[0].size // 2)
    assert_equal(ours(*args), jax.jit(fill)(*args))


def test_a_queue_that_is_read_whole_is_left_with_a_reason():
    def fill(x, rows):
        return lax.scan(lambda x, row: (PUSHES["append"](x, row, 0), x @ row), x, rows)

    (note,) = notes(fill, normal(ROWS, WIDTH), normal(9, WIDTH))
    assert not note.made and "most of the queue" in note.reason


def test_a_roll_by_zero_moves_nothing():
    args = whole_numbers(ROWS, WIDTH), whole_numbers(WIDTH), 0
    ours = compiled(so.in_place(replay), *args, donate=0)
    assert all(x.in_branch for x in passes(ours, SIZE // 2))
    for i in (0, 2, 3):
        assert_equal(ours(jnp.copy(args[0]), args[1], i), replay(*args[:2], i))
    assert not host_waits(so.in_place(replay), *args)


FRESH = {
    "zeros": lambda row, start: jnp.zeros((ROWS, WIDTH)),
    "a first row": lambda row, start: jnp.zeros((ROWS, WIDTH)).at[0].set(row),
    "a shared start": lambda row, start: jnp.broadcast_to(
        jnp.arange(WIDTH, dtype=float), start.shape
    ),
    "a start of its own": lambda row, start: start,
}


@pytest.mark.parametrize("name", FRESH)
@pytest.mark.sweep(2)
def test_a_reset_touches_only_what_is_done(name):
    @jax.vmap
    def step(x, start, row, i, done):
        x = x.at[i].set(row)
        return lax.cond(done, lambda: FRESH[name](row, start), lambda: x)

    x, start = (normal(2 * LANES, ROWS, WIDTH, seed=seed) for seed in (0, 1))
    args = start, normal(len(x), WIDTH), np.arange(len(x))
    ours = compiled(so.in_place(step), x, *args, args[2] > 0, donate=0)
    assert not passes(ours, x.size // 2)
    for done in (args[2] % 3 == 0, args[2] < 0, args[2] >= 0):
        assert_equal(ours(jnp.copy(x), *args, done), step(x, *args, done))


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, done: jnp.where(done[:, None, None], 0, 2 * x),
        lambda x, done: (jnp.where(done[:, None, None], 0, x), x),
        lambda x, done: jnp.where(done[:, None, None], 0, x).sum(),
        lambda x, done: jnp.where(x > 0, 0, x),
    ],
)
def test_another_select_is_left_alone(fun):
    assert not made(fun, normal(LANES, ROWS, WIDTH), np.arange(LANES) > 1)

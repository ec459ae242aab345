"""Programs that nearly fit a rule, and would be wrong or slower if it took them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_equal, made
from helpers import normal
from jax import lax
from jax.experimental import io_callback

import stateops as so

TABLE = jnp.round(4 * normal(4096, 32))
IDS = np.array([3, 3, 5])


def gradient(table, scale=1):
    return jnp.zeros_like(table).at[IDS].add(1) * scale


def sum_that_is_read_through_a_reshape(table):
    def add(total, _):
        flat = total.at[IDS].add(1).ravel()
        return flat.reshape(table.shape), flat[3 * 32]

    total, seen = lax.scan(add, jnp.zeros_like(table), length=5)
    return table - 0.5 * total, seen


def finite_after_an_infinite_scale(table):
    scaled = gradient(table, 1 / (0 * table[0, 0]))
    return jnp.isfinite(scaled).any(), jnp.isnan(scaled).sum()


def flattened_and_broadcast(table):
    return (gradient(table).reshape(1, -1) * jnp.ones((3, 1))).sum()


def quotient_of_a_negative_zero(table):
    return (1 / gradient(table, jnp.clip(table[0, 0], -2, -1))).max()


def history_with_an_idle_inner_loop(table):
    def save(x, i):
        x = lax.fori_loop(0, 2, lambda _, x: lax.cond(i > 3, lax.stop_gradient, jnp.copy, x), x)
        return x.at[i].add(1).at[i + 1].add(1), x

    history = lax.scan(save, table, jnp.arange(16))[1]
    return lax.scan(lambda _, x: (None, x[:20, 0]), None, history, reverse=True)[1]


def lookup_after_a_long_iteration(table):
    x = table
    for _ in range(24):
        x = jnp.maximum(x, -x) - 1
    return x[np.arange(200)], jnp.where(table[0, 0] > 0, table.at[1].set(1), table)


WRONG = [
    *(sum_that_is_read_through_a_reshape, finite_after_an_infinite_scale, flattened_and_broadcast),
    *(quotient_of_a_negative_zero, history_with_an_idle_inner_loop, lookup_after_a_long_iteration),
]


@pytest.mark.parametrize("fun", WRONG)
def test_the_results_are_equal(fun):
    assert_equal(jax.jit(so.in_place(fun))(TABLE), jax.jit(fun)(TABLE))


def test_a_callback_whose_result_is_unused_sees_every_write():
    seen = []

    def record(cache):
        seen.append(float(cache.sum()))
        return np.int32(0)

    def step(cache, i):
        cache = cache.at[0, i].set(1).at[1, i].set(2)
        io_callback(record, jax.ShapeDtypeStruct((), np.int32), cache, ordered=True)
        return cache, cache[0] @ TABLE[0] + cache[1] @ TABLE[0]

    run = jax.jit(so.in_place(lambda cache: lax.scan(step, cache, jnp.arange(4))))
    jax.block_until_ready(run(jnp.zeros((2, 1024, 32))))
    assert seen == [96, 192, 288, 384]


def masked_state(x, y, rows):
    return lax.scan(lambda x, _: (jnp.where(rows[:, None], 0, x) + y[0], None), x, length=8)[0]


def shifted_columns(x, y, rows):
    def step(x, _):
        return jnp.concatenate([x[:, 1:], x[:, :1] + 1], 1), None

    return lax.scan(step, x.reshape(-1, 4), length=8)[0]


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, y, rows: jnp.where(rows[:, None], x, 0),
        lambda x, y, rows: y + jnp.where(rows[:, None], x, 0),
        lambda x, y, rows: y + jnp.roll(x, rows.sum(), 0),
        lambda x, y, rows: y + jnp.where(jnp.arange(128)[:, None] == rows.sum(), 0, x),
        masked_state,
        shifted_columns,
    ],
)
def test_what_xla_fuses_is_left_alone(fun):
    assert not made(fun, *[TABLE.reshape(128, -1)] * 2, np.arange(128) > 9)

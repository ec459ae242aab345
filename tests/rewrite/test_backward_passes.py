"""The gradient of a loop touches what its forward pass touched, for every read and write."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, compiled, temporaries
from helpers import normal
from hlo_passes import in_loops
from jax import lax
from jax.test_util import check_grads

import stateops as so

ROWS, WIDTH, STEPS = 4096, 16, 12
SIZE = ROWS * WIDTH
COLUMNS = np.arange(WIDTH)
# Rows are read soon after they are written, and some are written twice.
PLACES = np.array([3, 4, 3, 5, 4, 6, ROWS - 1, 7, 5, 2, 3, 4], np.int32)


def several(i):
    return jnp.stack([i, i // 2, i])


def segment(*numbers):
    return [jnp.reshape(x, 1) for x in numbers]


def ragged_write(x, i, row):
    return so.sequence_slice(jnp.stack([row, -row]), x, *segment(1 + i % 2, 0, i), mode="drop")


def ragged_read(x, i):
    return so.sequence_slice(x, jnp.zeros((2, WIDTH)), *segment(2, i - 1, 0), mode="drop").sum(0)


def through_a_branch(x, i, row):
    return lax.cond(row[0] > 0, lambda: x.at[i].set(row), lambda: x)


def through_a_loop(x, i, row):
    return lax.fori_loop(0, 2, lambda k, x: x.at[i - k].add(row), x)


def in_halves(x, i, row):
    return x.reshape(2 * ROWS, -1).at[2 * i].set(row[: WIDTH // 2]).reshape(x.shape)


def for_each_half(x, i, row):
    def write(x, row):
        return lax.cond(row[0] > 0, lambda: x.at[i].set(row), lambda: x)

    return jax.vmap(write)(x.reshape(2, -1, WIDTH), jnp.stack([row, -row])).reshape(x.shape)


# Ours, which need no `in_place`.
OUR_READS = {
    "at": lambda x, i: so.at(x)[i - 1].get(),
    "at, several": lambda x, i: so.at(x)[several(i)].get().sum(0),
    "at, two indices": lambda x, i: so.at(x)[(i - COLUMNS) % ROWS, COLUMNS].get(),
    "at, ds": lambda x, i: so.at(x)[jax.ds(i - 1, 2)].get().sum(0),
}
OUR_WRITES = {
    "at.set": lambda x, i, row: so.at(x)[several(i)].set(row),
    "at.set, where": lambda x, i, row: so.at(x)[i].set(row, where=row[0] > 0),
    "at.set, two indices": lambda x, i, row: so.at(x)[i - COLUMNS % 2, COLUMNS].set(row),
    "at.set, ds": lambda x, i, row: so.at(x)[jax.ds(i, 2)].set(row),
    "at.add": lambda x, i, row: so.at(x)[several(i)].add(row),
    "at.multiply": lambda x, i, row: so.at(x)[several(i)].multiply(row),
    "at.min": lambda x, i, row: so.at(x)[several(i)].min(row),
    "at.max": lambda x, i, row: so.at(x)[i].max(row),
    "at.swap": lambda x, i, row: so.at(x)[i].swap(row)[0],
    "at.apply": lambda x, i, row: so.at(x)[i].apply(lambda old: jnp.sin(old * row)),
    "sequence_slice": ragged_write,
}
READS = {
    "index": lambda x, i: x[i - 1],
    "several": lambda x, i: x[several(i)].sum(0),
    "two indices": lambda x, i: x[(i - COLUMNS) % ROWS, COLUMNS],
    "fill": lambda x, i: x.at[several(i) + 1].get(mode="fill", fill_value=1).sum(0),
    "slice": lambda x, i: x[3:5].sum(0),
    "ds": lambda x, i: x[jax.ds(i, 2)].sum(0),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, (i - COLUMNS % 2)[None], 0)[0],
    "sequence_slice": ragged_read,
    **OUR_READS,
}
WRITES = {
    "set": lambda x, i, row: x.at[i].set(row),
    "set, several": lambda x, i, row: x.at[several(i)].set(jnp.stack([row, -row, 2 * row])),
    "set, dropped": lambda x, i, row: x.at[i + 1].set(row, mode="drop"),
    "set, clipped": lambda x, i, row: x.at[i + 1].set(row, mode="clip"),
    "set, two indices": lambda x, i, row: x.at[i - COLUMNS % 2, COLUMNS].set(row),
    "set, static": lambda x, i, row: x.at[3].set(row),
    "add": lambda x, i, row: x.at[several(i)].add(row),
    "subtract": lambda x, i, row: x.at[several(i)].subtract(row),
    "multiply": lambda x, i, row: x.at[i].multiply(row),
    "divide": lambda x, i, row: x.at[i].divide(2 + row),
    "power": lambda x, i, row: x.at[i].power(2),
    "min": lambda x, i, row: x.at[several(i)].min(row),
    "max": lambda x, i, row: x.at[i].max(row),
    "dynamic_update_slice": lambda x, i, row: lax.dynamic_update_slice(
        x, jnp.tile(row, (2, 1)), (i, 0)
    ),
    "where": lambda x, i, row: jnp.where(row[0] > 0, x.at[i].set(row), x),
    "where, add": lambda x, i, row: jnp.where(row[0] > 0, x.at[i].add(row), x),
    "where, at": lambda x, i, row: jnp.where(row[0] > 0, so.at(x)[i].set(row), x),
    "mask": lambda x, i, row: jnp.where(jnp.arange(ROWS)[:, None] == i, row, x),
    "cond": through_a_branch,
    "vmap of cond": for_each_half,
    "loop": through_a_loop,
    "reshaped": in_halves,
    **OUR_WRITES,
}


def gradient(read, write, wrap=lambda body: body):
    def loss(x, weights, inputs):
        def body(x, item):
            i, row = item
            row = jnp.tanh(read(x, i) * weights + row)
            return write(x, i, row), row

        x, rows = lax.scan(wrap(body), x, (PLACES, inputs))
        return jnp.sin(x).sum() + rows.sum()

    return jax.grad(loss, (0, 1, 2))


def arguments():
    return normal(ROWS, WIDTH), normal(WIDTH, seed=1), normal(STEPS, WIDTH, seed=2)


def assert_linear(fun, args, transform=so.in_place):
    program = compiled(transform(fun), *args)
    assert not in_loops(program, SIZE // 2)
    assert temporaries(program) < 6 * 4 * SIZE
    assert_close(program(*args), jax.jit(fun)(*args), 1e-4)


@pytest.mark.parametrize("name", READS)
@pytest.mark.sweep(2)
def test_a_read(name):
    assert_linear(gradient(READS[name], WRITES["set"]), arguments())


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.sweep(3)
def test_a_write(name):
    assert_linear(gradient(READS["index"], WRITES[name]), arguments())


@pytest.mark.parametrize(
    ("read", "write"), [*((x, "at.set") for x in OUR_READS), *(("at", x) for x in OUR_WRITES)]
)
@pytest.mark.sweep(2)
def test_our_own_need_no_transformation(read, write):
    program = compiled(gradient(OUR_READS[read], OUR_WRITES[write]), *arguments())
    assert not in_loops(program, SIZE // 2)


def test_two_indices_have_the_gradient_of_plain_indexing():
    ours, plain = (gradient(READS[x], WRITES["set"]) for x in ("at, two indices", "two indices"))
    assert_close(jax.jit(ours)(*arguments()), jax.jit(plain)(*arguments()))


RING_STEPS = {
    "get": lambda ring, row: (ring.push(row), ring.get((ring.cursor[None] - 2) % ROWS)),
    "latest": lambda ring, row: (ring.push(row), ring.latest(3)),
    "swap": lambda ring, row: ring.swap(row),
    "sample": lambda ring, row: (ring.push(row), ring.sample(jax.random.key(0), 2)),
    "runs": lambda ring, row: (ring.push(row), ring.sample(jax.random.key(0), 2, length=2)),
    "set": lambda ring, row: (ring.set(ring.cursor[None] + 1, row).push(row), ring.latest(1)),
}


@pytest.mark.parametrize("name", RING_STEPS)
@pytest.mark.sweep(1)
def test_a_ring_as_a_delay_line(name):
    def loss(x, weights, inputs):
        def body(carry, row):
            ring, echo = carry
            ring, delayed = RING_STEPS[name](ring, jnp.tanh(weights * echo + row)[None])
            return (ring, delayed.reshape(-1, WIDTH).sum(0)), echo

        ring = so.RingBuffer.create(ROWS, x[0]).push(x)
        return lax.scan(body, (ring, weights), inputs)[1].sum()

    fun, args = jax.grad(loss, (0, 1, 2)), arguments()
    assert_linear(fun, args)
    check_grads(
        jax.jit(lambda w: loss(args[0], w, args[2])), args[1:2], 1, ["rev"], 0.02, 0.02, 1e-3
    )

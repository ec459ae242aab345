"""Each family of rewrites removes its copy, gives equal results, and says what it missed."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traps
from checks import BAD_INDICES, ROWS, WIDTH, assert_cured, assert_equal, made, notes, table
from helpers import assert_bits, host_waits, noise, normal
from jax import lax
from jax.extend.core import jaxpr_as_fun
from rewrites import CURED
from versions import holds, require_nnx

import stateops as so
from stateops._dispatch.target import Target
from stateops._rewrite.driver import rewrite

ROW = np.linspace(-1, 1, WIDTH, dtype=np.float32)


def at_bad_indices(state, *args):
    return [(state, np.int32(i), *args) for i in BAD_INDICES]


@pytest.mark.parametrize("name", CURED)
@pytest.mark.sweep(6)
def test_a_trap_is_cured(name):
    trap = traps.TRAPS[name]
    state = jax.tree.map(lambda x: (9 * normal(*x.shape)).astype(x.dtype), trap.inputs(1024)[0])
    assert_cured(trap.faulty, *at_bad_indices(state, normal(traps.WIDTH, seed=1)))


def read_by_product(x, i):
    new = x.at[i].set(ROW)
    return new, new[i - 1, 0] + x @ ROW


def read_before_loop(x, i):
    return lax.fori_loop(0, i % 3, lambda k, x: x.at[k].set(ROW), x), x[i]


def read_between_writes(x, i):
    y = x.at[i].set(ROW)
    z = y.at[i + 1].add(ROW)
    return z, (x[jnp.argmax(x[i])] + x[i], y[i + 1], z[0])


def select_after_reading(x, i):
    new = x.at[jnp.array([i, 0, i])].add(ROW).at[1, :3].multiply(2)
    return jnp.where(new[i, 0] > 0, new, x), None


def select_by_column(x, i):
    return jnp.where(ROW > 0, x.at[i].max(0), x.at[i + 1].set(ROW)), None


def masks_in_a_row(x, i):
    x = jnp.where(jnp.arange(ROWS)[:, None] != i, x, ROW)
    return jnp.where((jnp.arange(ROWS)[:, None] == i + 1) & (x > 0), 0, x), None


def write_in_the_first_branch(x, i):
    return lax.cond(i > 0, lambda: (x, 1.0), lambda: (x.at[i].set(ROW), x[0, 0]))


def gradient_of_a_recurrence(x, i):
    def recur(x):
        return lax.scan(lambda x, k: (x.at[k].set(2 * x[k - 1]), None), x, i + jnp.arange(3))[0]

    return jax.vjp(recur, x)[1](x)[0], None


@pytest.mark.parametrize(
    "step",
    [
        *(read_by_product, read_before_loop, read_between_writes, select_after_reading),
        *(select_by_column, masks_in_a_row, write_in_the_first_branch, gradient_of_a_recurrence),
    ],
)
@pytest.mark.sweep(3)
def test_a_step_on_one_buffer(step):
    assert_cured(step, *at_bad_indices(table()))


def nested_selects(x, i):
    new = x.at[i].set(ROW)
    new = jnp.where(new[i, 0] < new[0, 0], new, x)
    for bound in range(3):
        new = lax.select_n(jnp.clip(i - bound, 0, 1), x, new)
    return new, None


def test_nested_selects_undo_a_write_once():
    assert_cured(nested_selects, *at_bad_indices(table()))
    rewritten, _ = rewrite(jax.make_jaxpr(nested_selects)(table(), 3), Target("cpu"))
    writes = [x for x in rewritten.eqns if x.primitive.name in ("scatter", "dynamic_update_slice")]
    assert len(writes) == 2


def solver(x, i):
    """It keeps an accepted history beside the one that it tries, as Optimistix does."""

    def step(histories, k):
        accepted, tried = histories
        new = tried.at[i + k].set(ROW * k)
        accepted = jnp.where(k % 3 > 0, new, accepted)
        return (accepted, jnp.where(k % 3 > 0, new, tried)), accepted[i + 1]

    (accepted, _), rows = lax.scan(step, (x, x), jnp.arange(8))
    return accepted, rows


def test_carries_that_are_always_equal_are_kept_once():
    assert "merge_twins" in made(solver, table(), 3)
    assert_cured(solver, *at_bad_indices(table()))


def attend(h, layer, i):
    layer = layer.at[i].set(h)
    return layer[i - 1] + layer.max(0), layer


def scan_backwards(x, i):
    return lax.scan(lambda h, layer: attend(h, layer, i), ROW, x, reverse=True)[::-1]


def scan_with_a_branch(x, i):
    def body(h, layer):
        return lax.cond(h[0] < 0, lambda: attend(h, layer, i), lambda: (h, layer))

    return lax.scan(body, ROW, x)[::-1]


def scan_in_a_scan(x, i):
    return lax.scan(lambda _, group: (None, scan_backwards(group, i)[0]), None, x)[1], None


def restack_in_any_order(x, i):
    h, layers = ROW, list(x)
    for k in (1, 0):
        h, layers[k] = attend(h, layers[k], i)
    return jnp.stack(layers), h


def mask_for_each_slot(x, i):
    return jnp.where(jnp.arange(ROWS)[:, None] == (i + jnp.arange(2))[:, None, None], ROW, x), None


@pytest.mark.parametrize(
    "step",
    [scan_backwards, scan_with_a_branch, scan_in_a_scan, restack_in_any_order, mask_for_each_slot],
)
@pytest.mark.sweep(2)
def test_a_step_on_a_stack(step):
    assert_cured(step, *at_bad_indices(table(2, 2) if step is scan_in_a_scan else table(2)))


def test_the_cache_of_stock_flax_under_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.MultiHeadDotProductAttention(1, decode=True)(x), None

    model = nn.scan(Block, {"params": 0, "cache": 0}, split_rngs={"params": True}, length=3)()
    types = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, ROWS, WIDTH)), None)
    state = jax.tree.map(lambda x: normal(*x.shape).astype(x.dtype), types)

    def step(state, x):
        (y, _), new = model.apply(state, x, None, mutable="cache")
        return state | new, y

    assert_cured(step, (state, normal(1, 1, WIDTH)))


@pytest.mark.slow
def test_the_cache_of_stock_nnx_under_scan():
    nnx = require_nnx()

    @nnx.vmap
    def create(key):
        layer = nnx.MultiHeadAttention(1, WIDTH, decode=True, rngs=nnx.Rngs(key), keep_rngs=False)
        layer.init_cache((1, ROWS, WIDTH))
        return layer

    graph, state = nnx.split(create(jax.random.split(jax.random.key(0), 3)))

    def step(state, x):
        layers = nnx.merge(graph, state, copy=True)
        y = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, layers)
        return nnx.state(layers), y

    assert not so.explain(step, state, normal(1, 1, WIDTH)).ok
    assert_cured(step, (state, normal(1, 1, WIDTH)))


def test_a_sparse_gradient_rounds_repeated_indices_alike_and_spreads_nan():
    def step(x, ids, g, rate):
        return x - rate * jnp.zeros_like(x).at[ids].add(g), None

    ids, g = np.array([5, 5, -1, ROWS, 5, ROWS - 1]), normal(6, WIDTH)
    calls = [(table(), ids, g, np.float32(rate)) for rate in (0.25, 0, np.inf, np.nan)]
    assert_cured(step, *calls)
    assert made(step, *calls[0]) >= {"update_rows"}


def test_repeated_updates_of_a_narrow_float_are_summed_before_they_meet_the_buffer():
    def step(x, ids, wanted):
        x = x + jnp.zeros_like(x).at[ids].add(1)
        return jnp.where(wanted, x.at[5].set(1), x)

    x = jnp.full((2 * ROWS, WIDTH), 256, jnp.bfloat16)
    assert jax.jit(so.in_place(step))(x, np.zeros(64, int), True)[0, 0] == 320


@pytest.mark.parametrize("layers", [4, 6])
def test_a_batched_loop_in_a_layer_masks_its_own_elements(layers):
    def fill(row, limit):
        return lax.fori_loop(0, limit, lambda k, row: row.at[k].set(1), row)

    def step(stack, limits):
        return lax.scan(lambda _, x: (None, jax.vmap(fill)(x, limits)), None, stack)[1]

    filled = jax.jit(so.in_place(step))(jnp.zeros((layers, 4, 2048)), jnp.arange(4))
    assert filled.sum(-1).tolist() == [[0, 1, 2, 3]] * layers


def test_on_a_gpu_a_sparse_gradient_spreads_nan_without_a_branch():
    def step(x, ids, g, rate):
        return x - rate * jnp.zeros_like(x).at[ids].add(g)

    args = table(3).reshape(-1, WIDTH)[5:], np.array([5, 5, -1, 9 * ROWS]), normal(4, WIDTH)
    rewritten, found = rewrite(jax.make_jaxpr(step)(*args, 1.0), Target("cuda"))
    assert "update_rows" in {note.rule for note in found if note.made}
    run = jax.jit(jaxpr_as_fun(rewritten))
    for rate in (0.25, np.inf, np.nan):
        assert_equal(run(*args, rate)[0], jax.jit(step)(*args, rate))
    assert not host_waits(so.in_place(step), *args, 1.0)


def test_sgd_needs_no_temporary_like_the_table():
    def step(x, ids):
        return x - 0.5 * jax.grad(lambda x: (x[ids] * x[ids + 1]).sum())(x)

    args = jnp.round(table(16).reshape(-1, WIDTH) * 8), np.arange(300) % 200
    old, new = (
        jax.jit(f, donate_argnums=0).lower(*args).compile() for f in (step, so.in_place(step))
    )
    assert new.memory_analysis().temp_size_in_bytes < old.memory_analysis().temp_size_in_bytes
    assert_equal(new(jnp.copy(args[0]), args[1]), old(*args))


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int4", "bfloat16", "float32"])
def test_what_is_only_moved_keeps_its_bits(dtype):
    def step(x, rows, wanted):
        return jnp.where(wanted, x.at[:, jnp.array([7, 9, 7, ROWS])].set(rows), x), None

    x, rows = noise((2, ROWS, WIDTH), dtype), noise((2, 4, WIDTH), dtype, seed=1)
    expected, ours = x.copy(), so.jit(so.in_place(step))
    expected[:, [9, 7]] = rows[:, 1:3]
    so.assert_in_place(ours, x, rows, True)
    assert_bits(ours(x, rows, True)[0], expected)
    assert_bits(ours(x, rows, False)[0], x)


def reads_old_at_new(x, i):
    new = x.at[i].set(1)
    return new, x[new[0].argmax()]


def returns_the_gradient(x, i):
    g = jnp.zeros_like(x).at[i].add(1)
    return x - g, g


@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (reads_old_at_new, "needs the new one"),
        (lambda x, i: (x.at[i].set(1), x), "returned too"),
        (lambda x, i: (x.at[i].set(1), x.at[i].set(2)), "written twice"),
        (lambda x, i: x.at[i].set(x[i + 1].at[0].set(1)), "another place"),
        (lambda x, i: jnp.stack([x[1].at[i].set(1), x[0]]), "another order"),
        (lambda x, i: x.astype(jnp.float16).at[0, i].set(1).astype(x.dtype), "may change"),
        (lambda x, i: returns_the_gradient(x[0], i), "used elsewhere"),
    ],
)
def test_a_miss_has_a_reason_an_argument_and_a_line(fun, reason):
    (note, *_) = [x for x in notes(fun, table(2), 0) if reason in x.reason]
    assert (note.made, note.argument) == (False, 0)
    assert "test_rewrites.py:" in note.source


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, i: x.at[i].set(x[i + 1]),
        lambda x, i: (x * 2, x[i]),
        lambda x, i: jnp.where(jnp.arange(ROWS)[:, None] <= i, 0, x),
        lambda x, i: jnp.where(jnp.arange(ROWS)[:, None] == i, 0, x).sum(),
        lambda x, i: jnp.where(jnp.arange(ROWS).astype(jnp.int8)[:, None] == i, 0, x),
        lambda x, i: x + jnp.zeros_like(x).at[jnp.array([i, 0])].add(1),
        lambda x, i: x + jax.nn.one_hot(i, ROWS)[:, None] * x[0],
        lambda x, i: traps.choose_buffer(x[:64], i, ROW),
    ],
)
def test_the_rest_is_left_alone(fun):
    jaxpr = jax.make_jaxpr(fun)(table(), 0)
    assert rewrite(jaxpr, Target("cpu"))[0] is jaxpr


def test_a_read_is_left_to_an_xla_that_orders_it():
    ordered = made(lambda x, i: (x.at[i].set(1), x[i]), table(), 0) == {"order_reads"}
    assert ordered == holds("a CPU copies a buffer to read a row before a write")


@pytest.mark.parametrize("target", [Target("cuda"), Target("cpu", exported=True)])
def test_the_kernel_is_only_for_a_cpu_that_runs_the_program(target):
    args = lambda x: x.at[1].set(1), table(2).reshape(-1, WIDTH).astype(jnp.float8_e5m2)
    assert made(*args) == {"use_kernel"}
    assert not any(note.made for note in notes(*args, target=target))

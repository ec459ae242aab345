"""Each safety condition of a rule has a program that is right with it, and wrong without it."""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import add_jaxvals_p
from mutants import mutated
from reference import evaluate
from sweep import watched

from stateops._dispatch.target import Target
from stateops._rewrite.driver import all_stages, rewrite
from stateops._rewrite.ir.verify import verify
from stateops._xla import versions

LANES, ROWS, WIDTH = 4, 512, 64
X = np.random.default_rng(0).integers(-4, 5, (LANES, ROWS, WIDTH)).astype(np.float32)
IDS = np.array([3, 3, 5], np.int32)
POSITIONS = np.arange(ROWS)[:, None]
MUTANTS = []


def needs(module, old, new):
    """Says that the program below goes wrong if `old` becomes `new`. It gets `X`, and 1."""

    def register(program):
        MUTANTS.append(pytest.param(program, module, old, new, id=program.__name__))
        return program

    return register


def gradient(x, i, rows=1):
    return jnp.zeros_like(x).at[IDS * i].add(rows)


def repeat(body, x):
    return lax.scan(lambda x, k: body(x, k), x, jnp.arange(8))


@needs("simplify.selects", "windows.only(wanted).write", "windows.write")
def write_that_is_not_chosen(x, i):
    return jnp.where(i > 1, x.at[0, i].set(9), x)


@needs("simplify.selects", "all(windows.sizes[axis] == 1 for axis in self.axes)", "True")
def choice_within_a_row(x, i):
    return jnp.where(x[0, 0] > 0, x.at[0, i].set(9), x)


@needs("simplify.selects", "all(step.write for arm in steps for step in arm)", "True")
def select_of_a_loop_that_is_read(x, i):
    new = lax.fori_loop(0, 2, lambda k, x: x.at[0, k].set(9), x)
    return jnp.where(new[0, 0, 0] > 0, new, x)


@needs("simplify.selects", "here & there", "here")
def select_of_a_select(x, i):
    return jnp.where(i > 1, jnp.where(i > 0, x.at[0, i].set(9), x), x)


def two_histories(first, second, keeps_first):
    def step(histories, k):
        new = histories[1].at[0, k].set(9)
        return (
            jnp.where(keeps_first(k), histories[0], new),
            jnp.where(k > 3, histories[1], new),
        ), k

    return repeat(step, (first, second))


@needs("simplify.twins", "(one.initial, other.initial), ", "")
def carries_that_start_apart(x, i):
    return two_histories(x, x + 1, lambda k: k > 3)


@needs("simplify.twins", "a.node.name != b.node.name or ", "")
def carries_that_are_updated_apart(x, i):
    return two_histories(x, x, lambda k: k < 3)


@needs("simplify.masks", "sorted(varies(index, index_axes))", "[]")
def mask_with_an_index_for_each_lane(x, i):
    return jnp.where(jnp.arange(ROWS)[:, None] == (i + jnp.arange(LANES))[:, None, None], 9, x)


@needs("simplify.masks", 'node.name == ("and" if truth else "or")', 'node.name in ("and", "or")')
def mask_or_another(x, i):
    return jnp.where((jnp.arange(ROWS)[:, None] == i) | (x > 3), 9, x)


@needs("simplify.masks", "value.shape[dimension] <= jnp.iinfo(value.dtype).max + 1", "True")
def positions_that_wrap_around(x, i):
    return jnp.where(lax.iota(np.int8, ROWS)[:, None] == i.astype(np.int8), 9, x)


def fill(x, n, seen=lambda x: 1):
    return lax.fori_loop(0, n, lambda k, x: x.at[k].add(seen(x)), x)


@needs("simplify.masked_loops", "not spread.leaks.isdisjoint(first.changed)", "False")
def discarded_loop_that_others_read(x, i):
    def lane(x, wanted):
        new = fill(x, 3, lambda x: lax.psum(x[0, 0], "lanes"))
        return jnp.where(wanted, new, x)

    return jax.vmap(lane, axis_name="lanes")(x, jnp.arange(LANES) > i)


@needs("ir.lanes", "Choice.of(node, position - 1) == (self._choice, lanes)", "True")
def discarded_loop_that_another_select_keeps(x, i):
    new, wanted = jax.vmap(lambda x: fill(x, 3))(x), jnp.arange(LANES) > i
    return jnp.where(wanted[:, None, None], new, x), jnp.where(~wanted, new[:, 0, 0], 0)


@needs("ir.batched_loops", "lax.select(mask, new.load(), old.load())", "new.load()")
def batched_loop(x, i):
    return jax.vmap(fill)(x, i * jnp.arange(LANES))


@needs("legalize.batched_tests", "not loop.masks_itself or ", "")
def batched_loop_without_writes(x, i):
    return jax.vmap(lambda x, n: lax.fori_loop(0, n, lambda _, x: x + 1, x))(x, jnp.arange(LANES))


@needs("simplify.layers", "(stack.shape[0] - 1, -1) if", "(0, 1) if")
def layers_in_reverse(x, i):
    return lax.scan(lambda k, layer: (k + 1, layer.at[k].set(9)), i, x, reverse=True)[1]


@needs("simplify.layers", "not all(_same(x, corner.get(a, 0))", "False and all((x, a)")
def layer_put_back_elsewhere(x, i):
    return lax.dynamic_update_index_in_dim(x, x[i].at[0].set(9), i + 1, 0)


@needs("simplify.layers", "        if not inside:\n", "        if False:\n")
def layer_whose_return_is_dropped(x, i):
    k = 9 * i
    return x.at[k].set(x[k].at[0].set(9))


@needs("simplify.layers", "not _same(layer.corner.get(axis, 0), start)", "False")
def layers_in_another_order(x, i):
    return jnp.stack([layer.at[i].set(9) for layer in x][::-1])


@needs("simplify.casts", "not holds(wide.dtype, buffer.dtype)", "False")
def cast_that_rounds(x, i):
    return (x + 2**-14).astype(np.float16).at[0, i].set(9).astype(x.dtype)


@needs("simplify.casts", "not all(write.sets for write in writes)", "False")
def cast_for_an_addition(x, i):
    return x.astype(np.int16).astype(x.dtype).at[0, i].add(9).astype(np.int16)


@needs("simplify.sparse.sums", " or is_narrow_float(result.dtype):", ":")
def narrow_sum(x, i):
    x = lax.optimization_barrier(jnp.full(x.shape[1:], 256, jnp.bfloat16).repeat(2, 0))
    return x + jnp.zeros_like(x).at[i * IDS.repeat(130)].add(1)


@needs("simplify.sparse.sums", "sum(view.users.values()) > 1 for", "False for")
def sum_that_its_loop_reads(x, i):
    total, seen = repeat(lambda x, _: (x.at[IDS].add(1), x[3, 0]), jnp.zeros_like(x[0]))
    return x[0] - 2 * total, seen


@needs("simplify.sparse.background", "if limits.is_finite if", "if True if")
def infinite_rate(x, i):
    return x[0] - gradient(x[0], i) * (1 / (x[0, 0, 0] * 0))


@needs("simplify.sparse.background", "operands[position].equals(neutral) and ", "")
def update_of_every_row(x, i):
    return x[0] + (gradient(x[0], i) + 1)


@needs("simplify.sparse.rows", "looked_up is not None or may_repeat(patches)", "False")
def square_of_repeats(x, i):
    return x[0] - gradient(x[0], i) ** 2


@needs("simplify.sparse.uses", " or not is_kept_by(user, background)", "")
def sum_of_a_background_of_ones(x, i):
    return (gradient(x[0], i) + 1).sum()


@needs("simplify.sparse.disguises", " and node.results[0].shape == flats[0].shape", "")
def flattened_and_broadcast(x, i):
    return (gradient(x[0], i).reshape(1, -1) * jnp.ones((3, 1))).sum()


@needs("simplify.sparse.transposes", "any(low < 0 or high < 0 for low, high, _ in config)", "False")
def padding_that_cuts(x, i):
    return add_jaxvals_p.bind(x[0], lax.pad(x[1, :3], 0.0, [(-1, ROWS - 2, 0), (0, 0, 0)]))


@needs("simplify.sparse.rereads", " or not reads_rows(read, tuple(write.indexed))", "")
def several_rows_of_a_dropped_copy(x, i):
    x = x[0]
    return x.at[i].set(9), lax.dynamic_slice_in_dim(x.at[i + 1].set(7), i, 3)


@needs("simplify.lookups", " or maker.name not in ELEMENTWISE", "")
def lookup_in_a_reversal(x, i):
    return lax.dynamic_slice_in_dim(lax.rev(x[0], [0]), i, 2)


@needs("simplify.gates", "return operands[0], False", "return operands[0], True")
def one_half_twice(x, i):
    wanted = i > 0
    return jnp.where(wanted, x, 0).at[0, 0].set(9) + jnp.where(~wanted, 0, x)


def with_history(write):
    def program(x, i):
        def step(x, k):
            return write(x, k + i), (x * x).sum()

        return jax.grad(lambda x: repeat(step, x)[1].sum())(x[0])

    return program


@needs("simplify.undo.stacks", "in reversed(entries) if undoes else entries", "in entries")
def two_writes_to_one_row(x, i):
    return with_history(lambda x, k: x.at[k].add(1).at[k].add(2))(x, i)


@needs("simplify.undo.log", "origin is not carry.old", "False")
def history_with_a_dense_step(x, i):
    return with_history(lambda x, k: (x + 1).at[k].add(1))(x, i)


@needs("simplify.undo.log", "-1 if value.dtype == jnp.int32 else 0", "0")
def history_with_a_branch(x, i):
    return with_history(lambda x, k: lax.cond(k > 4, lambda: x.at[k].add(1), lambda: x))(x, i)


@needs("simplify.queues.queue", "any((x.new.shape, x.axis) != (shape, axis)", "any(False")
def shifts_along_two_axes(x, i):
    return repeat(lambda x, k: (jnp.roll(jnp.roll(x, k, 0), k, 1), None), x[0])[0]


@needs("simplify.queues.queue", "if axis in lanes:", "if False:")
def shift_of_some_rows(x, i):
    return repeat(lambda x, k: (jnp.where(k < POSITIONS, jnp.roll(x, 1, 0), x), None), x[0])[0]


@needs("simplify.queues.shifts", "joined.node.operands == [old, old]", "True")
def cut_of_two_buffers(x, i):
    return lax.dynamic_slice_in_dim(jnp.concatenate([x[0], x[1]]), i, ROWS)


@needs("simplify.queues.standstill", "])).any()", "])).all()")
def roll_that_only_some_lanes_make(x, i):
    return jax.vmap(lambda x, k: jnp.roll(x, k, 0))(x, i * jnp.arange(LANES))


@needs("simplify.resets", "1 + max(varies(which), default=0)", "1")
def reset_within_a_block(x, i):
    return jnp.where(x[:, :, :1] > 0, 0, x.at[0, i].set(9))


@needs("legalize.layouts.products", " and is_along_batch", "")
def repeats_that_are_summed(x, i):
    repeated = jnp.broadcast_to(x[0][:, None], (ROWS, 2, WIDTH))
    return jnp.einsum("trd,rd->t", repeated, x[1, :2])


def read_each_layer(x):
    return sum(x[k] @ X[0, 0] for k in range(LANES))


@needs("legalize.layouts.stacks", " and write.sizes[own] == 1", "")
def write_to_every_layer(x, i):
    return repeat(lambda x, k: (x.at[:, k].set(9), read_each_layer(x)), x)


@needs(
    "legalize.layouts.carries", "    require_relocatable([loop], form.shape, carry.initial)\n", ""
)
def reordered_with_a_write_across_rows(x, i):
    def step(x, k):
        x = lax.dynamic_update_slice(x.ravel(), jnp.full(3, 9.0), [WIDTH * k - 1]).reshape(x.shape)
        return x, jnp.einsum("htd,td->th", x, X[0])

    return repeat(step, x)


@needs("legalize.layouts.invariants", 'stop_at={"dynamic_slice"}', "stop_at=set()")
def layer_that_changes_with_the_iteration(x, i):
    return repeat(lambda _, k: (None, x[k % LANES] @ X[0, 0]), None)[1]


@needs("legalize.narrow_types", "not write.sets and not adds_once", "False")
def arithmetic_on_float8(x, i):
    return lax.optimization_barrier(x.astype(jnp.float8_e5m2)).at[0, IDS * i].add(1)


@needs("legalize.narrow_types", "if write.count > 1 and not", "if False and not")
def repeated_rows_of_float8(x, i):
    narrow = lax.optimization_barrier(x.astype(jnp.float8_e5m2))
    return narrow.at[0, IDS * i].set(narrow[1, :3])


@needs(
    "legalize.branches", "operands[0], 0, len(cond.bodies) - 1) == np", "operands[0], 0, 1) >= np"
)
def branches_that_each_write(x, i):
    return lax.cond(i > 0, lambda: x.at[0, i].add(1), lambda: x.at[1, i].add(2))


@needs("legalize.fusion", "jnp.pad(one.kept, (0, 1))", "jnp.tile(one.kept, 2)")
def addition_that_a_slice_reads(x, i):
    new = x.at[0, i].add(1)
    return new, new[0] * 2


def is_right(program):
    """Whether the program survives the rules, as they are for the oldest XLA."""
    args = X, np.int32(1)
    jaxpr = jax.make_jaxpr(program)(*args)
    habits = {name: False for name in vars(versions) if name.startswith("CPU_")}
    stages = [list(map(watched, rules)) for rules in all_stages()]
    with mock.patch.multiple(versions, **habits), warnings.catch_warnings(action="error"):
        try:
            rewritten, _ = rewrite(jaxpr, Target("cpu"), stages, verify)
            results = evaluate(rewritten, *args)
        except (RuntimeWarning, AssertionError, ValueError):
            return False
    pairs = zip(results, evaluate(jaxpr, *args), strict=True)
    return all(np.array_equal(x.astype(float), y.astype(float), equal_nan=True) for x, y in pairs)


@pytest.mark.parametrize(("program", "module", "old", "new"), MUTANTS)
@pytest.mark.sweep(6)
def test_a_program_is_right_only_with_the_condition(program, module, old, new):
    assert is_right(program)
    with mutated(module, old, new):
        assert not is_right(program)

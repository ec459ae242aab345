"""Which arguments `explain` takes for state, in steps of any signature and from any compiler."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import ShapeDtypeStruct, lax
from versions import needs_nnx, nnx

import stateops as so
from stateops.optax import lazy

pytestmark = pytest.mark.usefixtures("quick_compiles")

BUFFER, ROW = (ShapeDtypeStruct(shape, jnp.float32) for shape in ((1024, 128), (128,)))
KEY = jax.eval_shape(jax.random.key, 0)


def verdicts(*args, **kwargs):
    return {leaf.path: leaf.verdict for leaf in so.explain(*args, **kwargs).leaves}


def put(x, row):
    return x.at[row[0].astype(int)].set(row)


def roll(x, row):
    return jnp.roll(x, 1, 0).at[0].set(row)


@pytest.mark.parametrize(("write", "verdict"), [(put, "in place"), (roll, "rewritten")])
@pytest.mark.parametrize(
    "compiled",
    [
        lambda f: f,
        functools.partial(jax.jit, donate_argnums=(0, 2)),
        functools.partial(so.jit, state_argnums=(0, 2)),
    ],
)
def test_every_donated_argument_is_judged(compiled, write, verdict):
    def step(key, row, cache):
        return row.sum(), jax.random.split(key)[0], {"k": write(cache["k"], row)}

    found = verdicts(compiled(step), KEY, ROW, {"k": BUFFER})
    assert found == {"state": "in place", "cache['k']": verdict}


@pytest.mark.parametrize("compiled", [jax.jit, so.jit])
def test_a_large_undonated_argument_that_comes_back_fails(compiled):
    report = so.explain(compiled(lambda key, log, row: (key, put(log, row))), KEY, BUFFER, ROW)
    (leaf,) = [x for x in report.leaves if not x.ok]
    assert (leaf.path, leaf.verdict) == ("log", "not donated") and "Add 1 to" in leaf.remedy


@pytest.mark.parametrize("compiled", [lambda f: f, so.jit, so.jit(donate_argnums=1)])
@pytest.mark.parametrize(
    "output", [lambda x: x, lambda x: x + jnp.tanh(x), lambda x: x.T.T @ x[:128]]
)
def test_an_input_shaped_like_the_output_is_not_state(compiled, output):
    def step(cache, x):
        return {"k": put(cache["k"], x[0])}, output(x)

    report = so.assert_in_place(compiled(step), {"k": BUFFER}, BUFFER)
    assert [leaf.path for leaf in report.leaves] == ["state['k']"]


def test_frozen_weights_before_the_state_are_not_state():
    def apply(params, state, x):
        return x @ params["w"].T, {"log": put(state["log"], x)}

    step = jax.jit(apply, donate_argnums=1)
    assert verdicts(step, {"w": BUFFER}, {"log": BUFFER}, ROW) == {"state['log']": "in place"}


def test_two_arguments_never_share_a_name():
    step = jax.jit(lambda key, state: (key, state + 1), donate_argnums=(0, 1))
    assert list(verdicts(step, KEY, BUFFER)) == ["key", "state"]


def test_a_keyword_argument_is_judged():
    step = jax.jit(lambda row, *, log: roll(log, row), donate_argnames="log")
    assert verdicts(step, ROW, log=BUFFER) == {"log": "rewritten"}


def test_a_donated_batch_that_nothing_reuses_is_only_noted():
    step = jax.jit(lambda w, batch: w + batch.sum(0), donate_argnums=(0, 1))
    report = so.assert_in_place(step, ROW, BUFFER)
    assert [(x.path, x.verdict) for x in report.leaves][1:] == [("batch", "not reused")]


@pytest.mark.parametrize("shaped", [lambda s: s, lambda s: (1.0, s), lambda s: (1.0, s, 2.0)])
def test_a_plain_function_may_return_its_state_anywhere_in_a_tuple(shaped):
    found = verdicts(lambda s, row: shaped({"a": roll(s["a"], row)}), {"a": BUFFER}, ROW)
    assert found == {"state['a']": "rewritten"}


@pytest.mark.parametrize(("write", "verdict"), [(put, "in place"), (roll, "rewritten")])
@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit, so.jit])
def test_a_ref_is_judged_as_an_argument_or_in_a_closure(compiled, write, verdict):
    ref, table = jax.new_ref(jnp.zeros(BUFFER.shape)), jnp.arange(1024.0)

    def step(n, unused, log, row):
        log[...] = write(log[...], row + table[n])
        return n + 1, None

    assert verdicts(compiled(step), 0, ROW, ref, ROW)["log"] == verdict
    closed = verdicts(compiled(lambda n, row: step(n, None, ref, row)), 0, ROW)
    assert closed["<closed-over Ref float32[1024, 128]>"] == verdict


@pytest.mark.parametrize("size", [128, 257, 65536])
@pytest.mark.parametrize("compiled", [so.jit, functools.partial(jax.jit, donate_argnums=0)])
def test_a_step_may_close_over_an_array_of_any_size(compiled, size):
    table = jnp.arange(size, dtype="float32")
    assert verdicts(compiled(lambda x, i: x.at[i].set(table[i])), BUFFER, 3) == {
        "state": "in place"
    }


@needs_nnx
@pytest.mark.parametrize("options", [{}, {"graph": False}, {"graph": True, "graph_updates": False}])
@pytest.mark.parametrize(
    ("donated", "write", "verdict"),
    [(1, put, "in place"), (1, roll, "rewritten"), ((), put, "not donated")],
)
def test_an_nnx_step_is_judged_with_the_donation_that_it_has(options, donated, write, verdict):
    @nnx.jit(donate_argnums=donated, **options)
    def step(row, memory):
        memory.log[...] = write(memory.log[...], row)
        return row * memory.gain[...]

    memory = nnx.Dict(gain=nnx.Param(jnp.ones(128)), log=nnx.Variable(jnp.zeros(BUFFER.shape)))
    assert verdicts(step, jnp.ones(128), memory)["memory.log"] == verdict


def training_run(sample_first):
    def run(w):
        def body(i, carry):
            ring, w = carry
            pushed = ring.push(jnp.tanh(w + i)[None])
            batch = (ring if sample_first else pushed).sample(jax.random.key(i), 16)
            return pushed, w + batch.mean(0) + pushed.latest(1)[0]

        return lax.fori_loop(0, 100, body, (so.RingBuffer.create(1024, w), w))[1]

    return run


def test_a_buffer_that_a_step_makes_and_copies_in_a_loop_fails():
    _, local = so.explain(training_run(sample_first=True), ROW).leaves
    assert (local.ok, local.verdict, local.in_loop) == (False, "copied", True)
    assert local.path.startswith("<loop carry") and local.extra_bytes >= 100 * local.nbytes
    assert __file__ in local.source and "updated array" in local.remedy
    assert list(verdicts(training_run(sample_first=False), ROW).values()) == ["in place"] * 2


@pytest.mark.parametrize(("write", "verdict"), [(put, "in place"), (roll, "rewritten")])
def test_a_run_with_no_state_is_judged_by_its_loop_carries(write, verdict):
    def run(rows):
        return lax.scan(lambda x, row: (write(x, row), None), jnp.ones(BUFFER.shape), rows)[0].std()

    assert set(verdicts(run, jnp.ones((8, 128))).values()) == {verdict}


def embedding_step(tx):
    def step(table, opt_state, ids):
        gradient = jax.grad(lambda table: (table[ids] ** 2).sum())(table)
        updates, opt_state = tx.update(gradient, opt_state, table)
        return optax.apply_updates(table, updates), opt_state

    return step, BUFFER, jax.eval_shape(tx.init, BUFFER)


@pytest.mark.parametrize(
    ("tx", "rows", "advice"),
    [
        (optax.adam(0.1), 8, "stateops.optax.lazy .* changes the arithmetic"),
        (optax.sgd(0.1, momentum=0.9), 8, "stateops.optax.lazy"),
        (optax.sgd(0.1), 64, "merge repeated ids"),
    ],
    ids=["adam", "momentum", "sgd"],
)
def test_a_sparse_gradient_that_fails_nothing_is_listed_with_its_fix(tx, rows, advice):
    report = so.assert_in_place(*embedding_step(tx), jnp.arange(rows))
    (listed,) = [x for x in report.temporaries if x.operation == "gradient"]
    assert listed.path == "state" and __file__ in listed.source
    assert re.search(advice, listed.remedy) and listed.remedy in " ".join(str(report).split())


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
        optax.chain(optax.clip(1.0), optax.adagrad(0.1)),
        optax.apply_if_finite(optax.sgd(0.1), 3),
        lazy(optax.adam(0.1)),
    ],
    ids=["clipped", "adagrad", "if finite", "lazy adam"],
)
def test_a_dense_gradient_fails_if_the_optimiser_leaves_the_other_rows(tx):
    table, *_ = so.explain(*embedding_step(tx), jnp.arange(8)).leaves
    assert (table.ok, table.verdict) == (False, "rewritten")
    assert "The gradient is as large as the table" in table.remedy


def test_strictness_fails_any_sparse_gradient_under_sgd():
    assert not so.explain(strict=True)(*embedding_step(optax.sgd(0.1)), jnp.arange(64))


def test_scratch_that_nothing_explains_is_shown():
    def step(x, row):
        return put(x, row), jnp.sort(jnp.outer(row, jnp.tile(row, 8)))[0]

    report = so.assert_in_place(step, BUFFER, ROW)
    assert [x.operation for x in report.temporaries] == ["other scratch"]
    assert report.temporaries[0].nbytes >= 512 << 10 and __file__ in report.temporaries[0].source


OPTIMISERS = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage
lamb lars lion nadam nadamw novograd optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd
sm3 yogi"""


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISERS.split())
def test_training_with_any_optimiser_passes(name):
    tx = getattr(optax, name)(0.01)

    def step(params, opt_state, x):
        loss = lambda p: (jnp.tanh(x @ p["in"]) @ p["out"].T).std()  # noqa: E731
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = {"in": BUFFER, "out": BUFFER}
    step = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    report = so.assert_in_place(step, params, jax.eval_shape(tx.init, params), jnp.ones((8, 1024)))
    assert len(report.leaves) == len(jax.tree.leaves((params, jax.eval_shape(tx.init, params))))

"""What `explain` takes, and what it makes of it."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax
from versions import only_if

import stateops as so

BUFFER, ROW = (ShapeDtypeStruct(shape, jnp.float32) for shape in ((4096, 128), (128,)))
SIZE = 4096 * 128 * 4


def write(buffer, i):
    return buffer.at[i].set(1), None


def read_old(buffer, i):
    updated = buffer.at[i].set(1)
    return updated, updated[i // 2] - buffer[i // 3]


def verdicts(*args, **kwargs):
    return {leaf.path: leaf.verdict for leaf in so.explain(*args, **kwargs).leaves}


@pytest.mark.parametrize(
    ("compiled", "verdict"),
    [
        (lambda f: f, "in place"),
        (so.jit, "in place"),
        (functools.partial(jax.jit, donate_argnums=0), "in place"),
        (functools.partial(jax.jit, donate_argnames="buffer"), "in place"),
        (functools.partial(jax.jit, donate_argnums=1), "not donated"),
        (jax.jit, "not donated"),
        (lambda f: functools.partial(jax.jit(f)), "not donated"),
    ],
)
def test_a_step_is_judged_with_the_donation_that_it_has(compiled, verdict):
    assert verdicts(compiled(write), BUFFER, 3) == {"state": verdict}


@pytest.mark.parametrize(("donated", "verdict"), [(2, "in place"), (1, "not donated")])
def test_arguments_may_be_bound_before_the_state(donated, verdict):
    class Model:
        @functools.partial(jax.jit, static_argnums=0, donate_argnums=donated)
        def step(self, params, cache, i):
            return i, cache.at[i].set(params[0])

    step = functools.partial(Model().step, BUFFER)
    assert verdicts(step, BUFFER, 3) == {"state": verdict}


@pytest.mark.parametrize(
    "shaped", [lambda s: s, lambda s: (s, 0), lambda s: (0, (s, 0)), lambda s: {"a": 0, "next": s}]
)
def test_a_jax_function_may_return_its_state_anywhere(shaped):
    step = jax.jit(lambda s, unused, i: shaped(s | {"b": s["b"].at[i].set(1)}), donate_argnums=0)
    found = verdicts(step, {"a": ROW, "b": BUFFER}, ROW, 3)
    assert found == {"state['a']": "unchanged", "state['b']": "in place"}


def test_an_output_shaped_like_the_state_is_not_taken_for_it():
    def step(state, gradient):
        return {"gradients": {"a": 2 * gradient}}, {"a": state["a"] - gradient}

    found = verdicts(jax.jit(step, donate_argnums=0), {"a": BUFFER}, BUFFER)
    assert found == {"state['a']": "not reused"}


def test_a_donation_that_jax_cannot_use_is_explained():
    state = {"dropped": ROW, "pruned": BUFFER}
    step = jax.jit(lambda state, x: {"pruned": x + 1}, donate_argnums=0)
    dropped, pruned = so.explain(step, state, BUFFER).leaves
    assert (dropped.verdict, pruned.verdict, pruned.ok) == ("not reused", "not reused", False)
    assert "doesn't return it" in dropped.remedy
    assert "keep_unused" in pruned.remedy


def test_a_leaf_that_the_step_creates_is_noted():
    def step(state, i):
        return {"a": jnp.zeros(BUFFER.shape), "b": state["b"].at[i].set(1)}, i

    report = so.assert_in_place(step, {"b": BUFFER}, 3)
    found = [(x.path, x.verdict, x.nbytes) for x in report.leaves]
    assert found == [("state['b']", "in place", SIZE), ("state['a']", "created", SIZE)]


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda x: x.astype(jnp.int16), "comes out as int16[4096, 128]: return the type"),
        (lambda x: jnp.concatenate([x, x[:1]]), "comes out as float32[4097, 128]: make it at its"),
    ],
)
def test_a_variable_that_changes_type_or_grows_is_not_reused(change, remedy):
    def step(resources):
        resources = so.assign_variable(resources, "b", change(resources["b"]))
        resources = so.assign_variable(resources, "c", resources["c"].at[3].set(1))
        return so.assign_variable(resources, "a", jnp.ones(BUFFER.shape)), None

    resources = so.Resources({name: jnp.zeros(BUFFER.shape) for name in "bc"})
    changed, written, added = so.explain(step, resources).leaves
    assert (changed.verdict, changed.ok) == ("not reused", False)
    assert remedy in changed.remedy
    assert (written.verdict, added.verdict, added.ok) == ("in place", "created", True)


def test_leaves_of_every_kind():
    state = {"empty": jnp.zeros((0, 3)), "key": jax.random.key(0), "n": 0, "np": np.zeros(3, "i1")}

    def step(state):
        return state | {"key": jax.random.split(state["key"])[0], "n": state["n"] + 1}, None

    found = [(x.nbytes, x.verdict) for x in so.assert_in_place(step, state).leaves]
    assert found == [(0, "unchanged"), (8, "in place"), (4, "in place"), (3, "unchanged")]


@pytest.mark.parametrize("compiled", [so.jit, functools.partial(jax.jit, donate_argnums=0)])
def test_nothing_is_run_or_consumed(compiled):
    calls = []

    def step(buffer, i):
        jax.debug.callback(calls.append, i, ordered=True)
        return write(buffer, i)

    step, buffer = compiled(step), jnp.zeros(BUFFER.shape)
    so.assert_in_place(step, buffer, 3)
    jax.effects_barrier()
    assert not calls
    assert not buffer.any()
    step(buffer, 3)
    jax.effects_barrier()
    assert calls == [3]


def test_a_state_too_large_for_this_machine():
    terabyte = ShapeDtypeStruct((1 << 28, 1024), jnp.float32)
    assert so.explain(write, terabyte, 3).ok
    (leaf,) = so.explain(read_old, terabyte, 3).leaves
    assert (leaf.ok, leaf.nbytes) == (False, 1 << 40)


def test_a_finding_has_its_cost_line_and_remedy():
    (leaf,) = so.explain(read_old, BUFFER, 3).leaves
    assert (leaf.verdict, leaf.extra_bytes, leaf.in_loop) == ("copied", 2 * SIZE, False)
    assert leaf.source == f"{__file__}:{inspect.getsourcelines(read_old)[1] + 1}"
    assert "old value is still needed" in leaf.remedy

    (leaf,) = so.explain(lambda buffer: lax.scan(read_old, buffer, jnp.arange(10)), BUFFER).leaves
    assert (leaf.extra_bytes, leaf.in_loop) == (20 * SIZE, True)


@only_if("a CPU copies a buffer to write to a reshaped view")
def test_a_copy_made_for_a_reshape_names_it():
    def step(buffer, i):
        return buffer.ravel().at[i].set(1).reshape(buffer.shape), None

    (leaf,) = so.explain(step, BUFFER, 3).leaves
    assert leaf.verdict == "copied" and "A reshape" in leaf.remedy and "read" not in leaf.remedy


def test_the_source_is_never_the_call_of_explain():
    (leaf,) = so.explain(write, ShapeDtypeStruct(BUFFER.shape, jnp.float8_e4m3fn), 3).leaves
    assert leaf.source == f"{__file__}:{inspect.getsourcelines(write)[1] + 1}"


def test_small_leaves_fail_nothing():
    under, at = (ShapeDtypeStruct((rows, 128), jnp.float32) for rows in (127, 128))
    (leaf,) = so.assert_in_place(read_old, under, 3).leaves
    assert leaf.verdict == "copied"
    assert not so.explain(read_old, at, 3)
    assert not so.explain(min_bytes=0)(read_old, under, 3)
    assert so.explain(min_bytes=SIZE + 1)(read_old, BUFFER, 3)


def test_strictness_fails_the_copy_of_a_rewritten_leaf():
    def step(weights, gradient):
        return weights - gradient, weights

    (leaf,) = so.assert_in_place(step, BUFFER, BUFFER).leaves
    assert (leaf.verdict, leaf.extra_bytes) == ("copied", SIZE)
    with pytest.raises(AssertionError, match="rewrites whole anyway"):
        so.assert_in_place(strict=True)(step, BUFFER, BUFFER)
    so.assert_in_place(strict=True)(lambda w, g: (w - g, None), BUFFER, BUFFER)


def test_every_keyword_beside_a_step_is_the_steps():
    seen = []

    @so.jit(static_argnames=("strict", "min_bytes", "step", "state"))
    def step(buffer, **keywords):
        seen.append(keywords)
        return read_old(buffer, buffer[0, 0].astype(int))

    keywords = {"strict": "very", "min_bytes": 1 << 40, "step": 1, "state": 2}
    assert not so.explain(step, BUFFER, **keywords)
    assert so.explain(min_bytes=1 << 40)(step, BUFFER, **keywords)
    assert seen == [keywords]


def test_a_call_that_cannot_be_seen_into_is_no_pass():
    def step(buffer):
        return jax.pure_callback(lambda x: x, BUFFER, buffer), None

    (leaf,) = so.explain(step, BUFFER).leaves
    assert (leaf.verdict, leaf.ok) == ("unknown", False)
    assert "callback" in leaf.remedy


@pytest.mark.parametrize(
    "garble",
    [
        lambda text: None,
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("%", ""),
        lambda text: text.replace(" dynamic-update-slice(", " new-operation("),
    ],
)
def test_a_program_that_cannot_be_read_is_no_pass(monkeypatch, garble):
    as_text = jax.stages.Compiled.as_text
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda self: garble(as_text(self)))
    (leaf,) = so.explain(write, BUFFER, 3).leaves
    assert (leaf.verdict, leaf.ok) == ("unknown", False)


def test_a_transposed_cache_is_listed_apart():
    def attend(cache, i, query):
        cache = cache.at[:, i].set(query)
        return cache, jnp.einsum("sthd,shd->sht", cache, query)

    cache, query = (ShapeDtypeStruct(s, jnp.float32) for s in ((4, 512, 4, 64), (4, 4, 64)))
    report = so.assert_in_place(strict=True)(attend, cache, 3, query)
    (temporary,) = report.temporaries
    assert (temporary.path, temporary.nbytes, temporary.in_loop) == ("state", SIZE, False)
    assert so.explain(write, cache, 3).temporaries == ()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.explain(write), TypeError, r"explain\(step, state"),
        (lambda: so.explain(BUFFER, write), TypeError, "with a step function"),
        (lambda: so.explain(write, so.Store(0), 1), TypeError, "Pass store.state"),
        (lambda: so.explain(write, BUFFER, 1, strict=True), TypeError, "Options come first"),
        (lambda: so.explain(step=write, state=BUFFER), TypeError, "by position"),
        (lambda: so.explain(min_bytes="1 KiB"), TypeError, "must be an integer"),
        (lambda: so.assert_in_place(min_bytes=-1), ValueError, "0 or more"),
        (lambda: so.explain(lambda x: x.sum(), BUFFER), TypeError, "returns nothing"),
        (lambda: so.explain(jax.jit(lambda s: s["a"]), {"a": ROW}), TypeError, "returns nothing"),
        (lambda: so.explain(jax.jit(jnp.eye, static_argnums=0), 3), TypeError, "static"),
        (lambda: so.explain(functools.partial(so.jit(write), BUFFER), 3), TypeError, "binds"),
        (
            lambda: so.explain(jax.jit(write).lower(BUFFER, 3).compile(), BUFFER, 3),
            TypeError,
            "itself",
        ),
        (lambda: so.explain(jax.pmap(write), BUFFER, 3), TypeError, "jax.shard_map"),
        (lambda: jax.jit(lambda x: so.explain(write, x, 3))(1.0), ValueError, "transformation"),
    ],
)
def test_misuse_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("rows", "listed"), [(256, True), (4096, False)])
def test_a_gather_is_a_temporary_unless_it_is_a_batch_of_embeddings(rows, listed):
    def step(table, ids, w):
        return table, table[ids] @ w

    report = so.explain(step, jnp.ones((256, 128)), jnp.zeros(rows, int), jnp.ones((128, 128)))
    assert any(x.path == "state" for x in report.temporaries) == listed


def test_a_shift_by_scatter_is_no_rewrite():
    def step(x, row):
        return jnp.insert(x, 0, row, 0)[:-1], None

    assert so.explain(step, jnp.ones((1024, 64)), jnp.ones(64)).leaves[0].verdict == "rewritten"

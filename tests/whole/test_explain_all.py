"""`explain_all` judges what runs inside it, and leaves that as it is."""

import concurrent.futures
import gc
import json
import weakref
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from versions import needs_nnx, nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZE = 256 * 128 * 4


def rows(count=256):
    return jnp.zeros((count, 128))


def mask(x, i):
    return jnp.where(jnp.arange(len(x))[:, None] == i, 1.0, x)


def reverse(x):
    return x[::-1]


def write(state, i):
    return {"rows": state["rows"].at[i].set(1), "count": state["count"] + 1}


def state():
    return {"rows": rows(), "count": jnp.int32(0)}


def donating(function):
    return jax.jit(function, donate_argnums=0)


def failures(found):
    return [(x.step, y.path, y.verdict) for x in found.reports for y in x.leaves if not y.ok]


@pytest.fixture(scope="module")
def found():
    masked, reversing, writing = map(donating, (mask, reverse, write))
    x, y, z = masked(rows(), 0), rows(1024), state()
    with so.explain_all() as found:
        y = reversing(y)
        for i in range(20):
            x, z = masked(x, i), writing(z, i)
        jax.jit(lambda x: x + 1)(1.0), jnp.tanh(x)
    assert x[:20].all() and not x[20:].any() and z["count"] == 20
    return found


def test_programs_are_ranked_by_their_waste_over_all_calls(found):
    summary = [(x.report.step, x.calls, x.wasted_bytes, x.cured_bytes) for x in found.programs]
    assert summary == [
        ("mask", 20, 20 * SIZE, 20 * SIZE),
        ("reverse", 1, 8 * SIZE, 0),
        ("write", 20, 0, 0),
    ]
    assert (found.ok, bool(found), found.small) == (False, False, 2)
    assert found.programs[0].source.startswith(__file__)
    assert str(found).endswith("in_place_all would cure 2.5 MiB of this waste, in mask.")


def test_the_advice_for_a_program_that_passes_is_shown():
    adam, table = optax.adam(0.1), rows(4096)

    def train(state, ids):
        table, moments = state
        gradient = jax.grad(lambda table: jnp.tanh(table[ids]).sum())(table)
        updates, moments = adam.update(gradient, moments)
        return table + updates, moments

    state = table, adam.init(table)
    with so.explain_all() as found:
        donating(train)(state, jnp.arange(8))
    assert found.ok and "1 could be faster" in str(found) and "optax.lazy" in str(found)


def test_state_that_is_not_donated_is_said_to_come_first():
    x = rows()
    with so.explain_all() as found:
        x = jax.jit(mask)(x, 0)
    assert str(found).endswith("Once that state is donated, it may cure more.")


def test_the_data_is_plain(found):
    data = found.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [x["calls"] for x in data["programs"]] == [20, 1, 20] and data["ok"] is False


def test_the_html_expands_and_keeps_text_as_text():
    def hostile(x):
        return x[::-1]

    hostile.__name__ = "<script>&"
    with so.explain_all() as found:
        donating(hostile)(rows()), donating(write)(state(), 0)
    page = ElementTree.fromstring(found._repr_html_())
    assert ["open" in x.attrib for x in page.iter("details")] == [True, False]
    assert not list(page.iter("script")) and "<script>&" in "".join(page.itertext())


def test_a_program_is_judged_once_and_one_that_passes_is_not_compiled_again(compiles, capsys):
    step = donating(lambda *args: write(*args))
    x = step(state(), 0)
    compiles.clear()
    with so.explain_all() as found:
        for i in range(3):
            x = step(x, i)
    assert found.ok and not compiles
    assert capsys.readouterr().err == "stateops: judging program 1, <lambda>\n"


def test_each_donation_of_a_function_is_judged_apart():
    with so.explain_all() as found:
        donating(write)(state(), 0)
        jax.jit(write)(state(), 0)
    assert [x.ok for x in found.reports] == [False, True]


def threaded(step, after=lambda old, new: None):
    x = state()
    for i in range(4):
        new = step(x, i)
        after(x, new)
        x = new


HISTORY = []
USES = {
    "dropped": (lambda old, new: None, True),
    "given to a jit": (lambda old, new: old["rows"] - new["rows"], False),
    "indexed": (lambda old, new: old["rows"][0], False),
    "a small leaf used": (lambda old, new: old["count"] + 1, False),
    "all kept": (lambda old, new: HISTORY.append(old), False),
    "one kept": (lambda old, new: new["count"] == 3 and HISTORY.append(old), False),
}


@pytest.mark.parametrize("name", USES)
def test_donation_is_advised_only_for_an_argument_that_is_never_used_again(name):
    after, is_advised = USES[name]
    with so.explain_all() as found:
        threaded(jax.jit(write), after)
    HISTORY.clear()
    assert failures(found) == [("write", "state['rows']", "not donated")] * is_advised
    assert ("No call's state is used again" in " ".join(str(found).split())) == is_advised


def test_a_first_state_that_is_still_held_is_mentioned():
    first = x = state()
    with so.explain_all() as found:
        for i in range(3):
            x = jax.jit(write)(x, i)
    assert "give that call a copy" in found.reports[0].leaves[0].remedy and first


def test_training_is_told_to_donate_its_state_and_not_its_batch_or_frozen_weights():
    tx = optax.adam(0.1)

    @jax.jit
    def train(weights, moments, frozen, batch):
        gradient = jax.grad(lambda w: jnp.tanh(w * batch + frozen).sum())(weights)
        updates, moments = tx.update(gradient, moments)
        return weights + updates, moments, frozen, batch * 2

    weights, frozen = rows(), rows()
    moments = tx.init(weights)
    with so.explain_all() as found:
        for _ in range(3):
            weights, moments, _, _ = train(weights, moments, frozen, rows() + 1)
    assert [path for _, path, _ in failures(found)] == ["weights", "moments[0].mu", "moments[0].nu"]


def test_an_array_is_state_if_its_result_comes_back():
    with so.explain_all() as found:
        x, halve, double = rows(), jax.jit(lambda x: x / 2), jax.jit(lambda y: y * 2)
        for _ in range(3):
            x, _ = halve(x), double(rows())
    assert [path for _, path, _ in failures(found)] == ["x"]


def test_an_eager_write_and_an_eager_loop_are_judged():
    x = rows()
    with so.explain_all() as found:
        for i in range(3):
            x = x.at[i].set(1)
        lax.fori_loop(0, 9, lambda i, x: mask(x, i), x)
    verdicts = {(x.report.step, x.calls, x.report.leaves[0].verdict) for x in found.programs}
    assert verdicts == {("scatter", 3, "not donated"), ("scan", 1, "rewritten")}


def test_a_step_and_a_store_keep_their_paths():
    step = so.jit(lambda state, i: (state | {"rows": mask(state["rows"], i)}, None))
    store = so.Store(state() | {"key": jax.random.key(0)})
    with so.explain_all() as found:
        for i in range(3):
            store.run(step, i)
    assert failures(found) == [("<lambda>", "state['rows']", "rewritten")]
    assert found.programs[0].calls == 3 and store.state["rows"].sum() == 3 * 128


def test_the_copy_that_a_step_makes_of_a_shared_leaf_is_not_left_out():
    step, x = so.jit(lambda state: ([x + 1 for x in state], None)), rows()
    with so.explain_all() as found:
        step([x, x])
    assert found.ok and found.programs[-1].source.startswith(__file__), found


@needs_nnx
@pytest.mark.parametrize("donated", [(), 0])
def test_an_nnx_step_is_judged_with_its_donation(donated):
    @nnx.jit(donate_argnums=donated)
    def step(memory, i):
        memory.log[...] = memory.log[...].at[i].set(1)

    memory = nnx.Dict(log=nnx.Variable(rows()))
    with so.explain_all() as found:
        for i in range(4):
            step(memory, i)
    assert [verdict for *_, verdict in failures(found)] == ["not donated"] * (donated == ())


def test_refs_and_pmap_are_judged():
    ref = jax.new_ref(rows())

    @jax.jit
    def closed(i):
        ref[...] = mask(ref[...], i)

    with so.explain_all() as found:
        closed(1)
        jax.pmap(mask, donate_argnums=0)(np.zeros((2, 256, 128), "f"), np.arange(2))
    assert [verdict for *_, verdict in failures(found)] == ["rewritten"] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_with_in_place_all_it_judges_what_runs(order):
    outer, inner = [so.in_place_all(), so.explain_all()][::order]
    with outer as first, inner as second:
        donating(mask)(rows(), 0)
    found = second if first is None else first
    assert found.ok and len(found.programs) == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_it_reports_if_the_block_raises(error):
    with pytest.raises(error), so.explain_all() as found:
        donating(mask)(rows(), 0)
        raise error
    assert failures(found) == [("mask", "x", "rewritten")]


def test_an_interrupt_while_it_judges_consumes_nothing(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(jax.stages.Compiled, "as_text", interrupted)
    x = rows()
    with pytest.raises(KeyboardInterrupt), so.explain_all():
        donating(mask)(x, 0)
    assert not x.is_deleted()


def test_a_program_that_cannot_be_read_runs_and_is_no_pass(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda _: "")
    with so.explain_all() as found:
        x = donating(mask)(rows(), 0)
    assert x.sum() == 128 and failures(found) == [("mask", "<the program>", "unknown")]


def test_it_keeps_no_array_alive():
    def run():
        x, constant = rows(), rows() + 1
        y = jax.jit(lambda x: mask(x, 0) + constant)(x)
        return list(map(weakref.ref, (x, y, constant)))

    with so.explain_all() as found:
        arrays = run()
        assert not any(x() is not None for x in arrays[:2])
        jax.clear_caches()
        gc.collect()
        assert arrays[2]() is None
    assert len(found.programs) == 1


def test_what_it_cannot_reach_is_listed_and_is_no_pass():
    compiled = jax.jit(reverse).lower(rows()).compile()
    with so.explain_all() as found, concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiled(rows())
        pool.submit(jax.jit(mask), rows(), 0).result()
        pool.submit(jnp.tanh, rows()).result()
    assert [x.split(",")[0].split(".")[0] for x in found.left_out] == [
        "reverse was compiled ahead of time",
        "mask ran in another thread",
    ]
    assert not found.ok and all(x in str(found) for x in found.left_out)


def test_explain_works_inside_it():
    with so.explain_all() as found:
        assert not so.explain(mask, rows(), 0)
    assert found.ok and not found.programs

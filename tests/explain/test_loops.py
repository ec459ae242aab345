"""The buffers that loops carry: their verdicts, their names and their lines."""

import importlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct, lax

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, ROW = (ShapeDtypeStruct(shape, jnp.float32) for shape in ((256, 128), (128,)))
SIZE = 256 * 128 * 4


def line(function, offset):
    return f"test_loops.py:{function.__code__.co_firstlineno + offset}"


def mask(x, i, row):
    return jnp.where(jnp.arange(len(x))[:, None] == i, row, x)


def shift(x, i, row):
    return jnp.roll(x, 1, 0).at[0].set(row)


UPDATES = {
    "shift": (shift, "rewritten"),
    "shift in a cond": (
        lambda x, i, row: lax.cond(row[0] > i, shift, lambda x, *_: x, x, i, row),
        "rewritten",
    ),
    "mask": (mask, "rewritten"),
    "row": (lambda x, i, row: x.at[i].set(row), "in place"),
    "row if wanted": (lambda x, i, row: so.at(x)[i].set(row, where=row[0] > i), "in place"),
    "row from another": (lambda x, i, row: x.at[i].set(x[i + 1]), "in place"),
    "decay": (lambda x, i, row: x * row, "in place"),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.sweep(3)
def test_a_verdict_does_not_depend_on_the_length_of_the_loop(name):
    update, verdict = UPDATES[name]
    for n in (2, 255, 10_000):
        step = lambda x, row, n=n: lax.fori_loop(0, n, lambda i, x: update(x, i, row), x)  # noqa: E731
        report = so.explain(step, X, ROW)
        assert report.leaves[0].verdict == verdict, (n, report)


def test_a_cost_for_one_iteration_is_marked():
    def step(x, n):
        return lax.fori_loop(0, n, lambda i, x: mask(x, i, 1.0), x)

    unknown, known = so.explain(step, X, 9), so.explain(lambda x: step(x, 9), X)
    assert [(x.extra_bytes, x.per_iteration) for x in (*unknown.leaves, *known.leaves)] == [
        (SIZE, True),
        (9 * SIZE, False),
    ]
    assert "at least 128.0 KiB" in str(unknown) and "* iterations" in str(unknown)
    assert "at least" not in str(known) and "* iterations" not in str(known)


@pytest.mark.parametrize("batched", [False, True])
def test_each_carry_has_its_own_name_and_advice(batched):
    def run(row):
        def body(i, c):
            return {
                "masked": mask(c["masked"], i, row),
                "shifted": shift(c["shifted"], i, row),
                "written": c["written"].at[i].set(row),
            }

        start = {name: jnp.full(X.shape, i) * row for i, name in enumerate(NAMES)}
        return sum(x.std() for x in lax.fori_loop(0, 8, body, start).values())

    NAMES = "masked", "shifted", "written"
    step, row = (jax.vmap(run), ROW.update(shape=(2, 128))) if batched else (run, ROW)
    leaves = so.explain(jax.jit(step), row).leaves
    assert [re.match(r"<loop carry c\['(\w+)'\]", x.path)[1] for x in leaves] == list(NAMES)
    masked, shifted, written = leaves
    assert masked.cured_bytes == masked.extra_bytes > 0 and "Wrap" in masked.remedy
    assert "only moved" in shifted.remedy and "mask" not in shifted.remedy
    assert (written.ok, written.remedy) == (True, None)


def test_a_carry_whose_path_is_not_sure_is_named_by_its_origin():
    def run(first, second):
        def body(i, c):
            return tuple(x.at[i].set(i) for x in c)

        return lax.fori_loop(0, 8, body, (first, second))[1].std()  # XLA drops the first

    (leaf,) = so.explain(jax.jit(run), X, X).leaves
    assert leaf.path == "<loop carry from second: f32[256, 128]>"


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_a_run_from_a_key_is_judged_by_its_buffers_and_not_told_to_donate(key):
    def train(key):
        def body(c, i):
            key, new = jax.random.split(c["key"])
            return {"key": key, "rows": c["rows"].at[i].set(jax.random.normal(new))}, None

        end, _ = lax.scan(body, {"key": key, "rows": jnp.zeros(X.shape)}, jnp.arange(8))
        return end["rows"], end["key"]

    report = so.assert_in_place(jax.jit(train), key)
    assert [(x.nbytes, x.verdict) for x in report.leaves] == [(SIZE, "in place")]
    assert "donat" not in str(report)


@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_a_gradient_is_not_the_next_value_of_its_argument(compiled):
    gradient = jax.grad(lambda w, x: jnp.tanh(w["w"] @ x).sum())
    report = so.assert_in_place(compiled(gradient), {"w": X}, ROW)
    assert not report.leaves and "no state" in str(report)


def history(weights):
    def tick(rows, i):
        seen = jnp.tanh((weights[:, None] * rows).sum(0) + 1)
        return so.at(rows)[i].set(seen), None

    return lax.scan(tick, jnp.zeros(X.shape), jnp.arange(16))[0].std()


def test_a_gradient_that_stacks_a_buffer_names_the_loop_and_the_read():
    (leaf,) = [x for x in so.explain(jax.grad(history), jnp.ones(256)).leaves if not x.ok]
    assert (leaf.verdict, leaf.nbytes) == ("stacked", SIZE) and leaf.extra_bytes >= 16 * SIZE
    assert f"loop at {line(history, 5)} " in leaf.remedy
    assert f"mul at {line(history, 2)} " in leaf.remedy and leaf.source.endswith(line(history, 2))
    assert leaf.remedy.startswith("Wrap")
    so.assert_in_place(so.in_place(jax.grad(history)), jnp.ones(256))


def test_the_saved_states_of_a_recurrent_network_are_no_waste():
    def loss(w):
        return lax.scan(lambda h, _: (jnp.tanh(h * w), None), jnp.ones(X.shape), length=8)[0].sum()

    so.assert_in_place(jax.grad(loss), ROW)


def test_a_choice_between_the_old_state_and_one_that_a_loop_computed_is_work():
    def solve(y, n):
        def attempt(i, y):
            stepped = lax.fori_loop(0, n, lambda _, y: y + jnp.sin(y), y)
            return jnp.where(stepped.std() < i, stepped, y)

        return lax.fori_loop(0, n, attempt, y)

    so.assert_in_place(solve, X, 4)


def test_a_cure_in_part_says_by_how_much():
    def step(x, i, row):
        return mask(x, i, row)[row.astype(int).repeat(2)].astype(jnp.float32), None

    def twice(x, i, row):
        masked = lax.fori_loop(0, 9, lambda j, x: mask(x, i + j, row), x)
        return step(masked, i, row)

    (leaf,) = so.explain(twice, X, 3, ROW).leaves
    assert 0 < leaf.cured_bytes < leaf.extra_bytes and "cuts the extra from" in leaf.remedy
    (after,) = so.explain(so.in_place(twice), X, 3, ROW).leaves
    assert after.extra_bytes == leaf.extra_bytes - leaf.cured_bytes


def test_a_cause_that_is_not_known_is_said_to_be_so(monkeypatch):
    def write(x, i):
        return x.at[i].set(1)

    def with_a_copy(compiled, as_text=jax.stages.Compiled.as_text):
        root = r"  ROOT (%\S+) = (\S+) (fusion.*\n)\}\s*$"
        return re.sub(root, r"  \1 = \2 \3  ROOT %added = \2 copy(\1)\n}", as_text(compiled))

    monkeypatch.setattr(jax.stages.Compiled, "as_text", with_a_copy)
    step = jax.jit(lambda x, i: write(x, i.astype("uint8")), donate_argnums=0)
    (leaf,) = so.explain(step, X, jnp.int32(3)).leaves
    assert not leaf.ok and f"at {line(write, 1)}. The cause isn't known" in leaf.remedy


def test_a_line_inside_each_library_is_given_beside_the_call(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "lower_library.py").write_text(
        "import jax\ndef shift(x):\n    return jax.numpy.concatenate([x[1:], x[:1]])\n"
    )
    (folder / "upper_library.py").write_text(
        "import lower_library\n\n\ndef push(x):\n    return lower_library.shift(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    library = importlib.import_module("upper_library")

    def step(x):
        return library.push(x)

    report = so.explain(step, X)
    assert report.leaves[0].source.endswith(line(step, 1))
    for text in (str(report), report._repr_html_().replace("&gt;", ">")):
        assert "in upper_library.py:5 > lower_library.py:3" in text

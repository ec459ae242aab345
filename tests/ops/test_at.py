"""`at` against NumPy, and its in-place behaviour from the compiled program."""

import dataclasses
import functools

import flax.training.train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_bits, mesh_of, noise, normal, passes_in_loops
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from versions import needs_nnx, nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
A, SLOW = np.array, pytest.mark.slow
INDICES = [
    2,
    -1,
    A([3, 0, 3, -2]),
    A([[0, 1], [1, 4]]),
    slice(1, 4),
    slice(None, None, -2),
    slice(2, 2),
    (slice(None), 1),
    (1, slice(1, 3)),
    (A([4, 4, 0]), slice(0, 2)),
    (A([0, 2]), slice(None), A([1, 1])),
    (slice(1, 3), A([0, 0]), 2),
    (1, slice(None), A([0, 2])),
    (..., -1),
    (None, 2, None),
    ...,
    A([True, False, True, False, True]),
    (slice(None), X[0] > 4),
    np.arange(100) % 5,
    (slice(None), A([0, 1, 3]), ..., A([2, 0, 1])),
]


def traced(fun, index):
    """`fun(index)` under `jit`, with the integers in `index` traced."""
    items = index if isinstance(index, tuple) else (index,)
    dynamic = {i: x for i, x in enumerate(items) if np.asarray(x).dtype.kind == "i"}
    return jax.jit(lambda d: fun(tuple(d.get(i, x) for i, x in enumerate(items))))(dynamic)


def assert_like_numpy(index):
    value = np.random.default_rng(0).integers(100, 200, X[index].shape).astype(np.float32)
    written, added = X.copy(), X.copy()
    written[index] = value  # the last of a repeated index wins
    np.add.at(added, index, value)
    factors, bounds = value % 2 + 1, value - 130
    multiplied, least, greatest = X.copy(), X.copy(), X.copy()
    np.multiply.at(multiplied, index, factors)
    np.minimum.at(least, index, bounds)
    np.maximum.at(greatest, index, bounds)

    def forms(index):
        part = so.at(jnp.asarray(X))[index]
        return (
            part.get(),
            part.set(value),
            part.add(value),
            *part.swap(value),
            part.apply(lambda x: x * 0 + value),
            *(part.multiply(factors), part.min(bounds), part.max(bounds)),
        )

    expected = X[index], written, added, written, X[index], written, multiplied, least, greatest
    for results in (jax.jit(lambda: forms(index))(), traced(forms, index)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_bits(actual, wanted)


@pytest.mark.parametrize(
    "index", [pytest.param(x, id=str(i), marks=[SLOW] * (i % 3 > 0)) for i, x in enumerate(INDICES)]
)
@pytest.mark.sweep(3)
def test_every_form_matches_numpy(index):
    assert_like_numpy(index)


@pytest.mark.slow
@settings(max_examples=25)
@given(hnp.basic_indices(X.shape, allow_newaxis=True) | hnp.integer_array_indices(X.shape))
def test_random_indices_match_numpy(index):
    assert_like_numpy(index)


@pytest.mark.parametrize("count", [6, 80])
@settings(max_examples=10)
@given(data=st.data())
def test_hostile_indices_and_a_predicate(count, data):
    wild = st.sampled_from([-(2**31), -6, 5, 2**31 - 1]) | st.integers(-5, 4)
    ids = data.draw(hnp.arrays(np.int32, count, elements=wild))
    where = data.draw(hnp.arrays(bool, count))
    value = np.arange(count, dtype=np.float32)[:, None, None] + 100
    written, added, rows = X.copy(), X.copy(), np.full((count, 4, 3), np.nan, np.float32)
    for k, i in enumerate(ids):
        if -5 <= i < 5:
            rows[k] = X[i]
            if where[k]:
                written[i] = value[k]
                added[i] += value[k]
    for actual, wanted in zip(masked(X, ids, value, where), (added, written, rows), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("lead", "stride"), [((), 1), ((A([4, 0, 4]),), 1), ((slice(2),), 2)])
def test_a_dynamic_slice_leaves_out_the_rows_that_are_out_of_range(lead, stride):
    @jax.jit
    def forms(start):
        part = so.at(X)[*lead, jax.ds(start, 2, stride)]
        return part.get(), part.set(-1)

    size = X.shape[len(lead)]
    for start in (-(2**31), -size - 1, -size, -2, -1, 0, 1, size - 1, size, 2**31 - 1):
        first = start + size if start < 0 else start
        rows = [i for i in (first, first + stride) if first >= 0 and i < size]
        written, part = X.copy(), X[lead].copy()
        read = np.full_like(part.take([0, 0], len(lead)), np.nan)
        for k, i in enumerate(rows):
            read[*[slice(None)] * len(lead), k], written[*lead, i] = X[*lead, i], -1
        jax.tree.map(np.testing.assert_array_equal, forms(start), (read, written))


def test_factors_are_applied_in_turn_and_one_that_is_left_out_has_no_effect():
    ids, factors = A([0, 0]), jnp.float16([300, 300])
    assert so.at(jnp.float16([2**-10]))[ids].multiply(factors)[0] == np.float16(300 * 300 / 1024)

    def total(x):
        return so.at(x)[ids].multiply(jnp.array([3, np.nan]), where=[True, False]).sum()

    assert jax.grad(total)(jnp.ones(2)).tolist() == [3, 1]


@jax.jit
def masked(x, ids, value, where):
    return so.at(x)[ids].add(value, where=where), *so.at(x)[ids].swap(value, where=where)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box:
    items: list
    label: str = dataclasses.field(default="", metadata={"static": True})


def test_paths_lead_through_any_node():
    train = flax.training.train_state.TrainState.create(
        apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.adam(0.1)
    )
    state = {"train": train, "box": Box([0.0, (1, 2)]), "ids": so.Resources({1: {"a": 5}, "1": 6})}
    for path in [
        ("train", "step"),
        ("train", "opt_state", 0, "mu", "w"),
        ("train", "opt_state", -2, 2, "w"),
        ("box", "items", 1, -1),
        ("ids", 1, "a"),
        ("ids", "1"),
    ]:
        new = so.at(state, *path).add(3)
        assert jax.tree.structure(new) == jax.tree.structure(state)
        changed = [
            (a, b) for a, b in zip(*map(jax.tree.leaves, (state, new)), strict=True) if a is not b
        ]
        ((before, after),) = changed
        np.testing.assert_array_equal(after, before + 3)
        np.testing.assert_array_equal(so.at(new, *path).get(), after)


@needs_nnx
def test_a_path_leads_through_nnx_state():
    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    new = so.at(state, "bias")[1].set(4.0)
    assert type(new["bias"]) is nnx.Param and new["bias"][...].tolist() == [0, 4, 0]
    assert not state["bias"][...].any()


def test_a_subtree_takes_the_same_rows_of_every_leaf():
    keys = jax.random.split(jax.random.key(0), 3)
    replay = {"obs": jnp.zeros((3, 2)), "done": jnp.zeros(3, bool), "key": keys, "act": jax.nn.relu}
    row = {"obs": [1.0, 2.0], "done": True, "key": keys[0], "act": None}
    new = so.at({"replay": replay}, "replay")[2].set(row)["replay"]
    got = so.at(new)[2].get()
    assert (got["obs"].tolist(), got["done"], got["key"]) == ([1, 2], True, keys[0])
    assert new["act"] is jax.nn.relu and new["key"][1] == keys[1]
    assert so.at([jnp.ones(2), jnp.ones(3)]).set(0)[1].tolist() == [0] * 3


def test_a_predicate_without_an_index():
    x = jnp.arange(3)
    assert jax.jit(lambda p: so.at(x).add(1, where=p))(False).tolist() == [0, 1, 2]
    assert so.at(x).set(9, where=[True, False, True]).tolist() == [9, 1, 9]
    assert so.at(x).apply(jnp.negative, where=True).tolist() == [0, -1, -2]


def test_an_ellipsis_selects_all_of_a_scalar():
    state = so.at({"n": 1, "x": jnp.arange(2)})[...].add(1)
    assert state["n"] == 2 and state["x"].tolist() == [1, 2]


STATE = {"weights": jnp.zeros((3, 2)), "key": jax.random.key(0), "box": Box([])}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.at(STATE, "weight"), KeyError, "no 'weight'. The nearest names are 'weights'"),
        (lambda: so.at(STATE, "box", "label"), KeyError, "no static field"),
        (lambda: so.at(STATE, "weights", 0), KeyError, r"use at\(...\)\[0\]"),
        (lambda: jax.jit(lambda i: so.at([1, 2], i))(0), TypeError, "can't be traced"),
        (lambda: so.at(STATE, "weights")[3].get(), IndexError, "from -3 to 2.*weights.*got 3"),
        (lambda: so.at(STATE, "weights")[2**40].set(0), IndexError, "got 1099511627776"),
        (lambda: so.at(STATE, "weights")[0, 0, 0].get(), IndexError, "too few axes"),
        (lambda: so.at(STATE, "weights")[0.5].get(), TypeError, "must hold integers"),
        (lambda: so.at(STATE, "weights")[A([True])].get(), IndexError, "boolean index has shape"),
        (lambda: jax.jit(lambda m: so.at(m)[m].get())(A([True])), TypeError, "where="),
        (lambda: jax.jit(lambda i: so.at(X)[i:].get())(0), TypeError, "jax.ds"),
        (lambda: so.at(X)[jax.ds(4, 2)].get(), IndexError, "2 rows must be from 0 to 3.*got 4"),
        (lambda: so.at(X)[jax.ds(0, 3, 3)].get(), IndexError, "spans 7 rows"),
        (lambda: so.at(X)[jax.ds(A([0, 1]), 2)].get(), ValueError, "must be a scalar"),
        (lambda: so.at(STATE, "key").max(1), TypeError, "can't be compared"),
        (lambda: so.at({"act": "relu"}, "act").set("gelu"), TypeError, "static leaf 'relu'"),
        (lambda: so.at(STATE)["weights"], TypeError, "in the path"),
        (lambda: so.at(X).__setitem__(0, 1), TypeError, r"\.set\(value"),
        (lambda: so.at(X)[0][0], TypeError, "one index"),
        (lambda: so.at(STATE, "weights")[0].set(jnp.ones(3)), ValueError, "doesn't broadcast"),
        (lambda: so.at(STATE, "weights").set(jnp.ones(2, int)), TypeError, "dtypes must match"),
        (lambda: so.at(STATE).set({"weights": 0}), ValueError, "structure of state"),
        (lambda: so.at(STATE, "key").add(1), TypeError, "PRNG keys"),
        (lambda: so.at(X)[A([0, 1])].set(0, where=[True]), ValueError, "one entry for each row"),
        (lambda: so.at(X)[0].set(0, where=1), TypeError, "booleans"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_checkify_reports_the_index_that_is_left_out():
    error, result = jax.jit(checkify.checkify(lambda i: so.at(X)[i].set(0)))(A([4, 5]))
    assert "axis 0 of state has size 5; got 5 at index 1" in error.get()
    np.testing.assert_array_equal(result[:4], X[:4])


FORMS = {
    "get": lambda part, x, rows, where: (x, part.get()),
    "set": lambda part, x, rows, where: (part.set(rows, where=where), None),
    "add": lambda part, x, rows, where: (part.add(rows, where=where), None),
    "multiply": lambda part, x, rows, where: (part.multiply(rows, where=where), None),
    "min": lambda part, x, rows, where: (part.min(rows, where=where), None),
    "max": lambda part, x, rows, where: (part.max(rows, where=where), None),
    "swap": lambda part, x, rows, where: part.swap(rows, where=where),
    "apply": lambda part, x, rows, where: (part.apply(jnp.sin, where=where), None),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep(1)
def test_gradients_match_finite_differences(form):
    def fun(x, rows):
        return FORMS[form](so.at(x)[jnp.array([1, 3, 1, 1])], x, rows, A([True, True, True, False]))

    args = normal(4, 2), normal(4, 2, seed=1)
    check_grads(jax.jit(fun), args, 1, ["rev"], eps=1e-2)
    with so.forward_mode():
        check_grads(jax.jit(fun), args, 1, ["fwd"], eps=1e-2)


@pytest.mark.parametrize("batched", [False, True], ids=["plain", "vmap"])
@pytest.mark.parametrize(
    "predicate", [pytest.param(False, marks=SLOW), True], ids=["always", "where"]
)
@pytest.mark.parametrize("shape", [(), (4,), pytest.param("two axes", marks=SLOW)], ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep(5)
def test_each_form_is_in_place(form, shape, predicate, batched):
    lead, shape = ((8, 512), ()) if shape == "two axes" else ((4096,), shape)

    def step(x, i, rows, where):
        return FORMS[form](so.at(x)[(i,) * len(lead)], x, rows, where if predicate else None)

    types = [((*lead, 64), "float32"), (shape, "int32"), ((*shape, 64), "float32"), (shape, bool)]
    args = [ShapeDtypeStruct((2,) * batched + dims, dtype) for dims, dtype in types]
    report = so.assert_in_place(strict=True)(so.jit(jax.vmap(step) if batched else step), *args)
    assert not report.temporaries, report


@pytest.mark.parametrize("rows", [1, 3])
def test_the_gradient_of_a_scan_that_reads_and_writes_makes_no_pass_in_its_loop(rows):
    def pull(buffer, xs, at):
        def body(buffer, step):
            i, x = step
            read = at(buffer)[i // (2 + jnp.arange(rows))].get().sum(0)
            return at(buffer)[i].set(jnp.tanh(read + x)), None

        result, back = jax.vjp(lambda b, xs: lax.scan(body, b, (jnp.arange(8), xs))[0], buffer, xs)
        return back(result)

    args = normal(4096, 16), normal(8, 16, seed=1)
    ours, plain = (jax.jit(functools.partial(pull, at=at)) for at in (so.at, lambda x: x.at))
    for actual, wanted in zip(ours(*args), plain(*args), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
    assert not passes_in_loops(ours, *args)
    assert passes_in_loops(plain, *args) or rows > 1


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "spec",
    [pytest.param(P("x"), marks=SLOW), P(None, "x"), pytest.param(P(None, None, "x"), marks=SLOW)],
    ids=str,
)
@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.sweep(1)
def test_shardings_and_bits_are_kept(explicit, spec, axes):
    mesh, ids = mesh_of(explicit=explicit), A([7, 0, 7])
    x, rows = noise((8, 8, 4), "bfloat16"), noise((3, *(8, 4)[axes - 1 :]), "bfloat16", 1)
    expected = x.copy()
    expected[(ids,) * axes] = rows
    sharded = jax.device_put(x, NamedSharding(mesh, spec))

    def step(x, ids):
        x, old = so.at(x)[(ids,) * axes].swap(rows)
        return x, (old, so.at(x)[(ids,) * axes].add(1))

    for run in (step, so.jit(step)):
        result, (old, _) = run(sharded, ids)
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
        np.testing.assert_array_equal(
            np.array(old, np.float32), x[(ids,) * axes].astype(np.float32)
        )
        assert_bits(result, expected)


def test_an_eager_update_shares_no_buffer_with_its_value():
    x, value = jnp.zeros(3), jnp.ones(3)
    new = so.at({"x": x}, "x").set(value)
    so.jit(lambda state: state)(new)
    assert not value.is_deleted() and not x.is_deleted()

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import DTYPES, assert_bits, noise, normal, pointers
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

IDS = st.sampled_from([0, 1, -5, 2**40, "1", "a/w"])


@given(st.lists(st.tuples(IDS, st.sampled_from(DTYPES), st.sampled_from([(), (2,), (0, 3)]))))
def test_behaves_as_a_dict(assignments):
    resources, model = so.Resources(), {}
    for seed, (key, dtype, shape) in enumerate(assignments):
        model[key] = noise(shape, dtype, seed)
        resources = so.assign_variable(resources, key, model[key])
    assert set(resources) == set(model) and len(resources) == len(model)
    for key, value in model.items():
        assert_bits(so.read_variable(resources, key, value.dtype), value)


def test_is_an_immutable_pytree_with_stable_paths():
    resources = so.Resources({"1": 1.0, 1: 2, 0: [True]})
    assert so.assign_variable(resources, 7, 0) is not resources and 7 not in resources
    with pytest.raises(TypeError):
        resources[1] = 3
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(resources)]
    assert paths == [".numbered['0']", ".numbered['1']", ".named['1']"]
    for copy in (jax.jit(lambda r: r)(resources), pickle.loads(pickle.dumps(resources))):
        assert repr(copy).startswith("Resources(0: bool[1], 1: int32[], '1': float32[]; 9 B")
        assert copy[1] == 2


def test_array_ids_numbers_and_keys():
    resources = so.assign_variable(so.Resources(), np.array([3]), jnp.bfloat16(0))
    resources = so.assign_variable(resources, jnp.array([[3]], jnp.uint8), 1.5)
    assert_bits(so.read_variable(resources, np.int64(3)), jnp.bfloat16(1.5))
    key = jax.random.key(4)
    assert so.read_variable(so.assign_variable(resources, "key", key), "key", key.dtype) == key


def test_eager_results_share_no_buffer_with_inputs():
    value, before = jnp.ones(3), so.Resources({0: jnp.zeros(3)})
    after = so.assign_variable(before, 1, value)
    arrays = [value, before[0], after[0], after[1], so.read_variable(after, 1)]
    assert len({pointers(x)[0] for x in arrays}) == len(arrays)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: so.read_variable(r, 2), KeyError, r"id 2; the ids are \[1, 'w'\]"),
        (lambda r: so.read_variable(r, 1, np.float32), TypeError, "Variable 1 is int32.*float32"),
        (lambda r: so.read_variable(r, np.array([1, 2])), ValueError, r"shape \(2,\)"),
        (lambda r: so.read_variable(r, 1.0), TypeError, "resource_id must hold integers"),
        (lambda r: so.read_variable(r, True), TypeError, "resource_id must hold integers"),
        (lambda r: so.read_variable(dict(r), 1), TypeError, "must be a stateops.Resources"),
        (lambda r: so.assign_variable(r, 1, np.array([2**40])), ValueError, "jax_enable_x64"),
        (lambda r: so.assign_variable(r, 1, {"a": "b"}), TypeError, r"\['a'\] must be an array"),
        (lambda r: jax.jit(so.assign_variable)(r, 1, jnp.ones(2)), ValueError, "variable 1 is"),
        (lambda r: jax.jit(so.read_variable)(so.Resources(), 1), KeyError, "integer ids"),
        (
            lambda r: jax.jit(so.read_variable)(so.assign_variable(r, 2, 1.0), 1),
            TypeError,
            r"2 is float32\[\], but variable 1 is int32\[\]",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(so.Resources({1: 5, "w": [1.0]}))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep(4)
def test_a_traced_id_is_bit_exact(dtype):
    a, b, new = (noise((300,), dtype, seed) for seed in range(3))
    resources = jax.jit(so.assign_variable)(so.Resources({3: a, 2**40: a, 8: b, "x": 0}), 8, new)
    reads = jax.vmap(so.read_variable, (None, 0))(resources, jnp.array([3, 8]))
    assert_bits(reads, np.stack([a, new]))


def test_a_traced_id_selects_keys():
    resources = so.Resources({0: jax.random.key(0), 1: jax.random.key(1)})
    resources = jax.jit(so.assign_variable)(resources, 1, jax.random.key(2))
    assert jax.jit(so.read_variable)(resources, 1) == jax.random.key(2)


def test_an_unknown_traced_id_changes_nothing_and_is_reported():
    resources = so.Resources({0: 1.0, 1: 2.0})
    error, after = checkify.checkify(jax.jit(so.assign_variable))(resources, jnp.array(5), 9.0)
    assert "id 5" in error.get() and list(after.values()) == [1, 2]
    error, value = checkify.checkify(jax.jit(so.read_variable))(resources, jnp.array(5))
    assert "[0, 1]" in error.get() and np.isnan(value)
    assert checkify.checkify(jax.jit(so.read_variable))(resources, jnp.array(1))[0].get() is None


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients(wrap, dtype):
    def loss(resources, value, key):
        resources = so.assign_variable(resources, key, value)
        return (so.read_variable(resources, key) ** 2 + 3 * so.read_variable(resources, 0)).sum()

    resources = so.Resources({0: jnp.ones(1, dtype), 1: jnp.full(1, np.nan, dtype)})
    old, new = jax.grad(wrap(loss), (0, 1))(resources, jnp.full(1, 2, dtype), 1)
    assert [old[0].item(), old[1].item(), new.item()] == [3, 0, 4]


@pytest.mark.slow
def test_a_scan_over_ids_against_finite_differences():
    def run(a, b):
        def body(resources, key):
            value = jnp.sin(so.read_variable(resources, 1 - key)) * so.read_variable(resources, key)
            return so.assign_variable(resources, key, value), None

        return jax.lax.scan(body, so.Resources({0: a, 1: b}), jnp.array([0, 1, 0]))[0][0]

    with jax.enable_x64():
        args = normal(2), normal(2, seed=1)
        check_grads(run, args, order=2, modes=["rev"])
        with so.forward_mode():
            check_grads(run, args, order=1, modes=["fwd"])


def test_a_variable_may_hold_any_pytree():
    tx, params = optax.adam(0.1), {"w": jnp.ones(2)}

    @so.jit
    def step(resources):
        _, state = tx.update(params, so.read_variable(resources, "optimiser"))
        return so.assign_variable(resources, "optimiser", state)

    resources = so.Resources({"optimiser": tx.init(params), "pair": (jnp.ones(2), jnp.ones(2))})
    where = resources["optimiser"][0].mu["w"].unsafe_buffer_pointer()
    resources = step(step(resources))
    expected = tx.update(params, tx.update(params, tx.init(params))[1])[1]
    chex.assert_trees_all_close(resources["optimiser"], expected)
    assert resources["optimiser"][0].mu["w"].unsafe_buffer_pointer() == where
    assert resources["pair"].shape == (2, 2)  # items that can be stacked are one array
    assert "'optimiser'[0].mu['w']: float32[2]" in repr(resources)
    restored = serialization.from_bytes(resources, serialization.to_bytes(resources))
    chex.assert_trees_all_equal(jax.tree.leaves(restored), jax.tree.leaves(resources))


def test_a_traced_id_selects_among_pytrees():
    resources = so.Resources({i: {"n": i, "w": jnp.full(2, i + 0.5)} for i in range(2)})

    @jax.jit
    def move(resources, i):
        return so.assign_variable(resources, 1 - i, so.read_variable(resources, i))

    assert move(resources, 1)[0]["w"].tolist() == [1.5, 1.5]
    with pytest.raises(ValueError, match="one shape and dtype"):
        move(so.assign_variable(resources, 0, {"n": 0}), 1)
    with pytest.raises(ValueError, match="under one name"):
        so.Resources({"a": {"b": 1}, "a.b": 2})

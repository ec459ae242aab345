"""`checkify` reports bad input to every operation, and no set of checks reports valid input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import mesh_of, normal
from jax.experimental import checkify
from test_whole_api import TABLE, T

import stateops as so
from stateops._core.unchecked import unchecked_indices
from stateops.linen import CachedAttention

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The other sets are unions of the first four.
SETS = {x: getattr(checkify, f"{x}_checks") for x in ("user", "index", "nan", "div", "all")}
SIZE, WIDTH = 16, 8
X = np.ones((T, WIDTH), "f")
QUICK = ("segment_ids", "PagedKVCache.truncate")
names = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in TABLE]
)
each_cache = pytest.mark.parametrize(
    "create",
    [so.KVCache.create, functools.partial(so.PagedKVCache.create, page_size=T)],
    ids=["dense", "paged"],
)


def states(name):
    """The row's state, and for a cache also one that `T` more rows would exactly fill."""
    state = jax.jit(lambda: TABLE[name].state("float32", SIZE, WIDTH))()
    if not isinstance(state, so.KVCache | so.PagedKVCache) or "nearly full" in name:
        return [state]
    rows, filled = np.ones((2, SIZE - T, 1, WIDTH), "f"), state
    for layer in range(state.layers) if state.layers else [None]:
        filled = filled.append(rows, rows, layer=layer)
    return [state, filled]


def assert_no_alarm(fun, *args):
    error, result = jax.jit(checkify.checkify(fun, checkify.all_checks))(*args)
    assert error.get() is None
    return result


def gradient(fun):
    """The gradient of the sum of the floats that `fun` gives, for the floats of its arguments."""

    def total(args):
        floats = [x for x in jax.tree.leaves(fun(*args)) if x.dtype == np.float32]
        return sum((x.sum() for x in floats), jnp.zeros(()))

    def of_floats(*args):
        leaves = jax.tree.leaves(jax.grad(total, allow_int=True)(args))
        return [x for x in leaves if x.dtype == np.float32]

    return of_floats


def test_the_sweep_has_every_kind_of_check():
    alone = [errors for errors in SETS.values() if len(errors) == 1]
    public = [getattr(checkify, name) for name in dir(checkify) if name.endswith("_checks")]
    assert frozenset().union(*alone) == frozenset().union(*public)


@names
def test_every_set_passes_valid_input_and_those_for_indices_report_the_rest(name):
    row, given = TABLE[name], states(name)
    for label, errors in SETS.items():
        checked = jax.jit(checkify.checkify(row.call, errors))
        for state in given:
            for i in row.good(SIZE):
                assert checked(state, X, np.int32(i))[0].get() is None, (label, i)
            if label in ("user", "index", "all"):
                for i in row.bad(SIZE):
                    assert checked(state, X, np.int32(i))[0].get() is not None, (label, i)


@names
def test_a_batch_of_valid_input_and_its_gradient_raise_no_alarm(name):
    row = TABLE[name]
    i, state = np.int32(row.good(SIZE)), states(name)[-1]
    assert_no_alarm(gradient(jax.vmap(row.call, (None, None, 0))), state, X, i)
    stacked = jax.tree.map(lambda x: jnp.stack([x] * len(i)), (state, X))
    assert_no_alarm(jax.vmap(row.call), *stacked, i)


def overflowing_cache(create, n):
    cache, rows = create(2, T, 1, WIDTH), jnp.ones((2, T, 1, WIDTH))
    return cache.append(rows, rows).append(rows, rows, n, mode="drop").lengths


DROPPING = {
    "sequence_slice": lambda x, n: so.sequence_slice(x, x, n, n, n[::-1], mode="drop"),
    "pack": lambda x, n: so.pack(jnp.stack([x[:2]] * 2), n, 3, mode="drop"),
    "unpack": lambda x, n: so.unpack(x, n, 2, mode="drop"),
    "packed_map": lambda x, n: so.packed_map(lambda y, _: y, x, n, 2, 1, mode="drop"),
    "segment_ids": lambda x, n: so.segment_ids(n, T, mode="drop"),
    "segment_positions": lambda x, n: so.segment_positions(n, T, mode="drop"),
    "KVCache.append": lambda x, n: overflowing_cache(so.KVCache.create, n),
    "PagedKVCache.append": lambda x, n: overflowing_cache(so.PagedKVCache.create, n),
}


@pytest.mark.parametrize("fun", DROPPING.values(), ids=DROPPING)
@pytest.mark.sweep(1)
def test_rows_that_the_caller_allows_to_be_dropped_raise_no_alarm(fun):
    n = np.int32([3, T])
    assert_no_alarm(lambda *args: (fun(*args), gradient(fun)(*args)), X, n)


@pytest.mark.slow
@each_cache
@pytest.mark.parametrize("options", [{}, {"layers": 2, "storage": "int8"}], ids=str)
def test_a_cache_that_is_shared_filled_and_emptied_raises_no_alarm(create, options):
    layer = 1 if options else None

    def life(cache, x, n):
        padded = jnp.stack([x] * 3)
        cache = cache.append(padded, padded, n, layer=layer).copy_slot(0, jnp.array([1]))
        cache = cache.append(x, x, n[::-1], layer=layer)  # packed, with a token of padding
        mask = jnp.ones((len(x), cache.capacity), bool)
        y = cache.attend(x, n[::-1], layer=layer, window=2, mask=mask)
        cache = cache.reorder(jnp.array([0, 0, 1])).truncate(3)
        cache = cache.append(padded[:, :5], padded[:, :5], layer=layer)  # each slot is now full
        return y, cache.attend(padded, layer=layer), cache.k, cache.reset(jnp.arange(3)).lengths

    args = create(3, 8, 1, WIDTH, **options), normal(7, 1, WIDTH), np.int32([3, 0, 3])
    checked = assert_no_alarm(life, *args)
    jax.tree.map(np.testing.assert_array_equal, checked, jax.jit(life)(*args))
    if "storage" not in options:  # quantised rows have no gradient
        assert_no_alarm(gradient(life), *args)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_masked_and_repeated_writes_to_a_sharded_array_raise_no_alarm(explicit):
    def write(x, i):
        return so.at(x)[i, i].set(1.0, where=i > 0)

    mesh, expected = mesh_of(explicit=explicit), np.zeros((8, 8, 2), "f")
    expected[7, 7] = 1
    with jax.set_mesh(mesh):
        args = jax.device_put(0 * expected, jax.P("x")), np.int32([0, 7, 7])
        np.testing.assert_array_equal(assert_no_alarm(write, *args), expected)
        if not explicit:  # where JAX has no gradient for a scatter
            assert_no_alarm(gradient(write), *args)


def custom_attention(*args, **kwargs):
    return linen.dot_product_attention(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "shape", "n"),
    [
        ({}, (2, T, WIDTH), [T, 1]),
        ({"decode": True}, (2, T, WIDTH), [T, 0]),
        ({"decode": True, "pages": 4, "page_size": 2}, (2, T, WIDTH), [T, T]),
        ({"decode": True, "attention_fn": custom_attention}, (2, T, WIDTH), [T, 1]),
        ({"decode": True}, (T, WIDTH), [1, T - 1]),
        ({"decode": True, "pages": 4, "page_size": 2}, (T, WIDTH), [0, T - 1]),
    ],
)
def test_the_attention_layer_raises_no_alarm(options, shape, n):
    def rotary(x, positions):
        return x * jnp.cos(positions)[..., None, None]

    def call(variables, x, n):
        return layer.apply(variables, x, n, mutable="cache")[0]

    layer = CachedAttention(2, rotary=rotary, capacity=T, **options)
    variables = layer.init(jax.random.key(0), normal(2, T, WIDTH))
    args = variables, normal(*shape), np.int32(n)
    assert_no_alarm(lambda *args: (call(*args), gradient(call)(*args)), *args)


def test_unchecked_indices_hides_only_its_own_indices():
    @unchecked_indices
    def divide(x, i):
        return x.at[i].get(mode="clip") / x[0]

    checked = checkify.checkify(lambda x, i, j: divide(x, i) + x[j], checkify.all_checks)
    x = jnp.array([2.0, 4.0])
    error, result = checked(x, 9, 0)
    assert error.get() is None and result == 4
    assert "out-of-bounds" in checked(x, 9, 9)[0].get()
    assert "division by zero" in checked(x - 2, 9, 0)[0].get()


def test_in_place_rewrites_what_is_hidden_from_checkify():
    def sgd(table, ids):
        read = unchecked_indices(lambda table: jnp.tanh(table[ids]).sum())
        return table - 0.1 * jax.grad(read)(table)

    args = jax.ShapeDtypeStruct((4096, 64), "float32"), np.arange(4)
    assert not so.explain(sgd, *args).ok
    so.assert_in_place(so.in_place(sgd), *args)

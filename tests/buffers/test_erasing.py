"""Rows that a cache gives up leave its arrays, and the steps that give them up stay in place."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax

import stateops as so
import stateops.linen

pytestmark = pytest.mark.usefixtures("quick_compiles")

KINDS = {
    "dense": so.KVCache.create,
    "paged": functools.partial(so.PagedKVCache.create, page_size=4),
}
each_kind = pytest.mark.parametrize("create", KINDS.values(), ids=KINDS)


@each_kind
@pytest.mark.parametrize("storage", [None, "int8"])
@pytest.mark.sweep(1)
def test_a_cache_that_is_reset_holds_only_zeros(create, storage):
    @jax.jit
    def run(x):
        cache = create(3, 700, 2, 16, storage=storage, layers=2).append(x, x, [650, 3, 0], layer=1)
        cache = cache.copy_slot(0, 2).truncate([650, 3, 5]).append(x, x, [1, 0, 1], layer=1)
        return cache.reset()

    cache = run(1 + abs(normal(3, 650, 2, 16)))
    rows = cache.stored if hasattr(cache, "stored") else (cache.stored_k, cache.stored_v)
    assert not any(np.any(x) for x in jax.tree.leaves(rows))


def read_then_reset(cache, x, n):
    cache = cache.append(x, x)
    out = 2 * cache.attend(x)
    return cache.reset(n > 0), out


def state_first(cache, x, n):
    cache = cache.append(x, x)
    return cache.truncate(n).reset(n > 5), cache.attend(x)


def two_reads_then_fork(cache, x, n):
    cache = cache.append(x, x)
    outs = cache.attend(x), jax.tree.map(lambda x: x, cache).attend(x, window=3)
    return cache.copy_slot(n[0], n > 0), outs


def in_a_scan(cache, x, n):
    return lax.scan(lambda cache, x: state_first(cache, x, n), cache, jnp.stack([x, 2 * x]))


def after_a_layer_s_own_step(cache, x, n):
    layer = stateops.linen.CachedAttention(2, decode=True, capacity=1)
    x = x.reshape(4, 1, -1)
    params = {"params": layer.init(jax.random.key(0), x)["params"]}
    state, y = stateops.linen.as_step(layer, "cache")({"cache": {"kv": cache}}, params, x)
    return state["cache"]["kv"].truncate(n), y


@each_kind
@pytest.mark.parametrize(
    "step", [read_then_reset, state_first, two_reads_then_fork, in_a_scan, after_a_layer_s_own_step]
)
@pytest.mark.sweep(3)
def test_erasing_may_come_anywhere_in_a_step(create, step):
    cache = jax.eval_shape(lambda: create(4, 2048, 2, 64))
    so.assert_in_place(so.jit(step), cache, jnp.ones((4, 1, 2, 64)), np.ones(4, "i"))


@each_kind
def test_attention_sees_the_rows_that_the_same_step_erases(create):
    x, n = normal(4, 3, 2, 8), np.array([0, 1, 2, 9])
    with jax.checking_leaks():
        cache, out = so.jit(state_first)(create(4, 8, 2, 8), x, n)
    expected = jax.nn.dot_product_attention(x, x, x, is_causal=True)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert cache.lengths.tolist() == [0, 1, 2, 0]


def test_a_cache_that_an_inner_trace_reads_keeps_no_tracer():
    seen = []

    @jax.jit
    def run(cache, qs):
        seen.append(weakref.ref(cache.stored_k))
        outs = lax.map(cache.attend, qs), jax.vmap(cache.attend)(qs)
        return cache.reset(0), outs

    with jax.checking_leaks():
        run.trace(so.KVCache.create(1, 4, 1, 4), jnp.ones((2, 1, 1, 1, 4)))
    gc.collect()
    assert seen[0]() is None


@each_kind
@pytest.mark.sweep(1)
def test_erased_rows_have_no_derivative(create):
    def total(x):
        cache = create(2, 6, 1, 2).append(x, x).truncate([1, 5])
        return sum(y.sum() for y in jax.tree.leaves(cache) if y.dtype == np.float32)

    gradient = jax.jit(jax.grad(total))(normal(2, 3, 1, 2))
    assert gradient[..., 0, 0].tolist() == [[2, 0, 0], [2, 2, 2]]

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from versions import require_nnx

import stateops as so

nnx = require_nnx()

from stateops.nnx import CachedAttention, as_step, update_caches  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(3, 6, 8)
close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5, equal_nan=False)


def call(model, *args):
    return model(*args)


def filled(make):
    """`make()` with random parameters. Compiling initializers is slow."""
    graphdef, state = nnx.split(nnx.eval_shape(make))
    leaves, tree = jax.tree.flatten(state)
    values = (0.4 * normal(*x.shape, seed=i) for i, x in enumerate(leaves))
    return nnx.merge(graphdef, tree.unflatten(values))


def layer_of(**options):
    return filled(lambda: CachedAttention(4, 8, 16, rngs=nnx.Rngs(0), **options))


@pytest.mark.slow
def test_values_of_their_own_size_decode_as_they_train():
    layer = layer_of(value_dim=6, decode=False)
    assert layer.value.kernel.shape == (8, 4, 6)
    decoder = nnx.view(layer, decode=True, batch_size=3, max_length=6)
    close(as_step(call)(decoder, X)[1], layer(X))


def test_it_has_the_parameters_and_results_of_stock_attention():
    sizes = {"num_heads": 4, "in_features": 8, "qkv_features": 16, "num_kv_heads": 2}
    options = sizes | {"out_features": 5, "bias_init": nnx.initializers.ones, "decode": False}
    ours, stock = (
        kind(**options, rngs=nnx.Rngs(0)) for kind in (CachedAttention, nnx.MultiHeadAttention)
    )
    jax.tree.map(np.testing.assert_array_equal, nnx.state(ours), nnx.state(stock))
    expected = np.array(nnx.jit(lambda layer: layer(X, is_causal=True))(stock))
    close(nnx.jit(call)(ours, X), expected)

    ours.init_cache(3, 5)
    decoder, step, n = nnx.view(ours, decode=True), as_step(call), np.array([0, 2, 3])
    _, y = step(decoder, X[:, :3], n)
    close(y[1, :2], expected[1, :2])
    rows, at = np.arange(3)[:, None], n[:, None] + np.arange(3)
    y = np.array(step(decoder, X[rows, at], np.full(3, 3))[1])
    close(y[at < 5], expected[rows, at][at < 5])
    assert np.isnan(y[2, 2]).all()
    update_caches(lambda cache: cache.reset(2), decoder)
    assert ours.kv.get_value().lengths.tolist() == [3, 5, 0]


def test_a_view_can_have_caches_of_its_own():
    model = nnx.List([layer_of(capacity=5), layer_of(capacity=7)])
    for options, capacities in (({}, [5, 7]), ({"max_length": 9}, [9, 9])):
        view = nnx.view(model, decode=True, batch_size=(3, 2), **options)
        assert [(x.decode, x.kv.slots, x.kv.capacity) for x in view] == [
            (True, 6, capacity) for capacity in capacities
        ]
    assert view[0].key.kernel is model[0].key.kernel
    assert model[0].kv is None and not model[0].decode
    with pytest.raises(ValueError, match="Pass batch_size too"):
        nnx.view(model, max_length=9)


def test_decoding_is_in_place():
    layer = layer_of(decode=True, capacity=4096, rotary=lambda x, at: x + at[..., None, None])
    layer.init_cache(3)
    assert "state.kv.stored_k" in str(so.assert_in_place(as_step(call), layer, X[:, :1]))


def test_a_scan_over_layers_carries_its_cache_in_place():
    def make(key):
        return CachedAttention(4, 8, 16, rngs=nnx.Rngs(key))

    layers = filled(lambda: nnx.vmap(make)(jax.random.split(jax.random.key(0))))
    model = nnx.Dict(layers=layers, kv=nnx.Cache(so.KVCache.create(3, 4096, 4, 4, layers=2)))

    @as_step
    def step(model, x):
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        def run(carry, layer, i):
            return layer.with_cache(*carry, layer=i)

        cache, x = run((model.kv.get_value(), x), model.layers, jnp.arange(2))
        model.kv.set_value(cache)
        return x

    so.assert_in_place(step, model, X[:, :3])
    expected = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(X, layers)
    close(np.hstack([step(model, x)[1] for x in (X[:, :3], X[:, 3:])]), expected)


def test_a_ring_in_a_variable():
    memory = nnx.Dict(ring=nnx.Variable(so.RingBuffer.create(4096, X[0, 0])))
    push = as_step(lambda m, rows: m.ring.set_value(m.ring.get_value().push(rows)))
    so.assert_in_place(push, memory, X[0])
    for rows in X:
        push(memory, rows)
    close(memory.ring.get_value().latest(18), X.reshape(18, 8))


def test_bad_input_is_refused():
    layer = layer_of(decode=True, dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match="Call init_cache"):
        layer(X)
    with pytest.raises(ValueError, match="a capacity"):
        layer.init_cache(3)
    layer.init_cache(3, 4)
    assert layer.kv.get_value().dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="7 features, but 8"):
        layer(X[..., :7])
    with pytest.raises(ValueError, match="positions can't be used with decode"):
        layer(X, positions=np.arange(6))
    with pytest.raises(TypeError, match="must return the next KVCache"):
        update_caches(lambda cache: None, layer)


def test_it_decodes_and_differentiates_with_rank_promotion_forbidden():
    layer = CachedAttention(2, 4, use_bias=False, capacity=64, rngs=nnx.Rngs(0))
    x, n = jnp.arange(24.0).reshape(2, 3, 4) / 24, np.array([1, 3])
    cache = so.KVCache.create(2, 64, 2, 2)
    with jax.numpy_rank_promotion("raise"):
        plain = jax.jit(jax.grad(lambda x: layer(x, n).sum()))(x)
        cached = jax.jit(jax.grad(lambda x: layer.with_cache(cache, x, n)[1].sum()))(x)
        cache = layer.with_cache(cache, x, n)[0].copy_slot(1, 0)
        assert cache.mask(3, n=3).sum() == 12 and cache.k.shape == (2, 64, 2, 2)
    np.testing.assert_allclose(cached, plain, atol=1e-5)


def test_a_decoding_layer_tabulates():
    layer = CachedAttention(2, 4, decode=True, capacity=8, rngs=nnx.Rngs(0))
    layer.init_cache(2)
    assert "CachedAttention" in nnx.tabulate(layer, jnp.ones((2, 1, 4)))


@pytest.mark.slow
def test_a_window_decodes_past_the_capacity():
    layer = layer_of(window=2, decode=False)
    decoder, step = nnx.view(layer, decode=True, batch_size=3, max_length=3), as_step(call)
    close(np.hstack([step(decoder, x)[1] for x in jnp.split(X, 3, 1)]), layer(X))
    assert decoder.kv.get_value().forgotten.tolist() == [3] * 3

"""`CachedAttention` beside Flax's own layers, option by option."""

import dataclasses
import functools
import inspect
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from versions import require_nnx

import stateops as so
from stateops.linen import CachedAttention, buffer, map_caches

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY, X, MEMORY = jax.random.key(0), normal(2, 4, 8), normal(2, 6, 12, seed=1)
CAUSAL = nn.make_causal_mask(X[..., 0])


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), actual, expected)


def halved(q, k, v, mask=None, **_):
    return nn.dot_product_attention(q / 2, k, v, mask=mask)


def doubled(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


OPTIONS = {
    "projections": {"normalize_qk": True, "precision": "highest", "qkv_dot_general": doubled},
    "dropout": {"dropout_rate": 0.5, "deterministic": False, "broadcast_dropout": False},
    "attention_fn": {"attention_fn": halved, "out_dot_general": doubled},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def names(fun):
    return set(inspect.signature(fun).parameters)


def test_no_option_of_linen_is_missing():
    stock = nn.MultiHeadDotProductAttention
    assert names(stock) <= names(CachedAttention)
    assert names(stock.__call__) <= names(CachedAttention.__call__)


@each_option
@pytest.mark.sweep(1)
def test_linen_gives_flax_s_parameters_and_results(options):
    def run(kind):
        layer, rngs = kind(2, **options), {"dropout": KEY}
        own, cross = (layer.init({"params": KEY} | rngs, X, *rest) for rest in ((), (MEMORY,)))
        results = [own, cross, layer.apply(own, X, mask=CAUSAL, rngs=rngs)]
        results += [layer.apply(cross, X, MEMORY, -MEMORY, rngs=rngs)]
        decoder = kind(2, decode=True, **options)
        state = own | {"cache": decoder.init({"params": KEY} | rngs, X)["cache"]}
        for t in range(3):
            x, mask = X[:, t, None], np.array([1, 0, 1, 1]).reshape(1, 1, 1, 4)
            y, new = decoder.apply(
                state, inputs_q=x, inputs_k=x, mask=mask, rngs=rngs, mutable="cache"
            )
            state, results = state | new, [*results, y]
        return results

    assert_close(
        *(jax.jit(run, static_argnums=0)(x) for x in (CachedAttention, nn.MultiHeadAttention))
    )


def test_linen_sows_the_weights():
    params, options = nn.MultiHeadAttention(2).init(KEY, X), {"sow_weights": True, "mutable": True}
    layers = CachedAttention(2), nn.MultiHeadAttention(2)
    assert_close(*(layer.apply(params, X, mask=CAUSAL, **options) for layer in layers))


@each_option
@pytest.mark.sweep(1)
def test_nnx_gives_flax_s_parameters_and_results(options):
    nnx = require_nnx()
    import stateops.nnx

    def run(kind):
        tagged = options | {"kernel_metadata": {"tag": "heads"}}
        layer = kind(2, 8, rngs=nnx.Rngs(0), **tagged)
        cross = kind(2, 8, in_kv_features=12, rngs=nnx.Rngs(0), **tagged)
        results = [nnx.state((layer, cross), nnx.Param), layer(X, mask=CAUSAL, decode=False)]
        results += [cross(X, MEMORY, decode=False), layer(X, is_causal=False, decode=False)]
        layer.init_cache(X.shape, jnp.float32)
        return results + [layer(X[:, t, None], decode=True) for t in range(3)]

    kinds = stateops.nnx.CachedAttention, nnx.MultiHeadAttention
    assert names(kinds[1].__call__) <= names(kinds[0].__call__)
    assert_close(*(jax.jit(run, static_argnums=0)(kind) for kind in kinds))


def stock_and_ours(library, **options):
    """Flax's layer and ours with the same weights, each as a function of a call's arguments."""
    if library == "linen":
        params = nn.MultiHeadAttention(2).init(KEY, X)
        kinds = nn.MultiHeadAttention, CachedAttention
        return [functools.partial(kind(2, **options).apply, params) for kind in kinds]
    nnx = require_nnx()
    import stateops.nnx

    kinds = nnx.MultiHeadAttention, stateops.nnx.CachedAttention
    return [kind(2, 8, decode=False, rngs=nnx.Rngs(0), **options) for kind in kinds]


@pytest.mark.parametrize(
    ("library", "options"),
    [("nnx", {}), ("linen", {}), ("linen", {"force_fp32_for_softmax": True})],
)
@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 3), ("float16", 300)])
def test_half_precision_gives_flax_s_results(library, options, dtype, size):
    stock, ours = stock_and_ours(library, dtype=jnp.dtype(dtype), **options)
    expected, got = stock(size * X, mask=CAUSAL), ours(size * X)
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got.astype("f"), expected.astype("f"), rtol=jnp.finfo(dtype).eps)
    if library == "nnx":
        assert np.isfinite(jax.jit(lambda x: ours(x))(size * X)).all()


@pytest.mark.parametrize(
    ("library", "options", "call"),
    [
        ("linen", {}, {}),
        ("linen", {}, {"mask": -1e9 * (1 - CAUSAL)}),
        ("nnx", {"num_kv_heads": 1}, {"is_causal": True}),
        ("nnx", {}, {"is_causal": False, "mask": -1e9 * (1 - CAUSAL)}),
    ],
)
def test_a_custom_function_gets_what_flax_gives_it(library, options, call):
    seen = []

    def record(q, k, v, mask="left out", dtype="left out", **others):
        seen.append({"k": k, "mask": mask, "dtype": dtype} | others)
        return q

    for layer in stock_and_ours(library, attention_fn=record, **options):
        layer(X, X, **call)
    np.testing.assert_equal(*jax.device_get(seen))


def test_a_causal_nnx_layer_serves_functions_that_read_the_flag_or_the_mask():
    def by_flag(q, k, v, is_causal, **_):
        return jax.nn.dot_product_attention(q / 2, k, v, is_causal=is_causal)

    expected = stock_and_ours("nnx", attention_fn=halved)[0](X, mask=CAUSAL)
    for fn in (by_flag, halved):
        assert_close(stock_and_ours("nnx", attention_fn=fn)[1](X), expected)


def test_a_linen_function_without_a_mask_runs_unless_it_needs_one():
    stock, ours = stock_and_ours("linen", attention_fn=lambda q, k, v: halved(q, k, v))
    assert_close(ours(X, X), stock(X, X))
    with pytest.raises(TypeError, match="no `mask` parameter"):
        ours(X)


def test_an_nnx_layer_without_the_newer_attributes_still_runs():
    nnx = require_nnx()
    import stateops.nnx

    layer = stateops.nnx.CachedAttention(2, 8, rngs=nnx.Rngs(0))
    stored = pickle.dumps(layer)
    assert b"stateops._flax.nnx_layer" not in stored
    assert_close(pickle.loads(stored)(X), layer(X))
    expected, format_1 = (
        layer(X),
        ("query", "key", "value", "out", "rotary", "decode", "capacity", "kv"),
    )
    for name in [x for x in vars(layer) if not x.startswith("_") and x not in format_1]:
        delattr(layer, name)
    assert_close(layer(X), expected)


@pytest.mark.parametrize("paging", [{}, {"pages": 4, "page_size": 3}], ids=["dense", "paged"])
@pytest.mark.sweep(1)
def test_the_cache_s_options_give_the_same_padded_packed_and_without_a_cache(paging):
    def rotary(x, positions):
        return x * jnp.cos(positions)[..., None, None]

    layer = CachedAttention(2, num_kv_heads=1, rotary=rotary, window=2, soft_cap=0.7, value_dim=6)
    decoder, sinks = dataclasses.replace(layer, decode=True, **paging), normal(2)

    @jax.jit
    def run():
        state = decoder.init(KEY, X)
        first, new = decoder.apply(state, X[:, :3], [3, 1], sinks=sinks, mutable="cache")
        packed = jnp.concatenate([X[0, 3:], X[1, 1:], X[0, :1]])
        rest, new = decoder.apply(state | new, packed, [1, 3], sinks=sinks, mutable="cache")
        pieces = jnp.concatenate([first[0], rest[:1], first[1, :1], rest[1:4]]).reshape(X.shape)
        return pieces, layer.apply(state, X, sinks=sinks), map_caches(lambda x: x.reset(0), new)

    pieces, whole, state = run()
    assert_close(pieces, whole)
    assert isinstance(state["cache"]["kv"], so.PagedKVCache if paging else so.KVCache)
    assert state["cache"]["kv"].lengths.tolist() == [0, 4]


@pytest.mark.parametrize("options", [{}, {"attention_fn": halved}], ids=["attend", "views"])
def test_a_cached_memory_is_given_once_and_replaced_by_row(options):
    stock = nn.MultiHeadAttention(2, **options)
    layer = CachedAttention(2, decode=True, causal=False, **options)

    @jax.jit
    def run():
        state = layer.init(KEY, X, MEMORY)
        for memory, n_kv in ((MEMORY, [6, 4]), (-MEMORY, [2, 0])):
            state |= layer.apply(state, X, memory, n_kv=n_kv, mutable="cache")[1]
        mask = np.arange(6) < np.array([2, 4]).reshape(2, 1, 1, 1)
        expected = stock.apply(state, X, jnp.stack([-MEMORY[0], MEMORY[1]]), mask=mask)
        return layer.apply(state, X, mutable="cache")[0], expected

    assert_close(*run())


@pytest.mark.slow
def test_a_memory_replaces_only_its_own_layer_of_a_stack():
    layer, stock = CachedAttention(2, causal=False), nn.MultiHeadAttention(2)
    params, cache = stock.init(KEY, X, MEMORY), so.KVCache.create(2, 6, 2, 4, layers=2)
    for i, memory in ((0, MEMORY), (1, MEMORY), (1, -MEMORY[:, :3])):
        cache, y = layer.apply(params, cache, X, layer=i, inputs_k=memory, method="with_cache")
        assert_close(y, stock.apply(params, X, memory))
    assert cache.lengths.tolist() == [[6, 3]] * 2


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float16", 65504)])
def test_a_key_too_large_for_the_cache_saturates(dtype, largest):
    layer = CachedAttention(1, kernel_init=lambda _, shape, dtype: jnp.eye(*shape))
    x, cache = jnp.array([[[1e5, 0], [1, 0]]]), so.KVCache.create(1, 4, 1, 2, dtype)
    (_, y), _ = jax.jit(lambda: layer.init_with_output(KEY, cache, x, method="with_cache"))()
    assert y.tolist() == [[[largest, 0], [largest, 0]]]


def test_a_carried_buffer_says_how_to_create_it():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            buffer(self, "memory", "count", jnp.zeros, (), "int32").value += 1
            return carry, x

    scanned = nn.scan(Cell, variable_carry="memory")()
    with pytest.raises(ValueError, match=r"variable_carry.*init on the module without the scan"):
        scanned.init(KEY, 0.0, jnp.ones(5))
    _, state = scanned.apply(Cell().init(KEY, 0.0, 1.0), 0.0, jnp.ones(5), mutable="memory")
    assert state["memory"]["count"] == 5


def test_a_cache_that_apply_creates_needs_a_capacity():
    with pytest.raises(ValueError, match="needs capacity"):
        CachedAttention(2, decode=True).apply(CachedAttention(2).init(KEY, X), X, mutable="cache")

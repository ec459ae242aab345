import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict, freeze
from flax.errors import ModifyScopeVariableError
from helpers import mesh_of, normal, pointers
from jax import P

import stateops as so
from stateops.linen import CachedAttention, as_step, buffer, map_caches

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY, X = jax.random.key(0), normal(3, 10, 8)
SIZES = {"num_heads": 4, "qkv_features": 16, "bias_init": nn.initializers.normal(1.0)}
close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5, equal_nan=False)


def random_params(module, *args):
    """Compiling initializers is slow, so fill in their shapes."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(module.init, KEY, *args)["params"])
    return {"params": tree.unflatten(0.4 * normal(*x.shape, seed=i) for i, x in enumerate(leaves))}


@jax.jit
def stock(params, x, mask=True):
    mask &= jnp.tri(x.shape[-2], dtype=bool)
    return nn.MultiHeadDotProductAttention(**SIZES).apply(params, x, mask=mask)


def rotary(x, positions):
    angles = positions[..., None, None] * jnp.array([1.0, 0.1])
    turned = (x[..., :2] + 1j * x[..., 2:]) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


@pytest.fixture(scope="module")
def params():
    return random_params(nn.MultiHeadDotProductAttention(**SIZES), X)


def decode_in_pieces(step, params, x, counts, state=None):
    """Feeds each row `counts[call][row]` tokens, padded with NaN, and gathers the real outputs."""
    x, state, at = np.array(x), state or {}, np.zeros(len(x), int)
    y = np.zeros_like(x)
    for n in np.array(counts):
        piece = np.full((len(x), np.max(counts), x.shape[-1]), np.nan, x.dtype)
        for i in range(len(x)):
            piece[i, : n[i]] = x[i, at[i] : at[i] + n[i]]
        state, out = step(state, params, piece, n)
        for i, row in enumerate(np.array(out)):
            y[i, at[i] : at[i] + n[i]] = row[: n[i]]
            assert np.isfinite(row[n[i] :]).all()
        at += n
    return state, y


COUNTS = [[4, 0, 1], [1, 4, 4], [4, 4, 2], [1, 2, 3]]


def test_init_gives_the_parameters_of_stock_flax_and_an_empty_cache():
    options = SIZES | {"out_features": 5, "out_bias_init": nn.initializers.ones}
    ours = jax.jit(CachedAttention(**options, decode=True, capacity=4).init)(KEY, X)
    theirs = jax.jit(nn.MultiHeadDotProductAttention(**options).init)(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, ours["params"], theirs["params"])
    assert ours["cache"]["kv"].k.shape == (3, 4, 4, 4)
    assert not any(np.any(x) for x in jax.tree.leaves(ours["cache"]))


def test_without_a_cache_it_is_stock_attention(params):
    apply = jax.jit(CachedAttention(**SIZES).apply)
    close(apply(params, X), stock(params, X))
    ids = np.arange(10) // np.array([[2], [3], [7]])
    mask = (ids[:, :, None] == ids[:, None, :])[:, None]
    close(apply(params, X, mask=mask), stock(params, X, mask))
    n = np.array([0, 4, 10])
    real = (np.arange(10) < n[:, None])[..., None]
    expected = np.where(real, stock(params, X), params["params"]["out"]["bias"])
    close(apply(params, np.where(real, X, np.nan), n), expected)


def test_ragged_decoding_is_stock_attention_and_compiles_once(params, compiles):
    step = as_step(CachedAttention(**SIZES, decode=True, capacity=10), "cache")
    state, y = decode_in_pieces(step, params, X, COUNTS)
    close(y, stock(params, X))
    state = map_caches(lambda cache: cache.reset(), state)
    compiles.clear()
    close(decode_in_pieces(step, params, X, COUNTS[::-1], state)[1], y)
    assert not compiles


def test_tokens_that_do_not_fit_give_nan(params):
    layer = CachedAttention(**SIZES, decode=True, capacity=6)
    state, y = decode_in_pieces(as_step(layer, "cache"), params, X, COUNTS)
    close(y[:, :6], stock(params, X)[:, :6])
    assert np.isnan(y[:, 6:]).all()
    assert state["cache"]["kv"].dropped.tolist() == [4] * 3
    assert np.isnan(layer.apply(params | state, X[:, :4], mutable="cache")[0]).all()


def test_grouped_heads_and_rotary_positions_match_numpy():
    layer = CachedAttention(**SIZES, num_kv_heads=2, rotary=rotary, use_bias=False)
    params = random_params(layer, X)
    w = {name: np.array(p["kernel"]) for name, p in params["params"].items()}
    q, k, v = (np.einsum("btf,fhd->bthd", X, w[name]) for name in ("query", "key", "value"))
    q, k = (np.array(jax.jit(rotary)(x, np.arange(10))) for x in (q, k))
    weights = np.exp(np.einsum("bthd,bshd->bhts", q, k.repeat(2, 2)) / 2) * np.tri(10)
    weights /= weights.sum(-1, keepdims=True)
    expected = np.einsum("bhts,bshd,hdf->btf", weights, v.repeat(2, 2), w["out"])

    apply = jax.jit(layer.apply)
    close(apply(params, X), expected)
    assert not np.allclose(apply(params, X, positions=np.zeros(10, int)), expected, atol=1e-2)
    step = as_step(layer.clone(decode=True, capacity=12), "cache")
    state, y = decode_in_pieces(step, params, X, COUNTS)
    close(y, expected)
    assert state["cache"]["kv"].heads == 2


def test_any_batch_axes_and_a_narrow_dtype(params):
    layer = CachedAttention(**SIZES, decode=True, capacity=5, dtype=jnp.bfloat16)
    x = X.reshape(3, 2, 5, 8)
    state, y = as_step(layer, "cache")({}, params, x, np.full((3, 2), 5))
    assert y.dtype == state["cache"]["kv"].dtype == jnp.bfloat16
    close(y.astype(float), stock(params, x), atol=0.15)


def test_gradients_flow_through_the_cache_under_remat(params):
    layer = nn.remat(CachedAttention)(**SIZES, decode=True, capacity=10)

    def loss(params):
        first, state = layer.apply(params, X[:, :5], mutable="cache")
        second, _ = layer.apply(params | state, X[:, 5:], mutable="cache")
        return (first**2).mean() + (second**2).mean()

    expected = jax.jit(jax.grad(lambda p: 2 * (stock(p, X) ** 2).mean()))(params)
    jax.tree.map(close, jax.jit(jax.grad(loss))(params), expected)


def test_under_vmap_each_row_has_its_own_cache(params):
    axes = {"variable_axes": {"params": None, "cache": 0}, "split_rngs": {"params": False}}
    layer = nn.vmap(CachedAttention, **axes)(**SIZES, decode=True, capacity=10)
    state, y = decode_in_pieces(as_step(layer, "cache"), params, X, COUNTS)
    close(y, stock(params, X))
    state = map_caches(lambda cache: cache.truncate(3), state)
    assert state["cache"]["kv"].lengths.tolist() == [[3]] * 3


def test_a_new_cache_is_sharded_as_the_batch_and_the_heads_are(params):
    step = as_step(CachedAttention(**SIZES, decode=True, capacity=10), "cache")
    expected = stock(params, X)

    def by_heads(path, x):
        is_out = path[1].key == "out"
        spec = P("y", None, None) if is_out else P(*[None] * (x.ndim - 2), "y", None)
        return jax.device_put(x, spec if x.ndim > 1 and not is_out else P())

    with jax.set_mesh(mesh_of((3, 2), ("x", "y"), explicit=True)):
        state, y = step({}, jax.tree.map_with_path(by_heads, params), jax.device_put(X, P("x")))
    close(y, expected)
    assert state["cache"]["kv"].stored_k.addressable_shards[0].data.shape == (1, 2, 10, 4)


class Stack(nn.Module):
    """Three layers under `nn.scan`, with the cache scanned over or carried."""

    form: str
    capacity: int = 10

    @nn.compact
    def __call__(self, x, n=None):
        layer = CachedAttention(4, rotary=rotary, qkv_features=16, name="layers")
        if self.form == "scanned":
            layer = layer.clone(decode=True, capacity=self.capacity, parent=self, name="scanned")
        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        if self.form != "carried":
            return nn.scan(lambda layer, x, _: (x + layer(x, n), None), **axes)(
                layer, x, jnp.arange(3)
            )[0]

        def block(layer, carry, i):
            cache, y = layer.with_cache(*carry, n, layer=i)
            return (cache, carry[1] + y), None

        cache = buffer(
            self, "cache", "kv", so.KVCache.create, len(x), self.capacity, 4, 4, layers=3
        )
        (cache.value, x), _ = nn.scan(block, **axes)(layer, (cache.value, x), jnp.arange(3))
        return x


@pytest.mark.parametrize("form", ["scanned", "carried"])
@pytest.mark.sweep(1)
def test_a_scan_over_layers(form):
    params = random_params(Stack("uncached"), X)
    expected = jax.jit(Stack("uncached").apply)(params, X)
    if form == "scanned":
        params = {"params": {"scanned": params["params"]["layers"]}}
    state = jax.jit(lambda: {"cache": Stack(form).init(KEY, X)["cache"]})()
    assert not any(np.any(x) for x in jax.tree.leaves(state))
    step = as_step(Stack(form), "cache")
    _, y = decode_in_pieces(
        lambda s, p, x, n: step(s, p, np.nan_to_num(x), n), params, X, COUNTS, state
    )
    close(y, expected, atol=1e-3)


@pytest.mark.parametrize(
    "module",
    [CachedAttention(4, qkv_features=64, decode=True, capacity=4096), Stack("carried", 4096)],
    ids=["one layer", "carried"],
)
def test_decoding_is_in_place(module):
    variables = jax.eval_shape(module.init, KEY, X)
    state = {"cache": variables.pop("cache")}
    so.assert_in_place(as_step(module, "cache"), state, variables, X[:, :1], np.ones(3, "int32"))


class Recent(nn.Module):
    capacity: int = 4

    @nn.compact
    def __call__(self, rows):
        ring = buffer(self, "memory", "ring", so.RingBuffer.create, self.capacity, rows[0])
        ring.value = ring.value.push(rows * self.param("scale", lambda _: jnp.float32(2)))
        return ring.value.latest(1)[0]

    def noise(self, state=0):
        return state + jax.random.normal(self.make_rng("noise"))


@pytest.mark.parametrize("lift", ["none", "remat", "vmap", "scan"])
@pytest.mark.sweep(2)
def test_a_ring_as_a_variable(lift):
    axes = {"variable_axes": {"params": 0, "memory": 0}, "split_rngs": {"params": True}}

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, rows):
            return nn.scan(lambda ring, c, rows: (c, ring(rows)), **axes)(Recent(), 0, rows)[1]

    lifted = {"none": Recent, "remat": nn.remat(Recent), "vmap": nn.vmap(Recent, **axes)}
    module, rows = lifted.get(lift, Scanned)(), X[:, :3] if lift in ("vmap", "scan") else X[0, :3]
    output, variables = jax.jit(module.init_with_output)(KEY, rows)
    close(output, 2 * rows[..., -1, :])
    state = {"memory": variables.pop("memory")}
    assert not any(np.any(x) for x in jax.tree.leaves(state))
    step = as_step(module, "memory")
    for size in (3, 4):
        state, output = step(state, variables, rows + size)
        close(output, 2 * (rows[..., -1, :] + size))
        (ring,) = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, so.RingBuffer))
        assert np.all(ring.size == size)


def test_a_buffer_that_is_not_mutable_can_be_read():
    class Reader(nn.Module):
        @nn.compact
        def __call__(self):
            return buffer(self, "memory", "total", jnp.zeros, ()).value

    assert Reader().apply({"memory": {"total": 3}}) == 3


def test_a_step_donates_only_the_mutable_collections():
    module = Recent(8192)
    variables = module.init(KEY, X[0])
    state, step = freeze({"memory": variables.pop("memory")}), as_step(module, ["memory"])
    so.assert_in_place(step, state, variables, X[0])
    state, _ = step(state, variables, X[0])
    before = list(map(pointers, jax.tree.leaves(state)))
    state, _ = step(state, variables, X[0])
    assert isinstance(state, FrozenDict)
    assert list(map(pointers, jax.tree.leaves(state))) == before
    assert variables["params"]["scale"] == 2


def test_a_step_passes_on_methods_rngs_and_static_arguments():
    rngs = {"noise": KEY}
    expected = Recent().apply({}, method="noise", rngs=rngs)
    close(as_step(Recent(), False, "noise")({}, {}, rngs=rngs, state=1)[1], expected + 1)
    norm, x = nn.BatchNorm(momentum=0.5, use_bias=False, use_scale=False), X[0]
    step = as_step(norm, "batch_stats", static_argnames="use_running_average")
    state, _ = step({}, {}, x, use_running_average=False)
    state, _ = step(state, {}, x, use_running_average=False)
    close(state["batch_stats"]["mean"], 0.75 * np.mean(np.array(x), 0))


def test_a_misplaced_collection_says_how_to_fix_it(params):
    layer = CachedAttention(**SIZES, decode=True, capacity=4)
    state = {"cache": {"kv": so.KVCache.create(3, 4, 4, 4)}}
    norm = nn.BatchNorm(use_running_average=False)
    with pytest.raises(ModifyScopeVariableError, match="Add the collection to as_step's `mutable`"):
        as_step(norm, "cache").trace({}, jax.eval_shape(norm.init, KEY, X), X)
    for variables in (params, params | state):
        with pytest.raises(ValueError, match='Add "cache" to `mutable`'):
            jax.eval_shape(layer.apply, variables, X)
    step = as_step(layer, "cache")
    with pytest.raises(ValueError, match='collection "params", but mutable='):
        step(params | state, {}, X)
    with pytest.raises(ValueError, match=r'variables\.pop\("cache"\)'):
        step({}, params | state, X)
    with pytest.raises(TypeError, match=r"step\(state, variables, \*args\)"):
        step(state, X)
    with pytest.raises(TypeError, match="instance of a linen Module"):
        as_step(CachedAttention, "cache")
    with pytest.raises(ValueError, match=r"= \(3, 4, 4\), but .* need \(2, 4, 4\)"):
        step(state, params, X[:2])
    assert not any(x.is_deleted() for x in jax.tree.leaves((state, params)))


DECODE = {"decode": True, "capacity": 4}


@pytest.mark.parametrize(
    ("options", "call", "error", "message"),
    [
        ({}, {"inputs_kv": X}, TypeError, "deprecated inputs_kv"),
        ({}, {"inputs_q": X}, TypeError, "Pass the input once"),
        ({}, {"n_kv": 2}, ValueError, "n_kv is for the inputs_k"),
        (DECODE | {"causal": False}, {}, ValueError, "First pass inputs_k"),
        ({"soft_cap": 9.0}, {"sow_weights": True}, ValueError, "can't be used with sow_weights"),
        ({"window": 0}, {}, IndexError, "window must be from 1"),
        (DECODE | {"window": 0}, {"sow_weights": True}, IndexError, "window must be from 1"),
        ({"qkv_features": 6}, {}, ValueError, "multiple of num_heads=4"),
        ({"num_kv_heads": 3}, {}, ValueError, "multiple of num_kv_heads=3"),
        ({"rotary": lambda x, _: x[0]}, {}, ValueError, "rotary must keep the shape"),
        ({}, {"x": X[0, 0]}, ValueError, "length, features"),
        ({}, {"positions": np.arange(10)}, ValueError, "only for the rotary hook"),
        ({}, {"mask": np.ones((3, 10, 10))}, ValueError, "1 or heads"),
        ({}, {"mask": np.ones((9, 9))}, ValueError, "must broadcast"),
        ({}, {"n": [1, 2, 11]}, IndexError, "from 0 to 10"),
        (DECODE, {"n": [1, 2]}, ValueError, r"shape \(3,\)"),
        (DECODE, {"n": 1.5}, TypeError, "integers"),
        (DECODE, {"mask": True}, ValueError, "keys is the capacity"),
    ],
)
def test_bad_input_is_refused(options, call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: CachedAttention(4, **options).init(KEY, **{"x": X} | call))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"page_size": 2, "pages": 12},
        {"attention_fn": functools.partial(nn.dot_product_attention)},
    ],
    ids=["dense", "paged", "attention_fn"],
)
@pytest.mark.sweep(1)
def test_a_window_decodes_far_past_the_capacity(options, params):
    x, layer = normal(3, 60, 8), CachedAttention(**SIZES, rotary=rotary, window=3)
    step = as_step(layer.clone(decode=True, capacity=5, **options), mutable="cache")
    state, y = decode_in_pieces(step, params, x, [[3, 1, 2], [1, 3, 2]] * 15)
    close(y, jax.jit(layer.apply)(params, x))
    assert state["cache"]["kv"].lengths.tolist() == [60] * 3


def test_a_window_beyond_the_capacity_stays_the_layer_s():
    layer = CachedAttention(**SIZES, decode=True, window=11)
    assert jax.eval_shape(layer.init, KEY, X)["cache"]["kv"].window is None

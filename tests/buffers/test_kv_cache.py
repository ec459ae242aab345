import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, noise, normal, pointers
from jax import lax
from jax.experimental import checkify

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


def attention(q, k, v):
    """One query `[q_heads, head_dim]` over all of `k` and `v`, in float64."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, len(q) // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("hd,rhd->hr", q, k) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("hr,rhd->hd", weights / weights.sum(1, keepdims=True), v)


def expected_attention(q, sequences, n, capacity):
    """`sequences` are each slot's `[rows, 2, heads, head_dim]`, with the rows that didn't fit."""
    q, result = np.asarray(q), np.zeros(q.shape)
    for i, rows in enumerate(sequences):
        for t in range(n[i]):
            seen = rows[: len(rows) - n[i] + t + 1]
            fits = len(seen) <= capacity
            result[i, t] = attention(q[i, t], seen[:, 0], seen[:, 1]) if fits else np.nan
    return result


def filled(lengths=(3, 1, 0), capacity=4, **options):
    k, v = normal(3, 3, 2, 4), normal(3, 3, 2, 4, seed=1)
    return so.KVCache.create(3, capacity, 2, 4, **options).append(k, v, lengths), k, v


@pytest.mark.parametrize("layers", [None, 2])
def test_random_histories_match_lists_and_compile_once(layers, compiles):
    rng, slots, capacity = np.random.default_rng(0), 4, 9

    @so.jit
    def step(cache, kv, q, n, layer, keep, source, to, done):
        where = {"layer": layer} if layers else {}
        cache = cache.append(kv[:, :, 0], kv[:, :, 1], n, **where)
        out = cache.attend(q, n, **where), cache.mask(4, n, **where)
        cache = cache.truncate(keep).copy_slot(source, to).reset(done)
        return cache, (*out, (cache.k, cache.v))

    cache = so.KVCache.create(slots, capacity, 2, 4, layers=layers)
    model = [[np.zeros((0, 2, 2, 4), "f")] * slots for _ in range(layers or 1)]
    overflowed = False
    for turn in range(80):
        kv, q = (rng.normal(size=(slots, 4, *s)).astype("f") for s in ((2, 2, 4), (6, 4)))
        n, layer = rng.integers(0, 5, slots), rng.integers(len(model))
        for i in range(slots):
            kv[i, n[i] :] = q[i, n[i] :] = np.nan
        keep = np.where(rng.random(slots) < 0.15, rng.integers(0, 13, slots), 99)
        source, (to, done) = rng.integers(slots), rng.random((2, slots)) < 0.1
        cache, (out, mask, views) = step(cache, kv, q, n, layer, keep, source, to, done)
        if not turn:
            compiles.clear()

        rows = model[layer] = [
            np.concatenate([x, kv[i, : n[i]]]) for i, x in enumerate(model[layer])
        ]
        np.testing.assert_allclose(out, expected_attention(q, rows, n, capacity), atol=1e-5)
        for (i, t), row in zip(np.ndindex(slots, 4), np.array(mask).reshape(-1, 9), strict=True):
            seen = len(rows[i]) - n[i] + t + 1
            assert row.tolist() == [t < n[i] and j < seen <= capacity for j in range(capacity)]
        for rows in model:
            rows[:] = [x[: keep[i]] for i, x in enumerate(rows)]
            rows[:] = [rows[source] if to[i] else x for i, x in enumerate(rows)]
            rows[:] = [x[:0] if done[i] else x for i, x in enumerate(rows)]

        stored = np.stack(views).reshape(2, slots, -1, capacity, 2, 4)
        lengths, dropped = (np.array(x).reshape(slots, -1) for x in (cache.lengths, cache.dropped))
        for i, j in np.ndindex(lengths.shape):
            held = model[j][i][:capacity]
            assert (lengths[i, j], dropped[i, j]) == (len(held), len(model[j][i]) - len(held))
            padded = np.pad(held, [(0, capacity - len(held))] + [(0, 0)] * 3)
            assert_bits(stored[:, i, j], padded.swapaxes(0, 1))
        overflowed |= dropped.any()
    assert overflowed
    assert not compiles


@pytest.mark.parametrize(
    "dtype, layers, count", [("float32", None, 1), ("float32", 2, 5), ("bfloat16", None, 2)]
)
def test_attention_over_several_blocks_ignores_stale_rows(dtype, layers, count):
    where, capacity = {"layer": 1} if layers else {}, 100
    kv, q = normal(3, 110, 2, 2, 16).astype(dtype), 3 * normal(3, count, 4, 16, seed=1)

    @jax.jit
    def run(lengths, n, stale):
        cache = so.KVCache.create(3, capacity, 2, 16, dtype, layers=layers)
        cache = dataclasses.replace(
            cache, stored_k=cache.stored_k + stale, stored_v=cache.stored_v + stale
        )
        return cache.append(kv[:, :, 0], kv[:, :, 1], lengths, **where).attend(q, n, **where)

    for lengths in ([5, 33, 32], [100, 97, 64], [101, 65, 7]):
        n = [count, count, count - 1]
        rows = [np.asarray(kv)[i, :length] for i, length in enumerate(lengths)]
        wanted = expected_attention(q, rows, n, capacity)
        for stale in (7.0, np.nan, np.inf):
            got = run(np.array(lengths), np.array(n), stale)
            np.testing.assert_allclose(got, wanted, atol=2e-5)


def test_the_views_and_the_mask_serve_jax_attention():
    cache, k, v = filled((3, 3, 3))
    q = normal(3, 3, 4, 4, seed=2)
    assert_bits(cache.k[:, :3], k)
    assert_bits(cache.v[:, :3], v)
    wanted = jax.nn.dot_product_attention(q, cache.k, cache.v, mask=cache.mask(3), scale=0.3)
    np.testing.assert_allclose(cache.attend(q, scale=0.3), wanted, atol=1e-6)
    stacked = so.KVCache.create(3, 4, 2, 4, layers=2).append(k, v, layer=1)
    assert_bits(stacked.k[:, 1], cache.k)
    assert_bits(stacked.v[:, 1], cache.v)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_rows_move_bit_for_bit(dtype):
    k = noise((2, 8, 2, 8), dtype)
    run = jax.jit(lambda cache, k: cache.append(k, k).truncate(7).copy_slot(0, 1))
    cache = run(so.KVCache.create(2, 8, 2, 8, dtype), k)
    assert_bits(np.array(cache.stored_v)[1, :, :7], k[0, :7].swapaxes(0, 1))


@pytest.mark.parametrize(
    "forget",
    [lambda c: c.reset([0, 1]), lambda c: c.truncate(0), lambda c: c.copy_slot(2, [0, 1])],
    ids=["reset", "truncate", "copy_slot"],
)
@pytest.mark.sweep(1)
def test_stale_nan_reaches_no_result_and_no_gradient(forget):
    x = normal(3, 2, 2, 4)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def loss(stale, x):
        cache = so.KVCache.create(3, 6, 2, 4).append(stale, stale, [5, 4, 0])
        cache = forget(cache).append(x, x)
        own = jax.nn.dot_product_attention(x, cache.k, cache.v, mask=cache.mask(2))
        return (cache.attend(x) ** 2 + own).sum()

    clean = loss(jnp.zeros((3, 5, 2, 4)), x)
    assert not clean[1][0].any()
    for poison in (np.nan, np.inf):
        jax.tree.map(assert_bits, loss(jnp.full((3, 5, 2, 4), poison, "f"), x), clean)


@pytest.mark.parametrize("layers", [None, 2])
@pytest.mark.sweep(1)
def test_derivatives_of_a_decoding_scan_match_causal_attention(layers):
    where = {"layer": 1} if layers else {}

    def cached(q, k, v):
        def turn(cache, qkv):
            cache = cache.append(*qkv[1:], **where)
            return cache, cache.attend(qkv[0], **where)

        chunks = [x.reshape(2, 3, 2, -1, 4).swapaxes(0, 1) for x in (q, k, v)]
        out = lax.scan(jax.checkpoint(turn), so.KVCache.create(2, 40, 2, 4, layers=layers), chunks)
        return out[1].swapaxes(0, 1).reshape(q.shape)

    def derivatives(fun, *args):
        gradient = jax.grad(lambda *xs: jnp.sin(fun(*xs)).sum(), (0, 1, 2))
        with so.forward_mode():
            return gradient(*args), jax.jvp(fun, args, args)

    args = normal(2, 6, 4, 4), normal(2, 6, 2, 4, seed=1), normal(2, 6, 2, 4, seed=2)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    got, wanted = (jax.jit(derivatives, static_argnums=0)(f, *args) for f in (cached, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, wanted)


def test_padding_and_dropped_queries_leave_gradients_finite():
    x, n = normal(2, 3, 1, 4).at[0, 1:].set(np.nan), np.array([1, 3])

    def loss(x):
        out = so.KVCache.create(2, 2, 1, 4).append(x, x, n, mode="drop").attend(x, n)
        return out[:, :2].sum()

    assert np.isfinite(jax.jit(jax.grad(loss))(x)).all()


def test_vmap_and_x64(x64):
    @jax.jit
    @jax.vmap
    def run(x, n):
        cache = so.KVCache.create(2, 40, 1, 8, x.dtype).append(x, x, n).copy_slot(0, [1])
        return cache.reset(n == 9), cache.attend(x[:, :1], 1)

    x, n = normal(2, 2, 36, 1, 8), np.array([[35, 1], [2, 9]])
    cache, out = run(x, n)
    assert cache.lengths.dtype == cache.dropped.dtype == np.int32
    assert (cache.lengths.tolist(), cache.slots, cache.heads) == ([[35, 35], [2, 0]], 2, 1)
    for b, i in np.ndindex(2, 2):
        rows = np.array(x)[b, 0, : n[b, 0]]
        wanted = attention(np.array(x)[b, i, 0], rows, rows)
        np.testing.assert_allclose(out[b, i, 0], wanted, atol=1e-12 if x64 else 1e-5)
    with pytest.raises(ValueError, match="extra leading axes"):
        cache.reset()


@pytest.mark.parametrize(
    "dtype, layers",
    [("float32", None), ("float32", 2), ("bfloat16", None), ("bfloat16", 2), ("float8_e5m2", 2)],
)
@pytest.mark.sweep(2)
def test_a_serving_step_is_in_place_with_no_large_temporary(dtype, layers):
    def step(cache, x, n, done):
        def layer(carry, i):
            cache, x = carry
            where = {"layer": i} if layers else {}
            cache = cache.append(x, x, n, **where)
            return (cache, cache.attend(x, n, **where)), None

        carry = cache.reset(done), x
        cache, x = (lax.scan(layer, carry, jnp.arange(2)) if layers else layer(carry, None))[0]
        return cache.truncate(n + 9), x

    cache = jax.eval_shape(lambda: so.KVCache.create(8, 2048, 8, 64, dtype, layers=layers))
    args = jnp.ones((8, 1, 8, 64), dtype), np.ones(8, "i"), np.ones(8, bool)
    step = so.jit(step)
    so.assert_in_place(step, cache, *args)
    memory = step.lower(cache, *args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 << 20  # one layer's keys are 16 MiB or more


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_copy_slot_is_in_place(dtype):
    step = so.jit(lambda cache, source, to: (cache.copy_slot(source, to), None))
    so.assert_in_place(step, so.KVCache.create(16, 256, 2, 64, dtype), 0, np.ones(16, bool))


def test_a_full_slot_raises_if_known_and_counts_if_traced():
    cache, k, v = filled()
    with pytest.raises(IndexError, match=r"Slot 0 .* holds 3 rows and has no room for 2 more"):
        cache.append(k, v, 2)
    append = jax.jit(lambda cache, n: cache.append(k, v, n))
    for full in (append(cache, 2), cache.append(k, v, 2, mode="drop")):
        assert (full.lengths.tolist(), full.dropped.tolist()) == ([4, 3, 2], [1, 0, 0])
    assert full.truncate(full.lengths + full.dropped - 2).lengths.tolist() == [3, 1, 0]
    checked = jax.jit(checkify.checkify(append))
    assert checked(cache, 1)[0].get() is None
    assert "Slot 0 of the KVCache holds 3 rows" in checked(cache, 2)[0].get()
    assert "n must be from 0 to 3" in checked(cache, -1)[0].get()


def test_dropped_saturates_instead_of_wrapping():
    cache, k, v = filled((3, 3, 3), capacity=3)
    cache = dataclasses.replace(cache, dropped=jnp.full(3, 2**31 - 5, "i"))
    cache = cache.append(k, v, mode="drop")
    assert cache.dropped.tolist() == [2**31 - 4] * 3
    assert np.isnan(cache.attend(k)).all()


def test_bad_traced_indices_touch_nothing():
    k = normal(3, 3, 2, 4)
    cache = so.KVCache.create(3, 4, 2, 4, layers=2).append(k, k, layer=0).append(k, k, 1, layer=1)

    @jax.jit
    def run(cache, bad):
        cache = cache.append(k, k, layer=bad).append(k, k, -abs(bad), layer=0)
        after = cache.reset(bad).copy_slot(bad, True).copy_slot(0, bad)
        return after, cache.attend(k, 3, layer=bad)

    for bad in (-1, 3, 2**30):
        after, out = run(cache, bad)
        jax.tree.map(assert_bits, after, cache)
        assert np.isnan(out).all()


def test_queries_that_were_never_appended_give_nan():
    cache, k, _ = filled()
    assert np.isnan(cache.attend(k, 3)).all((1, 2, 3)).tolist() == [False, True, True]


@pytest.mark.parametrize("kind", [so.KVCache, so.PagedKVCache])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sweep(2)
def test_queries_need_the_n_of_a_padded_append(kind, transform):
    @transform
    def run(x, n):
        cache = kind.create(2, 16, 1, 4, layers=2).append(x, x, 3, layer=1).append(x, x, n, layer=0)
        rebuilt = jax.tree.map(lambda x: x, cache.reorder([1, 0]))
        for call in (cache.attend, rebuilt.attend, lambda _, layer: cache.mask(3, layer=layer)):
            with pytest.raises(ValueError, match="Pass the same n"):
                call(x, layer=0)
        fine = [cache.attend(x, layer=1), cache.attend(x, layer=0, causal=False)]
        return [
            *fine,
            cache.attend(x[:, :1], layer=0),
            cache.append(x, x, layer=0).attend(x, layer=0),
        ]

    assert all(np.isfinite(out).all() for out in run(normal(2, 3, 1, 4), np.array([3, 2])))


def test_no_rows_and_no_slots():
    cache, k, _ = filled()
    jax.tree.map(assert_bits, cache.append(k[:, :0], k[:, :0]).reset([]), cache)
    assert cache.attend(k[:, :0]).shape == (3, 0, 2, 4)


def test_the_stored_fields_are_format_1():
    for layers, stack in ((None, []), (7, [7])):
        cache = so.KVCache.create(2, 3, 4, 5, "bfloat16", layers=layers)
        leaves = jax.tree.leaves_with_path(pickle.loads(pickle.dumps(cache)))
        assert [(path[0].name, list(x.shape), x.dtype) for path, x in leaves] == [
            ("stored_k", [2, 4, *stack, 3, 5], "bfloat16"),
            ("stored_v", [2, 4, *stack, 3, 5], "bfloat16"),
            ("lengths", [2, *stack], "int32"),
            ("dropped", [2, *stack], "int32"),
        ]
        assert (cache.slots, cache.capacity, cache.heads, cache.head_dim) == (2, 3, 4, 5)
        assert jax.tree.map(lambda _: None, cache).layers == layers


def test_every_leaf_has_its_own_buffer():
    empty = so.KVCache.create(3, 4, 2, 4)
    traced = jax.jit(lambda: so.KVCache.create(3, 4, 2, 4))()
    leaves = jax.tree.leaves([empty, traced, empty.reset([]), empty.truncate(0)])
    assert len({pointers(x)[0] for x in leaves}) == 16


K = np.zeros((3, 2, 2, 4), "f")
STACKED = functools.partial(so.KVCache.create, 3, 4, 2, 4, layers=2)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda c: c.create(0, 4, 2, 4), ValueError, "slots must be from 1"),
        (lambda c: c.create(1, 4.0, 2, 4), TypeError, "capacity must be an int"),
        (lambda c: c.create(1, jnp.float32(4), 2, 4), TypeError, "capacity must be an int"),
        (lambda c: c.create(1, 4, 2, 4, "int8"), TypeError, "floating"),
        (lambda c: c.create(1, 4, 2, 4, sharding="x"), TypeError, "NamedSharding"),
        (lambda c: c.create(1, 4, 2, 4, sharding=jax.P("x")), ValueError, "needs a mesh"),
        (lambda c: c.append(K[:, 0], K[:, 0]), ValueError, r"\[slots=3, T, heads=2, head_dim=4\]"),
        (lambda c: c.append(K, K[:, :1]), ValueError, r"v is float32\[3, 1, 2, 4\]"),
        (lambda c: c.append(K, K.astype("e")), TypeError, r"v is float16.*astype"),
        (lambda c: c.append(K, K, [0, 3, 0]), IndexError, "from 0 to 2.*got 3 at index 1"),
        (lambda c: c.append(K, K, 2**32), IndexError, "got 4294967296"),
        (lambda c: c.append(K, K, [1, 1]), ValueError, r"shape \(3,\)"),
        (lambda c: c.append(K, K, 1.0), TypeError, "n must hold integers; got float"),
        (lambda c: c.append(K, K, mode="clip"), ValueError, "mode must be"),
        (lambda c: c.append(K, K, layer=0), ValueError, "needs a stacked cache"),
        (lambda c: STACKED().append(K, K), ValueError, "Say which"),
        (lambda c: STACKED().attend(K, layer=2), IndexError, "there are 2 layers"),
        (lambda c: c.attend(K[:, :, :1]), ValueError, "a multiple of heads=2"),
        (lambda c: c.attend(K.astype("i")), TypeError, "floating"),
        (lambda c: c.attend(K, scale=np.ones(4)), ValueError, "scale must be a scalar"),
        (lambda c: jax.jit(c.mask)(2), TypeError, "can't be traced"),
        (lambda c: so.KVCache(3, 4, 2, 4).reset(), TypeError, "KVCache.create"),
        (lambda c: so.which_implementation(c, c), TypeError, "must be an array; got a KVCache"),
        (lambda c: c.reset(3), IndexError, "there are 3 slots"),
        (lambda c: c.reset([True, False]), ValueError, "each of the 3 slots"),
        (lambda c: c.truncate(-1), IndexError, "got -1"),
        (lambda c: c.copy_slot([0, 1], 2), ValueError, "source must be a scalar"),
        (lambda c: c.stored_v.delete() or c.reset(), RuntimeError, "stored_v has been deleted"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(so.KVCache.create(3, 4, 2, 4))

"""Every option of `attend`, on both caches and in every implementation, against float64 NumPy."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import needs_native
from jax.experimental import checkify
from plain_attention import create, normal, reference

import stateops as so
from stateops._native import library

pytestmark = pytest.mark.usefixtures("quick_compiles")

IMPLEMENTATIONS = ["blocks", "xla", *["native"] * (library.load() is None)]
SLOTS, CAPACITY, HEADS, Q_HEADS, HEAD_DIM, T = 4, 70, 2, 6, 8, 5
LENGTHS, N = np.array([70, 3, 37, 9]), np.array([5, 2, 1, 0])


def fill(paged, value_dim, storage, k, v):
    cache = create(paged, SLOTS, CAPACITY, HEADS, HEAD_DIM, value_dim=value_dim, storage=storage)
    return cache.append(k, v, LENGTHS // 3).append(
        *(later(x) for x in (k, v)), LENGTHS - LENGTHS // 3
    )


def later(x):
    return jnp.stack([jnp.roll(rows, -n, 0) for rows, n in zip(x, LENGTHS // 3, strict=True)])


@functools.cache
def filled(paged, value_dim, storage):
    """A cache, the rows that it was given, and those that it holds."""
    rows = [normal(i, SLOTS, CAPACITY, HEADS, d) for i, d in enumerate((HEAD_DIM, value_dim))]
    cache = jax.jit(fill, static_argnums=(0, 1, 2))(paged, value_dim, storage, *rows)
    return cache, rows, jax.tree.map(np.array, jax.jit(lambda x: (x.k, x.v))(cache))


def arguments(packed, kind, soft_cap, sinks, bias, mask):
    """The queries, the options that are differentiable, and the rest."""
    q = normal(2, *([N.sum() + 2] if packed else [SLOTS, T]), Q_HEADS, HEAD_DIM)
    arrays = {"sinks": normal(3, Q_HEADS)} if sinks else {}
    arrays |= {"bias": normal(4, Q_HEADS, q.shape[-3], CAPACITY)} if bias else {}
    fixed = {"causal": kind != "cross", "window": 7 if kind == "window" else None}
    fixed |= {"soft_cap": 1.5} if soft_cap else {}
    return q, arrays, fixed | ({"mask": normal(5, SLOTS, 1, 1, CAPACITY) > 0} if mask else {})


YES_NO = False, True
CACHES = list(itertools.product(YES_NO, (HEAD_DIM, 20), (None, "int8", "float8_e4m3fn")))
OPTIONS = list(itertools.product(YES_NO, ("causal", "window", "cross"), *[YES_NO] * 4))
PAIRS = [(CACHES[i * 5 // 3 % len(CACHES)], x) for i, x in enumerate(OPTIONS)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [pytest.param(*x, marks=[pytest.mark.slow] * (i % 19 > 0)) for i, x in enumerate(PAIRS)],
    ids=str,
)
@pytest.mark.sweep(2)
def test_values_and_gradients(kind, options):
    (cache, rows, held), (q, arrays, fixed) = filled(*kind), arguments(*options)
    expected = reference(q, *held, LENGTHS, N, **arrays, **fixed)
    for name in IMPLEMENTATIONS:
        out = cache.attend(q, N, implementation=name, **arrays, **fixed)
        np.testing.assert_allclose(out, expected, atol=3e-6, err_msg=name)

    def loss(q, arrays, rows):
        rows = jax.lax.stop_gradient(rows) if kind[2] else rows
        return jnp.sin(fill(*kind, *rows).attend(q, N, **arrays, **fixed)).sum()

    def moved(by):
        point = jax.tree.map(lambda x, d: x + by * d.astype(float), (q, arrays, list(held)), way)
        return np.sin(reference(point[0], *point[2], LENGTHS, N, **point[1], **fixed)).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))(q, arrays, rows)
    way = jax.tree.map(lambda x: normal(x.size, *x.shape), gradient)
    if kind[2]:  # quantised rows are constants
        assert not any(x.any() for x in gradient[2])
        way = *way[:2], [0 * x for x in way[2]]
    slope = sum(map(np.vdot, *map(jax.tree.leaves, (gradient, way))))
    np.testing.assert_allclose(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@needs_native
@pytest.mark.parametrize("kind", CACHES, ids=str)
def test_every_combination_natively(kind):
    cache, _, held = filled(*kind)
    for q, arrays, fixed in itertools.starmap(arguments, OPTIONS):
        out = cache.attend(q, N, implementation="native", **arrays, **fixed)
        expected = reference(q, *held, LENGTHS, N, **arrays, **fixed)
        np.testing.assert_allclose(out, expected, atol=3e-6)


@pytest.mark.parametrize("paged", YES_NO)
@pytest.mark.parametrize(("storage", "error"), [("int8", 1 / 254), ("float8_e4m3fn", 1 / 16)])
@pytest.mark.sweep(1)
def test_a_quantised_row_is_within_half_a_step(paged, storage, error):
    cache, rows, held = filled(paged, 20, storage)
    assert (cache.dtype, cache.storage, cache.value_dim) == (np.float32, storage, 20)
    for given, kept in zip(rows, held, strict=True):
        largest = np.abs(given[0]).max(-1, keepdims=True)
        assert 0 < (np.abs(given[0] - kept[0]) / largest).max() <= error * 1.001


@pytest.mark.parametrize("paged", YES_NO)
def test_quantised_rows_refuse_to_be_differentiated(paged):
    def loss(v):
        return create(paged, 1, 4, 1, 4, storage="int8").append(x, v).attend(x).sum()

    x = normal(0, 1, 2, 1, 4)
    with pytest.raises(TypeError, match=r"no `storage`.*stop_gradient"):
        jax.jit(jax.grad(loss)).trace(x)


def test_quantising_keeps_zeros_and_huge_rows_and_shows_nan():
    k = np.array([0, 1e30, np.nan, np.inf], "f").reshape(1, 4, 1, 1).repeat(4, 3)
    kept = so.KVCache.create(1, 4, 1, 4, storage="int8").append(k, k).k[0, :, 0, 0]
    np.testing.assert_allclose(kept, [0, 1e30, np.nan, np.nan], rtol=1e-6)


@needs_native
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_the_kernel_widens_every_bit_pattern(dtype):
    unsigned = np.dtype(f"u{jnp.dtype(dtype).itemsize}")
    v = np.arange(2 ** (8 * unsigned.itemsize), dtype=unsigned).view(dtype).reshape(-1, 1, 1, 64)
    ones = np.ones(len(v), np.int32)
    out = so.KVCache(np.zeros_like(v), v, ones, 0 * ones).attend(
        np.zeros(v.shape, "f"), implementation="native"
    )
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(out, v.astype("f"), rtol=0, atol=2e-38)


@pytest.mark.parametrize("paged", YES_NO)
@pytest.mark.slow
def test_long_slots_and_a_long_prompt_in_one_packed_call(paged):
    lengths, n = np.array([1300, 150, 600]), np.array([1, 150, 3])
    k, v, q = normal(0, 3, 1300, 2, 64), normal(1, 3, 1300, 2, 64), normal(2, 160, 6, 64)
    packed = [np.concatenate([x[i, :m] for i, m in enumerate(lengths)]) for x in (k, v)]
    cache = create(paged, 3, 1300, 2, 64, layers=2).append(*packed, lengths, layer=1)
    for name, window in itertools.product(IMPLEMENTATIONS, (100, 2000)):
        out = cache.attend(q, n, layer=1, window=window, implementation=name)
        np.testing.assert_allclose(out, reference(q, k, v, lengths, n, window=window), atol=3e-6)
        assert (out == cache.attend(q, n, layer=1, window=window, implementation=name)).all()


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_one_query_over_full_slots_short_slots_and_stale_nan(name):
    k, v, q = normal(0, 2, 64, 1, 16), normal(1, 2, 64, 1, 16), normal(2, 2, 1, 2, 16)
    attend = jax.jit(lambda cache, n: cache.truncate(n).attend(q, implementation=name))
    for lengths, last in ([64, 40], 1), ([9, 3], 1), ([63, 40], np.nan):
        rows = np.concatenate([v[:, :-1], v[:, -1:] * last], 1)
        out = attend(create(False, 2, 64, 1, 16).append(k, rows), np.array(lengths))
        np.testing.assert_allclose(out, reference(q, k, v, lengths, [1, 1]), atol=3e-6)


@pytest.mark.parametrize("paged", YES_NO)
def test_slots_go_together_or_take_turns_by_their_lengths(paged):
    k, v, q = normal(0, 3, 2048, 8, 64), normal(1, 3, 2048, 8, 64), normal(2, 3, 1, 8, 64)

    @jax.jit
    def attend(k, v, lengths):
        cache = create(paged, 3, 2048, 8, 64, page_size=16).append(k, v, lengths)
        return cache.attend(q, implementation="blocks")

    for lengths in np.array([[1, 2000, 130], [700, 650, 600]]):
        expected = reference(q, k, v, lengths, [1, 1, 1])
        np.testing.assert_allclose(attend(k, v, lengths), expected, atol=3e-6)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("paged", YES_NO)
@pytest.mark.sweep(2)
def test_vmap_over_the_cache_the_queries_or_both(paged, name):
    (cache, _, held), q = filled(paged, HEAD_DIM, None), normal(2, 3, SLOTS, T, Q_HEADS, HEAD_DIM)
    caches = jax.tree.map(lambda *xs: jnp.stack(xs), cache, cache.truncate(N + 1))

    def attend(cache, q):
        return cache.attend(q, N, implementation=name)

    out = jax.jit(jax.vmap(jax.vmap(attend, (None, 0)), (0, None)))(caches, q)
    for (i, lengths), j in itertools.product(enumerate((LENGTHS, N + 1)), range(3)):
        np.testing.assert_allclose(out[i, j], reference(q[j], *held, lengths, N), atol=3e-6)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_what_lacks_a_row_is_nan_and_what_sees_nothing_is_zero(name):
    x = normal(0, 3, 3, 1, 4)
    cache = create(False, 3, 2, 1, 4, layers=1).append(x, x, [3, 2, 0], layer=0, mode="drop")
    run = jax.jit(
        lambda layer, mask, causal: cache.attend(
            x[:, :2], layer=layer, mask=mask, causal=causal, implementation=name
        )[..., 0, 0],
        static_argnums=2,
    )
    nan = np.nan
    np.testing.assert_array_equal(run(0, False, True), [[0, nan], [0, 0], [nan, nan]])
    np.testing.assert_array_equal(run(0, False, False), [[nan, nan], [0, 0], [0, 0]])
    assert not run(0, True, False)[2].any()
    assert np.isnan([run(1, True, causal) for causal in YES_NO]).all()


def test_the_automatic_choice_and_its_precision():
    (cache, _, _), q = filled(True, HEAD_DIM, None), normal(0, SLOTS, 3, Q_HEADS, HEAD_DIM)
    traced = jax.jit(lambda cache: cache.attend(q)).trace(cache)
    on_cpu, on_gpu = (traced.lower(lowering_platforms=(x,)).as_text() for x in ("cpu", "cuda"))
    assert ("stateops_attention(" in on_cpu) == ("native" in IMPLEMENTATIONS)
    assert ("gather" in on_cpu) == ("native" not in IMPLEMENTATIONS)
    assert "stablehlo.while" not in on_gpu and "stablehlo.case" not in on_gpu
    assert re.findall(r"precision = \[(\w+)", on_gpu) == ["HIGHEST"] * 2
    exported = jax.export.export(jax.jit(lambda cache: cache.attend(q)))(cache)
    again = jax.export.deserialize(exported.serialize())
    np.testing.assert_allclose(again.call(cache), cache.attend(q), atol=1e-6)


def test_checkify_reports_traced_counts_and_windows():
    cache, q = filled(False, HEAD_DIM, None)[0], normal(0, 6, Q_HEADS, HEAD_DIM)
    run = jax.jit(checkify.checkify(lambda n, window: cache.attend(q, n, window=window)))
    assert run(np.array([3, 2, 1, 0]), 1)[0].get() is None
    assert "adds up to 7" in run(np.array([3, 2, 1, 1]), 1)[0].get()
    assert "window must be from 1" in run(np.array([3, 2, 1, 0]), 0)[0].get()


Q = np.zeros((3, 2, 2, 4), "f")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.attend(Q[0]), ValueError, "packed, and need n"),
        (lambda c: c.append(Q[0], Q[0], 1), IndexError, "adds up to 3 rows, but only 2"),
        (lambda c: c.attend(Q, window=0), IndexError, "window must be from 1"),
        (lambda c: c.attend(Q, window=2, causal=False), ValueError, "needs causal=True"),
        (lambda c: c.attend(Q, soft_cap=0), ValueError, "positive"),
        (lambda c: jax.jit(lambda x: c.attend(Q, soft_cap=x))(1.0), TypeError, "static"),
        (lambda c: c.attend(Q, sinks=np.ones(3)), ValueError, r"\[q_heads\] = \[2\]"),
        (lambda c: c.attend(Q, bias=np.ones((2, 2))), ValueError, r"= \[3, 2, 2, 4\]"),
        (lambda c: c.attend(Q, bias=True), TypeError, "Pass it as mask"),
        (lambda c: c.attend(Q, mask=np.ones(4)), TypeError, "booleans"),
        (lambda c: c.attend(Q, implementation="flash"), ValueError, "implementation must be"),
        (lambda c: c.create(1, 4, 1, 4, storage="int4"), TypeError, "int8, a signed float8"),
        (lambda c: c.create(3, 4, 2, 4, value_dim=8).append(Q, Q), ValueError, "value_dim=8"),
        (lambda c: c.reorder([0, 1]), ValueError, r"shape \(3,\)"),
        (lambda c: c.reorder([0, 1, 3]), IndexError, "there are 3 slots"),
        (
            lambda c: dataclasses.replace(c, stored_k=Q[:, :, :1].astype(jnp.float8_e3m4)).attend(
                Q, implementation="native"
            ),
            ValueError,
            "doesn't read float8_e3m4",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(so.KVCache.create(3, 4, 2, 4))

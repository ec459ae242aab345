"""`PagedKVCache` as a state machine, against Python lists and `KVCache`."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, mesh_of, noise, normal
from jax import lax
from jax.experimental import checkify

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

SLOTS, CAPACITY, SIZE, T = 4, 14, 3, 5


class Lists:
    """One layer. A slot is a list of pages, a page is a list of rows, and sharing is identity."""

    def __init__(self, pages, slots=SLOTS):
        self.pages, self.held = pages, [[] for _ in range(slots)]
        self.lengths, self.dropped = [0] * slots, [0] * slots

    def references(self):
        return collections.Counter(id(page) for pages in self.held for page in pages)

    def rows(self, i):
        return [row for page in self.held[i] for row in page][: self.lengths[i]]

    def append(self, i, rows):
        for row in rows:
            pages, within = self.held[i], self.lengths[i] % SIZE
            needs = not within or self.references()[id(pages[-1])] > 1
            full = self.lengths[i] == CAPACITY or (needs and len(self.references()) == self.pages)
            if self.dropped[i] or full:
                self.dropped[i] += 1
                continue
            if needs:
                pages.append(pages.pop()[:within] if within else [])
            pages[-1][within:] = [row]
            self.lengths[i] += 1

    def truncate(self, i, most):
        total = min(self.lengths[i] + self.dropped[i], most)
        self.lengths[i] = min(self.lengths[i], total)
        self.dropped[i] = total - self.lengths[i]
        del self.held[i][-(-self.lengths[i] // SIZE) :]

    def reorder(self, parents):
        self.held = [list(self.held[i]) for i in parents]
        self.lengths, self.dropped = ([x[i] for i in parents] for x in (self.lengths, self.dropped))


@so.jit
def append(cache, x, n, layer):
    where = {"layer": layer} if cache.layers else {}
    cache = cache.append(x, -x, n, **where)
    return cache, cache.attend(x / 500, n, **where)


METHODS = {
    name: so.jit(lambda cache, *args, name=name: getattr(cache, name)(*args))
    for name in ("reset", "truncate", "copy_slot", "reorder")
}
views = jax.jit(lambda cache: (cache.k, cache.v))


def check(cache, layers):
    k, v = (np.array(x).reshape(SLOTS, len(layers), CAPACITY, -1)[..., 0] for x in views(cache))
    np.testing.assert_array_equal(k, -v)
    paged = isinstance(cache, so.PagedKVCache)
    held = {row for model in layers for i in range(SLOTS) for row in model.rows(i)}
    stored = np.abs(np.array(cache.stored if paged else [cache.stored_k, cache.stored_v]))
    assert set(np.unique(stored).tolist()) - {0} == held
    for j, model in enumerate(layers):
        for i in range(SLOTS):
            assert k[i, j].tolist() == model.rows(i) + [0] * (CAPACITY - model.lengths[i])
        for name in ("lengths", "dropped"):
            assert np.array(getattr(cache, name)).reshape(SLOTS, -1)[:, j].tolist() == getattr(
                model, name
            )
        if paged:
            pool = cache.references, cache.free, cache.free_count
            references, free, (count,) = (np.array(x).reshape(len(layers), -1)[j] for x in pool)
            table = np.array(cache.table).reshape(SLOTS, len(layers), -1)[:, j]
            held = [p for i in range(SLOTS) for p in table[i, : len(model.held[i])]]
            assert references.tolist() == np.bincount(held, minlength=cache.pages).tolist()
            assert sorted(free[:count]) == np.flatnonzero(references == 0).tolist()
            assert sorted(references[references > 0]) == sorted(model.references().values())


@pytest.mark.parametrize(("pages", "layers"), [(7, 2), (None, None)])
@pytest.mark.sweep(1)
def test_random_histories(pages, layers, compiles):
    rng, sizes = np.random.default_rng(0), (SLOTS, CAPACITY, 1, 2)
    caches = [so.PagedKVCache.create(*sizes, pages=pages, page_size=SIZE, layers=layers)]
    caches += [so.KVCache.create(*sizes, layers=layers)] * (pages is None)
    models, exhausted = [Lists(caches[0].pages) for _ in range(layers or 1)], 0
    for turn in range(600):
        name = rng.choice(["append", "packed"] * 2 + list(METHODS))
        chosen, source = rng.random(SLOTS) < 0.4, np.int32(rng.integers(SLOTS))
        if name in METHODS:
            most = np.where(chosen, rng.integers(0, 16, SLOTS), 0 if name == "reset" else 99)
            parents = rng.integers(0, SLOTS, SLOTS)
            args = {"reset": (most == 0,), "truncate": (most,), "reorder": (parents,)}
            caches = [METHODS[name](x, *args.get(name, (source, chosen))) for x in caches]
            parents = np.where(chosen, source, range(SLOTS)) if name == "copy_slot" else parents
            most = np.where(most == 0, 0, 99) if name == "reset" else most
            for model in models:
                if name in ("reset", "truncate"):
                    list(map(model.truncate, range(SLOTS), most))
                else:
                    model.reorder(parents)
        else:
            n, layer = rng.integers(0, T + 1, SLOTS), rng.integers(len(models))
            x = rng.integers(1, 99_999, (SLOTS, T)).astype("f") / 128
            for i in range(SLOTS):
                models[layer].append(i, x[i, : n[i]].tolist())
            x = x if name == "append" else np.resize(x[np.arange(T) < n[:, None]], SLOTS * T)
            x = np.repeat(x[..., None, None], 2, -1)
            caches, outs = zip(*(append(cache, x, n, layer) for cache in caches), strict=True)
            np.testing.assert_allclose(outs[0], outs[-1], rtol=1e-5)
            exhausted += np.any(
                np.array(caches[0].dropped) * (np.array(caches[0].lengths) < CAPACITY)
            )
        for cache in caches:
            check(cache, models)
        assert caches[0].free_pages == min(x.pages - len(x.references()) for x in models)
        if turn == 100:
            compiles.clear()
    assert (exhausted > 20) == (pages is not None)
    assert not compiles


@pytest.mark.parametrize(
    ("dtype", "storage", "layers"),
    [
        ("bfloat16", None, 2),
        pytest.param("float32", None, None, marks=pytest.mark.slow),
        pytest.param("float32", "int8", 2, marks=pytest.mark.slow),
        pytest.param("bfloat16", "float8_e4m3fn", None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("kind", [so.PagedKVCache, so.KVCache])
@pytest.mark.sweep(1)
def test_every_method_is_in_place_however_large_the_tables(kind, dtype, storage, layers):
    def step(cache, x, n, done):
        def layer(carry, i):
            cache, x = carry
            where = {"layer": i % 2} if layers else {}
            cache = cache.append(x, x, n, **where)
            return (cache, cache.attend(x, n, window=99, **where)), None

        carry = cache.reset(done).reorder(n), x
        return (lax.scan(layer, carry, jnp.arange(4), unroll=2) if layers else layer(carry, None))[
            0
        ]

    create = functools.partial(kind.create, 16, 1 << 15, 2, 64, dtype)
    cache = jax.eval_shape(lambda: create(storage=storage, layers=layers))
    n, done = np.ones(16, "i"), np.ones(16, bool)
    report = so.assert_in_place(step, cache, jnp.ones((20, 2, 64), dtype), n, done)
    assert all(x.nbytes < 8 << 20 for x in report.temporaries), report
    so.assert_in_place(lambda cache, n, to: cache.copy_slot(n[0], to).truncate(n), cache, n, done)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("kind", [so.PagedKVCache, so.KVCache])
@pytest.mark.sweep(1)
def test_rows_move_bit_for_bit(kind, dtype):
    k = noise((2, 8, 2, 8), dtype)
    run = jax.jit(
        lambda cache, k: cache.append(k, k, [7, 3]).reorder([1, 0]).copy_slot(1, 0).append(k, k).v
    )
    assert_bits(
        np.array(run(kind.create(2, 16, 2, 8, dtype), k))[0, :15], np.concatenate([k[0, :7], k[0]])
    )


def beams(cache, x, parents):
    cache = (
        cache.append(x, 2 * x, np.array([3, 1, 2, 0])).reorder(parents).append(x[:, :1], x[:, 1:2])
    )
    return jnp.sin(cache.attend(x[:, 2:])).sum() + jnp.sin(cache.k).sum(), cache


BEAMS = normal(4, 3, 4, 8), np.array([2, 0, 0, 3])


@functools.cache
def by_hand():
    def loss(x, parents):
        total = 0
        for i, parent in enumerate(BEAMS[1]):
            old = x[parent, : [3, 1, 2, 0][parent]]
            k, v = jnp.concatenate([old, x[i, :1]]), jnp.concatenate([2 * old, x[i, 1:2]])
            total += jnp.sin(jax.nn.dot_product_attention(x[i, 2:], k, v)).sum() + jnp.sin(k).sum()
        return total

    return jax.jit(jax.value_and_grad(loss))(*BEAMS)


@pytest.mark.parametrize("how", ["one device", "automatic", "explicit", "shard_map"])
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.slow
def test_gradients_through_shared_pages_and_sharded_heads(paged, how):
    mesh = mesh_of((1 if how == "one device" else 2,), explicit=how == "explicit")
    create = functools.partial(so.PagedKVCache.create, page_size=2) if paged else so.KVCache.create

    def local(x, parents):
        total, cache = beams(create(4, 6, 2, 8), x, parents)
        return lax.psum(total, "x") + 0 * cache.lengths.sum()  # which must not vary

    def loss(x, parents, cache):
        if how == "shard_map":
            specs = {"in_specs": (jax.P(None, None, "x"), jax.P()), "out_specs": jax.P()}
            return jax.shard_map(local, mesh=mesh, **specs)(x, parents), cache
        return beams(cache, x, parents)

    with jax.set_mesh(None if how == "one device" else mesh):
        cache = create(4, 6, 4, 8, sharding=None if how == "one device" else jax.P(None, "x"))
        (value, after), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(*BEAMS, cache)
    np.testing.assert_allclose(value, by_hand()[0], atol=1e-4)
    np.testing.assert_allclose(gradient, by_hand()[1], atol=1e-5)
    for got, given in zip(*map(jax.tree.leaves, (after, cache)), strict=True):
        assert got.sharding.is_equivalent_to(given.sharding, given.ndim)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.sweep(1)
def test_sharded_heads_need_no_collective(explicit):
    def step(cache, x, n):
        cache = cache.truncate(n).append(x, x, n)
        return cache, cache.attend(x, n)

    with jax.set_mesh(mesh_of((2,), explicit=explicit)):
        cache = so.PagedKVCache.create(4, 4096, 4, 32, sharding=jax.P(None, "x"))
        args = (
            cache,
            jax.device_put(jnp.ones((4, 1, 4, 32)), jax.P(None, None, "x")),
            np.ones(4, "i"),
        )
        so.assert_in_place(step := so.jit(step), *args)
        assert not re.findall(r" all-\w+|collective-", step.lower(*args).compile().as_text())


@pytest.mark.parametrize("pages", [400, 60])
@pytest.mark.sweep(1)
def test_many_slots_share_and_copy_pages_as_a_few_do(pages):
    slots, rng = 100, np.random.default_rng(0)
    x, n = rng.random((2, slots, 4, 1, 1), "f"), rng.integers(0, 5, (2, slots))
    n[0, 20:], parents = 0, rng.integers(0, 25, slots)

    @jax.jit
    def run(cache):
        cache = cache.append(x[0], x[0], n[0]).reorder(parents)
        return cache.append(x[1], x[1], n[1], mode="drop")

    cache, model = (
        run(so.PagedKVCache.create(slots, CAPACITY, 1, 1, pages=pages, page_size=SIZE)),
        Lists(pages, slots),
    )
    for i in range(slots):
        model.append(i, x[0, i, : n[0, i], 0, 0].tolist())
    model.reorder(parents)
    for i in range(slots):
        model.append(i, x[1, i, : n[1, i], 0, 0].tolist())
    k, lengths = np.array(views(cache)[0]), cache.lengths.tolist()
    assert [k[i, :m, 0, 0].tolist() for i, m in enumerate(lengths)] == [
        *map(model.rows, range(slots))
    ]
    assert cache.free_pages == pages - len(model.references())
    assert cache.dropped.any() == (pages == 60)


def test_an_empty_pool_raises_if_known_and_counts_if_traced():
    x = jnp.ones((2, 5, 1, 4))
    cache = so.PagedKVCache.create(2, 8, 1, 4, pages=3, page_size=2).append(x, x, [3, 0])
    with pytest.raises(IndexError, match=r"Slot 1 .* 3 more rows: the pool is out of pages"):
        cache.append(x, x, [1, 3])
    error, full = jax.jit(checkify.checkify(lambda cache: cache.append(x, x, [1, 3])))(cache)
    assert "out of pages" in error.get()
    assert (full.lengths.tolist(), full.dropped.tolist(), full.free_pages) == ([4, 2], [0, 1], 0)
    with pytest.raises(IndexError, match="holds 5 rows and has no room for 5 more"):
        so.PagedKVCache.create(2, 8, 1, 4).append(x, x).append(x, x)


def test_bad_traced_indices_touch_nothing():
    k = normal(3, 3, 2, 4)
    cache = so.PagedKVCache.create(3, 8, 2, 4, page_size=2, layers=2).append(k, k, layer=0)

    @jax.jit
    def run(cache, bad):
        cache = cache.append(k, k, layer=bad).append(k, k, -abs(bad), layer=0).reset(bad)
        return (
            cache.copy_slot(bad, True).reorder(jnp.full(3, bad)).append(k[:, :0], k[:, :0], layer=0)
        )

    for bad in (-1, 3, 2**30):
        jax.tree.map(assert_bits, run(cache, bad), cache)


@pytest.mark.slow
def test_jax_s_reference_for_its_tpu_kernel_reads_the_pages():
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    x, q, n = normal(29, 2, 8), normal(3, 4, 8, seed=1), np.array([1, 2], "i")
    cache = so.PagedKVCache.create(2, 32, 2, 8, page_size=8).append(x, 2 * x, [20, 9])
    counts = jnp.array([0, 1, 3]), jnp.array([2])
    expected = ref_ragged_paged_attention(q, cache.stored, cache.lengths, cache.table, *counts)
    np.testing.assert_allclose(cache.attend(q, n, scale=1), expected, atol=1e-5)


def test_the_display_lists_the_pages_of_each_slot():
    x = jnp.ones((5, 1, 4))
    cache = so.PagedKVCache.create(2, 8, 1, 4, page_size=2).append(x, x, [5, 0])
    cache = cache.copy_slot(0, 1).truncate([5, 2])
    assert "lengths=[5, 2], pages=8, page_size=2, free_pages=5" in repr(cache)
    assert re.findall(r">pages (\d.*?)<", cache._repr_html_()) == ["0*, 1, 2", "0*"]
    assert "abstract" in repr(jax.eval_shape(lambda: cache))
    assert repr(jax.tree.map(lambda _: None, cache)) == "PagedKVCache()"


def test_only_the_heads_can_be_sharded():
    with jax.set_mesh(mesh_of((2,))), pytest.raises(ValueError, match="inside shard_map"):
        so.PagedKVCache.create(2, 8, 2, 4, sharding=jax.P("x"))

"""Caches with a window, as state machines beside sequences that forget nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import host_waits, mesh_of, normal
from jax import lax
from jax.experimental import checkify
from versions import holds

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

SLOTS, CAPACITY, WINDOW, PAGE = 3, 10, 6, 4
T = CAPACITY - WINDOW + 1
KINDS = {
    "dense": so.KVCache.create,
    "paged": functools.partial(so.PagedKVCache.create, page_size=PAGE),
}
each_kind = pytest.mark.parametrize("create", KINDS.values(), ids=KINDS)
IMPLEMENTATIONS = None, "blocks", "xla"


def row(token):
    """A key, which is also the query and the negated value. Its first element names the token."""
    return np.stack([token / 4096, np.sin(token)], -1).astype("f")


def expected(tokens, position):
    rows = row(np.array(tokens[max(position + 1 - WINDOW, 0) : position + 1], float))
    weights = np.exp(rows @ rows[-1] / np.sqrt(2))
    return -weights @ rows / weights.sum()


@so.jit
def append(cache, x, n, layer):
    where = {"layer": layer} if cache.layers else {}
    cache = cache.append(x, -x, n, **where)
    return cache, [cache.attend(x, n, implementation=name, **where) for name in IMPLEMENTATIONS]


METHODS = {
    name: so.jit(lambda cache, *args, name=name: getattr(cache, name)(*args))
    for name in ("reset", "truncate", "copy_slot", "reorder")
}
keys = jax.jit(lambda cache: cache.k)


class Machine:
    """A cache, and for each slot and layer the list of all its tokens."""

    def __init__(self, create, layers):
        self.cache = create(SLOTS, CAPACITY, 1, 2, layers=layers, window=WINDOW)
        self.tokens = [[[] for _ in range(layers or 1)] for _ in range(SLOTS)]
        self.rng, self.count, self.lacking = np.random.default_rng(0), 0, 0

    def forgotten(self):
        return np.array(self.cache.forgotten).reshape(SLOTS, -1)

    def append(self, layer, packed):
        n, before = self.rng.integers(0, T + 1, SLOTS), self.forgotten()[:, layer]
        new = 1 + self.count + np.arange(SLOTS * T).reshape(SLOTS, T)
        real, self.count = np.arange(T) < n[:, None], new.max()
        given = np.resize(np.append(new[real], 0), SLOTS * T) if packed else new
        self.cache, outs = append(self.cache, row(given)[..., None, :], n, np.int32(layer))
        wanted = []
        for i, slot in enumerate(self.tokens):
            tokens, start = slot[layer], len(slot[layer])
            tokens += new[i, : n[i]].tolist()
            assert self.forgotten()[i, layer] <= max(before[i], start + 1 - WINDOW)
            for position in range(start, len(tokens)):
                lacks = max(position + 1 - WINDOW, 0) < before[i]
                wanted.append([np.nan] * 2 if lacks else expected(tokens, position))
                self.lacking += lacks
        for out in map(np.array, outs):
            got = out[: n.sum(), 0] if packed else out[real][:, 0]
            np.testing.assert_allclose(got, np.reshape(wanted, (-1, 2)), atol=2e-5)

    def change(self, name):
        rng, longest = self.rng, np.array([max(map(len, slot)) for slot in self.tokens])
        chosen, parents = rng.random(SLOTS) < 0.3, rng.integers(0, SLOTS, SLOTS)
        chosen[longest.argmax()] = False  # so that one sequence goes on
        parents = np.where(chosen, parents, np.arange(SLOTS))
        most = np.maximum(longest - rng.integers(0, np.where(chosen, 15, 2)), 0)
        if name == "reset":
            args, most = (chosen,), np.where(chosen, 0, longest)
        elif name == "copy_slot":
            args, parents = (parents[0], chosen), np.where(chosen, parents[0], np.arange(SLOTS))
        else:
            args = (most if name == "truncate" else parents,)
        self.cache = METHODS[name](self.cache, *args)
        if name in ("reset", "truncate"):
            self.tokens = [[x[:m] for x in slot] for slot, m in zip(self.tokens, most, strict=True)]
        else:
            self.tokens = [[list(x) for x in self.tokens[i]] for i in parents]

    def check(self):
        cache, forgotten = self.cache, self.forgotten()
        lengths = np.array([list(map(len, slot)) for slot in self.tokens])
        assert (np.array(cache.lengths).reshape(lengths.shape) == lengths).all()
        assert not np.array(cache.dropped).any()
        wanted = np.zeros((*lengths.shape, CAPACITY))
        for (i, j), first in np.ndenumerate(forgotten):
            wanted[i, j, np.arange(first, lengths[i, j]) % CAPACITY] = self.tokens[i][j][first:]
        assert (4096 * np.array(keys(cache)).reshape(*wanted.shape, 2)[..., 0] == wanted).all()
        if isinstance(cache, so.KVCache):
            assert (4096 * np.array(cache.stored_k)[..., 0].reshape(wanted.shape) == wanted).all()
        else:
            self.check_pages(forgotten, lengths)

    def check_pages(self, forgotten, lengths):
        cache = self.cache
        table = np.reshape(np.array(cache.table), (*lengths.shape, -1))
        for j in range(lengths.shape[1]):
            held = [
                table[i, j].take(range(first // PAGE, -(-stop // PAGE)), mode="wrap")
                for i, (first, stop) in enumerate(zip(forgotten[:, j], lengths[:, j], strict=True))
                if first < stop
            ]
            pool = map(np.array, (cache.references, cache.free, cache.free_count, cache.stored))
            references, free, (count,), stored = (
                np.reshape(x, (len(table[0]), -1))[j] for x in pool
            )
            counted = np.bincount(np.concatenate([np.zeros(0, int), *held]), minlength=cache.pages)
            assert references.tolist() == counted.tolist()
            assert sorted(free[:count]) == np.flatnonzero(counted == 0).tolist()
            assert not stored.reshape(cache.pages, -1)[counted == 0].any()


@pytest.mark.parametrize(("kind", "layers"), [("dense", 2), ("paged", 2), ("paged", None)])
@pytest.mark.sweep(1)
def test_random_histories_of_a_hundred_times_the_capacity(kind, layers):
    machine = Machine(KINDS[kind], layers)
    while np.max(np.array(machine.cache.lengths)) < 100 * CAPACITY:
        name = machine.rng.choice(["padded", "packed"] * 4 + list(METHODS))
        if name in METHODS:
            machine.change(name)
        else:
            for layer in range(layers or 1):
                machine.append(layer, name == "packed")
        machine.check()
    assert machine.lacking
    cache = METHODS["reset"](machine.cache, np.ones(SLOTS, bool))
    assert not any(np.any(x) for x in jax.tree.leaves(cache) if x.dtype == np.float32)


def decode(cache, xs, **options):
    def step(cache, x):
        rows = lax.stop_gradient(x) if cache.storage else x
        cache = cache.append(rows, 2 * rows)
        return cache, cache.attend(x, **options)

    return lax.scan(step, cache, xs)


@pytest.mark.parametrize(("kind", "storage"), [("dense", None), ("paged", "int8")])
@pytest.mark.slow
def test_long_calls_and_their_gradients_equal_those_without_forgetting(kind, storage):
    xs, options = normal(5, 2, 90, 2, 8), {"soft_cap": 3.0, "sinks": normal(2)}

    @functools.partial(jax.jit, static_argnums=(1, 2))
    @jax.value_and_grad
    def loss(xs, capacity, window):
        cache = KINDS[kind](2, capacity, 2, 8, storage=storage, window=window)
        return jnp.sin(decode(cache, xs, window=50, **options)[1]).sum()

    for got, wanted in zip(loss(xs, 150, 61), loss(xs, 450, None), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=2e-5)


@each_kind
@pytest.mark.slow
def test_a_position_has_one_column_in_the_views_the_mask_and_the_bias(create):
    xs, bias = normal(5, 2, 3, 1, 4), normal(2, 1, 3, CAPACITY)

    @jax.jit
    def run(xs):
        cache, q = decode(create(2, CAPACITY, 1, 4, window=WINDOW), xs)[0], xs[-1]
        own = jax.nn.dot_product_attention(q, cache.k, cache.v, bias, cache.mask(3))
        return own, *(cache.attend(q, bias=bias, implementation=x) for x in IMPLEMENTATIONS)

    k, positions = xs.swapaxes(0, 1).reshape(2, 15, 1, 4), np.arange(15)
    behind = positions[-3:, None] - positions
    visible = (behind >= 0) & (behind < WINDOW)
    wanted = jax.nn.dot_product_attention(
        xs[-1], k, 2 * k, bias[..., positions % CAPACITY], visible
    )
    for out in run(xs):
        np.testing.assert_allclose(out, wanted, atol=1e-5)


def test_a_small_pool_serves_an_endless_sequence():
    cache = so.PagedKVCache.create(1, 64, 1, 4, pages=3, page_size=4, window=8)
    cache, out = so.jit(decode)(cache, jnp.ones((500, 1, 1, 1, 4)))
    assert (out == 2).all() and cache.lengths.tolist() == [500] and not cache.dropped.any()
    assert "window=8" in repr(cache) and "lengths=[500]" in repr(cache)


@each_kind
@pytest.mark.slow
def test_known_counts_raise_and_checkify_reports_traced_ones(create):
    x = jnp.ones((1, CAPACITY, 1, 2))
    cache = create(1, CAPACITY, 1, 2, window=WINDOW).append(x, x)
    deep = cache.append(x[:, :T], x[:, :T]).truncate(7)
    for call, state, message in (
        (lambda cache: cache.append(x, x), cache, f"room for {T} rows in this call"),
        (lambda cache: cache.attend(x[:, :1]), deep, "needs the row at position 1, but"),
    ):
        with pytest.raises(IndexError, match=message):
            call(state)
        assert message in jax.jit(checkify.checkify(call))(state)[0].get()
    assert jnp.isfinite(deep.attend(x[:, :1], window=2)).all()

    full = cache.append(x, x, mode="drop")
    assert np.isnan(full.attend(x))[0, :, 0, 0].tolist() == [False] * T + [True] * (CAPACITY - T)
    assert full.append(x, x, mode="drop").lengths == CAPACITY + T


@each_kind
def test_bad_windows(create):
    with pytest.raises(ValueError, match="give it 8 \\+ T"):
        create(1, 8, 1, 2, window=9)
    with pytest.raises(ValueError, match="window"):
        create(1, 8, 1, 2, window=0)
    with pytest.raises(ValueError, match="one without a window"):
        create(1, 8, 1, 2, window=4).attend(jnp.ones((1, 1, 1, 2)), causal=False)


def serve(cache, x, n):
    def layer(carry, i):
        cache = carry[0].append(carry[1], carry[1], n, layer=i)
        return (cache, cache.attend(carry[1], n, layer=i)), None

    cache, x = lax.scan(layer, (cache.reset(n == 0), x), jnp.arange(2))[0]
    return cache, x


@each_kind
@pytest.mark.sweep(1)
def test_a_step_is_in_place_and_never_makes_the_host_wait(create):
    cache = jax.eval_shape(lambda: create(4, 1024, 2, 64, window=1000, layers=2))
    args = cache, jnp.ones((4, 2, 2, 64)), np.ones(4, "i")
    so.assert_in_place(so.jit(serve), *args)
    # Otherwise the program chooses a way to order its writes by a `case` on a constant.
    if holds("a CPU keeps an optimization barrier"):
        assert not host_waits(serve, *args)


@each_kind
@pytest.mark.slow
def test_sharded_heads(create):
    xs = normal(9, 2, 3, 4, 8)

    def run(sharding):
        cache = create(2, CAPACITY, 4, 8, window=WINDOW, sharding=sharding)
        cache, out = jax.jit(decode)(cache, xs)
        return out, jax.jit(lambda x: x.truncate(25).reorder([1, 0]).k)(cache)

    wanted = run(None)
    with jax.set_mesh(mesh_of(explicit=True)):
        got = run(jax.P(None, "x"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, wanted)


@each_kind
@pytest.mark.slow
def test_a_step_and_its_gradient_can_be_exported(create):
    def run(cache, xs):
        return decode(cache, xs), jax.grad(lambda xs: jnp.sin(decode(cache, xs)[1]).sum())(xs)

    args = create(2, CAPACITY, 1, 4, window=WINDOW), normal(9, 2, 3, 1, 4)
    exported = jax.export.deserialize(jax.export.export(jax.jit(run))(*args).serialize())
    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, exported.call(*args), jax.jit(run)(*args))

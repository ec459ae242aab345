"""The buffers on several simulated CPU devices, against the same calls on one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import holds

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

COLLECTIVE = r"(?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
FOUR, EIGHT = ((4,), ("x",)), ((4, 2), ("x", "y"))
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def spread(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def with_gradient(fun):
    """`fun`'s results, and the gradient of a sum over them for its second argument."""

    def run(state, x, *args):
        def loss(x):
            state_, out = fun(state, x, *args)
            floats = (y for y in jax.tree.leaves((state_, out)) if y.dtype == np.float32)
            return sum(jnp.sin(y).sum() for y in floats), (state_, out)

        gradient, (state_, out) = jax.grad(loss, has_aux=True)(x)
        return state_, (out, gradient)

    return run


def run_on(mesh, how, fun, args, specs, out_specs):
    """`fun` and its gradient under plain `jax.jit`, which restores no sharding for it."""
    if how == "shard_map":
        fun = jax.shard_map(fun, mesh=mesh, in_specs=specs, out_specs=out_specs)
    args = spread(args, mesh, specs)
    with jax.set_mesh(mesh):
        state, out = jax.jit(with_gradient(fun))(*args)
    for got, given in zip(jax.tree.leaves(state), jax.tree.leaves(args[0]), strict=True):
        assert got.sharding.is_equivalent_to(given.sharding, given.ndim)
    return state, out


@functools.cache
def on_one_device(fun, make, *options):
    return jax.jit(with_gradient(fun))(*make(*options))


def assert_close(got, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, wanted)


def serve(cache, x, n, done):
    where = {"layer": 1} if cache.layers else {}
    cache = cache.reset(done).append(x, 2 * x, n, **where)
    return cache.truncate(30 + n), cache.attend(x, n, **where)


@functools.cache
def serving(layers):
    stack = (layers,) if layers else ()
    lengths = RNG.integers(0, 38, (4, *stack), np.int32)
    cache = so.KVCache(*normal(2, 4, 4, *stack, 40, 8), lengths, 0 * lengths, layers)
    return cache, normal(4, 3, 4, 8), np.array([3, 0, 1, 2], "i"), np.arange(4) == 2


def cache_specs(slots, heads, layers=None):
    return so.KVCache(P(slots, heads), P(slots, heads), P(slots), P(slots), layers)


@pytest.mark.parametrize(
    "how, shape, slots, heads, layers",
    [
        ("automatic", FOUR, None, "x", None),
        ("explicit", FOUR, "x", None, None),
        *((how, EIGHT, "x", "y", 2) for how in ("automatic", "explicit", "shard_map")),
    ],
)
@pytest.mark.sweep(1)
def test_a_cache_matches_one_device(how, shape, slots, heads, layers):
    mesh, rows = mesh_of(*shape, explicit=how == "explicit"), P(slots, None, heads)
    specs = cache_specs(slots, heads, layers), rows, P(slots), P(slots)
    got = run_on(mesh, how, serve, serving(layers), specs, specs[:2])
    assert_close(got, on_one_device(serve, serving, layers))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "shape, slots, heads, dtype",
    [(FOUR, "x", None, "float32"), (FOUR, None, "x", "float32"), (EIGHT, "x", "y", "bfloat16")],
    ids=["slots", "heads", "both"],
)
@pytest.mark.sweep(2)
def test_a_cache_needs_no_collective_and_no_copy(explicit, shape, slots, heads, dtype):
    mesh = mesh_of(*shape, explicit=explicit)
    with jax.set_mesh(mesh):
        cache = so.KVCache.create(8, 1024, 4, 32, dtype, sharding=P(slots, heads))
        assert jax.tree.map(lambda x: x.sharding.spec, cache).lengths == P(slots)
        args = np.ones((8, 1, 4, 32), cache.dtype), np.ones(8, "i"), np.ones(8, bool)
        args = spread(args, mesh, (P(slots, None, heads), P(slots), P(slots)))
        compiled = jax.jit(serve, donate_argnums=0).lower(cache, *args).compile()
    assert not re.findall(COLLECTIVE, compiled.as_text())
    shard, memory = cache.stored_k.nbytes // mesh.size, compiled.memory_analysis()
    assert 2 * shard <= memory.alias_size_in_bytes < 3 * shard
    # Without a barrier, only a collective could make the `truncate` wait for the attention.
    if dtype == "float32" and holds("a CPU keeps an optimization barrier"):
        assert memory.temp_size_in_bytes < shard / 2


@pytest.mark.parametrize("slots, heads, given", [(None, None, "x"), ("x", "y", None)])
def test_arguments_follow_a_cache_that_is_sharded_otherwise(slots, heads, given):
    mesh = mesh_of(*EIGHT, explicit=True)
    specs = cache_specs(slots, heads), P(given), P(given), P(given)
    got = run_on(mesh, "explicit", serve, serving(None), specs, None)
    assert_close(got, on_one_device(serve, serving, None))
    assert jax.typeof(got[1][0]).sharding.spec[0] == "x"


def fork(cache, x, source, to):
    cache = cache.append(x, x).copy_slot(source, to)
    return cache, (cache.k, cache.mask(3))


def forking():
    return *serving(None)[:2], np.int32(1), np.array([0, 3], "i")


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.sweep(1)
def test_copy_slot_and_the_views(how):
    # Inside `shard_map` a slot's index is local, so there only the heads are split.
    mesh, slots = mesh_of(*EIGHT, explicit=how == "explicit"), None if how == "shard_map" else "x"
    specs = cache_specs(slots, "y"), P(slots, None, "y"), P(), P()
    got = run_on(mesh, how, fork, forking(), specs, (specs[0], (specs[1], P())))
    assert_close(got, on_one_device(fork, forking))


def replay(ring, rows, n, key):
    ring, evicted = ring.swap(rows, n)
    return ring, (evicted, ring.latest(5), ring.sample(key, 6))


@functools.cache
def replaying():
    ring = so.RingBuffer(normal(16, 8), np.int32(11), np.int32(16))
    return ring, normal(8, 8), np.int32(7), jax.random.key(0)


# How the rows and their elements are split. A `shard_map` over rows would be several rings.
SPLITS = [
    ("shard_map", FOUR, None, "x"),
    ("automatic", EIGHT, "x", "y"),
    ("explicit", EIGHT, "x", "y"),
]
splits = pytest.mark.parametrize(
    "how, shape, rows, inner", SPLITS, ids=[f"{x[0]}-{np.prod(x[1][0])}" for x in SPLITS]
)


@splits
@pytest.mark.sweep(1)
def test_a_ring_matches_one_device(how, shape, rows, inner):
    mesh = mesh_of(*shape, explicit=how == "explicit")
    specs = so.RingBuffer(P(rows, inner), P(), P()), P(rows, inner), P(), P()
    got = run_on(mesh, how, replay, replaying(), specs, specs[:2])
    assert_close(got, on_one_device(replay, replaying))


@pytest.mark.parametrize("explicit", [False, True])
def test_a_ring_is_made_sharded_and_a_push_sends_nothing(explicit):
    mesh, example = mesh_of(*EIGHT, explicit=explicit), {"x": np.zeros(8, "f"), "done": False}
    ring = so.RingBuffer.create(4096, example, sharding=NamedSharding(mesh, P("x", "y")))
    assert [x.sharding.spec for x in jax.tree.leaves(ring)] == [P("x"), P("x", "y"), P(), P()]
    rows = spread(
        {"x": normal(3, 8), "done": np.ones(3, bool)}, mesh, {"x": P(None, "y"), "done": P()}
    )
    compiled = jax.jit(so.RingBuffer.push, donate_argnums=0).lower(ring, rows).compile()
    assert not re.findall(COLLECTIVE, compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


def repack(_, padded, lengths):
    packed = so.pack(padded, lengths, 16)
    mapped = so.packed_map(lambda x, n: x.cumsum(1) * n[:, None, None], packed, lengths, 5, 2)
    return None, ((packed, mapped), so.unpack(mapped, lengths, 5), so.segment_ids(lengths, 16))


@functools.cache
def packing():
    return None, normal(4, 5, 8), np.array([3, 0, 5, 4], "i")


@splits
@pytest.mark.slow
def test_packing_matches_one_device(how, shape, rows, inner):
    mesh = mesh_of(*shape, explicit=how == "explicit")
    specs = None, P(rows, None, inner), P(rows)
    got = run_on(mesh, how, repack, packing(), specs, (None, (P(None, inner), specs[1], P())))
    assert_close(got, on_one_device(repack, packing))
    if how != "automatic":
        packed = got[1][0][0][0]
        assert packed.sharding.is_equivalent_to(NamedSharding(mesh, P(None, inner)), 2)


def test_explicit_shardings_need_no_current_mesh():
    mesh = mesh_of(*EIGHT, explicit=True)
    for fun, args, specs in (
        (serve, serving(None), cache_specs("x", "y")),
        (fork, forking(), cache_specs("x", "y")),
        (replay, replaying(), so.RingBuffer(P("x", "y"), P(), P())),
    ):
        state = spread(args[0], mesh, specs)
        after = jax.jit(fun).trace(state, *args[1:]).out_info[0]
        for got, given in zip(jax.tree.leaves(after), jax.tree.leaves(state), strict=True):
            assert got.sharding.spec == jax.typeof(given).sharding.spec
    padded = spread(packing()[1], mesh, P("x", None, "y"))
    assert jax.eval_shape(repack, None, padded, packing()[2])[1][1].shape == padded.shape

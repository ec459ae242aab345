"""Every method of every buffer, at ten times each size, judged from the compiled program."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct

import stateops as so

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("ignore:Some donated buffers"),  # by a method that only reads
]

# Large enough that the same algorithm serves a size and ten times that size.
CACHE_SIZES = {"slots": 200, "capacity": 400, "heads": 2, "width": 32, "layers": 2, "tokens": 24}
CACHE_METHODS = {
    "append": lambda c, x, i: c.append(x, x, i, layer=i[0]),
    "append, packed": lambda c, x, i: c.append(packed(x), packed(x), i, layer=i[0]),
    "attend": lambda c, x, i: c.attend(x, i, layer=i[0]),
    "attend, packed": lambda c, x, i: c.attend(packed(x), i, layer=i[0], implementation="blocks"),
    "mask": lambda c, x, i: c.mask(x.shape[1], i, layer=i[0]),
    "views": lambda c, x, i: (c.k, c.v),
    "reset": lambda c, x, i: c.reset(i),
    "truncate": lambda c, x, i: c.truncate(i),
    "copy_slot": lambda c, x, i: c.copy_slot(i[0], i),
    "reorder": lambda c, x, i: c.reorder(i),
}
RING_SIZES = {"capacity": 4000, "rows": 200, "width": 32}
KEY = jax.random.key(0)
RING_METHODS = {
    "push": lambda r, x, i: r.push(x, i[0]),
    "push, chosen": lambda r, x, i: r.push(x, i > 0),
    "swap": lambda r, x, i: r.swap(x, i[0]),
    "swap, chosen": lambda r, x, i: r.swap(x, i > 0),
    "latest": lambda r, x, i: r.latest(len(i)),
    "get": lambda r, x, i: r.get(i),
    "set": lambda r, x, i: r.set(i, x),
    "sample": lambda r, x, i: r.sample(KEY, len(i), 3),
    "sample_indices": lambda r, x, i: r.sample_indices(KEY, len(i)),
}
PACKING_SIZES = {"sequences": 200, "length": 50, "width": 32}
PACKING = {
    "pack": lambda _, x, n: so.pack(x, n, len(packed(x))),
    "unpack": lambda _, x, n: so.unpack(packed(x), n, x.shape[1]),
    "packed_map": lambda _, x, n: so.packed_map(lambda y, n: 2 * y, packed(x), n, x.shape[1], 8),
    "segment_ids": lambda _, x, n: so.segment_ids(n, len(packed(x))),
    "segment_positions": lambda _, x, n: so.segment_positions(n, len(packed(x))),
}


def packed(x):
    return x.reshape(-1, *x.shape[2:])


def assert_linear(method, arguments, sizes):
    def cost(sizes):
        compiled = jax.jit(method, donate_argnums=0).lower(*arguments(**sizes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis().get(
            "flops", 0
        )

    memory, work = cost(sizes)
    for name, size in sizes.items():
        more_memory, more_work = cost(sizes | {name: 10 * size})
        assert more_memory <= 15 * memory + (1 << 20), name
        assert more_work <= 15 * work + 1e5, name


@pytest.mark.parametrize("kind", [so.KVCache, so.PagedKVCache])
@pytest.mark.parametrize("method", CACHE_METHODS.values(), ids=CACHE_METHODS)
@pytest.mark.slow
def test_a_cache(kind, method):
    def arguments(slots, capacity, heads, width, layers, tokens):
        cache = jax.eval_shape(lambda: kind.create(slots, capacity, heads, width, layers=layers))
        x = ShapeDtypeStruct((slots, tokens, heads, width), "f")
        return cache, x, ShapeDtypeStruct((slots,), "i")

    assert_linear(method, arguments, CACHE_SIZES)


@pytest.mark.slow
def test_a_paged_cache_that_forgets():
    def arguments(slots, capacity, layers):
        sizes, options = (slots, capacity, 1, 8), {"layers": layers, "window": capacity // 2}
        cache = jax.eval_shape(lambda: so.PagedKVCache.create(*sizes, **options))
        return cache, ShapeDtypeStruct((slots, 1, 1, 8), "f"), ShapeDtypeStruct((slots,), "i")

    assert_linear(CACHE_METHODS["append"], arguments, {"slots": 200, "capacity": 400, "layers": 2})


@pytest.mark.parametrize("name", ["append", "reset"])
def test_the_slots_of_a_paged_cache(name):
    def arguments(slots):
        cache = jax.eval_shape(lambda: so.PagedKVCache.create(slots, 32, 1, 8, layers=1))
        return cache, ShapeDtypeStruct((slots, 1, 1, 8), "f"), ShapeDtypeStruct((slots,), "i")

    assert_linear(CACHE_METHODS[name], arguments, {"slots": 500})


@pytest.mark.parametrize("method", RING_METHODS.values(), ids=RING_METHODS)
@pytest.mark.slow
def test_a_ring(method):
    def arguments(capacity, rows, width):
        ring = jax.eval_shape(lambda: so.RingBuffer.create(capacity, jnp.zeros(width)))
        return ring, ShapeDtypeStruct((rows, width), "f"), ShapeDtypeStruct((rows,), "i")

    assert_linear(method, arguments, RING_SIZES)


@pytest.mark.parametrize("function", PACKING.values(), ids=PACKING)
@pytest.mark.slow
def test_packing(function):
    def arguments(sequences, length, width):
        x = ShapeDtypeStruct((sequences, length, width), "f")
        return None, x, ShapeDtypeStruct((sequences,), "i")

    assert_linear(function, arguments, PACKING_SIZES)

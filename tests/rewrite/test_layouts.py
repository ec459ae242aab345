"""A decoding loop rearranges its cache once, and casts its weights once."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, compiled, made, notes
from helpers import normal
from hlo_passes import passes
from jax import lax

import stateops as so

BATCH, ROWS, HEADS, WIDTH, LAYERS = 2, 256, 4, 16, 3
CACHE = BATCH, ROWS, HEADS, WIDTH
SIZE = np.prod(CACHE)


def copies_in_loops(program, allowed=()):
    return [x.op for x in passes(program, SIZE) if x.loops and x.op not in ("dot", *allowed)]


def attend(x, keys, values):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, keys))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values)


def put(cache, x, i):
    return lax.dynamic_update_slice_in_dim(cache, x, i, 1)


def plain(cache, x, i):
    cache = put(cache, x, i)
    return cache, attend(x, cache, cache)


def with_a_lookup(cache, x, i):
    cache, y = plain(cache, x + cache[:, i - 1, None], i)
    return cache, y + cache[jnp.arange(BATCH), i // jnp.array([2, 3])][:, None]


def by_our_operator(cache, x, i):
    cache = so.at(cache)[jnp.arange(BATCH), i + jnp.arange(BATCH)].set(x[:, 0])
    return cache, attend(x, cache, cache)


def in_a_branch(cache, x, i):
    return lax.cond(i % 2 == 0, plain, lambda cache, x, i: (cache, -x), cache, x, i)


def flat(cache, x, i):
    cache = put(cache, x.reshape(BATCH, 1, -1), i)
    return cache, attend(x, cache.reshape(CACHE), cache.reshape(CACHE))


def grouped(cache, x, i, spread=lambda x: jnp.repeat(x, 2, axis=2)):
    cache = put(cache, x, i)
    y = attend(jnp.concatenate([x, -x], 2), spread(cache), spread(cache))
    return cache, y[:, :, 1::2]


def tiled(cache, x, i):
    return grouped(cache, x, i, lambda x: jnp.tile(x, (1, 1, 2, 1)))


def by_jax(cache, x, i):
    cache = put(cache, x, i)
    return cache, jax.nn.dot_product_attention(jnp.concatenate([x, -x], 2), cache, cache)[:, :, ::2]


def restacked(cache, x, i):
    layers = []
    for k in range(LAYERS):
        keys, values = put(cache[:, k][:, 0], x, i), put(cache[:, k][:, 1], -x, i)
        x = attend(x, keys, values)
        layers.append(jnp.stack([keys, values], 1))
    return jnp.stack(layers, 1), x


def written_in_the_stack(cache, x, i):
    for k in range(LAYERS):
        cache = cache.at[k, :, i].set(x[:, 0])
        x = attend(x, cache[k], cache[k])
    return cache, x


def scanned(cache, x, i):
    return lax.scan(lambda x, layer: plain(layer, x, i)[::-1], x, cache)[::-1]


STEPS = {
    **dict.fromkeys([plain, with_a_lookup, by_our_operator, in_a_branch], CACHE),
    **dict.fromkeys([grouped, tiled, by_jax], CACHE),
    flat: (BATCH, ROWS, HEADS * WIDTH),
    restacked: (BATCH, LAYERS, 2, ROWS, HEADS, WIDTH),
    written_in_the_stack: (LAYERS, *CACHE),
}


def decoding(step):
    def decode(cache, x, n):
        return lax.fori_loop(0, n, lambda i, state: step(*state, i), (cache, x))

    return decode


def arguments(shape):
    return normal(*shape), normal(BATCH, 1, HEADS, WIDTH, seed=1), 5


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sweep(3)
def test_a_loop_makes_no_copy_of_its_cache(step):
    decode, args = decoding(step), arguments(STEPS[step])
    ours, stock = compiled(so.in_place(decode), *args), compiled(decode, *args)
    assert copies_in_loops(stock) and not copies_in_loops(ours)
    assert_close(ours(*args), stock(*args), 1e-4)


def test_a_cache_that_is_dropped_after_the_loop():
    args = arguments(CACHE)
    assert not copies_in_loops(compiled(so.in_place(lambda *xs: decoding(plain)(*xs)[1]), *args))


def test_a_layer_that_a_scan_picks_is_copied_but_not_transposed():
    decode, args = decoding(scanned), arguments((LAYERS, *CACHE))
    ours = compiled(so.in_place(decode), *args)
    assert not copies_in_loops(ours, allowed=["dynamic-slice"])
    assert_close(ours(*args), jax.jit(decode)(*args), 1e-4)


@pytest.mark.slow
def test_a_batched_loop():
    cache, x, _ = arguments(CACHE)
    decode, args = jax.vmap(decoding(plain), (None, None, 0)), (cache, x, np.array([2, 5]))
    ours = compiled(so.in_place(decode), *args)
    assert not copies_in_loops(ours)
    assert_close(ours(*args), jax.jit(decode)(*args))


@pytest.mark.slow
def test_stock_flax():
    model = nn.MultiHeadDotProductAttention(HEADS, decode=True)
    variables = model.init(jax.random.key(0), jnp.zeros((BATCH, ROWS, HEADS * WIDTH)))

    def step(cache, x, i):
        y, new = model.apply(variables | cache, x, mutable="cache")
        return new, y

    args = {"cache": variables["cache"]}, normal(BATCH, 1, HEADS * WIDTH), 5
    ours = compiled(so.in_place(decoding(step)), *args)
    assert not copies_in_loops(ours)
    assert_close(ours(*args), jax.jit(decoding(step))(*args))


def test_a_short_loop_another_platform_and_a_cache_in_order_are_left_alone():
    cache, x, _ = args = arguments(CACHE)
    assert "arrange_carry" in made(decoding(plain), *args)
    assert "arrange_carry" not in made(decoding(plain), *args, platform="cuda")
    assert "arrange_carry" not in made(lambda *args: decoding(plain)(*args, 1), cache, x)
    one_head = normal(BATCH, 4 * ROWS, 1, WIDTH), x[:, :, :1], 5
    assert "arrange_carry" not in made(decoding(plain), *one_head)


def test_a_cache_that_is_read_in_two_orders_is_left_with_a_reason():
    def step(cache, x, i):
        cache, y = plain(cache, x, i)
        return cache, y + jnp.sin(cache).mean(1, keepdims=True)

    assert any("two different orders" in x.reason for x in notes(decoding(step), *arguments(CACHE)))


def recurrence(weights, x):
    def step(x, _):
        for w in weights:
            by_head = jnp.einsum("bhi,ihj->bhj", x, w.astype(x.dtype))
            x = jnp.tanh(by_head / 64)
        return x, None

    return lax.scan(step, x, length=8)[0]


def test_a_weight_is_cast_and_rearranged_before_the_loop():
    args = [normal(128, 4, 128).astype(jnp.bfloat16)] * 2, normal(2, 4, 128)
    ours, stock = compiled(so.in_place(recurrence), *args), compiled(recurrence, *args)
    assert copies_in_loops(stock) and not copies_in_loops(ours)
    assert_close(ours(*args), stock(*args))


def test_the_cast_weights_take_at_most_twice_the_memory_of_the_stored_ones():
    weights = [normal(128, 4, 128, seed=k).astype(np.int8) for k in range(8)]
    args = weights, normal(2, 4, 128)
    ours = compiled(so.in_place(recurrence), *args)
    found = [x for x in notes(recurrence, *args) if x.rule == "hoist_operand"]
    assert [x.made for x in found] == [True] * 4 + [False] * 4
    assert "too much memory" in found[-1].reason
    assert_close(ours(*args), jax.jit(recurrence)(*args))


def test_a_weight_is_transposed_before_a_loop_of_thin_products():
    def recur(w, x):
        return lax.fori_loop(0, 8, lambda _, x: jnp.tanh(x @ w.T / 16), x)

    args = normal(256, 256), normal(4, 256)
    assert "hoist_operand" in made(recur, *args)
    assert not made(recur, args[0], args[0])
    assert_close(jax.jit(so.in_place(recur))(*args), jax.jit(recur)(*args), 1e-4)


def test_the_keys_of_an_encoder_are_rearranged_before_the_loop():
    def decode(memory, x, n):
        return lax.fori_loop(0, n, lambda _, x: attend(x, memory, memory), x)

    args = arguments(CACHE)
    ours = compiled(so.in_place(decode), *args)
    assert not copies_in_loops(ours)
    assert_close(ours(*args), jax.jit(decode)(*args))

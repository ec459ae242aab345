"""The backward passes against JAX's derivative of the reference, and what they cost."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import needs_native
from helpers import host_waits, lowered_for, mesh_of
from jax import ShapeDtypeStruct
from plain_attention import create, normal
from versions import holds

import stateops as so
from stateops._dispatch.target import Target
from stateops._ops.attention import loops

pytestmark = pytest.mark.usefixtures("quick_compiles")

BACKWARD = ["blocks", pytest.param("native", marks=needs_native)]
N, CAPACITY = np.array([75, 2, 0]), 101


@pytest.fixture
def small_blocks(request, monkeypatch):
    """Makes the loops of small calls take many steps: a CPU's, or a GPU's of known length."""
    monkeypatch.setitem(loops._LIMITS, "cpu", loops._Limits(20 << 10, 32))
    monkeypatch.setattr(Target, "host_runs_control_flow", request.param == "gpu")


def assert_close(got, wanted, tolerance=3e-5):
    for path, x in jax.tree.leaves_with_path(wanted):
        assert np.isfinite(x).all() and x.any(), path
    close = functools.partial(np.testing.assert_allclose, atol=tolerance, rtol=tolerance)
    jax.tree.map(close, got, wanted)


def problem(paged, packed, options):
    """A loss over a shared prefix and ragged new rows, and the arrays that it depends on."""
    tokens = (N.sum() + 3,) if packed else (3, N.max())
    arrays = {"q": normal(0, *tokens, 4, 8), "k": normal(1, *tokens, 2, 8)}
    arrays |= {"v": normal(2, *tokens, 2, 5), "past": normal(3, 3, 20, 2, 8)}
    moving = {"scale": np.float32(0.3), "sinks": normal(4, 4)}
    moving |= {"bias": normal(5, 4, tokens[-1], CAPACITY)}
    fixed = {"window": 33, "soft_cap": 2.0, "causal": False}
    fixed |= {"mask": normal(6, 3, 1, 1, CAPACITY) > -1}
    moving, fixed = ({x: a[x] for x in options.split() if x in a} for a in (moving, fixed))

    def loss(name, a):
        window = 27 if "forgets" in options else None
        cache = create(paged, 3, CAPACITY, 2, 8, value_dim=5, window=window)
        past = jnp.tile(a["past"], (1, 4 if window else 1, 1, 1))
        cache = cache.append(past, past[..., :5]).copy_slot(0, 1)
        cache = cache.append(a["k"], a["v"], N)
        given = {x: a[x] for x in moving} | fixed
        return jnp.sin(cache.attend(a["q"], N, implementation=name, **given)).sum()

    return loss, arrays | moving


@pytest.mark.parametrize(
    ("small_blocks", "paged", "packed", "options"),
    [
        ("cpu", False, False, "window scale sinks"),
        ("cpu", True, True, "soft_cap mask forgets"),
        ("cpu", False, False, "causal bias"),
        ("gpu", False, False, "forgets"),
        ("gpu", True, True, "window bias"),
    ],
    indirect=["small_blocks"],
)
@pytest.mark.sweep(1)
def test_gradients_of_long_ragged_calls(small_blocks, paged, packed, options):
    loss, arrays = problem(paged, packed, options)
    gradient = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    wanted = gradient("xla", arrays)
    for name in (None, "blocks"):
        got = gradient(name, arrays)
        assert_close(got, wanted)
        jax.tree.map(np.testing.assert_array_equal, got, gradient(name, arrays))


def small(name, x, dtype="float32"):
    x = x.astype(dtype)
    cache = so.KVCache.create(2, 9, 1, 4, dtype).append(x[..., :1, :], x[..., 1:, :], [5, 3])
    return jnp.sin(cache.attend(x, [5, 3], soft_cap=3.0, implementation=name).astype("f")).sum()


def along(fun):
    return lambda x: jax.jvp(fun, (x,), (jnp.cos(x),))[1]


TRANSFORMATIONS = {
    "jvp": along,
    "jacfwd": jax.jacfwd,
    "jacrev": lambda f: jax.jacrev(lambda x: f(x) * jnp.arange(1.0, 3)),
    "forward over reverse": lambda f: along(jax.grad(f)),
    "reverse over forward": lambda f: jax.grad(along(f)),
    "third": lambda f: jax.grad(lambda x: (jax.grad(along(f))(x) ** 2).mean()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
@pytest.mark.sweep(1)
def test_other_transformations(transform):
    x = normal(0, 2, 5, 2, 4)
    with so.forward_mode():
        got, wanted = (jax.jit(transform(functools.partial(small, by)))(x) for by in (None, "xla"))
    assert_close(got, wanted, 2e-4)


@pytest.mark.parametrize("name", BACKWARD)
@pytest.mark.slow
def test_a_batch_of_queries_sums_the_gradient_of_the_rows_that_it_shares(name):
    def loss(by, x, scale, qs):
        cache = so.KVCache.create(2, 9, 2, 4).append(x, x)
        return jnp.sin(
            jax.vmap(lambda q: cache.attend(q, scale=scale, implementation=by))(qs)
        ).sum()

    args = normal(0, 2, 5, 2, 4), np.float32(0.4), normal(1, 3, 2, 5, 2, 4)
    gradient = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
    assert_close(gradient(name, *args), gradient("xla", *args))


@pytest.mark.slow
def test_bfloat16_and_the_scales_of_quantised_rows():
    x = normal(0, 2, 5, 2, 4)
    narrow = jax.jit(jax.grad(small, 1), static_argnums=(0, 2))
    assert_close(narrow(None, x, "bfloat16"), narrow("xla", x, "float32"), 0.05)

    def loss(by, scales, cache):
        keys = dataclasses.replace(cache.stored_k, scales=scales)
        return dataclasses.replace(cache, stored_k=keys).attend(x, implementation=by).sum()

    cache = so.KVCache.create(2, 9, 2, 4, storage="int8").append(x, x)
    assert_close(
        *(jax.grad(loss, 1)(by, cache.stored_k.scales, cache) for by in (None, "xla")), 1e-3
    )


@pytest.mark.parametrize("name", BACKWARD)
@pytest.mark.slow
def test_nan_padding_and_a_huge_bias_leave_the_gradient_right(name):
    x, n = normal(0, 2, 20, 1, 4), np.array([20, 3])
    x[1, 3:] = np.nan

    def loss(by, x, scale, sinks):
        cache = create(False, 2, 24, 1, 4).append(x, x, n)
        options = {"scale": scale, "sinks": sinks, "bias": np.float32(-1e30)}
        return jnp.sin(cache.attend(x, n, implementation=by, **options)).sum()

    args = x, np.float32(0.5), np.full(1, -1e30, "f")
    gradient = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
    assert_close(gradient(name, *args), gradient("xla", *args))


@pytest.mark.parametrize(("name", "kind"), [(None, so.PagedKVCache), ("blocks", so.KVCache)])
@pytest.mark.sweep(1)
def test_the_memory_of_a_gradient_is_linear_in_the_length(name, kind):
    def temporaries(length):
        def loss(q, k, v):
            return kind.create(1, length, 2, 32).append(k, v).attend(q, implementation=name).sum()

        x = ShapeDtypeStruct((1, length, 2, 32), "f")
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(20480) <= 12 * temporaries(2048)


def largest_float32(text):
    shapes = set(re.findall(r"tensor<([\dx]+)xf32>", text))
    return max(4 * math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize(
    ("paged", "tokens", "storage"),
    [
        (True, (512,), None),
        (False, (512,), "int8"),
        (True, (64, 1), "int8"),
        (False, (64, 128), None),
    ],
    ids=str,
)
@pytest.mark.sweep(1)
def test_a_gpu_needs_a_block_of_memory_and_no_host(paged, tokens, storage):
    kind = functools.partial(so.PagedKVCache.create, pages=8192) if paged else so.KVCache.create
    cache = jax.eval_shape(lambda: kind(64, 32768, 8, 128, jnp.bfloat16, storage=storage))
    args = cache, ShapeDtypeStruct((*tokens, 32, 128), "bfloat16"), np.ones(64, "i")

    def loss(cache, q, n):
        return cache.attend(q, n).astype("f").sum()

    for fun in (loss, jax.grad(loss, 1)):
        assert largest_float32(lowered_for("NVIDIA H100", fun, *args)) <= 256 << 20
        assert not host_waits(fun, *args)


@pytest.mark.parametrize(("kind", "window"), [(so.KVCache, 4096), (so.PagedKVCache, None)])
@pytest.mark.sweep(1)
def test_training_on_a_gpu_needs_no_array_beyond_its_gradients(kind, window):
    def loss(q, k, v):
        cache = kind.create(1, 65536, 8, 128, k.dtype, window=window).append(k, v)
        return cache.attend(q).astype("f").sum()

    q, k = (ShapeDtypeStruct((1, 65536, heads, 128), "bfloat16") for heads in (16, 8))
    gradient = jax.grad(loss, (0, 1, 2))
    assert largest_float32(lowered_for("NVIDIA H100", gradient, q, k, k)) <= 4.1 * q.size
    # Otherwise a paged `append` chooses a way to order its writes by a `case` on a constant.
    if kind is so.KVCache or holds("a CPU keeps an optimization barrier"):
        assert not host_waits(gradient, q, k, k)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.slow
def test_a_long_gradient_on_a_mesh_needs_no_collective(explicit):
    def gradients(q, k, sharding=None):
        def attend(q, k):
            return so.KVCache.create(2, 600, 2, 4, sharding=sharding).append(k, 2 * k).attend(q)

        return jax.vjp(attend, q, k)[1](jnp.cos(q))

    args = normal(0, 2, 600, 2, 4), normal(1, 2, 600, 2, 4)
    wanted = jax.jit(gradients)(*args)
    with jax.set_mesh(mesh_of((2, 2), ("x", "y"), explicit)):
        args = jax.device_put(args, jax.P("x", None, "y"))
        step = jax.jit(functools.partial(gradients, sharding=jax.P("x", "y")))
        compiled = step.lower(*args).compile()
        assert not re.search("all-gather|all-reduce|all-to-all|collective-", compiled.as_text())
        assert_close(compiled(*args), jax.tree.map(np.array, wanted))

"""The Flax layers and the NNX step, beside stock Flax and the best that plain JAX can do."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, Threaded, race, show

import stateops as so
import stateops.linen

SLOTS, CAPACITY, HEADS, HEAD_DIM = 8, 2048, 8, 64
OURS = stateops.linen.CachedAttention(HEADS, decode=True, capacity=CAPACITY)
STOCK = nn.MultiHeadDotProductAttention(HEADS, decode=True)

Cache = tuple[jax.Array, ...]  # the keys and the values, `[slots, heads, rows, head_dim]`


def _normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def _start(slots: int, capacity: int) -> tuple[Any, Any, Any]:
    """The shared parameters, our empty cache and stock Flax's."""
    blank = jnp.zeros((slots, capacity, HEADS * HEAD_DIM))
    stock = jax.jit(STOCK.init)(jax.random.key(0), blank)
    ours = {"kv": so.KVCache.create(slots, capacity, HEADS, HEAD_DIM)}
    return {"params": stock["params"]}, {"cache": ours}, {"cache": stock["cache"]}


def _stock_token(state: Any, params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    y, state = STOCK.apply(params | state, x, mutable="cache")
    return state, y


def _by_hand(length: int) -> Callable[..., tuple[Cache, jax.Array]]:
    """The layer in plain JAX on a head-major cache, for tokens that follow the first `length`."""

    def step(cache: Cache, variables: Any, x: jax.Array) -> tuple[Cache, jax.Array]:
        params = variables["params"]

        def project(name: str) -> jax.Array:
            y = jnp.einsum("ste,ehd->shtd", x, params[name]["kernel"])
            return y + params[name]["bias"][:, None]

        q, k, v = project("query"), project("key"), project("value")
        cache = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new, length, 2)
            for old, new in zip(cache, (k, v), strict=True)
        )
        if length:  # a prompt needs no rows but its own
            k, v = cache
        visible = jnp.arange(k.shape[2]) <= length + jnp.arange(x.shape[1])[:, None]
        scores = jnp.einsum("shtd,shrd->shtr", q * HEAD_DIM**-0.5, k)
        weights = jax.nn.softmax(jnp.where(visible, scores, -np.inf))
        y = jnp.einsum("shtr,shrd->shtd", weights, v)
        return cache, jnp.einsum("shtd,hde->ste", y, params["out"]["kernel"]) + params["out"][
            "bias"
        ]

    return jax.jit(step, donate_argnums=0)


def _head_major(stock: Any) -> Cache:
    return tuple(stock["cache"][name].swapaxes(1, 2) for name in ("cached_key", "cached_value"))


def _rewind(state: Any, length: int) -> Any:
    """Takes back what follows the first `length` tokens, so that every timed call is the same."""
    if "kv" in state["cache"]:
        return stateops.linen.map_caches(lambda cache: cache.truncate(length), state)
    return {"cache": state["cache"] | {"cache_index": jnp.int32(length)}}


def _race(steps: dict[str, Any], states: dict[str, Any], *args: Any) -> dict[str, float]:
    outputs = {}
    for name, step in steps.items():
        states[name], outputs[name] = step(states[name], *args)
    for output in outputs.values():
        np.testing.assert_allclose(output, outputs["stock"], atol=1e-4, equal_nan=False)
    return race(
        {
            name: Threaded(lambda last, step=step: step(last[0], *args), (states[name], None))
            for name, step in steps.items()
        },
        rounds=15,
    )


def _ours(length: int) -> Any:
    apply = stateops.linen.as_step(OURS, "cache")
    return so.jit(lambda state, params, x: apply(_rewind(state, length), params, x))


def prefill() -> Iterator[Row]:
    def stock(state: Any, params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        tokens = x.swapaxes(0, 1)[:, :, None]
        state, y = jax.lax.scan(lambda s, t: _stock_token(s, params, t), _rewind(state, 0), tokens)
        return state, y[:, :, 0].swapaxes(0, 1)

    steps = {"ours": _ours(0), "stock": jax.jit(stock, donate_argnums=0), "by hand": _by_hand(0)}
    for slots, capacity in ((1, CAPACITY), (SLOTS, 256)):
        params, ours, flax = _start(slots, capacity)
        states = {"ours": ours, "stock": flax, "by hand": _head_major(flax)}
        times = _race(steps, states, params, _normal(0, slots, 256, HEADS * HEAD_DIM))
        label = f"prefill of 256 tokens, {slots} x {capacity} rows"
        yield Row(f"{label}: by hand / ours", times["by hand"] / times["ours"], detail=show(times))
        yield Row(f"{label}: stock Flax / ours", times["stock"] / times["ours"], at_least=10)


def decode() -> Iterator[Row]:
    length = CAPACITY - 16
    params, ours, stock = _start(SLOTS, CAPACITY)
    k, v = (_normal(seed, SLOTS, CAPACITY, HEADS, HEAD_DIM) for seed in (1, 2))
    ours["cache"]["kv"] = ours["cache"]["kv"].append(k, v, length)
    stock["cache"] |= {"cached_key": k, "cached_value": v}
    x, nbytes = _normal(0, SLOTS, 1, HEADS * HEAD_DIM), k.nbytes
    steps = {
        "ours": _ours(length),
        "stock": jax.jit(
            lambda s, *args: _stock_token(_rewind(s, length), *args), donate_argnums=0
        ),
        "by hand": _by_hand(length),
    }
    states = {"ours": ours, "stock": stock, "by hand": _head_major(stock)}
    temporary = {
        name: step.lower(states[name], params, x).compile().memory_analysis().temp_size_in_bytes
        for name, step in steps.items()
    }
    times = _race(steps, states, params, x)
    yield Row("decode step: by hand / ours", times["by hand"] / times["ours"], detail=show(times))
    yield Row("decode step: stock Flax / ours", times["stock"] / times["ours"], at_least=4)
    detail = ", ".join(f"{name} {size / 2**20:.1f} MiB" for name, size in temporary.items())
    yield Row(
        "decode step: temporaries / the keys", temporary["ours"] / nbytes, 0.25, detail=detail
    )


def _advance(model: Any, by: jax.Array) -> None:
    for layer in model.layers:
        layer.kernel[...] += by
        layer.bias[...] += by


def nnx_call() -> Iterator[Row]:
    try:
        import stateops.nnx
    except ImportError as error:
        print(f"Leaving out the NNX suite: {error}")
        return
    from flax import nnx

    def model() -> nnx.Module:
        zeros, rngs = nnx.initializers.zeros, nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(4, 4, kernel_init=zeros, rngs=rngs) for _ in range(50)))

    def bound(name: str, model: nnx.Module) -> Any:
        if name == "nnx.jit_partial":
            return nnx.jit_partial(_advance, model, graph=False, donate_argnums=0)
        if name == "nnx.jit":
            return functools.partial(nnx.jit(_advance, donate_argnums=0), model)
        return functools.partial(stateops.nnx.as_step(_advance), model)

    one, runs = jnp.ones(()), {}
    for name in ("ours", "nnx.jit", "nnx.jit_partial"):
        step = bound(name, own := model())

        def run(step: Any = step, last: Any = own.layers[-1].bias) -> None:
            for _ in range(10):
                step(one)
            last.block_until_ready()

        run()
        assert {float(x.mean()) for x in jax.tree.leaves(own)} == {10}
        runs[name] = run
    times = {name: seconds / 10 for name, seconds in race(runs, rounds=40).items()}
    ours, detail = times["ours"], show(times)
    yield Row(
        "100-leaf NNX step: nnx.jit / ours", times["nnx.jit"] / ours, at_least=5, detail=detail
    )
    yield Row("100-leaf NNX step: ours / nnx.jit_partial", ours / times["nnx.jit_partial"], 1)

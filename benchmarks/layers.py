"""The Flax layers and the NNX step, beside stock Flax."""

import functools
from collections.abc import Iterator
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


def _rewind(state: Any, length: int) -> Any:
    """Takes back what follows the first `length` tokens, so that every timed call is the same."""
    if "kv" in state["cache"]:
        return stateops.linen.map_caches(lambda cache: cache.truncate(length), state)
    return {"cache": state["cache"] | {"cache_index": jnp.int32(length)}}


def _race(steps: dict[str, Any], states: dict[str, Any], *args: Any) -> dict[str, float]:
    outputs = {}
    for name, step in steps.items():
        states[name], outputs[name] = step(states[name], *args)
    np.testing.assert_allclose(*outputs.values(), atol=1e-4, equal_nan=False)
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

    steps = {"ours": _ours(0), "stock": jax.jit(stock, donate_argnums=0)}
    for slots, capacity in ((1, CAPACITY), (SLOTS, 256)):
        params, *states = _start(slots, capacity)
        x = _normal(0, slots, 256, HEADS * HEAD_DIM)
        times = _race(steps, dict(zip(steps, states, strict=True)), params, x)
        yield Row(
            f"prefill of 256 tokens, {slots} x {capacity} rows: stock Flax / ours",
            times["stock"] / times["ours"],
            at_least=10,
            detail=show(times),
        )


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
    }
    states = {"ours": ours, "stock": stock}
    temporary = {
        name: step.lower(states[name], params, x).compile().memory_analysis().temp_size_in_bytes
        for name, step in steps.items()
    }
    times = _race(steps, states, params, x)
    ratio = times["stock"] / times["ours"]
    yield Row("decode step: stock Flax / ours", ratio, at_least=4, detail=show(times))
    detail = ", ".join(f"{name} {size / 2**20:.1f} MiB" for name, size in temporary.items())
    yield Row(
        "decode step: temporaries / the keys", temporary["ours"] / nbytes, 0.25, detail=detail
    )


def _advance(model: Any, by: jax.Array) -> None:
    for layer in model.layers:
        layer.kernel[...] += by
        layer.bias[...] += by


def nnx_call() -> Iterator[Row]:
    from flax import nnx  # here, so that the other suites run on a jax where it fails to import

    import stateops.nnx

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

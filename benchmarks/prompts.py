"""`attend` for whole prompts and its gradient, beside PyTorch, and decoding with a window."""

import functools
import importlib.util
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from attention import DTYPES, floats, normal, ratio, timed
from jax import Array
from timing import Row, Run, Threaded, race, show

import stateops as so

# The tokens, the query heads, the cache's heads, and the size of a head.
PROMPTS = {"2,048 x 8 x 64": (2048, 8, 8, 64), "1,024 x 32 on 8 x 128": (1024, 32, 8, 128)}


def _arrays(dtype: str, tokens: int, q_heads: int, heads: int, width: int) -> list[Array]:
    """The queries, keys, values and cotangent."""
    counts = q_heads, heads, heads, q_heads
    return [normal(i, dtype, 1, tokens, count, width) for i, count in enumerate(counts)]


def _filled(k: Array, v: Array, capacity: int | None = None) -> so.KVCache:
    return so.KVCache.create(1, capacity or k.shape[1], *k.shape[2:], k.dtype).append(k, v)


def _gradients(
    q: Array, k: Array, v: Array, cotangent: Array, capacity: int | None = None, **options: str
) -> tuple[Array, ...]:
    """Both passes, from making the cache on."""
    _, pull = jax.vjp(lambda q, k, v: _filled(k, v, capacity).attend(q, **options), q, k, v)
    return pull(cotangent)


def _torch_runs(arrays: list[Array], backward: bool) -> dict[str, Run]:
    """Head-major, as it is fastest: with grouped and with repeated heads, narrow and widened."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    def run(dtype: torch.dtype, repeats: int, *given: torch.Tensor) -> list[torch.Tensor]:
        inputs = [x.detach().requires_grad_(backward) for x in given[:3]]
        q, k, v = (x.to(dtype) for x in inputs)
        if repeats > 1:
            k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        out = sdpa(q, k, v, is_causal=True, enable_gqa=k.shape != q.shape).to(given[0].dtype)
        results = torch.autograd.grad(out, inputs, given[3]) if backward else [out]
        return [x.transpose(1, 2) for x in results]

    own, group = getattr(torch, arrays[0].dtype.name), arrays[0].shape[2] // arrays[1].shape[2]
    tensors = [torch.from_numpy(np.array(x, "f").swapaxes(1, 2).copy()).to(own) for x in arrays]
    return {
        f"torch {str(dtype)[6:]} x{repeats}": functools.partial(run, dtype, repeats, *tensors)
        for dtype in {own, torch.float32}
        for repeats in {1, group}
    }


def _beside_torch(
    label: str, ours: dict[str, Run], arrays: list[Array], backward: bool, at_least: float
) -> Iterator[Row]:
    peers, wanted = _torch_runs(arrays, backward), ours["ours"]()
    error = 1e-5 if arrays[0].dtype == np.float32 else 2e-2
    for run in (ours | peers).values():
        for x, y in zip(run(), wanted, strict=True):
            assert np.linalg.norm(floats(x) - floats(y)) <= error * np.linalg.norm(floats(y))
    times = race(ours | peers, rounds=15)
    if not peers:
        yield Row(f"{label}: ms, with no PyTorch to compare", 1e3 * times["ours"])
        return
    peer = min(times[name] for name in peers)
    yield Row(f"{label}: PyTorch / ours", peer / times["ours"], None, at_least, show(times))
    yield Row(f"{label}: PyTorch / blocks", peer / times["blocks"])


def prefill() -> Iterator[Row]:
    for dtype in DTYPES:
        for name, sizes in PROMPTS.items():
            q, k, v, _ = arrays = _arrays(dtype, *sizes)
            ours = {
                "ours": timed(lambda cache, q: [cache.attend(q)], _filled(k, v), q),
                "blocks": timed(
                    lambda c, q: [c.attend(q, implementation="blocks")], _filled(k, v), q
                ),
            }
            yield from _beside_torch(f"prefill, {name}, {dtype}", ours, arrays, False, 1.2)


def gradient() -> Iterator[Row]:
    for dtype in DTYPES:
        for name, (tokens, *sizes) in PROMPTS.items():
            arrays, label = _arrays(dtype, tokens, *sizes), f"grad, {name}, {dtype}"
            by_blocks = functools.partial(_gradients, implementation="blocks")
            ours = {"ours": timed(_gradients, *arrays), "blocks": timed(by_blocks, *arrays)}
            yield from _beside_torch(label, ours, arrays, True, 1)
            short, long = (_temporaries(arrays, n) for n in (tokens, 10 * tokens))
            detail = f"{short / 2**20:.0f} MiB at 1 x"
            yield Row(f"{label}: temporaries at 10 x the length", long / short, 12, detail=detail)


def _temporaries(arrays: list[Array], tokens: int) -> int:
    types = [jax.ShapeDtypeStruct((1, tokens, *x.shape[2:]), x.dtype) for x in arrays]
    return jax.jit(_gradients).lower(*types).compile().memory_analysis().temp_size_in_bytes


def spare_capacity() -> Iterator[Row]:
    def of_queries(cache: so.KVCache, q: Array, cotangent: Array) -> tuple[Array]:
        return jax.vjp(cache.attend, q)[1](cotangent)

    def in_a_step(cache: so.KVCache, *arrays: Array) -> tuple[so.KVCache, tuple[Array, ...]]:
        def forward(q: Array, k: Array, v: Array) -> tuple[Array, so.KVCache]:
            filled = cache.reset().append(k, v)
            return filled.attend(q), filled

        _, pull, filled = jax.vjp(forward, *arrays[:3], has_aux=True)
        return filled, pull(arrays[3])

    def stepping(cache: so.KVCache, *arrays: Array) -> Run:
        state, step = [cache], jax.jit(in_a_step, donate_argnums=0)

        def run() -> tuple[Array, ...]:
            state[0], gradients = jax.block_until_ready(step(state[0], *arrays))
            return gradients

        return run

    for dtype in DTYPES:
        q, k, v, cotangent = arrays = _arrays(dtype, 512, 8, 8, 64)
        kinds: dict[str, dict[str, Run]] = {}
        for n in (8192, 512):
            made = {
                "the queries": timed(of_queries, _filled(k, v, n), q, cotangent),
                "q, k and v, in a step": stepping(_filled(k, v, n), *arrays),
                "q, k and v, making the cache": timed(
                    functools.partial(_gradients, capacity=n), *arrays
                ),
            }
            for kind, run in made.items():
                kinds.setdefault(kind, {})[f"{n} rows"] = run
        for kind, runs in kinds.items():
            jax.tree.map(np.testing.assert_array_equal, *(run() for run in runs.values()))
            yield ratio(f"grad of {kind}, {dtype}: 512 tokens in 8,192 rows / in 512", runs, 1.5)


def window() -> Iterator[Row]:
    def step(state: tuple[so.KVCache, Array]) -> tuple[so.KVCache, Array]:
        cache = state[0].append(x, x)
        return cache, cache.attend(x)

    def decode_from(cache: so.KVCache) -> Run:
        """Takes each token back, so as to stay at the same position."""
        lengths = jnp.copy(cache.lengths)
        undone = jax.jit(
            lambda state: step((state[0].truncate(lengths), state[1])), donate_argnums=0
        )
        return Threaded(undone, (cache, jnp.copy(x)))

    for dtype in DTYPES:
        x, rows = normal(0, dtype, 8, 1, 8, 64), normal(1, dtype, 8, 50, 8, 64)
        for kind in (so.KVCache, so.PagedKVCache):
            caches = {}
            for tokens in (100_000, 300):
                cache = kind.create(8, 320, 8, 64, dtype, window=256)
                caches[f"token {tokens}"] = _repeated(cache, rows, tokens // 50)
            label = f"{kind.__name__}, {dtype}, window of 256: token 100,000 / token 300"
            late, early = (sum(a.nbytes for a in jax.tree.leaves(c)) for c in caches.values())
            runs = {name: decode_from(cache) for name, cache in caches.items()}
            np.testing.assert_allclose(*(floats(run()[1]) for run in runs.values()), atol=1e-2)
            yield ratio(f"{label}, time", runs, 1.1)
            yield Row(f"{label}, memory", late / early, 1)


@jax.jit
def _repeated(cache: so.KVCache, rows: Array, times: int) -> so.KVCache:
    return jax.lax.fori_loop(0, times, lambda _, cache: cache.append(rows, rows), cache)

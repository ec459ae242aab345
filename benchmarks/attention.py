"""`attend`, beside PyTorch, a plain head-major cache in JAX, and reading the same rows once."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import Row, Run, race, show

import stateops as so

SLOTS, CAPACITY, HEAD_DIM = 8, 2048, 64
DTYPES = "float32", "bfloat16"
UNEVEN = [2000, 120, 40, 200, 80, 160, 60, 100]
# The query heads, the cache's heads, and the rows in each slot.
WORKLOADS = {"full": (8, 8, [2000] * 8), "uneven": (8, 8, UNEVEN), "grouped": (9, 3, [2000] * 8)}


def normal(seed: int, dtype: str, *shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def filled(
    dtype: str, heads: int, lengths: list[int], capacity: int = CAPACITY, **options: Any
) -> Any:
    """A cache of random rows. With `pages`, a paged one whose slots have grown in turns."""
    kind = so.PagedKVCache if "pages" in options else so.KVCache
    cache = kind.create(len(lengths), capacity, heads, HEAD_DIM, dtype, **options)
    append = so.jit(lambda cache, k, v, n: cache.append(k, v, n))
    for start in range(0, max(lengths), 16):
        k, v = normal(start, dtype, 2, len(lengths), 16, heads, HEAD_DIM)
        cache = append(cache, k, v, np.clip(np.array(lengths) - start, 0, 16))
    return cache


def timed(fun: Callable[..., Any], *args: Any) -> Run:
    compiled = jax.jit(fun)
    return lambda: jax.block_until_ready(compiled(*args))


def plain_attention(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    """One query for each slot, over head-major `k` and `v`."""
    grouped = q.reshape(len(q), k.shape[1], -1, HEAD_DIM)
    scores = jnp.einsum("shgd,shrd->shgr", grouped, k, preferred_element_type=np.float32)
    visible = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores * HEAD_DIM**-0.5, -np.inf))
    return jnp.einsum("shgr,shrd->shgd", weights.astype(v.dtype), v).reshape(q.shape)


def _torch_runs(q: Array, cache: so.KVCache) -> dict[str, Run]:
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    def tensor(x: Array) -> Any:
        return torch.from_numpy(np.array(x, np.float32)).to(getattr(torch, x.dtype.name))

    sdpa, lengths = torch.nn.functional.scaled_dot_product_attention, cache.lengths.tolist()
    # A group of query heads as the queries of one head, which is faster than `enable_gqa`.
    grouped = tensor(q).reshape(SLOTS, cache.heads, -1, HEAD_DIM)
    k, v = (tensor(x)[:, :, : max(lengths)] for x in (cache.stored_k, cache.stored_v))
    visible = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None, None, None]
    slots = [
        (grouped[i, None], k[i, None, :, :n], v[i, None, :, :n]) for i, n in enumerate(lengths)
    ]
    return {
        "torch": functools.partial(sdpa, grouped, k, v, None if visible.all() else visible),
        "torch by slot": lambda: torch.cat([sdpa(*slot) for slot in slots]),
    }


def _readers(size: int) -> dict[str, Run]:
    """Ways to read `size` contiguous bytes of a JAX array on all cores."""
    x = jnp.ones((size // 4096, 1024))
    runs = {"read by XLA": timed(jnp.sum, x)}
    if importlib.util.find_spec("torch"):
        import torch

        runs["read by torch"] = torch.from_dlpack(x).sum
    return runs


def floats(x: Any) -> np.ndarray:
    return np.asarray(x.float() if hasattr(x, "float") else x, np.float32).ravel()


def one_query() -> Iterator[Row]:
    for dtype in DTYPES:
        for name, (q_heads, heads, lengths) in WORKLOADS.items():
            cache, q = filled(dtype, heads, lengths), normal(1, dtype, SLOTS, 1, q_heads, HEAD_DIM)
            plain = timed(plain_attention, q, cache.stored_k, cache.stored_v, cache.lengths)
            peers = {"plain JAX": plain} | _torch_runs(q, cache)
            ours = {"ours": timed(so.KVCache.attend, cache, q)}
            ours["blocks"] = timed(lambda c, q: c.attend(q, implementation="blocks"), cache, q)
            for run in (peers | ours).values():
                atol = 1e-5 if dtype == "float32" else 2e-2
                np.testing.assert_allclose(floats(run()), floats(plain()), atol=atol)
            readers = _readers(2 * sum(lengths) * heads * HEAD_DIM * q.dtype.itemsize)
            times, label = race(ours | peers | readers), f"attend, {name} {dtype}"
            peer, read = (min(times[x] for x in some) for some in (peers, readers))
            yield Row(f"{label}: fastest peer / ours", peer / times["ours"], None, 1.3, show(times))
            yield Row(f"{label}: ours / one read", times["ours"] / read, 1.5)
            yield Row(f"{label}: fastest peer / blocks", peer / times["blocks"])


def ratio(label: str, runs: dict[str, Run], at_most: float | None) -> Row:
    """The time of the first run, over that of the others together."""
    times = race(runs, rounds=40)
    first, *others = times.values()
    return Row(label, first / sum(others), at_most, detail=show(times))


def options() -> Iterator[Row]:
    exact = filled("float32", 8, [2000] * 8)
    for dtype in DTYPES:
        q, even = normal(1, dtype, SLOTS, 1, 8, HEAD_DIM), [sum(UNEVEN) // SLOTS] * SLOTS
        caches = {"uneven": filled(dtype, 8, UNEVEN), "even": filled(dtype, 8, even)}
        runs = {name: timed(so.KVCache.attend, x, q) for name, x in caches.items()}
        yield ratio(f"attend, {dtype}: uneven slots / even ones", runs, 1.2)

        for storage, limit in (("int8", 0.5), ("float8_e4m3fn", None)):
            runs = {
                storage: timed(so.KVCache.attend, filled(dtype, 8, [2000] * 8, storage=storage), q),
                "float32": timed(so.KVCache.attend, exact, q.astype(np.float32)),
            }
            yield ratio(f"attend, {dtype} in {storage} / float32", runs, limit)
            got, wanted = (floats(run()) for run in runs.values())
            yield Row("its relative error", np.linalg.norm(got - wanted) / np.linalg.norm(wanted))

        runs = {
            f"{n} rows": timed(
                lambda c, q: c.attend(q, window=256), filled(dtype, 8, [n] * 8, n), q
            )
            for n in (8192, 512)
        }
        yield ratio(f"attend, {dtype}: a window of 256 over 8,192 rows / 512", runs, 1.3)
        yield _packed(dtype)


def _packed(dtype: str) -> Row:
    def step(cache: so.KVCache, x: Array, n: Array, lengths: Array) -> tuple[so.KVCache, Array]:
        cache = cache.truncate(lengths).append(x, x, n)
        return cache, cache.attend(x, n)

    def runner(lengths: list[int], x: Array, n: list[int]) -> Run:
        rows = everything[: len(n)] if n[0] > 1 else everything[1:]
        empty = so.KVCache.create(len(n), CAPACITY, 8, HEAD_DIM, dtype)
        state, compiled = [empty.append(rows, rows, lengths)], jax.jit(step, donate_argnums=0)
        args = x, jnp.array(n), jnp.array(lengths)

        def run() -> Array:
            state[0], out = compiled(state[0], *args)
            return out.block_until_ready()

        return run

    x, everything = normal(1, dtype, 263, 8, HEAD_DIM), normal(2, dtype, 8, 1000, 8, HEAD_DIM)
    runs = {
        "packed": runner([0] + [1000] * 7, x, [256] + [1] * 7),
        "prompt": runner([0], x[None, :256], [256]),
        "tokens": runner([1000] * 7, x[256:, None], [1] * 7),
    }
    together, *apart = (floats(run()) for run in runs.values())
    np.testing.assert_array_equal(together, np.concatenate(apart))
    return ratio(f"{dtype}: a packed step / its prompt and tokens apart", runs, 1.2)


def compilation() -> Iterator[Row]:
    """The time to trace, lower and compile 24 unrolled layers: the least of three tries."""

    def ours(cache: Any, x: Array) -> tuple[Any, Array]:
        cache = cache.append(x, x)
        return cache, cache.attend(x)

    def plain(cache: so.KVCache, x: Array) -> tuple[so.KVCache, Array]:
        at, lengths = (jnp.arange(SLOTS), slice(None), cache.lengths), cache.lengths + 1
        k, v = (stored.at[at].set(x[:, 0]) for stored in (cache.stored_k, cache.stored_v))
        return so.KVCache(k, v, lengths, cache.dropped), plain_attention(x, k, v, lengths)

    def model(layer: Any, caches: list[Any], x: Array) -> tuple[list[Any], Array]:
        for i, cache in enumerate(caches):
            caches[i], x = layer(cache, x)
        return caches, x

    sides = {
        "plain": (plain, so.KVCache),
        "dense": (ours, so.KVCache),
        "paged": (ours, so.PagedKVCache),
    }
    for dtype in DTYPES:
        times, x = (
            dict.fromkeys(sides, np.inf),
            jax.ShapeDtypeStruct((SLOTS, 1, 8, HEAD_DIM), dtype),
        )
        for name, (layer, kind) in [*sides.items()] * 3:
            cache = jax.eval_shape(
                functools.partial(kind.create, SLOTS, CAPACITY, 8, HEAD_DIM, dtype)
            )
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(functools.partial(model, layer), donate_argnums=0).lower(
                [cache] * 24, x
            ).compile()
            times[name] = min(times[name], time.perf_counter() - start)
        for name, limit in (("dense", 1.5), ("paged", 3)):
            label = f"compiling 24 {name} layers, {dtype} / plain JAX"
            yield Row(label, times[name] / times["plain"], limit, detail=show(times))

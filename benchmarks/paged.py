"""`PagedKVCache` beside `KVCache`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from attention import DTYPES, HEAD_DIM, SLOTS, WORKLOADS, filled, normal, ratio
from jax import Array
from timing import Row, Threaded

import stateops as so


def _threaded(step: Callable[..., Any], cache: Any, *args: Any) -> Threaded:
    compiled = jax.jit(step, donate_argnums=0)
    return Threaded(lambda last: compiled(last[0], *args), (cache, None))


def _decode(cache: Any, q: Array) -> tuple[Any, Array]:
    """It then sets the lengths back, so that every call is the same. No page is taken."""
    after = cache.append(*[q[:, :, : cache.heads]] * 2)
    return dataclasses.replace(after, lengths=cache.lengths), after.attend(q)


def _truncate_and_decode(cache: Any, q: Array) -> tuple[Any, Array]:
    """Slots that stand at the end of a page take one and give it back."""
    after = cache.append(*[q[:, :, : cache.heads]] * 2)
    return after.truncate(cache.lengths), after.attend(q)


def _reorder(cache: Any, parents: Array) -> tuple[Any, None]:
    return cache.reorder(parents), None


def _steps(label: str, step: Any, dtype: str, q_heads: int, *sizes: Any) -> Iterator[Row]:
    q = normal(1, dtype, SLOTS, 1, q_heads, HEAD_DIM)
    kinds = {"10 x": {"pages": 10_240}, "paged": {"pages": 1024}, "dense": {}}
    runs = {name: _threaded(step, filled(dtype, *sizes, **x), q) for name, x in kinds.items()}
    results = [np.float32(run()[1]) for run in runs.values()]
    for result in results[:2]:
        np.testing.assert_allclose(result, results[2], atol=1e-6 if dtype == "float32" else 4e-3)
    yield ratio(f"{label}: paged / dense", {k: runs[k] for k in ("paged", "dense")}, 1.2)
    yield ratio(f"{label}: 10 x the pool", {k: runs[k] for k in ("10 x", "paged")}, 1.3)


def steps() -> Iterator[Row]:
    for dtype in DTYPES:
        for name, (q_heads, heads, lengths) in WORKLOADS.items():
            case = dtype, q_heads, heads
            yield from _steps(f"decode, {name} {dtype}", _decode, *case, [n - 1 for n in lengths])
            yield from _steps("the same with truncate", _truncate_and_decode, *case, lengths)

    parents = jnp.array([1, 2, 3, 4, 5, 6, 7, 0])
    runs = {
        f"{n} rows": _threaded(_reorder, filled("float32", 8, [n] * 8, pages=1024), parents)
        for n in (2048, 256)
    }
    yield ratio("paged reorder of 8 beams: 2,048 rows / 256", runs, 1.5)
    runs = {
        f"{n} rows": _threaded(_reorder, filled("float32", 8, [256] * 8, n), parents)
        for n in (2560, 256)
    }
    yield ratio("dense reorder of 256 rows: 10 x the capacity", runs, 1.5)
    yield _memory()


def _memory() -> Row:
    """32 chats add from 16 to 1,024 tokens, uniformly on a log scale, to a prompt of 512."""
    own = np.round(np.geomspace(16, 1024, 32)).astype(np.int32)
    sizes, x = (32, 512 + own.max(), 3, HEAD_DIM), jnp.ones((own.sum(), 3, HEAD_DIM))

    def serve(pages: int | None) -> so.PagedKVCache:
        cache = so.PagedKVCache.create(*sizes, pages=pages).append(x, x, [512] + [0] * 31)
        return cache.copy_slot(0, True).append(x, x, own)  # which raises unless all of them fit

    roomy = serve(None)
    caches = serve(roomy.pages - int(roomy.free_pages)), so.KVCache.create(*sizes)
    paged, dense = (sum(x.nbytes for x in jax.tree.leaves(cache)) for cache in caches)
    detail = f"paged {paged / 2**20:.1f} MiB, dense {dense / 2**20:.1f} MiB"
    return Row("memory for 32 chats: paged / dense", paged / dense, 0.25, detail=detail)

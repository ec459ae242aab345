"""Attention in float64 NumPy, and caches to compare it with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import stateops as so


def reference(q, k, v, lengths, n, causal=True, window=None, soft_cap=None, **arrays):
    """One query at a time. `k` and `v` are `[slots, rows, heads, ...]`."""
    packed, out = q.ndim == 3, np.zeros((*q.shape[:-1], v.shape[-1]))
    shape = len(k), q.shape[-2], q.shape[-3], k.shape[1]
    bias, mask = (np.broadcast_to(arrays.get(*x), shape) for x in (("bias", 0), ("mask", True)))
    k, v = (np.repeat(np.asarray(x, float), q.shape[-2] // x.shape[2], 2) for x in (k, v))
    for i, t in [(slot, t) for slot, count in enumerate(n) for t in range(count)]:
        token = sum(n[:i]) + t if packed else t
        at, stop = token if packed else (i, t), lengths[i] - (n[i] - 1 - t) * causal
        seen = slice(max(stop - (window or stop), 0), stop)
        scores = np.einsum("hd,rhd->hr", np.asarray(q[at], float), k[i, seen]) / q.shape[-1] ** 0.5
        scores = scores if soft_cap is None else soft_cap * np.tanh(scores / soft_cap)
        weights = np.exp(scores + bias[i, :, token, seen]) * mask[i, :, token, seen]
        total = weights.sum(1) + np.exp(arrays.get("sinks", -np.inf))
        out[at] = np.einsum("hr,rhd->hd", weights, v[i, seen]) / np.maximum(total, 1e-300)[:, None]
    return out


def create(paged, *sizes, page_size=4, **options):
    """A cache whose stale rows are NaN."""
    pages = functools.partial(so.PagedKVCache.create, page_size=page_size)
    cache = (pages if paged else so.KVCache.create)(*sizes, **options)
    return jax.tree.map(lambda x: x if x.dtype.kind == "i" else jnp.full_like(x, np.nan), cache)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)

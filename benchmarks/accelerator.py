"""The timings of `hardware.py`, with the targets for an H100. On a CPU they are only rehearsed.

Each takes the names of the checks that passed, and times only those implementations.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import copies
import jax
import jax.numpy as jnp
import numpy as np
import rewrites
import traps
from attention import normal
from jax import Array
from timing import Row, Run, race, show
from workloads import from_slots, into_slots, workloads

import stateops as so

REHEARSAL = copies.ON_CPU
DTYPE = "bfloat16"
QUEUED = copies.DEVICE_REPEATS  # calls between two waits, so that dispatch overlaps the work
_race = functools.partial(race, rounds=1 if REHEARSAL else 10)


def _implementations(operator: str, passed: Sequence[str]) -> list[str | None]:
    return [None, *(name.split('"')[1] for name in passed if name.startswith(f'{operator} "'))]


def _queued(fun: Callable[..., Any], *args: Any) -> Run:
    compiled = jax.jit(fun)
    return lambda: jax.block_until_ready([compiled(*args) for _ in range(QUEUED)])[0]


def bandwidth(passed: Sequence[str]) -> Iterator[Row]:
    """An accelerator needs about 1 GiB to reach its bandwidth."""
    few = np.array([5, 30])
    small = {"prefill": into_slots(few, 32, 128), "pack": from_slots(np.array([2, 30]), 32, 128)}
    for name in copies.WIDE:
        workload = small[name] if REHEARSAL else workloads(1 << 29)[name]
        size = workload.nbytes(DTYPE)
        plain = copies.memcpy(size, QUEUED)
        for choice in _implementations("sequence_slice", passed):
            ours = copies.donated(copies.named(choice), workload, DTYPE)
            ours.calls = QUEUED
            times = {k: t / QUEUED for k, t in _race({"ours": ours, "copy": plain}).items()}
            measure = (
                f"{name} of {size >> 20} MiB, {choice or 'automatic'}: bandwidth / a device copy's"
            )
            detail = f"{show(times)}, {size / times['ours'] / 1e9:.0f} GB/s"
            least = 0.9 if choice in (None, "mosaic_gpu") else None
            yield Row(measure, times["copy"] / times["ours"], None, least, detail)


def _by_numpy(q: Array, k: Array, v: Array, length: int) -> np.ndarray:
    """The last query of one slot."""
    q, k, v = (np.array(x, np.float32) for x in (q[-1], k[:length], v[:length]))
    scores = np.einsum("hgd,rhd->hgr", q.reshape(k.shape[1], -1, 128), k) / 128**0.5
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    return np.einsum("hgr,rhd->hgd", weights, v).reshape(q.shape)


def _attention(
    passed: Sequence[str], label: str, lengths: np.ndarray, tokens: int, group: int
) -> Iterator[Row]:
    """Both caches beside cuDNN on token-major rows, and a copy that reads and writes as much."""
    slots, capacity, heads = len(lengths), int(lengths.max()), 2 if REHEARSAL else 8
    k, v = jax.random.normal(jax.random.key(0), (2, slots, capacity, heads, 128), DTYPE)
    q, held = 3 * normal(1, DTYPE, slots, tokens, heads * group, 128), jnp.int32(lengths)
    expected = {i: _by_numpy(q[i], k[i], v[i], lengths[i]) for i in (0, slots - 1)}
    size = 2 * int(lengths.sum()) * heads * 128 * q.dtype.itemsize

    def checked(run: Run) -> Run:
        for i, row in expected.items():
            np.testing.assert_allclose(np.array(run()[i, -1], np.float32), row, atol=0.03)
        return run

    peers = {"copy": copies.memcpy(size // 2, QUEUED)}
    if 'attend "cudnn"' in passed:
        options = {"is_causal": tokens > 1, "implementation": "xla" if REHEARSAL else "cudnn"}
        cudnn = functools.partial(jax.nn.dot_product_attention, **options)
        peers["cuDNN"] = checked(
            _queued(lambda q, k, v, n: cudnn(q, k, v, key_value_seq_lengths=n), q, k, v, held)
        )
    for kind in (so.KVCache, so.PagedKVCache):
        cache = jax.jit(kind.append)(kind.create(slots, capacity, heads, 128, DTYPE), k, v, held)
        for choice in _implementations("attend", passed):
            try:
                run = checked(
                    _queued(functools.partial(kind.attend, implementation=choice), cache, q)
                )
            except ValueError as error:
                if "can't use implementation" in str(error):
                    continue
                raise
            times = {k: t / QUEUED for k, t in _race({"ours": run} | peers).items()}
            measure = f"{label}, {kind.__name__}, {choice or 'automatic'}"
            judged = tokens == 1 and group == 1 and choice in (None, "mosaic_gpu")
            if tokens == 1:
                share, least = times["copy"] / times["ours"], 0.75 if judged else None
                yield Row(f"{measure}: bandwidth / a copy's", share, None, least, show(times))
            if "cuDNN" in times:
                ratio = times["ours"] / times["cuDNN"]
                yield Row(f"{measure}: time / cuDNN's", ratio, 1 if judged else None)


def _full(slots: int, rows: int) -> np.ndarray:
    return np.full(2, 32) if REHEARSAL else np.full(slots, rows)


def decoding(passed: Sequence[str]) -> Iterator[Row]:
    yield from _attention(passed, "decode", _full(32, 4096), 1, 1)


def more_attention(passed: Sequence[str]) -> Iterator[Row]:
    full, prompts = _full(32, 4096), _full(4, 2048)
    uneven = np.linspace(full[0], 8, len(full), dtype=int)
    yield from _attention(passed, "decode, uneven slots", uneven, 1, 1)
    yield from _attention(passed, "decode, 4 query heads for each", full, 1, 4)
    yield from _attention(passed, "prompts", prompts, int(prompts[0]), 1)


def users_sizes(passed: Sequence[str], dtype: str = DTYPE) -> Iterator[Row]:
    for name, workload in list(workloads().items())[: 1 if REHEARSAL else None]:
        yield from copies.against_peers(name, workload, dtype)


def in_place(passed: Sequence[str]) -> Iterator[Row]:
    calls = rewrites.embedding_steps()
    calls["Flax decoding"] = rewrites.flax_decoding(1, 1 if REHEARSAL else 8)
    for name in rewrites.CURED[: 1 if REHEARSAL else None]:
        calls[name] = traps.TRAPS[name].faulty, *rewrites.trap_arguments(name, 1 << 16)
    for name, (step, *args) in calls.items():
        runs = {"as it is": rewrites.runner(step, *args)}
        runs["in place"] = rewrites.runner(so.in_place(step), *args)
        # A GPU's atomic additions come in any order, and its products may be in TF32.
        for pair in zip(*(jax.tree.leaves(run()) for run in runs.values()), strict=True):
            np.testing.assert_allclose(*(np.array(x, np.float32) for x in pair), 1e-3, 1e-3)
        for run in runs.values():
            run.calls = QUEUED
        times = {k: t / QUEUED for k, t in _race(runs).items()}
        ratio = times["in place"] / times["as it is"]
        yield Row(f"{name}: in place / as it is", ratio, 1, detail=show(times))


def users_sizes_in_float32(passed: Sequence[str]) -> Iterator[Row]:
    yield from users_sizes(passed, "float32")

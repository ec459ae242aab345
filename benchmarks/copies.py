"""The speed of `sequence_slice`."""

import functools
import math
import statistics
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import Row, Run, Threaded, race, show
from workloads import Copy, Workload, decode, idioms, into_slots, workloads

import stateops as so

OLDEST = jax.__version_info__ < (0, 12)
ON_CPU = jax.default_backend() == "cpu"
# An accelerator needs this many bytes to reach its bandwidth.
BULK_BYTES = 0 if ON_CPU else 1 << 30
# There, a program makes this many copies, so that Python's dispatch doesn't hide the kernel.
REPEATS = 1 if ON_CPU else 16


def donated(copy: Copy, workload: Workload, dtype: str) -> Threaded:
    """`copy` on a donated destination with traced indices, checked against NumPy."""
    host = workload.source(dtype)
    source, vectors, expected = jnp.array(host), workload.vectors, workload.expected(host)

    def repeated(source: Array, buffer: Array, *vectors: Array) -> Array:
        for _ in range(REPEATS - 1):
            # The barrier keeps XLA from sharing the index arithmetic between the copies.
            operands = source, copy(source, buffer, *vectors), *vectors
            source, buffer, *vectors = lax.optimization_barrier(operands)
        return copy(source, buffer, *vectors)

    compiled = jax.jit(repeated, donate_argnums=1)
    run = Threaded(lambda buffer: compiled(source, buffer, *vectors), jnp.zeros_like(expected))
    assert np.array_equal(np.array(run()).view(np.uint8), expected.view(np.uint8)), copy
    return run


def memcpy(size: int) -> Run:
    """`REPEATS` contiguous copies of `size` bytes, in the memory of the default device."""
    if not ON_CPU:
        plain = jax.jit(lambda source, _: source, donate_argnums=1, keep_unused=True)
        source, target = (jnp.full(size, value, np.uint8) for value in (1, 0))
        return Threaded(functools.partial(plain, source), target, calls=REPEATS)
    # Aligned to pages: misaligned buffers can be 20 times slower.
    buffers = [np.ones(size + 4096, np.uint8) for _ in range(2)]
    source, target = (x[-x.ctypes.data % 4096 :][:size] for x in buffers)
    return lambda: np.copyto(target, source)


def memcpy_each(workload: Workload, dtype: str) -> Run:
    """A `memcpy` for each segment. Unlike a large one, they are too short to bypass the cache."""
    source = workload.source(dtype)
    target = workload.expected(source)
    spans = np.stack([workload.n, workload.source_offset, workload.destination_offset], 1).tolist()

    def run() -> None:
        for n, read, at in spans:
            target[at : at + n] = source[read : read + n]

    return run


def _bounds(name: str, dtype: str) -> tuple[float | None, float | None]:
    """The most that a workload may take, as a multiple of memcpy and of the fastest idiom."""
    if not ON_CPU:
        return round(1 / 0.85, 3) if name in ("prefill", "pack") else None, 1
    wide, narrow = (1.5, 16) if OLDEST else (1.25, 4)
    bound = {"prefill": wide, "pack": wide, "tiny": narrow, "tokens": narrow}.get(name)
    return (bound if dtype == "float32" else None, None) if OLDEST else (bound, 1.1)


def ragged() -> Iterator[Row]:
    for dtype in ("float32", "bfloat16"):
        speedups, itemsize = [], np.dtype(dtype).itemsize
        for name, workload in workloads(BULK_BYTES // itemsize).items():
            size, peers = int(workload.n.sum()) * workload.width * itemsize, idioms(workload)
            copies = {"ours": so.sequence_slice, **peers}
            runs: dict[str, Run] = {k: donated(f, workload, dtype) for k, f in copies.items()}
            if ON_CPU and name in ("prefill", "pack"):
                runs["each"] = memcpy_each(workload, dtype)
            times = race(runs | {"memcpy": memcpy(size)})
            times = {k: seconds / REPEATS for k, seconds in times.items()}
            ours, peer = times["ours"], min(peers, key=times.__getitem__)
            bounds = _bounds(name, dtype)
            detail = (
                f"{show({k: times[k] for k in ('ours', 'memcpy')})}, {size / ours / 1e9:.1f} GB/s"
            )
            yield Row(f"{name} {dtype} / memcpy", ours / times["memcpy"], bounds[0], detail=detail)
            if "each" in times:
                yield Row(f"{name} {dtype} / a memcpy for each segment", ours / times["each"])
            speedups.append(times[peer] / ours)
            detail = show({peer: times[peer]})
            yield Row(f"{name} {dtype} / fastest idiom", 1 / speedups[-1], bounds[1], detail=detail)
        mean, bound = statistics.geometric_mean(speedups), 5 if ON_CPU and not OLDEST else None
        yield Row(f"speed-up over idioms, {dtype}", mean, at_least=bound)


def growth() -> Iterator[Row]:
    for dtype in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "int4"):
        sizes = {"1x": decode(512), "10x": decode(5120)}
        runs = {k: donated(so.sequence_slice, workload, dtype) for k, workload in sizes.items()}
        times = race(runs, rounds=10)
        yield Row(
            f"decode {dtype}, 10x buffer / 1x", times["10x"] / times["1x"], 1.5, detail=show(times)
        )
        buffer = runs["10x"].state
        args = sizes["10x"].source(dtype), buffer, *sizes["10x"].vectors
        memory = (
            jax.jit(so.sequence_slice, donate_argnums=1).lower(*args).compile().memory_analysis()
        )
        yield Row(
            f"decode {dtype}, temporaries / buffer", memory.temp_size_in_bytes / buffer.nbytes, 0.01
        )


def gradient() -> Iterator[Row]:
    writes = {
        "ours": lambda buffer, i, row: so.sequence_slice(row[None], buffer, 1, 0, i),
        ".at[].set": lambda buffer, i, row: buffer.at[i].set(row),
    }

    def contender(name: str, steps: int, width: int) -> Threaded:
        def loss(rows: Array) -> Array:
            def body(buffer: Array, x: tuple[Array, Array]) -> tuple[Array, None]:
                return writes[name](buffer, *x), None

            buffer, _ = lax.scan(body, jnp.zeros_like(rows), (jnp.arange(steps), rows))
            return (buffer**2).sum()

        rows, grad = jax.random.normal(jax.random.key(0), (steps, width)), jax.jit(jax.grad(loss))
        run = Threaded(lambda _: grad(rows), None)
        np.testing.assert_array_equal(run(), 2 * rows)
        return run

    times = race({name: contender(name, 2000, 256) for name in writes})
    speedup = times[".at[].set"] / times["ours"]
    yield Row("grad of scan: speed-up over .at[].set", speedup, at_least=10, detail=show(times))
    # Narrow rows, so that both buffers fit in the caches and only the steps differ.
    times = race({f"{steps:,}": contender("ours", steps, 16) for steps in (2000, 16000)})
    exponent = math.log(times["16,000"] / times["2,000"], 8)
    yield Row("grad of scan: exponent in the steps", exponent, 1.2, detail=show(times))


def batched() -> Iterator[Row]:
    def vmapped(source: Array, buffer: Array, n: Array, read: Array, at: Array) -> Array:
        slot = len(buffer) // len(n)
        copy = jax.vmap(so.sequence_slice, (None, 0, 0, 0, 0))
        return copy(source, buffer.reshape(len(n), slot, -1), n, read, at % slot).reshape(
            buffer.shape
        )

    narrow = into_slots(np.random.default_rng(0).integers(1, 513, 4096), 512, 1)
    for name, workload in {
        "decode": decode(),
        "prefill": workloads()["prefill"],
        "tokens": narrow,
    }.items():
        copies = {"vmap": vmapped, "one call": so.sequence_slice}
        runs = {k: donated(copy, workload, "float32") for k, copy in copies.items()}
        times = race(runs)
        yield Row(
            f"vmap / one call, {name}", times["vmap"] / times["one call"], 1.5, detail=show(times)
        )
        buffer = runs["vmap"].state
        args = workload.source("float32"), buffer, *workload.vectors
        memory = jax.jit(vmapped, donate_argnums=1).lower(*args).compile().memory_analysis()
        yield Row(
            f"vmap, {name}: temporaries / buffer", memory.temp_size_in_bytes / buffer.nbytes, 0.05
        )


def compilation() -> Iterator[Row]:
    samples: dict[int, list[float]] = {10: [], 1000: [], 100_000: []}
    for _ in range(7):
        for count, seconds in samples.items():
            jax.clear_caches()
            array = jax.ShapeDtypeStruct((2_000_000, 256), np.float32)
            vector = jax.ShapeDtypeStruct((count,), np.int32)
            start = time.perf_counter()
            jax.jit(so.sequence_slice, donate_argnums=1).lower(
                array, array, *[vector] * 3
            ).compile()
            seconds.append(time.perf_counter() - start)
    times = {f"{count:,}": statistics.median(seconds) for count, seconds in samples.items()}
    yield Row(
        "compile, 100,000 segments / 10", times["100,000"] / times["10"], 1.5, detail=show(times)
    )

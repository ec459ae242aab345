"""The speed of `sequence_slice`."""

import concurrent.futures
import functools
import importlib.util
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import Row, Run, Threaded, race, show
from workloads import Copy, Workload, decode, idioms, into_slots, torch_idioms, workloads

import stateops as so
from stateops._xla.versions import cpu_converts

ON_CPU = jax.default_backend() == "cpu"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
HAS_TORCH = importlib.util.find_spec("torch") is not None
DTYPES = "float32", "bfloat16"
# A program makes this many copies where Python's dispatch would hide the kernel.
REPEATS = 16
DEVICE_REPEATS = 1 if ON_CPU else REPEATS
WIDE, NARROW, SHORT = ("prefill", "pack"), ("tiny", "tokens"), ("decode", "sparse")


def repeats(name: str) -> int:
    return REPEATS if name in SHORT else DEVICE_REPEATS


@functools.lru_cache(1)
def _arrays(workload: Workload, dtype: str) -> tuple[Array, np.ndarray]:
    host = workload.source(dtype)
    return jnp.array(host), workload.expected(host)


def donated(copy: Copy, workload: Workload, dtype: str, times: int = 1) -> Threaded:
    """`copy`, `times` over, on a donated destination with traced indices, checked against NumPy."""
    source, expected = _arrays(workload, dtype)
    # Each copy has indices of its own, so that XLA can't share their arithmetic.
    vectors = [jnp.tile(x, (times, 1)) if times > 1 else x for x in workload.vectors]

    def repeated(source: Array, buffer: Array, *vectors: Array) -> Array:
        if times == 1:
            return copy(source, buffer, *vectors)

        def step(buffer: Array, vectors: tuple[Array, ...]) -> tuple[Array, None]:
            return copy(source, buffer, *vectors), None

        # On an accelerator, the iterations of a loop would add launches of their own.
        return lax.scan(step, buffer, vectors, unroll=not ON_CPU)[0]

    compiled = jax.jit(repeated, donate_argnums=1)
    zeros = jnp.zeros(expected.shape, dtype)
    run = Threaded(lambda buffer: compiled(source, buffer, *vectors), zeros)
    assert np.array_equal(np.array(run()).view(np.uint8), expected.view(np.uint8)), copy
    return run


def named(implementation: str) -> Copy:
    return functools.partial(so.sequence_slice, implementation=implementation)


def looped(run: Run, times: int) -> Run:
    return lambda: [run() for _ in range(times)]


def memcpy(size: int, times: int, threads: int = 1) -> Run:
    """`times` contiguous copies of `size` bytes, in the memory of the default device."""
    if not ON_CPU:
        plain = jax.jit(lambda source, _: source, donate_argnums=1, keep_unused=True)
        source, target = (jnp.full(size, value, np.uint8) for value in (1, 0))
        return Threaded(functools.partial(plain, source), target, calls=times)
    # Aligned to pages: misaligned buffers can be 20 times slower.
    buffers = [np.ones(size + 4096, np.uint8) for _ in range(2)]
    aligned = (x[-x.ctypes.data % 4096 :][:size] for x in buffers)
    first, *others = zip(*(np.array_split(x, threads) for x in aligned), strict=True)
    pool = concurrent.futures.ThreadPoolExecutor(threads)

    def run() -> None:
        started = [pool.submit(np.copyto, *part) for part in others]
        np.copyto(*first)
        for part in started:
            part.result()

    return looped(run, times)


def memcpy_each(workload: Workload, dtype: str) -> Run:
    """A `memcpy` for each segment. Unlike a large one, they are too short to bypass the cache."""
    source = workload.source(dtype)
    target, spans = workload.expected(source), workload.spans

    def run() -> None:
        for n, read, at in spans:
            target[at : at + n] = source[read : read + n]

    return run


def pytorch(workload: Workload, dtype: str, times: int) -> tuple[str, Run]:
    """The fastest of PyTorch's idioms, and its name."""
    import torch

    host = workload.source("int8")
    source, expected = (
        torch.from_numpy(x).to(getattr(torch, dtype)) for x in (host, workload.expected(host))
    )
    destination = torch.empty_like(expected)
    runs = torch_idioms(workload, source, destination)
    for name, run in runs.items():
        destination.zero_()
        run()
        assert torch.equal(destination, expected), name
    seconds = race(runs, rounds=5)
    best = min(seconds, key=seconds.__getitem__)
    return best, looped(runs[best], times)


def _memcpy_bound(name: str) -> float | None:
    return (dict.fromkeys(WIDE, 0.65) | dict.fromkeys(NARROW, 2)).get(name) if ON_CPU else None


def against_peers(name: str, workload: Workload, dtype: str) -> Iterator[Row]:
    size, count, peers = workload.nbytes(dtype), repeats(name), idioms(workload)
    copies = {"ours": so.sequence_slice, **peers}
    runs: dict[str, Run] = {k: donated(f, workload, dtype, count) for k, f in copies.items()}
    runs["memcpy"], bounds = memcpy(size, count), {"memcpy": _memcpy_bound(name)}
    if ON_CPU and name in WIDE:
        runs["memcpy on all cores"] = memcpy(size, count, CORES)
        runs["a memcpy for each segment"] = memcpy_each(workload, dtype)
        bounds |= {"memcpy on all cores": 1.1, "a memcpy for each segment": None}
    times = {k: seconds / count for k, seconds in race(runs).items()}
    ours, idiom = times["ours"], min(peers, key=times.__getitem__)
    for peer, bound in bounds.items():
        detail = f"{show({'ours': ours, 'peer': times[peer]})}, {size / ours / 1e9:.1f} GB/s"
        yield Row(f"{name} {dtype} / {peer}", ours / times[peer], bound, detail=detail)
    detail = show({idiom: times[idiom]})
    yield Row(f"{name} {dtype} / fastest idiom", ours / times[idiom], 1, detail=detail)
    if ON_CPU and HAS_TORCH:
        # A race of its own, with long turns: PyTorch's threads spin for a while after a call.
        idiom, run = pytorch(workload, dtype, count)
        times = race({"ours": runs["ours"], idiom: run}, rounds=7, turn=0.06)
        detail = show({k: seconds / count for k, seconds in times.items()})
        yield Row(f"{name} {dtype} / PyTorch", times["ours"] / times[idiom], 1, detail=detail)


def ragged() -> Iterator[Row]:
    for dtype in DTYPES:
        speedups = []
        for name, workload in workloads().items():
            for row in against_peers(name, workload, dtype):
                speedups += [1 / row.value] * row.measure.endswith("fastest idiom")
                yield row
        bound = 5 if ON_CPU and jax.__version_info__ >= (0, 12) else None
        mean = statistics.geometric_mean(speedups)
        yield Row(f"speed-up over idioms, {dtype}", mean, at_least=bound)


def _ratio(measure: str, runs: dict[str, Run], at_most: float | None, count: int = 1) -> Row:
    """The time of the first contender over that of the second."""
    times = {k: seconds / count for k, seconds in race(runs, rounds=15).items()}
    first, second = times.values()
    return Row(measure, first / second, at_most, detail=show(times))


def consumed() -> Iterator[Row]:
    """A copy that bypasses the caches could win alone, and lose once its result is read."""

    def contender(copy: Copy, workload: Workload, dtype: str) -> Run:
        source, vectors = jnp.array(workload.source(dtype)), workload.vectors
        spans = [[workload.destination_rows, 0, 0]] if workload.packs else workload.spans

        @functools.partial(jax.jit, donate_argnums=1)
        def step(source: Array, buffer: Array, *vectors: Array) -> tuple[Array, Array]:
            buffer = copy(source, buffer, *vectors)
            return buffer, sum(buffer[at : at + n].sum(dtype="float32") for n, _, at in spans)

        buffer = jnp.zeros((workload.destination_rows, workload.width), dtype)
        run = Threaded(lambda state: step(source, state[0], *vectors), (buffer, None))
        expected = workload.expected(workload.source("int8")).sum(dtype=int)
        np.testing.assert_allclose(run()[1], expected, rtol=1e-2)
        return run

    copies = {"ours": so.sequence_slice, "slices": named("slices")}
    for dtype in DTYPES:
        for name, workload in workloads().items():
            runs = {k: contender(copy, workload, dtype) for k, copy in copies.items()}
            yield _ratio(f"{name} {dtype}, then a read / slices", runs, 1)


def backward() -> Iterator[Row]:
    def contender(workload: Workload, dtype: str) -> Run:
        vectors = workload.vectors

        @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
        def pull(arrays: tuple[Array, Array], *vectors: Array) -> tuple[Array, Array]:
            return jax.vjp(lambda *xs: so.sequence_slice(*xs, *vectors), *arrays)[1](arrays[1])

        rows = workload.source_rows, workload.destination_rows
        arrays = tuple(jnp.ones((n, workload.width), dtype) for n in rows)
        run = Threaded(lambda arrays: pull(arrays, *vectors), arrays)
        assert np.array(run()[0]).sum(dtype=float) == workload.n.sum() * workload.width
        return run

    for dtype in DTYPES:
        for name, workload in workloads().items():
            forward = donated(so.sequence_slice, workload, dtype)
            runs = {"backward": contender(workload, dtype), "forward": forward}
            yield _ratio(f"{name} {dtype}, backward / forward", runs, 3)
            if name == "sparse":
                blank = jax.jit(jnp.zeros_like, donate_argnums=0, keep_unused=True)
                zeros = Threaded(blank, jnp.ones((workload.source_rows, workload.width), dtype))
                runs = {"backward": runs["backward"], "zeros": zeros}
                yield _ratio(f"{name} {dtype}, backward / zeroing the source", runs, None)


def one_row() -> Iterator[Row]:
    steps = 2000

    def contender(write: Copy, width: int, dtype: str) -> Run:
        @functools.partial(jax.jit, donate_argnums=0)
        def fill(buffer: Array, rows: Array) -> Array:
            xs = rows[:, None], jnp.arange(steps)
            return lax.scan(lambda buffer, x: (write(buffer, *x), None), buffer, xs)[0]

        rows = jnp.ones((steps, width), dtype)
        run = Threaded(lambda buffer: fill(buffer, rows), jnp.zeros_like(rows))
        assert np.array_equal(np.array(run()), rows)
        return run

    def ours(buffer: Array, row: Array, i: Array) -> Array:
        return so.sequence_slice(row, buffer, 1, 0, i)

    def plain(buffer: Array, row: Array, i: Array) -> Array:
        return lax.dynamic_update_slice(buffer, row, (i, 0))

    for width in (16, 256):
        peer = contender(plain, width, "float32")
        for dtype in ("float32", "bfloat16", "float16", "int8", "float8_e4m3fn", "int4"):
            times = race({"ours": contender(ours, width, dtype), "plain": peer}, rounds=15)
            detail = ", ".join(f"{k} {t / steps * 1e9:.0f} ns" for k, t in times.items())
            measure = f"one row of {width} {dtype} in a loop / float32 update"
            yield Row(measure, times["ours"] / times["plain"], 1.5, detail=detail)
    runs = {k: contender(f, 16, "float8_e4m3fn") for k, f in (("plain", plain), ("ours", ours))}
    yield _ratio("one row of 16 float8_e4m3fn in a loop: its own update / ours", runs, None)


def _without_the_library() -> list[Row]:
    rows = []
    for dtype in DTYPES:
        other = "callback" if cpu_converts(np.dtype(dtype)) else "slices"
        for name, workload in workloads().items():
            copies, count = {"ours": so.sequence_slice, other: named(other)}, repeats(name)
            runs = {k: donated(copy, workload, dtype, count) for k, copy in copies.items()}
            rows.append(_ratio(f"{name} {dtype}, one core / no library", runs, 1, count))
    return rows


def one_core() -> Iterator[Row]:
    """XLA sizes its pool as it starts, so this takes a new process, which inherits the affinity."""
    if not (ON_CPU and hasattr(os, "sched_setaffinity")):
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with multiprocessing.get_context("spawn").Pool(1) as child:
            rows = child.apply(_without_the_library)
    finally:
        os.sched_setaffinity(0, cores)
    yield from rows


def growth() -> Iterator[Row]:
    for dtype in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "int4"):
        sizes = {"1x": decode(512), "10x": decode(5120)}
        runs = {k: donated(so.sequence_slice, x, dtype, DEVICE_REPEATS) for k, x in sizes.items()}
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

    times = race({name: contender(name, 2400, 256) for name in writes})
    # From jax 0.12.2, plain JAX's gradient is linear in the steps too.
    linear, ratio = jax.__version_info__ >= (0, 12, 2), times["ours"] / times[".at[].set"]
    least, most = (None, 1.2) if linear else (10, None)
    yield Row("grad of scan: speed-up over .at[].set", 1 / ratio, at_least=least)
    yield Row("grad of scan: ours / .at[].set", ratio, most, detail=show(times))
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
        runs = {k: donated(copy, workload, "float32", DEVICE_REPEATS) for k, copy in copies.items()}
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

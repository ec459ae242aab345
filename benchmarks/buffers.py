"""The key-value cache and the ring: how their cost grows, and what they are up against."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, Threaded, race, show

import stateops as so

SLOTS, HEADS, HEAD_DIM = 8, 8, 64
CALLS = 10  # between waits, as a loop that doesn't read its results makes them

_TRANSITION = {
    "observation": np.zeros(64, np.float32),
    "action": np.int32(0),
    "reward": np.float32(0),
    "done": np.False_,
}
_FRAME = _TRANSITION | {"observation": np.zeros((84, 84, 4), np.uint8)}
# The name, an example row, the capacity and the rows in a push.
_STREAMS = (
    ("1 transition", _TRANSITION, 100_000, 1),
    ("64 transitions", _TRANSITION, 100_000, 64),
    ("1,024 transitions", _TRANSITION, 100_000, 1024),
    ("16 frames", _FRAME, 2_000, 16),
)


def _normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def _rows(example: Any, count: int) -> Any:
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jnp.asarray(rng.integers(0, 9, (count, *x.shape)).astype(x.dtype)), example
    )


def _looped(update: Callable[..., Any], state: Any, *args: Any) -> Threaded:
    step = jax.jit(update, donate_argnums=0)
    return Threaded(lambda state: step(state, *args), state, CALLS)


def _race(runs: dict[str, Any]) -> dict[str, float]:
    return {name: seconds / CALLS for name, seconds in race(runs, rounds=40).items()}


def capacity() -> Iterator[Row]:
    def append(cache: so.KVCache, k: jax.Array, n: jax.Array) -> so.KVCache:
        # Starting again well before the smaller cache is full keeps both moving the same rows.
        return cache.reset(cache.lengths > 256).append(k, k, n)

    rng, updates = np.random.default_rng(0), {}
    for count in (1, 64):
        k = _normal(0, SLOTS, count, HEADS, HEAD_DIM)
        updates[f"append of up to {count}"] = (
            append,
            lambda times: so.KVCache.create(SLOTS, 512 * times, HEADS, HEAD_DIM),
            lambda cache: (cache.lengths, cache.k[:, :512]),
            (k, jnp.asarray(rng.integers(1, count + 1, SLOTS), np.int32)),
        )
    for name, update in {"push": so.RingBuffer.push, "swap": _swapped}.items():
        updates[f"{name} of 64"] = (
            update,
            lambda times: so.RingBuffer.create(10_000 * times, _TRANSITION),
            lambda ring: ring.latest(1000),
            (_rows(_TRANSITION, 64),),
        )
    for label, (update, create, view, args) in updates.items():
        runs = {f"{times} x": _looped(update, create(times), *args) for times in (1, 10)}
        jax.tree.map(np.testing.assert_array_equal, *(view(run()) for run in runs.values()))
        times = _race(runs)
        ratio = times["10 x"] / times["1 x"]
        yield Row(f"{label}: at 10 x the capacity / at 1 x", ratio, 1.5, detail=show(times))


def _swapped(ring: so.RingBuffer, rows: Any) -> so.RingBuffer:
    """Swaps rows in, and then the evicted ones, so that reading them can't be left out."""
    ring, evicted = ring.swap(rows)
    return ring.push(evicted)


def _scatter(state: Any, rows: Any) -> Any:
    stored, cursor = state
    size, count = len(stored["done"]), len(rows["done"])
    index = (cursor + jnp.arange(count)) % size
    return jax.tree.map(lambda x, new: x.at[index].set(new), stored, rows), (cursor + count) % size


def push() -> Iterator[Row]:
    """The target is against flashbax if that is installed, and otherwise against a row scatter."""
    flashbax = importlib.util.find_spec("flashbax") and importlib.import_module("flashbax")
    for label, example, size, count in _STREAMS:
        rows, blank = _rows(example, count), so.RingBuffer.create(size, example)
        runs = {
            "ours": _looped(so.RingBuffer.push, so.RingBuffer.create(size, example), rows),
            "a row scatter": _looped(_scatter, (blank.stored, blank.cursor), rows),
        }
        stored = runs["ours"]().stored
        assert _equal(stored, runs["a row scatter"]()[0])
        if flashbax:
            buffer = flashbax.make_item_buffer(size, 1, 1, add_batches=True)
            runs["flashbax"] = _looped(buffer.add, buffer.init(example), rows)
            assert _equal(stored, jax.tree.map(lambda x: x[0], runs["flashbax"]().experience))
        times, (_, *rivals) = _race(runs), runs
        for rival in rivals:
            yield Row(
                f"push of {label} / {rival}",
                times["ours"] / times[rival],
                at_most=1.1 if rival == rivals[-1] else None,
                detail=show({name: times[name] for name in ("ours", rival)}),
            )


def runs() -> Iterator[Row]:
    """Sampling 32 runs of 16 rows and then pushing, against flashbax's fastest way to do both."""
    import flashbax

    size, rows, key = 100_000, _rows(_TRANSITION, 64), jax.random.key(0)
    buffer = flashbax.make_trajectory_buffer(1, 32, 16, 1, 16, max_length_time_axis=size)
    libraries: dict[str, Any] = {
        "ours": (
            lambda: so.RingBuffer.create(size, _TRANSITION),
            lambda ring, rows: ring.push(rows),
            lambda ring, key: ring.sample(key, 32, 16),
        ),
        "flashbax": (
            lambda: buffer.init(_TRANSITION),
            lambda state, rows: buffer.add(state, jax.tree.map(lambda x: x[None], rows)),
            lambda state, key: buffer.sample(state, key).experience,
        ),
    }

    def orders(push: Any, sample: Any) -> dict[str, Callable[[Any], Any]]:
        donating = functools.partial(jax.jit, donate_argnums=0)
        read, write = jax.jit(sample), donating(push)

        def sample_first(state: Any, rows: Any, key: jax.Array) -> Any:
            return push(state, rows), sample(state, key)

        before, rewritten = donating(sample_first), donating(so.in_place(sample_first))
        after = donating(lambda state, rows, key: ((new := push(state, rows)), sample(new, key)))
        return {
            "two calls": lambda state: (read(state, key), write(state, rows))[1],
            "one call, sample first": lambda state: before(state, rows, key)[0],
            "one call, sample first, in_place": lambda state: rewritten(state, rows, key)[0],
            "one call, push first": lambda state: after(state, rows, key)[0],
        }

    contenders = {}
    stream = np.concatenate([rows["observation"]] * 2)
    windows = {stream[i : i + 16].tobytes() for i in range(64)}
    for name, (create, push, sample) in libraries.items():
        for order, advance in orders(push, sample).items():
            run = contenders[f"{name}, {order}"] = Threaded(advance, push(create(), rows), CALLS)
            # They draw differently, so check that each draws windows of the same stream.
            assert all(x.tobytes() in windows for x in np.array(sample(run(), key)["observation"]))
    times = _race(contenders)
    stock = (x for x in times if x.startswith("flashbax") and "in_place" not in x)
    best = min(stock, key=times.__getitem__)
    for name in (x for x in times if x.startswith("ours")):
        detail = show({x: times[x] for x in (name, name.replace("ours", "flashbax"), best)})
        label = f"runs and a push, {name} / flashbax at its best"
        yield Row(label, times[name] / times[best], 1, detail=detail)


def _equal(*trees: Any) -> bool:
    return jax.tree.all(jax.tree.map(jnp.array_equal, *trees))


def order() -> Iterator[Row]:
    """The same plain decode step on a cache in each storage order, and `KVCache`'s own."""
    size, at = 2048, jnp.full(SLOTS, 2032)
    k, v = (_normal(seed, SLOTS, size, HEADS, HEAD_DIM) for seed in (1, 2))
    x = _normal(0, SLOTS, HEADS, HEAD_DIM)

    def plain(axes: str) -> Any:
        def step(last: Any, x: jax.Array, at: jax.Array) -> Any:
            index = {"s": jnp.arange(SLOTS), "r": at}
            k, v = (y.at[tuple(index.get(a, slice(None)) for a in axes)].set(x) for y in last[0])
            scores = jnp.einsum(f"shd,{axes}->shr", x * HEAD_DIM**-0.5, k)
            weights = jax.nn.softmax(scores, where=jnp.arange(size) <= at[:, None, None])
            return (k, v), jnp.einsum(f"shr,{axes}->shd", weights, v)

        return step, tuple(jnp.einsum(f"srhd->{axes}", y).copy() for y in (k, v))

    def ours(last: Any, x: jax.Array, at: jax.Array) -> Any:
        cache = last[0].truncate(at).append(x[:, None], x[:, None])
        return cache, cache.attend(x[:, None])[:, 0]

    steps = {
        "KVCache": (ours, so.KVCache.create(SLOTS, size, HEADS, HEAD_DIM).append(k, v)),
        "head-major": plain("shrd"),
        "row-major": plain("srhd"),
    }
    runs, temporary = {}, {}
    for name, (step, cache) in steps.items():
        compiled = jax.jit(step, donate_argnums=0).lower((cache, None), x, at).compile()
        temporary[name] = compiled.memory_analysis().temp_size_in_bytes
        runs[name] = Threaded(lambda last, f=compiled: f((last[0], None), x, at), (cache, None))
        np.testing.assert_allclose(runs[name]()[1], runs["KVCache"]()[1], atol=1e-5)
    times = race(runs, rounds=15)
    for name in ("row-major", "head-major"):
        both = {key: times[key] for key in (name, "KVCache")}
        memory = ", ".join(f"{temporary[key] / 2**20:.1f}" for key in both)
        yield Row(
            f"append and attend: plain {name} / KVCache",
            times[name] / times["KVCache"],
            detail=f"{show(both)}; temporaries {memory} MiB",
        )

"""Checking an installation on the hardware at hand."""

import functools
import importlib
import platform
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import stateops as so
from stateops._core.types import Shape
from stateops._dispatch.target import target_of
from stateops._ops.attention.case import KernelBackend
from stateops._ops.attention.registry import BACKENDS as ATTENTION
from stateops._ops.ragged_copy.case import Case
from stateops._ops.ragged_copy.pallas import PallasBackend
from stateops._ops.ragged_copy.registry import BACKENDS

# Unaligned and uneven, with an empty one, shared source rows, and both ends of both arrays.
_SEGMENTS = np.array([[3, 0, 37, 1, 18], [0, 5, 1, 2, 22], [0, 1, 11, 7, 78]], np.int32)
_ROWS = 40, 96
# Whole tiles, flat rows that are not a power of two, and narrow rows.
_KINDS = [("float32", (8, 128)), ("bfloat16", (1152,)), ("float32", (3,))]

_CacheClass = type[so.KVCache] | type[so.PagedKVCache]
# A cache, its dtype, and the tokens of each slot.
_ATTENTION: list[tuple[_CacheClass, str, int]] = [
    (so.KVCache, "float32", 1),
    (so.KVCache, "bfloat16", 4),
    (so.PagedKVCache, "float32", 4),
    (so.PagedKVCache, "bfloat16", 1),
]


def _expect(actual: ArrayLike, expected: ArrayLike, what: str) -> None:
    actual, expected = np.array(actual), np.asarray(expected)
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        raise AssertionError(f"{what} differs from NumPy's")


def _numbers(shape: Shape, dtype: DTypeLike, seed: int = 0) -> np.ndarray:
    """Small integers, whose sums are exact in any float."""
    return np.random.default_rng(seed).integers(-30, 30, shape, np.int8).astype(dtype)


def _reference(
    source: np.ndarray, destination: np.ndarray, segments: np.ndarray
) -> list[np.ndarray]:
    """The ragged copy, and the gradients of both arrays for the cotangent `destination`."""
    result = destination.copy()
    taken = np.zeros_like(source)
    rest = destination.copy()
    for n, read, at in segments.T:
        result[at : at + n] = source[read : read + n]
        taken[read : read + n] += destination[at : at + n]
        rest[at : at + n] = 0
    return [result, taken, rest]


def _assign() -> None:
    old, new = (_numbers((4, 3), np.float32, seed) for seed in (0, 1))
    _expect(so.assign(old, new), new, "the result")
    _expect(so.assign_inplace(jnp.array(old), new), new, "the result in place")
    _expect(jax.vjp(so.assign, old, new)[1](old), np.stack([0 * old, old]), "the gradient")


def _assign_value() -> None:
    expected = np.array([[1, -2], [3, 2**31 - 1]], np.int32)
    _expect(so.assign_value((2, 2), expected.ravel().tolist()), expected, "the constant")


def _variables() -> None:
    values = _numbers((2, 5), np.float32)
    resources = so.assign_variable(so.Resources({0: values[0], 1: values[0]}), 1, values[1])
    _expect(jax.vmap(so.read_variable, (None, 0))(resources, jnp.arange(2)), values, "a variable")


def _tensor_remap() -> None:
    x = _numbers((4, 3), np.float32)
    device = jax.local_devices()[-1]
    moved = so.tensor_remap(x, jax.device_put(x, device))
    _expect(moved, x, "the result")
    if moved.devices() != {device}:
        raise AssertionError(f"the result is on {moved.devices()}, not on {device}")


def _donation() -> None:
    step = so.jit(lambda x, rows, *segments: (so.sequence_slice(rows, x, *segments), None))
    buffer = jnp.zeros((4096, 8, 128))
    args = jnp.ones((_ROWS[0], 8, 128)), *_SEGMENTS
    so.assert_in_place(step, buffer, *args)
    where = buffer.unsafe_buffer_pointer()
    if step(buffer, *args)[0].unsafe_buffer_pointer() != where or not buffer.is_deleted():
        raise AssertionError("the step didn't reuse the buffer of its state")


def _implementation(name: str) -> str:
    """Checks the values and the gradients on every kind of row that `name` can serve."""
    served = []
    why = None
    for dtype, inner in _KINDS:
        arrays = [_numbers((rows, *inner), jnp.dtype(dtype), rows) for rows in _ROWS]
        source, destination = map(jnp.array, arrays)
        target = target_of(destination)
        reason = BACKENDS.obstacle(name, Case(target, source, destination, _SEGMENTS.shape[1:]))
        if reason:
            why = why or reason
            continue

        @jax.jit
        def run(source: Array, destination: Array, segments: Array) -> list[Array]:
            def copy(source: Array, destination: Array) -> Array:
                return so.sequence_slice(source, destination, *segments, implementation=name)

            result, pull = jax.vjp(copy, source, destination)
            return [result, *pull(destination)]

        served.append(f"{dtype}{list(inner)}")
        results = run(source, destination, _SEGMENTS)
        references = _reference(arrays[0], arrays[1], _SEGMENTS)
        parts = "result", "source's gradient", "destination's gradient"
        for actual, expected, part in zip(results, references, parts, strict=True):
            _expect(actual, expected, f"for rows of {served[-1]}, the {part}")
    if not served:
        return f"not usable: {why}"
    interpreted = isinstance(BACKENDS[name], PallasBackend) and target.platform == "cpu"
    how = "ok in the interpreter" if interpreted else "ok"
    return f"{how}, for rows of {', '.join(served)}"


def _attention(name: str) -> str:
    """Checks grouped heads on two uneven slots, in every case that `name` can serve."""
    served = []
    why = None
    lengths = np.array([300, 9])
    for kind, dtype, tokens in _ATTENTION:
        k, v = (_numbers((2, 300, 2, 128), np.float32, seed) / 32 for seed in range(2))
        q = _numbers((2, tokens, 4, 128), np.float32, 2) / 8

        @jax.jit
        def run(q: Array, k: Array, v: Array, kind: _CacheClass = kind) -> Array:
            cache = kind.create(2, 320, 2, 128, q.dtype).append(k, v, lengths)
            return cache.attend(q, implementation=name)

        try:
            result = np.array(run(*(jnp.array(x, dtype) for x in (q, k, v))), float)
        except ValueError as error:
            if "can't use implementation" not in str(error):
                raise
            why = str(error).partition(": ")[2]
            continue
        seen = np.arange(300) <= lengths[:, None, None] - tokens + np.arange(tokens)[:, None]
        weights = np.exp(np.einsum("sthd,srhd->hstr", q, k.repeat(2, 2)) / 128**0.5) * seen
        expected = np.einsum("hstr,srhd->sthd", weights / weights.sum(3)[..., None], v.repeat(2, 2))
        served.append(f"{kind.__name__} of {dtype}")
        if not np.allclose(result, expected, atol=1e-5 if dtype == "float32" else 1e-2):
            raise AssertionError(f"the result for a {served[-1]} differs from NumPy's")
    if not served:
        return f"not usable: {why}"
    backend = ATTENTION[name]
    how = "ok"
    if jax.default_backend() == "cpu" and isinstance(backend, KernelBackend):
        how = f"ok {backend.on_a_cpu}"
    if why:
        return f"{how}, for {', '.join(served)}"
    return how


def _nnx() -> str | None:
    """Some releases of Flax can't import NNX on the newest jax. The error says what to install."""
    try:
        importlib.import_module("stateops.nnx")
    except ImportError as error:
        return f"not usable: {error}"
    return None


def _seconds(write: Callable[[Array], Array], buffer: Array) -> float:
    """The best time of a call. Calls are queued together, so that dispatch overlaps the work."""
    times = []
    calls = 10
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            buffer = write(buffer)
        buffer.block_until_ready()
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def _speed() -> str:
    """Sixteen prompts into the slots of a cache, beside one contiguous copy of as many bytes."""
    slot = 1024 if jax.default_backend() == "cpu" else 16384
    n = np.random.default_rng(0).integers(slot // 4, slot * 3 // 4, 16)
    segments = np.stack([n, np.cumsum(n) - n, np.arange(16) * slot + 3])
    source = jnp.ones((n.sum(), 8, 128))
    cache = jnp.zeros((16 * slot, 8, 128))
    choice = so.which_implementation(source, cache, n)
    vectors = list(jnp.array(segments))
    ragged = jax.jit(so.sequence_slice, donate_argnums=1)
    plain = jax.jit(lambda source, _: source, donate_argnums=1, keep_unused=True)
    ours = _seconds(lambda buffer: ragged(source, buffer, *vectors), cache)
    peer = _seconds(functools.partial(plain, source), jnp.zeros_like(source))
    size = source.nbytes / 1e9
    return f'"{choice.name}" moves {size / ours:.1f} GB/s, and a plain copy {size / peer:.1f} GB/s'


def _checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    for operator in (_assign, _assign_value, _variables, _tensor_remap):
        yield operator.__name__[1:], operator
    for name in BACKENDS.names:
        yield f'sequence_slice "{name}"', functools.partial(_implementation, name)
    for name in ATTENTION.names:
        yield f'attend "{name}"', functools.partial(_attention, name)
    yield "donation", _donation
    yield "Flax NNX", _nnx
    yield "speed", _speed


def main() -> int:
    """Prints a line for each check, and returns 1 if any failed."""
    packages = (f"{x.__name__} {x.__version__}" for x in (so, jax, jaxlib))
    print(f"Python {platform.python_version()},", ", ".join(packages))
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind} ({jax.default_backend()})\n")
    failures = 0
    for name, check in _checks():
        print(f"{name:29}", end="", flush=True)
        try:
            with jax.enable_x64(False):
                print(check() or "ok")
        except Exception as error:
            failures += 1
            print(f"FAILED: {type(error).__name__}: {error}")
    print(f"\n{failures} failed." if failures else "\nAll is well.")
    return int(failures > 0)

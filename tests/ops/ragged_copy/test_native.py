"""What is particular to `"native"`. The shared suites run through it too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import needs_native
from helpers import assert_bits, mesh_of, noise
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import holds

import stateops as so
from stateops._native import library
from stateops._ops.ragged_copy import native

pytestmark = [needs_native, pytest.mark.usefixtures("quick_compiles")]

copy = functools.partial(so.sequence_slice, implementation="native")
NAMES = sorted(x for x in library.DTYPES if hasattr(jnp, x))
if not holds("a CPU runs programs on float8_e5m3fnu"):
    NAMES = [x for x in NAMES if x != "float8_e5m3fnu"]


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def copied(source, destination, *vectors):
    result = destination.copy()
    for n, read, at in zip(*vectors, strict=True):
        result[at : at + n] = source[read : read + n]
    return result


def summed(source, cotangent, *vectors):
    total = np.zeros(source.shape, np.float32 if source.itemsize < 4 else source.dtype)
    with np.errstate(all="ignore"):
        for n, read, at in zip(*vectors, strict=True):
            total[read : read + n] += cotangent[at : at + n].astype(total.dtype)
        return total.astype(source.dtype)


@jax.jit
def transposed(source, cotangent, *vectors):
    return jax.vjp(lambda *xs: copy(*xs, *vectors), source, cotangent)[1](cotangent)


def test_the_library_knows_every_dtype_of_this_jax():
    types = (x for x in vars(jnp).values() if isinstance(x, type(jnp.float32)))
    unknown = {x.dtype.name for x in types} - library.DTYPES
    # Six bits don't pack into bytes, and a CPU can't yet run a program on the others.
    assert unknown <= {"float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "complex32", "bcomplex32"}


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype_is_copied_and_summed(name):
    dtype, vectors = jnp.dtype(name), np.array([[5, 3, 2], [4, 0, 2], [9, 0, 4]])
    with jax.enable_x64(dtype.itemsize >= 8):
        source, destination = (noise((rows, 24), dtype, rows) for rows in (9, 16))
        if jax.dtypes.itemsize_bits(dtype) == 2:
            source, destination = ((x.view("uint8") & 3).view(dtype) for x in (source, destination))
        assert_bits(copy(source, destination, *vectors), copied(source, destination, *vectors))
        if jnp.issubdtype(dtype, jnp.inexact) and name != "float8_e8m0fnu":  # which has no zero
            cotangent = (np.arange(16 * 24).reshape(16, 24) % 3 % 2).astype(dtype)
            cotangent[4] = 0
            taken, rest = transposed(source, cotangent, *vectors)
            assert_bits(taken, summed(source, cotangent, *vectors))
            assert_bits(rest, copied(np.zeros_like(source), cotangent, *vectors))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_value_of_a_narrow_float_is_read_and_rounded_as_numpy_does(name):
    dtype = jnp.dtype(name)
    values = np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}").view(dtype)
    others = np.random.default_rng(0).permutation(values)
    cotangent = np.concatenate([values, values, values, others])
    # XLA flushes float32's subnormals, which would be among these, and NumPy doesn't.
    with np.errstate(invalid="ignore"):
        cotangent[abs(cotangent.astype(np.float32)) < 1e-30] = 0
    size, source = len(values), np.concatenate([values, values])
    vectors = np.array([[size] * 4, [0, 0, size, size], np.arange(4) * size])
    actual, expected = (
        transposed(source, cotangent, *vectors)[0],
        summed(source, cotangent, *vectors),
    )
    np.testing.assert_array_equal(np.array(actual, np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("order", ["ascending", "shuffled", "overlapping"])
@pytest.mark.parametrize(("width", "longest"), [(1, 500), (1024, 40), (256, 9000)])
def test_copies_that_are_large_enough_for_threads(order, width, longest):
    rng = np.random.default_rng(0)
    n = rng.integers(longest // 8, longest, max(4, 2**21 // (width * longest)))
    read, at = rng.integers(0, longest, len(n)), np.cumsum(n + 3) - n
    source, destination = (noise((r, width), "float32", r) for r in (2 * longest, at[-1] + n[-1]))
    vectors = np.stack([n, read, at // 2 if order == "overlapping" else at])
    vectors = vectors if order == "ascending" else rng.permutation(vectors, axis=1)
    assert_bits(jax.jit(copy)(source, destination, *vectors), copied(source, destination, *vectors))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_threaded_sum_adds_in_the_order_of_the_segments(dtype, shared):
    rng = np.random.default_rng(0)
    n = rng.integers(1, 200, 64)
    read = rng.integers(0, 2000, 64) if shared else np.arange(64) * 200
    vectors = np.stack([n, read, np.cumsum(n) - n])
    source = np.zeros((read.max() + 200, 256), jnp.dtype(dtype))
    cotangent = rng.normal(size=(n.sum(), 256)).astype(source.dtype)
    for _ in range(3):
        taken, rest = transposed(source, cotangent, *vectors)
        assert_bits(taken, summed(source, cotangent, *vectors))
        assert not rest.any()


def test_a_large_copy_within_one_array_reads_the_old_rows():
    x = noise((2**20,), "int32")
    shift = jax.jit(lambda x: copy(x, x, 2**19, 0, 100), donate_argnums=0)
    assert_bits(shift(jnp.array(x)), copied(x, x, [2**19], [0], [100]))


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


FEW_ROWS = "slices" if holds("a CPU compiles a loop of wide slices into one kernel") else "native"


@pytest.mark.parametrize(
    ("source", "destination", "count", "name"),
    [
        (spec(64, 64), spec(4096, 64), 1, "native"),
        (spec(512, 1), spec(4096, 1), 512, "native"),
        (spec(1, 1 << 20), spec(8, 1 << 20), 1, "native"),
        (spec(1, 256), spec(4096, 256), 1, "slices"),
        (spec(4096, 256), spec(1, 256), 1, "slices"),
        (spec(4, 4), spec(4096, 4), 2, "slices"),
        (spec(32, 1024), spec(4096, 1024), 32, FEW_ROWS),
        (spec(1, 16, dtype="float8_e5m2"), spec(4096, 16, dtype="float8_e5m2"), 1, "native"),
        (spec(1, 16, dtype="float8_e5m2"), spec(8, 16, dtype="float8_e5m2"), 1, "slices"),
        (spec(64, 3, dtype="int4"), spec(4096, 3, dtype="int4"), 1, "slices"),
    ],
)
def test_the_choice_is_the_one_that_is_lowered(source, destination, count, name):
    n = spec(count, dtype="int32")
    assert so.which_implementation(source, destination, n).name == name
    text = jax.jit(so.sequence_slice).lower(source, destination, n, n, n).as_text()
    assert ("stateops_ragged_copy" in text) == (name == "native")


def test_a_dtype_that_the_library_does_not_know_is_passed_over(monkeypatch):
    monkeypatch.setattr(native.library, "DTYPES", frozenset())
    choice = so.which_implementation(spec(64, 64), spec(4096, 64))
    assert choice.name == "slices" and "doesn't move float32" in choice.reason


def test_an_export_does_not_depend_on_the_library():
    export = jax.export.export(jax.jit(so.sequence_slice), platforms=["cpu"])
    assert "stateops_ragged" not in export(spec(64, 64), spec(4096, 64), 1, 0, 0).mlir_module()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.sweep(2)
def test_explain_finds_both_passes_native_and_in_place(dtype, sharded):
    def forward(buffer, rows, n):
        return so.sequence_slice(rows, buffer, n, n, n), None

    def backward(buffer, rows, n):
        return jax.vjp(lambda *xs: forward(*xs, n)[0], buffer, rows)[1](buffer)

    buffer = jnp.zeros((16384, 64), dtype)
    args = np.zeros((64, 64), buffer.dtype), np.arange(4)
    if sharded:
        buffer = jax.device_put(buffer, NamedSharding(mesh_of(explicit=True), P("x")))
    for fun, targets in {forward: ["copy"], backward: ["sum", "zero"]}.items():
        step = so.jit(fun)
        report = so.assert_in_place(strict=True)(step, buffer, *args)
        assert [leaf.verdict for leaf in report.leaves] == ["in place"], report
        compiled = step.lower(buffer, *args).compile()
        assert all(f'target="stateops_ragged_{x}"' in compiled.as_text() for x in targets)
        assert compiled.memory_analysis().temp_size_in_bytes < buffer.nbytes / 8


def test_explain_sees_a_copy_beside_the_call():
    def step(buffer, rows, n):
        new = copy(rows, buffer, n, n, n)
        return new, (new * buffer).sum()

    args = jnp.zeros((16384, 64)), jnp.zeros((64, 64)), np.arange(4)
    with pytest.raises(AssertionError, match="copied"):
        so.assert_in_place(so.jit(step), *args)


def test_the_buffers_use_it():
    def calls(fun, *args):
        return "stateops_ragged_copy" in jax.jit(fun).lower(*args).as_text()

    n, rows = np.arange(4), jnp.ones((4, 32, 2, 64))
    assert calls(so.KVCache.append, so.KVCache.create(4, 256, 2, 64, "float32"), rows, rows, n)
    assert calls(functools.partial(so.pack, size=128), rows, n)
    many = np.ones((5000, 8), "f")  # from jax 0.12.2, a ring scatters fewer rows
    assert calls(so.RingBuffer.push, so.RingBuffer.create(8192, many[0]), many)

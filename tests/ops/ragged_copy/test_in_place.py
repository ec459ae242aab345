"""In-place behaviour, read from the compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import needs_native
from helpers import DTYPES
from jax import lax

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

VECTOR = np.zeros(4, np.int32)


def assert_writes_in_place(step, *args):
    """Stricter than a pass: the buffer is written, and nothing large is made beside it."""
    report = so.assert_in_place(min_bytes=16 << 10, strict=True)(step, *args)
    assert [leaf.verdict for leaf in report.leaves] == ["in place"], report
    assert not report.temporaries, report
    memory = step.lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < args[0].nbytes / 4


def writer(**options):
    return lambda buffer, rows, *vectors: (
        so.sequence_slice(rows, buffer, *vectors, **options),
        None,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("inner", [(16,), (4, 64)])
@pytest.mark.sweep(8)
def test_the_default_is_in_place_for_every_dtype(dtype, inner):
    buffer, rows = jnp.zeros((8192, *inner), dtype), jnp.zeros((32, *inner), dtype)
    assert_writes_in_place(so.jit(writer()), buffer, rows, *[VECTOR] * 3)


def test_vmap_is_in_place(portable):
    buffer, rows = jnp.zeros((4, 2048, 64)), jnp.zeros((4, 8, 64))
    step = so.jit(jax.vmap(writer(implementation=portable)))
    assert_writes_in_place(step, buffer, rows, *[VECTOR] * 3)


@pytest.mark.parametrize("known", [False, True], ids=["traced", "constant"])
@pytest.mark.parametrize("name", ["callback", pytest.param("native", marks=needs_native)])
def test_a_custom_call_writes_a_reshaped_buffer_in_place(name, known):
    def step(buffer, rows, n):
        flat, n = buffer.reshape(-1, 64), np.array([3, 2]) if known else n
        flat = so.sequence_slice(rows, flat, n, [0, 3], [7, 4000], implementation=name)
        return flat.reshape(buffer.shape), None

    with jax.default_device(jax.devices("cpu")[0]):
        buffer, rows = jnp.zeros((4, 2048, 64)), jnp.zeros((8, 64))
        assert_writes_in_place(so.jit(step), buffer, rows, VECTOR[:2])


def test_a_column_that_is_reshaped_into_a_batch_is_written_in_place():
    def step(buffer, rows, n):
        copy = jax.vmap(so.sequence_slice, (None, 0, 0, 0, 0))
        return copy(rows, buffer.reshape(4, -1, 1), n, n, n).reshape(buffer.shape), None

    assert_writes_in_place(so.jit(step), jnp.zeros((1 << 17, 1)), jnp.zeros((2048, 1)), VECTOR)


def fill(buffer, rows, **options):
    def write(buffer, x):
        return so.sequence_slice(x[1][None], buffer, 1, 0, x[0], **options), None

    return lax.scan(write, buffer, (jnp.arange(len(rows)), rows))[0]


@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.sweep(2)
def test_a_scan_and_its_gradient_copy_nothing(portable, width):
    buffer, rows = jnp.zeros((8192, width)), jnp.zeros((16, width))
    run = functools.partial(fill, implementation=portable)
    forward = so.jit(lambda buffer, rows: (run(buffer, rows), None))
    assert_writes_in_place(forward, buffer, rows)
    backward = so.jit(lambda cotangent, rows: jax.vjp(run, cotangent, rows)[1](cotangent))
    assert_writes_in_place(backward, buffer, rows)


def test_the_program_does_not_grow_with_the_segments(portable):
    def size(count):
        array, vector = (jax.ShapeDtypeStruct(s, np.int32) for s in ((10**6, 8), (count,)))
        step = so.jit(writer(implementation=portable))
        return len(step.lower(array, array, *[vector] * 3).as_text())

    assert size(100_000) < 1.1 * size(100)

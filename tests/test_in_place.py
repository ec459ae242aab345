"""In-place behaviour, read from the compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_updates_in_place, whole_buffer_operations
from jax import lax

import stateops as so

VECTOR = np.zeros(4, np.int32)


def writer(**options):
    return lambda buffer, rows, *vectors: (
        so.sequence_slice(rows, buffer, *vectors, **options),
        None,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("inner", [(16,), (4, 64)])
def test_the_default_is_in_place_for_every_dtype(dtype, inner):
    buffer, rows = jnp.zeros((8192, *inner), dtype), jnp.zeros((32, *inner), dtype)
    compiled = so.jit(writer()).lower(buffer, rows, *[VECTOR] * 3).compile()
    assert_updates_in_place(compiled, buffer)


def test_the_check_catches_a_converted_buffer():
    buffer, rows = (jnp.zeros((n, 64), jnp.float8_e4m3fn) for n in (8192, 32))
    step = so.jit(lambda buffer, i: (lax.dynamic_update_slice(buffer, rows, (i, 0)), None))
    with pytest.raises(AssertionError):
        assert_updates_in_place(step.lower(buffer, 0).compile(), buffer)


def test_vmap_is_in_place(portable):
    buffer, rows = jnp.zeros((4, 2048, 64)), jnp.zeros((4, 8, 64))
    step = so.jit(jax.vmap(writer(implementation=portable)))
    assert_updates_in_place(step.lower(buffer, rows, *[VECTOR] * 3).compile(), buffer)


def fill(buffer, rows, **options):
    def write(buffer, x):
        return so.sequence_slice(x[1][None], buffer, 1, 0, x[0], **options), None

    return lax.scan(write, buffer, (jnp.arange(len(rows)), rows))[0]


@pytest.mark.parametrize("width", [4, 256])
def test_a_scan_and_its_gradient_copy_nothing(portable, width):
    buffer, rows = jnp.zeros((8192, width)), jnp.zeros((16, width))
    run = functools.partial(fill, implementation=portable)
    forward = so.jit(lambda buffer, rows: (run(buffer, rows), None))
    assert_updates_in_place(forward.lower(buffer, rows).compile(), buffer)
    backward = so.jit(lambda cotangent, rows: jax.vjp(run, cotangent, rows)[1](cotangent))
    assert_updates_in_place(backward.lower(buffer, rows).compile(), buffer)


def test_the_check_catches_a_copy_in_a_gradient():
    def run(buffer, rows):
        return lax.scan(lambda b, x: (b.at[x[0]].set(x[1]), None), buffer, (jnp.arange(16), rows))[
            0
        ]

    buffer, rows = jnp.zeros((8192, 64)), jnp.zeros((16, 64))
    backward = so.jit(lambda cotangent, rows: jax.vjp(run, cotangent, rows)[1](cotangent))
    assert "copy" in whole_buffer_operations(backward.lower(buffer, rows).compile(), buffer.size)


def test_the_program_does_not_grow_with_the_segments(portable):
    def size(count):
        array, vector = (jax.ShapeDtypeStruct(s, np.int32) for s in ((10**6, 8), (count,)))
        step = so.jit(writer(implementation=portable))
        return len(step.lower(array, array, *[vector] * 3).as_text())

    assert size(100_000) < 1.1 * size(100)

"""The values of `sequence_slice`, for every implementation."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import PALLAS, moves
from helpers import DTYPES, assert_bits, noise, normal, pointers, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from strategies import segments

import stateops as so

SEGMENTS = np.array([3, 0, 1, 4]), np.array([5, 99, 0, 4]), np.array([0, -7, 4, 6])


@functools.cache
def traced(copy=so.sequence_slice, **options):
    return jax.jit(functools.partial(copy, **options))


@pytest.mark.parametrize(
    ("rows", "inner", "index"),
    [
        ((700, 900), (), np.int32),
        ((90, 60), (3,), np.uint32),
        ((40, 100), (2, 8), np.int8),
        ((300, 200), (128,), np.int32),
        ((1, 9), (200,), np.uint16),
    ],
)
@given(data=st.data())
@settings(max_examples=60)
@pytest.mark.sweep(4)
def test_hostile_segments(copy, rows, inner, index, data):
    source, destination = (noise((r, *inner), np.float32, r) for r in rows)
    vectors = data.draw(segments(rows, index))
    result = traced(copy)(source, destination, *vectors)
    assert_bits(result, reference(source, destination, *vectors))


@pytest.mark.parametrize("index", [np.int64, np.uint64])
@given(data=st.data())
def test_64_bit_indices_never_wrap(x64, index, data):
    source, destination = noise((30, 2), np.float32), noise((40, 2), np.float32, 1)
    vectors = data.draw(segments((30, 40), index))
    expected = reference(source, destination, *vectors)
    for given_as in (vectors, [v.tolist() for v in vectors]):
        assert_bits(so.sequence_slice(source, destination, *given_as, mode="drop"), expected)
    if x64:
        assert_bits(traced()(source, destination, *vectors), expected)


@given(data=st.data())
@settings(max_examples=8)
@pytest.mark.sweep(1)
def test_random_shapes_and_dtypes(implementation, copy, data):
    rows = data.draw(st.tuples(st.integers(0, 150), st.integers(0, 150)))
    inner = data.draw(st.lists(st.sampled_from([1, 2, 3, 16, 0]), max_size=3))
    dtype = data.draw(st.sampled_from([x for x in DTYPES if moves(implementation, x)]))
    zero_unused = data.draw(st.booleans())
    if jax.dtypes.itemsize_bits(dtype) < 8 and implementation in ("callback", "native"):
        inner = [*inner, 2]
    source, destination = noise((rows[0], *inner[::-1]), dtype), noise((rows[1], *inner), dtype, 1)
    vectors = data.draw(segments(rows, np.int32, count=data.draw(st.integers(1, 40))))
    result = traced(copy, zero_unused=zero_unused)(source, destination, *vectors)
    assert_bits(result, reference(source, destination, *vectors, zero_unused=zero_unused))


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype("int64"), np.dtype("complex128")], ids=str)
@pytest.mark.sweep(12)
def test_every_dtype_is_bit_exact_or_refused(implementation, copy, dtype):
    with jax.enable_x64(dtype.itemsize >= 8):
        source, destination = noise((60, 24), dtype), noise((70, 24), dtype, 1)
        vectors = [20, 1, 7], [0, 59, 30], [3, 30, 63]
        if moves(implementation, dtype):
            result = traced(copy)(source, destination, *np.array(vectors))
            assert_bits(result, reference(source, destination, *vectors))
        else:
            with pytest.raises(ValueError, match=f"doesn't move {dtype}.*scatter"):
                so.sequence_slice(source, destination, *vectors, implementation=implementation)


def test_long_segments(portable):
    source, destination = noise((90_000, 4), np.float32), noise((100_000, 4), np.float32, 1)
    vectors = [70_001, 4_500, 3], [19_999, 0, 5], [11, 80_000, 99_997]
    result = traced(implementation=portable)(source, destination, *vectors)
    assert_bits(result, reference(source, destination, *vectors))


def test_more_rows_written_than_the_source_has(copy):
    source, destination = normal(2, 3), normal(50, 3, seed=1)
    vectors = np.full(25, 2), np.zeros(25, int), np.arange(25) * 2
    result = traced(copy)(source, destination, *vectors)
    assert_bits(result, np.tile(source, (25, 1)))


def test_lengths_whose_sum_overflows(copy):
    big = np.iinfo(np.int32).max
    vectors = np.full(3, big), np.array([4, 3, big]), np.array([0, 2, 1])
    result = traced(copy)(np.arange(5.0), -np.ones(5), *vectors)
    assert result.tolist() == [4, -1, 3, 4, -1]


def test_a_traced_overlap_has_one_winner_and_harms_no_other_row(copy):
    vectors = np.array([3, 3]), np.array([0, 4]), np.array([1, 3])
    result = traced(copy)(np.arange(1, 8), np.zeros(7, int), *vectors)
    assert result.tolist() in ([0, 1, 2, 3, 6, 7, 0], [0, 1, 2, 5, 6, 7, 0])


def test_x64_with_narrow_rows_and_an_empty_batch(copy):
    with jax.enable_x64():
        source, destination = (noise((rows, 3), np.float32, rows) for rows in (9, 10))
        result = traced(copy)(source, destination, *SEGMENTS)
        assert_bits(result, reference(source, destination, *SEGMENTS))
    empty = jax.vmap(lambda x: copy(source, x, *SEGMENTS))(np.zeros((0, 10, 3), np.float32))
    assert empty.shape == (0, 10, 3)


def test_a_partly_traced_list_keeps_its_wide_numbers_out_of_range():
    run = jax.jit(lambda i: so.sequence_slice([1, 2], [0, 0], [1, 1], [i, 2**32 + 1], [0, 1]))
    assert run(0).tolist() == [1, 0]


def test_a_weakly_typed_destination_is_donated():
    destination = jnp.full(4, 2.0)
    assert so.sequence_slice_inplace([1.0], destination, 1, 0, 1).tolist() == [2, 1, 2, 2]
    assert destination.is_deleted()


def test_lists_scalars_and_no_segments():
    assert so.sequence_slice([1, 2, 3], [0.0, 0.0, 0.0], 2, 1, 0).tolist() == [2.0, 3.0, 0.0]
    assert so.sequence_slice([1], [7, 8], [], [], []).tolist() == [7, 8]
    assert so.sequence_slice([1], [7, 8], [], [], [], zero_unused=True).tolist() == [0, 0]
    assert jax.jit(lambda i: so.sequence_slice([1, 2], [0, 0], [1, 1], [0, 1], [i, 1 - i]))(
        1
    ).tolist() == [2, 1]


def test_one_compilation_serves_all_lengths():
    chex.clear_trace_counter()
    copy = jax.jit(chex.assert_max_traces(so.sequence_slice, 1))
    source = normal(8, 2)
    for n in range(9):
        assert_bits(copy(source, -source, n, 0, 0), reference(source, -source, n, 0, 0))


@pytest.mark.parametrize("vectors", [SEGMENTS, ([], [], [])], ids=["some", "none"])
def test_only_the_inplace_form_consumes(vectors):
    source, destination = normal(9, 2), normal(10, 2, seed=1) + 0
    expected, where = reference(source, destination, *vectors), pointers(destination)
    copy = so.sequence_slice(source, destination, *vectors)
    assert pointers(copy) != where
    result = so.sequence_slice_inplace(source, destination, *vectors)
    assert pointers(result) == where and destination.is_deleted() and not source.is_deleted()
    assert_bits(copy, expected)
    assert_bits(result, expected)


def test_inplace_within_one_array_reads_the_old_rows():
    x = jnp.arange(6.0)
    assert so.sequence_slice_inplace(x, x, 4, 0, 2).tolist() == [0, 1, 0, 1, 2, 3]
    shift = jax.jit(lambda x: so.sequence_slice(x, x, 4, 0, 2), donate_argnums=0)
    assert shift(jnp.arange(6.0)).tolist() == [0, 1, 0, 1, 2, 3]


def test_inplace_leaves_numpy_memory_alone():
    destination = np.zeros(4096, np.float32)
    assert so.sequence_slice_inplace(np.ones(9, np.float32), destination, 9, 0, 0).sum() == 9
    assert not destination.any()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_inplace_consumes_nothing_under_a_transformation(transform):
    destination = jnp.zeros(3)

    def total(x):
        constant = so.sequence_slice_inplace(jnp.ones(1), destination, 1, 0, 0)
        return (constant + so.sequence_slice_inplace(x.reshape(1), destination, 1, 0, 0)).sum()

    transform(total)(jnp.ones(1))
    assert destination.tolist() == [0, 0, 0]


CONTROL = {
    "scan": lambda f, x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "cond": lambda f, x: lax.cond(x.sum() < np.inf, f, jnp.negative, x),
    "while_loop": lambda f, x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x)
    )[1],
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "disable_jit": lambda f, x: jax.disable_jit()(f)(x),
}


@pytest.mark.parametrize("control", CONTROL)
@pytest.mark.sweep(5)
def test_control_flow(copy, control):
    source, destination = normal(9, 2), normal(10, 2, seed=1)
    result = CONTROL[control](
        lambda x: copy(source, x, *SEGMENTS),
        destination,
    )
    assert_bits(result, reference(source, destination, *SEGMENTS))


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0, 0), (None, 0, 0, 0, 0), (1, None, None, None, None), (None, None, 1, None, 0)],
)
@pytest.mark.sweep(4)
def test_vmap_keeps_each_segment_in_its_own_element(copy, axes):
    batch = [
        normal(3, 9, 16),
        normal(3, 10, 16, seed=1),
        np.array([[2, 50], [0, 3], [-1, 9]]),
        np.array([[8, 3], [0, 0], [1, -2]]),
        np.array([[0, 7], [4, 9], [0, 1]]),
    ]
    args = [x[0] if a is None else jnp.moveaxis(x, 0, a) for x, a in zip(batch, axes, strict=True)]
    each = jax.vmap(traced(copy), axes)
    for i, result in enumerate(each(*args)):
        element = [x[0 if a is None else i] for x, a in zip(batch, axes, strict=True)]
        assert_bits(result, reference(*element))
    assert str(jax.make_jaxpr(each)(*args)).count("ragged_copy") == 1


def test_nested_vmap(copy):
    source, destination, n = normal(2, 5, 3), normal(4, 6, 3, seed=1), np.arange(8).reshape(2, 4)
    inner = jax.vmap(traced(copy), (None, 0, 0, None, None))
    result = jax.vmap(inner, (0, None, 0, None, None))(source, destination, n, 1, 2)
    for i, j in np.ndindex(2, 4):
        assert_bits(result[i, j], reference(source[i], destination[j], n[i, j], 1, 2))


@pytest.mark.slow
def test_an_array_past_two_to_the_31_elements(implementation):
    on_cpu = jnp.zeros(()).device.platform == "cpu"
    if on_cpu and implementation in PALLAS:
        pytest.skip("too large for an interpreter")
    dtype, rows = "int8" if on_cpu else "int32", 2**21 + 32
    source, buffer = noise((32, 1024), dtype), jnp.zeros((rows, 1024), dtype)
    copy = functools.partial(so.sequence_slice_inplace, implementation=implementation)
    buffer = copy(source, buffer, [7, 25], [0, 7], [2**21 - 3, rows - 25])
    back = copy(buffer, jnp.zeros_like(source), [7, 25], [2**21 - 3, rows - 25], [0, 7])
    assert_bits(back, source)
    assert_bits(buffer[-25:], source[7:])
    assert not buffer[:32].any()

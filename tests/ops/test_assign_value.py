import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_bits, noise, pointers
from hypothesis import given
from hypothesis import strategies as st

import stateops as so


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.5, 2], np.float32),
        (np.array([1.5, 2]), np.float32),
        ([1, True], np.int32),
        (np.array([1, 2], np.int8), np.int32),
        ([True, False], np.bool_),
        ([1j, 2], np.complex64),
    ],
)
def test_default_dtypes(x64, values, dtype):
    result = so.assign_value((2, 1), values)
    assert_bits(result, np.array(values, dtype).reshape(2, 1))
    assert not result.weak_type


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_exact_and_counted(dtype):
    values = noise((24,), dtype)
    assert_bits(so.assign_value((2, 3, 4), values, dtype), values.reshape(2, 3, 4))
    assert_bits(so.assign_value(2, [1, 0], dtype), np.array([1, 0]).astype(dtype))
    with pytest.raises(ValueError, match="needs 6 values; got 1"):
        so.assign_value((2, 3), [1], dtype)


@given(st.integers(-(2**65), 2**65), st.sampled_from(["int8", "uint32", "int64", "uint64"]))
def test_an_integer_is_exact_or_refused(x64, value, dtype):
    info = np.iinfo(jax.dtypes.canonicalize_dtype(dtype))
    for number in (value, info.max, info.min, info.max + 1, info.min - 1):
        if info.min <= number <= info.max:
            assert so.assign_value(2, [number, 1.0], dtype).tolist() == [number, 1]
        else:
            with pytest.raises(ValueError, match=f"value {number}, which"):
                so.assign_value(2, [number, 1.0], dtype)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((1, [0.5], np.int32), ValueError, "0.5, which int32 can't hold"),
        ((1, [np.nan], np.int32), ValueError, "nan"),
        ((1, np.array([2.0**31]), np.int32), ValueError, "2147483648"),
        ((1, [2**31]), ValueError, "2147483648"),
        ((1, [1e300], np.float64), ValueError, "jax_enable_x64"),
        ((1, [10**400], np.float32), ValueError, "can't hold"),
        ((1, [1j], np.float32), TypeError, "complex"),
        ((1, ["1"]), TypeError, "values must be"),
        (((-1, 2), [1, 2]), ValueError, "negative"),
        (((1.0, 2), [1, 2]), TypeError, "shape must be integers"),
        (((1, 2), [[1, 2]]), ValueError, "flat"),
    ],
)
def test_refusals(args, error, message):
    with pytest.raises(error, match=message):
        so.assign_value(*args)


def test_scalars_and_empty_arrays():
    assert_bits(so.assign_value((), [2.5]), np.float32(2.5))
    assert_bits(so.assign_value((0, 3), []), np.zeros((0, 3), np.float32))


def test_each_call_gives_a_buffer_that_donation_reuses():
    values = np.arange(4096, dtype=np.float32)
    first, second = so.assign_value(4096, values), so.assign_value(4096, values)
    where = pointers(first)
    assert pointers(jax.jit(jnp.negative, donate_argnums=0)(first)) == where
    assert_bits(second, np.arange(4096, dtype=np.float32))
    assert_bits(values, second)


def test_under_transformations():
    assert jax.jit(lambda x: x + so.assign_value((1, 2), [1, 2]))(1).tolist() == [[2, 3]]
    columns = jax.vmap(lambda x: so.assign_value((2, 1), [x, 7.0]))(jnp.arange(2.0))
    assert columns.tolist() == [[[0], [7]], [[1], [7]]]
    with pytest.raises(TypeError, match="traced float32"):
        jax.jit(lambda x: so.assign_value(1, x, np.int32))(jnp.ones(1))

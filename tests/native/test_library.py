"""Loading the native library, life without it, and its handlers' own checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import needs_native
from helpers import assert_bits, noise, reference
from hypothesis import given
from strategies import segments

import stateops as so
from stateops._cli import check as command
from stateops._native import library


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["missing", "corrupt", pytest.param("refused", marks=needs_native)])
def remedy(request, library_at, tmp_path, monkeypatch):
    """Takes the library away, and gives what the user should then be told."""

    def refuse(*args):
        raise jax.errors.JaxRuntimeError("the FFI version is too old")

    path = tmp_path / "libstateops.so"
    if request.param == "corrupt":
        path.write_text("not a library")
    if request.param == "refused":
        path = library.PATH
        monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    library_at(path)
    return "install a C++17 compiler" if request.param == "missing" else "--no-build-isolation"


def test_without_it_the_copy_works_and_says_what_is_missing(remedy):
    # Shapes that no other test uses, since JAX caches the lowering with its choice.
    source, destination = noise((301, 67), "float32"), noise((401, 67), "float32", 1)
    vectors = [200, 7], [1, 0], [0, 390]
    choice = so.which_implementation(source, destination, vectors[0])
    assert choice.name == "slices" and remedy in choice.reason
    result = so.sequence_slice(source, destination, *vectors)
    assert_bits(result, reference(source, destination, *vectors))
    assert remedy in dict(command._checks())['sequence_slice "native"']()
    with pytest.raises(ValueError, match='implementation="native": the native library'):
        so.sequence_slice(source, destination, *vectors, implementation="native")


def handler(target, *operands, result=None, width=4):
    """Calls a handler directly. Without a `result`, it updates its last operand."""
    assert library.load() is None
    like, aliases = (operands[-1], {len(operands) - 1: 0}) if result is None else (result, None)
    like = jax.ShapeDtypeStruct(like.shape, like.dtype)
    call = jax.ffi.ffi_call(f"stateops_ragged_{target}", like, input_output_aliases=aliases)
    return np.array(call(*map(jnp.asarray, operands), width=np.int64(width)))


@needs_native
@pytest.mark.parametrize("dtype", ["float32", "int4"])
@given(vectors=segments((50, 70), np.int32))
def test_a_handler_clips_raw_segments(dtype, vectors):
    source, destination = noise((50, 4), jnp.dtype(dtype)), noise((70, 4), jnp.dtype(dtype), 1)
    for target, rows in {"copy": source, "zero": np.zeros_like(source)}.items():
        result = handler(target, *vectors, source, destination)
        assert_bits(result, reference(rows, destination, *vectors))


ONE, ROWS, NO_VALUES = np.ones(1, np.int32), np.ones((8, 4), np.float32), np.ones(0, np.float32)
INT4 = ROWS.astype(jnp.int4)


@needs_native
@pytest.mark.parametrize(
    ("target", "operands", "options", "message"),
    [
        ("copy", (np.ones(9, np.int32), ONE, ONE, ROWS, ROWS), {}, "differ in length"),
        ("copy", (ONE, ONE, ONE, ROWS, ROWS), {"width": 0}, "given width"),
        ("copy", (ONE, ONE, ONE, ROWS, ROWS), {"width": 5}, "given width"),
        ("zero", (ONE, ONE, ONE, ROWS, ROWS), {"width": 2**62}, "given width"),
        ("copy", (ONE, ONE, ONE, ROWS, INT4), {}, "dtypes differ"),
        ("copy", (ONE, ONE, ONE, INT4, INT4), {"width": 1}, "whole bytes"),
        ("copy", (ONE, ONE, ONE, ROWS, ROWS), {"result": ROWS}, "isn't aliased"),
        ("sum", (ONE, ONE, ONE, ROWS, NO_VALUES), {"result": INT4}, "no sum"),
        ("sum", (ONE, ONE, ONE, INT4, NO_VALUES), {"result": ROWS}, "no sum"),
    ],
)
def test_a_handler_refuses_operands_that_do_not_fit(target, operands, options, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        handler(target, *operands, **options)

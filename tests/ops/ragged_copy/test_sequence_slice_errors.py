"""What `sequence_slice` refuses, and how it reports bad segments in each mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import stateops as so

GOOD = {
    "source": np.ones((4, 2), np.float32),
    "n": [1, 1],
    "source_offset": [0, 1],
    "destination_offset": [0, 1],
}
BAD_SEGMENTS = [
    (([1, 4], [0, 1], [0, 1]), r"segment 1 \(n=4, source_offset=1, .* source has 4 rows"),
    (([1, 2], [0, 1], [0, 4]), r"segment 1 .*destination_offset=4.* the destination 5"),
    (([-1, 1], [0, 1], [0, 1]), r"segment 0 \(n=-1"),
    (([1, 1], [0, -1], [0, 1]), "segment 1 .*source_offset=-1"),
    (([1, 0, 3], [0, 0, 0], [3, 2, 1]), "segments 2 and 0 overlap: .* row 3"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"source": np.ones((4, 3), np.float32)}, ValueError, r"float32\[4, 3\].*same number"),
        ({"source": 1.0}, ValueError, "axis of rows"),
        ({"source": np.ones((4, 2), np.int32)}, TypeError, "source is int32.*astype"),
        ({"source": [[1.0, 2.0], [3.0]]}, ValueError, "source has rows of different lengths"),
        ({"source": "rows"}, TypeError, "source must be an array"),
        ({"n": [1.0, 1.0]}, TypeError, "n must hold integers"),
        ({"n": jnp.array([True, True])}, TypeError, "n must hold integers"),
        ({"source_offset": [[0, 1]]}, ValueError, "source_offset must be a vector"),
        ({"n": 1}, ValueError, "1 in n, 2 in source_offset"),
        ({"n": [1, 2**32 + 1]}, IndexError, "n=4294967297"),
        ({"mode": "clip"}, ValueError, "mode must be"),
        ({"implementation": "fast"}, ValueError, "implementation must be.*slices"),
    ],
)
def test_a_refused_call_leaves_the_destination(change, error, message):
    destination = jnp.zeros((5, 2))
    with pytest.raises(error, match=message):
        so.sequence_slice_inplace(destination=destination, **GOOD | change)
    assert not destination.any()


def copy(*vectors, **options):
    return so.sequence_slice(jnp.ones((4, 2)), jnp.zeros((5, 2)), *vectors, **options)


@pytest.mark.parametrize(("vectors", "message"), BAD_SEGMENTS)
@pytest.mark.parametrize("mode", [None, "raise"])
def test_known_segments_raise_also_while_tracing(vectors, message, mode):
    with pytest.raises(IndexError, match=message):
        copy(*map(jnp.array, vectors), mode=mode)
    with pytest.raises(IndexError, match=message):
        jax.eval_shape(lambda: copy(*vectors, mode=mode))


@pytest.mark.parametrize(("vectors", "message"), BAD_SEGMENTS)
def test_traced_segments(vectors, message):
    vectors = [np.array(v) for v in vectors]
    error, _ = checkify.checkify(jax.jit(copy))(*vectors)
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        error.throw()
    error, _ = checkify.checkify(functools.partial(copy, mode="drop"))(*vectors)
    assert error.get() is None
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.jit(functools.partial(copy, mode="raise"))(*vectors).block_until_ready()


def scanned(n):
    return jax.lax.scan(lambda _, n: (None, copy(n, 0, 0)), None, n)[1]


def gradient(n):
    return jax.grad(lambda x: so.sequence_slice(x, jnp.zeros(5), n[1], 0, 0).sum())(jnp.ones(4))


@pytest.mark.parametrize("errors", [checkify.user_checks, checkify.index_checks])
@pytest.mark.parametrize("fun", [scanned, gradient, jax.vmap(lambda n: copy(n, 0, 0))])
def test_checkify_sees_through_transformations(fun, errors):
    checked = jax.jit(checkify.checkify(fun, errors))
    assert checked(jnp.array([4, 0]))[0].get() is None
    assert "n=9" in checked(jnp.array([4, 9]))[0].get()


def test_raise_mode_under_vmap_and_grad():
    def total(x, n):
        return so.sequence_slice(x, jnp.zeros(5), n, 0, 0, mode="raise").sum()

    each = jax.jit(jax.vmap(jax.grad(total), (None, 0)))
    assert each(jnp.ones(3), jnp.array([1, 3])).tolist() == [[1, 0, 0], [1, 1, 1]]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="n=4"):
        each(jnp.ones(3), jnp.array([1, 4])).block_until_ready()


def test_the_default_mode_adds_no_effect_that_would_slow_dispatch():
    assert not jax.make_jaxpr(copy)(1, 0, 0).effects


def test_a_deleted_destination_is_named():
    destination = jnp.zeros((5, 2))
    so.sequence_slice_inplace(destination=destination, **GOOD)
    with pytest.raises(RuntimeError, match="destination has been deleted"):
        so.sequence_slice(destination=destination, **GOOD)


@pytest.mark.parametrize(
    ("platform", "message"), [("tpu", "doesn't run on tpu"), ("cpu", "can't be exported.*slices")]
)
def test_the_callback_says_why_it_cannot_serve(platform, message):
    fun = jax.jit(functools.partial(copy, implementation="callback"))
    with pytest.raises(ValueError, match=message):
        jax.export.export(fun, platforms=[platform])(1, 0, 0)


def test_rows_that_are_not_whole_bytes_avoid_the_callback():
    source, destination = jnp.ones((2, 3), jnp.int4), jnp.zeros((40_000, 3), jnp.int4)
    with pytest.raises(ValueError, match="whole bytes"):
        so.sequence_slice(source, destination, 1, 0, 1, implementation="callback")
    result = np.array(so.sequence_slice(source, destination, 1, 0, 1), int)
    assert result[1].sum() == result.sum() == 3

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import moves
from helpers import assert_bits, normal, reference, reference_vjp

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Source rows 1 and 2 are read more than once, and the last segment overruns both arrays.
SHARED = np.array([3, 2, 0, 1, 9]), np.array([0, 1, 2, 2, 4]), np.array([0, 4, 1, 3, 7])


def copier(copy=so.sequence_slice, **options):
    return lambda source, destination: copy(source, destination, *SHARED, mode="drop", **options)


@pytest.mark.parametrize("zero_unused", [False, True])
@pytest.mark.sweep(2)
def test_against_finite_differences(implementation, copy, zero_unused):
    exact = moves(implementation, np.dtype("float64"))
    step, tolerance = (1e-5, 1e-7) if exact else (1e-2, 5e-3)
    with jax.enable_x64(exact):
        weights, direction = normal(9, 4, seed=2), normal(60, seed=3)

        def value(x):
            result = copier(copy, zero_unused=zero_unused)(
                x[:24].reshape(6, 2, 2), x[24:].reshape(9, 4)
            )
            return (weights * jnp.sin(result)).sum()

        @jax.jit
        def derivatives(x):
            with so.forward_mode():
                _, slope = jax.jvp(value, (x,), (direction,))
            gradient, pull = jax.vjp(jax.grad(value), x)
            return value(x), slope, gradient, pull(direction)[0]

        x = np.array(normal(60))

        def difference(which, towards):
            ends = [np.array(derivatives(x + sign * step * towards)[which]) for sign in (1, -1)]
            return (ends[0] - ends[1]) / (2 * step)

        _, slope, gradient, curvature = derivatives(x)
        expected = np.array([difference(0, unit) for unit in np.eye(60, dtype=x.dtype)])
        np.testing.assert_allclose(gradient, expected, atol=tolerance)
        np.testing.assert_allclose(slope, expected @ direction, atol=tolerance)
        np.testing.assert_allclose(curvature, difference(2, direction), atol=tolerance)


@pytest.mark.parametrize("width", [2, 160])
@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "complex64", "float8_e4m3fn", "float4_e2m1fn"]
)
@pytest.mark.sweep(8)
def test_against_numpy(implementation, copy, dtype, width):
    if not moves(implementation, jnp.dtype(dtype)):
        pytest.skip("refused, as the test of every dtype shows")
    source, destination = jnp.ones((6, width), dtype), jnp.full((9, width), 3, dtype)
    cotangent = (jnp.arange(9 * width).reshape(9, width) % 2).astype(dtype)
    pull = jax.jit(lambda x: jax.vjp(copier(copy), source, destination)[1](x))
    expected = reference_vjp(source, cotangent, *SHARED)
    for actual, wanted in zip(pull(cotangent), expected, strict=True):
        assert_bits(actual, wanted)


def test_narrow_floats_are_summed_in_float32(copy):
    def total(x):
        segments = np.ones(1024, int), np.zeros(1024, int), np.arange(1024)
        return copy(x, jnp.zeros(1024, x.dtype), *segments).sum()

    assert jax.jit(jax.grad(total))(jnp.ones(1, jnp.bfloat16)).tolist() == [1024]


def plain(source, destination):
    """The same copy as a constant gather, which JAX differentiates by itself."""
    index = reference(np.arange(6), 6 + np.arange(9), *SHARED)
    return jnp.concatenate([source, destination])[index]


def scanned(loss):
    def total(source, destination):
        body = jax.checkpoint(lambda c, x: (c * loss(source * x, destination), None))
        return jax.lax.scan(body, 1.0, jnp.array([0.5, 1.0]))[0]

    return jax.grad(total, (0, 1))


def over_destinations(loss):
    def total(source, destination):
        return jax.vmap(loss, (None, 0))(source, jnp.stack([destination, -destination])).prod()

    return jax.grad(total, (0, 1))


TRANSFORMS = {
    "hessian": lambda loss: jax.hessian(loss, (0, 1)),
    "hessian of jit": lambda loss: jax.hessian(jax.jit(loss)),
    "jacrev twice": lambda loss: jax.jacrev(jax.jacrev(loss, 1), 0),
    "scan of remat": scanned,
    "grad of vmap with a shared source": over_destinations,
    "destination alone": lambda loss: jax.grad(loss, 1),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sweep(2)
def test_transformations_compose(copy, transform):
    args = normal(6), normal(9, seed=1)
    actual, expected = (
        jax.jit(TRANSFORMS[transform](lambda *xs, f=f: jnp.sin(f(*xs).cumsum()).sum()))(*args)
        for f in (copier(copy), plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), actual, expected)


@pytest.mark.slow
def test_an_eager_hessian():
    args = normal(6), normal(9, seed=1)
    actual, expected = (
        jax.hessian(lambda *xs, f=f: (f(*xs) ** 3).sum())(*args) for f in (copier(), plain)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_forward_mode_ends_with_its_context():
    args, copy = (normal(6), normal(9)), jax.jit(copier())
    for _ in range(2):
        with pytest.raises(TypeError, match="custom_vjp"):
            jax.jacfwd(copy)(*args)
        with so.forward_mode():
            np.testing.assert_array_equal(jax.jacfwd(copy)(*args), jax.jacfwd(plain)(*args))


def test_integer_rows_beside_a_gradient():
    def total(x):
        tokens = copier()(x.astype(int), jnp.zeros(9, int))
        return tokens.sum() * x.sum()

    assert jax.grad(total)(jnp.ones(6)).tolist() == [8] * 6
    _, pull = jax.vjp(copier(), jnp.ones(6, int), jnp.ones(9, int))
    assert pull(np.zeros(9, jax.dtypes.float0))[0].dtype == jax.dtypes.float0


def test_the_transpose_of_an_integer_copy_clears_the_written_rows(portable):
    source, destination = jnp.ones(6, int), jnp.arange(9)
    with so.forward_mode():
        pull = jax.linear_transpose(copier(implementation=portable), source, destination)
        assert_bits(pull(destination)[1], reference_vjp(source, destination, *SHARED)[1])

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_bits, mesh_of, noise, normal, pointers
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODES = ["fwd", "fwd_bwd", "fwd_bwd_reverse"]
COLUMNS = Layout((1, 0))


def shardings(explicit=False):
    mesh = mesh_of((2, 2), ("x", "y"), explicit)
    return [NamedSharding(mesh, spec) for spec in (P("x"), P(None, "y"), P("y", "x"))]


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["sharding", "spec", "format", "reference"])
def test_each_kind_of_target(explicit, wrap, kind):
    own, target, _ = shardings(explicit)
    x = jax.device_put(normal(4, 4), own)
    to = {
        "sharding": target,
        "spec": target.spec,
        "format": Format(COLUMNS, target),
        "reference": jax.device_put(np.zeros((4, 4), int), target),
    }[kind]
    result = wrap(lambda x: so.tensor_remap(x, to))(x)
    assert result.sharding.is_equivalent_to(target, 2)
    assert_bits(result, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_bit_exact(dtype, wrap):
    own, target, _ = shardings()
    values = noise((32, 32), dtype)
    if dtype == jnp.float8_e5m2 and wrap is jax.jit:
        values[np.isnan(values)] = 0  # XLA may slice a shard as float16, which merges NaN payloads
    assert_bits(wrap(lambda x: so.tensor_remap(x, target))(jax.device_put(values, own)), values)


def test_layouts():
    x = normal(4, 6)
    result = so.tensor_remap(x, COLUMNS)
    assert result.format.layout.major_to_minor == (1, 0)
    assert so.tensor_remap(x, result).format == result.format
    assert (
        "f32[4,6]{0,1}"
        in jax.jit(lambda x: so.tensor_remap(x, COLUMNS).sum(0)).lower(x).compile().as_text()
    )
    assert_bits(result, x)


@pytest.mark.parametrize("to", [None, NamedSharding(mesh_of(), P()), np.zeros(4)], ids=type)
def test_the_result_is_fresh(to):
    x = jnp.arange(4.0)
    assert pointers(x)[0] not in pointers(so.tensor_remap(x, to))


@pytest.mark.parametrize("remap", MODES)
def test_the_mode_places_the_cotangent(remap):
    own, target, arriving = shardings()
    x, reference = jax.device_put(normal(4, 4), own), jax.device_put(normal(4, 4), target)
    cotangent = jax.device_put(normal(4, 4, seed=1), arriving)
    result, pull = jax.vjp(lambda *xs: so.tensor_remap(*xs, remap=remap), x, reference)
    for_x, for_reference = pull(cotangent)
    assert result.sharding == target
    assert for_x.sharding == dict(zip(MODES, (arriving, target, own), strict=True))[remap]
    assert_bits(for_x, cotangent)
    assert not for_reference.any()


@pytest.mark.parametrize("remap", MODES)
def test_the_mode_sets_the_layout_of_the_cotangent(remap):
    own, target, arriving = (1, 0, 2), (2, 1, 0), (0, 2, 1)
    x, cotangent = (so.tensor_remap(normal(2, 3, 4), Layout(order)) for order in (own, arriving))
    (gradient,) = jax.vjp(lambda x: so.tensor_remap(x, Layout(target), remap=remap), x)[1](
        cotangent
    )
    expected = dict(zip(MODES, (arriving, target, own), strict=True))[remap]
    assert gradient.format.layout.major_to_minor == expected


@pytest.mark.parametrize("remap", MODES)
def test_the_modes_under_jit_on_automatic_axes(remap):
    own, target, arriving = shardings()

    def move(x):
        if remap != "fwd_bwd_reverse":
            return so.tensor_remap(x, target, remap=remap)
        # The explicit form, since a trace can't see where `x` is.
        return so.tensor_remap(so.tensor_remap(x, own, remap="fwd_bwd"), target, remap="fwd")

    x, cotangent = jax.device_put(normal(4, 4), own), jax.device_put(normal(4, 4), arriving)
    gradient = jax.jit(lambda x, cotangent: jax.vjp(move, x)[1](cotangent)[0])(x, cotangent)
    expected = dict(zip(MODES, (arriving, target, own), strict=True))[remap]
    assert gradient.sharding.is_equivalent_to(expected, 2)


@pytest.mark.parametrize("remap", MODES)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_on_explicit_axes_the_cotangent_has_the_type_of_x(remap, wrap):
    own, target, _ = shardings(explicit=True)
    x, reference = jax.device_put(normal(4, 4), own), jax.device_put(normal(4, 4), target)
    with jax.set_mesh(own.mesh):
        gradient = wrap(jax.grad(lambda *xs: (so.tensor_remap(*xs, remap=remap) ** 2).sum()))(
            x, reference
        )
    assert gradient.sharding.is_equivalent_to(own, 2)
    np.testing.assert_allclose(gradient, 2 * np.array(x))


@pytest.mark.parametrize("remap", MODES)
@pytest.mark.parametrize("to", [None, COLUMNS, shardings()[0]], ids=type)
@pytest.mark.sweep(1)
def test_transformations(remap, to):
    def fun(x):
        return jnp.sin(so.tensor_remap(x, to, remap=remap))

    x = normal(2, 2)
    check_grads(fun, (x,), order=2, modes=["rev"])
    hessian = jax.hessian(lambda x: fun(x).sum())(x)
    np.testing.assert_allclose(hessian.reshape(4, 4), np.diag(-np.sin(x).ravel()), atol=1e-6)
    with so.forward_mode():
        check_grads(fun, (x,), order=1, modes=["fwd"])
    batch = normal(3, 2, 2)
    scanned = jax.lax.map(jax.checkpoint(fun), batch)
    for result in (jax.vmap(fun)(batch), scanned):
        np.testing.assert_allclose(result, np.sin(batch), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"remap": "bwd"}, ValueError, "remap must be one of"),
        ({"to": "gpu"}, TypeError, "to must be a reference array"),
        ({"to": jnp.zeros(3)}, ValueError, r"to has shape \(3,\).*\(3, 2\)"),
        ({"to": Layout((0,))}, ValueError, "the 2 axes"),
        ({"to": P("x")}, ValueError, "needs a mesh"),
        ({"to": shardings()[0]}, ValueError, r"can't shard x of shape \(3, 2\)"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        so.tensor_remap(jnp.zeros((3, 2)), **options)


LAYOUT_MAKERS = {
    "eager": lambda x: so.tensor_remap(x, COLUMNS),
    "jit": jax.jit(lambda x: so.tensor_remap(x, COLUMNS)),
    "jit of vjp": jax.jit(
        lambda x: jax.vjp(lambda x: so.tensor_remap(x, COLUMNS, remap="fwd_bwd"), x)[1](x)[0]
    ),
    "copy": lambda x: so.tensor_remap(so.tensor_remap(x, COLUMNS)),
    "assign to": lambda x: so.assign(so.tensor_remap(-x, COLUMNS), x),
    "assign from": lambda x: so.assign(-x, so.tensor_remap(x, COLUMNS)),
    "other device": lambda x: so.tensor_remap(
        so.tensor_remap(x, COLUMNS), jax.device_put(x, jax.devices("cpu")[1])
    ),
    "other sharding": lambda x: so.tensor_remap(
        so.tensor_remap(x, COLUMNS), jax.device_put(x, jax.devices("cpu")[1]).sharding
    ),
    "mesh": lambda x: so.tensor_remap(so.tensor_remap(x, COLUMNS), NamedSharding(mesh_of(), P())),
    "step": lambda x: so.jit(lambda s: (s, None))([so.tensor_remap(x, COLUMNS)] * 2)[0][1],
}


@pytest.mark.parametrize("maker", LAYOUT_MAKERS)
def test_a_function_compiled_for_row_major_arrays_does_not_misread_the_result(maker):
    x, negate = normal(4, 4), jax.jit(lambda x: -x)
    result = LAYOUT_MAKERS[maker](x)
    negate(jax.device_put(np.array(x), result.sharding if result.committed else None))
    assert_bits(negate(result), -np.array(x))

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_bits, mesh_of, noise, normal, pointers
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

FORMS = pytest.mark.parametrize("assign", [so.assign, so.assign_inplace])


@pytest.mark.parametrize("assign", [so.assign, so.assign_inplace, jax.jit(so.assign)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bit_exact(assign, dtype):
    rhs = noise((16, 16), dtype)
    assert_bits(assign(jnp.zeros((16, 16), dtype), rhs), rhs)


@FORMS
def test_pytrees_lists_numbers_and_keys(assign):
    lhs = {"a": jnp.zeros(2, jnp.bfloat16), "b": (jnp.int8(0), 0.0), "c": [0, 0], "d": None}
    rhs = {"a": [1, 2.5], "b": (-3, jnp.asarray(2)), "c": np.array([4, 5]), "d": None}
    result = assign(lhs | {"key": jax.random.key(0)}, rhs | {"key": jax.random.key(1)})
    assert result.pop("key") == jax.random.key(1)
    expected = {
        "a": jnp.array([1, 2.5], jnp.bfloat16),
        "b": (jnp.int8(-3), jnp.float32(2)),
        "c": jnp.array([4, 5]),
        "d": None,
    }
    chex.assert_trees_all_equal(result, expected, strict=True)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(result))


@FORMS
@pytest.mark.parametrize(
    ("rhs", "error", "message"),
    [
        (
            {"a": [1, 2], "b": jnp.ones(3, jnp.int8)},
            ValueError,
            r"rhs\['b'\] is int8\[3\].*int8\[\]",
        ),
        ({"a": 1, "b": 1}, ValueError, r"rhs\['a'\].*broadcast"),
        ({"a": [1, 2], "b": jnp.int32(1)}, TypeError, r"rhs\['b'\] is int32"),
        ({"a": [1, 2], "b": np.int16(1)}, TypeError, r"rhs\['b'\] is int16"),
        ({"a": [1, 2], "b": 1.5}, TypeError, r"rhs\['b'\] is float32"),
        ({"a": [1, 2], "b": 300}, ValueError, r"rhs\['b'\] has the value 300"),
        ({"a": [1, 2], "b": jnp.asarray(300)}, ValueError, r"rhs\['b'\] has the value 300"),
        ({"a": np.array([1, 2**40]), "b": 1}, ValueError, "jax_enable_x64"),
        ({"a": [1, 2]}, ValueError, r"structure.*lhs\['b'\]"),
        ({"a": [1, 2], "b": {"c": 1}}, ValueError, r"structure.*rhs\['b'\]\['c'\]"),
        ({"a": [1, 2], "b": "one"}, TypeError, r"rhs\['b'\] must be an array"),
    ],
)
def test_refusals_name_the_leaf_and_consume_nothing(assign, rhs, error, message):
    lhs = {"a": jnp.zeros(2, jnp.int32), "b": jnp.zeros((), jnp.int8)}
    with pytest.raises(error, match=message):
        assign(lhs, rhs)
    assert not any(leaf.is_deleted() for leaf in lhs.values())


def test_wide_integers_with_x64():
    with jax.enable_x64():
        assert so.assign(np.zeros(2, np.int64), [2**62 + 1, -1]).tolist() == [2**62 + 1, -1]


def test_the_result_is_fresh_and_inplace_refills():
    lhs, rhs = jnp.zeros(4), jnp.ones(4)
    where = pointers(lhs)
    assert pointers(so.assign(lhs, rhs)) not in (where, pointers(rhs))
    assert pointers(so.assign_inplace(lhs, rhs)) == where
    assert lhs.is_deleted() and rhs.tolist() == [1] * 4


def test_inplace_with_shared_buffers():
    a, b = jnp.zeros(4), jnp.ones(4)
    result = so.assign_inplace((a, b, a), (b, a, a))
    assert [x[0] for x in result] == [1, 0, 0]
    assert len({pointers(x)[0] for x in result}) == 3


def test_inplace_on_leaves_on_different_devices():
    lhs = [jax.device_put(jnp.zeros(2), device) for device in jax.devices("cpu")[1:3]]
    result = so.assign_inplace(lhs, [jnp.ones(2), jnp.ones(2)])
    assert [x.device for x in result] == jax.devices("cpu")[1:3]
    assert all(x.is_deleted() for x in lhs)


@FORMS
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P("x"), P()], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float8_e5m2", "bfloat16"])
def test_takes_the_placement_of_lhs(assign, explicit, spec, dtype):
    mesh, values = mesh_of(explicit=explicit), noise((16, 16), dtype)
    placed = Format(Layout((1, 0)), NamedSharding(mesh, spec))
    for rhs in (jnp.asarray(values), jax.device_put(values, NamedSharding(mesh, P(None, "x")))):
        lhs = jax.device_put(np.zeros((16, 16), dtype), placed)
        wanted = lhs.format
        result = assign(lhs, rhs)
        assert result.format == wanted and not {*pointers(result)} & {*pointers(rhs)}
        assert_bits(result, values)


def test_follows_explicit_sharding_under_jit():
    with jax.set_mesh(mesh_of(explicit=True)):
        lhs, rhs = jax.device_put(normal(4, 4), P("x")), jax.device_put(normal(4, 4), P(None, "x"))
        assert jax.jit(so.assign)(lhs, rhs).sharding.is_equivalent_to(lhs.sharding, 2)
        gradient = jax.jit(jax.grad(lambda rhs, lhs: so.assign(lhs, rhs).sum()))(rhs, lhs)
        assert gradient.sharding.is_equivalent_to(rhs.sharding, 2)


@FORMS
def test_gradient_ignores_a_nan_in_lhs(assign):
    lhs, rhs = jnp.array([np.nan, np.inf]), jnp.array([1.0, 2.0])
    gradients = jax.grad(lambda *xs: (assign(*xs) ** 2).sum(), (0, 1))(lhs, rhs)
    assert [g.tolist() for g in gradients] == [[0, 0], [2, 4]]
    assert not lhs.is_deleted()


@pytest.mark.sweep(1)
def test_higher_orders_and_forward_mode(x64):
    def fun(lhs, rhs):
        return jnp.sin(so.assign((lhs, 0), (rhs * lhs, 1))[0])

    args = normal(3), normal(3, seed=1)
    check_grads(fun, args, order=2, modes=["rev"])
    hessian = jax.hessian(lambda x: (so.assign(x, x) ** 2).sum())(args[0])
    np.testing.assert_array_equal(hessian, 2 * np.eye(3))
    with so.forward_mode():
        check_grads(fun, args, order=2, modes=["fwd"])


@FORMS
def test_under_control_flow_and_vmap(assign):
    def double(x):
        return assign(x, 2 * x)

    def run(x):
        x = lax.scan(lambda x, _: (double(x), None), x, length=2)[0]
        x = lax.cond(x > 4, jax.checkpoint(double), lambda x: assign(x, 1), x)
        return lax.while_loop(lambda x: x < 10, double, x)

    assert jax.vmap(run)(jnp.array([1.0, 3.0])).tolist() == [16, 24]


@pytest.mark.parametrize("spec", [P("x"), P()])
def test_narrow_floats_move_between_memories(spec):
    values, rows = noise((8, 4), "bfloat16"), NamedSharding(mesh_of(), P("x"))
    host = NamedSharding(mesh_of(), spec, memory_kind="pinned_host")
    there = so.tensor_remap(jax.device_put(values, rows), host)
    back = so.assign(jnp.zeros_like(values, device=rows), there)
    assert (there.sharding, back.sharding) == (host, rows)
    assert_bits(back, values)

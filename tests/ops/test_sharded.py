"""The operators on several simulated CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, normal, reference_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("explicit", [False, True])
def test_a_checked_gradient(explicit):
    mesh, segments = mesh_of(explicit=explicit), np.array([[5, 3], [0, 2], [2, 12]])
    source, cotangent = (jax.device_put(normal(r, 4), NamedSharding(mesh, P("x"))) for r in (8, 16))

    @jax.jit
    def pull(source, cotangent, *segments):
        copy = functools.partial(so.sequence_slice, mode="raise")
        return jax.vjp(lambda *xs: copy(*xs, *segments), source, cotangent)[1](cotangent)

    with jax.set_mesh(mesh):
        actual = pull(source, cotangent, *segments)
    for got, wanted in zip(actual, reference_vjp(source, cotangent, *segments), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("by", [jax.vmap, jax.shard_map])
def test_one_bad_shard_raises_on_every_device_and_leaves_none_waiting(explicit, by):
    mesh = mesh_of(explicit=explicit)

    def copy(x, n):
        return so.sequence_slice(x, x, n.ravel(), 0, 0, mode="raise")

    specs = {"mesh": mesh, "in_specs": P("x"), "out_specs": P("x")} if by is jax.shard_map else {}
    total = jax.jit(lambda *args: by(copy, **specs)(*args).sum())
    x, good, bad = jax.device_put(
        (jnp.ones((4, 1)), np.array([0, 1, 1, 0]), np.array([0, 1, 7, 0])),
        NamedSharding(mesh, P("x")),
    )
    assert total(x, good) == 4
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="n=7"):
        total(x, bad).block_until_ready()


@pytest.mark.parametrize("mode", [None, "raise"])
@pytest.mark.sweep(3)
def test_shard_map_with_a_replicated_source(copy, mode):
    @functools.partial(
        jax.shard_map, mesh=mesh_of(), in_specs=(P(), P("x"), P("x")), out_specs=P("x")
    )
    def run(source, destination, n):
        return copy(source, destination, n, 0, 0, mode=mode)

    args = jnp.arange(1.0, 4.0), jnp.zeros(12)
    result, pull = jax.vjp(jax.jit(lambda *xs: run(*xs, jnp.arange(4))), *args)
    assert result.tolist() == [0, 0, 0, 1, 0, 0, 1, 2, 0, 1, 2, 3]
    assert pull(jnp.ones(12))[0].tolist() == [3, 2, 1]


def test_the_other_operators_under_shard_map():
    @functools.partial(jax.shard_map, mesh=mesh_of(), in_specs=(P("x"), P()), out_specs=P("x"))
    def run(x, y):
        carry = jax.lax.scan(lambda x, _: (so.assign(x, y), None), x, length=1)[0]
        resources = so.assign_variable(so.Resources({0: y, 1: y}), jax.lax.axis_index("x") % 2, x)
        return so.tensor_remap(carry) + so.read_variable(resources, 1) + so.assign_value(1, [100.0])

    for fun in (run, jax.jit(run)):
        result, pull = jax.vjp(fun, jnp.arange(4.0), jnp.array([10.0]))
        assert result.tolist() == [120, 111, 120, 113]
        assert [g.tolist() for g in pull(jnp.ones(4))] == [[0, 1, 0, 1], [6]]


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("devices", [4, 8])
def test_a_step_of_every_operator_keeps_its_shardings_and_compiles_once(
    compiles, devices, explicit
):
    mesh = mesh_of((devices,), explicit=explicit)
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))

    def advance(weights, variables, x, to):
        new = so.tensor_remap(x * so.read_variable(variables, 0), to)
        ramp = so.assign_value((8,), list(range(8)))
        return so.assign(weights, new + ramp), so.assign_variable(variables, 0, x)

    def both(state, x, to=None):
        result, pull = jax.vjp(lambda state, x: advance(*state, x, to), state, x)
        return result, pull(result)

    weights, variable, x = (np.array(normal(8, 8, seed=seed)) for seed in range(3))
    expected = jax.jit(both)((weights, so.Resources({0: variable})), x)
    state = jax.device_put((weights, so.Resources({0: variable})), rows)
    x, step = jax.device_put(x, rows), so.jit(functools.partial(both, to=columns))
    with jax.set_mesh(mesh):
        actual = step(state, x)
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)
        state, seen = actual[0], len(compiles)
        for _ in range(100):
            state = jax.block_until_ready(step(state, x))[0]
    assert len(compiles) == seen
    assert all(leaf.sharding.is_equivalent_to(rows, 2) for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("explicit", [False, True])
def test_assign_moves_rhs_to_lhs_without_gathering_it(explicit):
    mesh = mesh_of(explicit=explicit)
    lhs, rhs = (
        jax.device_put(normal(8, 8, seed=len(spec)), NamedSharding(mesh, spec))
        for spec in (P("x"), P(None, "x"))
    )
    compiled = so.jit(lambda lhs, rhs: (so.assign(lhs, rhs), None)).lower(lhs, rhs).compile()
    assert "all-to-all" in compiled.as_text() and "all-gather" not in compiled.as_text()
    assert compiled.output_shardings[0].is_equivalent_to(lhs.sharding, 2)
    np.testing.assert_array_equal(compiled(lhs, rhs)[0], rhs)


def test_a_traced_id_on_explicit_axes():
    placed = jax.device_put(normal(2, 8), NamedSharding(mesh_of(explicit=True), P(None, "x")))
    first, second = placed

    @jax.jit
    def swap(variables, i):
        return so.assign_variable(variables, i, so.read_variable(variables, 1 - i))

    variables = swap(so.Resources({0: first, 1: second}), 0)
    np.testing.assert_array_equal(variables[0], second)
    assert variables[0].sharding == first.sharding

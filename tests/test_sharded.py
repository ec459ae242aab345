"""The operators on several simulated CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, mesh_of, noise, normal, reference, reference_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stateops as so

SEGMENTS = np.array([5, 3]), np.array([0, 2]), np.array([2, 12])


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sequence_slice_keeps_values_and_sharding(explicit, spec, dtype):
    sharding = NamedSharding(mesh_of(explicit=explicit), spec)
    source, destination = noise((8, 4), dtype), noise((16, 4), dtype, 1)
    for copy in (so.sequence_slice, jax.jit(so.sequence_slice), so.sequence_slice_inplace):
        result = copy(source, jax.device_put(destination, sharding), *SEGMENTS)
        assert result.sharding.is_equivalent_to(sharding, 2)
        assert_bits(result, reference(source, destination, *SEGMENTS))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("mode", [None, "raise"])
def test_sharded_gradient(explicit, mode):
    mesh = mesh_of(explicit=explicit)
    source, cotangent = (jax.device_put(normal(r, 4), NamedSharding(mesh, P("x"))) for r in (8, 16))

    @jax.jit
    def pull(source, cotangent, *segments):
        copy = functools.partial(so.sequence_slice, mode=mode)
        return jax.vjp(lambda *xs: copy(*xs, *segments), source, cotangent)[1](cotangent)

    with jax.set_mesh(mesh):
        actual = pull(source, cotangent, *SEGMENTS)
    for got, wanted in zip(actual, reference_vjp(source, cotangent, *SEGMENTS), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("explicit", [False, True])
def test_vmap_over_a_sharded_axis(explicit):
    sharding = NamedSharding(mesh_of(explicit=explicit), P("x"))
    source, destination, n = jax.device_put(
        (normal(4, 3, 2), normal(4, 5, 2), np.arange(4)), sharding
    )
    result = jax.jit(jax.vmap(lambda *xs: so.sequence_slice(*xs, 0, 1)))(source, destination, n)
    assert result.sharding.is_equivalent_to(sharding, 3)
    for i, got in enumerate(np.array(result)):
        assert_bits(got, reference(np.array(source)[i], np.array(destination)[i], i, 0, 1))


def test_a_destination_sharded_on_rows_is_not_gathered():
    buffer = jax.device_put(jnp.zeros((4096, 8)), NamedSharding(mesh_of(), P("x")))
    step = so.jit(lambda buffer, *args: (so.sequence_slice(args[0], buffer, *args[1:]), None))
    assert "[4096,8]" not in step.lower(buffer, normal(8, 8), *SEGMENTS).compile().as_text()


def test_the_callback_refuses_to_gather():
    buffer = jax.device_put(jnp.zeros((16, 4)), NamedSharding(mesh_of(), P("x")))
    with pytest.raises(ValueError, match="would gather"):
        so.sequence_slice_inplace(normal(8, 4), buffer, *SEGMENTS, implementation="callback")
    assert not buffer.is_deleted()


@pytest.mark.parametrize("mode", [None, "raise"])
def test_shard_map_with_a_replicated_source(implementation, mode):
    @functools.partial(
        jax.shard_map, mesh=mesh_of(), in_specs=(P(), P("x"), P("x")), out_specs=P("x")
    )
    def copy(source, destination, n):
        return so.sequence_slice(
            source, destination, n, 0, 0, implementation=implementation, mode=mode
        )

    args = jnp.arange(1.0, 4.0), jnp.zeros(12)
    result, pull = jax.vjp(jax.jit(lambda *xs: copy(*xs, jnp.arange(4))), *args)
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

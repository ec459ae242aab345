"""`sequence_slice` on sharded arrays: its values, and what travels between devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, mesh_of, noise, normal, reference, reference_vjp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

# On 4 or 8 shards of 32 rows, these cross one edge, several, and none. Source rows are shared.
SEGMENTS = np.array([5, 14, 0, 2]), np.array([0, 2, 9, 3]), np.array([6, 13, 1, 30])
ALL = ("x", "y")
MESHES = {
    "automatic 4": lambda: mesh_of((2, 2), ALL),
    "explicit 4": lambda: mesh_of((2, 2), ALL, explicit=True),
    "automatic 8": lambda: mesh_of((4, 2), ALL),
    "explicit 8": lambda: mesh_of((4, 2), ALL, explicit=True),
    "mixed": lambda: jax.make_mesh(
        (2, 2), ALL, (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")
    ),
}


@pytest.fixture(params=MESHES)
def mesh(request):
    return MESHES[request.param]()


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def sent(compiled):
    """The elements in each result of a collective."""
    pattern = r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, compiled.as_text())))
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def forward(buffer, rows, *segments, **options):
    return so.sequence_slice(rows, buffer, *segments, **options), None


def backward(buffer, rows, *segments, **options):
    return jax.vjp(lambda *xs: forward(*xs, *segments, **options)[0], buffer, rows)[1](buffer)


@pytest.mark.parametrize(
    ("read", "written", "rows"),
    [
        ((), (ALL,), 16),
        ((ALL,), ("y", "x"), 16),
        ((None, ALL), (None, ALL), 16),
        (("y", "x"), (ALL,), 64),
    ],
    ids=["rows", "both", "inner", "large source"],
)
@pytest.mark.sweep(2)
def test_values_gradients_and_sharding(mesh, read, written, rows):
    source, destination = noise((rows, 8), "float32"), noise((32, 8), "float32", 1)
    placed = put(destination, mesh, *written)
    result = jax.jit(forward)(placed, put(source, mesh, *read), *SEGMENTS)[0]
    assert result.sharding.is_equivalent_to(placed.sharding, 2)
    assert_bits(result, reference(source, destination, *SEGMENTS))

    source, cotangent = normal(rows, 2, 4), normal(32, 8)
    args = put(cotangent, mesh, *written), put(source, mesh, *read[:1])
    expected = reference_vjp(source, cotangent, *SEGMENTS)[::-1]
    for actual, wanted in zip(jax.jit(backward)(*args, *SEGMENTS), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "complex64", "bool"])
@pytest.mark.sweep(2)
def test_eager_calls_are_exact_and_keep_the_sharding(explicit, dtype):
    mesh = mesh_of(explicit=explicit)
    source, destination = noise((64, 4), dtype), noise((32, 4), dtype, 1)
    for copy, rows in ((so.sequence_slice, 64), (so.sequence_slice_inplace, 16)):
        result = copy(put(source[:rows], mesh, "x"), put(destination, mesh, "x"), *SEGMENTS)
        assert result.sharding == NamedSharding(mesh, P("x"))
        assert_bits(result, reference(source, destination, *SEGMENTS))


@pytest.mark.parametrize("step", [forward, backward])
@pytest.mark.parametrize("split", ["heads", "slots", "both"])
@pytest.mark.sweep(1)
def test_heads_and_slots_need_no_collective(mesh, split, step):
    slots, heads = {"heads": (None, ALL), "slots": (ALL, None), "both": ALL}[split]
    buffer, rows = (put(normal(8, n, 8, 16), mesh, slots, None, heads) for n in (1024, 16))
    segments = [put(np.tile(x, (8, 1)), mesh, slots) for x in SEGMENTS]
    calls = [(jax.vmap(step), buffer, rows, *segments)]
    if split == "heads":
        calls.append(
            (step, *(put(np.array(x)[0], mesh, None, ALL) for x in (buffer, rows)), *SEGMENTS)
        )
    for fun, *args in calls:
        jitted = so.jit(fun)
        assert sent(jitted.lower(*args).compile()) == []
        so.assert_in_place(min_bytes=0)(jitted, *args)


@pytest.mark.parametrize("step", [forward, backward])
@pytest.mark.parametrize("read", [(), (ALL,)], ids=["whole", "sharded"])
@pytest.mark.sweep(2)
def test_on_rows_no_more_than_the_source_travels(mesh, read, step):
    args = put(jnp.zeros((8192, 64)), mesh, ALL), put(normal(16, 64), mesh, *read), *SEGMENTS
    sizes = sent(so.jit(step).lower(*args).compile())
    assert max(sizes, default=0) <= 16 * 64
    assert not sizes or read or step is backward
    so.assert_in_place(step, *args)


def test_a_large_source_stays_where_it_is(mesh):
    args = put(jnp.zeros((32, 8)), mesh), put(jnp.zeros((65536, 8)), mesh, ALL), *SEGMENTS
    compiled = so.jit(forward).lower(*args).compile()
    assert max(sent(compiled)) <= 32 * 8
    assert compiled.memory_analysis().temp_size_in_bytes < args[1].nbytes / mesh.size / 4


def test_the_check_sees_a_gather():
    buffer = put(jnp.zeros((4096, 8)), mesh_of(), "x")
    step = so.jit(lambda x, i: (jax.lax.dynamic_update_slice(x, jnp.ones((2, 8)), (i, 0)), None))
    assert buffer.size in sent(step.lower(buffer, 0).compile())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.sweep(1)
def test_vmap_over_sharded_slots(mesh, shared):
    source, destination = normal(8, 16, 2), normal(8, 32, 2, seed=1)
    n = np.maximum(SEGMENTS[0] - np.arange(8)[:, None], 0)

    def copy(source, destination, n):
        each = jax.vmap(so.sequence_slice, (None if shared else 0, 0, 0, None, None))
        return each(source, destination, n, *SEGMENTS[1:])

    @jax.jit
    def both(source, destination, n):
        result, pull = jax.vjp(lambda *xs: copy(*xs, n), source, destination)
        return result, pull(destination)

    placed = source[0] if shared else put(source, mesh, "x"), put(destination, mesh, "x", "y")
    with jax.set_mesh(mesh):
        actual = both(np.array(source[0]) if shared else placed[0], placed[1], put(n, mesh, "x"))
    expected = both(source[0] if shared else source, destination, n)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


@pytest.mark.sweep(1)
def test_every_implementation_runs_per_shard_on_explicit_axes(implementation):
    mesh = mesh_of((2, 2), ALL, explicit=True)
    source, destination = normal(16, 4, 128), normal(32, 4, 128, seed=1)
    args = put(destination, mesh, ALL[::-1]), put(source, mesh, "x", "y"), *SEGMENTS
    run = [functools.partial(f, implementation=implementation) for f in (forward, backward)]
    assert_bits(jax.jit(run[0])(*args)[0], reference(source, destination, *SEGMENTS))
    expected = reference_vjp(source, destination, *SEGMENTS)[::-1]
    for actual, wanted in zip(jax.jit(run[1])(*args), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)


@pytest.mark.parametrize(("explicit", "name"), [(False, "scatter"), (True, "slices")])
def test_the_choice_is_the_one_reported(explicit, name):
    args = put(jnp.zeros((32, 8)), mesh_of(explicit=explicit), "x"), np.ones((16, 8), "float32")
    assert so.which_implementation(*args[::-1]).name == name
    text = so.jit(forward).lower(*args, *SEGMENTS).as_text()
    assert ("stablehlo.scatter" in text) == (name == "scatter")


def test_the_callback_refuses_to_gather():
    buffer = put(jnp.zeros((32, 4)), mesh_of(), "x")
    with pytest.raises(ValueError, match="would gather"):
        so.sequence_slice_inplace(normal(16, 4), buffer, *SEGMENTS, implementation="callback")
    assert not buffer.is_deleted()


def test_explicit_axes_left_over_inside_shard_map():
    mesh = mesh_of((2, 2), ALL, explicit=True)
    source, destination = normal(16, 4), normal(32, 4, seed=1)

    @jax.jit
    @jax.shard_map(in_specs=P(None, "y"), out_specs=P(None, "y"), axis_names={"y"})
    def copy(source, destination):
        return so.sequence_slice(source, destination, *SEGMENTS)

    args = put(source, mesh, None, "y"), put(destination, mesh, "x", "y")
    with jax.set_mesh(mesh):
        assert_bits(copy(*args), reference(source, destination, *SEGMENTS))

import contextlib
import pickle
import re

import children
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import IMPLEMENTATIONS
from helpers import assert_bits, mesh_of, noise, reference, reference_vjp
from jax import P, export
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

import stateops as so

ROWS = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)


def logger(**options):
    @so.jit
    def step(state, rows, n):
        log = so.sequence_slice(rows, state["log"], n, 0, state["at"], **options)
        return {"at": state["at"] + n, "last": rows, "log": log}, n

    return step


def first_state(dtype=np.float32):
    return {"at": 2, "last": jnp.zeros((8, 128), dtype), "log": jnp.zeros((1024, 128), dtype)}


def reloaded(step, *args, vjp_order=0, **options):
    return export.deserialize(export.export(step, **options)(*args).serialize(vjp_order))


@so.jit
def buffers(state, k):
    cache, ring, variables = state
    total = so.read_variable(variables, 1) + k.sum()
    variables = so.assign_variable(variables, 1, total)
    return (cache.append(k, -k, layer=1), ring.push({"k": k}), variables), total


def first_buffers():
    cache = so.KVCache.create(2, 1024, 2, 8, layers=2)
    ring = so.RingBuffer.create(1024, {"k": np.zeros((1, 2, 8), np.float32)})
    return cache, ring, so.Resources({1: 0.5, "1": 7, -10: 1})


K = ROWS[0, :32].reshape(2, 1, 2, 8)


@pytest.mark.slow
def test_a_step_runs_in_place_in_a_process_without_stateops(tmp_path):
    leaves, tree = jax.tree.flatten(first_buffers())

    @so.jit
    def on_leaves(leaves, *args):
        state, output = buffers(tree.unflatten(leaves), *args)
        return jax.tree.leaves(state), output

    cases = [(logger(), first_state(), (ROWS, 3)), (on_leaves, leaves, (K,))]
    everywhere = ["tpu", "cpu", "cuda"]
    blobs = [
        (export.export(step, platforms=everywhere)(state, *args).serialize(), state, args)
        for step, state, args in cases
    ]
    (file := tmp_path / "cases").write_bytes(pickle.dumps(blobs))
    children.run(["exported.py", file])
    for (step, state, args), ran in zip(cases, pickle.loads(file.read_bytes()), strict=True):
        expected = step(state, *args)
        jax.tree.map(assert_bits, ran["result"], expected)
        sizes = [x.nbytes for x in jax.tree.leaves(expected[0])]
        assert ran["deleted"] and ran["kept"]
        assert ran["aliased"] == sum(sizes) and ran["temporary"] < max(sizes) / 4


def test_our_types_keep_their_structure():
    loaded = reloaded(buffers, first_buffers(), K)
    (cache, ring, variables), _ = jax.jit(loaded.call, donate_argnums=0)(first_buffers(), K)
    assert cache.layers == 2 and cache.lengths.tolist() == [[0, 1]] * 2
    assert_bits(np.array(ring.stored["k"])[:2], K)
    assert dict(variables) == {-10: 1, 1: 0.5 + K.sum(), "1": 7}


def test_the_module_itself_pairs_each_leaf_with_its_result():
    module = export.export(logger())(first_state(), ROWS, 3).mlir_module()
    assert re.findall(r"tf.aliasing_output = (\d)", module) == ["0", "1", "2"]


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
def test_a_step_exported_for_an_abstract_mesh_keeps_its_shardings(explicit):
    sharding = NamedSharding(mesh_of(explicit=explicit), P(None, "x"))
    abstract = sharding.update(mesh=sharding.mesh.abstract_mesh)

    def inputs(place):
        return jax.tree.map(lambda x: place(x) if np.ndim(x) else x, (first_state(), ROWS, 3))

    specs = inputs(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=abstract))
    run = jax.jit(reloaded(logger(), *specs).call, donate_argnums=0)
    old, *args = inputs(lambda x: jax.device_put(x, sharding))
    new, _ = run(old, *args)
    assert old["log"].is_deleted() and new["log"].sharding.is_equivalent_to(sharding, 2)
    assert_bits(new["log"], reference(ROWS, first_state()["log"], 3, 0, 2))


def test_the_gradient_is_exported_too():
    state, weights = first_state(), np.arange(1024 * 128, dtype=np.float32).reshape(1024, 128)
    loaded = reloaded(logger(), state, ROWS, 3, vjp_order=1)

    def loss(rows, log):
        return (loaded.call(state | {"log": log}, rows, 3)[0]["log"] * weights).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(ROWS, state["log"])
    jax.tree.map(assert_bits, gradients, reference_vjp(ROWS, weights, 3, 0, 2))


def hardware(platform):
    if platform == "cpu":
        return contextlib.nullcontext()
    details = {"cuda": ("NVIDIA H100", 132, "gpu"), "tpu": ("TPU v5e", 1, "tpu")}[platform]
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(*details))
    return jax.sharding.use_abstract_mesh(mesh)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_an_implementation_exports_or_names_one_that_does(name, platform):
    specs = jax.eval_shape(lambda: (first_state(), ROWS, 3))

    def exported(name):
        with hardware(platform):
            return export.export(logger(implementation=name), platforms=[platform])(*specs)

    # On a CPU, a Pallas kernel is interpreted.
    own = {"native": [], "callback": [], "triton": ["cpu"], "mosaic_gpu": ["cpu", "cuda"]}
    own["mosaic_tpu"] = ["cpu", "tpu"]
    if platform not in own.get(name, [platform]):
        with pytest.raises(ValueError, match=f'"{name}"') as error:
            exported(name)
        name = next(x for x in re.findall(r'"(\w+)"', str(error.value)) if x != name)
    assert exported(name).platforms == (platform,)


def test_a_converted_dtype_exports_exactly_once_an_implementation_is_named():
    state, rows = first_state(jnp.float8_e5m2), noise((8, 128), jnp.float8_e5m2)
    with pytest.raises(ValueError, match=r"float8_e5m2.*can't be exported.*slices"):
        export.export(logger())(state, rows, 3)
    new, _ = jax.jit(reloaded(logger(implementation="slices"), state, rows, 3).call)(state, rows, 3)
    assert_bits(new["log"], reference(rows, state["log"], 3, 0, 2))


def test_symbolic_shapes_work_for_whole_array_operators():
    @so.jit
    def step(state, x):
        variables, w = state
        return (so.assign_variable(variables, 1, so.tensor_remap(x)), so.assign(w, -x)), None

    def inputs(size):
        return (so.Resources({1: jnp.zeros(size)}), jnp.zeros(size)), jnp.ones(size)

    run = reloaded(step, *export.symbolic_args_specs(inputs(2), "b")).call
    run = jax.jit(run, donate_argnums=0)
    for size in (3, 4096):
        state, x = inputs(size)
        compiled = run.lower(state, x).compile()
        assert compiled.memory_analysis().alias_size_in_bytes == 2 * x.nbytes
        (variables, w), _ = compiled(state, x)
        assert np.array(variables[1]).sum() == -np.array(w).sum() == size


@pytest.mark.parametrize(
    ("shapes", "name"),
    [
        (["b, _", "...", "..."], "source"),
        (["...", "b, _", "..."], "destination"),
        (["...", "...", "b"], "n"),
        (["b, _", "b, _", "b"], "an argument under vmap"),
    ],
)
def test_sequence_slice_refuses_symbolic_shapes(shapes, name):
    def copy(source, destination, n):
        return so.sequence_slice(source, destination, n, n, n)

    specs = export.symbolic_args_specs([ROWS, ROWS, np.ones(8, np.int32)], shapes)
    with pytest.raises(ValueError, match=f"needs fixed shapes, but {name} is"):
        export.export(jax.jit(jax.vmap(copy) if "vmap" in name else copy))(*specs)


def test_a_run_time_check_is_refused_by_name():
    with pytest.raises(ValueError, match=r'mode="raise".*Use mode=None'):
        export.export(logger(mode="raise"))(first_state(), ROWS, 3)


def test_a_growing_state_is_refused_and_the_grown_one_exports():
    step = so.jit(lambda variables, x: (so.assign_variable(variables, 1, x), None))
    with pytest.raises(ValueError, match=r"adds or replaces leaves.*eval_shape"):
        export.export(step)(so.Resources(), ROWS)
    loaded = reloaded(step, jax.eval_shape(step, so.Resources(), ROWS)[0], ROWS)
    assert_bits(loaded.call(so.Resources({1: -ROWS}), ROWS)[0][1], ROWS)

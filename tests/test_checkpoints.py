import asyncio
import collections
import enum
import pickle
import re
import shutil
import signal
import threading

import children
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from children import resume, resume_parallel
from children.resume import manager_for, restore
from fixtures import format1, format2, format3
from flax import serialization
from helpers import DTYPES, assert_bits, mesh_of, noise, pointers
from jax import P
from jax.sharding import NamedSharding
from versions import needs_nnx, nnx

import stateops as so
import stateops.linen

Row = collections.namedtuple("Row", "x key")


def data(x):
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        # By name, because JAX pickles a key with the generator of its own version.
        assert str(a.dtype) == str(b.dtype)
        assert_bits(data(a), data(b))


def abstract(state):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )


def filled(like):
    """Random bits in the form of `like`."""
    leaves, tree = jax.tree.flatten(like)

    def fill(seed, x):
        if not isinstance(x.dtype, np.dtype):
            return jax.random.wrap_key_data(noise((*x.shape, 2), np.uint32, seed))
        return jax.device_put(noise(x.shape, x.dtype, seed))

    return tree.unflatten(map(fill, range(len(leaves)), leaves))


def through_orbax(state, like, directory):
    with manager_for(directory) as manager:
        manager.save(0, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        return restore(manager, 0, like)


def through_flax(state, like, _):
    return serialization.from_bytes(like, serialization.to_bytes(state))


def through_pickle(state, *_):
    return pickle.loads(pickle.dumps(state))


def each(*routes):
    return pytest.mark.parametrize("through", routes, ids=lambda f: f.__name__[8:])


class Name(str, enum.Enum):  # noqa: UP042
    WEIGHT = "weight"


IDS = [1, "1", 2, 10, -1, "-1", 2**70, "", ".", "..", "a", "A", "a.b", "a/b", "a//b", "a/0", "/a"]
IDS += ["a b\n", "a'\"\\", "\xe9", "e\u0301", "\U0001f600", "numbered", np.str_("b"), Name.WEIGHT]


@each(through_orbax, through_flax, through_pickle)
def test_our_types_round_trip_bit_for_bit(through, tmp_path):
    def buffers():
        row = {"row": Row(jnp.zeros(3, jnp.float8_e4m3fn), jax.random.key(0)), "more": [0, None]}
        return {
            "cache": so.KVCache.create(2, 8, 2, 4, jnp.bfloat16),
            "stacked": so.KVCache.create(2, 8, 2, 4, layers=3),
            "quantised": so.KVCache.create(2, 8, 2, 4, value_dim=6, storage="float8_e4m3fn"),
            "paged": so.PagedKVCache.create(2, 8, 2, 4, storage="int8", page_size=2, layers=3),
            "ring": so.RingBuffer.create(8, row),
            "plain": so.RingBuffer.create(8, 0.0),
        }

    state = filled(jax.eval_shape(buffers)) | {
        "ids": so.Resources({key: i for i, key in enumerate(IDS)}),
        "dtypes": so.Resources({dtype.name: noise((64,), dtype) for dtype in DTYPES}),
        "keys": so.Resources({0: jax.random.key(1), 1: jax.random.key(2, impl="rbg")}),
        "empty": so.Resources(),
    }
    restored = through(state, abstract(state), tmp_path)
    assert_same(restored, state)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(restored))
    assert [restored["ids"][key].item() for key in IDS] == list(range(len(IDS)))


def test_an_id_that_orbax_would_merge_with_another_is_refused():
    with pytest.raises(ValueError, match="'a/' ends in a slash"):
        so.Resources({"a/": 1})
    with pytest.raises(ValueError, match="'a/' ends in a slash"):
        so.assign_variable(so.Resources(), "a/", 1)


def test_an_array_without_elements_round_trips_or_is_refused_by_name(tmp_path):
    state = so.Resources({"none": np.zeros((0, 3), np.float32)})
    for through in (through_flax, through_pickle):
        assert_same(through(state, state, None), state)
    with pytest.raises(ValueError, match=r"zero size.*named\.none"):
        through_orbax(state, state, tmp_path)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.variable("variables", "all", so.Resources, {1: x, "1": 0})
        self.variable("replay", "ring", so.RingBuffer.create, 4, x)
        x = stateops.linen.CachedAttention(2, decode=True, capacity=4)(x)
        return nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))


@each(through_orbax, through_flax, through_pickle)
def test_linen_collections_round_trip(through, tmp_path):
    state = filled(jax.eval_shape(Model().init, jax.random.key(0), np.ones((2, 4), np.float32)))
    assert_same(through(state, abstract(state), tmp_path), state)


@each(through_orbax, through_flax, through_pickle)
@needs_nnx
def test_nnx_state_round_trips(through, tmp_path):
    import stateops.nnx

    def model():
        layer = stateops.nnx.CachedAttention(2, 4, rngs=nnx.Rngs(0))
        layer.init_cache(2, 4)
        return nnx.state(nnx.Dict(norm=nnx.BatchNorm(4, rngs=nnx.Rngs(0)), attention=layer))

    state = filled(jax.eval_shape(model))
    if through is through_flax:  # Flax doesn't register its own `State`
        state = nnx.to_pure_dict(state)
    assert_same(through(state, abstract(state), tmp_path), state)


@each(through_orbax, through_flax)
def test_a_state_restores_onto_another_mesh(through, tmp_path):
    def on(mesh, *spec):
        def make():
            variables = so.Resources({1: jnp.zeros((8, 2)), "1": jax.random.key(0)})
            ring = so.RingBuffer.create(8, jnp.zeros(2))
            return {"cache": so.KVCache.create(8, 4, 2, 4), "ring": ring, "variables": variables}

        def place(x):
            return x.update(sharding=NamedSharding(mesh, P(*spec[: x.ndim])))

        return jax.tree.map(place, jax.eval_shape(make))

    before, after = on(mesh_of((8,)), "x"), on(mesh_of((2, 2), ("a", "b"), explicit=True), "a", "b")
    state = jax.device_put(filled(before), jax.tree.map(lambda x: x.sharding, before))
    restored = through(state, after, tmp_path)
    assert_same(restored, state)
    for x, like in zip(*map(jax.tree.leaves, (restored, after)), strict=True):
        assert x.sharding.is_equivalent_to(like.sharding, x.ndim)


def saved(capacity=4, dtype=jnp.float32, layers=None, row=0.0, ids=(1, "1"), value=0.0):
    return {
        "cache": so.KVCache.create(2, capacity, 1, 4, dtype, layers=layers),
        "ring": so.RingBuffer.create(4, {"x": row}),
        "variables": so.Resources(dict.fromkeys(ids, value)),
    }


@each(through_orbax, through_flax)
@pytest.mark.parametrize(
    ("change", "leaf"),
    [
        ({"capacity": 8}, "cache/stored_k is float32[2, 1, 4, 4] in the checkpoint"),
        ({"capacity": 2}, "cache/stored_k"),
        ({"dtype": jnp.bfloat16}, "cache/stored_k"),
        ({"layers": 1}, "cache/"),
        ({"row": 0}, "ring/stored/x"),
        ({"row": {"y": 0.0}}, "ring/stored/x"),
        ({"ids": [1]}, "variables/named/1"),
        ({"ids": [1, "1", 2]}, "variables/numbered/2"),
        ({"ids": []}, "variables/n"),
        ({"value": [0.0]}, "variables/n"),
    ],
    ids=lambda x: str(x) if isinstance(x, dict) else "",
)
def test_a_checkpoint_that_does_not_fit_names_the_leaf(through, change, leaf, tmp_path):
    error = TypeError if through is through_flax and change in CASTS else ValueError
    with pytest.raises(error, match=re.escape(leaf)):
        through(saved(), jax.eval_shape(lambda: saved(**change)), tmp_path)


CASTS = {"dtype": jnp.bfloat16}, {"row": 0}


def test_a_64_bit_checkpoint_is_not_narrowed():
    with jax.enable_x64():
        blob = serialization.to_bytes(so.Resources({1: np.int64(2**40)}))
    with pytest.raises(TypeError, match=r"numbered/1 is int64\[\] in the checkpoint"):
        serialization.from_bytes(so.Resources({1: 0}), blob)


def run(steps):
    state = resume.first_state()
    for i in range(steps):
        state, _ = resume.step(state, i)
    return state


@pytest.mark.slow
def test_a_run_that_is_killed_twice_ends_with_the_same_bits(tmp_path):
    children.run(["resume.py", tmp_path, "between"], returncode=-signal.SIGKILL)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]
    children.run(["resume.py", tmp_path, "saving"], returncode=-signal.SIGKILL)
    (unfinished,) = tmp_path.glob("6*")
    assert unfinished.name != "6" and any(path.is_file() for path in unfinished.rglob("*"))
    resumed_at, state = resume.train(tmp_path)
    assert resumed_at == 4
    assert_same(state, run(resume.STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_data_parallel_run_resumes_in_a_new_process(explicit, tmp_path):
    children.run(["resume_parallel.py", tmp_path / "resumed", 2, explicit])
    for name in resume_parallel.RUNS:
        expected, _ = resume_parallel.train(name, tmp_path / "whole", 4, explicit)
        state, batches = resume_parallel.train(name, tmp_path / "resumed", 4, explicit)
        assert set(batches) == {2, 3}
        for actual, wanted in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
            assert_bits(data(actual), data(wanted))
            assert actual.sharding.num_devices == 4


def test_steps_may_donate_the_state_while_it_is_being_saved(tmp_path, monkeypatch):
    real, stepped, held = tensorstore.open, threading.Event(), []

    async def open_late(*args, **kwargs):
        held.append(await asyncio.to_thread(stepped.wait, 30))
        return await real(*args, **kwargs)

    monkeypatch.setattr(tensorstore, "open", open_late)
    state = run(2)
    with manager_for(tmp_path) as manager:
        manager.save(2, args=ocp.args.StandardSave(state))
        state, _ = resume.step(state, 2)
        buffer = pointers(state["cache"].stored_k)
        for i in range(3, 6):
            state, _ = resume.step(state, i)
        assert pointers(jax.block_until_ready(state)["cache"].stored_k) == buffer
        stepped.set()
        manager.wait_until_finished()
        assert held and all(held)
        assert_same(restore(manager, 2, state), run(2))
    assert_same(state, run(6))


@pytest.mark.parametrize("stored", [format1, format2, format3], ids=["1", "2", "3"])
def test_each_format_still_opens(stored, tmp_path):
    expected = stored.state()
    like = abstract(expected)
    blob = (stored.DIRECTORY / "state.msgpack").read_bytes()
    assert_same(serialization.from_bytes(like, blob), expected)
    assert_same(pickle.loads((stored.DIRECTORY / "state.pickle").read_bytes()), expected)
    with manager_for(shutil.copytree(stored.DIRECTORY / "orbax", tmp_path / "copy")) as manager:
        assert_same(restore(manager, 0, like), expected)


@pytest.mark.parametrize("paging", [{}, {"page_size": 2}, {"pages": 9, "page_size": 2}], ids=str)
@pytest.mark.slow
def test_a_layer_with_a_window_goes_on_from_a_cache_that_was_saved_without_one(paging):
    x, options = np.random.default_rng(0).random((2, 20, 4), "f"), {"storage": "int8", **paging}
    layer = stateops.linen.CachedAttention(2, decode=True, capacity=6, window=3, **options)
    like = jax.jit(layer.init)(jax.random.key(0), x[:, :1])
    older = layer.clone(window=None).init(jax.random.key(0), x[:, :1])

    @jax.jit
    def decode(variables, x):
        def step(cache, token):
            y, cache = layer.apply(variables | cache, token[:, None], mutable="cache")
            return cache, y

        cache, y = jax.lax.scan(step, {"cache": variables["cache"]}, x.swapaxes(0, 1))
        return variables | cache, y

    restored = through_flax(decode(older, x[:, :5])[0], like, None)
    assert restored["cache"]["kv"].window == 3
    expected = decode(like, x)[1][5:]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(decode(restored, x[:, 5:])[1], expected, atol=1e-6)

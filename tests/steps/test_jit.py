"""`stateops.jit`: what a step keeps, and what it refuses."""

import dataclasses
import functools
import gc
import typing
import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from helpers import mesh_of, pointers
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import needs_nnx, nnx

import stateops as so


def increment(state, *_):
    return jax.tree.map(lambda x: x + 1, state), None


def zeros(*names):
    return {name: jnp.zeros(4) for name in names}


def addresses(state):
    return jax.tree.map(lambda x: tuple(pointers(x)), state)


def test_each_leaf_keeps_its_buffer_even_if_unread_or_beside_a_new_one():
    step = so.jit(lambda s: ({"a": s["c"] + 2, "b": jnp.ones(4), "c": s["c"], "d": s["d"]}, s["c"]))
    state = zeros("b", "c") | {"d": None}
    before = addresses(state)
    after, _ = step(state)
    assert {name: addresses(after)[name] for name in before} == before
    assert [after[name][0] for name in "abc"] == [2, 1, 0]
    assert state["b"].is_deleted() and state["c"].is_deleted()


def test_compiles_once_from_numbers_weak_types_and_numpy(compiles):
    chex.clear_trace_counter()

    @so.jit
    @chex.assert_max_traces(n=1)
    def train(state, x):
        key, _ = jax.random.split(state.pop("key"))
        return increment(state)[0] | {"key": key, "reset": 0}, x

    state = {"count": 0, "rate": 0.5, "weak": jnp.full(3, 2.0), "host": np.zeros(2)}
    state |= {"reset": jnp.bfloat16(3), "key": jax.random.key(0)}
    for i in range(4):
        state, _ = train(state, 1.0)
        if i == 2:
            state["rate"] = 10.0
    assert compiles.count("jit(train)") == 1
    assert (state["count"], state["rate"], state["reset"].dtype) == (4, 11, jnp.bfloat16)


@pytest.mark.parametrize("explicit", [False, True])
def test_keeps_sharding_and_layout(compiles, explicit):
    mesh = mesh_of(explicit=explicit)
    placed = Format(Layout((1, 0)), NamedSharding(mesh, P("x")))
    state = {"w": jax.device_put(np.zeros((8, 4), np.float32), placed), "count": 0}
    wanted, where = state["w"].format, pointers(state["w"])

    @so.jit
    def scramble(state):
        w = so.tensor_remap(state["w"] + 1, NamedSharding(mesh, P(None, "x")))
        return {"w": w, "count": state["count"] + 1}, None

    for _ in range(3):
        state, _ = scramble(state)
    assert state["w"].format == wanted and pointers(state["w"]) == where
    assert state["count"].sharding == NamedSharding(mesh, P())
    assert compiles.count("jit(scramble)") == 1


@pytest.mark.parametrize("source", ["argument", "closure", "constraint", "context"])
def test_an_unplaced_state_joins_the_mesh_of_the_step(source, compiles):
    sharding = NamedSharding(mesh_of(), P("x"))
    sharded = jax.device_put(jnp.ones(4), sharding)

    @so.jit
    def add(state, x):
        if source == "constraint":
            x = jax.lax.with_sharding_constraint(x, sharding)
        return state + (sharded if source == "closure" else x), None

    state, x = jnp.zeros(4), sharded if source == "argument" else np.ones(4)
    with jax.set_mesh(sharding.mesh if source == "context" else None):
        for _ in range(2):
            state, _ = add(state, x)
    assert state.tolist() == [2] * 4 and state.sharding == NamedSharding(sharding.mesh, P())
    assert compiles.count("jit(add)") == 1


def test_a_leaf_replaced_between_calls_is_inspected_again():
    step = so.jit(increment)
    state, _ = step(step(zeros("a", "b"))[0])
    state["b"] = so.tensor_remap(jnp.zeros((2, 3)), Layout((1, 0)))
    state, _ = step(state)
    assert state["b"].format.layout.major_to_minor == (1, 0)


@struct.dataclass
class Config:
    value: jax.Array
    size: int = struct.field(pytree_node=False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"a": jnp.zeros(5)},
            ValueError,
            r"state\['a'\] after step .* is float32\[5\].*float32\[4\]",
        ),
        ({"a": jnp.zeros(4, jnp.bfloat16)}, TypeError, r"state\['a'\] .* is bfloat16"),
        ({"a": None}, ValueError, r"None for state\['a'\]"),
        ({"a": {"b": 1}}, ValueError, r"state\['a'\] from an array into a dict"),
        ({"map": {}}, ValueError, r"drops state\['map'\]\['b'\]"),
        ({"log": (0.0, 0.0)}, ValueError, r"grows state\['log'\] from 1 items to 2"),
        ({"log": ()}, ValueError, r"drops state\['log'\]\[0\]"),
        ({"log": [0.0]}, ValueError, "from a tuple into a list"),
        ({"config": Config(0.0, 2)}, ValueError, r"static field of state\['config'\]"),
        ({"a": "text"}, TypeError, r"state\['a'\] after step .* must be an array"),
    ],
)
def test_a_refused_step_leaves_the_state_alive(change, error, message):
    state = zeros("a") | {"map": zeros("b"), "log": (jnp.zeros(()),)}
    state["config"] = Config(jnp.zeros(()), 1)
    for _ in range(2):
        with pytest.raises(error, match=message):
            so.jit(lambda state: (state | change, None))(state)
        state, _ = so.jit(increment)(state)
    assert state["a"].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("fun", "args", "error", "message"),
    [
        (lambda s: None, (), TypeError, "doesn't return its state"),
        (lambda s: 1 / 0, (), ZeroDivisionError, "division"),
        (lambda s, x: (s, s["a"] + x), ("text",), TypeError, "str"),
        (lambda s: (s, so.sequence_slice(s["a"], s["a"], 9, 0, 0)), (), IndexError, "segment 0"),
    ],
)
def test_a_failed_call_leaves_the_state_alive(fun, args, error, message):
    state = zeros("a")
    with pytest.raises(error, match=message):
        so.jit(fun)(state, *args)
    assert not state["a"].any()


def test_a_wide_integer_in_the_state_is_refused():
    with pytest.raises(ValueError, match=r"state\['n'\].*jax_enable_x64"):
        so.jit(increment)({"n": np.int64(2**40)})


def test_sow_is_refused_on_the_call_that_would_grow():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("log", "x", x)

    step = so.jit(lambda state: Model().apply(state, 1.0, mutable="log")[::-1])
    state, _ = step({})
    with pytest.raises(ValueError, match=r"grows state\['log'\]\['x'\].*sow"):
        step(state)


def test_none_may_be_filled_and_a_variable_may_change():
    @so.jit
    def step(state):
        resources = so.assign_variable(state["resources"], 0, jnp.arange(3))
        resources = so.assign_variable(resources, "new", 1.0)
        return {"resources": so.assign_variable(resources, 1, jnp.ones(4)), "late": 1.5}, 7

    state = {"resources": so.Resources({0: jnp.zeros(4), 1: jnp.zeros(4)}), "late": None}
    where = pointers(state["resources"][1])
    compiled = step.lower(state).compile()
    for run in (compiled, step):
        state, output = run(state)
        types = {key: str(jax.typeof(x)) for key, x in state["resources"].items()}
        assert types == {0: "int32[3]", 1: "float32[4]", "new": "float32[]"}
        assert pointers(state["resources"][1]) == where
        assert (state["late"], state["late"].weak_type, output) == (1.5, False, 7)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("twin", [lambda x: x, jax.device_put], ids=["object", "buffer"])
def test_shared_buffers_become_independent(twin, sharded, capfd):
    step = so.jit(lambda s, x: ({"a": s["a"] + 1, "b": s["b"] + x}, None))
    x = jax.device_put(jnp.ones(4), NamedSharding(mesh_of(), P("x")) if sharded else None)
    state, _ = step({"a": x, "b": twin(x)}, np.full(4, 2, np.float32))
    assert [state["a"][0], state["b"][0]] == [2, 3]
    for _ in range(2):
        argument = twin(state["a"])
        state, _ = step(state, argument)
    assert [state["a"][0], state["b"][0], argument[0]] == [4, 8, 3]
    assert capfd.readouterr().err == ""


def test_a_key_whose_data_is_an_argument():
    step = so.jit(lambda key, data: (jax.random.fold_in(key, data[1]), None))
    key, expected = jax.random.key(1), jax.random.key(1)
    for _ in range(3):
        key, _ = step(key, jax.random.key_data(key))
        expected = jax.random.fold_in(expected, jax.random.key_data(expected)[1])
    assert key == expected


@pytest.mark.parametrize("nested", [False, True])
def test_an_array_that_the_step_closes_over_survives(nested):
    state, _ = so.jit(increment)(zeros("a") | {"scalar": jnp.zeros(())})
    anchor = dict(state)

    def pull(state):
        return jax.tree.map(jnp.add, state, anchor)

    step = so.jit(lambda state, x: ((jax.jit(pull) if nested else pull)(state), x))
    for size in (1, 1, 2):
        state, _ = step(state, jnp.zeros(size))
    assert (state["a"][0], anchor["a"][0], anchor["scalar"]) == (4, 1, 1)


def test_one_dict_at_two_paths_is_two_values():
    params = zeros("w")
    step = so.jit(lambda s: ({"params": increment(s["params"])[0], "mean": s["mean"]}, None))
    state, _ = step({"params": params, "mean": params})
    assert (state["params"]["w"][0], state["mean"]["w"][0]) == (1, 0)


@needs_nnx
def test_untying_weights_is_refused():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = self.head = nnx.Param(jnp.zeros(4))

    model = Tied()
    with pytest.raises(ValueError, match=r"which object state.head shares"):
        so.jit(increment)(model)
    assert not model.embed[...].any()


def test_a_step_may_mutate_its_state():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Counter:
        count: jax.Array

    def bump(counter, by):
        counter.count += by
        return counter, None

    assert so.jit(bump)(Counter(1), 2)[0].count == 3
    with pytest.raises(TypeError, match=r"state.count .* is float32"):
        so.jit(bump)(Counter(1), 0.5)


def test_numpy_memory_is_never_written():
    memory = np.zeros(8192, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:4096]
    adopted = jax.device_put(aligned)
    assert adopted.unsafe_buffer_pointer() == aligned.ctypes.data
    owned = jnp.zeros(4096)
    view = np.asarray(owned)
    state, _ = so.jit(increment)([aligned, adopted, owned])
    assert all(leaf.all() for leaf in state) and not memory.any() and not view.any()


@pytest.mark.parametrize("age", [0, 1, 30])
def test_a_stale_state_names_the_leaf_and_its_consumer(age):
    step, other = so.jit(increment), so.jit(lambda state, *_: (state, None))
    stale = other(zeros("a", "b"))[0] if age else zeros("a", "b")
    state, _ = step(stale)
    for _ in range(age):
        state, _ = other(state)
    with pytest.raises(RuntimeError, match=r"stale state\['a'\]: step increment .* `state, out ="):
        other(stale)
    with pytest.raises(RuntimeError, match=r"stale args\[1\]: step increment"):
        other(state, stale["b"])
    assert state["a"][0] == 1


def test_a_leaf_deleted_elsewhere_is_named():
    step = so.jit(increment)
    state, _ = step(step(zeros("a", "b"))[0])
    state["b"].delete()
    with pytest.raises(RuntimeError, match=r"stale state\['b'\]"):
        step(state)
    assert state["a"][0] == 2


def test_a_step_keeps_no_state_alive():
    step = so.jit(increment)
    state, _ = step(step(zeros("a"))[0])
    leaf = weakref.ref(state["a"])
    del state
    gc.collect()
    assert leaf() is None


def test_static_and_donated_arguments():
    @so.jit(static_argnames="times", donate_argnames="spare")
    def step(state, spare, times):
        return state + len(range(times)), -spare

    spare = jnp.ones(3)
    state, output = step(jnp.zeros(3), spare, 2)
    assert spare.is_deleted() and output[0] == -1
    assert (
        step(state, spare=output, times=3)[0][0] == 5 and state.is_deleted() and output.is_deleted()
    )
    assert step.__name__ == "step"
    with pytest.raises(ValueError, match="state can't be static"):
        so.jit(increment, static_argnums=0)


def test_shardings_options():
    rows, whole = (NamedSharding(mesh_of(), spec) for spec in (P("x"), P()))
    step = so.jit(
        lambda state, x: (increment(state)[0], x),
        in_shardings=({"a": rows, "b": None}, whole),
        out_shardings=(None, rows),
    )
    state, output = step(*step(zeros("a", "b"), np.ones(4))[:1], np.ones(4))
    assert (state["a"].sharding, state["b"].sharding, output.sharding) == (rows, whole, rows)
    with pytest.raises(ValueError, match=r"differ for state\['a'\]"):
        so.jit(increment, in_shardings=rows, out_shardings=whole)(state)


def test_a_format_among_the_shardings_gives_the_state_its_layout():
    columns = Format(Layout((1, 0)), NamedSharding(mesh_of(), P()))
    step = so.jit(lambda x: x + 1, in_shardings=columns, out_shardings=columns)
    x = step(step(np.eye(2, 3)))
    assert x.format.layout.major_to_minor == (1, 0) and (np.array(x) == np.eye(2, 3) + 2).all()


def test_lower_and_trace_consume_nothing_and_take_abstract_values():
    step, state = so.jit(increment), zeros("a") | {"n": 0}
    assert isinstance(step.trace(state), jax.stages.Traced)
    for given in (state, jax.eval_shape(lambda: state)):
        compiled = step.lower(given).compile()
        assert compiled.memory_analysis().alias_size_in_bytes == 20
    assert compiled(state)[0]["n"] == 1


def test_under_transformations_nothing_is_consumed():
    step, state = so.jit(functools.partial(lambda scale, s, x: (s * x * scale, s), 1)), jnp.ones(2)
    assert jax.lax.scan(step, state, jnp.array([2.0, 3.0]))[0].tolist() == [6, 6]
    assert jax.grad(lambda x: step(state, x)[0].sum())(1.0) == 2
    assert jax.vmap(step, (None, 0))(state, jnp.ones(3))[0].shape == (3, 2)
    assert jax.jit(step)(state, 2)[0][0] == 2
    with jax.disable_jit():
        assert step(state, 3)[0][0] == 3
    assert state.tolist() == [1, 1]


def test_optax_states_are_matched_field_by_field():
    def step(state):
        return [state[0]._replace(nu=None)], None

    state = [optax.scale_by_adam().init(jnp.ones(2))]
    with pytest.raises(ValueError, match=r"\[0\]\.nu"):
        so.jit(step)(state)
    assert not state[0].nu.is_deleted()


def test_out_shardings_with_a_state_that_grows():
    rows = NamedSharding(mesh_of(), P("x"))
    step = so.jit(lambda state: (state | {"b": state["a"]}, state["a"]), out_shardings=(None, rows))
    state, output = step({"a": jnp.ones(4)})
    assert sorted(state) == ["a", "b"] and output.sharding == rows


def test_a_leaf_stays_in_its_memory():
    host = NamedSharding(mesh_of(), P(), memory_kind="pinned_host")
    step = so.jit(lambda state: (state | {"n": state["n"] + 1}, None))
    state, _ = step({"kept": jax.device_put(jnp.ones(4), host), "n": 0})
    assert step(state)[0]["kept"].sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize(
    ("leaf", "view"),
    [(np.zeros((0, 3), "f"), lambda x: x), (np.ones(2, "uint32"), jax.random.wrap_key_data)],
    ids=["empty", "key data"],
)
def test_a_leaf_that_is_an_argument_in_disguise(leaf, view):
    step, state = so.jit(lambda state, x: (state + 1, x)), jnp.array(leaf)
    for _ in range(3):
        argument = view(state)
        state, _ = step(state, argument)
        assert not argument.is_deleted()
    np.testing.assert_array_equal(state, leaf + 3)


def test_as_a_method_self_is_the_state():
    class Counter(typing.NamedTuple):
        n: int

        @so.jit
        def add(self, by=1):
            return Counter(self.n + by), None

    assert Counter(1).add(5)[0].n == Counter.add(Counter(5))[0].n == 6

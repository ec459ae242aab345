"""What a step takes as static, and the writes that it refuses to lose."""

import dataclasses
import enum
import functools
import pathlib
import types
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import mesh_of
from versions import needs_nnx, nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    dtype: object = jnp.float32


@dataclasses.dataclass(unsafe_hash=True)
class Hashed:
    value: object


class Schedule:
    rate = 1.0

    def __call__(self):
        return self.rate


def test_what_cannot_change_is_static_and_equal_values_compile_once(compiles):
    mode, marker, array = enum.Enum("Mode", "A"), object(), jnp.ones(2)

    def leaves():
        functions = [jax.nn.relu, jnp.tanh, jnp.add, np.sum, abs, functools.partial(abs, 1)]
        values = ["a", b"a", mode.A, marker, ..., range(3), slice(2), pathlib.Path("a")]
        frozen = [frozenset({1}), Frozen((1, Frozen(array))), nn.Dense(2), nn.Dense(2).apply]
        placed = [mesh_of(), jax.P("x"), jax.sharding.NamedSharding(mesh_of(), jax.P())]
        return [*functions, *values, *frozen, *placed, jnp.float32, np.dtype("f"), jax.devices()[0]]

    def takes_statics(count, _):
        return count + 1

    step = so.jit(takes_statics)
    assert step(step(0, leaves()), leaves()) == 2
    assert compiles.count("jit(takes_statics)") == 1


def test_a_linen_module_may_hold_a_list_and_a_change_to_it_is_seen():
    step = so.jit(lambda n, model, library: (n, model.apply({}, library.array(-2.0))))
    model = nn.Sequential([jnp.abs])
    assert step(0, model, jnp)[1] == 2
    model.layers.append(jnp.square)
    assert step(0, model, jnp)[1] == 4


def test_frozen_values_that_python_calls_equal_are_told_apart():
    step = so.jit(lambda n, config: (n, jnp.asarray(config.value)))
    results = [step(0, Frozen(x))[1] for x in (1, 1.0, True)]
    assert [x.dtype.kind for x in results] == ["i", "f", "b"]


@pytest.mark.parametrize(
    ("leaf", "path"),
    [
        (types.SimpleNamespace(rate=1), " is a SimpleNamespace"),
        (Hashed(1), " is a Hashed"),
        (Schedule(), " is a Schedule"),
        (Schedule().__call__, r"\.__self__ is a Schedule"),
        ({1}, " is a set"),
        (np.random.default_rng(0), " is a Generator"),
        (Frozen((1, [2])), r"\.value\[1\] is a list"),
        (Frozen(np.ones(2)), r"\.value is a ndarray"),
        (functools.partial(max, key={}), r"\.keywords\['key'\] is a dict"),
    ],
)
def test_what_could_change_is_refused_by_its_path(leaf, path):
    step, x = so.jit(lambda state, *_, **__: state), jnp.zeros(2)
    for name, call in {
        r"state\['a'\]": lambda: step({"a": leaf, "x": x}),
        r"args\[1\]\[0\]": lambda: step(x, [leaf]),
        r"kwargs\['b'\]": lambda: step(x, b=leaf),
        r"result\[1\]": lambda: so.jit(lambda x: (x, leaf))(x),
        r"state\[1\]": lambda: so.Store([x, leaf]),
        r"args\[1\]": lambda: so.explain(lambda x, _: x, x, leaf),
    }.items():
        with pytest.raises(TypeError, match=f"{name}{path}.*register_dataclass"):
            call()
    assert not x.is_deleted()


def test_it_is_refused_on_a_later_call_too():
    step = so.jit(lambda count, _: count + 1)
    count = step(step(0, 1), 1)
    with pytest.raises(TypeError, match="is a Hashed"):
        step(count, Hashed(1))
    assert count == 2


@needs_nnx
@pytest.mark.parametrize(
    "write",
    [
        lambda m: (m.count.set_value(m.count + 1), m.count[...]),
        lambda m: m.count.set_value(m.count[...].T),
        lambda m: m.count.set_value(m.other[...]),
        lambda m: m.count.set_metadata(tag=1),
        lambda m: m.drop.eval(),
        nnx and nnx.remat(lambda m: m.count.set_value(m.count + 1)),
    ],
)
def test_a_write_outside_the_state_is_refused_unless_its_object_is_returned(write):
    count, other = (nnx.Variable(jnp.eye(2, k=k)) for k in (1, 0))
    model = nnx.Dict(count=count, other=other, drop=nnx.Dropout(0.5))
    with pytest.raises(ValueError, match=r"writes to args\[1\]\.(count|drop).*would be lost"):
        so.jit(lambda n, m: (n, write(m)))(0, model)
    with pytest.raises(ValueError, match=r"writes to state\.(count|drop).*store\.update"):
        so.Store(model).evaluate(write)
    _, returned = so.jit(lambda n, m: (n, (write(m), m)[1]))(0, model)
    write(model)
    assert jax.tree.structure(returned) == jax.tree.structure(model)
    np.testing.assert_array_equal(returned.count[...], model.count[...])


@needs_nnx
def test_a_module_that_nnx_transforms_only_read_is_not_written():
    def read(m):
        return m.w[...].sum()

    def through_everything(m):
        layer = nnx.remat(lambda total, m: total + read(m))
        total = nnx.scan(layer, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(0.0, m)
        total += nnx.cond(total > 0, nnx.jit(read), nnx.remat(read), m)
        return nnx.while_loop(lambda c: c[1] < 13, lambda c: (c[0], layer(c[1], c[0])), (m, total))[
            1
        ]

    model = nnx.Dict(w=nnx.Param(jnp.ones((2, 3))))
    assert so.Store(model).evaluate(through_everything) == 18


def test_a_plain_container_outside_the_state_may_be_edited_except_in_evaluate():
    def take(total, batch):
        return total + batch.pop("x")

    assert so.jit(take)(1, {"x": 2}) == 3
    store = so.Store({"x": 2})
    for write in (functools.partial(take, 1), lambda state: state.update(x=state["x"] + 1)):
        with pytest.raises(ValueError, match=r"state\['x'\].*store\.update"):
            store.evaluate(write)


@needs_nnx
def test_a_variable_in_the_state_and_in_another_argument_is_refused():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"state\.bias is also in another argument"):
        so.jit(lambda model, bias: model)(model, model.bias)


def test_a_static_field_that_keeps_changing_is_named_once():
    step = so.jit(lambda state, rate: state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(7):
            step(TrainState.create(apply_fn=abs, params=jnp.ones(2), tx=optax.sgd(0.1)), i / 2)
    (warning,) = caught
    assert "5 times because state.tx." in str(warning.message)


@needs_nnx
def test_so_is_one_in_nnx_modules():
    from stateops.nnx import as_step

    step, model = as_step(lambda model, optimizer: None), nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.warns(RuntimeWarning, match=r"because state\[1\]\.tx\."):
        for _ in range(5):
            step((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))


def test_a_field_that_changes_with_the_shapes_is_not_blamed(recwarn):
    step = so.jit(lambda x, name: x)
    for size in range(1, 7):
        step.trace(jnp.zeros(size), str(size))
    assert not recwarn


def test_a_static_argument_may_have_a_shape_that_is_no_array_s():
    step = so.jit(lambda total, mesh: total + mesh.size, static_argnums=1)
    assert step(step(step(0, mesh_of()), mesh_of()), mesh_of()) == 3 * mesh_of().size

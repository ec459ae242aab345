"""`stateops.jit` on steps of any signature, and with leaves that aren't arrays."""

import copy
import dataclasses
import gc
import typing
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, pointers
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import needs_nnx, nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Result(typing.NamedTuple):
    loss: object
    state: object


SHAPES = {
    "alone": lambda state, y: state,
    "first of three": lambda state, y: (state, y, 2 * y),
    "last": lambda state, y: (y, state),
    "in the middle": lambda state, y: (y, state, {"y": y}),
    "in a named tuple": lambda state, y: Result(y, state),
    "nested": lambda state, y: (y, (y, state)),
}


@pytest.mark.parametrize("shaped", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_the_state_keeps_its_buffer_wherever_it_is_returned(shaped, ahead_of_time):
    def fun(x, scale, state):
        return shaped({"w": state["w"] + x * len(scale)}, -x)  # `y` has the shape of the leaf

    x, state = jnp.ones(4), {"w": jnp.zeros(4)}
    expected, where = fun(x, "ab", state), pointers(state["w"])
    step = so.jit(fun, state_argnums=2, static_argnums=1)
    result = (
        step.lower(x, "ab", state).compile()(x, state) if ahead_of_time else step(x, "ab", state)
    )
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    np.testing.assert_array_equal(*map(jax.tree.leaves, (result, expected)))
    (leaf,) = [y for y in jax.tree.leaves(result) if y[0] == 2]
    assert pointers(leaf) == where and state["w"].is_deleted() and not x.is_deleted()


def train(params, count, x):
    return x.sum(), count + 1, {"w": params["w"] - x}


def test_several_states_compile_once_and_may_come_by_keyword(compiles):
    step, params, count = so.jit(train, state_argnums=(0, 1)), {"w": np.ones(2, "f")}, 0
    for _ in range(2):
        _, count, params = step(params, count, jnp.ones(2))
        _, count, params = step(params, x=jnp.ones(2), count=count)
    assert (count, params["w"][0], compiles.count("jit(train)")) == (4, -3, 2)


def test_each_guarantee_holds_for_a_later_state():
    step = so.jit(
        lambda a, b, grow=False: (a, {"w": b["w"][1:] if grow else b["w"] + 1}),
        state_argnums=(0, 1),
        static_argnames="grow",
    )
    shared = jnp.zeros(3)
    a, b = step([shared], {"w": shared})
    assert (a[0][0], b["w"][0]) == (0, 1)
    with pytest.raises(ValueError, match=r"b\['w'\] after step .* is float32\[2\]"):
        step(a, b, grow=True)
    a, _ = step(a, b)
    with pytest.raises(RuntimeError, match=r"stale b\['w'\]: step <lambda> consumed it"):
        step(a, b)
    assert not a[0].is_deleted()


def test_an_ambiguous_place_asks_for_state_outnums():
    def both(x):
        return x + 1, x - 1, 0

    x = jnp.zeros(2)
    with pytest.raises(ValueError, match=r"result\[0\] and result\[1\].*state_outnums"):
        so.jit(both)(x)
    store = so.Store(x)
    assert store.run(so.jit(both, state_outnums=1))[0][0] == 1 and store.state[0] == -1
    assert store.run(lambda x: both(x)[:2])[0] == -2 and store.state[0] == 0  # (state, output)


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({"state_argnums": (0, 0)}, (), ValueError, "different ones"),
        ({"state_argnums": -1}, (), ValueError, "0 or more"),
        ({"state_argnums": "params"}, (), TypeError, "must be an integer"),
        ({"state_argnums": (0, 1), "state_outnums": 0}, (), ValueError, "one position for each"),
        ({"state_argnums": 1, "static_argnames": "count"}, (), ValueError, "can't be static"),
        ({"state_argnums": 2}, (1,), TypeError, "as argument 2"),
        ({"state_outnums": 3}, ({"w": 1.0}, 0, np.ones(())), TypeError, "returned 3 values"),
        ({"state_argnums": 1, "in_shardings": (None,)}, (), ValueError, "in_shardings has 1 "),
        ({"state_outnums": 2, "out_shardings": (None,) * 2}, (), ValueError, "out_shardings has 2"),
    ],
)
def test_bad_options_are_refused(options, args, error, message):
    with pytest.raises(error, match=message):
        so.jit(train, **options)(*args)


def test_shardings_options_follow_the_state():
    rows, whole = (NamedSharding(mesh_of(), spec) for spec in (P("x"), P()))
    options = {"state_argnums": 1, "in_shardings": (whole, rows), "out_shardings": (rows, None)}
    step = so.jit(lambda x, state: (x, [state[0] + x]), state_outnums=1, **options)
    y, state = step(np.ones(4), [jnp.zeros(4)])
    assert y.sharding == state[0].sharding == rows
    with pytest.raises(ValueError, match="Give state_outnums"):
        so.jit(lambda x, state: (x, [state[0] + x]), **options)(np.ones(4), state)


def test_a_step_with_its_state_last_can_be_exported():
    step, params = so.jit(train, state_argnums=(0, 1)), {"w": jnp.ones(2)}
    exported = jax.export.export(step)(params, 0, jnp.ones(2))
    assert exported.call(params, 0, jnp.ones(2))[2]["w"].tolist() == [0, 0]


def test_leaves_that_are_not_arrays_are_static(compiles):
    def apply(state, how):
        return state | {"w": state["act"](state["w"] - 1)}, (how["name"], how["by"] + 1)

    step, state = so.jit(apply), {"w": jnp.array([3.0, 0.0]), "act": jax.nn.relu}
    for _ in range(2):
        state, output = step(state, {"name": "x", "by": 1})
    assert state["act"] is jax.nn.relu and state["w"].tolist() == [1, 0] and output == ("x", 2)
    assert compiles.count("jit(apply)") == 1
    state, _ = step(state | {"act": jnp.negative}, {"name": "y", "by": 1})
    assert state["w"].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"changes state\['act'\].*static"):
        so.jit(lambda state: state | {"act": abs})(state)
    assert so.Store(state).snapshot()["act"] is jnp.negative


def test_a_static_leaf_may_first_appear_among_the_arguments_of_a_later_call():
    step = so.jit(lambda n, x: n + (len(x) if isinstance(x, str) else x))
    assert step(step(step(0, 1), 1), "abc") == 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    x: jax.Array
    scale: float = dataclasses.field(metadata={"static": True})


def test_a_step_never_sees_the_equal_static_field_of_another():
    unrelated = so.jit(lambda s: s)
    unrelated(Scaled(jnp.array([1]), 1000))
    state, product = so.jit(lambda s: (s, s.x * s.scale))(Scaled(jnp.array([3_000_000]), 1000.0))
    assert type(state.scale) is float and product[0] == 3e9


def test_leaves_with_one_path_keep_their_own_values():
    class Pair:
        def __init__(self, *items):
            self.items = items

    key = jax.tree_util.GetAttrKey("items")
    jax.tree_util.register_pytree_with_keys(
        Pair, lambda p: ([(key, x) for x in p.items], None), lambda _, items: Pair(*items)
    )
    assert so.jit(lambda s: jax.tree.map(lambda x: x + 1, s))(Pair(10, 20)).items == (11, 21)


@needs_nnx
def test_tied_weights_stay_tied():
    def bump(model):
        model.embed[...] += 1
        return model, model.head[0]

    model = nnx.Dict(embed=(tied := nnx.Param(jnp.zeros(4))), head=tied)
    step = so.jit(bump)
    for expected in (1, 2, 3):
        model, seen = step(model)
        assert seen == expected and model.embed is model.head


@needs_nnx
def test_a_write_to_a_variable_outside_the_state_is_refused_unless_it_is_returned():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"args\[1\].*would be lost.*as_step"):
        so.jit(lambda n, rngs: (n, rngs.normal(())))(0, rngs)
    _, (_, rngs) = so.jit(lambda n, rngs: (n, (rngs.normal(()), rngs)))(0, rngs)
    assert rngs.default.count[...] == 1


def test_a_deleted_argument_is_named_by_its_position():
    (gone := jnp.ones(2)).delete()
    with pytest.raises(RuntimeError, match=r"stale args\[2\]"):
        so.jit(lambda x, a, b: x + a + b)(jnp.ones(2), 1.0, gone)


def test_an_array_that_a_step_reads_as_a_python_number_survives():
    count = jnp.int32(2)

    def repeat(x):
        return x + len(range(int(count)))

    assert so.jit(lambda x: repeat(x))(count) == 4 and count == 2


def test_closed_over_arrays_are_freed_with_the_step():
    def use(weights):
        step = so.jit(lambda x: x + weights)
        step(step(jnp.ones(1000)))
        return weakref.ref(weights)

    references = [use(jnp.full(1000, float(i))) for i in range(3)]
    for _ in range(4):
        gc.collect()
    assert not any(ref() is not None for ref in references)


def test_a_step_is_its_own_copy():
    step = so.jit(lambda n: n + 1)
    assert copy.deepcopy([step])[0](copy.copy(step)(0)) == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares memory with NumPy")
def test_a_numpy_view_that_stops_donation_is_reported_and_loses_nothing(recwarn):
    step = so.jit(lambda s: {"x": s["x"].at[0].add(1)})
    state = step(step({"x": np.zeros(1 << 16, "f")}))
    assert not recwarn
    for action in ("always", "error"):
        view = np.asarray(state["x"])
        warnings.simplefilter(action)
        state = step(state)
        assert "copied state['x'] (256.0 KiB), because a NumPy view" in str(recwarn.pop().message)
    assert (view[0], state["x"][0]) == (3, 4)

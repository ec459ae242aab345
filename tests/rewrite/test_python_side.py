"""To Python, a call through `in_place` is a plain call."""

import collections
import contextlib
import dataclasses
import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import table
from helpers import mesh_of
from jax import lax
from versions import require_nnx

import stateops as so
from stateops._core.interception import intercepting
from stateops._rewrite import primitive

CONTEXTS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.tree.map(lambda y: y[0], jax.vmap(f)(x[None])),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[0],
}
LOG = []
Pair = collections.namedtuple("Pair", "first second")
helper = types.ModuleType("helper")
exec("def keep(x):\n    global kept\n    kept = x", vars(helper))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Sampler:
    last = None

    def run(self, x):
        self.samples = {"z": x + 1, "a": [Pair(x + 2, (Frozen(x + 3),))]}
        self.log(x)

    def log(self, x):
        type(self).last = x + 4
        LOG.append(x + 5)
        helper.keep(x + 6)


@pytest.mark.parametrize("context", CONTEXTS)
def test_every_array_that_it_stores_is_usable_and_it_runs_once(context):
    def outer(x):
        sampler, queue, cell, calls = Sampler(), collections.deque(), None, []

        def fun(x, queue):
            nonlocal cell
            calls.append(None)
            sampler.run(x)
            cell = x + 7
            queue.append(functools.partial(jnp.add, x + 8))
            y = x + 9
            return lambda: y

        closure = so.in_place(fun)(x, queue=queue)
        (pair,) = sampler.samples["a"]
        assert list(sampler.samples) == ["z", "a"] and type(pair) is Pair and len(calls) == 1
        stored = sampler.samples["z"], pair.first, pair.second[0].x, Sampler.last, LOG.pop()
        Sampler.last = None
        return jnp.stack([*stored, vars(helper).pop("kept"), cell, queue[0](0), closure()])

    assert CONTEXTS[context](outer)(jnp.zeros(())).tolist() == list(range(1, 10))


@pytest.mark.parametrize("context", ["eager", "jit"])
def test_containers_keep_their_identity_order_and_python_values(context):
    def edit(state, other):
        state["at"] += 1
        state["loss"] = loss = state.pop("x").sum()
        return {"z": loss, 1: state, "a": other}

    def outer(x):
        state, other = {"x": x, "at": 0}, [x]
        result = so.in_place(edit)(state, other)
        assert list(result) == ["z", 1, "a"] and list(state) == ["at", "loss"]
        assert result[1] is state and result["a"] is other and other[0] is x
        assert state["at"] == 1 and type(state["at"]) is int and state["loss"] is result["z"]
        return state["loss"]

    assert CONTEXTS[context](outer)(jnp.ones(3)) == 3


def test_changes_before_an_error_are_kept():
    def fail(state):
        state["x"] += 1
        raise KeyError

    @jax.jit
    def outer(state):
        with contextlib.suppress(KeyError):
            so.in_place(fail)(state)
        return state

    assert outer({"x": 1})["x"] == 2


@pytest.mark.parametrize("context", ["eager", "jit"])
def test_nnx_objects_may_be_changed_wherever_they_come_from(context):
    nnx = require_nnx()

    def outer(x):
        model = nnx.Dict(count=nnx.Variable(x), drop=nnx.Dropout(0.5))

        def fun():
            nnx.jit(lambda model: model.count.set_value(model.count + 1))(model)
            model.drop.eval()
            model.new = nnx.Variable(model.count * 3)

        so.in_place(fun)()
        model.new[...] += 1
        assert model.drop.deterministic
        return model.new[...]

    assert CONTEXTS[context](outer)(jnp.ones(())) == 7


def test_a_tracer_out_of_reach_raises_and_names_the_way_out(monkeypatch):
    monkeypatch.setattr(sys, "hidden", None, raising=False)

    @jax.jit
    def outer(x):
        so.in_place(lambda x: setattr(sys, "hidden", x + 1))(x)
        return sys.hidden + 1

    with pytest.raises(jax.errors.UnexpectedTracerError, match="in_place_all"):
        outer(1)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.sweep(1)
def test_it_leaks_no_tracer(context):
    def outer(x):
        state = {"x": x}
        so.in_place(lambda state: state.update(x=lax.cond(True, abs, abs, state["x"] - 2)))(state)
        return state["x"]

    with jax.check_tracer_leaks(True):
        assert CONTEXTS[context](outer)(jnp.ones(())) == 1


def masked(x, i):
    return jnp.where(i > 0, x.at[i].set(1), x)


COMPILED = jax.jit(masked)
PROGRAMS = {
    "jit": COMPILED,
    "scan": lambda x, i: lax.scan(lambda x, _: (masked(x, i), None), x, length=2)[0],
    "while": lambda x, i: lax.while_loop(lambda x: x[3, 0] != 1, lambda x: masked(x, i), x),
    "cond": lambda x, i: lax.cond(i > 1, masked, lambda x, _: x, x, i),
    "custom rule": jax.custom_jvp(COMPILED),
    "step": lambda x, i: so.Store(x).evaluate(COMPILED, i),
}
PROGRAMS["custom rule"].defjvps(lambda t, *_: t, None)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_eager_call_may_branch_on_values_and_rewrites_what_it_runs(name, monkeypatch):
    args, rules, rewrite = (table(), jnp.int32(3)), [], primitive.rewrite
    expected = PROGRAMS[name](*args)  # so it is already compiled

    def spy(jaxpr, target):
        new, notes = rewrite(jaxpr, target)
        rules.append(new is not jaxpr)
        return new, notes

    monkeypatch.setattr(primitive, "rewrite", spy)
    primitive._cache.clear()
    actual = so.in_place(lambda x, i: PROGRAMS[name](x, i) if i > 0 else None)(*args)
    np.testing.assert_array_equal(actual, expected)
    assert any(rules)


def test_blocks_of_interception_nest_and_end():
    seen, add = [], jax.jit(lambda x: x + 1)

    def noting(label):
        return intercepting(observe=lambda *_: seen.append(label))

    x = add(jnp.ones(2))
    with noting("outer"):
        add(x), add(x)
        with noting("inner"):
            add(x)
    add(x)
    assert seen == ["outer", "outer", "inner", "outer"]


def test_steps_and_operators_are_still_eager_inside_an_eager_call():
    step = so.jit(lambda x: x + 1)
    rows = jax.sharding.NamedSharding(mesh_of(explicit=True), jax.P("x"))

    @so.in_place
    def run(x, sharded):
        return step(step(x)), so.at(sharded)[1].set(5)

    x = jnp.zeros(2)
    y, sharded = run(x, jnp.zeros(4, device=rows))
    assert x.is_deleted() and y.tolist() == [2, 2] and sharded.tolist() == [0, 5, 0, 0]

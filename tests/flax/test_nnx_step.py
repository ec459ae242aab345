import dataclasses
import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import mesh_of, normal, pointers
from jax.sharding import NamedSharding, PartitionSpec
from versions import require_nnx

import stateops as so

nnx = require_nnx()

from stateops.nnx import as_step  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Tied(nnx.Module):
    def __init__(self, width=4):
        rngs = nnx.Rngs(0)
        self.first, self.last = (nnx.Linear(width, width, rngs=rngs) for _ in range(2))
        self.last.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def training(width=4):
    model = Tied(width)
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def train(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


class Config:
    def __init__(self):
        self.extra, self.more, self.array = 0, [], jnp.zeros(())


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(3), by=1)
        self.factor, self.table, self.extras = 1, jnp.zeros(3), nnx.List()
        self.offsets, self.flags, self.named = [0], set(), nnx.data({"a": nnx.Variable(0.0)})
        self.config, self.log = Config(), logging.getLogger(__name__)


def count(m):
    extra = sum(x[...] for x in [*m.extras, *m.named.values()]) + sum(m.offsets) + len(m.flags)
    extra += m.config.extra + sum(m.config.more) + m.config.array
    m.count[...] += m.factor * m.count.by + m.table + extra + getattr(m, "new", 0)
    return m.count[...][0]


def test_training_matches_nnx_jit_and_keeps_weights_tied(compiles):
    state, reference, x = training(), training(), normal(8, 4)
    step, stock = as_step(train), nnx.jit(train)
    expected = [stock(*reference, x) for _ in range(4)]
    kernel, losses = state[0].first.kernel, [step(state, x)[1]]
    before = pointers(kernel[...])
    compiles.clear()
    for _ in range(3):
        returned, loss = step(state, x)
        losses.append(loss)
    assert not compiles
    assert returned is state
    assert state[0].first.kernel is state[0].last.kernel is kernel
    assert pointers(kernel[...]) == before
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(kernel[...], reference[0].last.kernel[...], rtol=1e-4)
    assert state[1].step[...] == state[0].dropout.rngs.count[...] == 4


def test_a_variable_shared_between_modules_sees_both_writes():
    a, b = Counter(), Counter()
    b.count = a.count
    assert as_step(lambda a, b: [count(a), count(b)])((a, b))[1] == [1, 2]
    assert b.count is a.count and a.count[0] == 2


def test_variables_that_share_only_a_buffer_stay_independent():
    a = Counter()
    b = nnx.clone(a)
    as_step(lambda a, b: count(a))((a, b))
    assert (a.count[0], b.count[0]) == (1, 0)


CHANGES = {
    "value": lambda m: m.count.set_value(m.count[...] + 10),
    "static": lambda m: setattr(m, "factor", 11),
    "metadata": lambda m: m.count.set_metadata(by=11),
    "all metadata": lambda m: m.count.set_metadata({"by": 11}),
    "bare array": lambda m: setattr(m, "table", jnp.full(3, 10.0)),
    "new attribute": lambda m: setattr(m, "new", 10),
    "appended": lambda m: m.extras.append(nnx.Variable(10.0)),
    "static list item": lambda m: m.offsets.__setitem__(0, 10),
    "static list length": lambda m: m.offsets.append(10),
    "static set": lambda m: m.flags.update(range(10)),
    "dict item": lambda m: m.named.update(a=nnx.Variable(10.0)),
    "dict key": lambda m: m.named.update(b=m.named.pop("a"), c=nnx.Variable(10.0)),
    "configuration": lambda m: setattr(m.config, "extra", 10),
    "nested configuration": lambda m: m.config.more.append(10),
    "configured array": lambda m: setattr(m.config, "array", jnp.full((), 10.0)),
    "update": lambda m: nnx.update(m, {"count": jnp.full(3, 12.0)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change):
    m, step = Counter(), as_step(count)
    step(m), step(m)
    CHANGES[change](m)
    assert step(m)[1] == m.count[0] == 13


def test_an_equal_variable_in_place_of_another_is_seen_without_compiling(compiles):
    m, step = nnx.Dict(count=nnx.Variable(0)), as_step(lambda m: m.count.set_value(m.count + 1))
    step(m)
    old, m.count = m.count, nnx.Variable(jnp.copy(m.count[...]))
    compiles.clear()
    step(m)
    assert not compiles
    assert (old[...], m.count[...]) == (1, 2)


def test_a_change_in_a_slotted_container_is_seen():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(slots=True)
    class Box:
        item: nnx.Variable

    m, step = nnx.Dict(box=nnx.data(Box(nnx.Variable(1)))), as_step(lambda m: m.box.item[...])
    assert [step(m)[1], step(m)[1]] == [1, 1]
    m.box.item = nnx.Variable(2)
    assert step(m)[1] == 2


def test_train_and_eval_each_compile_once_and_untying_is_seen(compiles):
    model, x, step = Tied(), normal(8, 4), as_step(lambda model, x: model(x))
    for _ in range(2):
        compiles.clear()
        model.train()
        noisy = step(model, x)[1]
        model.eval()
        plain = step(model, x)[1]
    assert not compiles
    np.testing.assert_allclose(plain, model(x), atol=1e-5)
    assert not np.allclose(noisy, plain)
    model.last.kernel = nnx.Param(jnp.zeros((4, 4)))
    assert not step(model, x)[1].any()


REFUSED = {
    r"state\.count after step": lambda m: m.count.set_value(jnp.zeros(4)),
    r"changes state\.factor,": lambda m: setattr(m, "factor", 2),
    r"changes state\.table,": lambda m: setattr(m, "table", m.table + 1),
    r"changes state\.seen,": lambda m: setattr(m, "seen", nnx.Intermediate(m.table)),
    r"changes state\.extras": lambda m: m.extras.append(nnx.Variable(0)),
    r"changes state\.named\.a,": lambda m: m.named.update(a=m.count),
    "invalid literal": lambda m: int("the user's own error"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_call_leaves_the_modules_as_they_were(message):
    m, step = Counter(), as_step(count)
    step(m)
    with pytest.raises(ValueError, match=message):
        as_step(lambda m: (count(m), REFUSED[message](m)))(m)
    assert step(m)[1] == 2


def test_what_is_sown_can_be_captured():
    run = nnx.capture(lambda m: m.sow(nnx.Intermediate, "seen", count(m)), nnx.Intermediate)
    _, (_, captured) = as_step(run)(Counter())
    assert captured["seen"].get_value() == (1,)


def test_later_arguments_are_read_only_and_not_donated():
    m, other = Counter(), Counter()
    as_step(lambda m, other: m.count.set_value(other.count + m.table + 5))(m, other)
    assert (m.count[0], other.count[0], m.table[0]) == (5, 0, 0)
    with pytest.raises(ValueError, match=r"kwargs\['rngs'\].*count.*would be lost"):
        as_step(lambda m, rngs: rngs.normal(()))(m, rngs=nnx.Rngs(0))
    other.count = m.count
    with pytest.raises(ValueError, match=r"state\.count is also in a later argument"):
        as_step(lambda m, other: None)(m, other)


def test_bad_states_are_refused():
    step = as_step(count)
    for state in ([Counter()], (Counter(), jnp.ones(2)), (), nnx.Variable(0)):
        with pytest.raises(TypeError, match="an NNX module or a tuple of them"):
            step(state)
    with pytest.raises(TypeError, match="2 modules, more than count takes"):
        step((Counter(), Counter()))
    with pytest.raises(TypeError, match=r"at \.x has ref=True"):
        step(nnx.Dict(x=nnx.Variable(jnp.ones(2), ref=True)))
    with pytest.raises(TypeError, match="needs a function"):
        as_step(Tied())
    m = Counter()
    so.jit(lambda x: x + 1)(step(m)[0].count[...])
    with pytest.raises(RuntimeError, match=r"stale state\.count: step <lambda> consumed it"):
        step(m)


@pytest.mark.parametrize("options", [{"static_argnames": "times"}, {"static_argnums": 1}])
def test_static_arguments_work_by_position_and_by_name(options):
    @as_step(**options)
    def step(a, b, times):
        return [count(a) for _ in range(times)][-1]

    state = Counter(), Counter()
    assert [step(state, 2)[1], step(state, times=3)[1]] == [2, 5]


def test_a_step_works_under_other_transformations():
    m, step = Counter(), as_step(count)
    assert nnx.jit(lambda m: step(m)[1])(m) == m.count[0] == 1
    m, counts = jax.lax.scan(lambda m, _: step(m), m, length=2)
    assert counts.tolist() == [2, 3]
    with jax.disable_jit():
        assert step(m)[1] == 4
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(lambda: step(m)[1])()
    assert step(m)[1] == 5


def test_a_step_does_not_keep_modules_alive():
    m, step = Counter(), as_step(count)
    step(m)
    value = weakref.ref(m.count[...])
    del m
    gc.collect()
    assert value() is None


def test_sharding_is_kept():
    sharding = NamedSharding(mesh_of((3,)), PartitionSpec("x"))
    m, step = Counter(), as_step(count)
    m.count.set_value(jax.device_put(m.count[...], sharding))
    assert [step(m)[1], step(m)[1]] == [1, 2]
    assert m.count[...].sharding == sharding


def test_explain_judges_a_step_by_the_paths_in_its_modules():
    state = nnx.eval_shape(lambda: training(256))
    paths = [x.path for x in so.assert_in_place(as_step(train), state, jnp.ones((8, 256))).leaves]
    assert "state[0].first.kernel" in paths and "state[0].last.kernel" not in paths

    @as_step
    def swap(m):
        a, b = m.a[...], m.b[...]
        m.a[...], m.b[...] = b, a

    m = nnx.Dict({name: nnx.Variable(jnp.ones(1 << 16)) for name in "ab"})
    assert not so.explain(strict=True)(swap, m).ok
    assert swap.lower(m).compile().memory_analysis().alias_size_in_bytes == 2 << 18


def test_in_shardings_names_the_array_that_it_cannot_place():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.table = jnp.ones(2)
    step = as_step(lambda model: model.table, in_shardings=(model.table.sharding,))
    with pytest.raises(ValueError, match=r"state\.table"):
        step(model)

"""What a user holds stays valid, and what an interrupt or an error takes can be had back."""

import copy
import gc
import itertools
import pickle
import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, pointers
from jax.experimental import io_callback
from versions import holds, needs_nnx, nnx

import stateops as so
from stateops._steps import interrupts

if nnx:
    from stateops.nnx import as_step, update_caches

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def no_collector():
    """Only reference counts free objects, so a cycle of ours would show as a copy or a leak."""
    gc.disable()
    yield
    gc.enable()


def new_state():
    return {"key": jax.random.key(0), "n": jnp.zeros(()), "w": jnp.zeros(1024)}


@so.jit
def step(state, by=1.0):
    key = jax.random.fold_in(state["key"], 1)
    return {"key": key, "n": state["n"] + 1, "w": state["w"] + by}, state["n"]


def look_at(x):
    """Reads a number. jax 0.11.2 itself won't donate an array that `float` has seen."""
    return float(x + 0) if holds("float pins an array's buffer") else float(x)


def addresses(tree):
    return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)]


def test_what_is_kept_of_a_store_stays_valid_and_nothing_else_is_copied(no_collector):
    store = so.Store(new_state())
    for i in range(0, 6, 2):
        best = store.state
        store.run(step)
        data, w = jax.random.key_data(store.state["key"]), store.state["w"]
        where = pointers(store.state["n"])
        store.run(step)
        assert (best["w"][0], w[0], store.state["w"][0]) == (i, i + 1, i + 2)
        assert not best["key"].is_deleted() and not data.is_deleted()
        assert pointers(store.state["n"]) == where


def test_a_step_that_is_called_on_what_a_store_has_lent_leaves_the_store_whole():
    store, double = so.Store(new_state()), so.jit(lambda w: 2 * w)
    store.run(step)
    tried, _ = step(store.state, 5.0)
    assert tried["w"][0] == 6 and double(store.state["w"])[0] == 2
    own = tried["w"]
    step(tried)
    assert own.is_deleted()  # it is the caller's, and is donated as ever
    store.run(step)
    assert store.state["w"][0] == 2


def test_looking_at_a_store_costs_no_copy(no_collector):
    store = so.Store(new_state())
    where = addresses(store.state)
    for by in (1.0, 1.0, jnp.ones(1), 1.0):
        repr(store), look_at(store.state["n"]), store.evaluate(lambda s: s["n"]), store.snapshot()
        so.explain(step, store.state)
        store.run(step, by)
    assert addresses(store.state) == where


def model_with(extra):
    model = nnx.Dict(n=nnx.Variable(jnp.zeros(())), w=nnx.Param(jnp.zeros(1024)))
    if extra:
        model.rngs, model.ring = nnx.Rngs(0), nnx.Variable(so.RingBuffer.create(4, 0.0))
    return model


def advance(model, by=1.0):
    model.n[...] += 1
    model.w[...] += by
    if hasattr(model, "ring"):
        model.ring.set_value(model.ring.get_value().push(model.rngs.normal((1,))))


@needs_nnx
@pytest.mark.parametrize("extra", [False, True], ids=["arrays", "keys and containers"])
def test_what_is_kept_of_modules_stays_valid_and_looking_costs_no_copy(extra, no_collector):
    model, run = model_with(extra), as_step(advance)
    where = addresses(model)
    for by in (1.0, 1.0, jnp.ones(1)):
        look_at(model.n[...]), nnx.state(model)
        run(model, by)
    assert addresses(model) == where
    raw = lambda model: {name: x.get_raw_value() for name, x in nnx.to_flat_state(nnx.state(model))}  # noqa: E731
    for keep in (nnx.clone, lambda model: nnx.to_pure_dict(nnx.state(model)), raw):
        kept, before = keep(model), float(model.n[...])
        run(model), run(model)
        assert not any(x.is_deleted() for x in jax.tree.leaves(kept))
        assert before in [x.item() for x in jax.tree.leaves(kept) if x.dtype == "f" and not x.ndim]
    assert model.n[...] == 9


@needs_nnx
def test_modules_kept_from_a_store_stay_valid_under_any_kind_of_step():
    model = model_with(True)
    model.table = jnp.ones(3)
    store, live, pure = so.Store(model), as_step(advance), so.jit(lambda m: (m, advance(m)))
    for i, (first, second) in enumerate(itertools.product([live, pure], repeat=2)):
        best = store.state
        store.run(first), store.run(second)
        assert best.n[...] == 2 * i and not any(x.is_deleted() for x in jax.tree.leaves(best))
    best.eval()
    best.n[...] = 0
    assert store.state.n[...] == 8


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s.update(n=5),
        lambda s: s.update(n=jnp.copy(s["n"])),
        lambda s: s.pop("n"),
        lambda s: s["log"].append(1),
    ],
)
def test_an_edit_of_a_container_raises_at_the_next_use(edit):
    store = so.Store({"n": 0, "log": []})
    uses = [lambda: store.run(lambda s: s), store.snapshot, lambda: store.evaluate(len)]
    for use in (*uses, lambda: store.state):
        edit(store.state)
        with pytest.raises(ValueError, match=r"store\.state\['(n|log)'\].* edited.*store\.update"):
            use()
        assert store.state == {"n": 0, "log": []}
    (edited := store.state)["n"] = 7
    store.restore(edited)
    assert store.state["n"] == 7


def dropout_model():
    return nnx.Dict(drop=nnx.Dropout(0.5), metric=nnx.metrics.Average(), w=nnx.Param(jnp.ones(2)))


@needs_nnx
def test_a_write_to_an_nnx_object_raises_at_once_and_reading_it_does_not():
    store = so.Store(dropout_model())
    for write in (lambda m: m.eval(), lambda m: m.metric.reset(), lambda m: m.w.set_value(0)):
        with pytest.raises(ValueError, match=r"store\.state\..* read-only.*store\.update"):
            write(store.state)
    total = lambda m: m.w[...].sum()  # noqa: E731
    assert nnx.jit(total)(store.state) == 2 and nnx.grad(total)(store.state)["w"][0] == 1
    for own in (nnx.clone, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        own(store.state).metric.reset()
    assert store.evaluate(total) == 2
    nnx.jit(lambda m: m.w.set_value(m.w + 1))(store.state)
    with pytest.raises(ValueError, match=r"store\.state\.w.* edited"):
        store.snapshot()
    kept = store.state
    del store
    gc.collect()
    kept.eval()


@needs_nnx
def test_update_takes_whatever_is_done_to_modules(compiles):
    model = dropout_model()
    model.kv = nnx.Variable(so.KVCache.create(1, 4, 1, 2).append(*[jnp.ones((1, 1, 1, 2))] * 2))
    store, weights = so.Store((model, nnx.Rngs(0))), {"w": np.full(2, 3, "f")}
    where = pointers(store.state[0].metric.total[...])
    compiles.clear()
    for _ in range(2):
        store.update(lambda state: state[0].eval())
    assert not compiles and store.state[0].drop.deterministic and not model.drop.deterministic
    store.update(lambda state, weights: nnx.update(state[0], weights), weights)
    store.update(lambda state: update_caches(lambda cache: cache.reset(), state))
    store.update(lambda state: state[1].normal(()))
    store.update(lambda state: setattr(state[0], "head", nnx.Linear(2, 1, rngs=state[1])))
    with pytest.raises(ZeroDivisionError):
        store.update(lambda state: (state[0].train(), 1 / 0))
    with pytest.raises(TypeError, match="edits the state or returns the next"):
        store.update(lambda state: state[0].w[...] + 1)
    weights["w"][:] = 0
    store.run(as_step(lambda model, rngs: model.w.set_value(model.w + 1)))
    held, rngs = store.state
    assert held.w[0] == 4 and held.kv.lengths[0] == 0 and held.head.kernel.shape == (2, 1)
    assert held.drop.deterministic and rngs.default.count[...] == 3
    assert pointers(held.metric.total[...]) == where


def test_update_takes_an_edit_of_a_plain_state_too():
    store = so.Store({"n": 1})
    store.update(lambda state: state.update(n=state["n"] + 1))
    assert store.state["n"] == 2
    with pytest.raises(TypeError, match="returned a NoneType"):
        store.update(lambda state: None)


def test_recover_follows_one_call_and_says_when_it_cannot():
    first = new_state() | {"n": 0.0}
    assert so.recover(first) is first
    step(first)
    second = so.recover(first)
    step(second)
    third = so.recover(second)
    assert third["n"] == 2 and third["key"].dtype == first["key"].dtype
    with pytest.raises(RuntimeError, match=r"stale state.*stateops\.recover"):
        step(second)
    with pytest.raises(RuntimeError, match="a later call consumed that too"):
        so.recover(first)
    with pytest.raises(ValueError, match="not a part of it"):
        so.recover(second["w"])
    (gone := jnp.ones(2)).delete()
    with pytest.raises(RuntimeError, match="something other than a stateops step"):
        so.recover(gone)


def test_recover_takes_several_states_and_one_that_grows():
    both = so.jit(lambda a, b: (b | {"new": 1}, [a[0] + 1]), state_argnums=(0, 1))
    a, b = [jnp.zeros(2)], {"x": jnp.ones(3), "f": abs}
    both(a, b)
    new_a, new_b = so.recover((a, b))
    assert new_a[0][0] == 1 and sorted(new_b) == ["f", "new", "x"] == sorted(so.recover(b))


@pytest.mark.parametrize("rotated", [False, True])
def test_a_stale_state_keeps_at_most_one_result_alive(rotated, no_collector):
    run = so.jit(lambda xs: ([x + 1 for x in xs], xs[0] * 2))
    state = first = [jnp.zeros(2), jnp.zeros(2)]
    references = []
    for _ in range(5):
        state, output = run([state[1], jnp.zeros(2)] if rotated and references else state)
        references += map(weakref.ref, (*state, output))
    del state, output
    assert first[0].is_deleted() and not any(ref() is not None for ref in references)


def risky(state, at):
    w = so.sequence_slice(jnp.ones(1), state["w"], 1, 0, at, mode="raise")
    return {"n": state["n"] + 1, "w": w}, None


@pytest.mark.parametrize("sharded", [False, True])
def test_mode_raise_leaves_a_whole_state(sharded):
    rows = jax.sharding.NamedSharding(mesh_of(), jax.P("x")) if sharded else None
    state = {"n": 0, "w": jnp.zeros(4, device=rows)}
    store, run = so.Store(state), so.jit(risky)
    for at in (0, 1):
        with pytest.raises(IndexError, match=r"segment 0 .* out of range.*state is whole"):
            store.run(run, 9)
        store.run(run, at)
    assert store.state["n"] == 4 and store.state["w"].tolist() == [1, 1, 0, 0]
    with pytest.raises(IndexError, match="segment 0"):
        run(state, 9)
    assert so.recover(state)["n"] == 1


def test_ordered_effects_stay_in_order_with_those_of_other_programs():
    seen = []

    def log(n, value):
        io_callback(lambda x: seen.append(int(x)), None, value, ordered=True)
        return n + 1

    store, outside = so.Store(0), jax.jit(log)
    for i in range(0, 8, 2):
        store.run(log, i), outside(0, i + 1)
    jax.effects_barrier()
    assert seen == list(range(8))


def loops():
    """For each kind of owner: a function that takes a step, and one that counts the steps taken."""
    box, store = [new_state()], so.Store(new_state())

    def plain():
        box[0], _ = step(box[0])

    def recovered():
        box[0] = so.recover(box[0])
        return box[0]["n"], box[0]["w"]

    yield plain, recovered
    yield lambda: store.run(step), lambda: [store.snapshot()[name] for name in "nw"]
    if nnx:
        model, run = model_with(False), as_step(advance)
        yield lambda: run(model), lambda: (model.n[...], model.w[...])


def test_a_usual_call_takes_neither_python_dispatch_nor_another_thread(monkeypatch):
    for take_step, look in loops():
        take_step(), take_step()
        with monkeypatch.context() as patch, jax.no_tracing():
            patch.delattr(interrupts, "_worker")
            patch.delattr(signal, "signal")
            take_step(), take_step()
        assert look()[0] == 4


def at_each_instruction(take_step, act):
    """Takes steps, with `act` just after a later call or return of a function each time."""
    for moment in itertools.count():
        events = itertools.count()

        def profile(_frame, _event, called, events=events, moment=moment):
            if called is not sys.setprofile and next(events) == moment:
                act()

        try:
            sys.setprofile(profile)
            take_step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
        if next(events) <= moment:
            return


def test_the_state_is_whole_wherever_an_interrupt_comes():
    def interrupt():
        raise KeyboardInterrupt

    for take_step, look in loops():
        take_step(), take_step()
        moments = 0
        for _ in at_each_instruction(take_step, interrupt):
            n, w = look()
            assert n == np.array(w)[0]
            moments += 1
            del n, w
            take_step(), take_step()
        assert moments > 20


def test_a_handler_may_step_and_keep_the_state_at_any_moment():
    store, kept, counts = so.Store(new_state()), [], []

    def handler():
        kept.append(store.state)
        counts.append(int(store.run(step)))

    for _ in at_each_instruction(lambda: counts.append(int(store.run(step))), handler):
        counts.append(int(store.run(step)))
    assert sorted(counts) == list(range(int(store.state["n"])))
    assert len(kept) > 20 and all(x["n"] == x["w"][0] for x in kept)

"""`Store`: what it owns, and what survives an error."""

import copy
import dataclasses
import functools
import gc
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, mesh_of, noise, pointers
from jax.experimental.layout import Format, Layout
from jax.extend.core import get_opaque_trace_state
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from versions import needs_nnx, nnx

import stateops as so


def add(state, by=1):
    return jax.tree.map(lambda x: x + by, state), state["n"]


def new_store(**options):
    return so.Store({"n": 0, "w": jnp.zeros(4)}, **options)


def test_it_threads_a_private_copy_in_place():
    state = {"n": 0, "w": jnp.zeros(4), "host": np.zeros(4, np.float32)}
    store = so.Store(state)
    where = pointers(store.state["w"])
    assert [store.run(add, by=2) for _ in range(3)] == [0, 2, 4]
    assert store.state["w"][0] == 6 and pointers(store.state["w"]) == where
    assert not state["w"].any() and not state["host"].any()


def test_a_snapshot_is_never_consumed():
    store = new_store()
    store.run(add)
    snapshot = store.snapshot()
    for _ in range(2):
        store.run(add, 10)
        assert store.state["n"] == 11
        store.restore(snapshot)
    assert snapshot["n"] == store.state["n"] == 1


def test_an_argument_or_an_output_is_never_consumed():
    store = new_store()
    kept = jnp.ones(4)
    output = store.run(lambda state, w: (state | {"w": w}, w), kept)
    own = store.state["w"]
    store.run(lambda state, w: (state | {"w": state["w"] + w}, None), own)
    store.run(add)
    assert [kept[0], output[0], own[0], store.state["w"][0]] == [1, 1, 1, 3]


class Trainer:
    def step(self, state):
        return add(state)


@pytest.mark.parametrize("mesh", [None, "automatic", "explicit"])
def test_a_step_of_any_kind_is_compiled_once(compiles, mesh):
    trainer, jitted = Trainer(), so.jit(add)
    with jax.set_mesh(mesh and mesh_of(explicit=mesh == "explicit")), jax.enable_x64(bool(mesh)):
        store = new_store()
        for _ in range(3):
            store.run(jitted)
            store.run(trainer.step)
        assert store.state["n"] == 6
    assert (compiles.count("jit(add)"), compiles.count("jit(step)")) == (1, 1)


def test_a_jax_jit_function_keeps_its_static_arguments():
    @functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
    def step(state, name):
        return add(state, len(name))

    store = new_store()
    store.run(step, "abc")
    store.run(step, name="ab")
    assert store.state["n"] == 5


@pytest.mark.parametrize(
    ("step", "args", "error"),
    [
        (lambda state: 1 / 0, (), ZeroDivisionError),
        (add, ("text",), TypeError),
        (add, (jnp.ones((2, 4)),), ValueError),
        (jax.jit(lambda state: 0, donate_argnums=0), (), TypeError),
        ("add", (), TypeError),
    ],
)
def test_a_refused_run_leaves_the_state(step, args, error):
    store = new_store()
    store.run(add)
    with pytest.raises(error) as raised:
        store.run(step, *args)
    assert not any("is lost" in note for note in getattr(raised.value, "__notes__", ()))
    assert store.run(add) == 1


def risky(state, at):
    def check(at):
        if at > 7:
            raise ValueError("a callback of the user's own")
        return at

    # On every device, or the others would wait for the one that has failed.
    checked = functools.partial(jax.pure_callback, check, jax.ShapeDtypeStruct((), "int32"))
    at = jax.shard_map(checked, mesh=mesh_of(), in_specs=P(), out_specs=P(), check_vma=False)(at)
    return state | {"n": state["n"] + 1, "w": state["w"].at[at].set(1)}, None


@pytest.mark.parametrize("where", ["device", "host"])
def test_an_automatic_snapshot_outlives_a_failure(where):
    # A failed callback spoils the later effects of its thread, so it gets one of its own.
    with ThreadPoolExecutor() as threads:
        threads.submit(fail_and_restore, where).result()


def fail_and_restore(where):
    placed = Format(Layout((1, 0)), NamedSharding(mesh_of(), P("x")))
    state = {"n": 0, "w": jnp.zeros(8), "key": jax.random.key(3)}
    state["narrow"] = noise((8,), "bfloat16")
    state["laid"] = jax.device_put(np.arange(16.0).reshape(8, 2), placed)
    store = so.Store(state, snapshot_every=3, snapshot_on=where)
    for at in range(5):
        store.run(risky, at)
    kinds = {x.sharding.memory_kind for x in jax.tree.leaves(store._saved.state)}
    assert kinds == {"pinned_host" if where == "host" else "device"}
    for _ in range(2):
        with pytest.raises(Exception, match=r"store\.restore\(\) to go back"):
            for _ in range(4):
                store.run(risky, 99)
        store.restore()
        assert store.state["n"] == 3 and store.state["w"].sum() == 3
    assert store.state["laid"].format == state["laid"].format
    np.testing.assert_array_equal(store.state["laid"], state["laid"])
    assert store.state["key"] == state["key"]
    assert_bits(store.state["narrow"], state["narrow"])
    store.run(risky, 7)
    assert store.state["w"].sum() == 4


def test_a_lost_state_says_how_to_go_on():
    store = new_store()
    jax.jit(add, donate_argnums=0)(store.state)
    for use in (store.snapshot, lambda: store.run(add)):
        with pytest.raises(RuntimeError, match=r"store\.restore\(state\)"):
            use()
    with pytest.raises(ValueError, match="no automatic snapshot"):
        store.restore()
    store.restore({"n": 5})
    assert store.run(add) == 5


def test_bad_states_and_options_are_refused():
    store, gone = new_store(), jnp.zeros(1)
    gone.delete()
    for state, error, message in [
        ({"w": gone}, RuntimeError, r"\['w'\] has been deleted"),
        ({"w": jax.new_ref(jnp.ones(1))}, TypeError, r"\['w'\] is a jax.Ref"),
        (jax.eval_shape(lambda: [1]), TypeError, r"\[0\] is abstract"),
    ]:
        for use in (so.Store, store.restore):
            with pytest.raises(error, match=message):
                use(state)
    for option, value, error in [
        ("snapshot_every", 0, ValueError),
        ("snapshot_every", 1.5, TypeError),
        ("snapshot_on", "disk", ValueError),
    ]:
        with pytest.raises(error, match=option):
            new_store(**{option: value})
    with pytest.raises(ValueError, match="under a JAX transformation"):
        jax.jit(lambda x: store.run(add, x))(1)
    assert store.run(add) == 0


def test_threads_lose_no_update():
    store, seen, sound = new_store(snapshot_every=50), [], []

    def work():
        for _ in range(200):
            seen.append(int(store.run(add)))
            snapshot = store.snapshot()
            sound.append(snapshot["n"] == snapshot["w"][0] and "deleted" not in repr(store))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(800)) and all(sound)


def test_steps_leave_no_objects_behind():
    store = new_store(snapshot_every=10)

    def objects_after(steps):
        for _ in range(steps):
            store.run(add)
        gc.collect()
        return len(gc.get_objects()), len(jax.live_arrays())

    before, after = objects_after(100), objects_after(2000)
    assert after[0] < before[0] + 100 and after[1] <= before[1]


def test_an_interrupt_as_any_trace_ends_leaves_the_thread_outside_it():
    def interrupted_at(exit_number):
        store, step, exits = so.Store(0), so.jit(lambda n: (n + 1, None)), iter(range(1000))

        def profile(frame, event, _):
            name = frame.f_code.co_qualname
            ending = event == "call" and name == "SetCurrentTraceContextManager.__exit__"
            if ending and get_opaque_trace_state() != outside and next(exits) == exit_number:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)
        try:
            store.run(step)
        except KeyboardInterrupt:
            store.run(step)
            assert store.snapshot() == 1
            return True
        finally:
            sys.setprofile(None)
        return False

    outside, count = get_opaque_trace_state(), 0
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        while interrupted_at(count):
            count += 1
    finally:
        signal.signal(signal.SIGINT, previous)
    assert count > 1


def test_an_uncompiled_step_shares_nothing_with_the_store():
    store, kept = new_store(), jnp.ones(4)
    with jax.disable_jit():
        output = store.run(lambda state: (state | {"w": kept}, state["n"]))
    store.run(add)
    assert (kept[0], output) == (1, 0)


def test_an_unhashable_step_is_compiled_once(compiles):
    @dataclasses.dataclass
    class Adder:
        def __call__(self, state):
            return add(state)

    store, adder = new_store(), Adder()
    assert [store.run(adder) for _ in range(3)] == [0, 1, 2]
    assert compiles.count("jit(__call__)") == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda store: store.restore("checkpoints/7"), "Load a checkpoint first"),
        (lambda store: store.run(lambda state: state, store.state), "passes its state itself"),
        (lambda store: so.jit(add)(store), r"Call store\.run"),
        (lambda store: so.jit(add)(object()), "register_dataclass"),
        (pickle.dumps, r"Save store\.snapshot"),
    ],
)
def test_a_newcomer_s_mistake_names_its_fix(mistake, message):
    store = new_store()
    with pytest.raises(TypeError, match=message):
        mistake(store)
    assert store.state["n"] == 0


def test_a_frozen_step_may_hold_an_array():
    @dataclasses.dataclass(frozen=True)
    class Adder:
        amount: jax.Array

        def __call__(self, state):
            return state + self.amount

    store = so.Store(0)
    store.update(Adder(jnp.int32(3)))
    assert store.state == 3
    with pytest.raises(TypeError, match="needs a function"):
        store.update([])


def test_evaluate_keeps_the_static_arguments_of_a_step():
    step = so.jit(lambda x, word: (x, x + len(word)), static_argnums=1)
    assert so.Store(1).evaluate(step, "abc")[1] == 4


@needs_nnx
def test_an_nnx_step_keeps_its_static_arguments():
    import stateops.nnx

    @stateops.nnx.as_step(static_argnames="word")
    def count(module, word):
        module["n"][...] += len(word)

    store = so.Store(nnx.Dict(n=nnx.Variable(jnp.int32(0))))
    store.run(count, word="abc")
    assert store.state["n"][...] == 3


def test_looking_for_a_nan_keeps_the_state():
    store, step = so.Store(jnp.ones(4)), so.jit(lambda x, by: (x * by / by, None))
    store.run(step, 1.0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        store.run(step, 0.0)
    assert store.state.tolist() == [1] * 4


def test_no_sharding_is_lost_silently():
    rows = NamedSharding(mesh_of(), P("x"))
    store = so.Store({"n": 0, "w": jnp.zeros(4, device=rows)})
    with pytest.raises(TypeError, match=r"stateops\.jit"):
        store.run(jax.jit(add, out_shardings=({"n": None, "w": rows}, None)))
    saved = jax.device_get(store.snapshot())
    store.state["w"].delete()
    store.restore(saved)
    assert store.state["w"].sharding == rows and store.run(add) == 0


def test_a_snapshot_of_host_memory_keeps_a_custom_layout_readable():
    values = np.arange(6, dtype="float32").reshape(2, 3)
    host = NamedSharding(mesh_of((1,)), P(), memory_kind="pinned_host")
    snapshot = so.Store(jax.device_put(values, Format(Layout((1, 0)), host))).snapshot()
    read = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + 0)
    np.testing.assert_array_equal(read(snapshot), values)


def test_update_and_evaluate_need_no_snapshot(compiles):
    def set_n(state, n):
        return so.at(state, "n").set(n)

    def read(state, scale=1):
        return state["w"], state["n"] * scale

    store = new_store()
    where = pointers(store.state["w"])
    for n in (3, 4):
        assert store.update(set_n, n) is None
        w, scaled = store.evaluate(read, scale=2)
        assert scaled == 2 * n
    store.run(add)
    assert not w.any() and pointers(store.state["w"]) == where
    assert (compiles.count("jit(set_n)"), compiles.count("jit(read)")) == (1, 1)
    with pytest.raises(ValueError, match="from a dict into a tuple"):
        store.update(add)
    assert store.evaluate(jax.jit(lambda s, word: s["n"] + len(word), static_argnums=1), "ab") == 7


def test_a_step_of_any_signature_gets_the_state_at_its_positions():
    @so.jit(state_argnums=(2, 0))
    def step(count, x, total):
        return x, count + 1, [total[0] + x], -x

    store = so.Store(([0.0], 0))
    assert store.run(step, 2.0) == (2, -2) and store.state == ([2], 1)
    assert store.run(lambda state: state) is None
    with pytest.raises(TypeError, match="a tuple of 2 items"):
        new_store().run(step, 2.0)


@needs_nnx
def test_tied_weights_stay_tied_in_a_store():
    import stateops.nnx

    def bump(model):
        model.embed[...] += 1
        return model.head[0]

    model = nnx.Dict(embed=(tied := nnx.Param(jnp.zeros(4))), head=tied)
    store = so.Store(model, snapshot_every=2)
    assert store.run(stateops.nnx.as_step(bump)) == 1
    assert store.run(lambda model: (model, bump(model))) == 2
    assert store.evaluate(lambda model: bump(nnx.clone(model))) == 3 and store.state.head[0] == 2
    snapshot = store.snapshot()
    store.restore()
    for held in (snapshot, store.state):
        assert held.embed is held.head is not tied
    assert (snapshot.head[0], store.state.head[0], tied[0]) == (2, 0, 0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copied_store_is_independent(duplicate):
    store = new_store()
    store.run(add)
    twin = duplicate(store)
    twin.run(add, 10)
    assert (store.snapshot()["n"], twin.snapshot()["n"]) == (1, 11)


def test_a_store_owns_its_memory_when_a_call_returns():
    memory = np.zeros(1 << 22, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: 1 << 21]
    store = so.Store(jax.device_put(aligned))
    for value, use in enumerate(
        [store.restore, functools.partial(store.update, lambda _, x: x)], 1
    ):
        aligned[::-1] = value
        assert (np.array(store.snapshot()) == value - 1).all()
        use(jax.device_put(aligned))
    aligned[::-1] = 3
    assert (np.array(store.snapshot()) == 2).all()


def test_a_callback_can_show_the_store_and_is_refused_what_would_deadlock():
    store, seen = so.Store(jnp.zeros((64, 64), device=NamedSharding(mesh_of(), P("x")))), []

    def log():
        seen.append(repr(store))
        with pytest.raises(RuntimeError, match="from a callback"):
            store.snapshot()
        seen.append("refused")

    def step(x):
        jax.debug.callback(log)
        return x @ x

    for _ in range(3):
        store.run(step)
    jax.effects_barrier()
    assert seen == ["Store(running=True)", "refused"] * 3

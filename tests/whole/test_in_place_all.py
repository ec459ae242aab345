"""`in_place_all` rewrites what runs inside it, and changes nothing else."""

import concurrent.futures
import contextlib
import functools
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from versions import needs_nnx, nnx

import stateops as so
from stateops._core.interception import intercepting

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = np.arange(512 * 64, dtype=np.float32).reshape(512, 64) / 1024
FLAGS = np.arange(8) % 3 == 0


def write(rows, i, flag):
    return jnp.where(flag, rows.at[i].set(rows[i + 1] * 2), rows)


def fill(rows, flags):
    def body(rows, x):
        return write(rows, *x), None

    return lax.scan(body, rows, (jnp.arange(len(flags)), flags))[0]


def filled(rows=ROWS):
    result = rows.copy()
    for i in np.flatnonzero(FLAGS):
        result[i] = result[i + 1] * 2
    return result


def whole_selects(jaxpr):
    """The number of selects between whole buffers."""
    text = jaxpr.pretty_print(use_color=False)
    return text.count("512,64] = select_n")


@contextlib.contextmanager
def programs():
    """The jaxprs that run inside and hold the buffer in a loop."""
    seen = []

    def observe(primitive, _, params):
        if primitive.name != "jit":
            return
        text = params["jaxpr"].pretty_print(use_color=False)
        if "512,64]" in text and ("scan[" in text or "while[" in text):
            seen.append(params["jaxpr"])

    with intercepting(observe=observe):
        yield seen


@jax.custom_vjp
def custom(rows, flags):
    return fill(rows, flags)


custom.defvjp(lambda *args: (fill(*args), None), lambda _, g: (g, None))


def on_two_devices(rows, flags):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(fill, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    return jax.jit(mapped)(jnp.concatenate([rows, rows]), flags)[:512]


def in_a_set_mesh(rows, flags):
    mesh = jax.make_mesh((2,), ("x",))
    with jax.set_mesh(mesh):
        assert jax.sharding.get_mesh() == mesh
        return jax.jit(fill)(rows, flags)


CALLS = {
    "jit": lambda *args: jax.jit(fill)(*args),
    "eager scan": fill,
    "eager cond": lambda *args: lax.cond(args[1][0], fill, lambda rows, _: rows, *args),
    "checkpoint": jax.checkpoint(fill),
    "custom_vjp": custom,
    "vmap": lambda rows, flags: jax.vmap(jax.jit(fill))(rows[None], flags[None])[0],
    "jvp": lambda rows, flags: jax.jvp(lambda x: fill(x, flags), (rows,), (rows,))[1],
    "pmap": lambda *args: np.asarray(jax.pmap(fill)(*(np.stack([x, x]) for x in args)))[1],
    "shard_map": on_two_devices,
    "set_mesh": in_a_set_mesh,
    "checkify": lambda *args: jax.jit(checkify.checkify(fill))(*args)[1],
    "step": lambda *args: so.jit(fill)(*args),
    "in_place": lambda *args: so.in_place(jax.jit(fill))(*args),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_program_is_rewritten_however_it_is_called(name):
    with so.in_place_all(), programs() as seen:
        result = CALLS[name](jnp.array(ROWS), jnp.array(FLAGS))
    np.testing.assert_array_equal(result, filled())
    assert seen and not any(map(whole_selects, seen))


def test_a_function_compiled_earlier_is_rewritten_inside_and_only_there(compiles):
    run, args = jax.jit(lambda *args: fill(*args)), (jnp.array(ROWS), jnp.array(FLAGS))
    run(*args), run(*args)
    compiles.clear()
    with programs() as seen:
        run(*args)
        for _ in range(2):
            with so.in_place_all(), so.in_place_all():
                run(*args), run(*args)
        run(*args)
    assert [bool(whole_selects(x)) for x in seen] == [True, False, False, False, False, True]
    assert len(compiles) == 1


def test_a_program_with_nothing_to_rewrite_is_not_traced_or_compiled_again(compiles):
    traces = []
    run = jax.jit(lambda x: traces.append(1) or jnp.tanh(x) + 1)

    def body(x, _):
        return x + 1, None

    def everything():
        x = jnp.array(ROWS)
        lax.scan(body, run(x), length=2), x[3] * 2
        with jax.set_mesh(jax.make_mesh((2,), ("x",))):
            run(x)

    everything()
    compiles.clear(), traces.clear()
    with so.in_place_all():
        everything()
    assert not compiles and not traces


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it needs sys.monitoring")
def test_a_program_that_is_left_alone_is_dispatched_from_cpp_yet_still_observed():
    run, x = jax.jit(lambda x: lax.scan(lambda x, _: (x + 1, None), x, length=2)), jnp.array(ROWS)
    with so.in_place_all():
        run(x)
        with jax.no_tracing(True):  # which raises for any dispatch from Python
            run(x)
        with programs() as seen:
            run(x), run(x)
    assert len(seen) == 2


def test_a_block_alone_runs_the_rewritten_program_on_every_call(compiles):
    run, args = jax.jit(lambda *args: fill(*args)), (jnp.array(ROWS), jnp.array(FLAGS))
    run(*args), run(*args)
    compiles.clear()
    with so.in_place_all():
        run(*args), run(*args)
        with jax.no_tracing(True), pytest.raises(RuntimeError, match="no_tracing"):
            run(*args)
    assert len(compiles) == 1


def test_donation_and_shardings_are_kept():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    columns = jax.NamedSharding(mesh, jax.P(None, "x"))
    donating = jax.jit(fill, donate_argnums=0)
    given, kept = jnp.array(ROWS), jnp.array(ROWS)
    with so.in_place_all():
        donated, placed = donating(given, FLAGS), jax.jit(fill, out_shardings=columns)(kept, FLAGS)
    assert given.is_deleted() and not kept.is_deleted() and placed.sharding == columns
    np.testing.assert_array_equal([donated, placed], [filled()] * 2)


def test_callbacks_random_streams_and_gradients_are_as_outside():
    def everything():
        heard = []

        @jax.jit
        def noisy(rows, key):
            for i in range(3):
                rows = write(rows, i, jax.random.bernoulli(jax.random.fold_in(key, i)))
                io_callback(lambda x: heard.append(float(x)), None, rows[i, 0], ordered=True)
            return rows

        rows = noisy(ROWS, jax.random.key(3))
        gradient = jax.grad(lambda x: jax.checkpoint(fill)(x, FLAGS)[:9].sum())(rows)
        jax.effects_barrier()
        return rows, gradient, heard

    with so.in_place_all():
        inside = everything()
    jax.tree.map(np.testing.assert_array_equal, inside, everything())


def test_a_ref_is_written():
    ref = jax.new_ref(jnp.zeros((512, 64)))

    @jax.jit
    def save(ref, rows):
        ref[...] = fill(rows, FLAGS)

    with so.in_place_all():
        save(ref, ROWS)
    np.testing.assert_array_equal(ref[...], filled())


def test_a_store_runs_inside_and_outside():
    store, step = so.Store(jnp.array(ROWS)), so.jit(lambda rows: (fill(rows, FLAGS), None))
    store.run(step)
    with so.in_place_all(), programs() as seen:
        store.run(step), store.run(step)
    store.run(step)
    np.testing.assert_array_equal(store.state, filled(filled(filled(filled()))))
    assert len(seen) == 2 and not any(map(whole_selects, seen))


@needs_nnx
def test_nnx_objects_made_outside_are_written_inside():
    rows = nnx.Variable(jnp.array(ROWS))

    @nnx.jit
    def step(rows):
        rows[...] = fill(rows[...], FLAGS)

    with so.in_place_all():
        step(rows)
    np.testing.assert_array_equal(rows[...], filled())


def test_errors_are_as_outside_and_end_the_block():
    on = [jax.device_put(x, d) for x, d in zip((ROWS, FLAGS), jax.devices(), strict=False)]
    with pytest.raises(ValueError, match="incompatible devices"), so.in_place_all():
        jax.jit(fill)(*on)
    with pytest.raises(FloatingPointError), jax.debug_nans(True), so.in_place_all():
        jax.jit(lambda x: jnp.log(-1 - x))(ROWS)
    with programs() as seen:
        jax.jit(fill)(ROWS, FLAGS)
    assert whole_selects(seen[0])


def test_a_block_inside_a_trace_is_refused():
    with pytest.raises(RuntimeError, match="outermost call"):
        jax.jit(so.in_place_all()(fill))(ROWS, FLAGS)


def test_nothing_is_kept_alive():
    def run():
        constant = jnp.array(ROWS)
        with so.in_place_all():
            jax.jit(lambda flags: fill(constant, flags))(FLAGS)
        return weakref.ref(constant)

    constant = run()
    jax.clear_caches()
    gc.collect()
    assert constant() is None


def test_another_thread_is_left_out_with_a_warning_unless_it_has_a_block():
    run = functools.partial(jax.jit(fill), jnp.array(ROWS), jnp.array(FLAGS))
    run(), run()
    warns = pytest.warns(RuntimeWarning, match="left out fill, which ran in another thread")
    with so.in_place_all(), concurrent.futures.ThreadPoolExecutor(1) as pool, warns:
        np.testing.assert_array_equal(pool.submit(run).result(), filled())
    with so.in_place_all(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(so.in_place_all()(run)).result()
        pool.submit(jnp.tanh, ROWS).result()  # which has nothing to rewrite


def test_a_program_compiled_ahead_of_time_is_left_out_with_a_warning():
    compiled = jax.jit(fill).lower(ROWS, FLAGS).compile()
    with so.in_place_all(), pytest.warns(RuntimeWarning, match="fill, which was compiled ahead"):
        np.testing.assert_array_equal(compiled(ROWS, FLAGS), filled())


def test_a_shard_map_without_jit_is_left_out_with_a_warning():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(fill, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    with so.in_place_all(), pytest.warns(RuntimeWarning, match="shard_map with no jit"):
        result = mapped(np.concatenate([ROWS, ROWS]), FLAGS)
    np.testing.assert_array_equal(result, np.concatenate([filled()] * 2))

"""`in_place` as a transformation: what it accepts, and how it composes with the others."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ROWS, WIDTH, assert_cured, assert_equal, made, table
from helpers import mesh_of
from jax import lax
from jax.experimental import checkify, io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from versions import require_nnx

import stateops as so


def step(x, i):
    """It needs a masked write and an ordered read."""
    new = jnp.where(i > 0, x.at[i + jnp.arange(2)].set(x[0] * 2, unique_indices=True), x)
    return new, x[i] * new[i - 1]


def scanned(x, i):
    return lax.scan(lambda _, layer: (None, step(layer, i)), None, x)[1]


def total(fun):
    return lambda x, i: sum((y * y).sum() for y in fun(x, i))


def integers(*shape):
    """Their sums are exact, in whichever order XLA takes them."""
    return jnp.round(table(*shape))


def test_static_arguments_and_results_pass_through():
    marker = object()

    def fun(x, i, how, *, times=1, extra=None):
        """Doc."""
        for _ in range(times):
            x, _ = step(x, i)
        return {"x": x, "how": how, "extra": extra, "count": 3}

    ours = so.in_place(fun)
    assert (ours.__name__, ours.__doc__) == ("fun", "Doc.")
    assert inspect.signature(ours) == inspect.signature(fun)
    extra = [marker, np.arange(2.0)]
    result = ours(table(), jnp.int32(3), "text", times=2, extra=extra)
    assert (result["how"], result["count"]) == ("text", 3) and result["extra"][1] is extra[1]
    compiled = jax.jit(ours, static_argnames=("how", "times"))
    assert_equal(compiled(table(), 3, None, times=2)["x"], result["x"])


def test_it_refuses_what_is_not_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        so.in_place(table())


def test_an_argument_that_is_changed_is_still_updated_in_place():
    def change(state, i):
        state["x"], row = step(state["x"], i)
        return row

    assert_cured(lambda state, i: (state, change(state, i)), ({"x": table()}, 3))
    so.assert_in_place(lambda state, i: (state, so.in_place(change)(state, i)), {"x": table()}, 3)


def test_a_step_stays_a_step_with_its_options():
    ours, x = so.in_place(so.jit(lambda i, x: step(x, i), state_argnums=1)), table()
    so.assert_in_place(ours, 3, x)
    expected = jax.jit(step)(x, 3)
    assert_equal(ours(3, x), expected)
    assert x.is_deleted()


def test_an_nnx_step_stays_one():
    nnx = require_nnx()
    import stateops.nnx

    @stateops.nnx.as_step
    def write(log, i):
        log["rows"][...], out = step(log["rows"][...], i)
        return out

    log, ours = nnx.Dict(rows=nnx.Variable(table())), so.in_place(write)
    so.assert_in_place(ours, log, 3)
    _, out = ours(log, 3)
    assert_equal((log["rows"][...], out), jax.jit(step)(table(), 3))


def test_updates_to_nnx_variables_are_kept_and_shared_ones_stay_shared():
    nnx = require_nnx()

    class Log(nnx.Module):
        def __init__(self):
            self.rows = self.same = nnx.Variable(table())

    def write(log, i):
        log.rows[...], row = step(log.rows[...], i)
        return row + log.same[i + 1]

    ours, plain = Log(), Log()
    compiled = nnx.jit(so.in_place(write), donate_argnums=0)
    assert_equal(compiled(ours, 3), nnx.jit(write)(plain, 3))
    assert_equal(ours.same[...], plain.same[...])
    so.assert_in_place(compiled, ours, 3)
    assert so.in_place(lambda log: log)(ours).rows is ours.rows


def test_an_eager_call_consumes_nothing_and_compiles_a_jitted_function_once(compiles):
    x, i, ours = table(), jnp.int32(3), so.in_place(jax.jit(step))
    assert not hasattr(ours, "lower")
    assert_equal(ours(x, i), jax.jit(step)(x, i))
    compiles.clear()
    ours(x, i)
    assert not compiles and not x.is_deleted()


OUTSIDE = {
    "grad": lambda f: jax.grad(total(f)),
    "jvp": lambda f: lambda x, i: jax.jvp(lambda x: f(x, i), (x,), (x + 1,)),
    "vmap": lambda f: lambda x, i: jax.vmap(f, (None, 0))(x, i - jnp.arange(2) * 9),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f))),
    "second order": lambda f: jax.grad(lambda x, i: jax.grad(total(f))(x, i)[3].sum()),
    "in_place": so.in_place,
}


@pytest.mark.parametrize("name", OUTSIDE)
@pytest.mark.sweep(2)
def test_it_composes_in_either_order(name):
    transform, args = OUTSIDE[name], (integers(), 3)
    expected = jax.jit(transform(step))(*args)
    assert_equal(jax.jit(transform(so.in_place(step)))(*args), expected)
    assert_equal(jax.jit(so.in_place(transform(step)))(*args), expected)


def test_it_can_be_differentiated_without_jit():
    def fun(x, i):
        return [x[i] * 2]

    assert_equal(jax.grad(total(so.in_place(fun)))(table(), 3), jax.grad(total(fun))(table(), 3))


def test_the_selects_of_an_outer_vmap_are_rewritten_too():
    def one(x, i):
        return lax.cond(i > 0, lambda: x.at[i].set(1), lambda: x), None

    so.assert_in_place(jax.vmap(so.in_place(one)), table(2), jnp.arange(2))


def test_custom_derivative_rules_are_kept_and_seen_through():
    @jax.custom_vjp
    def write(x, i):
        return x.at[i].set(0)

    write.defvjp(lambda x, i: (write(x, i), None), lambda _, g: (g * 3, None))

    def fun(x, i):
        return jnp.where(i > 0, write(x, i), lax.stop_gradient(x)), x[i]

    assert_cured(fun, (table(), 3))
    ours, plain = (jax.jit(jax.grad(total(f))) for f in (so.in_place(fun), fun))
    for i in (0, 3):
        assert_equal(ours(integers(), i), plain(integers(), i))


def test_checkify_sees_the_indices_that_the_user_wrote():
    checked = jax.jit(checkify.checkify(so.in_place(step), checkify.index_checks))
    assert checked(table(), 0)[0].get() is None  # the write is dropped by a bad index of ours
    assert "out-of-bounds" in checked(table(), ROWS)[0].get()


def test_effects_keep_their_order():
    seen = []

    def log(value):
        io_callback(lambda x: seen.append(float(x)), None, value, ordered=True)

    def fun(x, i):
        new = x.at[i].set(7)
        log(new[i, 0])
        log(x[i, 0] + new[i, 0])
        log(2.0)
        return new, None

    ours = so.jit(so.in_place(fun))
    so.assert_in_place(ours, table(), 3)
    ours(jnp.ones((ROWS, WIDTH)), 3)
    jax.effects_barrier()
    assert seen == [7, 8, 2]


def test_an_unknown_primitive_and_keys_pass_through():
    twice = Primitive("twice")
    twice.def_abstract_eval(lambda x: x)
    mlir.register_lowering(twice, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    weights = table(seed=1)[:1]

    def fun(x, key):
        x, row = step(x, jax.random.randint(key, (), 1, 9))
        return x, twice.bind(row) + weights[0]

    assert_cured(fun, (table(), jax.random.key(0)))


def test_refs_are_updated():
    def fun(ref, x, i):
        ref[...], row = step(ref[...], i)
        local = jax.new_ref(row)
        local[0] = 1.0
        return step(x, i)[0], jax.freeze(local)

    refs = [jax.new_ref(table()) for _ in range(2)]
    assert_equal(jax.jit(so.in_place(fun))(refs[0], table(), 3), jax.jit(fun)(refs[1], table(), 3))
    assert_equal(refs[0][...], refs[1][...])


def test_indices_of_64_bits_are_not_truncated():
    def fun(x, i):
        x = jnp.where(jnp.arange(ROWS)[:, None] == i, 0, x)
        return jnp.where(i > 0, lax.dynamic_update_slice(x, x[:1], (i, 0)), x), x[i]

    with jax.enable_x64():
        assert_cured(fun, (table(), 3), (table(), 2**32 + 3))


@pytest.mark.parametrize("kind", ["automatic", "explicit", "shard_map"])
@pytest.mark.sweep(1)
def test_shardings_are_kept(kind):
    mesh, spec = mesh_of((2,), explicit=kind == "explicit"), jax.P(None, None, "x")
    x = jax.device_put(jnp.tile(integers(2), 2), NamedSharding(mesh, spec))

    def plain(x, i):
        def body(_, layer):
            new = jnp.where(i > 0, lax.dynamic_update_slice(layer, layer[:1] * 2, (i, 0)), layer)
            return None, (new, layer[i] * new[i - 1])

        return lax.scan(body, None, x)[1]

    specs = {"in_specs": (spec, jax.P()), "out_specs": (spec, jax.P(None, "x")), "mesh": mesh}
    fun = jax.shard_map(plain, **specs) if kind == "shard_map" else plain
    with jax.set_mesh(mesh):
        expected = jax.jit(fun)(x, 3)
        forms = [so.in_place(fun)]
        forms += [jax.shard_map(so.in_place(plain), **specs)] * (kind == "shard_map")
        for ours in forms:
            for actual, wanted in zip(jax.jit(ours)(x, 3), expected, strict=True):
                assert actual.sharding.is_equivalent_to(wanted.sharding, wanted.ndim)
                np.testing.assert_array_equal(actual, wanted)
            so.assert_in_place(ours, x, 3)


def test_it_runs_in_an_eager_shard_map():
    double = jax.shard_map(
        so.in_place(lambda x: 2 * x), mesh=mesh_of((2,)), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    np.testing.assert_array_equal(double(jnp.arange(2)), [0, 2])


def test_it_exports_for_several_platforms_and_with_symbolic_shapes():
    ours, args = jax.jit(so.in_place(scanned)), (table(2), np.int32(3))
    assert made(scanned, *args) >= {"carry_layers", "mask_writes"}
    exported = jax.export.export(ours, platforms=("cpu", "cuda", "tpu"))(*args)
    assert_equal(exported.call(*args), jax.jit(scanned)(*args))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {ROWS}, {WIDTH}"), jnp.float32)
    assert_equal(jax.export.export(ours)(shape, args[1]).call(*args), exported.call(*args))


def test_explain_still_finds_the_source_line():
    def fun(x, i):
        return jnp.roll(step(x, i)[0], 1, axis=0), None

    before, after = (so.explain(f, table(), 3).leaves[0] for f in (fun, so.in_place(fun)))
    assert not after.ok and "test_transformation.py:" in before.source
    assert after.source.endswith(f"test_transformation.py:{fun.__code__.co_firstlineno + 1}")

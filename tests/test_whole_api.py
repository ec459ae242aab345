"""Properties that every operation must have. To cover a new function, add a row to `TABLE`."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import host_waits
from jax import ShapeDtypeStruct

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

T = 4  # the rows that each call is given
ANY = ["float32", "uint8", "uint32", "bool", "key", "bfloat16", "float8_e4m3fn"]
NUMBERS = [x for x in ANY if x != "key"]
FLOATS = ["float32", "bfloat16", "float8_e4m3fn"]


def blank(dtype, *shape):
    return jnp.zeros(shape, jax.random.key(0).dtype if dtype == "key" else dtype)


def ring(dtype, size, width):
    return so.RingBuffer.create(size, blank(dtype, width)).push(blank(dtype, size, width))


def cache(dtype, size, width):
    return so.KVCache.create(2, size, 1, width, dtype)


def stacked(dtype, size, width):
    return so.KVCache.create(2, size, 1, width, dtype, layers=2)


def paged(dtype, size, width):
    return so.PagedKVCache.create(2, size, 1, width, dtype, page_size=T)


def quantised(dtype, size, width):
    return so.KVCache.create(2, size, 1, width, dtype, storage="int8")


def variables(dtype, size, width):
    return so.Resources(
        {i: blank(dtype, T, width) for i in range(2)} | {"x": blank(dtype, size, width)}
    )


def heads(x):
    return jnp.stack([x, x])[:, :, None]


def ids(i):
    return i - jnp.arange(T, dtype=i.dtype)


@dataclasses.dataclass(frozen=True)
class Row:
    """`call(state, x, i)` for `T` rows `x` and an int32 `i`. It returns `(state, output)`."""

    call: Callable
    good: Callable  # from the size to valid values of `i`, exact fits included
    bad: Callable
    state: Callable = blank
    dtypes: list = dataclasses.field(default_factory=ANY.copy)


def writing(call, *args, **options):
    return Row(lambda *xs: (call(*xs), None), *args, **options)


def reading(call, *args, **options):
    return Row(lambda state, *xs: (state, call(state, *xs)), *args, **options)


ANYTHING = lambda n: [0], lambda n: []
OFFSET = lambda n: [0, n - T], lambda n: [-1, n - T + 1]
INDEX = lambda n: [T - 1 - n, n - 1], lambda n: [T - 2 - n, n]
HELD = lambda n: [T - 1, n - 1], lambda n: [T - 2, n]
COUNT = lambda n: [0, T], lambda n: [-1, T + 1]
SLOT = lambda n: [0, 1], lambda n: [-1, 2]
LENGTH = lambda n: [0, n - 1], lambda n: [-1, n]
KEY = jax.random.key(0)
RING, CACHE = {"state": ring}, {"state": cache, "dtypes": FLOATS}
TABLE = {
    "assign": writing(lambda s, x, i: so.assign(s, jnp.broadcast_to(x[0], s.shape)), *ANYTHING),
    "assign_inplace": reading(lambda s, x, i: so.assign_inplace(x, x), *ANYTHING),
    "assign_value": reading(
        lambda s, x, i: so.assign_value(x.size, x.ravel(), x.dtype), *ANYTHING, dtypes=NUMBERS
    ),
    "tensor_remap": reading(lambda s, x, i: so.tensor_remap(x), *ANYTHING),
    "assign_variable": writing(lambda s, x, i: so.assign_variable(s, i, x), *SLOT, state=variables),
    "read_variable": reading(lambda s, x, i: so.read_variable(s, i), *SLOT, state=variables),
    "sequence_slice": writing(
        lambda s, x, i: so.sequence_slice(x, s, T, 0, i), *OFFSET, dtypes=NUMBERS
    ),
    "sequence_slice_inplace": writing(
        lambda s, x, i: so.sequence_slice_inplace(x, s, [1, i], [0, 0], [0, 1]),
        *COUNT,
        dtypes=NUMBERS,
    ),
    "at.get": reading(lambda s, x, i: so.at(s)[ids(i)].get(), *INDEX),
    "at.set": writing(lambda s, x, i: so.at(s)[ids(i)].set(x, where=i != 7), *INDEX),
    "at.add": writing(lambda s, x, i: so.at(s)[ids(i)].add(x), *INDEX, dtypes=NUMBERS),
    "at.multiply": writing(lambda s, x, i: so.at(s)[ids(i)].multiply(x), *INDEX, dtypes=NUMBERS),
    "at.min": writing(lambda s, x, i: so.at(s)[ids(i)].min(x), *INDEX, dtypes=NUMBERS),
    "at.max": writing(lambda s, x, i: so.at(s)[ids(i)].max(x), *INDEX, dtypes=NUMBERS),
    "at.swap": Row(lambda s, x, i: so.at(s)[ids(i)].swap(x), *INDEX),
    "at.apply": writing(lambda s, x, i: so.at(s)[ids(i)].apply(lambda y: y[::-1]), *INDEX),
    "pack": reading(lambda s, x, i: so.pack(x[None], i[None], T), *COUNT),
    "unpack": reading(lambda s, x, i: so.unpack(x, i[None], T), *COUNT),
    "packed_map": reading(
        lambda s, x, i: so.packed_map(lambda y, n: y, s, jnp.full(len(s) // T, i), T, 2), *COUNT
    ),
    "segment_ids": reading(lambda s, x, i: so.segment_ids([1, i], len(s)), *LENGTH),
    "segment_positions": reading(lambda s, x, i: so.segment_positions([1, i], len(s)), *LENGTH),
    "RingBuffer.push": writing(lambda s, x, i: s.push(x, i), *COUNT, **RING),
    "RingBuffer.push, chosen": writing(lambda s, x, i: s.push(x, ids(i) > 0), *ANYTHING, **RING),
    "RingBuffer.swap": Row(lambda s, x, i: s.swap(x, i), *COUNT, **RING),
    "RingBuffer.swap, chosen": Row(lambda s, x, i: s.swap(x, ids(i) > 0), *ANYTHING, **RING),
    "RingBuffer.latest": reading(lambda s, x, i: s.latest(T), *ANYTHING, **RING),
    "RingBuffer.get": reading(lambda s, x, i: s.get(ids(i)), *HELD, **RING),
    "RingBuffer.set": writing(lambda s, x, i: s.set(ids(i), x), *HELD, **RING),
    "RingBuffer.sample": reading(
        lambda s, x, i: dataclasses.replace(s, size=i).sample(KEY, 2, T),
        lambda n: [T, n],
        lambda n: [T - 1],
        **RING,
    ),
    "RingBuffer.sample_indices": reading(
        lambda s, x, i: dataclasses.replace(s, size=i).sample_indices(KEY, 2),
        lambda n: [1, n],
        lambda n: [0],
        **RING,
    ),
    "KVCache.append": writing(lambda s, x, i: s.append(heads(x), heads(x), i), *COUNT, **CACHE),
    "KVCache.append, nearly full": writing(
        lambda s, x, i: dataclasses.replace(s, lengths=s.lengths + i).append(heads(x), heads(x)),
        OFFSET[0],
        lambda n: [n - T + 1],
        **CACHE,
    ),
    "KVCache.append, stacked": writing(
        lambda s, x, i: s.append(heads(x), heads(x), layer=i), *SLOT, state=stacked, dtypes=FLOATS
    ),
    "KVCache.attend": reading(lambda s, x, i: s.attend(heads(x), i), *COUNT, **CACHE),
    "KVCache.mask": reading(lambda s, x, i: s.mask(T, i), *COUNT, **CACHE),
    "KVCache.reset": writing(lambda s, x, i: s.reset(i), *SLOT, **CACHE),
    "KVCache.truncate": writing(
        lambda s, x, i: s.truncate(i), lambda n: [0, n + 1], lambda n: [-1], **CACHE
    ),
    "KVCache.copy_slot": writing(lambda s, x, i: s.copy_slot(i, 1), *SLOT, **CACHE),
    "KVCache.reorder": writing(lambda s, x, i: s.reorder(jnp.stack([i, 0 * i])), *SLOT, **CACHE),
    "KVCache.append, packed": writing(
        lambda s, x, i: s.append(x[:, None], x[:, None], jnp.stack([i, T // 2])),
        lambda n: [0, T // 2],
        lambda n: [-1, T // 2 + 1],
        **CACHE,
    ),
    "KVCache.attend, options": reading(
        lambda s, x, i: s.attend(
            x[:, None], 1, window=i, soft_cap=2, sinks=x[0, 0], bias=x[:, :1], mask=x[0, 0] > 0
        ),
        lambda n: [1, n + 1],
        lambda n: [0],
        **CACHE,
    ),
}
TABLE |= {
    f"Paged{name}": dataclasses.replace(row, state=paged)
    for name, row in TABLE.items()
    if row.state is cache and "nearly full" not in name
}
TABLE |= {
    f"{name}, quantised": dataclasses.replace(TABLE[name], state=quantised)
    for name in ("KVCache.attend", "KVCache.reorder", "KVCache.truncate")
}
TABLE["KVCache.append, quantised"] = dataclasses.replace(
    TABLE["KVCache.append"],
    call=lambda s, x, i: TABLE["KVCache.append"].call(s, jax.lax.stop_gradient(x), i),
    state=quantised,
)
# These take no arrays into a program, or are tested as the means of the properties below.
NOT_OPERATIONS = """assert_in_place draw_sequence_slice explain explain_all forward_mode in_place
in_place_all jit recover
which_implementation KVCache.create PagedKVCache.create RingBuffer.create"""

QUICK = ("sequence_slice", "at.swap", "RingBuffer.swap", "KVCache.append, stacked")
rows = pytest.mark.parametrize(
    "row",
    [pytest.param(x, id=k, marks=[pytest.mark.slow] * (k not in QUICK)) for k, x in TABLE.items()],
)


def types(row, dtype="float32", size=16, width=8):
    state, x = jax.eval_shape(lambda: (row.state(dtype, size, width), blank(dtype, T, width)))
    return state, x, ShapeDtypeStruct((), np.int32)


def test_the_table_covers_every_public_operation():
    names = {x for x in so.__all__ if inspect.isfunction(getattr(so, x))} - {"at"}
    for cls in (so.KVCache, so.PagedKVCache, so.RingBuffer, type(so.at(0))):
        prefix = cls.__name__ if cls.__name__ != "At" else "at"
        names |= {
            f"{prefix}.{x}" for x, _ in inspect.getmembers(cls, inspect.isroutine) if x[0] != "_"
        }
    assert names - set(NOT_OPERATIONS.split()) == {name.split(",")[0] for name in TABLE}


@rows
@pytest.mark.sweep(1)
def test_it_is_in_place_for_every_dtype(row):
    for dtype in row.dtypes:
        report = so.explain(so.jit(row.call), *types(row, dtype, 2048, 64))
        assert report.ok, (dtype, report)


@rows
@pytest.mark.sweep(2)
def test_the_host_never_waits_for_a_gpu(row):
    for dtype, width in itertools.product(row.dtypes, (8, 128)):
        assert not host_waits(row.call, *types(row, dtype, 2048, width)), (dtype, width)


@rows
@pytest.mark.sweep(2)
def test_the_host_never_waits_for_a_gpu_in_the_backward_pass(row):
    for width in (8, 128):
        fun, floats = on_floats(row, 2048, width)
        assert not host_waits(lambda x, fun=fun: jax.vjp(fun, x)[1](fun(x)), floats), width


def test_a_branch_and_a_loop_of_unknown_length_count_as_waits():
    def step(x, n):
        x = jax.lax.fori_loop(0, 3, lambda _, x: x * x, x)
        x = jax.lax.fori_loop(0, n, lambda _, x: x * x, x)
        return jax.lax.cond(n > 0, jnp.sin, jnp.cos, x)

    assert host_waits(step, 1.0, 2) == ["while", "case"]


@rows
def test_it_traces_under_strict_promotion(row, x64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for dtype in {"float32", "bool", "uint8", "bfloat16"}.intersection(row.dtypes):
            args = types(row, dtype)
            assert jax.jit(row.call).lower(*args).out_info[0] is not None


def on_floats(row, size=16, width=8):
    """The call as a function of its floating arrays alone, and those arrays' types."""
    leaves, tree = jax.tree.flatten(types(row, "float32", size, width)[:2])

    def fun(floats):
        given = iter(floats)
        real = jax.tree.leaves((row.state("float32", size, width), blank("float32", T, width)))
        args = tree.unflatten(next(given) if x.dtype == np.float32 else x for x in real)
        result = row.call(*args, jnp.int32(row.good(size)[-1]))
        return [x for x in jax.tree.leaves(result) if x.dtype == np.float32]

    return fun, [x for x in leaves if x.dtype == np.float32]


@rows
@pytest.mark.sweep(1)
def test_forward_mode_agrees_with_reverse_or_the_error_names_it(row):
    fun, floats = on_floats(row)
    rng = np.random.default_rng(0)
    x, v = ([rng.normal(size=x.shape).astype("f") for x in floats] for _ in range(2))
    loss = lambda x: sum(jnp.nan_to_num(y * y).sum() for y in fun(x))  # noqa: E731
    for derivative in (lambda x: jax.jvp(loss, (x,), (v,)), jax.jacfwd(loss)):
        try:
            jax.jit(derivative).lower(x)
        except TypeError as error:
            assert "forward_mode" in str(error)
    with so.forward_mode():
        forward = jax.jit(lambda x: jax.jvp(loss, (x,), (v,))[1])(x)
    reverse = sum(map(np.vdot, jax.jit(jax.grad(loss))(x), v))
    np.testing.assert_allclose(forward, reverse, rtol=1e-3, atol=1e-3)


@rows
@pytest.mark.sweep(1)
def test_memory_grows_no_faster_than_the_job(row):
    def memory(size, width):
        fun, floats = on_floats(row, size, width)
        both = jax.jit(lambda x: jax.vjp(fun, x)[1](fun(x)))
        found = (f.lower(floats).compile().memory_analysis() for f in (jax.jit(fun), both))
        return np.array([x.temp_size_in_bytes + x.argument_size_in_bytes for x in found])

    base = memory(2048, 64)  # large enough that the same kernels serve all three
    assert (memory(20480, 64) <= 12 * base).all() and (memory(2048, 640) <= 12 * base).all()

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, noise, normal, pointers
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import checkify
from versions import holds

import stateops as so
from stateops._buffers.ring_rows import _advance

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("capacity, count, leaves", [(7, 4, 2), (3, 8, 1), (1, 2, 1)])
def test_random_streams_match_a_list_and_compile_once(capacity, count, leaves, compiles):
    @so.jit
    def step(ring, rows, n):
        ring, evicted = ring.swap([rows] * leaves, n)
        return ring, (evicted[0], ring.latest(capacity)[-1], ring.latest(1)[0])

    ring = so.RingBuffer.create(capacity, [0] * leaves)
    rng, stream = np.random.default_rng(0), [0] * capacity
    for turn in range(60):
        rows, n = rng.integers(1, 999, count, "i"), rng.integers(count + 1)
        ring, (evicted, latest, last) = step(ring, rows, n)
        if not turn:
            compiles.clear()
        stream += rows[:n].tolist()
        assert evicted.tolist() == stream[-capacity - n : -capacity] + [0] * (count - n)
        assert (latest.tolist(), last.tolist()) == (stream[-capacity:], stream[-1:])
        assert ring.size.item() == min(len(stream) - capacity, capacity)
    assert not compiles


def test_any_pytree_moves_bit_for_bit():
    rows = {
        "x": (noise((5, 2, 3), "bfloat16"), noise((5,), "bool")),
        "key": jax.random.split(jax.random.key(0), 5),
        "nothing": None,
    }
    ring = so.RingBuffer.create(4, jax.tree.map(lambda x: x[0], rows))
    latest = jax.jit(lambda ring, rows: ring.push(rows).latest(4))(ring, rows)
    assert_bits(*map(jax.random.key_data, (latest["key"], rows["key"][1:])))
    jax.tree.map(lambda got, given: assert_bits(got, given[1:]), latest["x"], rows["x"])


def test_more_than_2_to_the_31_rows():
    stream = np.resize(np.arange(251, dtype="u1"), 2**24)
    push = so.jit(lambda ring, rows: (ring.push(rows), None))
    ring, rows = so.RingBuffer.create(7, stream[0]), jnp.asarray(stream)
    for _ in range(257):
        ring, _ = push(ring, rows)
    assert (ring.cursor, ring.size) == (257 * 2**24 % 7, 7)
    assert_bits(ring.latest(7), stream[-7:])


def test_the_cursor_of_the_largest_ring_does_not_overflow():
    capacity = 2**31 - 2
    assert _advance(jnp.int32(capacity - 1), jnp.int32(capacity - 3), capacity) == capacity - 4


def test_samples_are_uniform_over_the_rows_held():
    rows = {"a": np.arange(1, 5), "b": np.arange(1.0, 5.0)}
    ring = so.RingBuffer.create(6, {"a": 0, "b": 0.0})
    with pytest.raises(IndexError, match="empty"):
        ring.sample(jax.random.key(0), 1)
    sample = jax.jit(lambda ring: ring.sample(jax.random.key(0), 6000))
    assert not sample(ring)["a"].any()
    for wanted in ([0, 1500, 1500, 1500, 1500], [0, 1000, 1000, 2000, 2000]):
        drawn = sample(ring := ring.push(rows))
        np.testing.assert_array_equal(drawn["a"], drawn["b"])
        np.testing.assert_allclose(np.bincount(drawn["a"]), wanted, rtol=0.08)


@pytest.mark.sweep(1)
def test_gradients_of_a_delay_line_under_scan_and_vmap(x64):
    def ours(x):
        rows = (x.reshape(4, 2),) * 2
        ring, delayed = lax.scan(so.RingBuffer.swap, so.RingBuffer.create(3, (x[0], x[0])), rows)
        return jnp.concatenate([delayed[0].ravel(), ring.latest(2)[1]])

    def plain(x):
        return jnp.concatenate([jnp.zeros(3), x[:-3], x[-2:]])

    def run(fun):
        loss = jax.value_and_grad(lambda x: jnp.sin(fun(x)) @ jnp.arange(10.0))
        return jax.jit(jax.vmap(loss))(normal(2, 8))

    jax.tree.map(lambda *xs: np.testing.assert_allclose(*xs, rtol=1e-5), run(ours), run(plain))


def test_the_gradient_of_a_sample_counts_the_draws():
    def total(x):
        drawn = so.RingBuffer.create(4, 0.0).push(x).sample(jax.random.key(1), 20)
        return drawn.sum(), drawn

    gradient, drawn = jax.jit(jax.grad(total, has_aux=True))(jnp.arange(3.0))
    assert gradient.tolist() == np.bincount(np.array(drawn, int)).tolist()


@pytest.mark.parametrize("count", [3, 9])
def test_checkify_finds_no_bad_index_in_a_good_push(count):
    def step(n):
        return so.RingBuffer.create(4, 0.0).push(jnp.arange(1.0, count + 1), n).latest(3)

    error, rows = jax.jit(checkify.checkify(step, checkify.all_checks))(2)
    assert error.get() is None and rows.tolist() == [0, 1, 2]


@pytest.mark.skipif(holds("a CPU copies a buffer to read a row before a write"), reason="copied")
def test_reading_before_a_push_is_in_place():
    def step(ring, rows, key):
        return ring.push(rows), (ring.latest(4), ring.sample(key, 4), ring.sample(key, 4, 3))

    rows = np.ones((8, 128), "f"), np.ones(8, bool)
    ring = so.RingBuffer.create(1 << 16, jax.tree.map(lambda x: x[0], rows))
    so.assert_in_place(step, ring, rows, jax.random.key(0))


@pytest.mark.parametrize("dtypes, count", [(["float32"], 1), (["float32", "bfloat16"], 8)])
@pytest.mark.sweep(1)
def test_steps_are_in_place(dtypes, count):
    @so.jit
    def step(ring, rows, n, key):
        ring, evicted = ring.push(rows).swap(rows, n)
        return ring, (evicted, ring.latest(4), ring.sample(key, 4))

    ring = so.RingBuffer.create(8192, [np.zeros(128, dtype) for dtype in dtypes])
    args = [np.ones((count, 128), dtype) for dtype in dtypes], 1, jax.random.key(0)
    so.assert_in_place(step, ring, *args)
    assert step.lower(ring, *args).compile().memory_analysis().temp_size_in_bytes < 64 << 10


def test_a_traced_count_is_clipped_and_reported():
    push = jax.jit(checkify.checkify(lambda n: so.RingBuffer.create(4, 0).push([1, 2], n)))
    for n, size in ((-1, 0), (3, 2)):
        error, ring = push(n)
        assert (ring.size, ring.cursor) == (size, size)
        assert "n must be from 0 to 2" in error.get()
    assert push(2)[0].get() is None


def test_the_stored_fields_are_format_1_and_have_their_own_buffers():
    example = {"a": jax.ShapeDtypeStruct((2,), "bfloat16"), "b": 0}
    ring = so.RingBuffer.create(3, example)
    leaves = jax.tree.leaves_with_path(pickle.loads(pickle.dumps(ring)))
    assert [(jax.tree_util.keystr(path), x.shape, x.dtype) for path, x in leaves] == [
        (".stored['a']", (3, 2), "bfloat16"),
        (".stored['b']", (3,), "int32"),
        (".cursor", (), "int32"),
        (".size", (), "int32"),
    ]
    after = ring.push({"a": jnp.zeros((0, 2), "bfloat16"), "b": np.zeros(0, "i")})
    assert len({pointers(x)[0] for x in jax.tree.leaves([ring, after])}) == 8
    assert jax.tree.map(lambda _: None, ring).size is None


A, B = np.zeros((2, 3), "f"), np.zeros(2, "i")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda r: r.create(0, 1.0), ValueError, "capacity must be from 1"),
        (lambda r: r.create(2, {}), ValueError, "at least one array"),
        (lambda r: r.create(2, {"a": "text"}), TypeError, r"example\['a'\]"),
        (lambda r: r.push({"a": A}), ValueError, "structure of the ring's example"),
        (lambda r: r.push({"a": A[0], "b": 0}), ValueError, r"\[T, 3\].*x\[None\]"),
        (lambda r: r.push({"a": A, "b": B[:1]}), ValueError, r"rows\['b'\] has 1 rows"),
        (lambda r: r.swap({"a": A, "b": A[:, 0]}), TypeError, r"rows\['b'\].*holds int32"),
        (lambda r: r.push({"a": A, "b": B}, 3), IndexError, "from 0 to 2"),
        (lambda r: r.push({"a": A, "b": B}, B), ValueError, "n must be a scalar"),
        (lambda r: r.latest(5), IndexError, "at most 4"),
        (lambda r: jax.jit(r.latest)(2), TypeError, "can't be traced"),
        (lambda r: dataclasses.replace(r, cursor=B).latest(1), ValueError, "under jax.vmap"),
        (lambda r: r.stored["a"].delete() or r.latest(1), RuntimeError, r"\['a'\] has been del"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(so.RingBuffer.create(4, {"a": A[0], "b": 0}))


def stream(pushed, capacity=5):
    """A ring that has been given the numbers from 1 to `pushed`."""
    rows = {"x": np.arange(1, 13, dtype=np.int32), "y": -np.arange(1, 13, dtype=np.float32)}
    return so.RingBuffer.create(capacity, {"x": 0, "y": 0.0}).push(rows, pushed)


@pytest.mark.parametrize("pushed", [3, 5, 7, 12])
@pytest.mark.parametrize("length", [1, 3])
def test_sampled_runs_are_uniform_and_never_cross_the_write_position(pushed, length):
    runs = stream(pushed).sample(jax.random.key(0), 600, length)
    firsts = np.arange(max(pushed - 5, 0) + 1, pushed - length + 2)
    np.testing.assert_array_equal(runs["x"], runs["x"][:, :1] + np.arange(length)[None])
    np.testing.assert_array_equal(runs["y"], -runs["x"])
    values, counts = np.unique(runs["x"][:, 0], return_counts=True)
    assert values.tolist() == firsts.tolist() and counts.min() > 0.7 * 600 / len(firsts)


def test_indices_serve_prioritised_replay():
    ring, key = stream(7), jax.random.key(1)
    indices = ring.sample_indices(key, 8)
    np.testing.assert_array_equal(ring.get(indices)["x"], ring.sample(key, 8)["x"])
    assert ring.get([[0, 4]])["x"].tolist() == [[6, 5]]
    ring = ring.set([1, 3, 1], {"x": None, "y": [10.0, 30.0, 11.0]})
    assert ring.stored["y"].tolist() == [-6, 11, -3, 30, -5] and ring.stored["x"][1] == 7


def test_an_index_that_holds_no_row_raises_or_is_left_out():
    ring = stream(2)
    for call in (
        lambda: ring.get(2),
        lambda: ring.set([0, -1], None),
        lambda: ring.sample(jax.random.key(0), 1, 3),
    ):
        with pytest.raises(IndexError):
            call()
    indices, rows = jnp.array([1, 2, -1, 9]), {"x": 8, "y": 8.0}
    written, read = jax.jit(lambda ring, i: (ring.set(i, rows), ring.get(i)))(ring, indices)
    assert written.stored["x"].tolist() == [1, 8, 0, 0, 0] and read["x"].tolist() == [2, 0, 0, 0]
    assert not jax.jit(lambda ring: ring.sample(jax.random.key(0), 2, 3))(ring)["x"].any()


@given(chosen=st.lists(st.booleans(), min_size=7, max_size=7), pushed=st.integers(0, 9))
def test_a_boolean_for_each_row_pushes_those_rows(chosen, pushed):
    rows = np.arange(21, 28, dtype=np.int32)
    ring, evicted = stream(pushed).swap({"x": rows, "y": rows.astype("f")}, chosen)
    history = [0] * 5 + [*range(1, pushed + 1), *rows[chosen]]
    assert ring.latest(5)["x"].tolist() == history[-5:]
    replaced = iter(history[pushed:])
    assert evicted["x"].tolist() == [next(replaced) if x else 0 for x in chosen]
    pushed_too = stream(pushed).push({"x": rows, "y": rows.astype("f")}, chosen)
    assert pushed_too.stored["x"].tolist() == ring.stored["x"].tolist()

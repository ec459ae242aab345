import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, noise, normal, passes_in_loops
from jax.experimental import checkify

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


def places(lengths, size):
    """Each (sequence, position, packed row), in exact integers."""
    start = 0
    for i, length in enumerate(np.maximum(lengths, 0).tolist()):
        yield from ((i, t, start + t) for t in range(min(length, size - start)))
        start += length


def test_random_lengths_match_loops_and_compile_once(compiles):
    size, padded, packed = 14, noise((5, 4, 2), "bfloat16"), noise((14, 2), "bfloat16", 1)

    @jax.jit
    def run(padded, packed, lengths):
        mapped = so.packed_map(
            lambda x, n: x.cumsum(1) + 100 * n[:, None], jnp.arange(size), lengths, 4, 2
        )
        located = so.segment_ids(lengths, size), so.segment_positions(lengths, size)
        return so.pack(padded, lengths, size), so.unpack(packed, lengths, 4), mapped, *located

    rng = np.random.default_rng(0)
    for turn in range(100):
        lengths = rng.choice([-1, 0, 0, 1, 2, 3, 4, 6, 2**31 - 1], 5).astype("i")
        wanted = [np.zeros_like(packed), np.zeros_like(padded), *np.zeros((3, size), "i")]
        wanted[3][:] = 5
        kept = [(i, t, row) for i, t, row in places(lengths, size) if t < 4]
        for i, t, row in kept:
            wanted[0][row], wanted[1][i, t] = padded[i, t], packed[row]
            wanted[2][row] = sum(range(row - t, row + 1)) + 100 * sum(j == i for j, *_ in kept)
        for i, t, row in places(lengths, size):
            wanted[3][row], wanted[4][row] = i, t
        jax.tree.map(assert_bits, list(run(padded, packed, lengths)), wanted)
        if not turn:
            compiles.clear()
    assert not compiles


def test_lengths_whose_sum_passes_32_bits():
    size, lengths = 2**16, np.array([1, *[2**31 - 1] * 2**16, 4], "i")
    assert np.bincount(so.segment_ids(lengths, size, mode="drop")).tolist() == [1, size - 1]


def test_pytrees_and_lists_called_eagerly(x64):
    packed = so.pack({"a": [[1, 2], [3, 4]], "b": np.ones((2, 2, 3), bool)}, [1, 2], 4)
    assert (packed["a"].tolist(), packed["b"].sum(1).tolist()) == ([1, 3, 4, 0], [3, 3, 3, 0])
    assert so.unpack(packed["a"], [1, 2], 1, mode="drop").tolist() == [[1], [3]]
    assert so.segment_ids([1, 2], 4).dtype == so.segment_positions([1, 2], 4).dtype == np.int32


def test_no_sequences():
    assert so.pack(np.ones((0, 3), "f"), [], 2).tolist() == [0, 0]
    assert so.unpack(np.ones(2, "f"), [], 3).shape == (0, 3)
    assert so.packed_map(lambda x, n: x > 0, np.ones(2, "f"), [], 3, 2).tolist() == [False] * 2
    assert so.segment_ids([], 2).tolist() == so.segment_positions([], 2).tolist() == [0, 0]


def test_packed_attention_equals_mapped_attention_with_its_gradient():
    lengths = np.array([[3, 1, 4], [1, 4, 2]])

    def masked(w, x, lengths):
        ids = so.segment_ids(lengths, 9)
        y = (x @ w)[None, :, None]
        out = jax.nn.dot_product_attention(y, y, y, mask=ids[:, None] == ids, is_causal=True)
        return jnp.where(ids[:, None] < 3, out[0, :, 0], 0)

    def mapped(w, x, lengths):
        def attend(x, n):
            # An empty sequence would make this, and the gradient of `w`, NaN.
            y = (x @ w * (n / n)[:, None, None])[:, :, None]
            return jax.nn.dot_product_attention(y, y, y, is_causal=True)[:, :, 0]

        return so.packed_map(attend, x, lengths, 4, 2)

    def run(fun):
        loss = jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 1))
        return jax.jit(jax.vmap(loss, (None, 0, 0)))(normal(2, 3), normal(2, 9, 2), lengths)

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), run(mapped), run(masked))


def test_pack_and_unpack_are_each_others_transpose():
    padded, packed, lengths = normal(3, 4), normal(8, seed=1), [2, 0, 4]
    assert_bits(
        jax.vjp(lambda x: so.pack(x, lengths, 8), padded)[1](packed)[0],
        so.unpack(packed, lengths, 4),
    )
    assert_bits(
        jax.vjp(lambda x: so.unpack(x, lengths, 4), packed)[1](padded)[0],
        so.pack(padded, lengths, 8),
    )


def test_the_memory_of_packed_map_follows_the_batch():
    def run(x, lengths):
        return so.packed_map(lambda x, n: x.cumsum(1), x, lengths, 256, 4)

    compiled = jax.jit(run).lower(jnp.ones((16384, 32)), np.ones(1001, "i")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * (4 * 256 * 32 * 4)


def test_checkify_reports_traced_lengths():
    checked = jax.jit(checkify.checkify(lambda n: so.unpack(jnp.ones(5), n, 3)))
    assert checked(np.array([3, 2]))[0].get() is None
    assert "Sequence 1 has 4 rows" in checked(np.array([1, 4]))[0].get()
    assert "Sequence 1 ends past the 5" in checked(np.array([3, 3]))[0].get()
    assert "lengths must be from 0" in checked(np.array([-1, 3]))[0].get()


X = np.zeros((2, 3), "f")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (
            lambda: so.pack(X, [1, 4], 9),
            IndexError,
            "Sequence 1 has 4 rows, but a padded one holds 3",
        ),
        (lambda: so.pack(X, [3, 3], 5), IndexError, "Sequence 1 ends past the 5 packed rows"),
        (lambda: so.pack(X, [1, -1], 5), IndexError, "got -1 at index 1"),
        (lambda: so.pack(X, [1], 5), ValueError, "2 sequences, but lengths has 1"),
        (lambda: so.pack(X, [1.0, 2.0], 5), TypeError, "must hold integers"),
        (lambda: so.pack(X[0], [1], 5), ValueError, r"must be \[B, T, ...\]"),
        (lambda: so.pack((X, X.T), [1, 1], 5), ValueError, r"padded\[1\] is float32\[3, 2\]"),
        (lambda: so.pack(None, [1], 5), ValueError, "at least one array"),
        (lambda: so.pack(X, [1, 1], 5, mode="clip"), ValueError, "mode must be"),
        (lambda: so.unpack(X, 1, 5), ValueError, "must be a vector"),
        (lambda: so.unpack(X, [2**40], 5), IndexError, "1099511627776"),
        (lambda: jax.jit(so.unpack)(X, [1], 5), TypeError, "max_length is static"),
        (lambda: so.segment_ids([2, 2], 3), IndexError, "ends past the 3"),
        (lambda: so.packed_map(max, X, [1], 2, 0), ValueError, "batch_size must be from 1"),
        (lambda: so.packed_map(lambda x, n: x.sum(1), X, [1], 2, 1), ValueError, r"\[1, 2\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_drop_takes_a_negative_length_as_empty_known_or_not():
    pack = functools.partial(so.pack, jnp.arange(1, 5).reshape(2, 2), size=3, mode="drop")
    for run in (pack, jax.jit(pack)):
        assert run(np.array([-1, 2])).tolist() == [3, 4, 0]


def test_the_gradient_of_packed_map_makes_no_pass_over_the_rows_for_each_batch():
    gradient = jax.grad(lambda x, n: so.packed_map(lambda x, _: x * x, x, n, 8, 4).sum())
    x, lengths = jnp.ones((4096, 16)), jnp.full(512, 7)
    assert not passes_in_loops(jax.jit(gradient), x, lengths)
    np.testing.assert_array_equal(jax.jit(gradient)(x, lengths)[:, 0], 2 * (np.arange(4096) < 3584))

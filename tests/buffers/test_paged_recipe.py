import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT

import stateops as so


@pytest.fixture(scope="module")
def write():
    page = (ROOT / "docs/buffers.md").read_text()
    scope = {"jnp": jnp, "np": np, "so": so}
    exec(re.search(r"```python\n(def paged_write.*?)```", page, re.DOTALL)[1], scope)
    return scope["write"]


def test_a_paged_write_equals_writing_row_by_row(write):
    rng, expected = np.random.default_rng(0), np.zeros((16, 4, 2), np.float32)
    pool = jnp.array(expected)
    for _ in range(100):
        table = np.where(rng.random((3, 4)) < 0.2, -1, rng.permutation(16)[:12].reshape(3, 4))
        lengths, n = rng.integers(0, 17, 3), rng.integers(0, 7, 3)
        rows = rng.standard_normal((3, 6, 2), np.float32)
        pool, _ = write(pool, table, lengths, rows, n)
        for slot, t in np.ndindex(3, 6):
            entry, row = divmod(lengths[slot] + t, 4)
            if t < n[slot] and entry < 4 and table[slot, entry] >= 0:
                expected[table[slot, entry], row] = rows[slot, t]
        np.testing.assert_array_equal(np.array(pool), expected)


def test_a_paged_write_is_in_place(write):
    pool, rows = (jax.ShapeDtypeStruct((*x, 8, 64), "float32") for x in ((1024, 16), (4, 32)))
    n = np.zeros(4, np.int32)
    so.assert_in_place(write, pool, np.zeros((4, 256), np.int32), n, rows, n)

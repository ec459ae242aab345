"""Each way to find repeated entries agrees with a dictionary."""

import jax
import numpy as np
import pytest

from stateops._core.repeats import last_entries


@pytest.mark.parametrize(
    ("count", "sizes"),
    [
        (64, [9]),
        (65, [9, 2]),
        (256, [2**23, 2]),  # the places and the positions fill 32 bits
        (257, [2**23, 2]),
        (100, [2**31 - 1, 2**31 - 1]),
    ],
)
def test_the_last_of_equal_entries(count, sizes):
    rng = np.random.default_rng(count)
    coordinates = [rng.choice([0, 1, n // 2, n - 1], count).astype(np.int32) for n in sizes]
    places = list(zip(*coordinates, strict=True))
    last = {place: i for i, place in enumerate(places)}
    expected = [last[place] for place in places]
    assert last_entries(coordinates, sizes).tolist() == expected
    assert jax.jit(lambda xs: last_entries(xs, sizes))(coordinates).tolist() == expected

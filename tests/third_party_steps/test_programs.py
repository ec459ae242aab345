"""Other libraries' whole programs give the same results under `in_place`."""

import numpy as np
import pytest
from programs import DRIVERS
from programs.driver import TOLERANCE, difference, unchanged

import stateops as so


@pytest.mark.third_party
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the libraries' own
@pytest.mark.parametrize("name", ["blackjax", "mctx", "optax", "diffrax"])
def test_the_results_are_equal(name):
    expected, actual = DRIVERS[name](unchanged)(), DRIVERS[name](so.in_place)()
    assert difference(actual, expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("actual", "expected", "apart"),
    [
        ([1.0, np.nan], [1.0, np.nan], 0),
        ([1.0, 4.0], [2.0, 4.0], 0.25),
        ([1.0, np.nan], [np.nan, 1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1_000_001], [1_000_000], np.inf),
        ([1], [1.0], np.inf),
    ],
)
def test_the_comparison_sees_each_kind_of_difference(actual, expected, apart):
    assert difference({"x": np.array(actual)}, {"x": np.array(expected)}) == apart

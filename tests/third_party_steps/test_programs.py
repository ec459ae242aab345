"""Other libraries' whole programs give the same results under `in_place`."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT
from programs.driver import difference


@pytest.mark.third_party
@pytest.mark.parametrize("name", ["blackjax", "mctx", "optax", "diffrax"])
def test_the_results_are_equal_and_no_rewrite_fails(name):
    script = ROOT / "benchmarks/real_programs.py"
    command = [sys.executable, "-W", "error::RuntimeWarning", script, "--seconds", "0"]
    row = subprocess.check_output([*command, "--only", name], text=True).splitlines()[-1]
    assert row.split("|")[-2].split()[0] in ("equal", "within")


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

"""What a driver is, and how the results of two runs of one are compared."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Run = Callable[[], Any]
Transform = Callable[[Callable[..., Any]], Callable[..., Any]]
Driver = Callable[[Transform], Run]

# A sum in another order moves a float by a few units in its last place, and a solver adds those up.
TOLERANCE = 1e-4


def unchanged(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The transform of a plain run."""
    return fun


def difference(actual: Any, expected: Any) -> float:
    """The largest difference between two floats, as a share of the largest value in their array.

    It is infinite if an integer or a boolean differs, or the place of a NaN or an infinity.
    """
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        return np.inf
    return max(map(_difference, jax.tree.leaves(actual), jax.tree.leaves(expected)))


def _difference(actual: Any, expected: Any) -> float:
    actual, expected = _values(actual), _values(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if np.array_equal(actual, expected, equal_nan=True):
        return 0.0
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.inf
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    actual, expected = actual[finite], expected[finite]
    return float(np.abs(actual - expected).max() / np.abs([actual, expected]).max())


def _values(x: Any) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(x) if is_key else x)

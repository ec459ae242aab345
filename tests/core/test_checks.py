"""One rule gives one message, whether its values are known or traced."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from stateops._core.checks import check
from stateops._core.indices import in_range

RULE = in_range("x['{a}']", 0, 2, "there are 3 slots")


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_known_and_traced_values_get_the_same_message(dtype):
    good, bad = np.array([0, 2], dtype), np.array([2, np.iinfo(dtype).max], dtype)
    with pytest.raises(IndexError) as known:
        check(RULE, bad)
    assert str(known.value).endswith(f"slots; got {bad[1]} at index 1.")
    traced = jax.jit(checkify.checkify(lambda x: check(RULE, x)))
    assert traced(bad)[0].get().startswith(str(known.value))
    assert traced(good)[0].get() is None
    assert check(RULE, good)[0] is good

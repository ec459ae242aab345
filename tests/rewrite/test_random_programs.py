"""Random programs give the same results once rewritten. `sweep.py` runs any number of them."""

import pytest
from sweep import sweep

RULES = {
    *("order_reads", "mask_writes", "write_rows", "update_rows"),
    *("carry_layers", "put_back", "restack", "cast_rows", "use_kernel"),
}


def test_a_few_through_xla():
    assert sweep(range(6), compiled=True)["rewritten"]


def test_more_in_numpy():
    assert sweep(range(100, 130), compiled=False)["rewritten"]


@pytest.mark.slow
def test_every_rewrite_is_reached():
    made = sweep(range(200, 260), compiled=True) + sweep(range(1000, 1400), compiled=False)
    assert set(made) >= RULES

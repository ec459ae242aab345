"""Random programs give the same results once rewritten. `sweep.py` runs any number of them."""

import generator
import pytest
from sweep import check, sweep, watched

from stateops._rewrite.driver import all_stages

RULES = [rule for stage in all_stages() for rule in stage]
RARE = 2036, 10145, 10357, 12545  # they reach rules that fit only one program in several hundred


def test_a_few_through_xla():
    assert sweep(range(8), compiled=True)["rewritten"]


def test_more_in_numpy():
    assert sweep(range(100, 140), compiled=False)["rewritten"]


@pytest.mark.slow
def test_every_rule_and_every_pair_of_forms_is_reached():
    made = sweep(range(200, 260), compiled=True)
    made += sweep(range(1000, 1000 + 4 * len(generator.PAIRS)), compiled=False)
    made += sweep(RARE, compiled=True)
    assert {rule.name for rule in RULES} <= set(made)


@pytest.mark.slow
def test_each_rule_is_right_alone():
    made = set()
    for seed in range(2000, 2060):
        for rule in RULES:
            made |= check(seed, stages=[[watched(rule)]])
    assert len(made) > len(RULES) // 2

"""Real signals, in a child process so that a stray one can't end the test run."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT
from versions import needs_nnx

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    script = ROOT / "tests/children" / "interrupted.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return json.loads(
        subprocess.check_output([sys.executable, script], timeout=300, env=environment)
    )


def test_a_store_is_whole_after_200_of_200(results):
    assert results["store"] == 200


def test_the_same_interrupts_do_lose_a_plain_state(results):
    assert results["plain"] < 50


def test_recover_gets_a_plain_state_back_200_of_200(results):
    assert results["recovered"] == 200


def test_both_hold_for_a_step_that_jax_dispatches_from_python(results):
    assert results["effects"] == [200, 200]


def test_an_interrupt_does_not_wait_for_a_trace_or_a_compile(results):
    assert results["compile"] == ["trace", "interrupted", "compile", "interrupted", 0, 1]


def test_handlers_in_python_and_in_c_are_left_as_they_are(results):
    assert results["handler"] == ["callback done", 1, 1, True]


def test_an_interrupt_arrives_as_itself(results):
    assert results["disguised"] == "KeyboardInterrupt"


def test_a_sigterm_handler_may_use_the_store_and_raise_200_of_200(results):
    assert results["pre-empted"] == [200, 200, True]


@needs_nnx
def test_nnx_modules_are_whole_after_200_of_200_without_a_store(results):
    assert results["nnx"] == [[200, 200]] * 2

"""The report as text, HTML and data."""

import json
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import stateops as so

SMALL, LARGE = (jax.ShapeDtypeStruct((rows, 128), jnp.float32) for rows in (512, 2048))
HOSTILE = "<script>alert(1)</script>&"


def step(state):
    rolled = {name: jnp.roll(state[name], 1, 0) for name in ("a", HOSTILE)}
    return state | rolled | {"layers": [x + 1 for x in state["layers"]]}, None


step.__name__ = "<b>step</b>"
STATE = {"a": LARGE, HOSTILE: SMALL, "layers": [SMALL] * 20}
TABLE = f"""
<b>step</b>: FAILS for 2 of 22 leaves (6.2 MiB), 2.5 MiB extra per call
      verdict         size  extra per call  source                     leaf
FAIL  rewritten    1.0 MiB  2.0 MiB         _________________________  state['a']
FAIL  rewritten  256.0 KiB  512.0 KiB       _________________________  state[{HOSTILE!r}]
        Its rows are only moved: leave them where they are and move an index, as a ring buffer
        does. stateops.in_place has no rewrite for this update.
ok    in place     5.0 MiB                                             20 leaves
"""


@pytest.fixture(scope="module")
def report():
    return so.explain(step, STATE)


def test_the_table_puts_the_worst_first_and_sums_up_the_healthy(report):
    assert re.sub(r"test_explain_report.py:\d+", "_" * 25, str(report)) == TABLE.strip()


def test_the_assertion_is_the_table(report):
    with pytest.raises(AssertionError) as error:
        so.assert_in_place(step, STATE)
    assert str(error.value) == str(report)
    assert (report.ok, bool(report)) == (False, False)


def test_many_faulty_leaves_are_summed_up_too():
    lines = str(so.explain(jax.jit(lambda state: [x + 1 for x in state]), [SMALL] * 50)).split("\n")
    assert len(lines) < 15
    assert any(re.match(r"FAIL +not donated +10.5 MiB .* 42 more leaves", line) for line in lines)


def test_a_remedy_is_given_once():
    report = so.explain(min_bytes=1 << 20)(step, STATE)
    assert [leaf.ok for leaf in report.leaves if leaf.remedy] == [True, False]
    assert str(report).count("only moved") == 1


def test_a_pass_with_notes_does_not_claim_to_be_in_place():
    report = so.explain(min_bytes=1 << 30)(step, STATE)
    assert str(report).startswith("<b>step</b>: passes, with a note on 2 of 22 leaves")


def test_the_html_keeps_text_as_text(report):
    table = ElementTree.fromstring(report._repr_html_())
    assert {node.tag for node in table.iter()} == {"table", "tr", "td", "div"}
    cells = [cell.text for cell in table.iter("td")]
    assert cells[0] == str(report).splitlines()[0]
    assert f"state[{HOSTILE!r}]" in cells


def test_the_bars_follow_the_bytes(report):
    widths = [int(x) for x in re.findall(r"width:(\d+)px", report._repr_html_())]
    assert widths == [24, 48, 6, 12, 120, 0]


def test_the_data_is_plain(report):
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["ok"], len(data["leaves"]), data["temporaries"]) == (False, 22, [])
    assert data["leaves"][-1] == {
        "path": "state['layers'][19]",
        "nbytes": 256 << 10,
        "verdict": "in place",
        "ok": True,
        "extra_bytes": 0,
        "in_loop": False,
        "source": None,
        "remedy": None,
        "library": [],
        "per_iteration": False,
        "cured_bytes": 0,
    }

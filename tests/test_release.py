"""Programs and pickles written for a released version keep working."""

import ast
import importlib
import inspect
import json
import pickle
import pickletools
import subprocess
import sys

import pytest
from fixtures import format1, format2, released_api
from helpers import ROOT
from versions import needs_nnx

import stateops as so

RELEASED = json.loads(released_api.FILE.read_text())


def parse(parameters):
    fields = (text.split(" ", 2) for text in parameters)
    return [(name, getattr(inspect.Parameter, kind), rest) for name, kind, *rest in fields]


def breaks(released, current):
    """The ways in which a call of the `released` signature fails, or changes, on the `current`."""
    P, old, new = inspect.Parameter, parse(released), parse(current)
    by_name = {name: (kind, default) for name, kind, default in new}
    for i, (name, kind, default) in enumerate(old):
        if kind in (P.VAR_POSITIONAL, P.VAR_KEYWORD):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
            continue
        if kind != P.KEYWORD_ONLY and (len(new) <= i or new[i][1] > P.VAR_POSITIONAL):
            yield f"{name} can't be given by position"
        elif kind == P.POSITIONAL_OR_KEYWORD and new[i][:2] != (name, kind):
            yield f"{name} has moved"
        elif kind == P.KEYWORD_ONLY and name not in by_name:
            yield f"{name} is gone"
        elif default and default != (by_name[name][1] if kind == P.KEYWORD_ONLY else new[i][2]):
            yield f"{name} has another default"
    given = sum(kind <= P.POSITIONAL_OR_KEYWORD for _, kind, _ in old)
    for i, (name, kind, default) in enumerate(new):
        is_new = i >= given and name not in [name for name, _, _ in old]
        if is_new and not default and kind not in (P.VAR_POSITIONAL, P.VAR_KEYWORD):
            yield f"{name} is new, and required"


@pytest.mark.parametrize(
    "module", ["stateops", "stateops.linen", pytest.param("stateops.nnx", marks=needs_nnx)]
)
def test_released_calls_still_bind(module):
    current = released_api.describe(module)
    for name, released in RELEASED[module].items():
        assert name in current
        if released is not None:
            assert not list(breaks(released, current[name])), name


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, False),
        (lambda b, a=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_the_comparison_sees_a_break(changed, is_break):
    released = released_api.parameters(lambda a, b=1, *, c=2: 0)
    assert bool(list(breaks(released, released_api.parameters(changed)))) == is_break


def test_a_format_1_pickle_of_results_opens_before_stateops_is_imported():
    code = "import pickle, sys; print([str(x) for x in pickle.load(sys.stdin.buffer).values()])"
    stored = (format1.DIRECTORY / "results.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", code], input=stored, cwd=ROOT)
    report, choice, drawing = ast.literal_eval(printed.decode())
    assert "in place, 1 leaf" in report and "temporaries" in report
    assert choice.startswith("Choice(name='slices'")
    assert drawing == str(so.draw_sequence_slice(4, 4, 2, 0, 1))


def test_new_pickles_name_public_paths():
    results = format1.results()
    data = pickle.dumps([(format1.state(), format2.state()), results])
    strings = {x for _, x, _ in pickletools.genops(data) if isinstance(x, str)}
    assert {x.partition(":")[0] for x in strings if x.startswith("stateops")} == {"stateops"}
    assert pickle.loads(data)[1] == results


@pytest.mark.parametrize(
    "module", ["stateops", "stateops.linen", pytest.param("stateops.nnx", marks=needs_nnx)]
)
def test_the_source_of_every_public_class_can_be_shown(module):
    module = importlib.import_module(module)
    classes = [x for name in module.__all__ if isinstance(x := getattr(module, name), type)]
    assert classes
    for cls in classes:
        assert f"class {cls.__name__}" in inspect.getsource(cls)

"""`python -m stateops explain` and `run` treat a script as `python` does."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT

from stateops._cli.command import main

INTROSPECT = """
import atexit, os, pickle, sys
import sibling
class Own: pass
print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].Own is Own)
if not __spec__:
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
exec(os.environ["END"])
"""
WASTEFUL = """
import sys, threading, time, jax, jax.numpy as jnp
def mask(x, i):
    return jnp.where(jnp.arange(len(x))[:, None] == i, 1.0, x)
step, x = jax.jit(mask, donate_argnums=0), jnp.zeros((256, 128))
with jax.set_mesh(jax.make_mesh((1,), ("x",))):
    for i in range(3):
        x = step(x, i)
print(x.sum())
exec(compile(sys.argv[1], "end", "exec"))
"""


def python(folder, *args, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, *args]
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)


@pytest.mark.parametrize("end", ["", "sys.exit(3)", "sys.exit('why')", "1 / 0"])
@pytest.mark.parametrize("target", [["code/script.py"], ["-m", "module"]], ids=["file", "module"])
@pytest.mark.sweep(1)
def test_a_script_sees_what_it_sees_under_python(tmp_path, target, end):
    (tmp_path / "code").mkdir()
    for path in ("code/script.py", "module.py"):
        (tmp_path / path).write_text(INTROSPECT)
        (tmp_path / path).with_name("sibling.py").touch()
    args = *target, "--check", "--", "-m", "a b", "--help"
    expected = python(tmp_path, *args, END=end)
    found = python(tmp_path, "-m", "stateops", "run", *args, END=end)
    assert (found.returncode, found.stdout) == (expected.returncode, expected.stdout)
    errors = [line for line in expected.stderr.splitlines() if "runpy" not in line]
    assert found.stderr.splitlines() == errors


@pytest.mark.parametrize(
    ("options", "end", "status"),
    [
        (["--check"], "", 1),
        pytest.param([], "", 0, marks=pytest.mark.slow),
        pytest.param(["--check"], "sys.exit(7)", 7, marks=pytest.mark.slow),
        pytest.param([], "raise KeyboardInterrupt", 130, marks=pytest.mark.slow),
    ],
)
def test_the_report_follows_the_script_however_it_ends(tmp_path, options, end, status):
    (tmp_path / "script.py").write_text(WASTEFUL)
    args = "explain", "--json", "found.json", *options, "script.py", end
    result = python(tmp_path, "-m", "stateops", *args)
    assert (result.returncode, result.stdout) == (status, "384.0\n"), result.stderr
    assert "mask at script.py:8" in result.stderr and "script.py:4" in result.stderr
    assert "`stateops run` runs" in result.stderr and "--check went" not in result.stderr
    programs = json.loads((tmp_path / "found.json").read_text())["programs"]
    assert sum(x["calls"] for x in programs if x["step"] == "mask") == 3


@pytest.mark.slow
def test_check_after_the_script_is_pointed_out(tmp_path):
    (tmp_path / "script.py").write_text(WASTEFUL)
    result = python(tmp_path, "-m", "stateops", "explain", "script.py", "", "--check")
    assert result.returncode == 0 and "--check went to the script" in result.stderr


@pytest.mark.slow
def test_a_thread_that_outlives_the_script_is_not_left_out_in_silence(tmp_path):
    (tmp_path / "script.py").write_text(WASTEFUL)
    late = "threading.Thread(target=lambda: (time.sleep(1), step(x, 0))).start()"
    result = python(tmp_path, "-m", "stateops", "run", "script.py", late)
    assert "left out mask, which ran in another thread" in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "missing.py"], "can't open 'missing.py': there is no such file"),
        (["explain", "-m", "no_such_module"], "no module named 'no_such_module'"),
        (["explain"], "give a script"),
        (["explain", "--json", "no/such/folder.json", __file__], "a folder that exists"),
        (["explain", "--min-bytes", "1k", __file__], "a number of bytes"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(monkeypatch, capsys, args, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 2 and message in capsys.readouterr().err

"""What importing the package does, each time in a new process."""

import subprocess
import sys

import flax
import jax
from helpers import ROOT


def run(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, text=True, capture_output=True)


def test_it_loads_neither_nnx_nor_pallas_and_adds_no_import_hook():
    code = "import stateops, sys; print(*sys.modules, '|', *sys.meta_path)"
    modules, hooks = run(code).stdout.split("|")
    assert "flax.serialization" in modules.split()
    assert "flax.nnx" not in modules and "jax.experimental.pallas" not in modules
    assert "stateops" not in hooks


def test_a_flax_that_cannot_import_nnx_is_named_with_the_fix():
    error = run("import sys; sys.modules['flax.nnx'] = None; import stateops.nnx").stderr
    assert f"Flax {flax.__version__} can't import on jax {jax.__version__}" in error
    assert f'pip install --upgrade flax "jax!={jax.__version__}"' in error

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
    # Abseil and an editable install have hooks of their own, so only new ones count.
    code = (
        "import sys, jax, flax.serialization; before = list(sys.meta_path); import stateops; "
        "print(*sys.modules, '|', sys.meta_path == before)"
    )
    modules, same_hooks = run(code).stdout.split("|")
    assert "flax.nnx" not in modules and "jax.experimental.pallas" not in modules
    assert same_hooks.strip() == "True"


def test_it_imports_flax_serialization():
    assert run("import stateops, sys; sys.modules['flax.serialization']").returncode == 0


def test_a_flax_that_cannot_import_nnx_is_named_with_the_fix():
    error = run("import sys; sys.modules['flax.nnx'] = None; import stateops.nnx").stderr
    assert f"Flax {flax.__version__} can't import on jax {jax.__version__}" in error
    assert f'pip install --upgrade flax "jax!={jax.__version__}"' in error

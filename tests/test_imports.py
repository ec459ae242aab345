"""What importing the package does, each time in a new process."""

import subprocess
import sys

import flax
import jax
import pytest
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


# Hides JAX's private modules, or all of their names, from stateops but not from JAX itself.
MOVED = """
import importlib, types, jax
real = importlib.import_module
def import_module(name, package=None):
    if not name.startswith("jax._src"):
        return real(name, package)
    {moved}
importlib.import_module = import_module
import stateops as so
print(so.sequence_slice(jax.numpy.ones(4), jax.numpy.zeros(4), 2, 0, 1).tolist())
"""


@pytest.mark.sweep(1)
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="only a new version can move a name")
@pytest.mark.parametrize("moved", ["raise ImportError(name)", "return types.ModuleType(name)"])
def test_private_names_that_move_give_a_warning_and_the_import_succeeds(moved):
    result = run(MOVED.format(moved=moved))
    assert result.stdout.strip() == "[0.0, 1.0, 1.0, 0.0]", result.stderr
    assert f"stateops doesn't know jax {jax.__version__}" in result.stderr


def test_only_compat_names_private_modules_of_jax():
    files = (ROOT / "stateops").rglob("*.py")
    assert [x.name for x in files if "jax._src" in x.read_text()] == ["compat.py"]

"""The examples in the manual and in the docstrings run."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ROOT
from versions import needs_nnx, nnx

import stateops
import stateops.linen

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = [
    "differentiate-long-loops",
    "generate-without-end",
    "keep-the-best-weights",
    "replay-from-many-environments",
    "save-and-resume",
    "train-embedding-tables",
]
QUICK = {"README", "tutorial", *RECIPES}


def run_blocks(page, *, with_flashbax=False):
    scope = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        needs_flashbax, uses_nnx = "flashbax" in block, re.search(r"\bnnx\b", block)
        if (with_flashbax or not needs_flashbax) and (nnx or not uses_nnx):
            exec(compile(block, page.name, "exec"), scope)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.stem in QUICK else pytest.mark.slow)
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_the_code_blocks_run(page):
    run_blocks(page)


@pytest.mark.third_party
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "import flashbax" in page.read_text()], ids=lambda x: x.name
)
def test_the_code_blocks_that_need_flashbax_run(page):
    pytest.importorskip("flashbax")
    run_blocks(page, with_flashbax=True)


@pytest.mark.parametrize(
    "module",
    ["stateops", "stateops.linen", "stateops.optax", pytest.param("stateops.nnx", marks=needs_nnx)],
)
def test_every_public_name_has_an_example_that_runs(module):
    module = importlib.import_module(module)
    scope = {"jax": jax, "jnp": jnp, "nn": nn, "nnx": nnx, "so": stateops, "stateops": stateops}
    scope["optax"] = optax
    for name in module.__all__:
        value = getattr(module, name)
        assert ">>>" in value.__doc__, name
        methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        ours = [x for _, x in methods if x.__module__.startswith("stateops") and x.__doc__]
        for documented in (value, *ours):
            test = doctest.DocTestParser().get_doctest(documented.__doc__, {**scope}, name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.slow
def test_the_rule_in_the_guide_for_contributors_works():
    # In a new process, because a rule stays registered.
    (rule,) = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    check = """
import jax, jax.numpy as jnp, stateops as so
x = jnp.arange(2.0**16)
step = jax.jit(so.in_place(lambda x: jnp.flip(jnp.flip(x))))
assert "reverse" not in step.lower(x).as_text() and (step(x) == x).all()
"""
    subprocess.run([sys.executable, "-W", "error", "-c", rule + check], cwd=ROOT, check=True)

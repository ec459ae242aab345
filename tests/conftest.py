import collections
import functools
import gc
import random

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

from fitted import IMPLEMENTATIONS, PALLAS, fitted, needs_native  # noqa: E402

from stateops._dispatch.target import Target  # noqa: E402
from stateops._native import library  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile every test as a user's program is"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks all but a seeded sample of each sweep's cases as slow."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sweep")) and not item.get_closest_marker("slow"):
            sweeps[item.function, *mark.args].append(item)
    for (_, kept), cases in sweeps.items():
        for item in random.Random(0).sample(cases, len(cases))[kept:]:
            item.add_marker("slow")


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk every module and test again.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


# The whole suite is slow in the Pallas interpreters. The kernels have quick tests of their own.
@pytest.fixture(
    params=[pytest.param(x, marks=[pytest.mark.slow] * (x in PALLAS)) for x in IMPLEMENTATIONS]
)
def implementation(request):
    """Each one on the default device if it runs there, and otherwise on a CPU."""
    name, platform = (
        request.param,
        {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend()),
    )
    runs = name in ("slices", "scatter") or PALLAS.get(name) == platform
    if runs and name in PALLAS and platform == "cuda":
        runs = Target(platform).capability >= 8
    with jax.default_device(None if runs else jax.devices("cpu")[0]):
        yield name


@pytest.fixture
def copy(implementation):
    """`sequence_slice` through each implementation, for rows of any shape."""
    return fitted(implementation)


@pytest.fixture(
    params=["slices", "scatter", "callback", pytest.param("native", marks=needs_native)]
)
def portable(request):
    """An implementation that a CPU compiles, rather than interprets."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


@pytest.fixture
def library_at(monkeypatch):
    """Makes stateops look for its native library at another path."""

    def move(path):
        monkeypatch.setattr(library, "PATH", path)
        monkeypatch.setattr(library, "load", functools.cache(library.load.__wrapped__))

    return move


@pytest.fixture
def without_library(library_at, tmp_path):
    library_at(tmp_path / "missing.so")


@pytest.fixture
def compiles():
    """A list that gains an item for each XLA compilation."""
    seen = []

    def listen(event, _duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name", ""))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def quick_compiles(request):
    """Skips LLVM's optimisations, which take most of a small test's time, unless `--optimised`.

    The HLO is the same, but a multiply is never fused with an add, and no sum is vectorised.
    """
    jax.config.update("jax_disable_most_optimizations", not request.config.getoption("optimised"))
    yield
    jax.config.update("jax_disable_most_optimizations", False)

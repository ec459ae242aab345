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

from stateops._kernels.choose import IMPLEMENTATIONS  # noqa: E402


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(params=IMPLEMENTATIONS[:3])
def implementation(request):
    return request.param


@pytest.fixture(params=["slices", "scatter", "callback"])
def portable(request):
    """An implementation that a CPU compiles, rather than interprets."""
    return request.param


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

"""Which implementation `implementation=None` picks."""

import sys
from types import SimpleNamespace as Namespace

import jax
import numpy as np
import pytest
from helpers import on
from jax.sharding import AbstractMesh, use_abstract_mesh
from offline import targets
from versions import only_if

import stateops as so
from stateops._dispatch.registry import ANY_PLATFORM, Implementation, Registry
from stateops._dispatch.target import Target

H100, A100, T4, V5E = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Tesla T4", "TPU v5 lite"


def with_triton(*values):
    return pytest.param(*values, marks=only_if("Pallas has Triton"))


def arrays(inner, dtype, rows=4096):
    return [jax.ShapeDtypeStruct((n, *inner), dtype) for n in (64, rows)]


@pytest.mark.parametrize(
    ("kind", "types", "segments", "name", "reason"),
    [
        ("cpu", arrays([64], "float32"), 1, "slices", "XLA moves float32"),
        ("cpu", arrays([64], "float8_e5m2"), 1, "callback", "first that fits on cpu"),
        ("cpu", arrays([2], "float8_e5m2"), 1, "slices", "small enough"),
        (H100, arrays([8, 128], "bfloat16"), 10**6, "mosaic_gpu", "first that fits on cuda"),
        (H100, arrays([200], "bfloat16"), 1, "mosaic_gpu", "first that fits on cuda"),
        with_triton(H100, arrays([50], "bfloat16"), 1, "triton", "128 bytes or more, not 100"),
        (H100, arrays([128], "complex64"), 1, "scatter", "doesn't move complex64"),
        with_triton(H100, arrays([100], "int8", 30 << 20), 1, "scatter", "can't address"),
        with_triton(A100, arrays([8, 128], "bfloat16"), 1, "triton", "Hopper"),
        with_triton(
            T4, arrays([8, 128], "float32"), 1, "scatter", "Ampere on, and this is Tesla T4"
        ),
        with_triton("NVIDIA X9", arrays([8, 128], "float32"), 1, "scatter", "this is NVIDIA X9"),
        (V5E, arrays([8, 128], "bfloat16"), 65_536, "mosaic_tpu", "first that fits on tpu"),
        (V5E, arrays([1024], "bfloat16"), 1, "mosaic_tpu", "first that fits on tpu"),
        (V5E, arrays([8, 128], "bfloat16"), 65_537, "slices", "at most 65536 segments"),
        (V5E, arrays([8, 128], "float16"), 1, "slices", "doesn't move float16"),
        (V5E, arrays([3, 128], "float32"), 1, "slices", "another layout"),
        (V5E, arrays([1, 256], "bfloat16"), 1, "slices", "another layout"),
        (V5E, arrays([8, 64], "float32"), 1, "slices", "multiple of 128"),
        (V5E, arrays([64], "float32"), 1, "slices", "narrower than 128 hasn't been checked"),
        (V5E, arrays([1024], "float32", 4099), 1, "slices", "multiple of 8 rows"),
        (V5E, arrays([1024], "bool"), 1, "scatter", "XLA would copy"),
        (V5E, arrays([1, 256], "int8"), 1, "scatter", "XLA would copy"),
        (V5E, arrays([65536], "int8"), 1, "mosaic_tpu", "first that fits on tpu"),
        ("TPU v4", arrays([8, 128], "float32"), 1, "slices", "hasn't been checked for TPU v4"),
    ],
)
@pytest.mark.usefixtures("without_library")
def test_the_rule(kind, types, segments, name, reason):
    with on(kind):
        choice = so.which_implementation(*types, np.zeros(segments, int))
    assert choice.name == name and reason in choice.reason


@only_if("Mosaic GPU knows Ampere")
def test_mosaic_gpu_serves_an_ampere_card_that_states_its_architecture():
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=targets.card("a100"))):
        assert so.which_implementation(*arrays([8, 128], "bfloat16")).name == "mosaic_gpu"


def lowered(kind, platform, inner, **options):
    with on(kind):
        copy = jax.jit(lambda *args: so.sequence_slice(*args, 0, 0, **options))
        traced = copy.trace(*arrays(inner, "float32"), 1)
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("kind", "platform", "name", "why"),
    [
        (A100, "cuda", "mosaic_gpu", "Hopper"),
        with_triton(T4, "cuda", "triton", "Ampere"),
        (H100, "cuda", "mosaic_tpu", "doesn't run on cuda"),
        (V5E, "tpu", "mosaic_tpu", "another layout"),
        ("cpu", "tpu", "mosaic_tpu", "needs to know the chip"),
    ],
)
def test_a_named_kernel_says_why_it_cannot_serve(kind, platform, name, why):
    with pytest.raises(ValueError, match=f'implementation="{name}": .*{why}.*"scatter"'):
        lowered(kind, platform, [3, 128], implementation=name)


def test_a_jax_without_triton_falls_back(monkeypatch):
    monkeypatch.delitem(sys.modules, "stateops._ops.ragged_copy.triton", raising=False)
    monkeypatch.delattr("jax.experimental.pallas.triton", raising=False)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with on(A100):
        assert "can't import it" in so.which_implementation(*arrays([7], "float32")).reason
    assert "stablehlo.scatter" in lowered(A100, "cuda", [7])


def test_a_new_implementation_takes_one_module_and_one_line(monkeypatch):
    class Narrow(Implementation):
        def obstacle(self, call):
            return "the rows are wide" if call.width > 8 else None

        def drawback(self, call):
            return "it is slow on one column" if call.width == 1 else None

    for name, implementation in {"narrow": Narrow(), "plain": Implementation()}.items():
        monkeypatch.setitem(sys.modules, f"toy.{name}", Namespace(IMPLEMENTATION=implementation))
    registry = Registry("toy", "toy", {"narrow": ("cpu",), "plain": ANY_PLATFORM})
    one, four, wide = (Namespace(target=Target("cpu"), width=n) for n in (1, 4, 9))
    assert [registry.choose(x).name for x in (one, four, wide)] == ["plain", "narrow", "plain"]
    assert registry.choose(Namespace(target=Target("tpu"), width=4)).name == "plain"
    assert isinstance(registry.resolve("narrow", one), Narrow)
    with pytest.raises(ValueError, match=r'the rows are wide. implementation="plain" serves'):
        registry.resolve("narrow", wide)

"""Which implementation `implementation=None` picks."""

import sys
from importlib import import_module
from types import SimpleNamespace as Namespace

import jax
import numpy as np
import pytest
from helpers import on
from jax.sharding import AbstractMesh, use_abstract_mesh
from offline import targets
from versions import only_if

import stateops as so
from stateops._core import compat
from stateops._dispatch.registry import ANY_PLATFORM, Implementation, Registry
from stateops._dispatch.target import Target

H100, A100, T4, V5E = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Tesla T4", "TPU v5 lite"
B200 = "NVIDIA B200"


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
        with_triton(H100, arrays([8, 128], "bfloat16"), 10**6, "triton", "first that fits on cuda"),
        with_triton(A100, arrays([50], "bfloat16"), 1, "triton", "first that fits on cuda"),
        with_triton("NVIDIA L4", arrays([50], "int8"), 1, "triton", "first that fits on cuda"),
        with_triton(H100, arrays([128], "complex64"), 1, "scatter", "doesn't move complex64"),
        with_triton(H100, arrays([100], "int8", 30 << 20), 1, "scatter", "can't address"),
        with_triton(B200, arrays([8, 128], "float32"), 1, "scatter", f"compiled for {B200}"),
        with_triton(T4, arrays([8, 128], "float32"), 1, "scatter", f"compiled for {T4}"),
        with_triton("NVIDIA X9", arrays([8], "float32"), 1, "scatter", "compiled for NVIDIA X9"),
        (V5E, arrays([8, 128], "bfloat16"), 1, "slices", "first that fits on tpu"),
        ("TPU v4", arrays([1024], "float32"), 1, "slices", "first that fits on tpu"),
        (V5E, arrays([1024], "bool"), 1, "scatter", "XLA would copy"),
        (V5E, arrays([1, 256], "int8"), 1, "scatter", "XLA would copy"),
    ],
)
@pytest.mark.usefixtures("without_library")
def test_the_rule(kind, types, segments, name, reason):
    with on(kind):
        choice = so.which_implementation(*types, np.zeros(segments, int))
    assert choice.name == name and reason in choice.reason


@only_if("Pallas has Triton")
@pytest.mark.parametrize(
    ("kind", "capability", "name"),
    [
        ("NVIDIA RTX A6000", "8.6", "triton"),
        ("NVIDIA Orin", "8.7", "scatter"),
        ("A100-SXM4-40GB", "8.0", "scatter"),  # Pallas doesn't know an old driver's name for it
    ],
)
def test_a_local_card_is_judged_by_its_own_capability(monkeypatch, kind, capability, name):
    card = Namespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with on(kind):
        assert so.which_implementation(*arrays([128], "float32")).name == name


@only_if("Pallas has Triton")
def test_triton_is_chosen_only_for_cards_that_the_offline_check_compiles_for(monkeypatch):
    compiled = {major + minor / 10 for _, (major, minor), *_ in targets.GPUS.values()}
    assert compiled.issuperset(import_module("stateops._ops.ragged_copy.triton")._COMPILED_FOR)
    monkeypatch.setattr(compat, "XLA_COMPILES_TRITON", False)
    with on(H100):
        assert so.which_implementation(*arrays([128], "float32")).name == "scatter"


def lowered(kind, platform, types, segments=1, **options):
    with on(kind):
        copy = jax.jit(
            lambda source, buffer, n: so.sequence_slice(source, buffer, n, n, n, **options)
        )
        traced = copy.trace(*types, np.zeros(segments, np.int32))
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("kind", "platform"), [(H100, "cuda"), (B200, "cuda"), (V5E, "tpu")])
def test_no_mosaic_kernel_is_chosen_automatically(kind, platform):
    text = lowered(kind, platform, arrays([8, 128], "bfloat16"))
    assert "mosaic_gpu" not in text and "tpu_custom_call" not in text


@only_if("Mosaic GPU knows Ampere")
def test_mosaic_gpu_serves_an_ampere_card_that_states_its_architecture():
    copy = jax.jit(lambda *args: so.sequence_slice(*args, 0, 0, implementation="mosaic_gpu"))
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=targets.card("a100"))):
        traced = copy.trace(*arrays([8, 128], "bfloat16"), 1)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("kind", "platform", "name", "types", "why"),
    [
        (A100, "cuda", "mosaic_gpu", arrays([128], "float32"), "Hopper"),
        (H100, "cuda", "mosaic_gpu", arrays([50], "bfloat16"), "128 bytes or more, not 100"),
        with_triton(T4, "cuda", "triton", arrays([128], "float32"), "Ampere"),
        (H100, "cuda", "mosaic_tpu", arrays([128], "float32"), "doesn't run on cuda"),
        ("cpu", "tpu", "mosaic_tpu", arrays([128], "float32"), "needs to know the chip"),
        (V5E, "tpu", "mosaic_tpu", arrays([8, 128], "float16"), "doesn't move float16"),
        (V5E, "tpu", "mosaic_tpu", arrays([3, 128], "float32"), "another layout"),
        (V5E, "tpu", "mosaic_tpu", arrays([1, 256], "bfloat16"), "another layout"),
        (V5E, "tpu", "mosaic_tpu", arrays([8, 64], "float32"), "multiple of 128"),
        (V5E, "tpu", "mosaic_tpu", arrays([1024], "float32", 4099), "multiple of 8 rows"),
    ],
)
def test_a_named_kernel_says_why_it_cannot_serve(kind, platform, name, types, why):
    with pytest.raises(ValueError, match=f'implementation="{name}": .*{why}.*"scatter"'):
        lowered(kind, platform, types, implementation=name)


def test_the_tpu_kernel_refuses_more_segments_than_its_scalar_memory_holds():
    with pytest.raises(ValueError, match="at most 65536 segments"):
        lowered(V5E, "tpu", arrays([8, 128], "bfloat16"), 65_537, implementation="mosaic_tpu")


def test_a_jax_without_triton_falls_back(monkeypatch):
    monkeypatch.delitem(sys.modules, "stateops._ops.ragged_copy.triton", raising=False)
    monkeypatch.delattr("jax.experimental.pallas.triton", raising=False)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with on(A100):
        assert "can't import it" in so.which_implementation(*arrays([7], "float32")).reason
    assert "stablehlo.scatter" in lowered(A100, "cuda", arrays([7], "float32"))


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

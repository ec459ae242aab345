"""The Pallas kernels in interpreters that detect races and bad addresses, and their lowering."""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits, lowered_for, noise, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, use_abstract_mesh
from strategies import segments
from versions import holds, only_if

import stateops as so
from stateops._core.segments import Segments, clip
from stateops._ops.ragged_copy import mosaic_gpu, mosaic_tpu, scatter

pytestmark = pytest.mark.usefixtures("quick_compiles")

needs_triton = only_if("Pallas has Triton")
triton = holds("Pallas has Triton") and importlib.import_module("stateops._ops.ragged_copy.triton")
needs_gpu_interpreter = only_if("Mosaic GPU has an interpreter")


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    pltpu.reset_tpu_interpret_mode_state()


def strict(module, action="copy"):
    interpret = True  # Triton's interpreter has no detectors
    if module is mosaic_tpu:
        # Overlapping writes are found only with long clocks, and missing waits only if eager.
        interpret = pltpu.InterpretParams(
            detect_races=True, vector_clock_size=256, dma_execution_mode="eager"
        )
    if module is mosaic_gpu:
        interpret = plgpu.InterpretGPUParams(detect_races=True)
    return jax.jit(functools.partial(module.write, action=action, interpret=interpret))


@pytest.mark.parametrize("action", ["copy", "zero"])
@pytest.mark.parametrize(
    ("module", "inner", "dtype"),
    [
        (mosaic_tpu, (2, 128), "float32"),
        (mosaic_tpu, (128,), "float32"),
        (mosaic_tpu, (256,), "int8"),
        (mosaic_tpu, (2304,), "int8"),  # in two halves
        (mosaic_tpu, (64,), "bfloat16"),
        pytest.param(mosaic_gpu, (3, 128), "float32", marks=needs_gpu_interpreter),
        pytest.param(mosaic_gpu, (8192,), "int32", marks=needs_gpu_interpreter),
        pytest.param(mosaic_gpu, (1152,), "bfloat16", marks=needs_gpu_interpreter),
        pytest.param(mosaic_gpu, (131,), "int8", marks=needs_gpu_interpreter),
        pytest.param(triton, (5000,), "float32", marks=needs_triton),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)).split(".")[-1],
)
@pytest.mark.sweep(2)
def test_no_race_and_no_bad_address(module, inner, dtype, action, capfd):
    rows = (11, 8) if module is mosaic_gpu and inner == (8192,) else (37, 64)
    rows = (300, 384) if inner == (64,) else rows
    source, destination = (noise((r, *inner), dtype, r) for r in rows)
    write = strict(module, action)

    @given(vectors=segments(rows, np.int32, count=20 if module is mosaic_tpu else 4))
    @settings(max_examples=4, phases=["generate"])
    def check(vectors):
        result = write(source, destination, clip(np, rows, *vectors))
        written = source if action == "copy" else np.zeros_like(source)
        assert_bits(result, reference(written, destination, *vectors))

    check()
    assert "RACE" not in capfd.readouterr().out.upper()


@given(n=st.lists(st.sampled_from([0, 1, 2, 700]), min_size=7, max_size=7))
@settings(max_examples=8)
@pytest.mark.parametrize("name", [pytest.param("triton", marks=needs_triton), "mosaic_gpu"])
def test_blocks_share_out_uneven_segments(name, n):
    source, destination = noise((700, 128), "int32"), noise((4900, 128), "int32", 1)
    vectors = np.array(n), 700 - np.array(n), np.arange(7) * 700
    result = so.sequence_slice(source, destination, *vectors, implementation=name)
    assert_bits(result, reference(source, destination, *vectors))


@needs_gpu_interpreter
@pytest.mark.parametrize("width", [128, 1152, 131])
@pytest.mark.sweep(1)
def test_blocks_that_take_runs_of_tiles_do_not_race(monkeypatch, capfd, width):
    monkeypatch.setattr(mosaic_gpu, "_GRID", 5)
    source, destination = noise((150, width), "int8"), noise((400, width), "int8", 1)
    vectors = np.array([[150, 0, 1, 33, 0, 129], [0, 0, 149, 7, 3, 2], [1, 9, 0, 151, 0, 271]])
    result = strict(mosaic_gpu)(source, destination, clip(np, (150, 400), *vectors))
    assert_bits(result, reference(source, destination, *vectors))
    assert "RACE" not in capfd.readouterr().out.upper()


@pytest.mark.parametrize("count", [1, 6, 40])
@pytest.mark.sweep(1)
def test_one_scatter_copies_zeroes_and_sums(count):
    source, destination = (np.arange(3 * r, dtype="f").reshape(r, 3) + r for r in (20, 50))

    @jax.jit
    def run(table):
        write = functools.partial(scatter.write_at_once, source, destination, table)
        summed = scatter.write_at_once(destination, 0 * source, table.reversed(), "add")
        return write("copy"), write("zero"), summed

    @given(vectors=segments((20, 50), np.int32, count=count))
    def check(vectors):
        table, summed = clip(np, (20, 50), *vectors), 0 * source
        for n, read, at in zip(*table, strict=True):
            summed[read : read + n] += destination[at : at + n]
        written = [reference(x, destination, *vectors) for x in (source, 0 * source)]
        jax.tree.map(assert_bits, run(table), (*written, summed))

    check()


def test_overlapping_writes_take_no_rows_from_another_segment_of_one_scatter():
    source, table = jnp.arange(1, 9), Segments(*jnp.array([[6, 6, 2], [0, 0, 6], [0, 0, 6]]))
    assert_bits(scatter.write_at_once(source, 0 * source, table, "copy"), source)


def run_unchecked(module, n, read, at, inner=(8, 128)):
    source, destination = (jnp.ones((rows, *inner)) for rows in (8, 16))
    table = Segments(*(np.array(x, np.int32) for x in (n, read, at)))
    write = jax.default_device(jax.devices("cpu")[0])(strict(module))
    # A failure spoils the later effects of its thread, so it gets one of its own.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write, source, destination, table).result().block_until_ready()
        thread.submit(jax.effects_barrier).result()


@pytest.mark.parametrize(
    "module", [mosaic_tpu, pytest.param(mosaic_gpu, marks=needs_gpu_interpreter)]
)
def test_the_detectors_catch_a_read_out_of_bounds(module, monkeypatch):
    monkeypatch.setattr(mosaic_gpu, "clip", lambda _, rows, *vectors: Segments(*vectors))
    with pytest.raises(Exception, match=r"(?i)out-of-bounds"):
        run_unchecked(module, [4], [6], [0])


def complaints(capfd, *args, **kwargs):
    """What the TPU interpreter says: newer versions raise, and older ones print."""
    try:
        run_unchecked(mosaic_tpu, *args, **kwargs)
    except Exception as error:
        return str(error) + capfd.readouterr().out
    return capfd.readouterr().out


def test_the_detectors_catch_writes_that_race(capfd):
    assert "RACE DETECTED" in complaints(capfd, [4, 4], [0, 4], [0, 2])


def test_the_detectors_catch_a_kernel_that_does_not_wait(monkeypatch, capfd):
    def unawaited(*refs, make=pltpu.make_async_copy):
        return SimpleNamespace(start=make(*refs).start, wait=lambda: None)

    monkeypatch.setattr(pltpu, "make_async_copy", unawaited)
    assert "RACE DETECTED" in complaints(capfd, [3], [1], [2], inner=(128,))


@pytest.mark.parametrize(("inner", "fetches"), [((128,), 2), ((64,), 2), ((2, 128), 1)])
@pytest.mark.sweep(1)
def test_a_token_for_each_slot_keeps_sixteen_tpu_pieces_in_flight(monkeypatch, inner, fetches):
    changes = []

    def counted(*refs, make=pltpu.make_async_copy):
        def noting(change, method):
            method()
            io_callback(lambda: changes.append(change), None, ordered=True)

        copy = make(*refs)
        return SimpleNamespace(
            start=lambda: noting(1, copy.start), wait=lambda: noting(-1, copy.wait)
        )

    monkeypatch.setattr(pltpu, "make_async_copy", counted)
    source, cache = noise((4, 5, 1, *inner), "float32"), noise((4, 5, 128, *inner), "float32", 1)
    at = np.arange(20, dtype=np.int32).reshape(4, 5, 1) * 6
    result = strict(mosaic_tpu)(source, cache, Segments(0 * at + 1, 0 * at, at))
    np.put_along_axis(cache, at.reshape(4, 5, 1, *[1] * len(inner)), source, 2)
    assert_bits(result, cache)
    assert np.cumsum(changes).max() == 16 * fetches and sum(changes) == 0


@pytest.mark.parametrize("inner", [(2, 128), (128,), (64,)])
@pytest.mark.sweep(1)
def test_long_segments_take_many_tpu_pieces(monkeypatch, capfd, inner):
    monkeypatch.setattr(mosaic_tpu, "_PIECE_BYTES", 8192)
    source, destination = noise((333, *inner), "float32"), noise((512, *inner), "float32", 1)
    vectors = np.array([[333, 0, 1, 178], [0, 0, 332, 7], [1, 9, 0, 334]])
    result = strict(mosaic_tpu)(source, destination, clip(np, (333, 512), *vectors))
    assert_bits(result, reference(source, destination, *vectors))
    assert "RACE" not in capfd.readouterr().out.upper()


def test_the_tpu_kernel_lowers_for_heads_of_64():
    copy = jax.vmap(functools.partial(so.sequence_slice, implementation="mosaic_tpu"))
    arrays = [jax.ShapeDtypeStruct((4, rows, 64), "bfloat16") for rows in (1, 256)]
    assert "tpu_custom_call" in lowered_for("TPU v5 lite", copy, *arrays, *np.ones((3, 4), int))


CALLS = {"mosaic_gpu": "mosaic_gpu", "triton": "triton", "mosaic_tpu": "tpu_custom_call"}


def assert_aliased_forward_and_backward(both, args, name, platform):
    traced = jax.jit(both).trace(*args)
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    calls = [line for line in lines if "custom_call" in line and CALLS[name] in line[:200]]
    assert len(calls) == 2 and all("output_operand_alias" in line for line in calls)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("kind", "platform", "inner", "name"),
    [
        ("NVIDIA H100", "cuda", (8, 128), "mosaic_gpu"),
        pytest.param("NVIDIA H100", "cuda", (50,), "triton", marks=needs_triton),
        ("TPU v5 lite", "tpu", (8, 128), "mosaic_tpu"),
        ("TPU v6 lite", "tpu", (256,), "mosaic_tpu"),
    ],
)
@pytest.mark.sweep(2)
def test_a_kernel_lowers_forward_and_backward(kind, platform, inner, name, x64):
    @jax.vmap
    def copy(source, buffer, n):
        return so.sequence_slice(source, buffer, n, n, n, implementation=name)

    def both(source, buffer, n):
        result, pull = jax.vjp(lambda *xs: copy(*xs, n), source, buffer)
        return pull(result)

    args = [jax.ShapeDtypeStruct((2, rows, *inner), "bfloat16") for rows in (32, 256)]
    device = AbstractDevice(kind, 1, {"cuda": "gpu"}.get(platform, platform))
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)), jax.enable_x64(x64):
        assert_aliased_forward_and_backward(both, [*args, np.zeros((2, 3), int)], name, platform)


@pytest.mark.parametrize(
    ("types", "manual"),
    [
        (("Explicit", "Auto"), False),
        (("Explicit", "Explicit"), False),
        (("Auto", "Auto"), True),
        (("Explicit", "Auto"), True),
        (("Explicit", "Explicit"), True),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "platform", "name"),
    [
        ("TPU v5 lite", "tpu", "mosaic_tpu"),
        pytest.param("NVIDIA H100", "cuda", "mosaic_gpu", marks=pytest.mark.slow),
        pytest.param("NVIDIA H100", "cuda", "triton", marks=[needs_triton, pytest.mark.slow]),
    ],
)
@pytest.mark.sweep(3)
def test_a_kernel_lowers_on_a_mesh_with_an_axis_of_size_1(kind, platform, name, types, manual):
    def both(source, buffer, n):
        copy = functools.partial(so.sequence_slice, implementation=name)
        result, pull = jax.vjp(lambda *xs: copy(*xs, n, 0, 0), source, buffer)
        return pull(result)

    device = AbstractDevice(kind, 1, {"cuda": "gpu"}.get(platform, platform))
    axis_types = tuple(AxisType[x] for x in types)
    mesh = AbstractMesh((4, 1), ("data", "model"), axis_types, abstract_device=device)
    rows = jax.P("data")
    args = [
        jax.ShapeDtypeStruct((n, 8, 128), "bfloat16", sharding=NamedSharding(mesh, rows))
        for n in (64, 1024)
    ]
    if manual:
        specs = {"in_specs": (rows, rows, jax.P()), "out_specs": rows}
        both = jax.shard_map(both, **specs, axis_names={"data"})
    with use_abstract_mesh(mesh):
        assert_aliased_forward_and_backward(both, [*args, 3], name, platform)

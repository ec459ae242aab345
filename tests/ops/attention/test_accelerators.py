"""Attention for GPUs and TPUs: in interpreters against NumPy, and lowered for the device."""

import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import host_waits, lowered_for
from jax.experimental.pallas import mosaic_gpu as plgpu
from plain_attention import create, normal, reference
from versions import only_if

import stateops as so
from stateops._dispatch.target import Target
from stateops._ops.attention import mosaic_gpu, products, ragged_paged, xla
from stateops._ops.attention.case import Case, Operands, Options

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Call(NamedTuple):
    paged: bool = False
    dtype: str = "float32"
    storage: str | None = None
    capacity: int = 72
    lengths: tuple[int, ...] = (70, 3, 0, 33)
    n: tuple[int, ...] = (1, 1, 0, 1)
    packed: bool = False
    heads: int = 2
    group: int = 1
    head_dim: int = 32
    value_dim: int | None = None
    options: str = ""

    def __str__(self):
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        return ",".join(f"{k}={v}" for k, v in changed.items())

    def arguments(self):
        """A cache with rows in the second of its layers, the queries, and the options."""
        sizes, count = (len(self.n), self.capacity, self.heads), self.heads * self.group
        widths = self.head_dim, self.value_dim or self.head_dim
        k, v = (normal(i, *sizes, d).astype(self.dtype) for i, d in enumerate(widths))
        more = {"dtype": self.dtype, "storage": self.storage, "value_dim": widths[1], "layers": 2}

        @jax.jit
        def fill(k, v):
            cache = create(self.paged, *sizes, self.head_dim, page_size=8, **more)
            return cache.append(k, v, np.array(self.lengths), layer=1)

        tokens = [sum(self.n) + 2] if self.packed else [len(self.n), max(self.n)]
        options = {
            "window": 19,
            "soft_cap": 1.5,
            "causal": False,
            "sinks": normal(3, count),
            "bias": normal(4, count, tokens[-1], self.capacity),
            "mask": normal(5, len(self.n), 1, 1, self.capacity) > 0,
        }
        q = normal(2, *tokens, count, self.head_dim).astype(self.dtype)
        return fill(k, v), q, {name: options[name] for name in self.options.split()}

    def check(self, attend):
        cache, q, options = self.arguments()
        held = (np.array(x[:, 1], float) for x in jax.jit(lambda x: (x.k, x.v))(cache))
        expected = reference(q, *held, self.lengths, self.n, **options)
        out = attend(cache, q, np.array(self.n), layer=1, **options)
        assert out.dtype == q.dtype
        error = 3e-6 if self.dtype == "float32" else 3 * float(jnp.finfo(self.dtype).eps)
        np.testing.assert_allclose(np.array(out, float), expected, atol=error)


def by(name):
    return lambda cache, *args, **options: cache.attend(*args, **options, implementation=name)


def directly(attend):
    """Gives `attend` what the primitive would, but outside it, where effects are allowed."""

    def run(cache, q, n, layer, window=None, soft_cap=None, causal=True, **arrays):
        bias = arrays.get("bias")
        x = Operands(
            q=q,
            **cache._operands(),
            lengths=cache.lengths,
            dropped=cache.dropped,
            n=jnp.int32(n),
            layer=jnp.int32(layer),
            scale=jnp.float32(cache.head_dim**-0.5),
            window=window,
            sinks=arrays.get("sinks"),
            bias=None if bias is None else bias[None],
        )
        options = Options(cache.capacity, cache.value_dim, causal, window, soft_cap, None)
        return jax.jit(functools.partial(attend, Case(Target("cpu"), x, options)))(x)

    return run


LONG = Call(capacity=600, lengths=(600, 130), n=(1, 1), heads=1)
DECODING = [
    Call(),
    Call(paged=True, dtype="bfloat16", group=3, head_dim=128),
    Call(capacity=70, n=(3, 2, 0, 1), group=3, options="window bias"),
    Call(paged=True, packed=True, n=(7, 1, 0, 2), options="soft_cap sinks mask"),
    Call(storage="int8", value_dim=48, options="causal"),
    Call(paged=True, storage="float8_e4m3fn", dtype="float16", value_dim=16),
    LONG,
    LONG._replace(paged=True, options="window"),
]


@pytest.mark.parametrize("call", DECODING, ids=str)
@pytest.mark.sweep(1)
def test_the_gpu_kernel(call):
    call.check(by("mosaic_gpu"))


@pytest.mark.slow
@only_if("Mosaic GPU has an interpreter")
@pytest.mark.parametrize("call", [x for x in DECODING if "mask" not in x.options], ids=str)
def test_the_gpu_kernel_has_no_race_and_no_bad_address(call, capfd):
    strict = plgpu.InterpretGPUParams(detect_races=True)
    call.check(directly(lambda case, x: mosaic_gpu.attend(x, case.options, strict)))
    assert "RACE" not in capfd.readouterr().out.upper()


@pytest.mark.parametrize("call", [x for x in DECODING if "mask" not in x.options], ids=str)
@pytest.mark.sweep(1)
def test_the_products_that_a_gpu_uses(call):
    def attend(case, x):
        return xla.reference(case.options, x, products.fused).astype(x.q.dtype)

    call.check(directly(attend))


PROMPTS = Call(dtype="bfloat16", n=(40, 3, 0, 20), group=2)
FOR_CUDNN = [
    PROMPTS,
    PROMPTS._replace(paged=True, packed=True, options="window bias"),
    PROMPTS._replace(dtype="float16", storage="int8", options="causal mask"),
]


@pytest.mark.parametrize("call", FOR_CUDNN, ids=str)
@pytest.mark.sweep(1)
def test_what_cudnn_is_given(call):
    call.check(by("cudnn"))


@pytest.mark.parametrize("call", FOR_CUDNN, ids=str)
@pytest.mark.parametrize("in_shard_map", [False, True])
@pytest.mark.sweep(1)
def test_cudnn_lowers_for_a_gpu(call, in_shard_map):
    cache, q, options = call.arguments()
    step = functools.partial(by("cudnn"), n=np.array(call.n), layer=1, **options)
    if in_shard_map:
        mesh = jax.make_mesh((2,), ("x",))
        step = jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with (
        mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91100),
        mock.patch.object(Target, "kind", "NVIDIA H100"),
    ):
        text = jax.jit(step).trace(cache, q).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text and "stablehlo.while" not in text


MIXED = Call(paged=True, packed=True, head_dim=128, n=(40, 1, 0, 2))
PAGES = [
    MIXED,
    MIXED._replace(dtype="bfloat16", group=4, options="window soft_cap"),
    MIXED._replace(packed=False, n=(0, 2, 0, 1)),
    MIXED._replace(n=(0, 0, 0, 0)),
    LONG._replace(paged=True, head_dim=128),
]


def by_jax_s_reference(case, x):
    """No interpreter runs JAX's TPU kernel, so JAX's checks and reference get its arguments."""
    kernel = ragged_paged.kernel

    def reference(q, *arrays, num_kv_pages_per_block, num_queries_per_block, **options):
        out, blocks = np.full_like(q, np.nan), {"num_kv_pages_per_block": num_kv_pages_per_block}
        kernel.dynamic_validate_inputs(q, *arrays, **options, **blocks)
        found = kernel.ref_ragged_paged_attention(q, *arrays, **options)
        out[: len(found)] = found
        return out

    def stand_in(q, *arrays, **options):
        return jax.pure_callback(functools.partial(reference, **options), q, q, *arrays)

    with mock.patch.object(kernel, "ragged_paged_attention", stand_in):
        return ragged_paged.IMPLEMENTATION.attend(case, x)


@pytest.mark.parametrize("call", PAGES, ids=str)
@pytest.mark.slow
def test_what_ragged_paged_attention_is_given(call):
    call.check(directly(by_jax_s_reference))


@pytest.mark.parametrize(
    ("attend", "call"),
    [(by("mosaic_gpu"), Call()), (by("cudnn"), PROMPTS), (directly(by_jax_s_reference), MIXED)],
    ids=["mosaic_gpu", "cudnn", "ragged_paged"],
)
@pytest.mark.slow
def test_a_slot_that_lacks_rows_is_nan_and_spoils_no_other(attend, call):
    cache, q, _ = call._replace(n=(5, 5, 5, 5), packed=False).arguments()
    out, plain = (np.array(f(cache, q, np.full(4, 5), layer=1), "f") for f in (attend, by("xla")))
    assert np.isnan(out).all((1, 2, 3)).tolist() == [False, True, True, False]
    np.testing.assert_allclose(out, plain, atol=0.02)


@pytest.mark.parametrize(
    ("name", "kind", "call", "target"),
    [
        ("mosaic_gpu", "NVIDIA H100", DECODING[1], "mosaic_gpu"),
        ("ragged_paged", "TPU v5 lite", PAGES[1], "tpu_custom_call"),
        ("ragged_paged", "TPU v6 lite", PAGES[0], "tpu_custom_call"),
    ],
    ids=str,
)
@pytest.mark.sweep(1)
def test_a_kernel_lowers_for_its_device_and_only_by_name(name, kind, call, target):
    cache, q, options = call.arguments()
    for given in (name, None):
        step = functools.partial(by(given), n=np.array(call.n), layer=1, **options)
        assert (target in lowered_for(kind, step, cache, q)) == (given == name)
        assert "TPU" in kind or not host_waits(step, cache, q)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "message"),
    [
        ("mosaic_gpu", (1, 16, 1, 24), {}, "multiples of 16"),
        ("mosaic_gpu", (17, 16, 1, 16), {}, '"cudnn" takes more'),
        ("cudnn", (1, 16, 1, 16), {}, "bfloat16 or float16, not float32"),
        ("ragged_paged", (1, 16, 1, 64), {}, "multiple of 128"),
        ("ragged_paged", (1, 16, 3, 128), {}, "3 heads of float32"),
        ("ragged_paged", (1, 16, 1, 128), {}, "doesn't run on cpu"),
        ("ragged_paged", (1, 16, 1, 128), {"causal": False}, "it is causal"),
        ("ragged_paged", (1, 16, 1, 128), {"window": np.array(3)}, "a Python int"),
    ],
)
def test_a_kernel_says_what_it_lacks(name, sizes, options, message):
    cache, q = so.PagedKVCache.create(1, *sizes[1:]), np.zeros((1, sizes[0], *sizes[2:]), "f")
    attend = functools.partial(cache.attend, implementation=name, **options)
    with pytest.raises(ValueError, match=message):
        on_a_tpu = name == "ragged_paged" and "cpu" not in message
        lowered_for("TPU v5 lite", attend, q) if on_a_tpu else attend(q)

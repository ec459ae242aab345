"""The NumPy reference, and what the tests share."""

import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from stateops._explain.flow import Flow
from stateops._explain.hlo import Module

ROOT = Path(__file__).resolve().parent.parent
DTYPES = [
    jnp.dtype(name)
    for name in (
        *("bool", "int4", "int8", "uint16", "int32", "float4_e2m1fn", "float8_e4m3fn"),
        *("float8_e5m2", "bfloat16", "float16", "float32", "complex64"),
    )
]


def moves(rows, n, source_offset, destination_offset):
    """Each (source row, destination row) that the segments copy, in exact integers."""
    vectors = (np.ravel(x).tolist() for x in (n, source_offset, destination_offset))
    for count, read, at in zip(*vectors, strict=True):
        if min(count, read, at) >= 0:
            for k in range(min(count, rows[0] - read, rows[1] - at)):
                yield read + k, at + k


def reference(source, destination, *segments, zero_unused=False):
    source = np.asarray(source)
    result = np.zeros_like(np.asarray(destination)) if zero_unused else np.array(destination)
    for read, at in moves((len(source), len(result)), *segments):
        result[at : at + 1] = source[read : read + 1].reshape(1, *result.shape[1:])
    return result


def reference_vjp(source, cotangent, *segments):
    cotangent = np.asarray(cotangent)
    for_source, for_destination = np.zeros_like(np.asarray(source)), cotangent.copy()
    for read, at in moves((len(source), len(cotangent)), *segments):
        for_source[read] += cotangent[at].reshape(source.shape[1:])
        for_destination[at] = 0
    return for_source, for_destination


def noise(shape, dtype, seed=0):
    """Random bits, with many NaN payloads and negative zeros among the floats."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    top = 2 if dtype == np.bool_ else 16 if jax.dtypes.itemsize_bits(dtype) == 4 else 256
    raw = rng.integers(0, top, (math.prod(shape), dtype.itemsize), dtype=np.uint8)
    if dtype.itemsize > 1:
        raw[::3, -2:] |= np.array([0xF0 if dtype.itemsize == 8 else 0x80, 0x7F], np.uint8)
        raw[1::7] = 0
        raw[1::7, -1] = 0x80
    return raw.view(dtype).reshape(shape)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), float)


def assert_bits(actual, expected):
    actual, expected = np.array(actual), np.array(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(x.reshape(-1).view(np.uint8) for x in (actual, expected)))


def pointers(x):
    return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]


def mesh_of(shape=(4,), names=("x",), explicit=False):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def passes_in_loops(jitted, buffer, *args):
    """The operations that write half of `buffer` or more on each iteration of a compiled loop."""
    values = Flow(Module(jitted.lower(buffer, *args).compile().as_text())).values
    return [x.op for x in values if x.stored and x.loops and 2 * x.shape.size >= buffer.size]


def on(kind):
    """Makes JAX trace and lower for a card or chip of this kind."""
    platform = "cpu" if kind == "cpu" else "tpu" if "TPU" in kind else "gpu"
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lowered_for(kind, fun, *args):
    with on(kind):
        platform = "tpu" if "TPU" in kind else "cuda"
        return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def host_waits(fun, *args):
    """The branches, callbacks and loops of unknown length in `fun`, lowered for an H100."""
    text = lowered_for("NVIDIA H100", fun, *args)
    counted = (
        r"cond {\s+(%\w+) = stablehlo.constant .*\s+%\w+ = stablehlo.compare +LT, %iter\w+, \1,"
    )
    text = re.sub(rf"stablehlo.while.*\s+{counted}", "", text)
    return re.findall(r"(?:stablehlo\.|@xla_\w+_)(while|case|if|callback)\b", text)

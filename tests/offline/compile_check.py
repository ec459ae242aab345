"""Compiles `sequence_slice` for an absent accelerator, and checks that it would run in place.

For each shape and dtype it compiles one implementation, forward and backward, and asserts from the
HLO and the memory analysis that the buffer is aliased and never copied.
"""

import argparse
import math
import re
import sys
import warnings
from contextlib import nullcontext
from typing import NamedTuple

import targets

CALLS = {"mosaic_tpu": "tpu_custom_call", "mosaic_gpu": "mosaic_gpu", "triton": "gpu.triton"}
# Operations that can produce a whole buffer without touching all of it.
IN_PLACE = {"parameter", "get-tuple-element", "bitcast", "fusion", "while", "call", "custom-call"}
IN_PLACE |= {"dynamic-update-slice", "scatter", "opt-barrier"}


class Shape(NamedTuple):
    dtype: str
    inner: tuple[int, ...]
    segments: int = 32
    batch: tuple[int, ...] = ()
    megabytes: int = 512  # more than a TPU could move into vector memory
    source_rows: int = 256
    extra_rows: int = 0
    split: str = ""  # the axis that is sharded over a 2x2 mesh of explicit axes
    manual: bool = False  # whether the call is inside `shard_map`


def grid(target):
    rows = [(), (3,), (128,), (200,), (1024,), (16384,), (65536,)]
    rows += [(1, 256), (2, 128), (3, 128), (4, 128), (8, 64), (8, 128), (12, 128), (2, 8, 256)]
    for dtype in ("float32", "bfloat16", "int8"):
        yield from (Shape(dtype, inner) for inner in rows)
    others = ["bool", "uint8", "int16", "uint16", "int32", "uint32", "float16", "complex64"]
    for dtype in (*others, "float8_e4m3fn", "float8_e5m2"):
        yield from (Shape(dtype, inner) for inner in [(1024,), (8, 128)])
    yield from (Shape("float32", inner, segments=1, batch=(8,)) for inner in [(200,), (8, 64)])
    yield Shape("bfloat16", (64,), segments=1, batch=(64,), source_rows=1)
    for inner in [(1024,), (8, 128)]:
        yield from (Shape("bfloat16", inner, segments=n) for n in (1, 65_536, 131_072))
        yield Shape("bfloat16", inner, segments=1, batch=(8,))
        yield Shape("bfloat16", inner, source_rows=37)
        yield from (Shape(dtype, inner, extra_rows=3) for dtype in ("bfloat16", "int8"))
        # Past 2**31 elements.
        yield Shape("int8", inner, megabytes=3072)
        yield Shape("bfloat16", inner, megabytes=6144)
    if target in targets.TPUS:
        sharded = Shape("bfloat16", (32, 128), megabytes=2048)
        for manual in (False, True):
            yield sharded._replace(split="heads", manual=manual)
            yield sharded._replace(split="slots", manual=manual, batch=(8,))
        yield from (sharded._replace(split="rows", inner=inner) for inner in [(8, 128), (1024,)])


def faults(compiled, buffer, name, alone):
    text, memory = compiled.as_text(), compiled.memory_analysis()
    elements = math.prod(buffer.sharding.shard_shape(buffer.shape))
    size = elements * buffer.dtype.itemsize
    if memory.alias_size_in_bytes < size:
        yield "not aliased"
    if memory.temp_size_in_bytes > size / 4:
        yield f"{memory.temp_size_in_bytes >> 20} MiB of temporaries"
    # Inside a fusion that reads a few rows, a TPU writes a change of tiles as a nested copy.
    fusions = "".join(re.findall(r"(?m)^%fused_computation.*\n(?: .*\n)*", text))
    lazy = re.findall(r"calls=(%copy_fusion[.\d]*)", fusions)
    # A GPU computes the updates of a fused scatter only for the indices that are in range.
    lazy += re.findall(r"(?m)^(%fused_\S+) .*\n(?: .*\n)*  ROOT .* scatter\(", text)
    for computation in lazy:
        text = re.sub(rf"(?m)^{re.escape(computation)} .*\n(?: .*\n)*", "", text)
    results = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    whole = {op for shape, op in results if math.prod(map(int, shape.split(","))) >= elements}
    yield from (f"whole-buffer {op}" for op in sorted(whole - IN_PLACE))
    if {kernel for kernel, call in CALLS.items() if call in text} != {name} & CALLS.keys():
        yield "another kernel than the one reported"
    if alone and re.search(r" (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", text):
        yield "a collective"


def check(shape, sharding, implementation, mesh):
    """The implementation that `shape` gets, and what is wrong with its programs."""
    import jax
    import jax.numpy as jnp

    import stateops as so

    def abstract(dims, dtype, spec=None):
        placed = sharding if spec is None else jax.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(dims, dtype, sharding=placed)

    row_bytes = math.prod((*shape.batch, *shape.inner)) * jnp.dtype(shape.dtype).itemsize
    rows = (shape.megabytes << 20) // row_bytes // 32 * 32 + shape.extra_rows
    source_rows = min(shape.source_rows, rows // 32)
    buffer, source = (abstract((r, *shape.inner), shape.dtype) for r in (rows, source_rows))
    vector = abstract((shape.segments,), "int32")
    name = implementation or so.which_implementation(source, buffer, vector).name

    def forward(buffer, source, *vectors):
        return so.sequence_slice(source, buffer, *vectors, implementation=implementation)

    def backward(buffer, source, *vectors):
        return jax.vjp(lambda *xs: forward(*xs, *vectors), buffer, source)[1](buffer)

    # The sharding of the buffer, the source and the three vectors.
    every, whole = jax.P(("x", "y")), jax.P()
    specs = {
        "": [None] * 5,
        "rows": [every, *[whole] * 4],
        "heads": [jax.P(None, *every)] * 2 + [whole] * 3,
        "slots": [every] * 5,
    }[shape.split]
    pairs = zip((buffer, source, *[vector] * 3), specs, strict=True)
    args = [abstract(shape.batch + x.shape, x.dtype, spec) for x, spec in pairs]
    found = []
    for fun in [forward, backward][: 1 + jnp.issubdtype(shape.dtype, jnp.inexact)]:
        step = jax.vmap(fun) if shape.batch else fun
        if shape.manual:
            step = jax.shard_map(step, in_specs=tuple(specs), out_specs=specs[0])
        alone = shape.split != "rows" or fun is forward  # the source's gradient is a sum
        try:
            with (
                jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if shape.split else nullcontext()
            ):
                compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
            found += [f"{fun.__name__}: {f}" for f in faults(compiled, args[0], name, alone)]
        except Exception as error:
            found.append(f"{fun.__name__}: {type(error).__name__}: {str(error)[:300]}")
    return name, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*targets.TPUS, *targets.GPUS])
    parser.add_argument("--implementation", help="check this one instead of the default")
    parser.add_argument("--match", default="", help="only the lines that match this regex")
    options = parser.parse_args()
    passed = failed = 0
    with targets.compiling_for(options.target) as sharding:
        mesh = targets.tpu_mesh(options.target) if options.target in targets.TPUS else None
        warnings.simplefilter("error")
        for shape in grid(options.target):
            changed = {
                k: v for k, v in shape._asdict().items() if Shape._field_defaults.get(k, v) != v
            }
            label = f"{shape.dtype} {shape.inner} {changed or ''}"
            if re.search(options.match, label):
                name, found = check(shape, sharding, options.implementation, mesh)
                if options.implementation and any("can't use implementation" in x for x in found):
                    print(f"{label:57} {name:12}doesn't take it", flush=True)
                    continue
                if options.target in targets.TPUS and shape.dtype == "complex64":
                    # A TPU splits a complex array in two for any operation at all.
                    print(f"{label:57} {name:12}known limit: {'; '.join(found)}", flush=True)
                    continue
                print(f"{label:57} {name:12}{'; '.join(found) or 'in place'}", flush=True)
                passed, failed = passed + (not found), failed + bool(found)
    print(f"{passed} passed, {failed} failed")
    sys.exit(bool(failed) or not passed)


if __name__ == "__main__":
    main()

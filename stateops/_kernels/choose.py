"""Which implementation serves a ragged copy."""

import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from stateops import _bits, _compat
from stateops._arrays import nbytes
from stateops._kernels import scatter, slices
from stateops._kernels.case import Case
from stateops._kernels.segments import MAX_INDEX, Action, Kernel, Segments, never

# The Pallas kernels, with the platform of each. On a CPU they run in the interpreter.
PALLAS = {"mosaic_gpu": "cuda", "triton": "cuda", "mosaic_tpu": "tpu"}
IMPLEMENTATIONS = ("slices", "scatter", "callback", *PALLAS)

# The chips for which the TPU kernel's rule on layouts has been checked against the compiler.
_CHECKED_TPUS = ("TPU v5 lite", "TPU v5e", "TPU v6 lite", "TPU v6e")
# Converting this much takes less time than calling back into Python.
_CHEAP_TO_CONVERT_BYTES = 32 << 10


class Choice(NamedTuple):
    """An implementation of `sequence_slice`, and why a call gets it."""

    name: str
    reason: str


def choose(case: Case) -> Choice:
    """The first implementation in the platform's order that can serve `case`, and should."""
    order = {
        "cpu": ["callback", "slices"],
        "cuda": ["mosaic_gpu", "triton"],
        "tpu": ["mosaic_tpu", "slices"],
    }
    passed = []
    for name in [*order.get(case.target.platform, []), "scatter"]:
        why = _drawback(name, case) or obstacle(name, case)
        if why is None:
            break
        passed.append(f'Not "{name}": {why}.')
    return Choice(name, " ".join([f"The first that fits on {case.target.platform}.", *passed]))


def _drawback(name: str, case: Case) -> str | None:
    """Why an implementation isn't picked, though it may be asked for by name."""
    target, size = case.target, max(nbytes(case.source), nbytes(case.destination))
    if name in ("slices", "callback") and target.partitioned:
        return "it would gather arrays that are sharded on automatic mesh axes"
    if name == "callback" and not _cpu_converts(case.dtype):
        return f"XLA moves {case.dtype} as it is"
    if name == "callback" and size <= _CHEAP_TO_CONVERT_BYTES:
        return "the arrays are small enough to convert"
    if name in PALLAS and target.exported:
        return "an exported program may run on other hardware"
    if name == "mosaic_tpu" and target.kind not in _CHECKED_TPUS:
        return f"it hasn't been checked for {target.kind}"
    if name == "slices" and target.platform == "tpu" and _tpu_retiles(case):
        return "XLA would copy the buffer into another layout"
    if name == "mosaic_tpu" and len(case.inner) == 1 and case.source.size > case.destination.size:
        tile = 32 // case.dtype.itemsize
        if case.source.shape[case.axis] % tile:
            return f"it would copy the source, to pad it to a multiple of {tile} rows"
    return None


def obstacle(name: str, case: Case) -> str | None:
    """Why the implementation `name` can't serve `case`, if it can't."""
    target = case.target
    if name != "scatter" and case.rows > MAX_INDEX:
        return "the batch has 2**31 rows or more"
    if name in ("slices", "scatter"):
        return None
    if target.platform not in ("cpu", PALLAS.get(name)):
        return f"it doesn't run on {target.platform}"
    if target.partitioned:
        return "it would gather arrays that are sharded on automatic mesh axes"
    try:
        return _module(name).obstacle(case)
    except ImportError as error:
        return f"this jax can't import it ({error})"


def kernel_for(name: str | None, case: Case) -> Kernel:
    """The implementation `name`, or the one chosen for `None`, ready to trace."""
    name = name or choose(case).name
    why = obstacle(name, case)
    if name == "callback" and case.target.exported and not why:
        # No fallback here: every other way takes a pass over the buffer, so it must be asked for.
        why = 'a host callback can\'t be exported, as "slices" can'
    if name == "triton" and case.target.exported and case.target.platform == "cuda" and not why:
        why = "jax.export refuses Triton's custom call"
    if why:
        raise ValueError(
            f'sequence_slice can\'t use implementation="{name}": {why}. '
            'implementation="scatter" serves every input.'
        )
    on_cpu, kernel = case.target.platform == "cpu", _module(name).write
    if name == "slices":
        kernel = functools.partial(kernel, on_cpu=on_cpu)
    if name == "scatter" and case.target.partitioned:
        kernel = scatter.write_partitioned
    if name in PALLAS:
        add: Kernel = scatter.write
        if name == "mosaic_tpu" and not _tpu_retiles(case):  # a gather of very wide rows copies
            add = functools.partial(slices.write, on_cpu=False)
        kernel = functools.partial(_sum_by, add, functools.partial(kernel, interpret=on_cpu))
    if on_cpu and name != "callback" and _cpu_converts(case.dtype):
        kernel = functools.partial(_on_bits, kernel)
    if name != "scatter" or not case.target.partitioned:
        kernel = functools.partial(_zero_last, kernel)
    return kernel


def _module(name: str) -> ModuleType:
    # Imported on demand: Pallas is slow to import, and a later jax may lack one of its back ends.
    return importlib.import_module(f"stateops._kernels.{name}")


def _tpu_retiles(case: Case) -> bool:
    """Whether a TPU would carry the buffer through a loop of slices in other tiles."""
    *heads, width = case.inner or (1,)
    flat = width % 128 == 0 and heads[-1:] in ([], [1])  # the rows are the second minor axis
    return case.dtype == jnp.bool_ or (case.dtype.itemsize == 1 and flat)


def _cpu_converts(dtype: Any) -> bool:
    """Whether XLA's CPU back end converts a whole buffer of `dtype` to write one row."""
    if dtype == jnp.bfloat16:
        return not _compat.CPU_MOVES_BFLOAT16
    return dtype.name.startswith(("float8", "float4", "int4", "uint4"))


def _sum_by(
    add: Kernel,
    kernel: Kernel,
    source: Array,
    destination: Array,
    segments: Segments,
    action: Action,
) -> Array:
    """Leaves sums to XLA: blocks that add to one row would race."""
    return (add if action == "add" else kernel)(source, destination, segments, action)


def _zero_last(
    kernel: Kernel, source: Array, destination: Array, segments: Segments, action: Action
) -> Array:
    """Makes the lengths of the rows to zero depend on `source`."""
    if action == "zero":
        probe = source[(..., *(0,) * (source.ndim - segments.axis), None)]
        segments = segments._replace(n=jnp.where(never(probe), 0, segments.n))
    return kernel(source, destination, segments, action)


def _on_bits(
    kernel: Kernel, source: Array, destination: Array, segments: Segments, action: Action
) -> Array:
    """Makes `kernel` exact for a converted dtype, for the price of a pass over the arrays."""
    if action == "add":
        return kernel(source, destination, segments, action)
    bits = (_bits.view(x, _bits.carrier(x.dtype)) for x in (source, destination))
    return _bits.view(kernel(next(bits), next(bits), segments, action), destination.dtype)

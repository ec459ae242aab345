"""What differs between the supported versions of JAX. Tests take their expectations from here."""

import importlib.util

import jax
import pytest

# For each behaviour of JAX or XLA, the first version that has it and the first that doesn't.
TABLE = {
    "Pallas has Triton": (None, (0, 12, 2)),
    "Mosaic GPU has an interpreter": ((0, 11, 2), None),
    "Mosaic GPU knows Ampere": ((0, 11, 2), None),
    "a CPU compiles a loop of wide slices into one kernel": ((0, 12, 0), None),
    "float pins an array's buffer": ((0, 11, 0), (0, 12, 0)),
    "a CPU keeps an optimization barrier": ((0, 11, 2), None),
    "a CPU runs programs on float8_e5m3fnu": ((0, 12, 2), None),
    "a CPU copies a buffer to read a row before a write": (None, (0, 12, 2)),
    "a CPU copies a buffer to write to a reshaped view": (None, (0, 12, 2)),
}
# Traps that are faults only while a behaviour holds.
TRAP_NEEDS = dict.fromkeys(
    ["evicted row", "grad of scan"], "a CPU copies a buffer to read a row before a write"
)


def holds(behaviour):
    first, stop = TABLE[behaviour]
    version = jax.__version_info__[:3]
    return (first is None or version >= first) and (stop is None or version < stop)


def only_if(behaviour):
    return pytest.mark.skipif(not holds(behaviour), reason=f"only where {behaviour}")


def _nnx():
    try:
        return importlib.import_module("flax.nnx")
    except ImportError:
        return None


nnx = _nnx()
NO_NNX = "Flax can't import flax.nnx on this jax"
needs_nnx = pytest.mark.skipif(nnx is None, reason=NO_NNX)


def require_nnx():
    """`flax.nnx`, or else skips the test or the module."""
    return nnx or pytest.skip(NO_NNX, allow_module_level=True)

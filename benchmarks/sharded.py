"""The memory that each device needs to write a few rows into a buffer sharded on rows."""

import json
import subprocess
import sys
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from timing import Row

import stateops as so

_SHAPE, _ROWS, _AT = (65536, 256), 16, 32760  # the write crosses the edge of a shard


def _ours(buffer: Array, rows: Array, at: Array) -> Array:
    return so.sequence_slice(rows, buffer, _ROWS, 0, at)


def _plain(buffer: Array, rows: Array, at: Array) -> Array:
    return lax.dynamic_update_slice(buffer, rows, (at, 0))


def _peaks(devices: int) -> dict[str, float]:
    """What each contender holds on one device, as a share of the whole buffer."""
    expected, rows = np.zeros(_SHAPE, np.float32), np.ones((_ROWS, _SHAPE[1]), np.float32)
    expected[_AT : _AT + _ROWS] = rows
    peaks = {}
    for name, write, kind in [
        ("automatic", _ours, AxisType.Auto),
        ("explicit", _ours, AxisType.Explicit),
        ("dynamic_update_slice", _plain, AxisType.Auto),
    ]:
        mesh = jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices("cpu"))
        sharding = NamedSharding(mesh, PartitionSpec("x"))
        args = jax.device_put(np.zeros_like(expected), sharding), rows, _AT
        compiled = jax.jit(write, donate_argnums=0, out_shardings=sharding).lower(*args).compile()
        np.testing.assert_array_equal(compiled(*args), expected)
        memory = compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        held += memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks[name] = held / expected.nbytes
    return peaks


def memory() -> Iterator[Row]:
    # In a process of its own, since simulated devices must be asked for before JAX starts.
    for devices, peaks in json.loads(subprocess.check_output([sys.executable, __file__])):
        detail = f"dynamic_update_slice {peaks.pop('dynamic_update_slice'):.3f}"
        for axes, share in peaks.items():
            measure = f"memory per device / buffer, {devices} {axes}"
            yield Row(measure, share, round(1.05 / devices, 3), detail=detail)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(json.dumps([(devices, _peaks(devices)) for devices in (2, 4, 8)]))

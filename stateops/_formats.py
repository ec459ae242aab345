"""The names under which `pickle`, `jax.export` and Flax store our types.

They stay the same wherever the code moves. Orbax needs no registration.
"""

import functools
import json
import sys
from types import ModuleType
from typing import Any

import jax

from stateops._buffers.kv_cache import KVCache
from stateops._buffers.paged_cache import PagedKVCache
from stateops._buffers.quantized import Quantized
from stateops._buffers.ring import RingBuffer
from stateops._core import pickling
from stateops._dispatch.registry import Choice
from stateops._display.drawing import Drawing
from stateops._explain.findings import Leaf, Temporary
from stateops._explain.report import Report
from stateops._flax.serialization import register_with_flax
from stateops._ops.resources import Resources

_STATE_TYPES = (KVCache, PagedKVCache, Resources, RingBuffer)
# A result type that isn't exported is reached through the public name that returns it.
_PICKLE_PATHS: dict[str, type] = {
    **{cls.__name__: cls for cls in (*_STATE_TYPES, Report)},
    "KVCache.Quantized": Quantized,
    "Report.Leaf": Leaf,
    "Report.Temporary": Temporary,
    "draw_sequence_slice.Drawing": Drawing,
    "which_implementation.Choice": Choice,
}
# The modules that format 1 pickles name, and that no longer exist, with their parent packages.
_FORMAT_1_MODULES: dict[str, list[type]] = {
    "_audit": [],
    "_audit.findings": [Leaf, Temporary],
    "_audit.report": [Report],
    "_drawing": [Drawing],
    "_kernels": [],
    "_kernels.choose": [Choice],
    "_resources": [Resources],
}


def register_formats() -> None:
    """Registers every type. The package calls this once its public names are defined."""
    for cls in (*_STATE_TYPES, Quantized):
        register_with_flax(cls)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"stateops.{cls.__name__}",
            serialize_auxdata=lambda fields: json.dumps(fields).encode(),
            deserialize_auxdata=_static_fields,
        )
    new = vars(sys.modules["stateops"])["_new_instance"] = pickling.new_instance
    new.__module__, new.__qualname__ = "stateops", "_new_instance"
    for path, result in _PICKLE_PATHS.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, sys.modules["stateops"]), name, result)
        pickling.pickle_as(f"stateops:{path}", result)
    for name, classes in _FORMAT_1_MODULES.items():
        module = sys.modules[f"stateops.{name}"] = ModuleType(f"stateops.{name}")
        vars(module).update({cls.__name__: cls for cls in classes})


def _static_fields(text: bytes) -> tuple[Any, ...] | None:
    fields = json.loads(text)
    return None if fields is None else tuple(fields)

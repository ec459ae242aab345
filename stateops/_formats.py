"""The names under which `pickle`, `jax.export` and Flax store our types.

They stay the same wherever the code moves. Orbax needs no registration.
"""

import functools
import json
import sys
from types import ModuleType

import jax
import numpy as np

from stateops._buffers.kv_cache import KVCache, WindowedKVCache
from stateops._buffers.paged_cache import PagedKVCache, WindowedPagedKVCache
from stateops._buffers.quantized import Quantized
from stateops._buffers.ring import RingBuffer
from stateops._core import pickling
from stateops._dispatch.registry import Choice
from stateops._display.drawing import Drawing
from stateops._explain.findings import Leaf, Temporary
from stateops._explain.report import Report
from stateops._flax.serialization import State, register_with_flax
from stateops._ops.resources import Resources

_STATE_TYPES = (KVCache, PagedKVCache, Resources, RingBuffer)
_WINDOWED = (WindowedKVCache, WindowedPagedKVCache)
# A result type that isn't exported is reached through the public name that returns it.
_PICKLE_PATHS: dict[str, type] = {
    **{cls.__name__: cls for cls in (*_STATE_TYPES, Report)},
    "KVCache.Quantized": Quantized,
    "KVCache.Windowed": WindowedKVCache,
    "PagedKVCache.Windowed": WindowedPagedKVCache,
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
    _register_pytrees()
    _register_pickles()
    _stand_in_for_format_1_modules()


def _register_pytrees() -> None:
    for cls in (*_STATE_TYPES, Quantized, *_WINDOWED):
        register_with_flax(cls, _with_a_window if cls in _WINDOWED else None)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"stateops.{cls.__name__}",
            serialize_auxdata=lambda fields: json.dumps(fields).encode(),
            deserialize_auxdata=_static_fields,
        )


def _register_pickles() -> None:
    package = sys.modules["stateops"]
    # Every pickle names this function, so it too has a name that never moves.
    vars(package)["_new_instance"] = pickling.new_instance
    pickling.new_instance.__module__ = "stateops"
    pickling.new_instance.__qualname__ = "_new_instance"
    for path, cls in _PICKLE_PATHS.items():
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, package)
        setattr(owner, name, cls)
        pickling.pickle_as(f"stateops:{path}", cls)


def _stand_in_for_format_1_modules() -> None:
    for name, classes in _FORMAT_1_MODULES.items():
        module = ModuleType(f"stateops.{name}")
        for cls in classes:
            setattr(module, cls.__name__, cls)
        sys.modules[module.__name__] = module


def _with_a_window(target: KVCache | PagedKVCache, state: State) -> State:
    """Before format 3, a layer with a window made a cache without one. It has forgotten nothing."""
    if "forgotten" in state or "lengths" not in state:
        return state
    state = {**state, "forgotten": np.zeros_like(state["lengths"])}
    if not isinstance(target, PagedKVCache) or "table" not in state:
        return state
    state["table"] = _longer(state["table"], axis=-1, more=1)
    *layers, pages = np.shape(state["free"])
    more = target.pages - pages
    if more == target.slots:  # the default pool: a page for each entry
        new = np.broadcast_to(np.arange(pages, target.pages, dtype=np.int32), (*layers, more))
        state["free"] = np.concatenate([new, state["free"]], -1)
        state["free_count"] = state["free_count"] + np.int32(more)
        state["references"] = _longer(state["references"], -1, more)
        state["stored"] = jax.tree.map(lambda x: _longer(x, -4, more), state["stored"])
    return state


def _longer(x: np.ndarray, axis: int, more: int) -> np.ndarray:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, more
    return np.pad(x, widths)


def _static_fields(text: bytes) -> tuple[object, ...] | None:
    fields = json.loads(text)
    return None if fields is None else tuple(fields)

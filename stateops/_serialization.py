"""Teaching `flax.serialization` and `jax.export` our pytrees. Orbax and pickle need no help."""

import json
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from stateops._arrays import as_array, describe, is_key
from stateops._buffers.kv_cache import KVCache
from stateops._buffers.ring import RingBuffer
from stateops._placement import place, placement_of
from stateops._resources import Resources

_TYPES: tuple[type, ...] = (Resources, KVCache, RingBuffer)
_FLAX = "flax.serialization"

Path = tuple[str, ...]


def _to_state_dict(node: Any) -> dict[str, Any]:
    """The leaves of `node` in nested dicts, under the names that Orbax gives them."""
    state: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(node):
        *parents, name = _names(path)
        branch = state
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return state


def _from_state_dict(target: Any, state: Any) -> Any:
    """`state` in the form of `target`. Flax itself would accept any shape, dtype or extra leaf."""
    root = sys.modules[_FLAX].current_path()
    found = jax.tree.leaves_with_path(state, is_leaf=lambda x: not isinstance(x, Mapping))
    stored = {_names(path): value for path, value in found}
    tree: Any
    leaves, tree = jax.tree.flatten_with_path(target)
    wanted = {_names(path): leaf for path, leaf in leaves}

    def at(path: Path) -> str:
        return "/".join((root, *path))

    faults = [f"it lacks {at(path)}" for path in wanted if path not in stored]
    faults += [f"the target lacks {at(path)}" for path in stored if path not in wanted]
    if faults:
        raise ValueError(
            f"The checkpoint doesn't fit this {type(target).__name__}: {'; '.join(faults)}. "
            "Restore into a target with the leaves that were saved."
        )
    return tree.unflatten(_restored(at(path), leaf, stored[path]) for path, leaf in wanted.items())


def _restored(name: str, like: Any, value: Any) -> jax.Array:
    """A stored `value` as an array that has the type and placement of `like`."""
    data = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if (value.shape, value.dtype) != (data.shape, data.dtype):
        raise (ValueError if value.shape != data.shape else TypeError)(
            f"{name} is {describe(value)} in the checkpoint, but the target needs "
            f"{describe(data)}. Restore into a target like the one that was saved."
        )
    array = as_array(value, name)
    if is_key(like):
        array = jax.random.wrap_key_data(array, dtype=like.dtype)
    placement = placement_of(like)
    return place(array, placement) if placement.committed else array


def _names(path: KeyPath) -> Path:
    return tuple(keystr((key,), simple=True) for key in path)


def _register_with_flax(serialization: ModuleType) -> None:
    for cls in _TYPES:
        serialization.register_serialization_state(
            cls, _to_state_dict, _from_state_dict, override=True
        )


class _FlaxFinder:
    """Registers our types as soon as something else imports `flax.serialization`.

    Flax looks up exact types in a table and has no protocol that a class could implement, and
    importing it here would charge every user for it.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _FLAX:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader = _FlaxLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _FlaxLoader:
    """The usual loader, followed by our registration."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_with_flax(module)


def _static_fields(text: bytes) -> tuple[Any, ...] | None:
    fields = json.loads(text)
    return None if fields is None else tuple(fields)


for _type in _TYPES:
    jax.export.register_pytree_node_serialization(
        _type,
        serialized_name=f"stateops.{_type.__name__}",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=_static_fields,
    )

if _FLAX in sys.modules:
    _register_with_flax(sys.modules[_FLAX])
else:
    sys.meta_path.insert(0, _FlaxFinder())

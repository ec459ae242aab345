"""Getting a state ready to donate: strong, placed, and the only owner of its buffers."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef, keystr

from stateops._core.arrays import as_array, is_key
from stateops._core.ownership import addresses, live_arrays
from stateops._core.placement import Placement, named, place, placement_of


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """The structure and placement of a state. Equal ones are one object, so lookups are quick."""

    tree: PyTreeDef
    placements: tuple[Placement, ...]
    # None where a shape tells nothing: a PRNG key and its `key_data` are one buffer in two shapes.
    shapes: tuple[tuple[int, ...] | None, ...]

    def shares(self, leaves: list[Array], others: list[Any]) -> bool:
        """Whether one of `others` has a buffer of the state `leaves`. Only like shapes can."""
        groups = self._by_shape
        shapes = groups.keys() & [x.shape for x in others if isinstance(x, Array)]
        if not shapes and None not in groups:
            return False
        suspects = [leaves[i] for shape in {*shapes, None} for i in groups.get(shape, ())]
        taken = {address for x in live_arrays(others) for address in addresses(x)}
        if self._on_one_device and all(x.size for x in others if isinstance(x, Array)):
            return not taken.isdisjoint([x.unsafe_buffer_pointer() for x in suspects])
        return any(not taken.isdisjoint(addresses(x)) for x in suspects)

    @functools.cached_property
    def _by_shape(self) -> dict[Any, list[int]]:
        groups: dict[Any, list[int]] = {}
        for i, shape in enumerate(self.shapes):
            groups.setdefault(shape, []).append(i)
        return groups

    @functools.cached_property
    def _on_one_device(self) -> bool:
        return all(p.sharding and p.sharding.num_devices == 1 for p in self.placements)


_signatures: weakref.WeakValueDictionary[Any, Signature] = weakref.WeakValueDictionary()


def _signature_of(tree: PyTreeDef, leaves: list[Any], placements: list[Placement]) -> Signature:
    """The signature of a flattened state."""
    shapes = tuple(None if is_key(x) or x.dtype == np.uint32 else x.shape for x in leaves)
    key = tree, tuple(placements), shapes
    return _signatures.setdefault(key, Signature(*key))


def strong(state: Any, name: str = "state") -> Any:
    """`state` with strongly typed arrays in place of numbers, NumPy arrays and weak types."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(weak_type=False)
        if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
            return leaf
        return as_array(leaf, f"{name}{keystr(path)}")

    return jax.tree.map_with_path(convert, state)


def _asked_placements(state: Any, options: dict[str, Any]) -> dict[int, Placement]:
    """Where `in_shardings` or `out_shardings` want leaves, by index. A leaf can be in one place."""
    asked: dict[int, Placement] = {}
    for option in ("in_shardings", "out_shardings"):
        prefix = options.get(option)
        if isinstance(prefix, list | tuple):
            prefix = prefix[0]
        if prefix is None:
            continue
        prefix = jax.tree.map(_Spec, prefix, is_leaf=lambda x: x is None)
        specs = jax.tree.leaves(jax.tree.broadcast(prefix, state))
        for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
            placement = specs[i].placement(leaf, option)
            if placement is not None and asked.setdefault(i, placement) != placement:
                raise ValueError(
                    f"in_shardings and out_shardings differ for state{keystr(path)}, which keeps "
                    "its buffer and so its placement. Give just one of them for the state."
                )
    return asked


@dataclasses.dataclass(frozen=True)
class _Spec:
    """One entry of a shardings option, boxed so that `None` is a leaf."""

    value: Any

    def placement(self, leaf: Any, option: str) -> Placement | None:
        if isinstance(self.value, PartitionSpec):
            return Placement(named(self.value, leaf, option))
        if isinstance(self.value, Format):
            if not isinstance(layout := self.value.layout, Layout | None):
                raise ValueError(f"{option} must give the state concrete layouts; got {layout}.")
            return Placement(self.value.sharding, layout)
        return None if self.value is None else Placement(self.value)


def default_sharding(candidates: Iterable[Any]) -> Sharding | None:
    """Where unplaced leaves go: replicated on the first mesh, or device, among `candidates`."""
    device = None
    for x in candidates:
        if isinstance(x, Array | jax.ShapeDtypeStruct) and getattr(x, "committed", True):
            x = x.sharding
        mesh = x.mesh if isinstance(x, NamedSharding) else x
        if isinstance(mesh, Mesh) and not mesh.empty:
            return NamedSharding(mesh, PartitionSpec())
        if device is None and isinstance(x, Sharding) and not isinstance(x, NamedSharding):
            device = jax.sharding.make_single_device_sharding(min(x.device_set, key=str))
    return device


def _moved(leaf: Any, to: Placement) -> Any:
    """`leaf`, an array or a `ShapeDtypeStruct`, at `to`."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to.pin)
    return place(leaf, to)


def placed(
    state: Any, options: dict[str, Any], hints: Any, commit: bool
) -> tuple[list[Any], Signature]:
    """The leaves of a strong `state`, each where `options` ask or else where `hints` suggest.

    Where nothing suggests a place, `commit` ties a leaf to the device that it happens to be on.
    """
    leaves, tree = jax.tree.flatten(state)
    for i, to in _asked_placements(state, options).items():
        leaves[i] = _moved(leaves[i], to)
    placements = list(map(placement_of, leaves))
    if loose := [i for i, placement in enumerate(placements) if not placement.committed]:
        shared = default_sharding(
            jax.tree.leaves([jax.sharding.get_mesh(), leaves, options, hints])
        )
        for i in loose:
            if sharding := shared or (placements[i].sharding if commit else None):
                leaves[i] = _moved(leaves[i], Placement(sharding))
                placements[i] = placement_of(leaves[i])
    return leaves, _signature_of(tree, leaves, placements)

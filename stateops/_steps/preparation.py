"""Getting a state ready to donate: strongly typed, and placed on its devices."""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath, keystr

from stateops._core.arrays import LARGE_BYTES, as_array, is_key, nbytes
from stateops._core.ownership import addresses, live_arrays
from stateops._core.placement import Placement, named, on_cpu, place, placement_of
from stateops._core.types import PyTree

_SMALL_BYTES = 1 << 10


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """Where the leaves of a state are. Equal signatures are one object, so lookups are quick."""

    placements: tuple[Placement, ...]
    # None where a shape tells nothing: a PRNG key and its `key_data` are one buffer in two shapes.
    shapes: tuple[tuple[int, ...] | None, ...]
    # The large leaves in CPU memory, which a NumPy view can keep from being donated.
    viewable: tuple[int, ...]
    large: tuple[bool, ...]  # for each leaf, whether it has more than `_SMALL_BYTES`

    def by_size(self, leaves: list[Array]) -> tuple[list[Array], list[Array]]:
        """The small leaves and the large ones, without the first."""
        if not self._has_large:
            return leaves[1:], []
        rest, large = leaves[1:], self.large[1:]
        return list(itertools.compress(rest, map(operator.not_, large))), list(
            itertools.compress(rest, large)
        )

    @functools.cached_property
    def _has_large(self) -> bool:
        return any(self.large[1:])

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


def _signature_of(leaves: list[Any], placements: list[Placement]) -> Signature:
    shapes = tuple(None if is_key(x) or x.dtype == np.uint32 else x.shape for x in leaves)
    sizes = [size if isinstance(size := nbytes(x), int) else 0 for x in leaves]  # or symbolic
    viewable = (i for i, x in enumerate(leaves) if sizes[i] >= LARGE_BYTES and _is_viewable(x))
    key = tuple(placements), shapes, tuple(viewable), tuple(n > _SMALL_BYTES for n in sizes)
    return _signatures.setdefault(key, Signature(*key))


def _is_viewable(x: Any) -> bool:
    return isinstance(x, Array) and not is_key(x) and x.sharding.num_devices == 1 and on_cpu(x)


def strong_leaf(name: str, path: KeyPath, leaf: Any) -> Any:
    """A strongly typed array in place of a number, a NumPy array or a weakly typed array."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(weak_type=False)
    if isinstance(leaf, jax.Ref):
        raise TypeError(
            f"{name}{keystr(path)} is a jax.Ref, which is updated in place already and can't be "
            "donated. Pass it as another argument, or put its value, ref[...], in the state."
        )
    if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
        return leaf
    return as_array(leaf, f"{name}{keystr(path)}")


def asked_placements(name: str, state: PyTree, **options: Any) -> list[Placement | None]:
    """Where `in_shardings` or `out_shardings`, given for this state, want each of its leaves."""
    leaves = jax.tree.leaves_with_path(state)
    asked: list[Placement | None] = [None] * len(leaves)
    for option, prefix in options.items():
        if prefix is None:
            continue
        prefix = jax.tree.map(_Spec, prefix, is_leaf=lambda x: x is None)
        specs = jax.tree.leaves(jax.tree.broadcast(prefix, state))
        for i, (path, leaf) in enumerate(leaves):
            placement = specs[i].placement(leaf, option)
            if placement is not None and asked[i] not in (None, placement):
                raise ValueError(
                    f"in_shardings and out_shardings differ for {name}{keystr(path)}, which keeps "
                    "its buffer and so its placement. Give just one of them for the state."
                )
            asked[i] = placement or asked[i]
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
    leaves: list[Any], asked: list[Placement | None], hints: PyTree, commit: bool
) -> tuple[list[Any], Signature]:
    """The strongly typed `leaves`, each where it is `asked` to be or else where `hints` suggest.

    Where nothing suggests a place, `commit` ties a leaf to the device that it happens to be on.
    """
    leaves = [x if to is None else _moved(x, to) for x, to in zip(leaves, asked, strict=True)]
    placements = list(map(placement_of, leaves))
    if loose := [i for i, placement in enumerate(placements) if not placement.committed]:
        shared = default_sharding(jax.tree.leaves([jax.sharding.get_mesh(), leaves, hints]))
        for i in loose:
            if sharding := shared or (placements[i].sharding if commit else None):
                leaves[i] = _moved(leaves[i], Placement(sharding))
                placements[i] = placement_of(leaves[i])
    return leaves, _signature_of(leaves, placements)

"""Getting a state ready to donate: strongly typed, and placed on its devices."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, as_array, is_key, nbytes
from stateops._core.ownership import addresses, live_arrays
from stateops._core.placement import Placement, named, on_cpu, place, placement_of
from stateops._core.tracing import concrete_mesh
from stateops._core.types import PyTree

_SMALL_BYTES = 1 << 10

Keys = tuple[tuple[int, DTypeLike], ...]  # the position and the dtype of each key among some arrays


def keys_among(arrays: Sequence[Array]) -> Keys:
    """Which of `arrays` are PRNG keys."""
    return tuple((i, x.dtype) for i, x in enumerate(arrays) if is_key(x))


class Signature:
    """Where the leaves of a state are. Equal signatures are one object, so lookups are quick.

    Attributes:
        placements: That of each leaf.
        data_placements: The same, but for a PRNG key that of its data.
        keys: Which leaves are PRNG keys.
        nbytes: The size of them all.
        viewable: The large leaves in CPU memory, which a NumPy view can keep from being donated.
        small, large: For each leaf, whether it is of that size. The first one counts as neither.
        watched: For each leaf, whether it isn't among the small ones.
    """

    def __init__(self, leaves: list[Any], placements: list[Placement]) -> None:
        self.placements, self.keys = placements, keys_among(leaves)
        data = list(map(_data, leaves))
        self.data_placements = list(map(placement_of, data)) if self.keys else placements
        sizes = [size if isinstance(size := nbytes(x), int) else 0 for x in leaves]  # or symbolic
        self.nbytes = sum(sizes)
        self.viewable = [
            i for i, x in enumerate(leaves) if sizes[i] >= LARGE_BYTES and _is_viewable(x)
        ]
        self.small = [i > 0 and size <= _SMALL_BYTES for i, size in enumerate(sizes)]
        self.large = [i > 0 and size > _SMALL_BYTES for i, size in enumerate(sizes)]
        self.watched, self.has_large = [not x for x in self.small], any(self.large)
        self._by_shape: dict[tuple[int, ...], list[int]] = {}
        for i, x in enumerate(data):
            self._by_shape.setdefault(x.shape, []).append(i)
        # The shape of a key lacks the last axis of its data.
        words = (x for x in data if not is_key(x) and x.dtype == "uint32")
        self._shapes = {*self._by_shape, *(x.shape[:-1] for x in words)}
        self._on_one_device = all(p.sharding and p.sharding.num_devices == 1 for p in placements)

    def shares(self, leaves: list[Array], others: list[object]) -> bool:
        """Whether one of `others` has a buffer of the state `leaves`. Only like shapes can."""
        for x in others:
            shape = getattr(x, "shape", None)  # a mesh has one too, which can't be hashed
            if type(shape) is tuple and shape in self._shapes:
                break
        else:
            return False
        groups = self._by_shape
        arrays = [_data(x) for x in others if isinstance(x, Array)]
        alike = live_arrays([x for x in arrays if x.shape in groups])
        if not alike:
            return False
        suspects = [leaves[i] for shape in {x.shape for x in alike} for i in groups[shape]]
        taken = {address for x in alike for address in addresses(x)}
        if self._on_one_device and all(x.size for x in alike):
            return not taken.isdisjoint([x.unsafe_buffer_pointer() for x in suspects])
        return any(not taken.isdisjoint(addresses(x)) for x in suspects)


_signatures: weakref.WeakValueDictionary[object, Signature] = weakref.WeakValueDictionary()


def _signature_of(leaves: list[Any], placements: list[Placement]) -> Signature:
    types = tuple((type(x), x.shape, x.dtype) for x in leaves)
    key = tuple(placements), types
    return _signatures.get(key) or _signatures.setdefault(key, Signature(leaves, placements))


def _data(x: Array) -> Array:
    """The array that has the buffer of `x`: a key and its data are one buffer in two shapes."""
    return compat.key_data(x) if compat.is_concrete_key(x) else x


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
        shared = default_sharding(jax.tree.leaves([concrete_mesh(), leaves, hints]))
        for i in loose:
            if sharding := shared or (placements[i].sharding if commit else None):
                leaves[i] = _moved(leaves[i], Placement(sharding))
                placements[i] = placement_of(leaves[i])
    return leaves, _signature_of(leaves, placements)

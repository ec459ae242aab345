"""Where the leaves of a prepared state are, and what each call needs to know of them."""

import weakref
from collections.abc import Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.typing import DTypeLike

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, is_key, nbytes
from stateops._core.ownership import addresses, live_arrays
from stateops._core.placement import Placement, on_cpu, placement_of

# The ledger keeps a leaf of up to this size alive, which is quicker than a weak reference to it.
_SMALL_BYTES = 1 << 10

Leaf = Array | jax.ShapeDtypeStruct  # of a prepared state, which is abstract only in a trace

SomeLeaf = TypeVar("SomeLeaf", bound=Leaf)
Keys = tuple[tuple[int, DTypeLike], ...]  # the position and the dtype of each key among some arrays


def keys_among(arrays: Sequence[Leaf]) -> Keys:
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

    def __init__(self, leaves: Sequence[Leaf], placements: list[Placement]) -> None:
        self.placements = placements
        self.keys = keys_among(leaves)
        data = list(map(_data, leaves))
        self.data_placements = placements
        if self.keys:
            self.data_placements = list(map(placement_of, data))
        sizes = list(map(_known_size, leaves))
        self.nbytes = sum(sizes)
        self.viewable = [
            i for i, x in enumerate(leaves) if sizes[i] >= LARGE_BYTES and _is_viewable(x)
        ]
        self.small = [i > 0 and size <= _SMALL_BYTES for i, size in enumerate(sizes)]
        self.large = [i > 0 and size > _SMALL_BYTES for i, size in enumerate(sizes)]
        self.watched = [not is_small for is_small in self.small]
        self.has_large = any(self.large)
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


def signature_of(leaves: Sequence[Leaf], placements: list[Placement]) -> Signature:
    """The one signature of all states with these types and placements."""
    types = tuple((type(x), x.shape, x.dtype) for x in leaves)
    key = tuple(placements), types
    return _signatures.get(key) or _signatures.setdefault(key, Signature(leaves, placements))


def _data(x: SomeLeaf) -> SomeLeaf | Array:
    """The array that has the buffer of `x`: a key and its data are one buffer in two shapes."""
    return compat.key_data(x) if compat.is_concrete_key(x) else x


def _known_size(x: Leaf) -> int:
    size = nbytes(x)
    if not isinstance(size, int):  # it is symbolic
        return 0
    return size


def _is_viewable(x: Leaf) -> bool:
    return isinstance(x, Array) and not is_key(x) and x.sharding.num_devices == 1 and on_cpu(x)

"""Getting a state ready to donate: strongly typed, and placed on its devices."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath, keystr

from stateops._core.arrays import as_array
from stateops._core.placement import Placement, place, placement_of
from stateops._core.tracing import concrete_mesh
from stateops._core.types import ArrayInput, ArraySpec, PyTree
from stateops._steps.signature import Leaf, Signature, signature_of


def strong_leaf(name: str, path: KeyPath, leaf: ArraySpec | jax.Ref) -> Leaf:
    """As `strong_array`, but an abstract leaf stays abstract."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(weak_type=False)
    return strong_array(name, path, leaf)


def strong_array(name: str, path: KeyPath, leaf: ArrayInput | jax.Ref) -> Array:
    """A strongly typed array in place of a number, a NumPy array or a weakly typed array."""
    if isinstance(leaf, jax.Ref):
        raise TypeError(
            f"{name}{keystr(path)} is a jax.Ref, which is updated in place already and can't be "
            "donated. Pass it as another argument, or put its value, ref[...], in the state."
        )
    if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
        return leaf
    return as_array(leaf, f"{name}{keystr(path)}")


def default_sharding(candidates: Iterable[object]) -> Sharding | None:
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


def _moved(leaf: Leaf, to: Placement) -> Leaf:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to.pin)
    return place(leaf, to)


def placed(
    leaves: list[Leaf], asked: list[Placement | None], hints: PyTree, commit: bool
) -> tuple[list[Any], Signature]:
    """The strongly typed `leaves`, each where it is `asked` to be or else where `hints` suggest.

    Where nothing suggests a place, `commit` ties a leaf to the device that it happens to be on.
    """
    leaves = [x if to is None else _moved(x, to) for x, to in zip(leaves, asked, strict=True)]
    placements = list(map(placement_of, leaves))
    loose = [i for i, placement in enumerate(placements) if not placement.committed]
    if loose:
        suggested = default_sharding(jax.tree.leaves([concrete_mesh(), leaves, hints]))
        for i in loose:
            sharding = suggested
            if sharding is None and commit:
                sharding = placements[i].sharding
            if sharding is not None:
                leaves[i] = _moved(leaves[i], Placement(sharding))
                placements[i] = placement_of(leaves[i])
    return leaves, signature_of(leaves, placements)

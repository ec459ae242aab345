"""Copying a state into and out of a `Store`."""

from collections.abc import Container
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import KeyPath, keystr

from stateops._core.arrays import require_alive
from stateops._core.ownership import fresh
from stateops._core.placement import Placement, place, placement_of
from stateops._core.types import PyTree
from stateops._steps import preparation
from stateops._steps.account import boxes


def private_copy(state: PyTree, name: str, keep: Container[int] = ()) -> PyTree:
    """A strongly typed copy of `state`. The arrays whose ids are in `keep` aren't copied."""
    if boxes.is_lone_static(state):
        raise TypeError(
            f"{name} must be a pytree of arrays; got a {type(state).__name__}. Load a checkpoint "
            "first, and register a class of your own with jax.tree_util.register_dataclass."
        )

    def copy(path: KeyPath, leaf: Array) -> Array:
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name}{keystr(path)} is abstract, and a Store needs real arrays.")
        require_alive(leaf, f"{name}{keystr(path)}")
        if id(leaf) in keep:
            return leaf
        return fresh(preparation.strong_array(name, path, leaf))

    return jax.block_until_ready(boxes.map_arrays(copy, state, name))


def placed_like(state: PyTree, old: PyTree) -> PyTree:
    """`state`, with each leaf that has no device of its own where the one in `old` is."""
    before = dict(jax.tree.leaves_with_path(old))

    def leaf(path: KeyPath, x: Array) -> Array:
        replaced = before.get(path)
        if x.committed or x is replaced or getattr(replaced, "shape", None) != x.shape:
            return x
        return place(x, placement_of(before[path]))

    return boxes.map_arrays(leaf, state, "state")


class Snapshot(NamedTuple):
    """An automatic snapshot: a copy of a state, and where its arrays came from."""

    state: PyTree
    placements: list[Placement]

    @classmethod
    def of(cls, state: PyTree, on_host: bool) -> "Snapshot":
        """Starts to copy `state`."""
        placements: list[Placement] = []

        def keep(_: KeyPath, x: Array) -> Array:
            placements.append(placement_of(x))
            return _to_host(x) if on_host else fresh(x)

        return cls(boxes.map_arrays(keep, state, "state"), placements)

    def restored(self) -> PyTree:
        """A new copy, placed as the original was."""
        at = iter(self.placements)
        return boxes.map_arrays(lambda _, x: fresh(place(x, next(at))), self.state, "state")


def _to_host(x: Array) -> Array:
    """A copy of `x` in host memory, sharded as `x` is: each process keeps its own part."""
    host = place(x, Placement(x.sharding.with_memory_kind("pinned_host")))
    if host.sharding == x.sharding:  # it was there already, so nothing has been copied
        return fresh(host)
    return host

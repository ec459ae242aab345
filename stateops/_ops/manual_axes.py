"""Calling a Mosaic TPU kernel on a mesh that has automatic axes of size 1."""

from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import PartitionSpec


def with_every_axis_manual(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`kernel`, with the mesh axes made manual that the enclosing `shard_map` leaves out.

    Mosaic TPU refuses a mesh that is partly manual, even if the other axes split nothing.
    """
    mesh = jax.sharding.get_abstract_mesh()
    remaining = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not mesh.manual_axes or not remaining:
        return kernel
    whole = PartitionSpec()
    return jax.shard_map(
        kernel, in_specs=whole, out_specs=whole, axis_names=remaining, check_vma=False
    )

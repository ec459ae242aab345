"""Two ways to check indices while a program runs: under `checkify`, and by raising on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from stateops import _compat
from stateops._primitives import define_eager, lower_plain
from stateops._tracing import mesh_of

_UNEXPORTABLE = (
    'sequence_slice can\'t be exported with mode="raise", which needs a host callback. '
    'Use mode=None or mode="drop".'
)


def report(check: Callable[..., None], *indices: Array) -> Sequence[Array]:
    """Returns the integer arrays `indices`. Under `checkify`, also runs `check(*indices)`.

    Use the result, or JAX may drop the check as dead code.
    """
    return _report_p.bind(*indices, check=check)


def insist(check: Callable[..., None], *indices: Array) -> Array:
    """Returns False, once `check(*indices)` has passed on the host, with NumPy vectors.

    Every device checks all the vectors: if only some raised, the rest would wait for them forever.
    """
    return _insist_p.bind(*indices, check=check)


def _checked(*indices: Array, check: Callable[..., None]) -> Sequence[Array]:
    check(*indices)
    return indices


def _batch_report(indices: Sequence[Array], axes: Any, *, check: Callable[..., None]) -> Any:
    return report(jax.vmap(check, in_axes=tuple(axes)), *indices), axes


def _batch_insist(indices: Sequence[Array], axes: Any, *, check: Callable[..., None]) -> Any:
    pairs = zip(indices, axes, strict=True)
    return insist(check, *(x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs)), None


def _lower_insist(ctx: Any, *operands: Any, check: Callable[..., None]) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(_UNEXPORTABLE)
    mesh = mesh_of(*ctx.avals_in)
    if mesh.empty:
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        mesh = AbstractMesh((devices,), ("devices",))

    def on_host(*indices: Array) -> np.ndarray:
        vectors = np.broadcast_arrays(*indices)
        for element in np.ndindex(vectors[0].shape[:-1]):
            check(*(x[element] for x in vectors))
        return np.array(False)

    def on_device(*indices: Array) -> list[Array]:
        if mesh.manual_axes:
            indices = lax.all_gather(indices, mesh.manual_axes)
        return [jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), *indices)]

    def everywhere(*indices: Array) -> list[Array]:
        axes, whole = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes), PartitionSpec()
        if mesh.size == 1 or not axes:
            return on_device(*indices)
        return jax.shard_map(
            on_device, in_specs=whole, out_specs=whole, axis_names=axes, check_vma=False
        )(*indices)

    return lower_plain(everywhere, mesh, ctx, *operands)


_report_p = Primitive("stateops_report")
_report_p.multiple_results = True
_report_p.def_impl(lambda *indices, check: indices)
_report_p.def_abstract_eval(lambda *indices, check: indices)
mlir.register_lowering(_report_p, lambda ctx, *indices, check: indices)
batching.primitive_batchers[_report_p] = _batch_report
_compat.def_checkify(_report_p, _checked)

_insist_p = Primitive("stateops_insist")
define_eager(_insist_p)
_insist_p.def_abstract_eval(lambda *indices, check: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_insist_p, _lower_insist, cacheable=False)
batching.primitive_batchers[_insist_p] = _batch_insist

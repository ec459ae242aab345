"""Checking index values: at once if they are known, and while the program runs if they are traced.

A `Rule` is written once, for NumPy and `jax.numpy` alike, and serves all three kinds of check.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from stateops._core import compat
from stateops._core.primitives import BatchAxes, batch_in_front, define_eager, lower_plain
from stateops._core.tracing import mesh_of

# Index values: a NumPy array if they are known, and a JAX array if they aren't. Which it is
# follows from the values, so a union would have to be narrowed at every use.
Indices = Any

_UNEXPORTABLE = (
    'sequence_slice can\'t be exported with mode="raise", which needs a host callback. '
    'Use mode=None or mode="drop".'
)


class Violation(NamedTuple):
    """The elements that break a rule, and the error message for the first of them."""

    where: Indices  # booleans
    message: str  # its fields are `i`, the flat index of that element, and the `details`
    details: dict[str, Indices]  # each shaped like `where`


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on index arrays. It is hashable, so equal rules share a compilation.

    Attributes:
        violations: Called as `violations(xp, *limits, *arrays)`, where `xp` is NumPy or its twin.
        limits: Static arguments, such as the size of an axis.
    """

    violations: Callable[..., Iterable[Violation]]
    limits: tuple[Hashable, ...] = ()

    def __call__(self, *arrays: Indices) -> None:
        """Raises `IndexError` for NumPy arrays, and calls `checkify.check` for traced ones."""
        known = are_known(*arrays)
        xp = np if known else jnp
        for where, message, details in self.violations(xp, *self.limits, *arrays):
            if not np.size(where):
                continue
            if known and not np.any(where):
                continue
            i = where.argmax()
            fields = {"i": i} | {name: x.reshape(-1)[i] for name, x in details.items()}
            if known:
                raise IndexError(message.format(**fields))
            checkify.check(~where.any(), message, **fields)


def are_known(*arrays: Indices) -> bool:
    """Whether all of `arrays` are in NumPy."""
    return all(isinstance(x, np.ndarray | np.generic) for x in arrays)


def check(rule: Rule, *arrays: Indices) -> Sequence[Indices]:
    """Returns `arrays`. Known ones that break `rule` raise, and `checkify` reports traced ones."""
    if not are_known(*arrays):
        return check_under_checkify(rule, *arrays)
    rule(*arrays)
    return arrays


def check_under_checkify(rule: Callable[..., None], *arrays: Array) -> Sequence[Array]:
    """Returns `arrays`, and checks them only if the caller uses `checkify`.

    Use the result, or JAX may remove the check as dead code.
    """
    return _checkify_p.bind(*arrays, rule=rule)


@dataclasses.dataclass
class HostFailures:
    """Collects what the host checks of one program find, so that it can run to its end."""

    possible: bool = False  # whether the program has such a check
    messages: list[str] = dataclasses.field(default_factory=list)


# Set while a program is lowered by a caller that will wait for it, and raise afterwards.
collecting: contextvars.ContextVar[HostFailures | None] = contextvars.ContextVar(
    "collecting", default=None
)


def check_on_host(rule: Rule, *vectors: Array) -> Array:
    """Whether `vectors` are bad, by a host callback. Unless `collecting` is set, it then raises.

    Every device checks all the vectors: if only some raised, the rest would wait for them forever.
    """
    return _host_p.bind(*vectors, rule=rule)


def _run_rule(*arrays: Array, rule: Callable[..., None]) -> Sequence[Array]:
    rule(*arrays)
    return arrays


def _batch_checkify(
    arrays: Sequence[Array], axes: BatchAxes, *, rule: Callable[..., None]
) -> tuple[Sequence[Array], BatchAxes]:
    return check_under_checkify(jax.vmap(rule, in_axes=tuple(axes)), *arrays), axes


def _batch_host(vectors: Sequence[Array], axes: BatchAxes, *, rule: Rule) -> tuple[Array, None]:
    batched = [batch_in_front(x, axis) for x, axis in zip(vectors, axes, strict=True)]
    return check_on_host(rule, *batched), None


def _lower_host(
    ctx: mlir.LoweringRuleContext, *operands: mlir.Value, rule: Rule
) -> Sequence[mlir.Value]:
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(_UNEXPORTABLE)
    mesh = mesh_of(*ctx.avals_in)
    if mesh.empty:
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        mesh = AbstractMesh((devices,), ("devices",))

    failures = collecting.get()
    if failures is not None:
        failures.possible = True

    def on_host(*indices: Array) -> np.ndarray:
        vectors = np.broadcast_arrays(*indices)
        try:
            for element in np.ndindex(vectors[0].shape[:-1]):
                rule(*(x[element] for x in vectors))
        except IndexError as error:
            if failures is None:
                raise
            failures.messages.append(str(error))
            return np.array(True)
        return np.array(False)

    def on_device(*indices: Array) -> list[Array]:
        if mesh.manual_axes:
            indices = lax.all_gather(indices, mesh.manual_axes)
        return [jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), *indices)]

    def everywhere(*indices: Array) -> list[Array]:
        axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
        if mesh.size == 1 or not axes:
            return on_device(*indices)
        whole = PartitionSpec()
        return jax.shard_map(
            on_device, in_specs=whole, out_specs=whole, axis_names=axes, check_vma=False
        )(*indices)

    return lower_plain(everywhere, mesh, ctx, *operands)


_checkify_p = Primitive("stateops_check")
_checkify_p.multiple_results = True
_checkify_p.def_impl(lambda *arrays, rule: arrays)
_checkify_p.def_abstract_eval(lambda *arrays, rule: arrays)
mlir.register_lowering(_checkify_p, lambda ctx, *arrays, rule: arrays)
compat.def_batching(_checkify_p, _batch_checkify)
compat.def_checkify(_checkify_p, _run_rule)

_host_p = Primitive("stateops_check_on_host")
define_eager(_host_p)
_host_p.def_abstract_eval(lambda *vectors, rule: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_host_p, _lower_host, cacheable=False)
compat.def_batching(_host_p, _batch_host)

"""Checks that cost nothing unless the program runs under `checkify`, or is exported."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from stateops import _compat


def report(check: Callable[..., None], *indices: Array) -> Sequence[Array]:
    """Returns the integer arrays `indices`. Under `checkify`, also runs `check(*indices)`.

    Use the result, or JAX may drop the check as dead code.
    """
    return _report_p.bind(*indices, check=check)


def refuse_export(index: Array, message: str) -> Array:
    """Returns the integer array `index`. Exporting a program that uses it raises `message`."""
    return _refuse_export_p.bind(index, message=message)


def _lower_refusal(ctx: Any, index: Any, *, message: str) -> list[Any]:
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(message)
    return [index]


def _checked(*indices: Array, check: Callable[..., None]) -> Sequence[Array]:
    check(*indices)
    return indices


def _batch(indices: Sequence[Array], axes: Any, *, check: Callable[..., None]) -> Any:
    return report(jax.vmap(check, in_axes=tuple(axes)), *indices), axes


_report_p = Primitive("stateops_report")
_report_p.multiple_results = True
_report_p.def_impl(lambda *indices, check: indices)
_report_p.def_abstract_eval(lambda *indices, check: indices)
mlir.register_lowering(_report_p, lambda ctx, *indices, check: indices)
batching.primitive_batchers[_report_p] = _batch
_compat.def_checkify(_report_p, _checked)

_refuse_export_p = Primitive("stateops_refuse_export")
_refuse_export_p.def_impl(lambda index, message: index)
_refuse_export_p.def_abstract_eval(lambda index, message: index)
mlir.register_lowering(_refuse_export_p, _lower_refusal)
batching.defvectorized(_refuse_export_p)

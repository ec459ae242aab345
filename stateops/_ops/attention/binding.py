"""What the primitives of attention share. Each takes the leaves of `Operands`, and then its own."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from stateops._core.primitives import (
    AxisData,
    BatchAxes,
    batch_in_front,
    define_eager,
    define_lowering,
    lower_plain,
    with_result_shardings,
)
from stateops._core.tracing import broadcasting, mesh_of
from stateops._dispatch.target import lowering_target
from stateops._ops.attention.case import Backend, Case, Operands, Options


def split(tree: PyTreeDef, arrays: Sequence[object]) -> tuple[Operands, Sequence]:
    """The `Operands` among the arguments of a primitive, and the rest."""
    return tree.unflatten(arrays[: tree.num_leaves]), arrays[tree.num_leaves :]


def define(
    name: str,
    types: Callable[[Operands, Options, tuple[str, ...]], list[ShapedArray]],
    choose: Callable[[Case], Backend],
    run: Callable[..., Sequence[Array]],
) -> Primitive:
    """A primitive with the parameters `tree`, `options` and `wanted`, and a list of results.

    Args:
        name: Its name.
        types: The types of its results, given `Operands` of types and the last two parameters.
        choose: Its back end. That is chosen while lowering, where the target is known.
        run: Computes the results from the back end, the `Case`, the `Operands` and the rest.
    """
    primitive = Primitive(f"stateops_{name}")
    primitive.multiple_results = True

    def abstract(
        *avals: ShapedArray, tree: PyTreeDef, options: Options, wanted: tuple[str, ...]
    ) -> list[ShapedArray]:
        return types(split(tree, avals)[0], options, wanted)

    def batch(
        axis_data: AxisData,
        arrays: Sequence[Array],
        axes: BatchAxes,
        **params: object,
    ) -> tuple[list[Array], BatchAxes]:
        if all(axis is None for axis in axes):
            results = primitive.bind(*arrays, **params)
            return results, [None] * len(results)
        q = batching.bdim_at_front(arrays[0], axes[0], axis_data.size, axis_data.explicit_mesh_axis)
        rest = [batch_in_front(x, axis) for x, axis in zip(arrays[1:], axes[1:], strict=True)]
        results = primitive.bind(q, *rest, **params)
        return results, [0] * len(results)

    def lower(
        platform: str,
        ctx: mlir.LoweringRuleContext,
        *operands: object,
        tree: PyTreeDef,
        options: Options,
        wanted: tuple[str, ...],
    ) -> Sequence[object]:
        case = Case(lowering_target(platform, ctx), split(tree, ctx.avals_in)[0], options, wanted)
        backend, mesh = choose(case), mesh_of(*ctx.avals_in)

        @broadcasting()
        def plain(*arrays: Array) -> list[Array]:
            x, rest = split(tree, arrays)
            return with_result_shardings(list(run(backend, case, x, *rest)), mesh, ctx)

        with jax.enable_x64(case.types.sum_dtype == np.float64):
            return lower_plain(plain, mesh, backend.lowering_context(ctx), *operands)

    define_eager(primitive)
    primitive.def_abstract_eval(abstract)
    batching.fancy_primitive_batchers[primitive] = batch
    define_lowering(primitive, lower)
    return primitive


def by_query(x: Operands, width: int, dtype: DTypeLike) -> ShapedArray:
    """The type of a result that has a row for each query."""
    return x.q.update(shape=(*x.q.shape[:-1], width), dtype=np.dtype(dtype), weak_type=False)

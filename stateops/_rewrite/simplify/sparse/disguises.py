"""Two things that hide a sparse gradient from the other rules: `jax.checkpoint`, and `ravel`.

A recomputed backward pass is inlined behind the barrier that JAX would give it. A table that it
only looks up stays out of the barrier, since its indices already keep XLA from sharing the lookup.

A flattened value that is only reduced, as for a norm, is reduced in its own shape. That changes
only the order of a sum, so it isn't done for narrow floats.
"""

import jax.numpy as jnp
from jax import Array, lax

from stateops._rewrite.ir.axes import REDUCTIONS
from stateops._rewrite.ir.from_jaxpr import emit_all, inline
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.reads import READS
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.to_jaxpr import to_jaxpr
from stateops._rewrite.ir.values import (
    ELEMENTWISE,
    apply,
    is_narrow_float,
    unbroadcast,
    views,
)
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.sparse.background import Backgrounds
from stateops._rewrite.simplify.sparse.rows import reduce_like

_MOST_NODES = 16


@rule(["remat2"], Stage.SIMPLIFY, done=None)
def inline_checkpoint(result: Value, context: Context) -> Rewrite | None:
    """Matches a recomputed backward pass that returns a sparse gradient."""
    node = result.node
    if node is None or node.has_effects or not is_large(result):
        return None
    (body,) = node.bodies
    if not _is_sparse_constant(body.output.operands[node.results.index(result)]):
        return None
    held = [i for i, x in enumerate(body.inputs) if x.users and not _is_only_looked_up(x)]

    def inlined() -> None:
        args = list(node.operands)
        fenced = emit_all(node, lambda: lax.optimization_barrier([args[i].load() for i in held]))
        for i, value in zip(held, fenced, strict=True):
            args[i] = value
        for old, new in zip(node.results, inline(to_jaxpr(body), args, node.graph), strict=True):
            node.graph.replace(old, new)

    return Rewrite(result, inlined)


def _is_sparse_constant(value: Value) -> bool:
    found = Backgrounds().of(value)
    return bool(found.patches) and found.constant is not None


def _is_only_looked_up(value: Value) -> bool:
    return all(
        _is_only_looked_up(user.results[0])
        if user.name == "convert_element_type"
        else user.name in READS and user.positions(value) == [0]
        for user in value.users
    )


@rule(["reshape", "dot_general"], Stage.SIMPLIFY, done=None)
def reduce_unflattened(value: Value, context: Context) -> Rewrite | None:
    """Matches a sparse value that is flattened only to be reduced, or multiplied with itself."""
    node = value.node
    if node is None or not is_large(source := node.operands[0]):
        return None
    if node.name == "dot_general":
        starts = [source]
        nodes = [node] if _is_inner_product(node, {source}) else []
    else:
        starts = [x for x in views(source)[1:] if x.shape == value.shape]
        nodes = _reducing_nodes(starts) if value in starts else []
    if not nodes or any(is_narrow_float(x.operands[0].dtype) for x in nodes if _is_total(x)):
        return None
    if not _is_sparse_constant(source):
        return None
    totals = [x.results[0] for x in nodes if _is_total(x)]

    def reduced() -> list[Array]:
        arrays = dict.fromkeys(starts, source.load())
        for later in nodes:
            operands = [arrays[x] if x in arrays else _scalar(x) for x in later.operands]
            arrays[later.results[0]] = _in_own_shape(later, operands)
        return [arrays[x] for x in totals]

    def replace() -> None:
        for old, new in zip(totals, emit_all(nodes[-1], reduced), strict=True):
            value.graph.replace(old, new)

    return Rewrite(source, replace)


def _reducing_nodes(flats: list[Value]) -> list[Node]:
    """All that is computed from `flats`, in order, if it is elementwise and ends in totals."""
    values = list(flats)
    nodes: set[Node] = set()
    for value in values:
        for user in value.users.keys() - nodes:
            nodes.add(user)
            if user.name in ELEMENTWISE:
                values.append(user.results[0])
        if len(nodes) > _MOST_NODES:
            return []
    reached = set(values)
    for node in nodes:
        if node.name in ELEMENTWISE:
            fits = all(x in reached or unbroadcast(x)[0].size == 1 for x in node.operands)
            fits = fits and node.results[0].shape == flats[0].shape
        elif node.name in REDUCTIONS:
            fits = _is_total(node)
        else:
            fits = _is_inner_product(node, reached)
        if not fits:
            return []
    return sorted(nodes, key=lambda x: x.position)


def _is_total(node: Node) -> bool:
    return not node.results[0].shape


def _is_inner_product(node: Node, allowed: set[Value]) -> bool:
    if node.name != "dot_general" or not _is_total(node) or not allowed >= set(node.operands):
        return False
    (left, right), _ = node.params["dimension_numbers"]
    dtype = node.results[0].dtype
    has_one_dtype = all(x.dtype == dtype for x in node.operands)
    return has_one_dtype and list(left) == list(right) and jnp.issubdtype(dtype, jnp.floating)


def _scalar(value: Value) -> Array:
    return lax.reshape(unbroadcast(value)[0].load(), ())


def _in_own_shape(node: Node, operands: list[Array]) -> Array:
    if node.name in ELEMENTWISE:
        return apply(node, operands)
    if node.name in REDUCTIONS:
        return reduce_like(node, operands[0], range(operands[0].ndim))
    return jnp.sum(operands[0] * operands[1])

"""Sparse gradients stay sparse: `x - rate * zeros.at[ids].add(g)` touches only the rows `ids`.

This is safe when the term that is added is zero outside the windows of its writes: they start from
zeros, and are then only summed, negated, cast and scaled by scalars. The term is computed by the
same operations in the same order, but on a small table with one entry for each distinct window, so
repeated indices round as before. Windows must be equal or disjoint for that.

Zero times an infinite or NaN scale is NaN, in every row. Unless the scale is a known number, the
step tests for that, and then updates the other rows too. Adding zero can turn -0.0 into 0.0, and
on some hardware a subnormal number too; a row that isn't touched keeps those as they are.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._dispatch.target import Target
from stateops._ops.rows import copy_rows
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import is_large, known, require_untyped_sharding, varies
from stateops._rewrite.writes import Windows, Write, apply, is_buffer, is_sparse, is_stored

_SUMS = ("add", "add_any")
UPDATES = (*_SUMS, "sub")
_KEEP_ZERO = (*UPDATES, "neg", "convert_element_type")
_MOST_NODES = 64
_FILL_BYTES = 256 << 10


@dataclasses.dataclass
class _Term:
    """An expression that is zero but for what its writes put there."""

    nodes: dict[Node, Write | None] = dataclasses.field(default_factory=dict)
    scales: list[Value] = dataclasses.field(default_factory=list)

    def parse(self, value: Value) -> bool:
        """Whether `value` is such an expression. Collects its nodes and scales."""
        node = value.node
        if node in self.nodes or known(value) == 0:
            return True
        if not node or len(self.nodes) > _MOST_NODES:
            return False
        self.nodes[node] = write = Write.of(value)
        if write:
            return self.parse(write.buffer)
        scalable = {"mul": [0, 1], "div": [1], "select_n": [0]}.get(node.name, [])
        scales = [node.operands[i] for i in scalable if not varies(node.operands[i])][:1]
        if not scales and node.name not in _KEEP_ZERO:
            return False
        self.scales += scales if node.name != "select_n" else []
        terms = [x for x in node.operands if x not in scales]
        return bool(terms) and all(x.shape == value.shape and self.parse(x) for x in terms)

    @property
    def writes(self) -> list[Write]:
        return [write for write in self.nodes.values() if write]

    def compute(self, value: Value, like: Windows, written: Callable[[Write], Array]) -> Array:
        """`value` in the windows `like`, given what each write makes there."""

        @functools.cache
        def visit(value: Value) -> Array:
            if not value.node or value.node not in self.nodes:
                return like.sample(value)  # zeros or a scale, the same everywhere
            if write := self.nodes[value.node]:
                return written(write)
            return apply(value.node, [visit(x) for x in value.node.operands])

        return visit(value)


def update_rows(graph: Graph, node: Node, target: Target) -> Value | None:
    """Rewrites the sum of a buffer and a sparse term, or their difference."""
    (result,) = node.results
    if not is_large(result) or any(x.shape != result.shape for x in node.operands):
        return None
    for side in (0, 1) if node.name in _SUMS else (0,):
        buffer, dense, term = node.operands[side], node.operands[1 - side], _Term()
        if is_buffer(buffer) and term.parse(dense) and term.writes:
            break
    else:
        return None
    writes = term.writes
    count, sizes = sum(write.count for write in writes), writes[0].sizes
    if not is_sparse(buffer, count, sizes) or not is_stored(result):
        return None
    require_untyped_sharding(graph, buffer)
    if any(
        user is not node and user not in term.nodes
        for x in term.nodes
        for user in x.results[0].users
    ):
        raise Missed("the dense gradient is used elsewhere too", buffer)
    only_sums = all(x.name in (*_SUMS, "scatter-add") for x in term.nodes)
    if node.name in _SUMS and only_sums and result.dtype != jnp.bfloat16:
        # XLA scatters these straight into the buffer, which rounds repeated indices its own way.
        # Doing the same here shows the write to the other rewrites.
        if len(term.nodes) == 1 and result.dtype.itemsize >= 4:
            writes[0].node.set(0, buffer)
            graph.replace(result, dense)
            graph.prune()
        return None
    aligned = all(size in (1, n) for size, n in zip(sizes, buffer.shape, strict=True))
    if count > 1 and not (aligned and all(write.sizes == sizes for write in writes)):
        raise Missed("the gradient's windows may overlap in part", buffer)
    stays_zero = all(_keeps_zero(scale) for scale in term.scales)
    branch_free = not stays_zero and target.host_runs_control_flow
    if branch_free and (target.partitioned or not jnp.issubdtype(result.dtype, jnp.floating)):
        raise Missed("testing the gradient's scale would make the host wait", buffer)

    def combine(x: Array, other: Array) -> Array:
        return apply(node, [other, x] if side else [x, other])

    def rewritten() -> Array:
        loaded = [write.load() for write in writes]
        axes = loaded[0][0].indexed
        starts = {axis: lax.concatenate([w.start(axis) for w, _ in loaded], 0) for axis in axes}
        kept = lax.concatenate([w.kept for w, _ in loaded], 0)
        windows = Windows(buffer.shape, sizes, starts, kept)
        numbers = windows.numbers()
        table = Windows((count, *sizes), (1, *sizes), {0: numbers}, kept)
        parts = lax.split(numbers, [write.count for write in writes])

        @functools.cache
        def in_table(write: Write) -> Array:
            own, updates = loaded[i := writes.index(write)]
            entries = dataclasses.replace(table, starts={0: parts[i]}, kept=own.kept)
            before = term.compute(write.buffer, windows, in_table)
            return entries.write(before, lax.expand_dims(updates, [1]), write)

        # Scaling comes after the lookup, so that XLA fuses it with the sum as it did before.
        change = term.compute(dense, windows, lambda x: lax.squeeze(table.read(in_table(x)), [1]))
        rows = combine(windows.read(buffer.load()), change)
        if stays_zero:
            return windows.write(buffer.load(), rows)
        corner = Windows(buffer.shape, sizes, {}, kept[:1]).corners()

        def unwritten(write: Write) -> Array:
            return term.compute(write.buffer, corner, unwritten)

        rest = term.compute(dense, corner, unwritten).reshape(())
        if branch_free:
            x, rows = lax.optimization_barrier((buffer.load(), rows))
            return windows.write(_fill_if_nan(x, rest), rows)
        x = windows.write(buffer.load(), rows)
        return lax.cond(
            rest != 0,
            lambda: windows.write(combine(x, lax.broadcast(rest, x.shape)), rows),
            lambda: x,
        )

    graph.replace(result, graph.emit(node, rewritten)[0])
    return buffer


def _fill_if_nan(x: Array, value: Array) -> Array:
    """`x`, or all NaN if `value` is, by a ragged copy that otherwise moves nothing."""
    size = int(np.clip(_FILL_BYTES * len(x) // x.nbytes, 1, len(x)))
    starts = np.arange(0, len(x), size, dtype=np.int32)
    n = jnp.where(jnp.isnan(value), np.minimum(size, len(x) - starts), 0)
    return copy_rows(lax.broadcast(value, (size, *x.shape[1:])), x, n, 0 * starts, starts)


def _keeps_zero(scale: Value) -> bool:
    number = known(scale)
    if number is None or not jnp.issubdtype(scale.dtype, jnp.floating):
        return False
    return bool(np.isfinite(number) and abs(number) >= jnp.finfo(scale.dtype).tiny)

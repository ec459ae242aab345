"""Everything that uses a sparse value is computed on its rows, so that the value is never stored.

This is safe because `background` has shown what every other row holds. Where a run-time number may
make that NaN, as an infinite learning rate does, the program tests for it, and then fills them.
"""

import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._dispatch.target import Target
from stateops._ops.rows import copy_rows
from stateops._rewrite.ir.control import add_branch_result, branch_outputs
from stateops._rewrite.ir.from_jaxpr import emit, emit_all
from stateops._rewrite.ir.graph import Graph, Missed, Node, Value
from stateops._rewrite.ir.reads import Read
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.windows import Windows
from stateops._rewrite.ir.writes import WRITES, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.sparse.background import Background, Backgrounds, with_poison
from stateops._rewrite.simplify.sparse.rows import (
    Rows,
    is_worth_it,
    look_up,
    reduce_like,
    row_count,
    row_sizes,
)
from stateops._rewrite.simplify.sparse.sums import is_scattered_by_xla
from stateops._rewrite.simplify.sparse.uses import Uses
from stateops._xla.ordering import finished

_FILL_BYTES = 256 << 10  # the block of NaN that is copied over a buffer


@rule(WRITES, Stage.SIMPLIFY, done="a sparse update touches only its rows")
def update_rows(result: Value, context: Context) -> Rewrite | None:
    """Matches a write of a few rows into a constant, such as the gradient of a lookup."""
    write, backgrounds = Write.of(result), Backgrounds()
    if write is None or not is_large(result) or not _may_be_constant(write.buffer):
        return None
    if not backgrounds.of(result).patches:
        return None
    uses = Uses(backgrounds, write)
    buffer = backgrounds.of(uses.updates[0]).buffer if uses.updates else None
    if uses.is_needed_whole:
        if buffer is None:
            return None
        raise Missed("the dense gradient is used elsewhere too", buffer)
    if not (uses.updates or uses.reductions or uses.reads or uses.results):
        return None
    if any(map(is_scattered_by_xla, uses.updates)):
        return None
    if not is_worth_it(write, uses.most_rows(), uses.may_repeat()):
        return None
    plan = _Plan(backgrounds, uses, context.target)
    return Rewrite(buffer or result, plan.apply)


def _may_be_constant(buffer: Value) -> bool:
    """A quick test, which spares the analysis a long history of writes to an ordinary buffer."""
    return buffer.made_by not in WRITES and (buffer.node is not None or buffer.graph.is_open)


class _Plan:
    def __init__(self, backgrounds: Backgrounds, uses: Uses, target: Target) -> None:
        self._backgrounds, self._uses, self._target = backgrounds, uses, target
        self._rows: dict[object, Rows] = {}  # for one call of `emit`

    def apply(self) -> None:
        # Nothing is replaced until all is emitted, since the analysis is of the graph as it was.
        uses, jobs = self._uses, []
        jobs += [(x, functools.partial(self._update, x)) for x in uses.updates]
        jobs += [(x, functools.partial(self._reduction, x)) for x in uses.reductions]
        jobs += [(x.result, functools.partial(self._read, x)) for x in uses.reads]
        replacements: dict[Value, Value] = {}
        for graph in dict.fromkeys(value.graph for value, _ in jobs):
            own = {value: job for value, job in jobs if value.graph is graph}
            replacements.update(zip(own, self._emit(graph, own), strict=True))
        replacements.update({x: self._out_of_branches(x) for x in uses.results})
        for old, new in replacements.items():
            old.graph.replace(old, new)

    def _emit(self, graph: Graph, jobs: Mapping[Value, Callable[[], Array]]) -> list[Value]:
        at = max(jobs, key=lambda x: x.position).node
        assert at is not None
        try:
            return emit_all(at, lambda: [job() for job in jobs.values()], inside=graph)
        finally:
            self._rows.clear()

    def _rows_of(self, value: Value) -> Rows:
        patches = self._backgrounds.of(value).patches
        key = frozenset(patches)
        if key not in self._rows:
            self._rows[key] = Rows(
                self._backgrounds, value.shape, patches, self._target.partitioned
            )
        return self._rows[key]

    def _update(self, value: Value) -> Array:
        background, rows = self._backgrounds.of(value), self._rows_of(value)
        assert background.buffer is not None and value.node is not None
        x, windows = background.buffer.load(), rows.windows(value.shape)
        if not background.poisons:
            term = _added_term(value.node, background.buffer)
            if term is None:
                return windows.write(x, rows.of(value))
            return windows.add(x, -rows.of(term) if value.made_by == "sub" else rows.of(term))
        new = rows.of(value)
        if self._target.host_runs_control_flow:
            x, new = finished((x, new), self._target.platform)
            is_uniform = all(poison.is_uniform for poison in background.poisons)
            if is_uniform and not self._target.partitioned:
                x = _filled_with_nan(x, background.poisoned().reshape(()))
            else:  # one pass over each device's own part, which is all that is left of the update
                x = with_poison(x, background.poisoned())
            return windows.write(x, new)
        x = windows.write(x, new)
        return lax.cond(
            background.poisoned().any(),
            lambda: windows.write(with_poison(x, background.poisoned()), new),
            lambda: x,
        )

    def _reduction(self, result: Value) -> Array:
        node = result.node
        assert node is not None
        (value,) = node.operands
        background, rows = self._backgrounds.of(value), self._rows_of(value)
        contents, constant = rows.of(value), background.poisoned_constant().reshape(())
        is_last = lax.broadcast_in_dim(rows.is_last, contents.shape, [0])
        contents = jnp.where(is_last, contents, constant)
        touched = reduce_like(node, contents, [0, *(axis + 1 for axis in node.params["axes"])])
        others = jnp.broadcast_to(constant, touched.shape)
        return reduce_like(node, jnp.stack([touched, others]), [0])

    def _read(self, read: Read) -> Array:
        patches = self._backgrounds.of(read.buffer).patches
        return look_up(read, self._backgrounds, patches, self._target.partitioned)

    def _out_of_branches(self, result: Value) -> Value:
        """Has each branch return the rows of `result`, and puts them into a constant outside."""
        cond = result.node
        assert cond is not None
        outputs = branch_outputs(cond, result)
        found = [self._backgrounds.of(x) for x in outputs]
        count = max(row_count(x.patches) for x in found)
        axes = next(x.axes for x in found if x.patches)
        sizes = row_sizes(result.shape, axes)

        def parts(value: Value, background: Background) -> list[Array]:
            index = lax.full((count, len(axes)), max(result.shape), np.int32)
            contents = jnp.zeros((count, *sizes), result.dtype)
            if background.patches:
                rows = Rows(
                    self._backgrounds, value.shape, background.patches, self._target.partitioned
                )
                index = _in_front(rows.windows(value.shape).index(), index)
                contents = _in_front(rows.of(value), contents)
            return [index, contents, background.poisoned()]

        returned = [
            emit_all(cond, functools.partial(parts, x, background), inside=x.graph)
            for x, background in zip(outputs, found, strict=True)
        ]
        indices, contents, masks = zip(*returned, strict=True)
        index, rows = add_branch_result(cond, indices), add_branch_result(cond, contents)
        poisoned = add_branch_result(cond, _of_one_shape(cond, masks))

        def rebuilt() -> Array:
            constant = jnp.asarray(found[0].constant)
            if any(x.poisons for x in found):
                constant = with_poison(constant, poisoned.load())
            windows = Windows.at(result.shape, sizes, index.load(), is_unique=True)
            return windows.write(jnp.broadcast_to(constant, result.shape), rows.load())

        return emit(cond, rebuilt)


def _added_term(node: Node, buffer: Value) -> Value | None:
    """What `node` adds to `buffer`, or subtracts from it."""
    if node.name not in ("add", "add_any", "sub"):
        return None
    first, second = node.operands
    if first.shape != second.shape:
        return None
    if first is buffer:
        return second
    return first if second is buffer and node.name != "sub" else None


def _in_front(x: Array, padding: Array) -> Array:
    return jnp.concatenate([x, padding[len(x) :]])


def _of_one_shape(cond: Node, values: tuple[Value, ...]) -> list[Value]:
    shape = jnp.broadcast_shapes(*(x.shape for x in values))

    def broadcast(x: Value) -> Array:
        return jnp.broadcast_to(x.load(), shape)

    return [emit(cond, functools.partial(broadcast, x), inside=x.graph) for x in values]


def _filled_with_nan(x: Array, wanted: Array) -> Array:
    """`x`, or all NaN if that is `wanted`, by a ragged copy that otherwise moves nothing."""
    size = int(np.clip(_FILL_BYTES * len(x) // x.nbytes, 1, len(x)))
    starts = np.arange(0, len(x), size, dtype=np.int32)
    n = jnp.where(wanted, np.minimum(size, len(x) - starts), 0)
    return copy_rows(jnp.full((size, *x.shape[1:]), np.nan, x.dtype), x, n, 0 * starts, starts)

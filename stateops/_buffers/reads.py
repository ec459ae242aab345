"""Making a method that erases rows wait for the attention that reads them.

`attend` returns no cache, so nothing in the program says that it comes before a `truncate` of the
same cache, and XLA would copy the cache to be safe. While tracing, we therefore note each result of
`attend`, and have the counts that drive the erasing depend on it. No value changes.

The notes stand outside the program because they must work under a plain `jax.jit`, whose jaxpr we
never see. Without them every result is the same, and such a step copies the cache.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Generic

import jax
from jax import Array, lax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import batching, mlir

from stateops._buffers.notes import Notes
from stateops._buffers.sequences import Rows, SameRows
from stateops._core.primitives import define_lowering, lower_plain
from stateops._core.tracing import mesh_of
from stateops._dispatch.target import lowering_target
from stateops._xla.ordering import after


@dataclasses.dataclass(frozen=True)
class _Read:
    trace: object
    result: weakref.ref[Array]  # weak, so that no tracer outlives its trace


@dataclasses.dataclass(frozen=True)
class _Change(Generic[SameRows]):
    trace: object
    original: SameRows
    method: Callable[[SameRows], SameRows]


_reads: Notes[tuple[_Read, ...]] = Notes()  # on the stored keys
_changes: weakref.WeakKeyDictionary[Rows, _Change] = weakref.WeakKeyDictionary()  # by result


def waiting(cache: SameRows) -> SameRows:
    """`cache`, whose `lengths` are ready only when the attention over it so far has finished."""
    trace = get_opaque_trace_state()
    results = [read.result() for read in _reads.get(_keys(cache), ()) if read.trace == trace]
    alive = [lax.stop_gradient(x) for x in results if x is not None]
    if not alive:
        return cache
    return dataclasses.replace(cache, lengths=_wait_p.bind(cache.lengths, *alive))  # type: ignore[type-var]


def changed(cache: SameRows, method: Callable[[SameRows], SameRows]) -> SameRows:
    """`method(cache)`, which runs after the attention over `cache`."""
    result = method(waiting(cache))
    if isinstance(_keys(cache), jax.core.Tracer):
        _changes[result] = _Change(get_opaque_trace_state(), cache, method)
    return result


def note(cache: Rows, result: Array) -> None:
    """Notes that `result` was read from `cache`."""
    keys = _keys(cache)
    trace = get_opaque_trace_state()
    if not isinstance(keys, jax.core.Tracer) or not result.size:
        return
    _reads.set(keys, (*_reads.get(keys, ()), _Read(trace, weakref.ref(result))))
    # In `return cache.truncate(n), cache.attend(q)` the change is traced first. Trace it again,
    # with any that follow from it, and leave the first version as dead code.
    outdated: list[Array] = [keys]
    for reference in _changes.keyrefs():
        later = reference()
        if later is None:
            continue
        change = _changes[later]
        if change.trace == trace and any(_keys(change.original) is x for x in outdated):
            vars(later).update(vars(change.method(waiting(change.original))))
            outdated.append(_keys(later))


def _keys(cache: Rows) -> Array:
    return jax.tree.leaves(cache)[0]


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: object) -> Sequence[object]:
    partitioned = lowering_target(platform, ctx).partitioned

    def plain(counts: Array, *results: Array) -> list[Array]:
        for result in results:
            if partitioned:  # where reading an element of the result would take a collective
                # Twice, because XLA removes from a barrier an operand that nothing else uses.
                _, counts = lax.optimization_barrier((result, counts))
                _, counts = lax.optimization_barrier((result, counts))
            else:
                counts = after(result, counts)
        return [counts]

    return lower_plain(plain, mesh_of(*ctx.avals_in), ctx, *operands)


# A primitive, so that the counts take on neither the batch axes nor the sharding of the results.
_wait_p = Primitive("stateops_wait")
_wait_p.def_impl(lambda counts, *_: counts)
_wait_p.def_abstract_eval(lambda counts, *_: counts)
batching.fancy_primitive_batchers[_wait_p] = lambda _, xs, axes: (_wait_p.bind(*xs), axes[0])
define_lowering(_wait_p, _lower)

"""Selects become masked writes: `where(p, x.at[i].set(row), x)` writes the row only where `p`.

This is safe when every case of the select is the same buffer after some writes. Outside the
windows of those writes the cases agree, so nothing need be done there. Inside them, a write is
either left out or undone wherever its case isn't chosen. Neither does arithmetic on an old value,
so repeated indices, NaN and the bits of what stays are all as before.

`vmap` makes such a select of a `cond`. A `while_loop` with a batched test makes one when it is
lowered, so here that select is put into the loop's body, where it can be rewritten.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stateops._core import bits
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.values import is_large, require_untyped_sharding, varies
from stateops._rewrite.writes import Windows, Write, clamp, history


def mask_writes(graph: Graph, node: Node) -> Value | None:
    """Rewrites a select between versions of one buffer."""
    which, *cases = node.operands
    if not is_large(node.results[0]) or not (found := _arms(cases)):
        return None
    base, arms = found
    require_untyped_sharding(graph, base)
    if graph.output in base.users:
        raise Missed("the old value is returned too", base)
    # A case that something else reads must be written in full, and then undone.
    own = {node, *(write.node for arm in arms for write in arm)}
    read = [i for i, arm in enumerate(arms) if any(set(w.node.results[0].users) - own for w in arm)]
    if len(read) > 1:
        raise Missed("two cases of the select are each read elsewhere", base)

    def chosen(case: int, windows: Windows) -> Array:
        sampled = windows.sample(which)
        if sampled.dtype == np.bool_:
            return sampled if case else lax.bitwise_not(sampled)
        return lax.eq(clamp(sampled, len(cases) - 1)[0], np.int32(case))

    def undo(case: int, windows: Windows, new: Array, old: Array) -> Array:
        values = bits.select(chosen(case, windows), windows.read(new), windows.read(old))
        return windows.write(new, values)

    def rewritten() -> Array:
        x = (cases[read[0]] if read else base).load()
        for case in read:
            for write in reversed(arms[case]):
                x = undo(case, write.load()[0], x, write.buffer.load())
        for case, arm in enumerate(arms):
            for write in arm if case not in read else ():
                windows, updates = write.load()
                if any(write.sizes[axis] > 1 for axis in varies(which)):
                    x = undo(case, windows, windows.write(x, updates, write), x)
                else:
                    wanted = lax.reshape(chosen(case, windows.corners()), [write.count])
                    x = windows.only(wanted).write(x, updates, write)
        return x

    graph.replace(node.results[0], graph.emit(node, rewritten)[0])
    return base


def _arms(cases: list[Value]) -> tuple[Value, list[list[Write]]] | None:
    """The latest buffer from which writes make all the cases, and the writes for each."""
    bases, arms = zip(*map(history, cases), strict=True)
    if len(set(bases)) > 1:
        for a in bases:
            if a.node and a.node.bodies and (old := set(a.node.operands) & set(bases)):
                raise Missed(f"a case of the select comes out of a {a.made_by}", old.pop())
        return None
    base, shared = bases[0], 0
    for writes in zip(*arms, strict=False):
        if len(set(writes)) > 1:
            break
        base, shared = writes[0].node.results[0], shared + 1
    rest = [arm[shared:] for arm in arms]
    touched = sum(write.touched for arm in rest for write in arm)
    return (base, rest) if 2 * touched <= base.size else None


def unbatch_test(graph: Graph, node: Node) -> Value | None:
    """Gives a batched `while` a scalar test, and a body that leaves finished elements alone."""
    test, body = node.bodies
    carries, outputs = body.inputs[node.consts :], list(body.output.operands)
    pairs = zip(node.operands[node.consts :], carries, outputs, strict=True)
    written = [
        x for x, old, new in pairs if is_large(x) and old is not new and _is_update(old, new)
    ]
    (going,) = test.output.operands
    if not going.shape or not written:
        return None
    require_untyped_sharding(graph, written[0])
    if node.params["cond_jaxpr"].effects:
        raise Missed("the loop's test has an effect", written[0])
    (wanted,) = body.inline(test.to_jaxpr(), body.inputs)

    def choose(old: Value, new: Value) -> Array:
        mask = lax.broadcast_in_dim(wanted.load(), old.shape, range(len(wanted.shape)))
        return lax.select(mask, new.load(), old.load())

    for i, (old, new) in enumerate(zip(carries, outputs, strict=True)):
        body.output.set(i, *body.emit(node, functools.partial(choose, old, new)))
    test.output.set(0, *test.emit(node, lambda: jnp.any(going.load())))
    return written[0]


def _is_update(old: Value, new: Value) -> bool:
    return history(new)[0] is old and _arms([old, new]) is not None

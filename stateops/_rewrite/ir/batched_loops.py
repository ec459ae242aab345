"""A `while` under `vmap`, whose test has a result for each element of the batch.

It runs while any element goes on, and JAX adds a select on every carry to keep the others as they
are. That select is along the leading axes, so such a loop can carry nothing of another shape.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from stateops._rewrite.ir.control import batch_shape
from stateops._rewrite.ir.from_jaxpr import emit, inline
from stateops._rewrite.ir.graph import Missed, Node, Value
from stateops._rewrite.ir.to_jaxpr import to_jaxpr


def add_selects(loop: Node) -> None:
    """Puts those selects in the body, where rules can see them. The test must have no effect."""
    test, body = loop.bodies
    (going,) = inline(to_jaxpr(test), list(body.inputs), body)

    def choose(old: Value, new: Value) -> Array:
        mask = lax.broadcast_in_dim(going.load(), old.shape, range(len(going.shape)))
        return lax.select(mask, new.load(), old.load())

    for index, old in enumerate(body.inputs[loop.consts :]):
        new = body.output.operands[index]
        body.output.set(index, emit(loop, functools.partial(choose, old, new), inside=body))
    loop.masks_itself = True


def require_any_carry(loop: Node, buffer: Value) -> None:
    """Refuses a loop whose test `make_test_scalar` can't change."""
    if batch_shape(loop) and not loop.masks_itself:
        raise Missed("it passes through a loop under vmap, which selects among its rows", buffer)


def make_test_scalar(loop: Node) -> None:
    """Has a loop that `masks_itself` test only whether any element goes on."""
    if batch_shape(loop):
        assert loop.masks_itself
        test = loop.bodies[0]
        (going,) = test.output.operands
        any_going = emit(loop, lambda: jnp.any(going.load()), inside=test)
        test.output.pop(0)
        test.output.insert(0, any_going)

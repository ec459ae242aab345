"""A batched `while` that masks its own writes gets a scalar test, so that JAX adds no select.

This is safe because its body already leaves alone the elements whose test is false.
"""

import functools

from stateops._rewrite.ir.batched_loops import make_test_scalar
from stateops._rewrite.ir.control import batch_shape
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["while"], Stage.LOWER, done=None)
def unbatch_test(result: Value, context: Context) -> Rewrite | None:
    """Matches such a loop."""
    loop = result.node
    if loop is None or not loop.masks_itself or not batch_shape(loop):
        return None
    return Rewrite(result, functools.partial(make_test_scalar, loop))

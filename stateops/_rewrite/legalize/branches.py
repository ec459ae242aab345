"""A `cond` that writes is split, for the CPU back ends that would copy its buffer.

They copy unless the first of two branches returns the buffer as it came. So each branch gets a
`cond` of its own, whose first branch hands everything on. This is safe when the branches have no
effects: only the chosen one runs, and the ones before it have left its operands as they were.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from stateops._rewrite.ir.control import branch_outputs, input_position
from stateops._rewrite.ir.from_jaxpr import emit_all
from stateops._rewrite.ir.graph import Missed, Node, Value
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.to_jaxpr import to_jaxpr
from stateops._rewrite.ir.versions import steps_to
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._xla import versions


@rule(["cond"], Stage.LOWER, done="each branch that writes has a cond of its own")
def split_cond(result: Value, context: Context) -> Rewrite | None:
    """Matches a `cond` that writes a buffer, unless the first of two branches leaves it alone."""
    cond = result.node
    if context.target.platform != "cpu" or versions.CPU_BRANCHES_IN_PLACE or cond is None:
        return None
    if "branches_platforms" in cond.params or result is not next(filter(is_large, cond.results)):
        return None  # it looks at all the results at once
    sources, buffer = _updated_operands(cond)
    if buffer is None:
        return None
    if cond.has_effects or len(set(sources.values())) < sum(map(is_large, cond.results)):
        raise Missed("a branch has an effect, or makes another large array", buffer)

    def rewritten() -> list[Array]:
        operands = [x.load() for x in cond.operands]
        results = [
            operands[sources[i]] if i in sources else jnp.zeros(x.shape, x.dtype)
            for i, x in enumerate(cond.results)
        ]
        for k, body in enumerate(cond.bodies):
            for i, position in sources.items():
                operands[position] = results[i]
            branch = functools.partial(jaxpr_as_fun(to_jaxpr(body)), *operands)
            chosen = jnp.clip(operands[0], 0, len(cond.bodies) - 1) == np.int32(k)
            results = lax.cond(chosen, branch, functools.partial(list, results))
        return results

    def apply() -> None:
        for old, new in zip(cond.results, emit_all(cond, rewritten), strict=True):
            cond.graph.replace(old, new)

    return Rewrite(buffer, apply)


def _updated_operands(cond: Node) -> tuple[dict[int, int], Value | None]:
    """The position of the operand that each large result updates, and one that XLA would copy."""
    sources, copied = {}, None
    for index, result in enumerate(cond.results):
        outputs = branch_outputs(cond, result) if is_large(result) else []
        for output in outputs:
            origin, steps = steps_to(output)
            position = input_position(origin)
            if position is None or origin.shape != result.shape:
                continue
            sources[index] = position
            hands_on = outputs[0] is cond.bodies[0].inputs[position]
            if steps and (len(outputs) > 2 or not hands_on):
                copied = cond.operands[position]
    return sources, copied

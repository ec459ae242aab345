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

from stateops._core import compat
from stateops._dispatch.target import Target
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.layers import steps_to
from stateops._rewrite.values import is_large, require_untyped_sharding


def split_cond(graph: Graph, node: Node, target: Target) -> Value | None:
    """Splits a `cond` that writes a buffer, unless the first of two branches leaves it alone."""
    if target.platform != "cpu" or compat.CPU_BRANCHES_IN_PLACE:
        return None
    sources, buffer = {}, None  # for each large result, the position of the operand that it updates
    for i, result in enumerate(node.results):
        for body in node.bodies if is_large(result) else ():
            origin, steps = steps_to(body.output.operands[i])
            if origin in body.inputs and origin.aval == result.aval:
                sources[i] = position = body.inputs.index(origin)
                first = node.bodies[0]
                hands_on = first.output.operands[i] is first.inputs[position]
                if steps and (len(node.bodies) > 2 or not hands_on):
                    buffer = node.operands[position]
    if buffer is None or "branches_platforms" in node.params:
        return None
    require_untyped_sharding(graph, buffer)
    if node.eqn.effects or len(set(sources.values())) < sum(map(is_large, node.results)):
        raise Missed("a branch has an effect, or makes another large array", buffer)

    def rewritten() -> list[Array]:
        operands = [x.load() for x in node.operands]
        results = [
            operands[sources[i]] if i in sources else jnp.zeros_like(x.load())
            for i, x in enumerate(node.results)
        ]
        for k, body in enumerate(node.bodies):
            for i, position in sources.items():
                operands[position] = results[i]
            branch = functools.partial(jaxpr_as_fun(body.to_jaxpr()), *operands)
            chosen = jnp.clip(operands[0], 0, len(node.bodies) - 1) == np.int32(k)
            results = lax.cond(chosen, branch, functools.partial(list, results))
        return results

    for old, new in zip(node.results, graph.emit(node, rewritten), strict=True):
        graph.replace(old, new)
    return buffer

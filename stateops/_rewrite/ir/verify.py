"""Checking that a graph is well formed, as the tests do after every rewrite."""

import collections

from jax.extend.core import check_jaxpr

from stateops._core import compat
from stateops._rewrite.ir.graph import Graph, Node, graphs_in
from stateops._rewrite.ir.to_jaxpr import to_jaxpr


class MalformedGraph(Exception):
    """A rule has broken one of the invariants of a graph."""


def verify(root: Graph) -> None:
    """Checks the order, the scope and the users of every value, and has JAX check the types."""
    for graph in graphs_in(root):
        nodes = [*graph.nodes(), graph.output]
        values = {*graph.inputs, *(x for node in nodes for x in node.results)}
        users: dict[object, collections.Counter[Node]] = collections.defaultdict(
            collections.Counter
        )
        for node in nodes:
            _require(node.alive and node.graph is graph, node, "is dead, or in another graph")
            _require(all(x.position < node.position for x in node.needs), node, "runs too early")
            _require(all(x.node is node for x in node.results), node, "doesn't own its results")
            for body in node.bodies:
                _require(len(body.inputs) == len(node.operands), node, "has too few inputs")
            for x in node.operands:
                is_defined = x in values or x.constant is not None
                _require(x.graph is graph and is_defined, node, "has an operand that isn't defined")
                users[x][node] += 1
        for x in values:
            _require(x.users == dict(users[x]), x.node or graph.output, "has the wrong users")
    check_jaxpr(compat.open_jaxpr(to_jaxpr(root)))


def _require(holds: bool, node: Node, fault: str) -> None:
    if not holds:
        raise MalformedGraph(f"A {node.name} {fault}.")

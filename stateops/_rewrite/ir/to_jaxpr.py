"""Turning a graph back into a jaxpr.

An equation of the original program still has its own types, with their shardings and manual axes.
What rules have added has plain types, as has every loop and branch, and XLA places those. Where the
two kinds meet, `retype` satisfies JAX and compiles to nothing.
"""

import contextlib
from collections.abc import Iterator, Sequence

import jax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn
from jax.interpreters import mlir
from jax.sharding import AxisType

from stateops._core import compat
from stateops._rewrite.ir.graph import CONTROL_FLOW, Graph, Node, Value

Atom = Var | Literal

retype_p = Primitive("stateops_retype")
retype_p.skip_canonicalization = True
retype_p.def_impl(lambda x, aval: x)
retype_p.def_abstract_eval(lambda x, aval: aval)
mlir.register_lowering(retype_p, lambda ctx, x, aval: [x])


@contextlib.contextmanager
def plain_context(eqn: JaxprEqn) -> Iterator[None]:
    """The settings under which `eqn` was traced, but with its explicit mesh axes automatic."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.explicit_axes:
            mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(mesh), compat.manual_axes_in_scope():
            yield


def to_jaxpr(graph: Graph, inputs: Sequence[Value] | None = None) -> Jaxpr:
    """The graph as a jaxpr of `inputs`, by default all of them."""
    return _Writer(graph, graph.inputs if inputs is None else inputs).jaxpr()


class _Writer:
    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        self._graph = graph
        self._eqns: list[JaxprEqn] = []
        self._retyped: dict[tuple[Value, AbstractValue], Var] = {}
        if graph.is_open:
            input_types = [x.aval for x in inputs]
            self._output_types = [x.aval for x in graph.output.operands]
        else:
            input_types, self._output_types = graph.input_types, graph.output_types
        self._invars = [Var(aval) for aval in input_types]
        self._vars = dict(zip(inputs, self._invars, strict=True))
        self._consts = [x for x in graph.consts.values() if x.users]
        self._vars |= {x: Var(jax.typeof(x.constant)) for x in self._consts}

    def jaxpr(self) -> Jaxpr:
        graph = self._graph
        for node in graph.nodes():
            self._write(node)
        outputs = zip(graph.output.operands, self._output_types, strict=True)
        outvars = [self._read(value, aval, exactly=True) for value, aval in outputs]
        jaxpr = Jaxpr(
            [self._vars[x] for x in self._consts],
            self._invars,
            outvars,
            self._eqns,
            {effect for eqn in self._eqns for effect in eqn.effects},
            graph.debug_info.with_unknown_names(),
        )
        if graph.is_closed:
            return compat.close_jaxpr(jaxpr, [x.constant for x in self._consts])
        return jaxpr

    def _read(self, value: Value, aval: AbstractValue, exactly: bool = False) -> Atom:
        """`value` with the type `aval` or, unless `exactly`, one that differs only in weakness."""
        if value not in self._vars:
            return Literal(value.constant, aval)
        var = self._vars[value]
        if var.aval == aval or (not exactly and _strong(var.aval) == _strong(aval)):
            return var
        if (value, aval) not in self._retyped:
            retyped = self._retyped[value, aval] = Var(aval)
            self._eqns.append(new_jaxpr_eqn([var], [retyped], retype_p, {"aval": aval}, set()))
        return self._retyped[value, aval]

    def _write(self, node: Node) -> None:
        old = node.eqn
        operands, params = _signature(node)
        if node.name in CONTROL_FLOW:
            invars = [self._read(x, x.aval, exactly=True) for x in operands]
            outvars = [Var(x.aval) for x in node.results]
            with plain_context(old):
                eqn = new_jaxpr_eqn(
                    invars, outvars, old.primitive, params, old.effects, old.source_info
                )
        else:
            invars = [self._read(x, y.aval) for x, y in zip(operands, old.invars, strict=True)]
            outvars = [Var(x.aval) for x in old.outvars]
            eqn = old.replace(invars, outvars, params=params)
        self._vars.update(zip(node.results, outvars, strict=True))
        self._eqns.append(eqn)


def _strong(aval: AbstractValue) -> AbstractValue:
    return aval.update(weak_type=False) if isinstance(aval, ShapedArray) else aval


def _signature(node: Node) -> tuple[list[Value], dict[str, object]]:
    """The operands and parameters of the equation for `node`, with its bodies as they are now."""
    if not node.bodies:
        return node.operands, node.params
    operands, params = node.operands, dict(node.params)
    if node.name == "cond":
        params["branches"] = tuple(to_jaxpr(body, body.inputs[1:]) for body in node.bodies)
    elif node.name == "while":
        operands = []
        for key, body in zip(("cond", "body"), node.bodies, strict=True):
            used = [i for i in range(node.consts) if body.inputs[i].users]
            operands += [node.operands[i] for i in used]
            inputs = [body.inputs[i] for i in used] + body.inputs[node.consts :]
            params[f"{key}_jaxpr"] = to_jaxpr(body, inputs)
            params[f"{key}_nconsts"] = len(used)
        operands += node.operands[node.consts :]
    else:
        params["jaxpr"] = to_jaxpr(node.bodies[0])
    if node.name == "scan":
        params |= compat.scan_params(node.consts, node.carries, len(operands), len(node.results))
    return operands, params

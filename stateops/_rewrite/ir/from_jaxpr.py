"""Turning a jaxpr, or a function of values, into the nodes of a graph.

A graph is made while lowering, after every derivative has been taken. So calls, custom derivative
rules and `stop_gradient` no longer mean anything, and are inlined.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn
from jax.extend.source_info_util import SourceInfo
from jax.sharding import Sharding

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, NEED_X64
from stateops._core.tracing import broadcasting
from stateops._rewrite.ir.graph import Graph, Missed, Node, Value, load_p
from stateops._rewrite.ir.prune import prune
from stateops._rewrite.ir.to_jaxpr import plain_context, retype_p

# For each primitive whose bodies are rewritten, the parameters that hold them.
BODIES = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
_CALLS = {"in_place", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"stateops_unchecked"}
# Each of their results is the operand in the same place.
_IDENTITIES = {
    *("stop_gradient", "copy", "name", "pvary", retype_p.name),
    *("stateops_depends_on", "stateops_guard", "stateops_check"),
}
_VIEWS = {"slice", "squeeze"}  # code often takes one layer of a stack several times
_WIDE_DTYPES = {np.dtype(name) for name in NEED_X64}
_OUTPUT = new_jaxpr_eqn([], [], load_p, {}, set())  # a graph's output node has no equation


def from_jaxpr(jaxpr: Jaxpr) -> Graph:
    """The graph of a closed jaxpr, without its dead code.

    Raises:
        Missed: It has a kind of value that no rule can reason about.
    """
    graph = Graph(jaxpr, _OUTPUT, None)
    graph.inputs = [_new_value(var.aval, graph) for var in jaxpr.invars]
    _Builder(graph, graph.output, is_new=False).fill(jaxpr, graph.inputs)
    prune(graph.journal)
    graph.journal.changed.clear()
    return graph


def emit_all(
    at: Node, fun: Callable[[], Sequence[Array]], inside: Graph | None = None
) -> list[Value]:
    """Adds what `fun` computes from loaded values, with the source line of `at`.

    The nodes go beside `at`, or else `inside` another graph. `fun` may load any value of that graph
    or of those around it, and sees plain arrays, on automatic mesh axes.
    """
    graph = inside or at.graph
    journal = graph.journal
    with (
        plain_context(at.eqn),
        jax.enable_x64(journal.has_64_bits),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        broadcasting(),
    ):
        jaxpr = jax.make_jaxpr(lambda: fun())()  # a new function, or JAX may reuse its trace
    loaded, journal.loaded = journal.loaded, []
    before = at if at.graph is graph and at.alive else graph.output
    builder = _Builder(graph, before, is_new=True, loaded=loaded, source=at.eqn.source_info)
    return builder.inline(jaxpr, [])


def emit(at: Node, fun: Callable[[], Array], inside: Graph | None = None) -> Value:
    """As `emit_all`, for a function that computes one array."""
    return emit_all(at, lambda: [fun()], inside)[0]


def clone(node: Node, operands: Sequence[Value], inside: Graph) -> list[Value]:
    """Adds the operation of `node`, which has no bodies, on other operands of the same types."""
    copy = Node(node.name, node.eqn, inside)
    copy.is_new = True
    inside.add(copy, operands, inside.output)
    copy.results = [Value(x.aval, inside, copy) for x in node.results]
    inside.journal.released += copy.results
    return copy.results


def inline(jaxpr: Jaxpr, args: Sequence[Value], inside: Graph) -> list[Value]:
    """Adds the equations of `jaxpr` on `args`."""
    return _Builder(inside, inside.output, is_new=False).inline(jaxpr, args)


def _new_value(aval: AbstractValue, graph: Graph, node: Node | None = None) -> Value:
    if isinstance(aval, jax.core.ShapedArray):
        if not all(isinstance(n, int | np.integer) for n in aval.shape):
            raise Missed("the function has symbolic shapes")
        if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced:
            raise Missed("the function has a sum that is still spread over devices")
        if aval.dtype in _WIDE_DTYPES:
            graph.journal.has_64_bits = True
    elif isinstance(aval, jax.ref.AbstractRef):
        raise Missed("the function uses a jax.Ref")
    return Value(aval, graph, node)


@dataclasses.dataclass
class _Builder:
    """Adds equations to `graph`, in front of the node `before`."""

    graph: Graph
    before: Node
    is_new: bool
    loaded: Sequence[Value] = ()
    source: SourceInfo | None = None  # for every equation, in place of its own

    def fill(self, jaxpr: Jaxpr, args: Sequence[Value]) -> None:
        """Makes the graph compute `jaxpr`."""
        for position, value in enumerate(self.inline(jaxpr, args)):
            self.graph.output.insert(position, value)

    def inline(
        self, jaxpr: Jaxpr, args: Sequence[Value], caller: SourceInfo | None = None
    ) -> list[Value]:
        """Adds the equations of `jaxpr` on `args`, and returns its outputs."""
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            env[var] = self._constant(array, var.aval)

        def read(atom: Var | Literal) -> Value:
            if isinstance(atom, Literal):
                return self.graph.literal(atom.val, atom.aval)
            return env[atom]

        for eqn in jaxpr.eqns:
            if self.source:
                eqn = eqn.replace(source_info=self.source)
            elif caller:
                eqn = eqn.replace(source_info=_called_from(caller, eqn.source_info))
            results = self._add(eqn, [read(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: object, aval: AbstractValue) -> Value:
        """One value for each array that is closed over, so that the program holds it once."""
        holder = self._holder()
        if self.is_new or not holder.is_closed:
            return self.graph.literal(array, aval)
        if id(array) not in holder.consts:
            holder.consts[id(array)] = Value(aval, holder, constant=array)
        return self.graph.capture(holder.consts[id(array)])

    def _holder(self) -> Graph:
        """The graph that holds the constants of this one."""
        graph = self.graph
        while graph.parent and graph.is_open:
            graph = graph.parent.graph
        return graph

    def _add(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if eqn.primitive is load_p:
            return [self.graph.capture(self.loaded[eqn.params["number"]])]
        if (same := _unchanged(eqn, operands)) is not None:
            return same
        callee = _callee(eqn)
        if callee is not None and not self._would_repeat_constants(callee):
            return self.inline(callee, operands, eqn.source_info)
        key = self._sharing_key(eqn, operands)
        if key is None:
            return self._add_node(eqn, operands).results
        node = self.graph.computed.get(key)
        if node is None or not node.alive or node.operands != operands:
            node = self.graph.computed[key] = self._add_node(eqn, operands)
        return node.results

    def _would_repeat_constants(self, callee: Jaxpr) -> bool:
        return bool(callee.constvars) and not self.is_new and not self._holder().is_closed

    def _sharing_key(self, eqn: JaxprEqn, operands: list[Value]) -> object:
        """What `eqn` computes, if it may be shared. Rules for many buffers repeat their indices."""
        if eqn.primitive.name not in _VIEWS:
            if not self.is_new or eqn.effects or eqn.primitive.name in BODIES:
                return None
            if any(getattr(var.aval, "size", 0) >= LARGE_BYTES // 16 for var in eqn.outvars):
                return None
        return eqn.primitive, *operands, *eqn.params.items()

    def _add_node(self, eqn: JaxprEqn, operands: list[Value]) -> Node:
        graph = self.graph
        node = Node(eqn.primitive.name, eqn, graph)
        node.is_new = self.is_new
        if eqn.effects:
            node.after, graph.last_effect = graph.last_effect, node
        graph.add(node, operands, self.before)
        node.results = [_new_value(var.aval, graph, node) for var in eqn.outvars]
        graph.journal.released += node.results
        graph.journal.changed += node.results
        if node.name in BODIES:
            self._add_bodies(node)
        return node

    def _add_bodies(self, node: Node) -> None:
        if node.name == "cond":
            jaxprs = list(node.params["branches"])
        else:
            jaxprs = [node.params[key] for key in BODIES[node.name]]
        arguments = _arguments_of_bodies(node)
        node.bodies = [Graph(jaxpr, _OUTPUT, node) for jaxpr in jaxprs]
        for body, positions in zip(node.bodies, arguments, strict=True):
            types = dict(zip(positions, body.input_types, strict=True))
            body.inputs = [
                _new_value(types.get(i) or x.aval, body) for i, x in enumerate(node.operands)
            ]
            body.journal.released += body.inputs
        # Filling a body may add inputs to them all, so these are picked out first.
        args = [
            [body.inputs[i] for i in at] for body, at in zip(node.bodies, arguments, strict=True)
        ]
        for body, jaxpr, values in zip(node.bodies, jaxprs, args, strict=True):
            dataclasses.replace(self, graph=body, before=body.output).fill(jaxpr, values)


def _arguments_of_bodies(node: Node) -> list[list[int]]:
    """For each body, the operand that each input of its jaxpr gets. Also counts the carries."""
    everything = list(range(len(node.operands)))
    if node.name == "cond":
        # Each branch may have closed over the same buffer.
        first: dict[Value, int] = {}
        positions = [first.setdefault(x, i) for i, x in enumerate(node.operands[1:], 1)]
        return [positions] * len(node.params["branches"])
    if node.name == "while":
        split = node.params["cond_nconsts"]
        node.consts, node.carries = split + node.params["body_nconsts"], len(node.results)
        return [everything[:split] + everything[node.consts :], everything[split:]]
    if node.name == "scan":
        node.consts, node.carries = compat.scan_counts(node.params)
    return [everything]


def _unchanged(eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
    """The results of `eqn`, if they are just some of its operands."""
    name = eqn.primitive.name
    if name in _IDENTITIES:
        return operands[: len(eqn.outvars)]
    if name == "reshard":  # JAX adds one that does nothing, for an array that had no mesh
        before, after = (x.aval.sharding.spec for x in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
        return operands if before == after else None
    if name not in ("select_n", "convert_element_type", "reshape", "broadcast_in_dim"):
        return None
    result = eqn.outvars[0].aval
    if name == "select_n":  # `vmap` of `cond` selects between `x` and `stop_gradient(x)`
        kept, is_kept = operands[1], len(set(operands[1:])) == 1
    elif name == "convert_element_type":
        kept, is_kept = operands[0], eqn.params["sharding"] is None
    else:
        order = eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions", ())
        kept = operands[0]
        is_kept = list(order) == sorted(order) and eqn.invars[0].aval == result
    if is_kept and (kept.shape, kept.dtype) == (result.shape, result.dtype):  # type: ignore[attr-defined]
        return [kept]
    return None


def _callee(eqn: JaxprEqn) -> Jaxpr | None:
    """The jaxpr that `eqn` calls, if the call itself tells XLA nothing."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        shardings = params["in_shardings"] + params["out_shardings"]
        placed = any(isinstance(x, Sharding) for x in shardings)
        laid_out = any(x is not None for x in params["in_layouts"] + params["out_layouts"])
        return None if placed or laid_out or eqn.ctx.xla_metadata else params["jaxpr"]
    if name == "remat2":
        return None if params["differentiated"] and params["prevent_cse"] else params["jaxpr"]
    return params.get("call_jaxpr") if name in _CALLS else None


def _called_from(caller: SourceInfo, source: SourceInfo) -> SourceInfo:
    """Tracebacks and name stacks are relative to their jaxpr, so inlining joins them."""
    inner, outer = source.traceback, caller.traceback
    traceback = inner + outer if inner and outer else inner or outer
    return source.replace(traceback=traceback, name_stack=caller.name_stack + source.name_stack)

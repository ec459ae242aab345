"""A jaxpr as a graph that rewrites can edit, and back.

The graph is made while lowering, after every derivative has been taken. So calls, custom derivative
rules and `stop_gradient` no longer mean anything, and are inlined.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    new_jaxpr_eqn,
    primitives,
)
from jax.sharding import Sharding

from stateops._core import compat
from stateops._core.arrays import NEED_X64
from stateops._core.tracing import broadcasting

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
_IDENTITIES = {"stop_gradient", "copy", "name", "stateops_depends_on", "stateops_guard"}

_load_p = Primitive("load")
_load_p.def_abstract_eval(lambda value: value.aval)


class Missed(Exception):
    """A rewrite fits, but can't be shown to be safe or to save the copy."""

    def __init__(self, reason: str, buffer: "Value | None" = None) -> None:
        super().__init__(reason)
        self.buffer = buffer


class Value:
    """An input of a graph, a constant, or a result of a node."""

    def __init__(self, aval: Any, node: "Node | None" = None, constant: Any = None) -> None:
        self.aval, self.node, self.constant = aval, node, constant
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())  # a token has none
        self.dtype: Any = getattr(aval, "dtype", None)
        if isinstance(aval, jax.ref.AbstractRef):
            raise Missed("the function uses a jax.Ref")
        if not all(isinstance(n, int | np.integer) for n in self.shape):
            raise Missed("the function has symbolic shapes")
        self.size = math.prod(self.shape)
        self.users: list[Node] = []  # once for each use

    @property
    def made_by(self) -> str:
        """The name of the primitive that makes the value, if any."""
        return self.node.name if self.node else ""

    def load(self) -> Array:
        """The value as a tracer, inside a function given to `Graph.emit`."""
        return _load_p.bind(value=self)


class Node:
    """An equation. Each of its bodies has one input for each of its operands."""

    def __init__(self, name: str, eqn: Any, operands: Sequence[Value]) -> None:
        self.name, self.eqn, self.params = name, eqn, eqn.params if eqn else {}
        self.operands: list[Value] = []
        self.results: list[Value] = []
        self.bodies: list[Graph] = []
        self.consts = self.carries = 0  # a loop's operands are consts, then carries, then xs
        self.after: Node | None = None  # the previous node with an effect, if this has one
        self.alive = True
        for value in operands:
            self.insert(len(self.operands), value)

    def insert(self, position: int, value: Value) -> None:
        self.operands.insert(position, value)
        value.users.append(self)

    def pop(self, position: int) -> Value:
        value = self.operands.pop(position)
        value.users.remove(self)
        return value

    def set(self, position: int, value: Value) -> None:
        self.pop(position)
        self.insert(position, value)

    def close_over(self, value: Value) -> list[Value]:
        """Passes `value` into a loop or `cond`, and returns it as each body sees it."""
        position = len(self.operands) if self.name == "cond" else self.consts
        self.consts += self.name != "cond"
        self.insert(position, value)
        for body in self.bodies:
            body.inputs.insert(position, Value(value.aval))
        return [body.inputs[position] for body in self.bodies]

    @property
    def needs(self) -> list["Node"]:
        """The nodes that must run before this one."""
        return [node for node in (self.after, *(x.node for x in self.operands)) if node]


class Graph:
    """The nodes of one jaxpr. Its outputs are the operands of the node `output`."""

    def __init__(self, jaxpr: Any, parent: "tuple[Graph, Node] | None" = None) -> None:
        self.jaxpr, self.parent = jaxpr, parent
        self.inputs = [Value(var.aval) for var in _open(jaxpr).invars]
        self._nodes: list[Node] = []
        self._last_effect: Node | None = None
        self.output = Node("output", None, self.inline(jaxpr, self.inputs))
        self.prune()

    def nodes(self) -> list[Node]:
        """The nodes in an order in which they can run, which keeps the order of effects."""
        done: dict[Node, None] = {}
        stack = [node for node in reversed(self._nodes) if node.alive]
        while stack:
            if waiting := [node for node in stack[-1].needs if node not in done]:
                stack += waiting
            else:
                done[stack.pop()] = None
        return list(done)

    def replace(self, old: Value, new: Value, users: Iterable[Node] | None = None) -> None:
        """Has `users`, by default all of them, use `new` in place of `old`."""
        for user in list(old.users if users is None else users):
            user.set(user.operands.index(old), new)

    def prune(self) -> None:
        """Drops the nodes that have no effect and no user."""
        self._nodes = self.nodes()
        for node in reversed(self._nodes):
            if not node.eqn.effects and not any(x.users for x in node.results):
                node.alive = False
                for value in node.operands:
                    value.users.remove(node)

    def emit(self, at: Node, fun: Callable[[], Any]) -> list[Value]:
        """Adds what `fun` computes from loaded values, with the source line and mesh of `at`."""
        with (
            at.eqn.ctx.manager,
            compat.manual_axes_in_scope(),
            jax.enable_x64(self._needs_x64),
            jax.numpy_dtype_promotion("standard"),
            jax.disable_jit(False),
            broadcasting(),
        ):
            jaxpr = jax.make_jaxpr(lambda: fun())()  # a new function, or JAX may reuse its trace
        return self.inline(jaxpr, [], lambda _: at.eqn.source_info)

    @functools.cached_property
    def has_explicit_axes(self) -> bool:
        """Whether any value, here or in a body, is sharded along an explicit mesh axis."""
        values = (x for node in self._nodes for x in node.operands if x.dtype is not None)
        specs = {x.aval.sharding.spec for x in values}
        inside = (body.has_explicit_axes for node in self._nodes for body in node.bodies)
        return any(any(x.partitions) or x.unreduced or x.reduced for x in specs) or any(inside)

    @functools.cached_property
    def _needs_x64(self) -> bool:
        dtypes = {str(x.dtype) for x in {x for node in self._nodes for x in node.operands}}
        return bool(dtypes & NEED_X64) or jax.dtypes.canonicalize_dtype(int) == np.int64

    def inline(
        self, jaxpr: Any, args: Sequence[Value], locate: Callable[[Any], Any] | None = None
    ) -> list[Value]:
        """Adds the equations of `jaxpr` on `args`. `locate` maps their source information."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), _open(jaxpr)
        env = dict(zip(jaxpr.invars, args, strict=True))
        env |= {v: Value(v.aval, constant=x) for v, x in zip(jaxpr.constvars, consts, strict=True)}

        def read(atoms: Any) -> list[Value]:
            return [Value(x.aval, None, x.val) if isinstance(x, Literal) else env[x] for x in atoms]

        for eqn in jaxpr.eqns:
            located = eqn.replace(source_info=locate(eqn.source_info)) if locate else eqn
            env.update(zip(eqn.outvars, self._add(located, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _add(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if eqn.primitive is _load_p:
            return [eqn.params["value"]]
        if _is_identity(eqn, operands):
            return [operands[name == "select_n"]]
        if (callee := _callee(eqn)) is not None:
            locate = functools.partial(_called_from, eqn.source_info)
            return self.inline(callee, operands, locate)
        node = Node(name, eqn, operands)
        node.results = [Value(var.aval, node) for var in eqn.outvars]
        if name in BODIES:
            self._add_bodies(node)
        if eqn.effects:
            node.after, self._last_effect = self._last_effect, node
        self._nodes.append(node)
        return node.results

    def _add_bodies(self, node: Node) -> None:
        jaxprs = node.params.get("branches") or [node.params[key] for key in BODIES[node.name]]
        node.bodies = [Graph(jaxpr, (self, node)) for jaxpr in jaxprs]
        if node.name == "scan":
            node.consts, node.carries = compat.scan_counts(node.params)
        if node.name == "while":
            (test, body), split = node.bodies, node.params["cond_nconsts"]
            node.consts, node.carries = split + node.params["body_nconsts"], len(node.results)
            test.inputs[split:split] = [Value(x.aval) for x in node.operands[split : node.consts]]
            body.inputs[:0] = [Value(x.aval) for x in node.operands[:split]]
        if node.name == "cond":
            for body in node.bodies:
                body.inputs.insert(0, Value(node.operands[0].aval))
            # Each branch may have closed over the same buffer.
            for position in range(len(node.operands) - 1, 1, -1):
                if (first := node.operands.index(node.operands[position], 1)) < position:
                    node.pop(position)
                    for body in node.bodies:
                        body.replace(body.inputs.pop(position), body.inputs[first])

    def to_jaxpr(self, inputs: Sequence[Value] | None = None) -> Any:
        """The graph as a jaxpr of `inputs`, by default all of them."""
        env: dict[Value, Any] = {x: Var(x.aval) for x in self.inputs}

        def read(values: Iterable[Value]) -> list[Any]:
            return [env[x] if x.constant is None else Literal(x.constant, x.aval) for x in values]

        eqns = []
        for node in self.nodes():
            env |= {x: Var(x.aval) for x in node.results}
            operands, params = _signature(node)
            eqns.append(node.eqn.replace(read(operands), read(node.results), params=params))
        old, outvars = _open(self.jaxpr), read(self.output.operands)
        if not self.parent:
            outvars = [
                _typed_as(x, y.aval, eqns) for x, y in zip(outvars, old.outvars, strict=True)
            ]
        invars = read(self.inputs if inputs is None else inputs)
        names = old.debug_info.with_unknown_names()
        jaxpr = Jaxpr([], invars, outvars, eqns, old.effects, names, old.is_high)
        return ClosedJaxpr(jaxpr, ()) if hasattr(self.jaxpr, "consts") else jaxpr


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _typed_as(atom: Any, aval: Any, eqns: list[JaxprEqn]) -> Any:
    """Restores a weak type that an output has lost or gained."""
    if getattr(atom.aval, "weak_type", None) == getattr(aval, "weak_type", None):
        return atom
    var, params = (
        Var(aval),
        {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None},
    )
    eqns.append(new_jaxpr_eqn([atom], [var], primitives.convert_element_type_p, params, set()))
    return var


def _is_identity(eqn: JaxprEqn, operands: list[Value]) -> bool:
    """Whether `eqn` returns its first operand or, if it is a select, its first case."""
    name = eqn.primitive.name
    if name == "select_n":  # as `vmap` of `cond` makes, between `x` and `stop_gradient(x)`
        return len(set(operands[1:])) == 1 and operands[1].aval == eqn.outvars[0].aval
    if name == "convert_element_type":
        return eqn.params["new_dtype"] == operands[0].dtype and eqn.params["sharding"] is None
    return name in _IDENTITIES


def _callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that `eqn` calls, if the call itself tells XLA nothing."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        placed = any(
            isinstance(x, Sharding) for x in params["in_shardings"] + params["out_shardings"]
        )
        laid_out = any(x is not None for x in params["in_layouts"] + params["out_layouts"])
        return None if placed or laid_out or eqn.ctx.xla_metadata else params["jaxpr"]
    if name == "remat2":
        return None if params["differentiated"] and params["prevent_cse"] else params["jaxpr"]
    return params.get("call_jaxpr") if name in _CALLS else None


def _called_from(caller: Any, source: Any) -> Any:
    """Tracebacks and name stacks are relative to their jaxpr, so inlining joins them."""
    inner, outer = source.traceback, caller.traceback
    traceback = inner + outer if inner and outer else inner or outer
    return source.replace(traceback=traceback, name_stack=caller.name_stack + source.name_stack)


def _signature(node: Node) -> tuple[list[Value], dict[str, Any]]:
    """The operands and parameters of the equation for `node`, with its bodies as they are now."""
    operands, params = node.operands, dict(node.params)
    if node.name == "cond":
        params["branches"] = tuple(body.to_jaxpr(body.inputs[1:]) for body in node.bodies)
    elif node.name == "while":
        operands = []
        for key, body in zip(("cond", "body"), node.bodies, strict=True):
            used = [i for i in range(node.consts) if body.inputs[i].users]
            operands += [node.operands[i] for i in used]
            inputs = [body.inputs[i] for i in used] + body.inputs[node.consts :]
            params |= {f"{key}_jaxpr": body.to_jaxpr(inputs), f"{key}_nconsts": len(used)}
        operands += node.operands[node.consts :]
    elif node.bodies:
        params["jaxpr"] = node.bodies[0].to_jaxpr()
    if node.name == "scan":
        params |= compat.scan_params(node.consts, node.carries, len(operands), len(node.results))
    return operands, params

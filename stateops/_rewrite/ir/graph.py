"""Values, the nodes that make them, and the graph of a jaxpr or of one body within it.

A graph keeps its nodes in an order in which they can run, whatever is done to it. Each edit takes
time in proportion to what it changes, and is entered in a journal for the driver.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from stateops._rewrite.ir.schedule import Schedule, Scheduled

Shape = tuple[int, ...]

LOOPS = ("scan", "while")
# Their bodies can be given more inputs and outputs. Those of a `jit` or a `shard_map` can't.
CONTROL_FLOW = (*LOOPS, "cond")

load_p = Primitive("stateops_load")
load_p.def_abstract_eval(lambda aval, number: aval)


class Missed(Exception):
    """A rewrite fits, but can't be shown to be safe or to save the copy."""

    def __init__(self, reason: str, buffer: "Value | None" = None) -> None:
        super().__init__(reason)
        self.buffer = buffer


@dataclasses.dataclass
class Journal:
    """What has happened to a graph and to those within it, since the driver last looked."""

    changed: list["Value"] = dataclasses.field(default_factory=list)  # new, or newly used
    released: list["Value"] = dataclasses.field(default_factory=list)  # new, or lost a user
    loaded: list["Value"] = dataclasses.field(default_factory=list)  # by the current `emit`
    has_64_bits: bool = False


class Value:
    """An input of a graph, a constant, or a result of a node.

    Its type is only a shape, a dtype and a kind of memory. Shardings, manual axes and weak types
    stay with the equations that need them, so no rule has to know about them.
    """

    __slots__ = ("_aval", "constant", "dtype", "graph", "node", "shape", "size", "users")

    def __init__(
        self,
        aval: AbstractValue,
        graph: "Graph",
        node: "Node | None" = None,
        constant: object = None,
    ) -> None:
        self._aval = aval
        self.graph = graph
        self.node = node
        self.constant = constant
        self.shape: Shape = getattr(aval, "shape", ())  # a token has none
        self.dtype: np.dtype = getattr(aval, "dtype", None)  # type: ignore[assignment]
        self.size = math.prod(self.shape)
        self.users: dict[Node, int] = {}  # how many of its operands each has as this value

    @property
    def aval(self) -> AbstractValue:
        """The plain type of the value."""
        if not isinstance(self._aval, jax.core.ShapedArray):
            return self._aval
        return jax.core.ShapedArray(self.shape, self.dtype, memory_space=self._aval.memory_space)

    @property
    def on_device(self) -> bool:
        """Whether it is an array in the main memory of a device."""
        return getattr(self._aval, "memory_space", None) == jax.memory.Space.Device

    @property
    def made_by(self) -> str:
        """The name of the primitive that makes the value, if any."""
        return self.node.name if self.node else ""

    @property
    def position(self) -> float:
        """When it is made. A value depends only on those with a smaller position."""
        return self.node.position if self.node else -math.inf

    def load(self) -> Array:
        """The value as a tracer, inside a function given to `emit`."""
        # It goes by its number, or JAX's caches would keep the graph alive.
        loaded = self.graph.journal.loaded
        loaded.append(self)
        return load_p.bind(aval=self.aval, number=len(loaded) - 1)


class Node(Scheduled):
    """An equation. Each of its bodies has one input for each of its operands.

    Attributes:
        consts, carries: The operands of a loop are its constants, its carries and then its `xs`.
            Its results are its carries and then its `ys`.
        after: The previous node with an effect, if this has one.
        is_new: Whether a rule has made it.
        masks_itself: Whether the body of a `while` leaves alone the elements of a batch whose test
            is false, as the loop would otherwise do for it.
    """

    __slots__ = (
        *("after", "alive", "bodies", "carries", "consts", "eqn", "graph", "is_new"),
        *("masks_itself", "name", "operands", "params", "results"),
    )

    def __init__(self, name: str, eqn: JaxprEqn, graph: "Graph") -> None:
        super().__init__()
        self.name = name
        self.eqn = eqn
        self.params = eqn.params
        self.graph = graph
        self.operands: list[Value] = []
        self.results: list[Value] = []
        self.bodies: list[Graph] = []
        self.consts = self.carries = 0
        self.after: Node | None = None
        self.alive = True
        self.is_new = False
        self.masks_itself = False

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def needs(self) -> Iterator["Node"]:
        """The nodes that must run before this one."""
        if self.after:
            yield self.after
        for operand in self.operands:
            if operand.node:
                yield operand.node

    def positions(self, value: Value) -> list[int]:
        """Where `value` is among the operands."""
        found = [-1]
        for _ in range(value.users.get(self, 0)):
            found.append(self.operands.index(value, found[-1] + 1))
        return found[1:]

    def insert(self, position: int, value: Value) -> None:
        """Adds an operand, which may belong to a graph around this one."""
        value = self.graph.capture(value)
        if value.node and value.position >= self.position:
            self.graph.move_before(value.node, self)
        self.operands.insert(position, value)
        value.users[self] = value.users.get(self, 0) + 1
        self.graph.journal.changed.append(value)

    def pop(self, position: int) -> Value:
        """Removes an operand."""
        value = self.operands.pop(position)
        value.users[self] -= 1
        if not value.users[self]:
            del value.users[self]
        self.graph.journal.released.append(value)
        return value

    def set(self, position: int, value: Value) -> None:
        """Replaces an operand with another of its type."""
        old = self.pop(position)
        if (old.shape, old.dtype) != (value.shape, value.dtype):
            raise TypeError(f"{value.aval} can't stand in for {old.aval}.")
        self.insert(position, value)


class Graph:
    """The nodes of one jaxpr. Its outputs are the operands of the node `output`.

    Attributes:
        parent: The node of which this is a body.
        consts: The arrays that it closes over, which are not among its `inputs`.
    """

    def __init__(self, jaxpr: Jaxpr, output: JaxprEqn, parent: Node | None) -> None:
        self.parent = parent
        self.journal: Journal = parent.graph.journal if parent else Journal()
        self.debug_info = jaxpr.debug_info
        self.input_types = [var.aval for var in jaxpr.invars]
        self.output_types = [atom.aval for atom in jaxpr.outvars]
        self.is_closed = hasattr(jaxpr, "consts")
        self.inputs: list[Value] = []
        self.consts: dict[int, Value] = {}  # by the id of the array
        self.output = Node("output", output, self)
        self.last_effect: Node | None = None
        self.computed: dict[object, Node] = {}  # new nodes by what they compute, to share them
        self._literals: dict[object, Value] = {}
        self._schedule = Schedule(self.output)

    @property
    def is_open(self) -> bool:
        """Whether it can use the values of the graph around it."""
        return self.parent is not None and self.parent.name in CONTROL_FLOW

    def nodes(self) -> list[Node]:
        """The nodes, without `output`, in an order in which they can run."""
        return list(self._schedule)[:-1]

    def add(self, node: Node, operands: Sequence[Value], before: Node) -> None:
        """Adds `node` just in front of `before`, or as soon after that as its operands allow."""
        operands = [self.capture(x) for x in operands]
        for needed in (node.after, *(x.node for x in operands)):
            if needed and needed.position >= before.position:
                assert needed.following is not None
                before = needed.following
        self._schedule.insert(node, before)
        for value in operands:
            node.insert(len(node.operands), value)

    def remove(self, node: Node) -> None:
        """Drops a node that nothing uses."""
        self._schedule.remove(node)
        while node.operands:
            node.pop(-1)
        _mark_dead(node)

    def replace(self, old: Value, new: Value, users: Iterable[Node] | None = None) -> None:
        """Has `users`, by default all of them, use `new` in place of `old`."""
        for user in list(old.users if users is None else users):
            for position in user.positions(old):
                user.set(position, new)

    def literal(self, constant: object, aval: AbstractValue) -> Value:
        """A constant that is written into the equations that use it."""
        key: object = id(constant)
        if isinstance(constant, int | float | np.generic | np.ndarray) and not np.ndim(constant):
            dtype = aval.dtype  # type: ignore[attr-defined]
            key = dtype, np.asarray(constant).dtype, np.asarray(constant).tobytes()
        if key not in self._literals:
            self._literals[key] = Value(aval, self, constant=constant)
        return self._literals[key]

    def capture(self, value: Value) -> Value:
        """`value`, of this graph or of one around it, as this graph sees it."""
        if value.graph is self:
            return value
        if value.constant is not None and id(value.constant) not in value.graph.consts:
            return self.literal(value.constant, value.aval)
        node = self.parent
        if node is None or not self.is_open:
            raise ValueError("A graph can use only the values of the loops and branches around it.")
        value = node.graph.capture(value)
        first, stop = (1, len(node.operands)) if node.name == "cond" else (0, node.consts)
        for position in node.positions(value):
            if first <= position < stop:
                return self.inputs[position]
        node.insert(stop, value)
        if node.name in LOOPS:
            node.consts += 1
        for body in node.bodies:
            body.inputs.insert(stop, Value(value.aval, body))
        return self.inputs[stop]

    def depends_on(self, node: Node, earlier: Node) -> bool:
        """Whether `node` is `earlier`, or can only run after it."""
        return node is earlier or earlier in _needed_since(node, earlier)

    def move_before(self, node: Node, before: Node) -> None:
        """Moves `node`, with whatever it needs, in front of `before`."""
        needed = _needed_since(node, before)
        if before in needed:
            raise ValueError(f"A {before.name} can't use what is computed from its own result.")
        for moved in sorted(needed, key=lambda x: x.position):
            self._schedule.remove(moved)
            self._schedule.insert(moved, before)


def _needed_since(node: Node, since: Node) -> set[Node]:
    """`node` and all that it needs, as far as they don't come before `since`. It stops at that."""
    found: set[Node] = set()
    stack = [node]
    while stack and since not in found:
        node = stack.pop()
        if node.position >= since.position and node not in found:
            found.add(node)
            stack.extend(node.needs)
    return found


def _mark_dead(node: Node) -> None:
    node.alive = False
    for body in node.bodies:
        body.output.alive = False
        for inner in body.nodes():
            _mark_dead(inner)


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """`graph`, and each body within it at any depth."""
    yield graph
    for node in graph.nodes():
        for body in node.bodies:
            yield from graphs_in(body)

"""How to compute a saved value again from less: a version of a buffer, and a few small values."""

from collections.abc import Container

from stateops._rewrite.ir.control import Carry, captured_from, is_within, outermost
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.values import COMPARISONS, DEPTH, ELEMENTWISE, known, unreshaped
from stateops._rewrite.ir.versions import NESTED_SELECTS, Reach, step_to
from stateops._rewrite.ir.writes import WRITES
from stateops._rewrite.simplify.undo.log import History

_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("slice", "dynamic_slice", "rev", "iota"),
}
_MASKS = {*COMPARISONS, "and", "or", "not", "broadcast_in_dim"}
_LIGHT = {
    *_MOVES,
    *_MASKS,
    "add",
    "add_any",
    "sub",
    "mul",
    "neg",
    "convert_element_type",
    "select_n",
}
_MOST_NODES = 32
_SMALL = 8  # a value is saved as it is if it has this many times fewer elements


class Recipe:
    """The nodes that make `saved`, in the body of `scan` or in a branch within it.

    Attributes:
        nodes: Those to run again, in order.
        versions: The versions of carries that they start from, each with the history of its carry.
        small: The values to save instead.
        constants: The values that are the same in every iteration.
        is_complete: Whether that is all that `saved` needs.
    """

    def __init__(self, scan: Node, saved: Value, carried: Container[Value]) -> None:
        """`carried` has the versions that the later loop has been given already."""
        self.saved = saved
        self.nodes: list[Node] = []
        self.versions: dict[Value, History] = {}
        self.small: list[Value] = []
        self.constants: list[Value] = []
        self._scan, self._carried = scan, carried
        self._seen: set[Value] = set()
        self.is_complete = self._add(saved)

    @property
    def is_worth_it(self) -> bool:
        """Whether running it beats keeping a stack. Ordinary activations are left to JAX."""
        if self.versions or any(node.name in WRITES for node in self.nodes):
            return True
        is_light = all(node.name in _LIGHT or _is_outer_product(node) for node in self.nodes)
        return is_light and all(
            _is_small(x, self.saved) or known(x) is not None for x in self.constants
        )

    def _add(self, value: Value) -> bool:
        if value in self._seen:
            return True
        self._seen.add(value)
        if self._is_constant(value):
            self.constants.append(value)
            return True
        if _is_small(value, self.saved) and not self._is_mask(value):
            self.small.append(value)
            return True
        if outer := captured_from(value):
            return self._add(outer)
        if history := self._history(value):
            self.versions[value] = history
            return True
        node = value.node
        if node is None or len(self._seen) > 4 * _MOST_NODES:
            return False
        if not _is_cheap(node) and not self._scores_a_version(node):
            return False
        if not all(map(self._add, node.operands)):
            return False
        self.nodes.append(node)
        return len(self.nodes) <= _MOST_NODES

    def _scores_a_version(self, node: Node) -> bool:
        """Whether `node` is a thin product with a version that the later loop reads anyway."""
        if node.name != "dot_general":
            return False
        version = max(node.operands, key=lambda x: x.size)
        outputs = self._scan.bodies[0].output.positions(version)
        is_saved = any(position >= self._scan.carries for position in outputs)
        if not _is_small(node.results[0], version) or not (is_saved or version in self._carried):
            return False
        return self._history(version) is not None

    def _is_constant(self, value: Value) -> bool:
        if value.constant is not None:
            return True
        return not is_within(outermost(value).graph, self._scan.bodies[0])

    def _is_mask(self, value: Value, depth: int = DEPTH) -> bool:
        """Whether `value` compares constants, such as positions, with a few numbers."""
        node = value.node
        if node is None or node.name not in _MASKS or value.size < _SMALL or not depth:
            return False
        return all(
            self._is_constant(x) or _is_small(x, value) or self._is_mask(x, depth - 1)
            for x in node.operands
        )

    def _history(self, value: Value) -> History | None:
        """The history of the carry of which `value` is a version on the way to the next one."""
        origin = value
        while True:
            origin = unreshaped(origin)
            if outer := captured_from(origin):
                origin = outer
            elif step := step_to(origin, Reach(NESTED_SELECTS)):
                origin = step.old
            else:
                break
        carry = Carry.of_input(origin)
        if carry is None or carry.loop is not self._scan:
            return None
        history = History.of(carry)
        return history if value in history.versions() else None


def _is_small(value: Value, saved: Value) -> bool:
    return _SMALL * value.size <= saved.size


def _is_outer_product(node: Node) -> bool:
    return node.name == "dot_general" and not node.params["dimension_numbers"][0][0]


def _is_cheap(node: Node) -> bool:
    """Whether `node` costs about as much as to store its result and to load it again."""
    if node.has_effects or len(node.results) != 1:
        return False
    return (
        node.name in ELEMENTWISE
        or node.name in _MOVES
        or node.name in WRITES
        or _is_outer_product(node)
    )

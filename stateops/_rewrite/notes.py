"""The record of what `in_place` did and missed, which `explain` reports."""

import dataclasses
import re

from jax.extend import source_info_util

from stateops._rewrite.ir.control import Carry, input_position
from stateops._rewrite.ir.graph import Node, Value


@dataclasses.dataclass(frozen=True)
class Note:
    """A rewrite that was made, or that had to be missed."""

    rule: str
    made: bool
    reason: str
    source_info: source_info_util.SourceInfo | None = None
    argument: int | None = None  # the position among the jaxpr's inputs of the buffer, if it is one
    carry_size: int | None = None  # how many elements it has, if the rule looked at a loop's carry

    @property
    def source(self) -> str:
        """The nearest `file:line` outside JAX."""
        if self.source_info is None:
            return ""
        return re.sub(r"(:\d+)(:\d+)? \(.*", r"\1", source_info_util.summarize(self.source_info))


class Notary:
    """Makes the notes of one run."""

    def __init__(self) -> None:
        self._arguments: dict[Value, int | None] = {}

    def note(self, rule: str, made: bool, reason: str, at: Value, buffer: Value | None) -> Note:
        node = at.node or next(iter(at.users), None)
        source_info = node.eqn.source_info if node and node.name != "output" else None
        carry_size = at.size if Carry.of(at) else None
        return Note(rule, made, reason, source_info, self._argument(buffer), carry_size)

    def _argument(self, value: Value | None) -> int | None:
        """The input of the outermost graph of which `value` is a version or a part."""
        trail, found = [], None
        while value is not None:
            if value in self._arguments:
                found = self._arguments[value]
                break
            trail.append(value)
            if value.node:
                value = _earlier(value.node, value)
                continue
            position, parent = input_position(value), value.graph.parent
            if position is None or parent is None:
                found = position
                break
            value = parent.operands[position]
        self._arguments.update(dict.fromkeys(trail, found))
        return found


def _earlier(node: Node, value: Value) -> Value | None:
    """The operand that `value` most likely comes from."""
    if carry := Carry.of(value):
        return carry.initial
    alike = [x for x in node.operands if x.size >= value.size]
    if node.name == "ragged_copy":
        alike.reverse()
    return next((x for x in alike if x.dtype == value.dtype), alike[0] if alike else None)

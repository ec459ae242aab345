"""Runs the rewrites over a jaxpr, and keeps a list of those that it made and missed."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jax.extend import source_info_util

from stateops._dispatch.target import Target
from stateops._rewrite import branches, dtypes, fusion, layers, masks, reads, selects, sparse
from stateops._rewrite.graph import Graph, Missed, Node, Value
from stateops._rewrite.writes import WRITES

# A rule returns the buffer whose update it rewrote, or `None` if the node isn't of its kind. It
# raises `Missed` before it has changed anything.
Rule = Callable[..., Value | None]

_RULES: dict[str, tuple[Rule, ...]] = {
    "select_n": (selects.mask_writes, masks.write_rows),
    "while": (selects.unbatch_test,),
    "scan": (layers.carry_layers,),
    "convert_element_type": (dtypes.cast_rows,),
    **dict.fromkeys(("scatter", "dynamic_update_slice"), (layers.put_back,)),
    **dict.fromkeys(("stack", "concatenate"), (layers.restack,)),
}
_DONE: dict[Rule, str] = {
    selects.mask_writes: "a select between buffers became a masked write",
    selects.unbatch_test: "a batched loop masks its writes",
    masks.write_rows: "a mask became a row write",
    layers.carry_layers: "a stack of layers moved to the carry of its scan",
    layers.put_back: "a layer is written inside its stack",
    layers.restack: "the layers are written inside their stack",
    sparse.update_rows: "a sparse update touches only its rows",
    branches.split_cond: "each branch that writes has a cond of its own",
    dtypes.cast_rows: "only the written rows are cast",
    dtypes.use_kernel: "a write goes through the kernel of sequence_slice",
    fusion.write_once: "a write is not repeated inside a reader of its result",
    reads.order_reads: "the reads of the old value come before the write",
}


@dataclasses.dataclass(frozen=True)
class Note:
    """A rewrite that was made, or that had to be missed."""

    rule: str
    made: bool
    reason: str
    source: str  # the nearest `file:line` outside JAX
    argument: int | None  # the position among the jaxpr's inputs of the buffer, if it is one


def rewrite(jaxpr: Any, target: Target) -> tuple[Any, list[Note]]:
    """The closed `jaxpr` rewritten for `target`, or itself if nothing applies, and the notes."""
    try:
        graph = Graph(jaxpr)
    except Missed as missed:
        return jaxpr, [Note("rewrite", False, str(missed), "", None)]
    run = _Run(target)
    run.simplify(graph)
    run.missed = {key: note for key, note in run.missed.items() if key[0].alive}
    run.finish(graph)
    return graph.to_jaxpr() if run.made else jaxpr, [*run.made, *run.missed.values()]


class _Run:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.made: list[Note] = []
        self.missed: dict[tuple[Any, ...], Note] = {}

    def simplify(self, graph: Graph) -> None:
        """Turns whole-buffer updates into writes, innermost first, until no rule applies."""
        count = None
        while count != len(self.made):
            count = len(self.made)
            for node in graph.nodes():
                for body in node.bodies:
                    self.simplify(body)
                for rule in _RULES.get(node.name, ()):
                    self.attempt(rule, graph, node)
                if node.name in sparse.UPDATES:
                    self.attempt(sparse.update_rows, graph, node, self.target)

    def finish(self, graph: Graph) -> None:
        """Makes the writes ones that XLA does in place. That hides them from the other rules.

        XLA copes with a plain read beside a write, so a healthy program is left as it is. It often
        doesn't with those that rules add, so once any rewrite is made, every read is ordered here.
        """
        for node in graph.nodes():
            if node.name == "cond":
                self.attempt(branches.split_cond, graph, node, self.target)
            if node.name in WRITES:
                self.attempt(dtypes.use_kernel, graph, node, self.target)
        for node in graph.nodes():
            for position in reads.overwritten(node):
                self.attempt(reads.order_reads, graph, node, self.target, position, bool(self.made))
            for body in node.bodies:
                self.finish(body)
        for node in graph.nodes():
            if node.name in WRITES:
                self.attempt(fusion.write_once, graph, node, self.target, bool(self.made))

    def attempt(self, rule: Rule, graph: Graph, node: Node, *args: Any) -> None:
        def note(made: bool, reason: str, buffer: Value | None) -> Note:
            source = re.sub(
                r"(:\d+)(:\d+)? \(.*", r"\1", source_info_util.summarize(node.eqn.source_info)
            )
            return Note(rule.__name__, made, reason, source, _argument(graph, buffer))

        self.missed.pop((node, rule, *args), None)
        try:
            if node.alive and (buffer := rule(graph, node, *args)):
                self.made.append(note(True, _DONE[rule], buffer))
                graph.prune()
        except Missed as missed:
            self.missed[node, rule, *args] = note(False, str(missed), missed.buffer)


def _argument(graph: Graph, value: Value | None) -> int | None:
    """The input of the outermost graph of which `value` is a version or a part."""
    while value and (node := value.node):
        if value in node.results[: node.carries]:
            value = node.operands[node.consts + node.results.index(value)]
        else:
            alike = [x for x in node.operands if x.size >= value.size]
            dtype = value.dtype
            value = next((x for x in alike if x.dtype == dtype), alike[0] if alike else None)
    if value not in graph.inputs:
        return None
    position = graph.inputs.index(value)
    if graph.parent is None:
        return position
    return _argument(graph.parent[0], graph.parent[1].operands[position])

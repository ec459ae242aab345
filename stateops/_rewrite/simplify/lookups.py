"""A lookup in an elementwise result that nothing uses whole looks up the operands instead.

`(a * b)[i]` is `a[i] * b[i]`, so this is always safe. XLA often does the same, but the other rules
then see which buffers are read.
"""

import functools

import numpy as np
from jax import Array

from stateops._core import bits
from stateops._rewrite.ir.from_jaxpr import clone, emit
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.reads import READS, Read, reads_little
from stateops._rewrite.ir.thresholds import is_large, is_minor
from stateops._rewrite.ir.values import ELEMENTWISE, apply, spelled_out, varies
from stateops._rewrite.ir.writes import RaggedWrite
from stateops._rewrite.rule import Context, Rewrite, Stage, rule

_MOST_LOOKUPS = 4  # their number could otherwise double with each operation that they pass


@rule([*READS, "ragged_take"], Stage.SIMPLIFY, done=None)
def look_up_operands(result: Value, context: Context) -> Rewrite | None:
    """Matches a read of a few rows of such a result."""
    node = result.node
    if node is None or result is not node.results[0]:
        return None
    buffer = node.operands[0]
    maker = buffer.node
    if maker is None or maker.name not in ELEMENTWISE or not is_large(buffer):
        return None
    if len(buffer.users) > _MOST_LOOKUPS:
        return None
    if not all(reads_little(buffer, x) or _only_takes(x, maker) for x in buffer.users):
        return None
    reads = [read for user in buffer.users if (read := Read.of(user.results[0]))]
    if not is_minor(sum(read.result.size for read in reads), buffer.size):
        return None

    def replace() -> None:
        if read := Read.of(result):
            new = emit(node, functools.partial(_read_operands, read, maker))
        else:
            mask, *cases = maker.operands
            taken = [clone(node, [x, *node.operands[1:]], node.graph)[0] for x in cases]
            new = emit(node, functools.partial(_either_taken, mask, *taken))
        result.graph.replace(result, new)

    return Rewrite(buffer, replace)


def _is_either(node: Node) -> bool:
    return (
        node.name == "select_n" and len(node.operands) == 3 and node.operands[0].dtype == np.bool_
    )


def _only_takes(node: Node, select: Node) -> bool:
    """Whether `node` is a transposed ragged copy that only reads, within lanes of `select`."""
    if node.name != "ragged_take" or node.results[1].users or not _is_either(select):
        return False
    return RaggedWrite.from_node(node).can_mask(varies(select.operands[0]))


def _read_operands(read: Read, maker: Node) -> Array:
    windows = read.load()
    operands = [windows.sample(x) for x in maker.operands]
    if _is_either(maker):
        mask, if_false, if_true = operands
        return read.arrange(windows, bits.select(mask, if_true, if_false))
    return read.arrange(windows, apply(maker, operands))


def _either_taken(mask: Value, if_false: Value, if_true: Value) -> Array:
    """The mask varies only along the batch, with which both the buffer and what is taken start."""
    lanes = spelled_out(mask)
    leading = lanes.shape[: 1 + max(varies(mask), default=-1)]
    lanes = lanes.reshape(leading + (1,) * (len(if_true.shape) - len(leading)))
    return bits.select(lanes, if_true.load(), if_false.load())

"""The sizes from which a rewrite pays."""

import math
from collections.abc import Sequence

import numpy as np

from stateops._core import arrays
from stateops._rewrite.ir.graph import Node, Value

LARGE_BYTES = arrays.LARGE_BYTES
# Finding a window costs about as much as streaming through this many elements.
WINDOW_COST = 32
# Merging repeated indices and then visiting their rows costs this many times a plain visit.
MERGE_COST = 2
# A pass before a loop and one after it pay if they save this many inside it.
AMORTISED = 4
# To skip a block in a ragged copy must cost far less than to copy it.
LEAST_BLOCK_BYTES = 1 << 10
LEAST_BLOCK_BYTES_WITHOUT_KERNEL = 16 << 10
_LONG_LOOP = 64  # what a `while` is taken to be


def is_large(value: Value) -> bool:
    """Whether `value` is an array of numbers that is worth not copying."""
    if value.size < 2 or not isinstance(value.dtype, np.dtype):
        return False
    return value.size * value.dtype.itemsize >= LARGE_BYTES and value.on_device


def is_minor(part: int, whole: int) -> bool:
    """Whether to read and write `part` elements costs no more than to write `whole` of them."""
    return 2 * part <= whole


def is_sparse(buffer: Value, count: int, sizes: Sequence[int]) -> bool:
    """Whether to visit `count` windows costs clearly less than one pass over `buffer`."""
    return is_minor(count * (math.prod(sizes) + WINDOW_COST), buffer.size)


def iterations(loop: Node) -> int:
    """How often the body of `loop` is taken to run."""
    return loop.params.get("length", _LONG_LOOP)


def is_amortised(saved: int, spent: int = 1) -> bool:
    """Whether to spend this much before a loop, and again after it, to save that much inside."""
    return saved >= AMORTISED * spent


def is_a_block(nbytes: int, has_kernel: bool) -> bool:
    """Whether this many bytes are worth a segment of their own in a ragged copy."""
    return nbytes >= (LEAST_BLOCK_BYTES if has_kernel else LEAST_BLOCK_BYTES_WITHOUT_KERNEL)

"""The sizes and shares on which verdicts turn."""

import dataclasses

from stateops._core.arrays import LARGE_BYTES

# The largest share of exceptions with which an array still counts as holding one constant.
FEW = 1 / 8
# A gradient that is nonzero in more than this share of a table gains little from being sparse.
SPARSE_GRADIENT = 1 / 64
# An operation that writes less than this share of a buffer isn't taken for the cause of a pass.
NOTABLE = 1 / 4


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user may set. `explain` documents them."""

    min_bytes: int = LARGE_BYTES
    strict: bool = False


def is_most(part: float, whole: float) -> bool:
    """Whether `part` of a buffer stands for all of it. Half does, as when two halves swap."""
    return 2 * part >= whole


def is_a_pass(written: float, whole: float) -> bool:
    """Whether to write this much costs about as much as to write the whole buffer."""
    return 2 * written > whole


def is_about(size: int, other: int) -> bool:
    """Whether two arrays could be one buffer, as it is and padded, cut or doubled for a shift."""
    return is_most(size, other) and is_most(other, size)

"""Refusing queries that lack the `n` of the padded rows that were appended for them.

Without `n`, a short slot's queries would be matched with the wrong rows. The cache can't store `n`
without a new leaf, which Orbax wouldn't find in older checkpoints. So it is a note on `lengths`,
which holds in eager code and within one trace.
"""

import numpy as np
from jax import Array

from stateops._buffers.notes import Notes
from stateops._core.checks import Indices, are_known

# For each layer whose last rows were padded, their `T`. `None` stands for any layer.
_padded: Notes[dict[int | None, int]] = Notes()


def note_append(
    before: Array, after: Array, rows: Array, n: Indices, layer: Indices | None
) -> None:
    """Notes whether the append that turned the lengths `before` into `after` had padding."""
    padded = dict(_padded.get(before, {}))
    padded.pop(_known(layer), None)
    if rows.ndim == 4 and rows.shape[1] > 1:  # a single query has one row to match
        tokens = rows.shape[1]
        is_full = are_known(n) and np.all(n == tokens)
        if not is_full:
            padded[_known(layer)] = tokens
    if padded:
        _padded.set(after, padded)


def carry_over(before: Array, after: Array) -> None:
    """Keeps the note through a method that appends nothing."""
    if padded := _padded.get(before, {}):
        _padded.set(after, padded)


def require_none(lengths: Array, queries: int, layer: Indices | None) -> None:
    """Refuses `queries` without an `n`, if as many rows were last appended with padding."""
    wanted = _known(layer)
    for appended, tokens in _padded.get(lengths, {}).items():
        if tokens == queries and (wanted is None or appended in (None, wanted)):
            raise ValueError(
                f"The last append had an n, so some of its {tokens} rows for each slot may be "
                "padding. Pass the same n here, to say which queries are real."
            )


def _known(layer: Indices | None) -> int | None:
    if layer is None or not are_known(layer):
        return None
    return int(layer)

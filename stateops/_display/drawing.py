"""`draw_sequence_slice`: a picture of the segments of a call."""

import dataclasses
from typing import Any

import numpy as np

from stateops._core.checks import are_known
from stateops._core.indices import MAX_INDEX
from stateops._core.segments import read_segments
from stateops._core.types import ArrayInput, ArraySpec
from stateops._display import svg
from stateops._display.faults import judge
from stateops._display.summary import VERBATIM

_DRAWN = 200  # the most segments in the picture
_LISTED = 12  # and in the list under it


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing:
    """A picture in a notebook, and a list of the segments anywhere else. `svg` is its source."""

    svg: str
    _text: str

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return f'<div class="{VERBATIM}">{self.svg}</div>'


def draw_sequence_slice(
    source: ArraySpec,
    destination: ArraySpec,
    n: ArrayInput,
    source_offset: ArrayInput,
    destination_offset: ArrayInput,
) -> Drawing:
    """Draws which rows a call of `sequence_slice` would copy where, with bad segments in red.

    Nothing is copied, and a bad segment doesn't raise.

    Args:
        source: An array, a `jax.ShapeDtypeStruct` or a number of rows. Its values aren't read.
        destination: The same.
        n: As for `sequence_slice`, but not traced.
        source_offset: The same.
        destination_offset: The same.

    Returns:
        An object that a notebook shows as a picture and that prints as a list. Its `svg` is the
        text of an SVG file.

    Examples:
        >>> so.draw_sequence_slice(8, 4, [2, 3], [0, 2], [0, 2])
        segments: 2, bad: 1
        0: source[0:2] -> destination[0:2]
        1: source[2:5] -> destination[2:5], BAD: ends past the destination
    """
    rows = _rows(source, "source"), _rows(destination, "destination")
    indices = read_segments(n, source_offset, destination_offset)
    if not are_known(*indices):
        raise TypeError(
            "draw_sequence_slice needs the values of the indices, but they are traced or on "
            "another process. Call it outside jit, on indices that the step returns."
        )
    segments = judge(rows, indices)
    bad = [x for x in segments if x.faults]
    good = [x for x in segments if not x.faults]
    ranked = bad + good  # bad segments are the last to be left out
    lines = [svg.Line(f"segments: {len(segments):,}, bad: {len(bad):,}")]
    for segment in sorted(ranked[:_LISTED], key=lambda x: x.number):
        lines.append(svg.Line(str(segment), svg.colour_of(segment)))
    if len(segments) > _LISTED:
        rest = f"... {len(segments) - _LISTED:,} more"
        if len(segments) > _DRAWN:
            rest += f", of which {len(segments) - _DRAWN:,} aren't drawn"
        lines.append(svg.Line(rest))
    text = "\n".join(line.text for line in lines)
    return Drawing(svg.picture(rows, ranked[:_DRAWN], lines), text)


def _rows(x: Any, name: str) -> int:
    shape: tuple[int, ...]
    if isinstance(x, int | np.integer):
        shape = (int(x),)
    else:
        shape = getattr(x, "shape", None) or np.shape(x)
    if not shape or not 0 <= shape[0] < MAX_INDEX:
        raise ValueError(f"{name} must have an axis of rows, or be a number of rows; got {x!r}.")
    return int(shape[0])

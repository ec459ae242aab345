"""`draw_sequence_slice`: a picture of the segments of a call."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stateops._core.checks import are_known
from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Rows, clip, read_segments
from stateops._core.types import ArrayInput, ArraySpec
from stateops._display.summary import AMBER, BLUE, GREEN, GREY, RED, VERBATIM

_COLOURS = (BLUE, GREEN, AMBER, "#9468d8", "#1fa3a3")  # red is for faults
_DRAWN, _LISTED = 200, 12  # the most segments in the picture, and in the list under it
# Pixels: the left edge and the width of a strip, the room for an overrun, and the heights.
_LEFT, _WIDTH, _MARGIN, _STRIP, _LINE = 40, 600, 36, 20, 18
_SOURCE_Y, _DESTINATION_Y, _LIST_Y = 38, 132, 212


class _Segment(NamedTuple):
    number: int
    n: int
    read: int
    at: int
    copied: int
    faults: tuple[str, ...]
    clash: tuple[int, int] | None  # rows that an earlier segment writes too

    @property
    def colour(self) -> str:
        return RED if self.faults else _COLOURS[self.number % len(_COLOURS)]

    def __str__(self) -> str:
        read, at = (f"[{x}:{x + self.n}]" for x in (self.read, self.at))
        what = f"source{read} -> destination{at}" if self.n > 0 else f"n={self.n}"
        return f"{self.number}: {what}" + (f", BAD: {'; '.join(self.faults)}" * bool(self.faults))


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
    segments = _judged(rows, *indices)
    bad = sum(bool(x.faults) for x in segments)
    # Bad segments are the last to be left out.
    ranked = sorted(segments, key=lambda x: not x.faults)
    listed = sorted(ranked[:_LISTED])
    lines = [(f"segments: {len(segments):,}, bad: {bad:,}", "")]
    lines += [(str(x), x.colour) for x in listed]
    if rest := len(segments) - len(listed):
        hidden = f", of which {len(segments) - _DRAWN:,} aren't drawn" * (len(segments) > _DRAWN)
        lines.append((f"... {rest:,} more{hidden}", ""))
    return Drawing(_svg(rows, ranked[:_DRAWN], lines), "\n".join(text for text, _ in lines))


def _rows(x: Any, name: str) -> int:
    shape = (x,) if isinstance(x, int | np.integer) else getattr(x, "shape", None) or np.shape(x)
    if not shape or not 0 <= shape[0] < MAX_INDEX:
        raise ValueError(f"{name} must have an axis of rows, or be a number of rows; got {x!r}.")
    return int(shape[0])


def _judged(rows: Rows, *indices: np.ndarray) -> list[_Segment]:
    """Each segment, with the reasons for which `sequence_slice` would refuse it."""
    copied = clip(np, rows, *indices).n.tolist()
    n, read, at = (list(map(int, x)) for x in indices)
    rivals, clashes, furthest, end = {}, {}, 0, 0
    for i in sorted((i for i, count in enumerate(copied) if count), key=at.__getitem__):
        if at[i] < end:
            rivals[i], clashes[i] = furthest, (at[i], min(end, at[i] + copied[i]))
            rivals.setdefault(furthest, i)
        if at[i] + copied[i] > end:
            furthest, end = i, at[i] + copied[i]

    def faults(i: int) -> Iterator[str]:
        if n[i] and min(n[i], read[i], at[i]) < 0:
            yield "negative, so nothing is copied"
        elif n[i]:
            for name, start, size in (
                ("source", read[i], rows[0]),
                ("destination", at[i], rows[1]),
            ):
                if start + n[i] > size:
                    yield f"ends past the {name}"
        if i in rivals:
            yield f"overlaps {rivals[i]}"

    return [
        _Segment(i, n[i], read[i], at[i], copied[i], tuple(faults(i)), clashes.get(i))
        for i in range(len(n))
    ]


class _Strip(NamedTuple):
    """The rows of one array, left to right."""

    name: str
    rows: int
    scale: float
    y: int

    def x(self, row: int) -> float:
        row = max(-MAX_INDEX, min(row, MAX_INDEX))
        return round(_LEFT + max(-_MARGIN, min(row * self.scale, _WIDTH + _MARGIN)), 1)

    def span(self, start: int, stop: int) -> tuple[float, float]:
        """Left and right, never too close to see."""
        return min(self.x(start), self.x(stop) - 2), self.x(stop)

    def box(self, start: int, stop: int, style: str) -> str:
        left, right = self.span(start, stop)
        return f'<rect x="{left}" y="{self.y}" width="{right - left:g}" height="{_STRIP}" {style}/>'

    def frame(self, edges: list[int], outward: int) -> Iterator[str]:
        """The outline, the name, and the numbers of as many `edges` as have room."""
        yield self.box(0, self.rows, f'fill="none" stroke="{GREY}"')
        for row in range(1, self.rows if self.scale >= 6 else 0):
            yield f'<path d="M{self.x(row)} {self.y}v{_STRIP}" stroke="{GREY}" opacity=".5"/>'
        middle = self.y + _STRIP // 2 + 4
        name = f"{self.name}, {self.rows:,} rows"
        yield f'<text x="{_LEFT}" y="{middle + 33 * outward}" font-weight="bold">{name}</text>'
        placed: list[int] = []
        for row in (row for row in (0, self.rows, *edges) if 0 <= row <= self.rows):
            room = (3.5 * len(f"{row} {other}") for other in placed)
            if all(abs(self.x(row) - self.x(other)) > next(room) for other in placed):
                placed.append(row)
                place = f'x="{self.x(row)}" y="{middle + 18 * outward}" text-anchor="middle"'
                yield f'<text {place} font-size="11">{row}</text>'


def _shapes(source: _Strip, destination: _Strip, x: _Segment) -> Iterator[str]:
    """The rows that are copied, filled, and those that are left out, dashed."""
    filled = f'fill="{x.colour}" fill-opacity=".55" stroke="{x.colour}"'
    dashed = f'fill="none" stroke="{RED}" stroke-dasharray="3 3"'
    top, bottom = source.y + _STRIP, destination.y
    middle = (top + bottom) // 2
    for first, last, style in ((0, x.copied, filled), (x.copied, x.n, dashed)):
        if first < last:
            a, b = source.span(x.read + first, x.read + last)
            c, d = destination.span(x.at + first, x.at + last)
            down, up = f"C{a} {middle} {c} {middle} {c} {bottom}", f"C{d} {middle} {b} {middle} {b}"
            yield f'<path d="M{a} {top}{down}H{d}{up} {top}Z" {style} opacity=".5"/>'
            yield source.box(x.read + first, x.read + last, style)
            yield destination.box(x.at + first, x.at + last, style)
    if x.clash:
        yield destination.box(*x.clash, f'fill="{RED}" stroke="currentColor" stroke-width="2"')
    left, right = destination.span(x.at, x.at + x.copied)
    if right - left > 8 * len(str(x.number)):
        place = f'x="{(left + right) / 2:g}" y="{bottom - 5}" text-anchor="middle"'
        yield f"<text {place}>{x.number}</text>"


def _svg(rows: Rows, segments: list[_Segment], lines: list[tuple[str, str]]) -> str:
    # One scale for both strips, unless the shorter would be a sliver.
    scales = (_WIDTH / max(1, min(max(rows), 3 * size)) for size in rows)
    source = _Strip("source", rows[0], next(scales), _SOURCE_Y)
    destination = _Strip("destination", rows[1], next(scales), _DESTINATION_Y)
    real = [x for x in segments if x.n > 0]
    parts = [
        f"<g><title>{_arrow(str(x))}</title>{''.join(_shapes(source, destination, x))}</g>"
        for x in reversed(real)
    ]
    parts += source.frame([x.read + k for x in real for k in (0, x.n)], -1)
    parts += destination.frame([x.at + k for x in real for k in (0, x.n)], 1)
    for i, (text, colour) in enumerate(lines):
        y = _LIST_Y + i * _LINE
        if colour:
            parts.append(f'<rect x="{_LEFT}" y="{y - 10}" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{_LEFT + 16 * bool(colour)}" y="{y}">{_arrow(text)}</text>')
    width = _LEFT + max(_WIDTH + _LEFT, *(16 + 7 * len(text) for text, _ in lines))
    height = _LIST_Y + len(lines) * _LINE - 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" '
        'role="img" aria-label="The segments of a sequence_slice call" style="max-width:100%" '
        f'fill="currentColor" font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _arrow(text: str) -> str:
    """A line as SVG text. It holds only numbers and this file's words, which need no escaping."""
    return text.replace("->", "&#8594;")

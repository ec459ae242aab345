"""The picture of a `sequence_slice`: a strip for each array, ribbons between them, and a list."""

from collections.abc import Iterator
from typing import NamedTuple

from stateops._core.indices import MAX_INDEX
from stateops._core.segments import Rows
from stateops._display.faults import Segment
from stateops._display.summary import AMBER, BLUE, GREEN, GREY, RED

_COLOURS = (BLUE, GREEN, AMBER, "#9468d8", "#1fa3a3")  # red is for faults

# In pixels.
_LEFT = 40
_WIDTH = 600  # of a strip
_MARGIN = 36  # the room for an overrun
_STRIP = 20  # its height
_LINE = 18
_INDENT = 16  # of a line, after its colour
_CHARACTER = 7
_NARROWEST_RULED_ROW = 6
_SOURCE_Y, _DESTINATION_Y, _LIST_Y = 38, 132, 212

_ABOVE, _BELOW = -1, 1


class Line(NamedTuple):
    """A line of the list under the picture."""

    text: str
    colour: str | None = None


def colour_of(segment: Segment) -> str:
    """The colour of a segment's rows, and of its line."""
    if segment.faults:
        return RED
    return _COLOURS[segment.number % len(_COLOURS)]


def picture(rows: Rows, segments: list[Segment], lines: list[Line]) -> str:
    """The text of an SVG file. The first of `segments` is drawn on top."""
    source_rows, destination_rows = rows
    source = _Strip("source", source_rows, _scale(source_rows, rows), _SOURCE_Y)
    destination = _Strip(
        "destination", destination_rows, _scale(destination_rows, rows), _DESTINATION_Y
    )
    drawn = [x for x in segments if x.n > 0]
    parts = []
    for segment in reversed(drawn):
        shapes = "".join(_shapes(source, destination, segment))
        parts.append(f"<g><title>{_arrow(str(segment))}</title>{shapes}</g>")
    parts += source.frame([row for x in drawn for row in (x.read, x.read + x.n)], _ABOVE)
    parts += destination.frame([row for x in drawn for row in (x.at, x.at + x.n)], _BELOW)
    parts += _listing(lines)
    longest = max(len(line.text) for line in lines)
    width = _LEFT + max(_WIDTH + _LEFT, _INDENT + _CHARACTER * longest)
    height = _LIST_Y + len(lines) * _LINE - 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" '
        'role="img" aria-label="The segments of a sequence_slice call" style="max-width:100%" '
        f'fill="currentColor" font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _scale(own: int, rows: Rows) -> float:
    """The width of a row: the same in both strips, unless the shorter would be a sliver."""
    return _WIDTH / max(1, min(max(rows), 3 * own))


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

    def frame(self, edges: list[int], side: int) -> Iterator[str]:
        """The outline and, on one `side`, the name and as many numbers of `edges` as have room."""
        yield self.box(0, self.rows, f'fill="none" stroke="{GREY}"')
        if self.scale >= _NARROWEST_RULED_ROW:
            for row in range(1, self.rows):
                yield f'<path d="M{self.x(row)} {self.y}v{_STRIP}" stroke="{GREY}" opacity=".5"/>'
        middle = self.y + _STRIP // 2 + 4
        name = f"{self.name}, {self.rows:,} rows"
        yield f'<text x="{_LEFT}" y="{middle + 33 * side}" font-weight="bold">{name}</text>'
        placed: list[int] = []
        for row in (0, self.rows, *edges):
            if 0 <= row <= self.rows and all(self._apart(row, other) for other in placed):
                placed.append(row)
                place = f'x="{self.x(row)}" y="{middle + _LINE * side}" text-anchor="middle"'
                yield f'<text {place} font-size="11">{row}</text>'

    def _apart(self, row: int, other: int) -> bool:
        """Whether the numbers of two rows, each centred on its edge, leave a gap."""
        return abs(self.x(row) - self.x(other)) > _CHARACTER * len(f"{row} {other}") / 2


def _shapes(source: _Strip, destination: _Strip, segment: Segment) -> Iterator[str]:
    """The rows that are copied, filled, and those that are left out, dashed."""
    colour = colour_of(segment)
    filled = f'fill="{colour}" fill-opacity=".55" stroke="{colour}"'
    dashed = f'fill="none" stroke="{RED}" stroke-dasharray="3 3"'
    for first, last, style in ((0, segment.copied, filled), (segment.copied, segment.n, dashed)):
        if first < last:
            read = segment.read + first, segment.read + last
            written = segment.at + first, segment.at + last
            yield _ribbon(source.span(*read), destination.span(*written), style)
            yield source.box(*read, style)
            yield destination.box(*written, style)
    if segment.clash:
        style = f'fill="{RED}" stroke="currentColor" stroke-width="2"'
        yield destination.box(*segment.clash, style)
    left, right = destination.span(segment.at, segment.at + segment.copied)
    if right - left > (_CHARACTER + 1) * len(str(segment.number)):
        place = f'x="{(left + right) / 2:g}" y="{destination.y - 5}" text-anchor="middle"'
        yield f"<text {place}>{segment.number}</text>"


def _ribbon(upper: tuple[float, float], lower: tuple[float, float], style: str) -> str:
    """A curved band from a span of the source to one of the destination."""
    upper_left, upper_right = upper
    lower_left, lower_right = lower
    top, bottom = _SOURCE_Y + _STRIP, _DESTINATION_Y
    middle = (top + bottom) // 2
    down = f"C{upper_left} {middle} {lower_left} {middle} {lower_left} {bottom}"
    up = f"C{lower_right} {middle} {upper_right} {middle} {upper_right} {top}"
    return f'<path d="M{upper_left} {top}{down}H{lower_right}{up}Z" {style} opacity=".5"/>'


def _listing(lines: list[Line]) -> Iterator[str]:
    for i, line in enumerate(lines):
        x, y = _LEFT, _LIST_Y + i * _LINE
        if line.colour:
            yield f'<rect x="{x}" y="{y - 10}" width="10" height="10" fill="{line.colour}"/>'
            x += _INDENT
        yield f'<text x="{x}" y="{y}">{_arrow(line.text)}</text>'


def _arrow(text: str) -> str:
    """A line as SVG text. It holds only numbers and our own words, which need no escaping."""
    return text.replace("->", "&#8594;")

"""The segments of a drawing, each with the reasons for which `sequence_slice` would refuse it."""

import dataclasses

import numpy as np

from stateops._core.segments import Rows, Segments, clip


@dataclasses.dataclass
class Segment:
    """One segment, as the user gave it."""

    number: int
    n: int
    read: int
    at: int
    copied: int  # how many of its rows lie within both arrays
    rival: int | None = None  # the number of a segment that it overlaps
    clash: tuple[int, int] | None = None  # rows that an earlier segment writes too
    faults: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        if self.n > 0:
            source = f"source[{self.read}:{self.read + self.n}]"
            text = f"{self.number}: {source} -> destination[{self.at}:{self.at + self.n}]"
        else:
            text = f"{self.number}: n={self.n}"
        if self.faults:
            text += f", BAD: {'; '.join(self.faults)}"
        return text


def judge(rows: Rows, indices: Segments) -> list[Segment]:
    """Each segment of the known `indices`, with its faults."""
    copied = clip(np, rows, *indices).n
    segments = []
    for number, (n, read, at) in enumerate(zip(*indices, strict=True)):
        segments.append(Segment(number, int(n), int(read), int(at), int(copied[number])))
    _mark_overlaps(segments)
    for segment in segments:
        segment.faults = _faults(segment, rows)
    return segments


def _mark_overlaps(segments: list[Segment]) -> None:
    """Goes through the writes from left to right, and remembers the one that reaches furthest."""
    writes = sorted((x for x in segments if x.copied), key=lambda x: x.at)
    if not writes:
        return
    furthest = writes[0]
    for segment in writes[1:]:
        reach = furthest.at + furthest.copied
        end = segment.at + segment.copied
        if segment.at < reach:
            segment.rival = furthest.number
            segment.clash = segment.at, min(reach, end)
            if furthest.rival is None:
                furthest.rival = segment.number
        if end > reach:
            furthest = segment


def _faults(segment: Segment, rows: Rows) -> list[str]:
    if segment.n == 0:
        return []
    if min(segment.n, segment.read, segment.at) < 0:
        return ["negative, so nothing is copied"]
    source_rows, destination_rows = rows
    faults = []
    if segment.read + segment.n > source_rows:
        faults.append("ends past the source")
    if segment.at + segment.n > destination_rows:
        faults.append("ends past the destination")
    if segment.rival is not None:
        faults.append(f"overlaps {segment.rival}")
    return faults

"""Finds the passes over a large array in a compiled program, independently of `explain`."""

import math
import re
from typing import NamedTuple

_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_CALLS = r"(calls|to_apply|body|condition|branch_computations|\w+_computation)=(\{[^}]*|[^\s,]+)"
_IN_PLACE = {
    *("parameter", "get-tuple-element", "tuple", "bitcast", "opt-barrier", "call", "fusion"),
    *("while", "conditional", "scatter", "dynamic-update-slice", "custom-call"),
}
_REDUCES = {"reduce", "reduce-window", "dot"}
COLLECTIVES = ("all-", "collective-", "reduce-scatter")


class Pass(NamedTuple):
    op: str
    size: int
    loops: int  # how many it is inside
    in_branch: bool


def passes(compiled, least):
    """The operations that make or reduce an array of `least` elements or more."""
    computations, entry = {}, None
    for block in compiled.as_text().split("\n}"):
        if header := re.search(r"^(ENTRY )?%(\S+) \(.*\{$", block, re.MULTILINE):
            computations[header[2]] = _LINE.findall(block[header.end() :])
            entry = header[2] if header[1] else entry

    def visit(name, loops, in_branch):
        sizes = {}
        for result, shape, op, operands, attributes in computations[name]:
            shapes = re.findall(r"\[([\d,]*)\]", shape)
            sizes[result] = size = max(map(_size, shapes), default=0)
            if op in _REDUCES:
                size = max(sizes[x] for x in re.findall(r"%([^\s,]+)", operands))
            if size >= least and op not in _IN_PLACE:
                yield Pass(op, size, loops, in_branch)
            for _, names in re.findall(_CALLS, attributes):
                for inner in re.findall(r"%([^\s,]+)", names):
                    yield from visit(
                        inner, loops + (op == "while"), in_branch or op == "conditional"
                    )

    return list(visit(entry, 0, False))


def _size(dimensions):
    return math.prod(int(n) for n in dimensions.split(",") if n)


def in_loops(compiled, least):
    """The names of the passes that each iteration of a loop makes, unless a branch skips them."""
    return [x.op for x in passes(compiled, least) if x.loops and not x.in_branch]

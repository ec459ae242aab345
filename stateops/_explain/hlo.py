"""Reading the text of a compiled HLO module."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, TypeVar

Index = tuple[int, ...]  # a place in a nest of tuples

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_SHAPE = re.compile(r"(\w+)\[([^\]]*)\](?:\{([^}]*)\})?|[()]")
_ALIAS = re.compile(r"\{([\d, ]*)\}: \((\d+), \{([\d, ]*)\}")
_NAME = re.compile(r"%([^\s,})]+)")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


Item = TypeVar("Item")
Nest: TypeAlias = Item | list["Nest[Item]"]  # HLO's tuples, which may hold other tuples


class Shape(NamedTuple):
    """The type of one array, on one device."""

    dtype: str
    dims: tuple[int, ...]
    layout: str
    space: int  # the kind of memory; 0 is the device's main one
    size: int
    nbytes: int


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    """One line of a computation. Its attributes are read only when asked for."""

    name: str
    shape: Nest[Shape]
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    def find(self, pattern: str) -> str:
        """The first group of `pattern` among the attributes, or an empty string."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def called(self, attribute: str) -> list[str]:
        """The computations that `attribute`, a pattern, names."""
        found = re.findall(rf", (?:{attribute})=(\{{[^}}]*|[^\s,]+)", self.attributes)
        return _NAME.findall(" ".join(found))

    def group_size(self) -> int:
        """How many devices take part in a collective together."""
        if listed := self.find(r"replica_groups=\{\{([\d,]+)"):
            return len(listed.split(","))
        if size := self.find(r"replica_groups=\[\d+,(\d+)\]"):
            return int(size)
        mesh = dict(re.findall(r"'([^']*)'=(\d+)", self.find(r"replica_groups=mesh\[([^\]]*)")))
        axes = re.findall(r"'([^']*)'", self.find(r"replica_groups=mesh\[.*?\{([^}]*)\}"))
        return math.prod(int(mesh[axis]) for axis in axes)

    def aliases(self) -> dict[Index, tuple[int, Index]]:
        """For each result that is written into an operand's buffer, that operand."""
        return _aliases(self.find(r"output_to_operand_aliasing=\{(.*?\))\}"))


@dataclasses.dataclass
class Computation:
    """Instructions, each after its operands, and the name of the result."""

    instructions: list[Instruction]
    root: str = ""


class Module:
    """The computations of a module, its donations and its source locations.

    Raises:
        ValueError: If the text isn't in the form that this reader knows.
    """

    def __init__(self, text: str) -> None:
        header, *lines = text.split("\n")
        self.aliases = _aliases("".join(re.findall(r"input_output_alias=\{(.*?\)) \}", header)))
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        table, computation = None, None
        for line in lines:
            if computation and (match := _INSTRUCTION.match(line)):
                root, name, shape, opcode, arguments, attributes = match.groups()
                computation.instructions.append(
                    Instruction(name, _shape(shape), opcode, arguments, attributes)
                )
                computation.root = name if root else computation.root
            elif match := _COMPUTATION.match(line):
                computation = self.computations[match[2]] = Computation([])
                self.entry = match[2] if match[1] else self.entry
            elif line in _TABLES:
                table = self._tables[line]
            elif table is not None and not computation and line[:1].isdigit():
                number, _, row = line.partition(" ")
                table[int(number)] = row
        if not self.entry:
            raise ValueError("no entry computation")

    def stack(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """The file and line of each Python frame that made `instruction`, innermost first."""
        files, _, locations, frames = self._tables.values()
        frame = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while frame in frames:
            location, parent = _numbers(frames[frame])
            file, _, line, *_ = _numbers(locations[location])
            yield files[file].strip('"'), line
            # The first frame has no parent, so it shows what XLA adds to each when printing.
            parent -= _numbers(frames[1])[1]
            frame = parent if parent < frame else 0


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _aliases(text: str) -> dict[Index, tuple[int, Index]]:
    return {_numbers(out): (int(n), _numbers(at)) for out, n, at in _ALIAS.findall(text)}


@functools.lru_cache(maxsize=1024)
def _shape(text: str) -> Nest[Shape]:
    nest: list[list[Nest[Shape]]] = [[]]
    for match in _SHAPE.finditer(text):
        if match[0] == "(":
            nest.append([])
        elif match[0] == ")":
            elements = nest.pop()
            nest[-1].append(elements)
        else:
            nest[-1].append(_array(match[1], _numbers(match[2]), match[3] or ""))
    return nest[0][0]


def _array(dtype: str, dims: tuple[int, ...], layout: str) -> Shape:
    bits, *_ = *_numbers(dtype), 8  # `pred` takes a byte
    space = re.search(r"S\((\d+)\)", layout)
    size = math.prod(dims)
    layout = layout.replace(space[0], "") if space else layout
    return Shape(dtype, dims, layout, int(space[1]) if space else 0, size, -(-size * bits // 8))

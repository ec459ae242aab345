"""A module's arrays as one graph, with tuples, calls, fusions and control flow seen through."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from stateops._explain.hlo import Index, Instruction, Module, Shape

# Operations that leave their result in the buffer of their first operand.
WRITES = {"dynamic-update-slice", "scatter", "kernel"}
VIEWS = {"bitcast", "join"}

_TRANSPARENT = {"opt-barrier", "add-dependency", "domain"}
# Custom calls that are ordinary operations under another name.
_CUSTOM = {
    "AllocateBuffer": "broadcast",
    "ConcatBitcast": "join",
    "X64Combine": "convert",
    "X64SplitHigh": "convert",
    "X64SplitLow": "convert",
}
# Calls that are known to compute their results. A Pallas kernel, through Triton, isn't one.
_LIBRARY = re.compile(
    r"(?!.*triton)_*(lapack|cublas|cudnn|cusolver|cusparse|cu_|hip|onednn|ducc|cub|xla\.gpu|gpu\$)"
    r"|TopK|Cholesky|Qr|Eigh|LuDecomposition|InvertDiagBlocks|stateops_attention"
)


@dataclasses.dataclass(eq=False)
class Loop:
    """A `while`. One whose trip count is known only at run time is taken to run once."""

    iterations: int = 1
    is_counted: bool = False
    is_backward: bool = False  # whether it is, or is inside, a backward pass


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array that the program makes.

    Beside HLO's opcodes, `op` can be "join" (whichever operand a loop or branch supplies), "kernel"
    (a custom call that writes into its first operand) or "library" (one that is known to compute).
    """

    number: int  # rises from operands to users, except around a loop
    op: str
    shape: Shape
    operands: list["Value"]
    instruction: Instruction
    loops: tuple[Loop, ...]
    stored: bool  # whether it fills memory of its own, unlike a view or the inside of a fusion
    inputs: int  # roughly, how many run-time numbers determine it: few for a broadcast or a mask
    users: list["Value"] = dataclasses.field(default_factory=list)

    @property
    def runs(self) -> int:
        """How many times a call computes it."""
        return math.prod(loop.iterations for loop in self.loops)

    @property
    def written(self) -> int:
        """The bytes that a call writes for it."""
        update = self.operands[1] if self.op == "dynamic-update-slice" else self
        return (self.operands[-1] if self.op == "scatter" else update).shape.nbytes * self.runs

    @property
    def op_name(self) -> str:
        """The JAX operation that it comes from, after the transformations around that."""
        return self.instruction.find(r'op_name="([^"]*)"')

    @property
    def operation(self) -> str:
        """What messages call it: JAX's primitive if the program names one, or else HLO's."""
        primitive = self.op_name.rpartition("/")[2].partition(";")[0]
        # What XLA makes itself has no name, or that of the loop around it.
        return self.op if primitive in ("", "while", "cond", "closed_call") else primitive

    @property
    def has_line(self) -> bool:
        """Whether it has a source line of its own."""
        return self.op != "parameter" and self.op_name.endswith(f"/{self.operation}")

    @property
    def carried_by(self) -> Loop | None:
        """The loop that carries it and changes it, if it is such a join."""
        if self.op != "join" or self.instruction.opcode != "while":
            return None
        inner = self.operands[-1].loops[len(self.loops) :]
        return inner[0] if inner else None

    @property
    def is_counted(self) -> bool:
        """Whether `runs` is right. Otherwise it is for one iteration of some loop."""
        return all(loop.is_counted for loop in self.loops)

    @property
    def is_gradient(self) -> bool:
        """Whether it belongs to a backward pass."""
        return "transpose(" in self.op_name

    @property
    def direction(self) -> str:
        """The kind of a comparison, such as `LT`."""
        return self.instruction.find(r"direction=(\w+)") if self.op == "compare" else ""


class Flow:
    """The `values` of a module, among them its `parameters` and `outputs`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.values: list[Value] = []
        entry = module.computations[module.entry].instructions
        declared = sorted((int(i.arguments), i) for i in entry if i.opcode == "parameter")
        arguments = [self._apply("parameter", i.shape, [], i, (), False) for _, i in declared]
        result = self._call(module.entry, arguments, (), False)
        self.parameters = list(_leaves(arguments))
        self.outputs = list(_leaves(result))
        places = {at: i for i, at in enumerate(_leaves(_map(lambda _, at: at, result)))}
        # For each output that takes over a donated buffer, by position, the parameter that had it.
        self.donors = {
            places[out]: _at(arguments[number], at) for out, (number, at) in module.aliases.items()
        }

    def _add(
        self,
        op: str,
        shape: Shape,
        operands: list[Value],
        instruction: Instruction,
        loops: tuple[Loop, ...],
        fused: bool,
    ) -> Value:
        counts = [operand.inputs for operand in operands]
        if op in ("parameter", "constant", "join", "custom-call", "kernel"):
            inputs = shape.size
        else:
            inputs = min(shape.size, sum(counts) if op == "concatenate" else max(counts, default=0))
        stored = not (fused or op in WRITES or op in VIEWS or op == "parameter")
        value = Value(len(self.values), op, shape, operands, instruction, loops, stored, inputs)
        self.values.append(value)
        for operand in operands:
            operand.users.append(value)
        return value

    def _call(self, name: str, arguments: list[Any], loops: tuple[Loop, ...], fused: bool) -> Any:
        computation = self.module.computations[name]
        made: dict[str, Any] = {}
        for instruction in computation.instructions:
            op, shape = instruction.opcode, instruction.shape
            operands = [] if op == "constant" else [made[x] for x in instruction.operands]
            if op == "parameter":
                result = arguments[int(instruction.arguments)]
            elif op.endswith("-start"):
                result = _Pending(instruction, operands)
            elif op.endswith(("-update", "-done")) and isinstance(operands[0], _Pending):
                result = start = operands[0]
                if op.endswith("-done"):
                    op = start.instruction.opcode.removesuffix("-start")
                    result = self._apply(op, shape, start.operands, start.instruction, loops, fused)
            else:
                result = self._apply(op, shape, operands, instruction, loops, fused)
            made[instruction.name] = result
        return made[computation.root]

    def _apply(
        self,
        op: str,
        shape: Any,
        operands: list[Any],
        instruction: Instruction,
        loops: tuple[Loop, ...],
        fused: bool,
    ) -> Any:
        def add(op: str, shape: Shape, operands: Any) -> Value:
            return self._add(op, shape, list(_leaves(operands)), instruction, loops, fused)

        if op == "tuple":
            return operands
        if op == "get-tuple-element":
            return operands[0][int(instruction.find(r"index=(\d+)"))]
        if op in _TRANSPARENT:
            return operands[0]
        if op in ("call", "async"):
            return self._call(instruction.called("to_apply|calls")[0], operands, loops, fused)
        if op == "fusion":
            first = len(self.values)
            result = self._call(instruction.called("calls")[0], operands, loops, True)
            for value in [] if fused else _leaves(result):
                while value.number >= first and (value.op in WRITES or value.op == "bitcast"):
                    value = value.operands[0]
                value.stored |= value.number >= first
            return result
        if op == "conditional":
            names = instruction.called("branch_computations|(?:true|false)_computation")
            pairs = zip(names, operands[1:], strict=True)
            results = [self._call(name, [operand], loops, fused) for name, operand in pairs]
            return _map(lambda s, at: add("join", s, [_at(r, at) for r in results]), shape)
        if op == "while":
            carry = _map(lambda s, at: add("join", s, _at(operands[0], at)), shape)
            self._loop(instruction, carry, loops)
            return carry
        if op == "custom-call":
            target = instruction.find(r'custom_call_target="([^"]*)"')
            op = "library" if _LIBRARY.match(target) else _CUSTOM.get(target, op)
            aliases = instruction.aliases() if op == "custom-call" else {}

            def result_at(shape: Shape, at: Index) -> Value:
                if at not in aliases:
                    return add(op, shape, operands)
                number, within = aliases[at]
                return add("kernel", shape, [_at(operands[number], within), operands])

            return _map(result_at, shape)
        if op in ("maximum", "add", "or") and all(map(_is_padded, operands)):
            op = "concatenate"  # as a TPU spells it
        if isinstance(shape, Shape):
            return add(op, shape, operands)
        if op == "copy":
            return _map(lambda s, at: add(op, s, _at(operands[0], at)), shape)
        if op.startswith(("all-", "collective-", "scatter")) and len(operands) >= len(shape):
            # XLA combines several of these into one; each result comes from one operand.
            return _map(lambda s, at: add(op, s, [operands[at[0]], operands[len(shape) :]]), shape)
        return _map(lambda s, _: add(op, s, operands), shape)

    def _loop(self, instruction: Instruction, carry: Any, loops: tuple[Loop, ...]) -> None:
        loop = Loop(is_backward="transpose(" in instruction.find(r'op_name="([^"]*)"'))
        test, body = (
            self._call(instruction.called(part)[0], [carry], (*loops, loop), False)
            for part in ("condition", "body")
        )
        for join, value in zip(_leaves(carry), _leaves(body), strict=True):
            join.operands.append(value)
            value.users.append(join)
        known = instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
        count = int(known) if known else _count(test)
        loop.iterations, loop.is_counted = max(1, count), count > 0


@dataclasses.dataclass
class _Pending:
    """An asynchronous operation, which is entered in the graph where it ends."""

    instruction: Instruction
    operands: list[Any]


def origin(value: Value, through: tuple[str, ...] = ("bitcast", "copy", "reshape")) -> Value:
    """The value that `value` merely restates."""
    while value.op in through and value.operands:
        value = value.operands[0]
    return value


def _is_padded(value: Value) -> bool:
    return value.op == "pad" or (value.op == "concatenate" and _is_padded(value.operands[0]))


def _count(test: Value) -> int:
    """The trip count of a loop that counts up to a constant, or 0. Not every back end notes it."""
    test = origin(test)
    if test.direction != "LT":
        return 0
    counter, stop = map(origin, test.operands)
    if counter.op != "join" or (step := origin(counter.operands[-1])).op != "add":
        return 0
    constants = [origin(x) for x in (counter.operands[0], stop, step.operands[1])]
    texts = [x.instruction.arguments for x in constants if x.op == "constant"]
    if len(texts) < 3 or not all(text.isdigit() for text in texts) or texts[2] == "0":
        return 0
    return len(range(*map(int, texts)))


def _map(function: Callable[[Any, Index], Any], nest: Any, at: Index = ()) -> Any:
    if isinstance(nest, list):
        return [_map(function, item, (*at, i)) for i, item in enumerate(nest)]
    return function(nest, at)


def _leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list):
        for item in nest:
            yield from _leaves(item)
    else:
        yield nest


def _at(nest: Any, at: Index) -> Any:
    for i in at:
        nest = nest[i]
    return nest

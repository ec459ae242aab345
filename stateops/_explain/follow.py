"""Following one leaf's data through the graph: where it is merely moved, and where computed on."""

import collections
import heapq
from collections.abc import Callable, Iterable

from stateops._explain.flow import VIEWS, WRITES, Value, origin

CONVERTS = {"convert", "bitcast-convert"}
COLLECTIVES = {"all-gather", "all-to-all", "collective-permute", "collective-broadcast"}
COPIES = {"copy", "reshape", "transpose"}
CUTS = {"slice", "dynamic-slice", "gather", "pad", "reverse", "broadcast"}
MOVES = CONVERTS | COLLECTIVES | COPIES | CUTS
MASKS = {"select", "add", "subtract", "multiply", "and", "or", "xor", "maximum"}
# With these and the moves, an operation is understood. A whole result of one is an honest rewrite.
COMPUTES = set(
    """abs acos acosh add all-reduce and asin asinh atan2 atanh cbrt ceil cholesky clamp compare
    complex concatenate constant convolution cosh cosine count-leading-zeros divide dot erf
    exponential exponential-minus-one fft floor imag iota is-finite library log log-plus-one
    logistic map maximum minimum mulhi multiply negate not or parameter partition-id popcnt power
    ragged-dot real reduce reduce-precision reduce-scatter reduce-window remainder replica-id rng
    rng-bit-generator round-nearest-afz round-nearest-even rsqrt scaled-dot scan select
    select-and-scatter shift-left shift-right-arithmetic shift-right-logical sign sine sinh sort
    sqrt stochastic-convert subtract tan tanh topk triangular-solve xor""".split()  # noqa: SIM905
)

_RESTATES = ("bitcast", "broadcast", "convert", "copy", "reshape", "transpose")
_NEUTRAL = {"0", "-0", "1", "-inf", "true", "false"}  # what one of `MASKS` changes nothing with

# For each value that holds a leaf's old data, how many of its elements do.
Held = dict[Value, int]


def holders(parameter: Value) -> Held:
    """The values that the data of `parameter` reaches without being computed on."""
    held = {parameter: parameter.shape.size}
    visits: collections.Counter[Value] = collections.Counter()
    queue = [(parameter.number, parameter)]
    queued = {parameter}
    while queue:
        _, value = heapq.heappop(queue)
        queued.remove(value)
        for user in value.users:
            count = min(_carried(user, held), user.shape.size)
            if count > held.get(user, 0):
                held[user] = count
                # Around a loop the count could creep up one row at a time.
                visits[user] += user.number <= value.number
                if user not in queued and visits[user] < 3:
                    queued.add(user)
                    heapq.heappush(queue, (user.number, user))
    return held


def sources(value: Value) -> list[Value]:
    """The operands that could supply elements of `value` as they are."""
    if value.op in MOVES or value.op in ("bitcast", "kernel", "all-reduce"):
        return value.operands[:1]
    if value.op == "dynamic-update-slice":
        return value.operands[:2]
    if value.op == "scatter":
        return [value.operands[0], value.operands[-1]]
    return value.operands[1:] if value.op == "select" else value.operands


def _carried(value: Value, held: Held) -> int:
    op, operands = value.op, sources(value)
    counts = [held.get(operand, 0) for operand in operands]
    if not any(counts):
        return 0
    if op in ("bitcast", "bitcast-convert", "all-gather"):
        return max(1, counts[0] * value.shape.size // operands[0].shape.size)
    if op in MOVES or op == "kernel":
        return counts[0]
    if op in WRITES:
        return counts[0] + counts[1] * value.turns
    if op == "concatenate" or (value.instruction.opcode == "custom-call" and op == "join"):
        return sum(counts)
    if op == "join":
        return max(counts)
    if op == "all-reduce":  # it only gathers where each element is zero on all devices but one
        gathers = counts[0] < value.shape.size or any(map(is_on_one_device, _beneath(operands[0])))
        return value.shape.size if gathers else 0
    if op == "select" and all(counts):
        return min(counts)
    other = operands[counts[0] > 0] if len(operands) == 2 else None
    if is_on_one_device(value):
        return max(counts)
    if op == "select" and other:
        # A condition that is one number picks a whole array, as in XLA's own bounds checks.
        mask = value.operands[0]
        by_position = origin(mask, _RESTATES).shape.size > 1
        return max(counts) if by_position and _is_thin(mask) and _is_thin(other) else 0
    if op not in MASKS or not other:
        return 0
    if op in ("add", "subtract") and _is_sparse(other):
        return max(counts)
    return max(counts) if _is_thin(other) and _is_mask(other) else 0


def _beneath(value: Value) -> list[Value]:
    """`value`, and the earlier versions of it that were written to."""
    kept = {*WRITES, *VIEWS, "copy"}
    return reach(value, lambda x: x.operands[:1] if x.op in kept else [])


def is_on_one_device(value: Value) -> bool:
    """Whether `value` is an array on the first device, and a constant on the others."""
    if value.op != "select":
        return False
    which, other, _ = (origin(x, (*_RESTATES, "compare")) for x in value.operands)
    return which.op == "partition-id" and other.op == "constant"


def _is_sparse(value: Value) -> bool:
    """Whether `value` is zero but for a few rows, put there by a write or a one-hot product."""
    value = origin(value, _RESTATES)
    operands = [origin(x, _RESTATES) for x in value.operands]
    if (
        value.op == "multiply"
        and (scalars := [x.shape.size == 1 for x in operands]).count(True) == 1
    ):
        return _is_sparse(operands[scalars[0]])
    if value.op == "scatter":
        few = operands[0].op == "constant" and 8 * operands[-1].shape.size <= value.shape.size
    elif value.op in ("dot", "convolution", "library") and len(operands) == 2:
        pairs = operands, operands[::-1]
        few = any(_is_one_hot(a) and 8 * b.shape.size <= value.shape.size for a, b in pairs)
    else:
        return False
    # The gradient of an embedding is sparse too, but applying it densely is ordinary training.
    name = value.instruction.find(r'op_name="([^"]*)"')
    return few and bool(name) and "transpose(" not in name


def _is_one_hot(value: Value) -> bool:
    is_equality = value.op == "compare" and value.instruction.find(r"direction=(\w+)") == "EQ"
    return is_equality and sum(origin(x, _RESTATES).op == "iota" for x in value.operands) == 1


def _is_thin(value: Value) -> bool:
    """Whether `value` is spread out from far fewer numbers than it has elements."""
    return 8 * value.inputs <= value.shape.size


def _is_mask(value: Value, depth: int = 4) -> bool:
    """Whether `value` is one constant except at chosen positions, as a one-hot vector is."""
    value = origin(value, _RESTATES)
    operands = [origin(x, _RESTATES) for x in value.operands]
    if value.op == "compare":
        return any(x.op == "iota" for x in operands)
    if value.op == "reduce":
        return value.shape.size > 1 and _is_one_hot(operands[0])
    if value.op in ("subtract", "select"):  # `1 - mask`, but not `softmax - mask`
        usable = any(x.op == "constant" and x.instruction.arguments in _NEUTRAL for x in operands)
    else:
        usable = value.op in ("multiply", "and", "or", "not", "negate")
    return usable and depth > 0 and any(_is_mask(x, depth - 1) for x in operands)


def reach(start: Value, step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`start` and all that repeated `step`s lead to, nearest first."""
    found, seen = [start], {start}
    for value in found:
        for other in step(value):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def lineage(output: Value, held: Held) -> tuple[list[Value], list[Value]]:
    """The whole arrays that `output` is moved or written from, and those where the trail ends."""
    size, ends = output.shape.size, []

    def step(value: Value) -> list[Value]:
        if value.op in WRITES or value.op == "bitcast":
            return value.operands[:1]
        if value.op in VIEWS:
            return value.operands
        if value in held and value.op != "parameter":
            return [x for x in sources(value) if x in held]
        if value.op in MOVES and value.operands:
            operand = value.operands[0]
            if size <= 2 * operand.shape.size <= 4 * size:
                return [operand]
        ends.append(value)
        return []

    return reach(output, step), ends

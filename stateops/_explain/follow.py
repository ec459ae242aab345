"""Following one leaf's data through the graph: where it is merely moved, and where computed on."""

import collections
import heapq
from collections.abc import Callable, Container, Iterable, Iterator

from stateops._explain.flow import VIEWS, WRITES, Loop, Value, origin
from stateops._explain.sparsity import NEUTRAL, RESTATES, Sparsity, Usual
from stateops._explain.thresholds import FEW, SPARSE_GRADIENT, is_a_pass, is_about, is_most

CONVERTS = {"convert", "bitcast-convert"}
COLLECTIVES = {"all-gather", "all-to-all", "collective-permute", "collective-broadcast"}
COPIES = {"copy", "reshape", "transpose"}
CUTS = {"slice", "dynamic-slice", "gather", "pad", "reverse", "broadcast"}
MOVES = CONVERTS | COLLECTIVES | COPIES | CUTS
MASKS = {"select", *NEUTRAL}
# With these and the moves, an operation is understood. A whole result of one is new data.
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

# For each value that holds a leaf's old data, how many of its elements do.
Held = dict[Value, int]

# Around a loop a count could creep up one row at a time, so it is followed only this often.
_MOST_ROUNDS = 3


class Tracker:
    """Follows buffers through the `values` of a program.

    With `strict`, adding any sparse gradient to a buffer counts as keeping the buffer's values.
    """

    def __init__(self, values: Iterable[Value], strict: bool) -> None:
        self._sparsity, self._strict = Sparsity(values), strict

    def holders(self, start: Value, within: Loop | None = None) -> Held:
        """The values that the data of `start` reaches without being computed on."""
        held = {start: start.shape.size}
        visits: collections.Counter[Value] = collections.Counter()
        queue, queued = [(start.number, start)], {start}
        while queue:
            _, value = heapq.heappop(queue)
            queued.remove(value)
            # What follows a loop depends on its last iteration too.
            after = (y for x in value.users if x.carried_by and x in held for y in x.users)
            for user in (*value.users, *after):
                if within and within not in user.loops:
                    continue
                count = min(self._carried(user, held), user.shape.size)
                if count > held.get(user, 0):
                    held[user] = count
                    if user.number <= value.number:  # around a loop
                        visits[user] += 1
                    if user not in queued and visits[user] < _MOST_ROUNDS:
                        queued.add(user)
                        heapq.heappush(queue, (user.number, user))
        return held

    def sparse_change(self, value: Value) -> Usual | None:
        """Any evidence that an elementwise `value` is mostly one of its operands."""
        return next((usual for _, usual in self._kept(value)), None)

    def is_sparse_gradient(self, value: Value) -> bool:
        """Whether `value` is, or starts as zeros and becomes, a gradient that is mostly zero."""
        later = reach(value, lambda x: (y for y in x.users if _continues(y, x)))
        return any((usual := self._sparsity.usual(x, 0)) and usual.is_gradient for x in later)

    def _kept(self, value: Value) -> Iterator[tuple[Value, Usual]]:
        """Each operand that an elementwise `value` may mostly equal, with the evidence."""
        cases: list[tuple[Value, Usual | None]] = []
        if value.op == "select":
            mask, if_true, if_false = value.operands
            cases = [
                (if_true, self._sparsity.usual(mask, 1)),
                (if_false, self._sparsity.usual(mask, 0)),
            ]
        elif value.op in NEUTRAL:
            pairs = zip(value.operands[::-1], value.operands, NEUTRAL[value.op], strict=True)
            cases = [(kept, self._sparsity.usual(other, neutral)) for kept, other, neutral in pairs]
        for kept, usual in cases:
            if usual and (self._strict or not usual.is_gradient or usual.others <= SPARSE_GRADIENT):
                yield kept, usual

    def _carried(self, value: Value, held: Held) -> int:
        op, operands = value.op, sources(value)
        counts = [held_for(operand, value, held) for operand in operands]
        if not any(counts):
            return 0
        if op in ("bitcast", "bitcast-convert", "all-gather"):
            return max(1, counts[0] * value.shape.size // operands[0].shape.size)
        if op in MOVES or op == "kernel":
            return counts[0]
        if _repacks_bits(value):
            pieces = value.shape.dims[-1] if op == "shift-right-logical" else 1
            return max(counts) * pieces
        if op in WRITES:
            return counts[0] + counts[1] * value.runs
        if op == "concatenate" or (value.instruction.opcode == "custom-call" and op == "join"):
            return sum(counts)
        if op == "join":
            return max(counts)
        if op == "all-reduce":  # it only gathers where each element is zero on all devices but one
            single = any(map(is_on_one_device, _beneath(operands[0])))
            return value.shape.size if single or counts[0] < value.shape.size else 0
        if op == "select" and all(counts):
            return min(counts)
        if is_on_one_device(value):
            return max(counts)
        if kept := max((held.get(x, 0) for x, _ in self._kept(value)), default=0):
            return kept
        if op == "add" and value.is_gradient and all(counts):
            # The cotangent of a choice goes to one side and zeros to the other. Here they meet.
            is_split = any(is_choice(y) for x in operands for y in _beneath(x))
            return min(counts) if is_split else 0
        if op != "select":
            return 0
        if value.is_gradient and is_choice(value) and any(map(_is_constant, operands)):
            return max(counts)
        # A mask from the caller, such as `done[:, None]`, that fills whole rows with one value.
        # A condition that is one number picks a whole array, as in XLA's own bounds checks.
        mask = value.operands[0]
        other = operands[1] if counts[0] else operands[0]
        by_position = origin(mask, RESTATES).shape.size > 1
        return max(counts) if by_position and _is_thin(mask) and _is_thin(other) else 0

    def rewrites_old_rows(self, write: Value, held: Held) -> bool:
        """Whether `write` mostly puts back what it read, over most of a buffer."""
        if write.op not in ("dynamic-update-slice", "scatter") or not write.loops:
            return False
        update = sources(write)[1]
        if not is_a_pass(update.shape.size * write.runs, write.shape.size):
            return False
        rows = moves_into(
            update, {x: n for x, n in held.items() if x.shape.size < write.shape.size}
        )
        return any(x in held and usual.certain for row in rows for x, usual in self._kept(row))


def held_for(operand: Value, user: Value, held: Held) -> int:
    """The count of `operand` as `user` sees it: a loop may replace what it started with."""
    count = held.get(operand, 0)
    if count and (loop := operand.carried_by) and loop not in user.loops:
        return min(count, held.get(operand.operands[-1], 0))
    return count


def _continues(user: Value, value: Value) -> bool:
    """Whether `user` is the next version of the buffer of `value`."""
    return (user.op in WRITES or user.op in VIEWS) and user.operands[0] is value


def sources(value: Value) -> list[Value]:
    """The operands that could supply elements of `value` as they are."""
    if value.op in MOVES or value.op in ("bitcast", "kernel", "all-reduce"):
        return value.operands[:1]
    if value.op == "dynamic-update-slice":
        return value.operands[:2]
    if value.op == "scatter":
        return [value.operands[0], value.operands[-1]]
    return value.operands[1:] if value.op == "select" else value.operands


def _beneath(value: Value) -> list[Value]:
    """`value`, and the earlier versions of it that were written to."""
    kept = {*WRITES, *VIEWS, "copy"}
    return reach(value, lambda x: x.operands[:1] if x.op in kept else [])


def writes_onto(write: Value, old: Value, held: Held) -> bool:
    """Whether the buffer that `write` updates comes from `old`, and not just the rows put in it."""

    def earlier(x: Value) -> list[Value]:
        return [y for y in (x.operands[:1] if x.op in WRITES else sources(x)) if y in held]

    return old in reach(write, earlier)


def is_on_one_device(value: Value) -> bool:
    """Whether `value` is an array on the first device, and a constant on the others."""
    if value.op != "select":
        return False
    which, other, _ = (origin(x, (*RESTATES, "compare")) for x in value.operands)
    return which.op == "partition-id" and other.op == "constant"


def is_choice(value: Value) -> bool:
    """Whether `value` selects by one condition, or by one for each lane of a `vmap`."""
    return value.op == "select" and _is_thin(value.operands[0])


def _repacks_bits(value: Value) -> bool:
    """Whether `value` is among the shifts and masks that XLA makes of `x.view(uint8)`."""
    if value.op in ("and", "or", "reduce"):
        return any(map(_is_xlas_shift, value.operands))
    return _is_xlas_shift(value)


def _is_xlas_shift(value: Value) -> bool:
    is_shift = value.op in ("shift-left", "shift-right-logical") and bool(value.shape.dims)
    return is_shift and not value.op_name and value.operands[1].inputs <= 1


def _is_constant(value: Value) -> bool:
    return origin(value, RESTATES).op == "constant"


def _is_thin(value: Value) -> bool:
    """Whether `value` is spread out from far fewer numbers than it has elements."""
    return value.inputs <= FEW * value.shape.size


def is_plain_copy(value: Value, size: int) -> bool:
    """Whether `value` duplicates a whole buffer, as XLA does to keep an old value from a write."""
    whole = is_most(value.shape.size, size)
    return value.op == "copy" and value.stored and whole and value.shape == value.operands[0].shape


def is_transposed(value: Value, held: Held) -> bool:
    """Whether `value` is stored only to have the data in `held` in another order."""
    if not value.stored:
        return False
    fused = reach(value, lambda x: (y for y in sources(x) if y in held and _is_inside(y)))
    if any(x.op == "gather" for x in fused):
        return False
    return any(x.op == "transpose" or (x.op == "copy" and _changes_layout(x)) for x in fused)


def _is_inside(value: Value) -> bool:
    """Whether `value` is a step within a fusion, or a view."""
    return not value.stored and value.op not in (*WRITES, "join", "parameter")


def _changes_layout(copy: Value) -> bool:
    return copy.shape.layout != copy.operands[0].shape.layout


def old_value_is_used(write: Value, within: tuple[Loop, ...], results: Container[Value]) -> bool:
    """Whether a version from before `write` is read `within` some loops, or is in `results`."""
    earlier = [x for x in _beneath(write.operands[0]) if x.loops[: len(within)] == within]
    starts = [write.operands[0], *earlier, *(x.operands[0] for x in earlier if x.operands)]
    for version in reach_all(starts, lambda x: filter(_restates, x.users)):
        readers = (x for x in version.users if not _restates(x) and not _continues(x, version))
        readers = (x for x in readers if x.op != "join" and x.loops[: len(within)] == within)
        if not all(_only_feeds(x, write) for x in readers):
            return True
        if version in results and version.op != "join":
            return True
    return False


def _restates(value: Value) -> bool:
    """Whether it is its operand again: a view, a copy, or what a loop only reads."""
    return value.op in ("bitcast", "copy") or (value.op == "join" and value.operands[-1] is value)


def _only_feeds(read: Value, write: Value) -> bool:
    """Whether `read` is only for `write`, as is the row that stays if an index is out of bounds."""
    later = reach(read, lambda x: [] if x.op in (*WRITES, "join") else x.users)
    ends = (x for x in later if x.op in (*WRITES, "join") or not x.users)
    return all(x is write for x in ends)


def branches(path: list[Value]) -> bool:
    """Whether `path` goes through a `cond`."""
    return any(x.instruction.opcode == "conditional" for x in path)


def moves_into(value: Value, held: Held) -> list[Value]:
    """`value`, and the values through which it gets the data in `held`."""
    return reach(value, lambda x: (y for y in sources(x) if y in held))


def feeds_elementwise(old: Value, new: Value) -> bool:
    """Whether each element of `new` is computed from the same element of `old`, among others.

    Moving most of the elements, as a shift does, counts too.
    """
    return old in elementwise_sources(new)


def elementwise_sources(new: Value) -> list[Value]:
    """All that `feeds_elementwise` into `new`, nearest first."""
    size = new.shape.size

    def step(value: Value) -> list[Value]:
        mixes = value.op in ("dot", "convolution", "library", "custom-call", "reduce", "gather")
        return [] if mixes else [x for x in value.operands if is_about(x.shape.size, size)]

    return reach(new, step)


def reach(start: Value, step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`start` and all that repeated `step`s lead to, nearest first."""
    return reach_all([start], step)


def reach_all(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """As `reach`, from several values."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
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
            if is_about(operand.shape.size, size):
                return [operand]
        ends.append(value)
        return []

    return reach(output, step), ends

"""Judging the large buffers that loops carry, by one iteration, so that their length has no say."""

import dataclasses
from collections.abc import Iterator

from stateops._core.arrays import LARGE_BYTES
from stateops._explain import causes, diagnose, follow
from stateops._explain.causes import Finding
from stateops._explain.flow import WRITES, Loop, Value
from stateops._explain.follow import Held
from stateops._explain.program import Program
from stateops._explain.thresholds import is_a_pass, is_about, is_most


@dataclasses.dataclass(frozen=True)
class Carry:
    """A buffer that a loop changes."""

    value: Value  # at the start of an iteration, and after the last
    path: list[Value]  # what its old data goes through in an iteration; empty if it is recomputed
    finding: Finding


def changed_in_loops(program: Program, min_bytes: int) -> list[Value]:
    """Each array of at least this size that a loop carries and changes, outer loops first."""
    return [x for x in program.flow.values if x.carried_by and x.shape.nbytes >= min_bytes]


def judge_carries(program: Program) -> list[Carry]:
    """The large ones. A buffer that an inner loop carries on counts once, with the outer loop."""
    carries: list[Carry] = []
    seen: set[Value] = set()
    for old in changed_in_loops(program, max(program.options.min_bytes, LARGE_BYTES)):
        if old not in seen:
            carries.append(_judge(program, old))
            if carries[-1].finding.costs or not _is_refilled(old, carries[-1].path):
                seen.update(carries[-1].path)
    return carries


def _iterations(carry: Value) -> int:
    """How many iterations a call makes of the loop of `carry`."""
    loop = carry.carried_by
    return carry.runs * loop.iterations if loop else 0


def _judge(program: Program, old: Value) -> Carry:
    new, size = old.operands[-1], old.shape.size
    held = program.tracker.holders(old, within=old.carried_by)
    path = follow.moves_into(new, {x: n for x, n in held.items() if x is not old})
    is_edited = any(x.op in {*WRITES, *follow.MASKS, "concatenate", "gather"} for x in path)
    if not is_most(follow.held_for(new, old, held), size) or not is_edited:
        return Carry(old, [], Finding(causes.IN_PLACE))
    whole = old.shape.nbytes * _iterations(old)
    findings: list[Finding] = []
    if not _is_refilled(old, path):
        findings += _stacks(program, old, held)
    copies = (x for x in held if follow.is_plain_copy(x, size))
    costs = [x for x in dict.fromkeys([*path, *copies]) if x.stored]
    if is_a_pass(sum(x.written for x in costs), whole):
        findings.append(diagnose.moved(program, old, path, costs))
    turned = [x for x in held if x not in costs and follow.is_transposed(x, held)]
    if is_a_pass(sum(x.written for x in turned), whole) and not _is_refilled(old, path):
        readers = _readers(turned, held) or turned
        findings.append(Finding(causes.TRANSPOSED, turned, (readers[0].operation,), _near(readers)))
    if not findings:
        return Carry(old, path, Finding(causes.IN_PLACE))
    every_cost = dict.fromkeys(x for finding in findings for x in finding.costs)
    return Carry(old, path, findings[0]._replace(costs=list(every_cost)))


def _is_refilled(carry: Value, path: list[Value]) -> bool:
    """Whether the writes of one iteration cover most of the buffer."""
    written = sum(x.written for x in path if x.op in ("dynamic-update-slice", "scatter"))
    return is_a_pass(written, carry.shape.nbytes * _iterations(carry))


def _stacks(program: Program, old: Value, held: Held) -> Iterator[Finding]:
    """Each stack of versions of `old` that the loop saves for its backward pass."""
    loop, size = old.carried_by, old.shape.size
    for write in program.flow.values[old.number :]:
        if write.op != "dynamic-update-slice" or loop not in write.loops:
            continue
        saved = write.operands[1]
        if write.shape.size <= saved.shape.size or not is_about(saved.shape.size, size):
            continue
        is_itself = is_most(held.get(saved, 0), size)
        if not is_itself and not follow.feeds_elementwise(old, saved):
            continue
        stacked = program.tracker.holders(write)
        reads = [x for x in _readers(list(stacked), stacked) if _is_backward(x, loop)]
        if reads:
            near = _near(reads)
            details = program.source([old]), reads[0].operation, program.source(near)
            cause = causes.STACKED if is_itself else causes.STACKED_RESULT
            yield Finding(cause, [write], details, near)


def _is_backward(value: Value, forward: Loop | None) -> bool:
    return bool(value.loops) and forward not in value.loops and value.loops[-1].is_backward


def _near(readers: list[Value]) -> list[Value]:
    """Values with the line of `readers`. A product that XLA has reshaped has lost its own."""
    later = follow.reach_all(readers, lambda x: [] if x.has_line else x.users)
    return [x for x in later if x.has_line and x.op != "join"] or readers


def _readers(values: list[Value], held: Held) -> list[Value]:
    """The operations that compute on the data in `values`, in the order of the program."""
    later = follow.reach_all(values, lambda x: filter(held.get, x.users))
    readers = {user for x in later for user in x.users if user not in held}
    return sorted(readers, key=lambda x: x.number)

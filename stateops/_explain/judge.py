"""Giving a verdict to each leaf of a program's state, and to each large buffer inside it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES
from stateops._explain import causes, follow
from stateops._explain.carries import Carry, changed_in_loops, judge_carries
from stateops._explain.carry_names import name_carries
from stateops._explain.causes import Finding
from stateops._explain.findings import Leaf
from stateops._explain.flow import WRITES, Value, origin
from stateops._explain.program import Program
from stateops._explain.slots import Slot
from stateops._explain.updates import Update, Updates, is_reused, why_not_reused


class CarryKey(NamedTuple):
    """What tells a carry from the others, in a program and in a rewrite of it."""

    size: int
    number: int  # among those of that size
    among: int


@dataclasses.dataclass
class Verdicts:
    """The leaves of a report, and the values that they have counted."""

    state: dict[Slot, Leaf] = dataclasses.field(default_factory=dict)
    carries: dict[CarryKey, Leaf] = dataclasses.field(default_factory=dict)
    blamed: set[Value] = dataclasses.field(default_factory=set)


def judge(program: Program, traced: jax.stages.Traced, state: Sequence[Slot]) -> Verdicts:
    """The verdicts on `state`, and on the carries that aren't part of it."""
    verdicts, carries = Verdicts(), judge_carries(program)
    reused = [slot for slot in state if is_reused(program, slot)]
    updates = {slot.path: _update(program, slot) for slot in reused}
    outputs = {origin(new, ("bitcast",)) for slot in state if (new := slot.new(program))}
    judged = Updates(program, updates, carries, outputs)
    donates_inside = any(any(x.params.get("donated_invars", ())) for x in traced.jaxpr.eqns)
    reused_slots = set(reused)
    for slot in state:
        old, new = slot.old(program), slot.new(program)
        nbytes = old.shape.nbytes if old else slot.nbytes
        if not nbytes and slot.after == slot.before:
            leaf = Leaf(slot.path, 0, "unchanged")
        elif slot in reused_slots:
            finding = judged.finding(update := updates[slot.path])
            leaf = _leaf(program, slot.path, nbytes, finding, update.trail)
            verdicts.blamed.update(finding.costs)
        else:
            trail = follow.lineage(new, program.held(old) if old else {})[0] if new else []
            finding = why_not_reused(program, slot, donates_inside)
            leaf = _leaf(program, slot.path, nbytes, finding, trail)
            leaf = dataclasses.replace(leaf, extra_bytes=new.shape.nbytes if new else 0)
            verdicts.blamed.update(trail)
        verdicts.state[slot] = leaf

    part_of_state = {x for update in updates.values() for x in update.trail}
    local = [carry for carry in carries if carry.value not in part_of_state]
    if any(slot.nbytes >= LARGE_BYTES for slot in state):
        local = [carry for carry in local if carry.finding.costs]  # the healthy would be noise
    _add_carries(verdicts, program, traced, local)
    return verdicts


def _update(program: Program, slot: Slot) -> Update:
    old, new = slot.old(program), slot.new(program)
    assert old is not None and new is not None
    return Update(program, old, new)


def _add_carries(
    verdicts: Verdicts, program: Program, traced: jax.stages.Traced, carries: list[Carry]
) -> None:
    if not carries:
        return
    by_size = collections.defaultdict(list)
    for value in changed_in_loops(program, 0):
        by_size[value.shape.size].append(value)
    inputs = compat.open_jaxpr(traced.jaxpr).debug_info.safe_arg_names(len(traced.jaxpr.in_avals))
    numbers, _ = compat.parameter_numbers(program.lowered)
    paths = {program.parameters[n]: inputs[i] for i, n in numbers.items() if i >= 0 and inputs[i]}
    paths |= {old: slot.path for slot in verdicts.state if (old := slot.old(program))}
    names = name_carries(program, traced.jaxpr, [carry.value for carry in carries], paths)
    for carry, name in zip(carries, names, strict=True):
        size, nbytes = carry.value.shape.size, carry.value.shape.nbytes
        key = CarryKey(size, by_size[size].index(carry.value), len(by_size[size]))
        verdicts.carries[key] = _leaf(program, name, nbytes, carry.finding, carry.path)
        verdicts.blamed.update(carry.finding.costs)


def _leaf(program: Program, path: str, nbytes: int, finding: Finding, trail: list[Value]) -> Leaf:
    cause, costs, options = finding.cause, finding.costs, program.options
    if not cause.remedy:
        return Leaf(path, nbytes, cause.verdict)
    is_excused = cause in causes.NOTES or (cause is causes.HARMLESS and not options.strict)
    # XLA's own copies have no line, or that of a whole loop; the write is nearer the cause.
    near = [*(x for x in costs if x.op != "copy"), *(x for x in trail if x.op in WRITES)]
    source = program.source([*finding.blamed, *near, *costs, *trail])
    return Leaf(
        path,
        nbytes,
        cause.verdict,
        ok=is_excused or nbytes < options.min_bytes,
        extra_bytes=finding.extra_bytes,
        in_loop=any(x.loops for x in costs),
        source=source.line,
        remedy=cause.remedy.format(*finding.details),
        library=source.library,
        per_iteration=not all(x.is_counted for x in costs),
    )

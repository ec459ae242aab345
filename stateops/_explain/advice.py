"""Making a report, in which each leaf that fails says what `in_place` would do for it."""

import dataclasses
from collections.abc import Sequence

import jax

from stateops._core import compat
from stateops._dispatch.target import Target
from stateops._display.summary import byte_size
from stateops._explain.findings import Leaf
from stateops._explain.judge import CarryKey, Verdicts, judge
from stateops._explain.program import Program
from stateops._explain.report import Report
from stateops._explain.slots import Slot
from stateops._explain.sources import in_package
from stateops._explain.temporaries import find_temporaries
from stateops._rewrite.driver import rewrite
from stateops._rewrite.notes import Note

_MAY_BE_CURED = ("copied", "converted", "rewritten", "stacked", "gathered")
_WRAP = "Wrap the function in stateops.in_place, inside the jit"


def report_on(
    name: str, program: Program, traced: jax.stages.Traced, state: Sequence[Slot]
) -> Report:
    """Judges `program`, which was compiled from `traced`, and if that fails, its rewrite too."""
    verdicts = judge(program, traced, state)
    temporaries = find_temporaries(program, verdicts)
    leaves = [*verdicts.state.values(), *verdicts.carries.values()]
    if any(map(_may_be_cured, leaves)) and (jaxpr := compat.live_jaxpr(traced)) is not None:
        rewritten, notes = rewrite(jaxpr, Target(*compat.lowered_for(program.lowered)))
        after = verdicts
        if rewritten is not jaxpr:
            after = _judge_rewrite(program, compat.with_jaxpr(traced, rewritten), state)
        leaves = _advised(program, verdicts, after, notes)
    return Report(name, tuple(leaves), tuple(temporaries))


def _may_be_cured(leaf: Leaf) -> bool:
    return not leaf.ok and leaf.verdict in _MAY_BE_CURED


def _judge_rewrite(program: Program, traced: jax.stages.Traced, state: Sequence[Slot]) -> Verdicts:
    """The rewrite has the same inputs, but may leave others of them unused."""
    rewritten = Program(traced.lower(), program.options)
    inputs = _inputs(program)
    numbers, _ = compat.parameter_numbers(rewritten.lowered)
    renumbered = [
        dataclasses.replace(slot, parameter=numbers.get(inputs.get(slot.parameter)))  # type: ignore[arg-type]
        for slot in state
    ]
    return judge(rewritten, traced, renumbered)


def _inputs(program: Program) -> dict[int | None, int]:
    """The position among the jaxpr's inputs of each parameter."""
    return {number: i for i, number in compat.parameter_numbers(program.lowered)[0].items()}


def _advised(program: Program, before: Verdicts, after: Verdicts, notes: list[Note]) -> list[Leaf]:
    inputs, leaves = _inputs(program), []
    for (slot, leaf), rewritten in zip(before.state.items(), after.state.values(), strict=True):
        own = [note for note in notes if note.argument == inputs.get(slot.parameter)]
        leaves.append(_advise(leaf, _waste(rewritten), own))
    for key, leaf in before.carries.items():
        lines = {leaf.source, *leaf.library}
        own = [note for note in notes if note.source in lines]
        if _is_only_failure_of_its_size(key, before):
            own += [note for note in notes if note.carry_size == key.size]
        leaves.append(_advise(leaf, _carry_waste(key, before, after), own))
    return leaves


def _waste(leaf: Leaf) -> int:
    return 0 if leaf.ok else max(leaf.extra_bytes, 1)


def _carry_waste(key: CarryKey, before: Verdicts, after: Verdicts) -> int | None:
    """What a carry wastes after the rewrite, or None if it can't be told from another there."""
    failing = {k: x for k, x in after.carries.items() if k.size == key.size and not x.ok}
    if all(k.among == key.among for k in failing):
        return _waste(failing[key]) if key in failing else 0
    if _is_only_failure_of_its_size(key, before):
        return sum(map(_waste, failing.values()))
    return None


def _is_only_failure_of_its_size(key: CarryKey, verdicts: Verdicts) -> bool:
    return sum(k.size == key.size and not x.ok for k, x in verdicts.carries.items()) == 1


def _advise(leaf: Leaf, left: int | None, notes: list[Note]) -> Leaf:
    if not _may_be_cured(leaf) or left is None:
        return leaf
    if left >= leaf.extra_bytes:
        remedy = f"{leaf.remedy} stateops.in_place {_obstacle(notes)}."
        return dataclasses.replace(leaf, remedy=remedy)
    if left:
        cut = f"cuts the extra from {byte_size(leaf.extra_bytes)} to {byte_size(left)}"
        remedy = f"{leaf.remedy} stateops.in_place, inside the jit, {cut}."
    else:
        remedy = f"{_WRAP}. Or, by hand: {leaf.remedy}"
    return dataclasses.replace(leaf, remedy=remedy, cured_bytes=leaf.extra_bytes - left)


def _obstacle(notes: list[Note]) -> str:
    if missed := next((note for note in notes if not note.made), None):
        where = f" ({in_package(missed.source)})" if missed.source else ""
        return f"can't fix it, because {missed.reason}{where}"
    return "doesn't remove this cost" if notes else "has no rewrite for this update"

"""Whether `in_place` would fix each leaf that fails: the rewritten program is judged too."""

import dataclasses

from stateops._core import compat
from stateops._dispatch.target import Target
from stateops._explain.calls import LoweredCall
from stateops._explain.findings import Leaf
from stateops._explain.judge import judge
from stateops._explain.report import short_source
from stateops._explain.slots import slots_of
from stateops._rewrite.driver import rewrite
from stateops._rewrite.notes import Note

_MAY_BE_CURED = ("copied", "converted", "rewritten")


def advise(call: LoweredCall, leaves: list[Leaf], min_bytes: int, strict: bool) -> list[Leaf]:
    """`leaves`, with `in_place` as the first remedy where it works, or else why it doesn't."""
    failing = {x.path for x in leaves if not x.ok and x.verdict in _MAY_BE_CURED}
    if not failing or (jaxpr := compat.live_jaxpr(call.traced)) is None:
        return leaves
    rewritten, notes = rewrite(jaxpr, Target(*compat.lowered_for(call.lowered)))
    still = failing
    if rewritten is not jaxpr:
        lowered = compat.with_jaxpr(call.traced, rewritten).lower()
        after = judge(dataclasses.replace(call, lowered=lowered), min_bytes, strict).leaves
        still = {x.path for x in after if not x.ok}
    inputs = {number: i for i, number in compat.parameter_numbers(call.lowered)[0].items()}
    slots, _ = slots_of(call, lambda parameter, output: False)
    arguments = {x.path: inputs.get(x.parameter) for x in slots if x.parameter is not None}

    def advised(leaf: Leaf) -> Leaf:
        if leaf.path not in failing:
            return leaf
        remedy = (
            f"Wrap the function in stateops.in_place, inside the jit. Or, by hand: {leaf.remedy}"
        )
        if leaf.path in still:
            own = [note for note in notes if note.argument == arguments.get(leaf.path)]
            remedy = f"{leaf.remedy} stateops.in_place {_obstacle(own)}."
        return dataclasses.replace(leaf, remedy=remedy)

    return list(map(advised, leaves))


def _obstacle(notes: list[Note]) -> str:
    if missed := next((note for note in notes if not note.made), None):
        where = f" ({short_source(missed.source)})" if missed.source else ""
        return f"can't fix it, because {missed.reason}{where}"
    return "rewrites only a part of this update" if notes else "has no rewrite for this update"

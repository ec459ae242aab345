"""Which arguments of a call may be state, and which output each of their leaves becomes."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Literal

import jax
from jax.tree_util import KeyPath, keystr

from stateops._core import compat
from stateops._core.arrays import describe, nbytes
from stateops._core.types import PyTree
from stateops._explain.calls import Argument, Key, LoweredCall, Port
from stateops._steps import pairing

# How sure it is that an argument is state. For the last three, the program's data flow decides.
#   spare:     donated, but not returned
#   container: a pytree that comes back in the same structure
#   aligned:   a bare array, returned at the argument's own position, before other items
#   array:     any other bare array with an output of its type
Role = Literal["state", "spare", "container", "aligned", "array"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """What JAX knows of a leaf: its types, and its place among the program's arrays."""

    path: str
    nbytes: int
    donated: bool
    parameter: int | None  # None if it was pruned, or is new
    output: int | None  # None if the step doesn't return it
    before: str | None
    after: str | None
    argument: int | str = 0  # its position or keyword
    role: Role = "state"


def slots_of(
    call: LoweredCall, feeds: Callable[[int, int], bool]
) -> tuple[list[Slot], tuple[int, int]]:
    """The leaves that may be state, and how many parameters and outputs the program should have.

    `feeds(parameter, output)` tells between arguments and outputs of one shape.
    """
    parameters, count = compat.parameter_numbers(call.lowered)

    def related(argument: PyTree, part: PyTree) -> bool:
        new = pairing.leaves_by_path(part)
        pairs = ((x, new[key]) for key, x in pairing.leaves_by_path(argument).items() if key in new)
        return any(x.index in parameters and feeds(parameters[x.index], y.index) for x, y in pairs)

    returned, places = _pair(call, related)
    roles = {i: _role(call, x, returned[i], places.get(i)) for i, x in enumerate(call.arguments)}
    # JAX returns the final value of each `Ref` after the result: arguments, then closed-over ones.
    types = compat.result_types(call.lowered, refs=True)
    ref_outputs = iter(range(len(compat.result_types(call.lowered)), len(types)))
    taken = {x.name for i, x in enumerate(call.arguments) if roles[i] and x.position != call.first}
    slots = []
    for i, argument in enumerate(call.arguments):
        is_first = argument.position == call.first and "state" not in taken
        root, inputs = (
            "state" if is_first else argument.name,
            pairing.leaves_by_path(argument.ports),
        )
        for key in inputs | (returned[i] if roles[i] == "state" else {}):
            before, after, role = inputs.get(key), returned[i].get(key), roles[i]
            if before and before.is_ref:
                after, role = dataclasses.replace(before, index=next(ref_outputs)), "state"
            if role and (after or not argument.keeps_the_rest):
                slot = Slot(
                    path=root + argument.labels.get(key, keystr(key[0])),
                    nbytes=nbytes(before or after),
                    donated=bool(before and (before.donated or before.is_ref)),
                    parameter=parameters.get(before.index) if before else None,
                    output=after.index if after else None,
                    before=describe(before) if before else None,
                    after=describe(after) if after else None,
                    argument=argument.name if argument.position is None else argument.position,
                    role=role,
                )
                slots.append(slot)
    for output in ref_outputs:
        text = describe(types[output])
        path = f"<closed-over Ref {text}>"
        slots.append(Slot(path, nbytes(types[output]), True, count, output, text, text, path))
        count += 1
    return slots, (count, len(types))


def _pair(
    call: LoweredCall, related: Callable[[PyTree, PyTree], bool]
) -> tuple[list[dict[Key, Port]], dict[int, KeyPath]]:
    """The output for each leaf of each argument, and where in the result it was found."""
    returned = [x.returned or {} for x in call.arguments]
    parts = pairing.all_parts(call.result)
    waiting = {
        i: x
        for i, x in enumerate(call.arguments)
        if x.returned is None and not all(port.is_ref for port in jax.tree.leaves(x.ports))
    }

    def rank(i: int) -> int:
        """A donated first argument chooses first, then containers, which seldom fit by chance."""
        is_first = waiting[i].position == call.first and _is_donated(waiting[i])
        return 0 if is_first else 1 + _is_bare(waiting[i])

    places: dict[int, KeyPath] = {}
    order = sorted(waiting, key=lambda i: (rank(i), not _is_donated(waiting[i])))
    for _, group in itertools.groupby(order, rank):
        free = pairing.free_parts(parts, places.values())
        places |= pairing.assign({i: waiting[i].ports for i in group}, free, related)
    first = next((i for i, x in waiting.items() if x.position == call.first), None)
    if first is not None and not places and not any(returned):
        # Nothing comes back as it went in. The first argument may be a state that changes shape.
        ranks = {len(x.shape) for x in jax.tree.leaves(waiting[first].ports)}
        for place in pairing.best_places(waiting[first].ports, parts)[:1]:
            if any(len(x.shape) in ranks - {0} for x in jax.tree.leaves(parts[place])):
                places[first] = place
    for i, place in places.items():
        returned[i] = pairing.leaves_by_path(parts[place])
    return returned, places


def _role(
    call: LoweredCall, argument: Argument, returned: dict[Key, Port], place: KeyPath | None
) -> Role | None:
    # A plain function is lent donation for whatever it returns, which says nothing of its intent.
    donated = _is_donated(argument) and (
        argument.declared or call.compiler != "stateops.jit" or not returned
    )
    if argument.declared or (returned and (donated or argument.position == call.first)):
        return "state"
    if not returned:
        return "spare" if donated else None
    if not _is_bare(argument):
        return "container"
    items = len(call.result) if isinstance(call.result, tuple) else 0
    is_aligned = place is not None and [getattr(k, "idx", None) for k in place] == [
        argument.position
    ]
    return "aligned" if is_aligned and argument.position != items - 1 else "array"


def _is_donated(argument: Argument) -> bool:
    return any(x.donated for x in jax.tree.leaves(argument.ports))


def _is_bare(argument: Argument) -> bool:
    return isinstance(argument.ports, Port)

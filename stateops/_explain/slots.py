"""Which arguments of a call may be state, and which output each of their leaves becomes."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Literal

import jax
from jax.tree_util import KeyPath, keystr

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, describe, nbytes
from stateops._core.types import PyTree
from stateops._explain import follow
from stateops._explain.calls import Argument, Key, LoweredCall, Port
from stateops._explain.flow import Value, origin
from stateops._explain.program import Program
from stateops._explain.thresholds import is_most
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
    how_to_donate: str = ""

    def old(self, program: Program) -> Value | None:
        return None if self.parameter is None else program.parameters[self.parameter]

    def new(self, program: Program) -> Value | None:
        return None if self.output is None else program.outputs[self.output]


def state_of(call: LoweredCall, program: Program) -> list[Slot]:
    """The leaves of those arguments that the data flow of `program` shows to be state."""

    def feeds(parameter: int, output: int) -> bool:
        return follow.feeds_elementwise(program.parameters[parameter], program.outputs[output])

    declared = {x.name if x.position is None else x.position for x in call.arguments if x.declared}
    state: list[Slot] = []
    for (argument, _), group in itertools.groupby(slots_of(call, feeds), _argument_and_role):
        slots = list(group)
        is_guessed = argument not in declared and (call.is_plain or not slots[0].donated)
        if is_guessed and _is_gradient(program, slots):
            continue
        if any(is_state(program, slot) for slot in slots):
            state += slots
    return [] if all(slot.role == "spare" for slot in state) else state


def _argument_and_role(slot: Slot) -> tuple[int | str, Role]:
    return slot.argument, slot.role


def is_state(program: Program, slot: Slot) -> bool:
    """Whether this leaf shows that its argument is state, and not an input of a like shape."""
    if slot.role == "state":
        return True
    old, new = slot.old(program), slot.new(program)
    if slot.nbytes < min(program.options.min_bytes, LARGE_BYTES) and not (slot.donated and new):
        return False
    if slot.role == "spare":
        return old not in program.flow.donors.values()
    if old is None or new is None:
        return False
    if is_most(program.held(old).get(new, 0), old.shape.size):
        return slot.role != "array" or origin(new) is not old
    if not follow.feeds_elementwise(old, new):
        return False
    if slot.role != "array":
        return True
    # `x + layer(x)` is an activation, and `x - gradient` a weight.
    return any(x.is_gradient for x in follow.reach(new, lambda x: x.operands))


def _is_gradient(program: Program, slots: list[Slot]) -> bool:
    """Whether what comes back in the shape of an argument is only the gradient of that."""
    named = []
    for slot in slots:
        old, new = slot.old(program), slot.new(program)
        if old and new and is_most(program.held(old).get(new, 0), old.shape.size):
            return False
        if new and origin(new).op_name:
            named.append(origin(new))
    return bool(named) and all(x.is_gradient for x in named)


def slots_of(call: LoweredCall, feeds: Callable[[int, int], bool] | None = None) -> list[Slot]:
    """The leaves that may be state.

    `feeds(parameter, output)` tells between arguments and outputs of one shape.
    """
    parameters, count = compat.parameter_numbers(call.lowered)

    def related(argument: PyTree, part: PyTree) -> bool:
        new = pairing.leaves_by_path(part)
        pairs = ((x, new[key]) for key, x in pairing.leaves_by_path(argument).items() if key in new)
        return feeds is not None and any(
            x.index in parameters and feeds(parameters[x.index], y.index) for x, y in pairs
        )

    returned, places = _pair(call, related)
    roles = {i: _role(call, x, returned[i], places.get(i)) for i, x in enumerate(call.arguments)}
    # JAX returns the final value of each `Ref` after the result: arguments, then closed-over ones.
    types = compat.result_types(call.lowered, refs=True)
    ref_outputs = iter(range(len(compat.result_types(call.lowered)), len(types)))
    taken = {x.name for i, x in enumerate(call.arguments) if roles[i] and x.position != call.first}
    slots = []
    for i, argument in enumerate(call.arguments):
        is_first = argument.position == call.first and "state" not in taken
        root = "state" if is_first else argument.name
        inputs = pairing.leaves_by_path(argument.ports)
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
                    how_to_donate=_how_to_donate(call, argument),
                )
                slots.append(slot)
    for parameter, output in enumerate(ref_outputs, count):
        text = describe(types[output])
        path = f"<closed-over Ref {text}>"
        slots.append(Slot(path, nbytes(types[output]), True, parameter, output, text, text, path))
    return slots


def _how_to_donate(call: LoweredCall, argument: Argument) -> str:
    if call.compiler == "equinox.filter_jit":
        which = "all" if argument.position == 0 else "all-except-first"
        return f'Give {call.compiler} donate="{which}"'
    if argument.position is None:
        return f"Add {argument.name!r} to the donate_argnames of {call.compiler}"
    option = "state_argnums" if call.compiler == "stateops.jit" else "donate_argnums"
    return f"Add {argument.position} to the {option} of {call.compiler}"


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

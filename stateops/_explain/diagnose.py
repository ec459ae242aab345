"""Naming the cause, once a leaf is known not to be updated in place."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from stateops._explain import causes, follow
from stateops._explain.calls import LoweredCall
from stateops._explain.causes import Cause
from stateops._explain.flow import WRITES, Value
from stateops._explain.follow import Tracker
from stateops._explain.slots import Slot
from stateops._steps.donation import blocking_setting

_STAGING = {"parameter", "bitcast", "join", "copy", "slice", *WRITES}


class Finding(NamedTuple):
    """What is done to a buffer."""

    cause: Cause
    costs: Sequence[Value] = ()  # what is written that needn't be
    detail: str = ""  # for the remedy


def unpaired(call: LoweredCall, slot: Slot, old: Value | None, new: Value | None) -> Finding:
    """Why a leaf's new value isn't in its old buffer."""
    if slot.before is None:
        return Finding(causes.CREATED)
    if setting := blocking_setting():
        return Finding(causes.DONATION_OFF, detail=setting)
    if not slot.donated:
        return _not_donated(call, slot)
    if new is None:
        return Finding(causes.SPARE if slot.role == "spare" else causes.DROPPED)
    if slot.before != slot.after:
        types = f"{slot.before} and comes out as {slot.after}"
        if old is not None and new.shape.dims != old.shape.dims:
            return Finding(causes.GROWS, detail=types)
        widened = jax.enable_x64.value and new.shape.dtype in ("f64", "s64", "u64", "c128")
        return Finding(causes.WIDENED if widened else causes.DRIFTS, detail=types)
    if old is None:
        return Finding(causes.PRUNED)
    return Finding(causes.MISPAIRED if old.shape == new.shape else causes.MISPLACED)


def _not_donated(call: LoweredCall, slot: Slot) -> Finding:
    if call.compiler == "equinox.filter_jit":
        which = "all" if slot.argument == 0 else "all-except-first"
        return Finding(causes.NOT_DONATED, detail=f'Give {call.compiler} donate="{which}"')
    if call.compiler == "stateops.jit" and isinstance(slot.argument, int):
        option = "state_argnums"
    else:
        option = "donate_argnums" if isinstance(slot.argument, int) else "donate_argnames"
    cause = causes.DONATED_INSIDE if call.inner_donates else causes.NOT_DONATED
    return Finding(cause, detail=f"Add {slot.argument!r} to the {option} of {call.compiler}")


def moved(tracker: Tracker, path: list[Value], costs: list[Value], buffer: Value) -> Cause:
    """Why a buffer that keeps most of its values is written whole, judging by the largest moves."""
    size = buffer.shape.size
    largest = max(x.shape.size for x in costs)
    large = [x for x in path if 4 * x.shape.size * x.runs >= size or x.shape.size >= largest]
    ops = {x.op for x in large}
    if ops & {*follow.COLLECTIVES, "all-reduce"}:
        return causes.SUMMED if any(map(follow.is_on_one_device, path)) else causes.GATHERED
    if converts := [x for x in large if x.op in follow.CONVERTS]:
        by_user = any(x.op_name.endswith("convert_element_type") for x in converts)
        if any("sequence_slice" in x.op_name for x in path):
            return causes.CONVERTED_BY_KERNEL
        return causes.CAST if by_user else causes.CONVERTED
    if any(x.op in WRITES and x.shape.size < size for x in path):
        return causes.RESTACKED
    if any(x.op in WRITES for x in costs):
        return causes.VISITS_EVERY_ROW
    changes = [change for x in large if (change := tracker.sparse_change(x))]
    if changes and all(x.is_gradient for x in changes):
        return causes.DENSE_GRADIENT
    if changes and not any(x.is_mask for x in changes):
        return causes.SPREAD
    if ops & follow.MASKS and "gather" not in ops:
        return causes.MASKED
    if any(x.shape.space != buffer.shape.space for x in costs) and ops <= _STAGING:
        return causes.STAGED
    if ops & {*follow.CUTS, "concatenate"}:
        return causes.SHIFTED
    if not all(follow.is_plain_copy(x, size) for x in costs if x.shape.size >= largest):
        return causes.RELAID
    if follow.branches(path):
        return causes.BRANCHED
    if any(x.op in WRITES and _extents(x) != _extents(buffer) for x in path):
        return causes.RESHAPED
    return copied_in_loop(path) if any(x.loops for x in costs) else causes.OLD_VALUE_LIVES


def copied_in_loop(path: list[Value]) -> Cause:
    """Why each iteration of a loop copies a buffer."""
    is_gradient = any(x.is_gradient for x in path if x.op in WRITES)
    return causes.GRADIENT_OF_WRITES if is_gradient else causes.OLD_VALUE_LIVES_IN_LOOP


def _extents(value: Value) -> list[int]:
    return [n for n in value.shape.dims if n > 1]

"""Naming the cause for which a buffer that keeps most of its values is written whole."""

from stateops._explain import causes, follow
from stateops._explain.causes import Finding
from stateops._explain.flow import WRITES, Value
from stateops._explain.program import Program
from stateops._explain.thresholds import NOTABLE

_STAGING = {"parameter", "bitcast", "join", "copy", "slice", *WRITES}


def moved(program: Program, buffer: Value, path: list[Value], costs: list[Value]) -> Finding:
    """Judges by the largest moves on the `path` from the old value of `buffer` to the new."""
    size = buffer.shape.size
    largest = max(x.shape.size for x in costs)
    large = [x for x in path if x.shape.size * x.runs >= NOTABLE * size or x.shape.size >= largest]
    ops = {x.op for x in large}
    if ops & {*follow.COLLECTIVES, "all-reduce"}:
        is_summed = any(map(follow.is_on_one_device, path))
        return Finding(causes.SUMMED if is_summed else causes.GATHERED, costs)
    if converts := [x for x in large if x.op in follow.CONVERTS]:
        return _converted(program, path, costs, converts)
    if any(x.op in WRITES and x.shape.size < size for x in path):
        return Finding(causes.RESTACKED, costs)
    if any(x.op in WRITES for x in costs):
        return Finding(causes.VISITS_EVERY_ROW, costs)
    if masks := [x for x in large if x.op in follow.MASKS and "gather" not in ops]:
        return _combined(program, buffer, masks, costs)
    if any(x.shape.space != buffer.shape.space for x in costs) and ops <= _STAGING:
        return Finding(causes.STAGED, costs)
    if "gather" in ops and "concatenate" not in ops:  # a shift by a traced amount has both
        return Finding(causes.REORDERED, costs, blamed=[x for x in large if x.op == "gather"])
    if ops & {*follow.CUTS, "concatenate"}:
        return Finding(causes.SHIFTED, costs)
    others = [x for x in costs if x.shape.size >= largest and not follow.is_plain_copy(x, size)]
    if not others:
        return copied(program, buffer, path, costs)
    if any(x.op in follow.COPIES for x in others):
        return Finding(causes.RELAID, costs)
    return _unexplained(program, causes.UNEXPLAINED_PASS, others, costs)


def copied(program: Program, buffer: Value, path: list[Value], costs: list[Value]) -> Finding:
    """Why XLA duplicates a buffer as it is."""
    writes = [x for x in path if x.op in WRITES]
    loops = max((x.loops for x in costs), key=len)
    is_read = any(follow.old_value_is_used(x, loops, program.results) for x in writes)
    also = ", and read only the updated array" if is_read else ""
    if follow.branches(path):
        return Finding(causes.BRANCHED, costs, (also,))
    if any(_extents(x) != _extents(buffer) for x in writes):
        return Finding(causes.RESHAPED, costs, (also,))
    if not loops:
        if is_read:
            return Finding(causes.OLD_VALUE_LIVES, costs)
    elif backward := [x for x in writes if x.is_gradient]:
        if plain := [x for x in backward if not program.is_ours([x])]:
            return Finding(causes.GRADIENT_OF_WRITES, costs, blamed=plain)
    elif is_read:
        return Finding(causes.OLD_VALUE_LIVES_IN_LOOP, costs)
    return _unexplained(program, causes.UNEXPLAINED_COPY, [*writes, *path, *costs], costs)


def _converted(
    program: Program, path: list[Value], costs: list[Value], converts: list[Value]
) -> Finding:
    if any("sequence_slice" in x.op_name for x in path):
        return Finding(causes.CONVERTED_BY_KERNEL, costs)
    if any(x.operation == "convert_element_type" for x in converts):
        return Finding(causes.CAST, costs)
    if program.is_ours(x for x in path if x.op in WRITES):
        return _unexplained(program, causes.UNEXPLAINED_PASS, [*converts, *path], costs)
    if any(x.operation == "bitcast_convert_type" for x in converts):
        return Finding(causes.CAST, costs)
    return Finding(causes.CONVERTED, costs)


def _combined(program: Program, buffer: Value, masks: list[Value], costs: list[Value]) -> Finding:
    """Why an elementwise operation that changes little goes over all of `buffer`."""
    changes = {x: usual for x in masks if (usual := program.tracker.sparse_change(x))}
    # Differentiating `.at[rows].set` adds a mask of the rows, to the forward pass too.
    is_added = any(x.op == "select" and not usual.is_mask for x, usual in changes.items())
    if buffer.op == "join" and (buffer.is_gradient or (is_added and "jvp(" in buffer.op_name)):
        return _in_gradient_of_loop(program, buffer, masks, costs)
    if changes and all(x.is_gradient for x in changes.values()):
        is_reduced = any(x.is_reduced for x in changes.values())
        return Finding(causes.REDUCED_GRADIENT if is_reduced else causes.DENSE_GRADIENT, costs)
    if changes and not any(x.is_mask for x in changes.values()):
        return Finding(causes.SPREAD, costs, (next(iter(changes)).operation,))
    is_mapped = not changes and any("vmap(" in x.op_name for x in masks)
    return Finding(causes.MASKED_BY_VMAP if is_mapped else causes.MASKED, costs)


def _in_gradient_of_loop(
    program: Program, carry: Value, masks: list[Value], costs: list[Value]
) -> Finding:
    loop = program.source([carry])
    chosen = (x for x in masks if follow.is_choice(x) and not program.tracker.sparse_change(x))
    if choices := [x for x in chosen if not program.is_ours([x])]:
        return Finding(causes.GRADIENT_OF_MASK, costs, (loop,), choices)
    # The sum of cotangents has no line of its own, but what it adds does.
    terms = [y for x in masks for y in x.operands if y.op in WRITES and y.op_name]
    named = [*terms, *masks]
    if program.is_ours(named):
        return _unexplained(program, causes.UNEXPLAINED_PASS, named, costs)
    details = loop, named[0].operation, program.source(named)
    return Finding(causes.GRADIENT_PASS, costs, details, named)


def _unexplained(
    program: Program, cause: causes.Cause, suspects: list[Value], costs: list[Value]
) -> Finding:
    named = [x for x in suspects if x.has_line] or suspects
    return Finding(cause, costs, (named[0].operation, program.source(named)), named)


def _extents(value: Value) -> list[int]:
    return [n for n in value.shape.dims if n > 1]

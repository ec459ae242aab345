"""Following an axis through a node that treats each index along it separately."""

import math
from collections.abc import Sequence

from stateops._rewrite.ir.graph import Node, Shape
from stateops._rewrite.ir.values import ELEMENTWISE

REDUCTIONS = {f"reduce_{op}" for op in ("sum", "prod", "max", "min", "and", "or", "xor")}
SCATTERS = {"scatter", *(f"scatter-{op}" for op in ("add", "sub", "mul", "min", "max"))}
_DRAWS = {"random_bits", "random_split", "random_fold_in"}
# They may add axes at the end, or use up the last.
_KEEP_LEADING_AXES = {
    *_DRAWS,
    *("random_seed", "random_clone"),
    *("random_wrap", "random_unwrap", "threefry2x32", "bitcast_convert_type"),
    *("sharding_constraint", "reshard"),
}
# For each, the parameter that names the axes along which it mixes or moves elements.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
    "top_k": "axis",
}


def follow_axis(node: Node, position: int, axis: int) -> int | None:
    """The axis of the results of `node` that `axis` of the operand at `position` becomes.

    The results at one index along it depend on that operand only at the same index. If that isn't
    known to be so, it returns `None`.
    """
    if not node.results:
        return None
    found = _candidate(node, position, axis)
    size = node.operands[position].shape[axis]
    if found is None or any(x.shape[found : found + 1] != (size,) for x in node.results):
        return None
    return found


def is_understood(node: Node) -> bool:
    """Whether `node` only computes its results, so that any operands do for it."""
    return node.name in _UNDERSTOOD and not node.has_effects


def _candidate(node: Node, position: int, axis: int) -> int | None:
    """As `follow_axis`, provided that the axis keeps its size."""
    name, params = node.name, node.params
    if name in ELEMENTWISE or name in _KEEP_LEADING_AXES:
        if name in _DRAWS and str(node.operands[0].dtype) != "key<fry>":
            return None  # other generators may draw for a whole batch from its first key
        return axis
    if name in _ALONG:
        along = params.get(_ALONG[name], len(node.operands[0].shape) - 1)
        return None if axis in (along if isinstance(along, tuple) else (along,)) else axis
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return _without(axis, params["axes"])
    if name in SCATTERS:
        return _through_scatter(node, position, axis)
    match name:
        case "slice" | "dynamic_slice":
            return axis if position == 0 else None
        case "dynamic_update_slice":
            return axis if position < 2 else None
        case "pad":
            return axis if not any(params["padding_config"][axis]) else None
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return params["permutation"].index(axis)
        case "squeeze":
            return _without(axis, params["dimensions"])
        case "unstack":
            return _without(axis, [params["axis"]])
        case "stack":
            return axis if axis < params["axis"] else axis + 1
        case "reshape" if not params["dimensions"]:
            return reshaped_axis(node.operands[0].shape, axis, node.results[0].shape)
        case "dot_general":
            return _through_dot(node, position, axis)
        case "gather":
            return _through_gather(node, position, axis)
        case "ragged_copy" | "ragged_take":
            return axis if axis < len(node.operands[-1].shape) - 1 else None
    return None


_UNDERSTOOD = {
    *ELEMENTWISE,
    *_KEEP_LEADING_AXES,
    *_ALONG,
    *REDUCTIONS,
    *SCATTERS,
    *("argmax", "argmin", "slice", "dynamic_slice", "dynamic_update_slice", "pad", "iota"),
    *("broadcast_in_dim", "transpose", "squeeze", "unstack", "stack", "reshape", "dot_general"),
    *("gather", "ragged_copy", "ragged_take"),
}


def reshaped_axis(shape: Shape, axis: int, target: Shape) -> int | None:
    """The axis of `target` that `axis` of `shape` becomes, if a reshape leaves it whole."""
    before = math.prod(shape[:axis])
    for found, size in enumerate(target):
        if size == shape[axis] and math.prod(target[:found]) == before:
            return found
    return None


def _without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _others(rank: int, taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _through_dot(node: Node, position: int, axis: int) -> int | None:
    contracted, batch = node.params["dimension_numbers"]
    if axis in batch[position]:
        return batch[position].index(axis)
    free = _without(axis, [*contracted[position], *batch[position]])
    if free is None:
        return None
    if position == 0:
        return len(batch[0]) + free
    return len(node.operands[0].shape) - len(contracted[0]) + free


def _through_gather(node: Node, position: int, axis: int) -> int | None:
    numbers = node.params["dimension_numbers"]
    index_axes = _others(len(node.results[0].shape), numbers.offset_dims)
    if position == 1:
        return index_axes[axis] if axis < len(index_axes) else None
    if axis in numbers.operand_batching_dims:
        paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return index_axes[paired]
    offset = _without(axis, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    return None if offset is None else numbers.offset_dims[offset]


def _through_scatter(node: Node, position: int, axis: int) -> int | None:
    numbers = node.params["dimension_numbers"]
    if position == 0:
        return axis
    if position == 2 and axis in numbers.update_window_dims:
        unit = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
        return _others(len(node.results[0].shape), unit)[numbers.update_window_dims.index(axis)]
    index_axis = axis if position == 1 else _without(axis, numbers.update_window_dims)
    if index_axis not in numbers.scatter_indices_batching_dims:
        return None
    return numbers.operand_batching_dims[numbers.scatter_indices_batching_dims.index(index_axis)]

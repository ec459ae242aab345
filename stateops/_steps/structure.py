"""Checking, while a step is traced, that the state it returns can take over the state it got."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef, keystr

from stateops._core.arrays import as_array, conform, describe
from stateops._core.trees import NUMBERS, children_with_keys, is_leaf, is_static
from stateops._core.types import PyTree
from stateops._ops.resources import Resources
from stateops._steps import pairing
from stateops._steps.account.boxes import Static, Tie, is_box


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a step's result from what its compiled program returns.

    JAX pairs donated inputs with outputs by order. So the program returns the leaves of the old
    state first, then any that the state gained, and then the rest of the result. Otherwise a new
    leaf or an output of the same shape could take the buffer of a leaf.
    """

    places: tuple[pairing.Place, ...]  # of the states in the result
    boxed: bool  # whether the result has static leaves or ties
    # If the state has grown: its structure, and each leaf's index among the old and added leaves.
    tree: PyTreeDef | None = None
    order: tuple[int, ...] = ()


class NumberChanged(Exception):
    """The step changes a number that was taken to be static, so that leaf must be an array."""

    def __init__(self, path: KeyPath) -> None:
        super().__init__(path)
        self.path = path


@dataclasses.dataclass(frozen=True)
class Match:
    """The leaves of the states that a step returns. `tree` and `order` are as in a `Recipe`."""

    kept: list[Array]  # the new value of each old leaf
    added: list[Array]
    tree: PyTreeDef | None = None
    order: tuple[int, ...] = ()


def match(
    step: str, names: Sequence[str], before: Sequence[PyTree], after: Sequence[PyTree]
) -> Match:
    """Checks the states that a step returns against the boxed ones that it got."""
    old = pairing.leaves_by_path(tuple(before), is_box)
    resources: set[tuple[Hashable, ...]] = set()
    for i, name in enumerate(names):
        _compare(step, name, (), before[i], after[i], resources)
    kept = {key: x for key, x in old.items() if not is_box(x)}
    position = {key: i for i, key in enumerate(kept)}
    added: list[Array] = []
    order: list[int] = []
    stand_ins: list[Static | int] = []  # for the leaves, to find the boxed structure with
    for key, leaf in pairing.leaves_by_path(tuple(after)).items():
        full_path, _ = key
        argument, *path = full_path
        root = names[argument.idx]
        name = root + keystr(tuple(path))
        was = old.get(key)
        if is_box(was) or (was is None and is_static(leaf)):
            _require_unchanged(step, name, full_path, was or Static(leaf), leaf)
            stand_ins.append(Static(leaf))
            continue
        is_variable = any((root, *path[:i]) in resources for i in range(len(path)))
        if was is None or (is_variable and describe(leaf) != describe(was)):
            # A variable's old value stays among the outputs, to keep the later leaves paired.
            order.append(len(kept) + len(added))
            added.append(as_array(leaf, name))
        else:
            order.append(position[key])
            try:
                kept[key] = conform(leaf, was, f"{name} after step {step}", "before it, the leaf")
            except ValueError as error:
                error.add_note(f"If {root} isn't the state, say which is with state_argnums.")
                raise
        stand_ins.append(0)
    boxed_after = jax.tree.unflatten(jax.tree.structure(tuple(after)), stand_ins)
    tree: PyTreeDef = jax.tree.structure(boxed_after)
    if added or tree != jax.tree.structure(tuple(before)):
        return Match(list(kept.values()), added, tree, tuple(order))
    return Match(list(kept.values()), [])


def _require_unchanged(step: str, name: str, path: KeyPath, old: Static, new: object) -> None:
    if (is_static(new) or type(new) in NUMBERS) and old == Static(new):
        return
    if not is_static(old.value):
        raise NumberChanged(path)
    raise ValueError(
        f"Step {step} changes {name} from {old.value!r} to {new!r}. A leaf that isn't an array or "
        "a number is static, so the next call would compile again. Keep it constant."
    )


def _children(node: PyTree) -> dict[tuple[Hashable, int], PyTree]:
    return pairing.numbered(children_with_keys(node))


def _static_fields(node: PyTree) -> Hashable:
    _, fields = jax.tree_util.flatten_one_level(node)
    return fields


def _kind(node: PyTree) -> str:
    if is_leaf(node):
        return "an array"
    return f"a {type(node).__name__}"


def _compare(
    step: str,
    root: str,
    path: KeyPath,
    old: PyTree,
    new: PyTree,
    resources: set[tuple[Hashable, ...]],
) -> None:
    """Refuses every change of structure but a new key, a filled `None` or a changed variable.

    It adds `(root, *path)` to `resources` for each `Resources` that it finds.
    """
    if old is None or ((is_leaf(old) or is_box(old)) and is_leaf(new)):
        return
    name = root + keystr(path)
    if new is None:
        raise ValueError(f"Step {step} returns None for {name}. Return it, changed or not.")
    if Tie in (type(old), type(new)) and (type(old) is not type(new) or old != new):
        raise ValueError(
            f"Step {step} changes which object {name} shares with another path, as jax.tree.map "
            "does to tied weights. Update the shared object itself, or untie it before the call."
        )
    if type(old) is not type(new):
        was, now = _kind(old), _kind(new)
        raise ValueError(f"Step {step} turns {name} from {was} into {now}. It must stay {was}.")
    if isinstance(old, Resources):
        resources.add((root, *path))
        lost = [key for key in old if key not in new]
        if lost:
            raise ValueError(f"Step {step} drops {name}[{lost[0]!r}]. Return it, changed or not.")
        return
    before, after = _children(old), _children(new)
    has_grown = len(after) > len(before)
    if isinstance(old, list | tuple) and has_grown:
        raise ValueError(
            f"Step {step} grows {name} from {len(before)} items to {len(after)}, so every call "
            "would compile again. Return what grows as output; for linen's sow, keep that "
            "collection out of the state or pass a reduce_fn."
        )
    for key in before:
        if key not in after:
            raise ValueError(
                f"Step {step} drops {name}{key[0]}. Return it, changed or not, or pass it as "
                "another argument if it isn't state."
            )
    old_static, new_static = _static_fields(old), _static_fields(new)
    if old_static != new_static and not (isinstance(old, Mapping) and has_grown):
        raise ValueError(
            f"Step {step} changes a static field of {name}, from {old_static!r} to {new_static!r}, "
            "so the next call would compile again. Make the field an array, or keep it constant."
        )
    for key, child in before.items():
        _compare(step, root, (*path, key[0]), child, after[key], resources)

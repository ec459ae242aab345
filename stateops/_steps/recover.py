"""`recover`: the state that an interrupt kept from its caller."""

import itertools
from collections.abc import Callable, Sequence

import jax

from stateops._core.arrays import is_deleted
from stateops._core.types import PyTree, Tree
from stateops._steps import ledger, packed


def recover(state: Tree) -> Tree:
    """Returns the state that `state` became, or `state` itself if no step has consumed it.

    Ctrl-C in `state, out = step(state)` may come after the step has consumed the old state and
    before the new one is assigned. This gets the new one back, without a copy. It also gets the
    state of a step that raised for `mode="raise"`. The step's other outputs are not recovered.

    Args:
        state: What was passed to a `stateops.jit` step as its state. For a step with several
            `state_argnums`, pass a tuple of them all.

    Raises:
        RuntimeError: If the new state is no longer whole, as after a later step consumed it too.

    Examples:
        >>> step, state = so.jit(lambda count: count + 1), jnp.zeros(2)
        >>> _ = step(state)  # as if an interrupt had lost the result
        >>> print(so.recover(state))
        [1. 1.]
    """
    deleted = [x for x in jax.tree.leaves(state) if is_deleted(x)]
    if not deleted:
        return state
    entry = ledger.consumed_with(deleted[0])
    if entry is None or entry.tree is None:
        raise RuntimeError(
            "This state can't be recovered: it was deleted by something other than a stateops "
            "step, or only a part of it is left."
        )
    states = None
    if entry.results:
        states, _ = packed.unpack_states(entry.results[0])
    if states is None or any(map(is_lost, jax.tree.leaves(states))):
        raise RuntimeError(
            f"This state can't be recovered: step {entry.consumer} consumed it, and no whole "
            "result is left. Either a later call consumed that too, or the step failed as it ran."
        )
    given = _by_argument(entry.leaves(), entry.tree)
    for old, new in zip(given, states, strict=True):
        if _is_argument(state, old, new):
            return new
    if _is_every_argument(state, given, states):
        make: Callable[..., Tree] = getattr(state, "_make", type(state))
        return make(states)
    raise ValueError(
        f"recover needs the state just as step {entry.consumer} got it, and not a part of it or "
        "more. If that step has several state_argnums, pass a tuple of them in that order."
    )


def is_lost(leaf: object) -> bool:
    """Whether `leaf` is deleted, or the program that was to compute it has failed."""
    try:
        jax.block_until_ready(leaf)
    except (RuntimeError, ValueError):
        return True
    return False


def _by_argument(leaves: list[object], tree: jax.tree_util.PyTreeDef) -> list[list[object]]:
    rest = iter(leaves)
    return [list(itertools.islice(rest, child.num_leaves)) for child in tree.children()]


def _is_every_argument(state: object, given: list[list[object]], states: Sequence[PyTree]) -> bool:
    """Whether `state` lists all the state arguments of a step that has several."""
    if len(states) <= 1 or not isinstance(state, tuple | list) or len(state) != len(states):
        return False
    return all(map(_is_argument, state, given, states))


def _is_argument(state: PyTree, old: list[object], new: PyTree) -> bool:
    """Whether `state` has just the arrays `old`, and is the kind of container that `new` is."""
    arrays = {id(x) for x in jax.tree.leaves(state) if isinstance(x, jax.Array)}
    if arrays != {id(x) for x in old if x is not None}:
        return False
    both_leaves = jax.tree_util.all_leaves([state, new])
    return both_leaves or state is None or type(state) is type(new)

"""Finding where in its result a function returns an argument. `jit` and `explain` both ask here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from stateops._core.trees import is_leaf
from stateops._core.types import PyTree

# A position in nested tuples: `()` for the whole result, `(1,)` for its second item.
Place = tuple[int, ...]


class Fit(NamedTuple):
    """How well a part of a result matches an argument. Better fits compare greater."""

    shapes: (
        float  # the share of the argument's leaves that come back, at their path, in their shape
    )
    paths: float  # the same, in any shape
    same_type: bool
    same_structure: bool
    dtypes: float  # the share that come back in their shape and dtype

    @property
    def is_whole(self) -> bool:
        """Whether the whole argument comes back, perhaps with more leaves."""
        return self.shapes == 1 and self.same_type


def leaves_by_path(tree: PyTree, is_leaf: Any = None) -> dict[tuple[KeyPath, int], Any]:
    """Each leaf, by its path and a count of earlier leaves with that path: keys may repeat."""
    return numbered(jax.tree.leaves_with_path(tree, is_leaf))


def numbered(items: Iterable[tuple[Any, Any]]) -> dict[tuple[Any, int], Any]:
    """The values of `items` by their key and the number of its earlier occurrences."""
    found: dict[tuple[Any, int], Any] = {}
    counts: dict[Any, int] = {}
    for key, value in items:
        counts[key] = counts.get(key, -1) + 1
        found[key, counts[key]] = value
    return found


def fit(argument: PyTree, part: PyTree) -> Fit:
    """How well `part` matches `argument`. A leaf is a number, or has a shape and a dtype."""
    return _fit(argument, leaves_by_path(argument), jax.tree.structure(argument), part)


def _fit(argument: PyTree, old: dict[Any, Any], tree: Any, part: PyTree) -> Fit:
    pairs = [(old[key], x) for key, x in leaves_by_path(part).items() if key in old]
    alike = [(x, y) for x, y in pairs if getattr(x, "shape", ()) == getattr(y, "shape", ())]
    typed = [x for x, y in alike if getattr(x, "dtype", None) == getattr(y, "dtype", None)]
    shapes, paths, dtypes = (len(x) / len(old) if old else 1 for x in (alike, pairs, typed))
    same_type = argument is None or type(argument) is type(part)
    same_type |= is_leaf(argument) and is_leaf(part)
    return Fit(shapes, paths, same_type, tree == jax.tree.structure(part), dtypes)


def best_places(argument: PyTree, parts: dict[Any, PyTree]) -> list[Any]:
    """The keys of those `parts` that fit `argument` best, in order. Empty if none fits at all."""
    old, tree = leaves_by_path(argument), jax.tree.structure(argument)
    fits = {place: _fit(argument, old, tree, part) for place, part in parts.items()}
    if old:
        fits = {place: x for place, x in fits.items() if x.paths}
    else:
        fits = {place: x for place, x in fits.items() if x.same_type}
    best = max(fits.values(), default=None)
    return [place for place, x in fits.items() if x == best]


def assign(
    arguments: Mapping[int, PyTree],
    parts: dict[Any, PyTree],
    related: Callable[[PyTree, PyTree], bool] | None = None,
) -> dict[int, Any]:
    """For each of `arguments` that comes back, the first free one of the `parts` that fit best.

    Arguments choose in order. Those with a part that is `related` to them go first.
    """
    places: dict[int, Any] = {}
    for accepts in (related, None) if related else (None,):
        for i, argument in arguments.items():
            found = [] if i in places else best_places(argument, free_parts(parts, places.values()))
            if found and fit(argument, parts[found[0]]).shapes:
                for place in sorted(found, key=len):
                    if not accepts or accepts(argument, parts[place]):
                        places[i] = place
                        break
    return places


def infer_states(args: Sequence[PyTree], result: PyTree) -> dict[int, Place]:
    """The `state_argnums` with which to compile a function, and the place of each in `result`."""
    places: dict[int, Place] = {0: (0,)} if _comes_first((0,), args[:1], result) else {}
    parts = free_parts(dict(tuple_parts(result)), places.values())
    rest = [i for i, x in enumerate(args) if i not in places and jax.tree.leaves(x)]
    rest.sort(key=lambda i: is_leaf(args[i]))  # a container is less likely to fit by chance
    for i, place in assign({i: args[i] for i in rest}, parts).items():
        found = fit(args[i], parts[place])
        if i == 0 or (found.same_structure and found.dtypes == 1):
            places[i] = place
    return dict(sorted(places.items()))


def all_parts(result: PyTree) -> dict[KeyPath, Any]:
    """Every subtree of `result`, by path, each before those within it."""
    found: dict[KeyPath, Any] = {}

    def visit(path: KeyPath, node: Any) -> bool:
        found[path] = node
        return False

    jax.tree.flatten_with_path(result, is_leaf=visit, is_leaf_takes_path=True)
    return found


def free_parts(parts: dict[Any, PyTree], taken: Collection[Any]) -> dict[Any, PyTree]:
    """The `parts` that lie neither within nor around one that is `taken`."""
    return {p: x for p, x in parts.items() if not any(overlap(p, q) for q in taken)}


def tuple_parts(result: PyTree, place: Place = (), depth: int = 2) -> Iterator[tuple[Place, Any]]:
    """The result, its items if it is a tuple, and theirs."""
    yield place, result
    for i, item in enumerate(result if depth and isinstance(result, tuple) else ()):
        yield from tuple_parts(item, (*place, i), depth - 1)


def find_places(
    step: str, names: Sequence[str], argnums: Place, states: Sequence[PyTree], result: PyTree
) -> tuple[Place, ...]:
    """Where a step that has no `state_outnums` returns each of its state arguments."""
    parts = dict(tuple_parts(result))
    if _comes_first(argnums, states, result):
        return tuple((i,) for i in range(len(states)))
    places: list[Place] = []
    for name, state in zip(names, states, strict=True):
        found = best_places(state, free_parts(parts, places))
        if not jax.tree.leaves(state):
            found = sorted(found, key=len)[:1]  # with no arrays in it, any place serves
        if not found and len(states) == 1 and _is_pair(result) and jax.tree.leaves(result[0]):
            found = [(0,)]  # the check of its structure says what is wrong
        if not found:
            raise TypeError(
                f"Step {step} doesn't return its {name}: nothing in its result has that structure. "
                "Return it alone or in a tuple. For a function that updates Flax NNX modules "
                "without returning them, use stateops.nnx.as_step."
            )
        if len(found) > 1 and fit(state, parts[found[0]]).is_whole:
            items = " and ".join("result" + "".join(f"[{i}]" for i in p) for p in found)
            raise ValueError(
                f"Step {step} returns more than one value like its {name}: {items}. Say which "
                "item of the result is the state, with stateops.jit(..., state_outnums=)."
            )
        places.append(found[0])
    return tuple(places)


def overlap(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether one of two paths lies within the other."""
    return all(a == b for a, b in zip(first, second, strict=False))


def _is_pair(result: PyTree) -> bool:
    return isinstance(result, tuple) and len(result) == 2


def _comes_first(argnums: Place, states: Sequence[PyTree], result: PyTree) -> bool:
    """Whether the result is `(*states, *outputs)` for leading arguments: the first reading."""
    count = len(states)
    if argnums != tuple(range(count)) or not isinstance(result, tuple) or len(result) < count:
        return False
    if count == 1 and _is_pair(result):
        (state,), first = states, result[0]
        # A container with a leaf of the wrong shape is a mistake to report, not an output.
        return (x := fit(state, first)).is_whole or (x.same_structure and not is_leaf(state))
    return count > 1 and all(fit(*pair).is_whole for pair in zip(states, result, strict=False))


def item_at(result: PyTree, place: Place) -> PyTree:
    """The part of nested tuples at `place`."""
    for i in place:
        result = result[i]
    return result


def with_items(result: PyTree, places: Sequence[Place], items: Sequence[PyTree]) -> PyTree:
    """Nested tuples with each of `items` at its place."""
    for i, place in enumerate(places):
        if not place:
            return items[i]
        parts, first = list(result), place[0]
        if len(place) == 1:
            parts[first] = items[i]
        else:
            parts[first] = with_items(parts[first], [place[1:]], [items[i]])
        is_named = type(result) is not tuple and hasattr(result, "_make")
        result = result._make(parts) if is_named else tuple(parts)
    return result


def without_items(result: PyTree, places: Sequence[Place]) -> PyTree:
    """Nested tuples without the items at `places`: `None` if none is left, or a lone one itself."""
    if not places:
        return result
    if () in places:
        return None
    inner = [[p[1:] for p in places if p[0] == i] for i in range(len(result))]
    items = [without_items(*pair) for pair in zip(result, inner, strict=True)]
    kept = [x for x, within in zip(items, inner, strict=True) if not within or x is not None]
    return None if not kept else kept[0] if len(kept) == 1 else tuple(kept)

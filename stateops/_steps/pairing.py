"""Finding where in its result a function returns an argument. `jit` and `explain` both ask here."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath, PyTreeDef

from stateops._core.trees import is_leaf
from stateops._core.types import PyTree

# A position in nested tuples: `()` for the whole result, `(1,)` for its second item.
Place = tuple[int, ...]


# A leaf's path, and the number of earlier leaves with that path: keys may repeat.
LeafKey = tuple[KeyPath, int]

Path = TypeVar("Path", bound=tuple[Hashable, ...])  # a `Place` or a `KeyPath`
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Fit(NamedTuple):
    """How well a part of a result matches an argument. Better fits compare greater."""

    shapes: float  # the share of the argument's leaves that come back, at their path and shape
    paths: float  # the same, in any shape
    same_type: bool
    same_structure: bool
    dtypes: float  # the share that come back in their shape and dtype

    @property
    def is_whole(self) -> bool:
        """Whether the whole argument comes back, perhaps with more leaves."""
        return self.shapes == 1 and self.same_type


def leaves_by_path(
    tree: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> dict[LeafKey, PyTree]:
    """Each leaf, or each subtree for which `is_leaf` holds."""
    return numbered(jax.tree.leaves_with_path(tree, is_leaf))


def numbered(items: Iterable[tuple[Key, Value]]) -> dict[tuple[Key, int], Value]:
    """The values of `items` by their key and the number of its earlier occurrences."""
    found: dict[tuple[Key, int], Value] = {}
    counts: dict[Key, int] = {}
    for key, value in items:
        earlier = counts.get(key, 0)
        found[key, earlier] = value
        counts[key] = earlier + 1
    return found


def fit(argument: PyTree, part: PyTree) -> Fit:
    """How well `part` matches `argument`. A leaf is a number, or has a shape and a dtype."""
    return _Pattern(argument).fit(part)


class _Pattern:
    """An argument, flattened once to be compared with many parts of a result."""

    def __init__(self, argument: PyTree) -> None:
        self._argument = argument
        self._tree: PyTreeDef = jax.tree.structure(argument)
        self.leaves = leaves_by_path(argument)

    def fit(self, part: PyTree) -> Fit:
        paths = shapes = dtypes = 0
        for key, new in leaves_by_path(part).items():
            if key not in self.leaves:
                continue
            old = self.leaves[key]
            paths += 1
            if getattr(old, "shape", ()) != getattr(new, "shape", ()):
                continue
            shapes += 1
            if getattr(old, "dtype", None) == getattr(new, "dtype", None):
                dtypes += 1
        return Fit(
            shapes=self._share(shapes),
            paths=self._share(paths),
            same_type=self._has_type_of(part),
            same_structure=self._tree == jax.tree.structure(part),
            dtypes=self._share(dtypes),
        )

    def _share(self, count: int) -> float:
        if not self.leaves:
            return 1
        return count / len(self.leaves)

    def _has_type_of(self, part: PyTree) -> bool:
        if self._argument is None or type(self._argument) is type(part):
            return True
        return is_leaf(self._argument) and is_leaf(part)


def best_places(argument: PyTree, parts: dict[Path, PyTree]) -> list[Path]:
    """The keys of those `parts` that fit `argument` best, in order. Empty if none fits at all."""
    pattern = _Pattern(argument)
    fits = {place: pattern.fit(part) for place, part in parts.items()}
    if pattern.leaves:
        fits = {place: x for place, x in fits.items() if x.paths}
    else:
        fits = {place: x for place, x in fits.items() if x.same_type}
    best = max(fits.values(), default=None)
    return [place for place, x in fits.items() if x == best]


def assign(
    arguments: Mapping[int, PyTree],
    parts: dict[Path, PyTree],
    related: Callable[[PyTree, PyTree], bool] | None = None,
) -> dict[int, Path]:
    """For each of `arguments` that comes back, the first free one of the `parts` that fit best.

    Arguments choose in order. Those with a part that is `related` to them go first.
    """
    places: dict[int, Path] = {}

    def choose(accepts: Callable[[PyTree, PyTree], bool]) -> None:
        for i, argument in arguments.items():
            if i in places:
                continue
            found = best_places(argument, free_parts(parts, places.values()))
            if not found or not fit(argument, parts[found[0]]).shapes:
                continue
            for place in sorted(found, key=len):
                if accepts(argument, parts[place]):
                    places[i] = place
                    break

    if related is not None:
        choose(related)
    choose(lambda argument, part: True)
    return places


def infer_states(args: Sequence[PyTree], result: PyTree) -> dict[int, Place]:
    """The `state_argnums` with which to compile a function, and the place of each in `result`."""
    places: dict[int, Place] = {}
    if _comes_first((0,), args[:1], result):
        places[0] = (0,)
    parts = free_parts(dict(tuple_parts(result)), places.values())
    rest = [i for i, x in enumerate(args) if i not in places and jax.tree.leaves(x)]
    rest.sort(key=lambda i: is_leaf(args[i]))  # a container is less likely to fit by chance
    for i, place in assign({i: args[i] for i in rest}, parts).items():
        found = fit(args[i], parts[place])
        if i == 0 or (found.same_structure and found.dtypes == 1):
            places[i] = place
    return dict(sorted(places.items()))


def all_parts(result: PyTree) -> dict[KeyPath, PyTree]:
    """Every subtree of `result`, by path, each before those within it."""
    found: dict[KeyPath, PyTree] = {}

    def visit(path: KeyPath, node: PyTree) -> bool:
        found[path] = node
        return False

    jax.tree.flatten_with_path(result, is_leaf=visit, is_leaf_takes_path=True)
    return found


def free_parts(parts: dict[Path, PyTree], taken: Collection[Path]) -> dict[Path, PyTree]:
    """The `parts` that lie neither within nor around one that is `taken`."""
    return {p: x for p, x in parts.items() if not any(overlap(p, q) for q in taken)}


def tuple_parts(
    result: PyTree, place: Place = (), depth: int = 2
) -> Iterator[tuple[Place, PyTree]]:
    """The result, its items if it is a tuple, and theirs."""
    yield place, result
    if depth == 0 or not isinstance(result, tuple):
        return
    for i, item in enumerate(result):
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
            items = " and ".join(map(_place_name, found))
            raise ValueError(
                f"Step {step} returns more than one value like its {name}: {items}. Say which "
                "item of the result is the state, with stateops.jit(..., state_outnums=)."
            )
        places.append(found[0])
    return tuple(places)


def _place_name(place: Place) -> str:
    return "result" + "".join(f"[{i}]" for i in place)


def overlap(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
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
        (state,) = states
        first = fit(state, result[0])
        # A container with a leaf of the wrong shape is a mistake to report, not an output.
        return first.is_whole or (first.same_structure and not is_leaf(state))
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
        if type(result) is not tuple and hasattr(result, "_make"):  # a named tuple
            result = result._make(parts)
        else:
            result = tuple(parts)
    return result


def without_items(result: PyTree, places: Sequence[Place]) -> PyTree:
    """Nested tuples without the items at `places`: `None` if none is left, or a lone one itself."""
    if not places:
        return result
    if () in places:
        return None
    kept = []
    for i, item in enumerate(result):
        within = [place[1:] for place in places if place[0] == i]
        left = without_items(item, within)
        if not within or left is not None:
            kept.append(left)
    if not kept:
        return None
    if len(kept) == 1:
        return kept[0]
    return tuple(kept)

"""`at`: reading and updating part of a state, by path and index."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from stateops._core import bits, trees
from stateops._core.arrays import (
    as_array,
    broadcasts_to,
    conform,
    describe,
    is_key,
    is_numbers,
    known_or_traced,
)
from stateops._core.checks import Indices, are_known
from stateops._core.ownership import fresh
from stateops._core.placement import place, placement_of, replicated
from stateops._core.tracing import is_eager, using_mesh, vary_like
from stateops._core.types import ArrayInput, PyTree, Shape, Tree
from stateops._ops.assign import overwrite
from stateops._ops.at import combine, paths
from stateops._ops.at.selection import Index, Selection, select
from stateops._ops.rows import like_rows, on_numbers


def at(state: Tree, /, *path: Hashable) -> "At[Tree]":
    """Selects part of `state`, to `get` it, or to update it by `set`, `add` and the like.

    An update returns a state of the same structure, shapes, dtypes and shardings, in place inside a
    donated step. Called eagerly, it copies the leaves that change, and shares the others.

    Indexing the result selects the same rows of every leaf, as for `x.at[index]`, and `jax.ds`
    gives a slice a traced start. A negative index counts from the end. A known index out of range
    raises. A traced one is left out, and reported by `checkify`: no write is ever shifted. Of
    several writes to one row, the last wins.

    Args:
        state: Any pytree.
        *path: Mapping keys, positions, field names and ids of `Resources`, outermost first.

    Raises:
        KeyError: The path doesn't exist.

    Examples:
        >>> state = {"step": 0, "table": jnp.zeros(4)}
        >>> state = so.at(state, "step").add(1)
        >>> state = so.at(state, "table")[jnp.array([1, -1])].set(7.0, where=[False, True])
        >>> print(state["step"], state["table"])
        1 [0. 0. 0. 7.]
    """
    return At(*paths.follow(state, path))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class At(Generic[Tree]):
    """A part of a state, which `stateops.at` has selected.

    A `value` has the structure of that part, or is a prefix of it, such as one number for every
    leaf. It broadcasts to what it replaces, and is never cast. `where` is a boolean, or one for
    each row indexed: the rows for which it is false stay as they are.
    """

    _subtree: PyTree
    _name: str
    _replace: Callable[[PyTree], Tree]
    _index: Index | None = None

    __iter__ = None  # or Python would iterate by indexing, without end

    def __getitem__(self, index: object) -> Self:
        if isinstance(index, str):
            raise TypeError(f"An index selects rows. Put a name in the path: at(state, {index!r}).")
        if self._index is not None:
            raise TypeError("at takes one index. Write [i, j] in place of [i][j].")
        return dataclasses.replace(self, _index=index if isinstance(index, tuple) else (index,))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("A state is immutable. Write state = at(state, ...)[index].set(value).")

    def __repr__(self) -> str:
        return f"stateops.at({self._name}){'' if self._index is None else list(self._index)}"

    def get(self) -> PyTree:
        """The selected values. A row that is out of range reads as NaN, or as zero for integers."""
        return self._parts().read()

    def set(self, value: PyTree, *, where: ArrayInput | None = None) -> Tree:
        """Returns the state with the selected values replaced by `value`."""
        return self._replace(self._parts(where).write(value, where))

    def add(self, value: PyTree, *, where: ArrayInput | None = None) -> Tree:
        """Returns the state with `value` added. Additions to a repeated index all count."""
        return self._replace(self._parts(where).write(value, where, combine.ADD))

    def multiply(self, value: PyTree, *, where: ArrayInput | None = None) -> Tree:
        """Returns the state multiplied by `value`. Factors for a repeated index all count."""
        return self._replace(self._parts(where).write(value, where, combine.MULTIPLY))

    def min(self, value: PyTree, *, where: ArrayInput | None = None) -> Tree:
        """Returns the state with the least of each selected value and those given for it."""
        return self._replace(self._parts(where).write(value, where, combine.MIN))

    def max(self, value: PyTree, *, where: ArrayInput | None = None) -> Tree:
        """Returns the state with the greatest of each selected value and those given for it."""
        return self._replace(self._parts(where).write(value, where, combine.MAX))

    def swap(self, value: PyTree, *, where: ArrayInput | None = None) -> tuple[Tree, PyTree]:
        """As `set`, and also returns what `get` gave before it, with no copy of the buffer."""
        parts = self._parts(where)
        old = parts.read()
        return self._replace(parts.write(value, where)), old

    def apply(self, fun: Callable[[PyTree], PyTree], *, where: ArrayInput | None = None) -> Tree:
        """Returns the state with the selected values replaced by `fun(values)`."""
        parts = self._parts(where)
        return self._replace(parts.write(fun(parts.read()), where))

    def _parts(self, where: ArrayInput | None = None) -> "_Parts":
        has_rows = where is not None and known_or_traced(where, "where")[0].ndim
        index = (slice(None),) if self._index is None and has_rows else self._index
        return _Parts(self._subtree, self._name, index)


class _Parts:
    """The selected part of each leaf of a subtree. Static leaves pass through."""

    def __init__(self, subtree: PyTree, name: str, index: Index | None) -> None:
        self._name = name
        self._tree: PyTreeDef
        leaves, self._tree = jax.tree.flatten_with_path(subtree)
        self._leaves = [
            x if static else _Part(x, name + keystr(path), index)
            for (path, x), static in zip(leaves, trees.which_are_static(subtree), strict=True)
        ]

    def read(self) -> PyTree:
        return self._tree.unflatten(x.read() if isinstance(x, _Part) else x for x in self._leaves)

    def write(
        self, value: PyTree, where: ArrayInput | None, how: combine.Combine | None = None
    ) -> PyTree:
        if jax.tree_util.treedef_is_leaf(self._tree) and self._leaves:
            (leaf,) = self._leaves
            if not isinstance(leaf, _Part):
                raise TypeError(
                    f"{self._name} is the static leaf {leaf!r}, and at updates only arrays and "
                    "numbers. Build the state again with the new value."
                )
        pairs = zip(self._leaves, self._for_each_leaf(value), strict=True)
        return self._tree.unflatten(
            x.write(new, where, how) if isinstance(x, _Part) else x for x, new in pairs
        )

    def _for_each_leaf(self, value: PyTree) -> list[object]:
        """The item of `value`, which may be a prefix of the subtree, for each leaf."""
        numbers = self._tree.unflatten(range(len(self._leaves)))
        if trees.is_leaf(numbers) and isinstance(value, list | tuple):
            return [value]
        tree: PyTreeDef
        items, tree = jax.tree.flatten(
            value, lambda x: x is None or (x is not value and is_numbers(x))
        )
        try:
            subtrees = tree.flatten_up_to(numbers)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"value must have the structure of {self._name}, {self._tree}, or be a prefix of "
                f"it. {error}"
            ) from None
        values: list[object] = []
        for item, subtree in zip(items, subtrees, strict=True):
            count = len(jax.tree.leaves(subtree))
            # A list of numbers is one array, unless it stands for a list of as many leaves.
            is_list = isinstance(item, list) and isinstance(subtree, list) and len(item) == count
            values += item if is_list else [item] * count
        return values


class _Part:
    """The selected part of one array."""

    def __init__(self, leaf: object, name: str, index: Index | None) -> None:
        self.x = as_array(leaf, name)
        self._name = name
        if not self.x.ndim and all(item is ... for item in index or ()):
            index = None
        self._rows = None if index is None else select(index, self.x, name)
        self._old: Array | None = None  # the rows, once they have been read

    def read(self) -> Array:
        with self._on_mesh():
            return self._read()

    def write(self, value: object, where: ArrayInput | None, how: combine.Combine | None) -> Array:
        with self._on_mesh():
            return self._write(value, where, how)

    def _on_mesh(self) -> contextlib.AbstractContextManager[None]:
        """Outside `jit`, an explicit sharding needs its mesh to be set."""
        mesh = getattr(self.x.sharding, "mesh", None) if is_eager() else None
        if mesh and mesh.explicit_axes:
            return using_mesh(mesh)
        return contextlib.nullcontext()

    def _read(self) -> Array:
        x, rows = self.x, self._rows
        if rows is None:
            return fresh(x) if is_eager() else x
        self._old = old = rows.read(x)
        if not are_known(rows.valid) and jnp.issubdtype(x.dtype, jnp.inexact):
            old = bits.select(_per_row(rows.valid, old), old, jnp.full_like(old, np.nan))
        return old.reshape(rows.shape + old.shape[1:])

    def _write(self, value: object, where: ArrayInput | None, how: combine.Combine | None) -> Array:
        x, rows = self.x, self._rows
        if how and is_key(x):
            raise TypeError(f"{self._name} holds PRNG keys, which can't be {how.verb}. Use set.")
        if rows is None:
            new = self._broadcast(value, x.shape)
            new = place(new, placement_of(x)) if is_eager() else overwrite(x, new)
            new = how.pair(x, new) if how else new
            if where is not None:
                mask = _read_where(where, ())
                new = on_numbers(lambda *xs: bits.select(jnp.asarray(mask), *xs), new, x)
            return fresh(place(new, placement_of(x))) if is_eager() else new
        inner = x.shape[len(rows.sizes) :]
        new = self._broadcast(value, rows.shape + inner)
        new = like_rows(new, x, len(rows.shape), len(rows.sizes)).reshape(rows.count, *inner)
        live = np.True_ if where is None else _read_where(where, rows.shape)
        if how:
            new = self._combined(how, rows, new, live)
        result = rows.write(x, new, live, read=self._old)
        return place(result, placement_of(x)) if is_eager() else result

    def _combined(self, how: combine.Combine, rows: Selection, new: Array, live: Indices) -> Array:
        """The rows combined with `new`, each row's result in the last entry that names it."""
        self._old = old = rows.read(self.x)
        if how is combine.MULTIPLY:  # or a NaN that is left out would still reach the gradient
            counts = jnp.broadcast_to(rows.valid & live, (rows.count,))
            new = jnp.where(_per_row(counts, new), new, jnp.ones((), new.dtype))
        if not rows.may_repeat:
            return how.pair(old, new)
        last = rows.last_entries(rows.valid & live)
        results = how.at_rows(vary_like(replicated(old), new), last, replicated(new))
        return like_rows(results, old, 1, 1)

    def _broadcast(self, value: object, shape: Shape) -> Array:
        array = as_array(value, "value", self.x.dtype)
        part = f"the selected part of {self._name}"
        if not broadcasts_to(array, shape):
            raise ValueError(
                f"value is {describe(array)}, which doesn't broadcast to {part}, of shape "
                f"{list(shape)}."
            )
        like = jax.ShapeDtypeStruct(shape, self.x.dtype)
        return conform(jnp.broadcast_to(array, shape), like, "value", part)


def _read_where(where: ArrayInput, shape: Shape) -> Indices:
    """`where` as one boolean, or as a flat vector with one for each row of `shape`."""
    mask, kind = known_or_traced(where, "where")
    if kind is not bool and mask.size:
        raise TypeError(f"where must hold booleans; got {getattr(kind, '__name__', mask.dtype)}s.")
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"where must be a scalar or have one entry for each row indexed, {list(shape)}; got "
            f"shape {list(mask.shape)}."
        )
    xp = np if are_known(mask) else jnp
    mask = mask.astype(bool) if xp is np else replicated(mask)
    if not mask.ndim:
        return mask
    spare_axes = (1,) * (len(shape) - mask.ndim)
    return xp.broadcast_to(mask.reshape(mask.shape + spare_axes), shape).ravel()


def _per_row(mask: Array, rows: Array) -> Array:
    return mask.reshape(-1, *(1,) * (rows.ndim - 1))

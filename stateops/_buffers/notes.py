"""Notes on an array, which last as long as it does and are no part of any pytree."""

import weakref
from typing import Generic, TypeVar

from jax import Array

Note = TypeVar("Note")


class Notes(Generic[Note]):
    """A `WeakKeyDictionary` for arrays and tracers, which can't be hashed."""

    def __init__(self) -> None:
        self._by_id: dict[int, Note] = {}

    def get(self, x: Array, default: Note) -> Note:
        return self._by_id.get(id(x), default)

    def set(self, x: Array, note: Note) -> None:
        if id(x) not in self._by_id:
            weakref.finalize(x, self._by_id.pop, id(x))
        self._by_id[id(x)] = note

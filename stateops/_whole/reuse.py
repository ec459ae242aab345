"""Watching what becomes of an argument after each call, to tell whether it could be donated."""

import functools
import weakref
from collections.abc import Sequence

import jax

from stateops._whole.flat_call import Undonated


class Argument:
    """One argument of one program. It holds none of the arrays that it watches."""

    def __init__(self, undonated: Undonated) -> None:
        self.undonated = undonated
        self.is_needed = False  # whether some call's value was used again, or kept
        self.first_is_kept = False
        self._is_state = undonated.is_plainly_state
        self._calls = self._dropped = 0
        self._given: list[weakref.ref[jax.Array]] = []
        self._returned: dict[int, weakref.ref[object]] = {}

    @property
    def could_be_donated(self) -> bool:
        return self._is_state and self._dropped > 0 and not self.is_needed

    def note_call(self, operands: Sequence[object]) -> list[jax.Array]:
        """Returns the arrays of this call, which must not be used from now on."""
        self.settle()
        self._calls += 1
        self._is_state |= any(ref() is operands[i] for i, ref in self._returned.items())
        leaves = (operands[i] for i in self.undonated.operands)
        arrays = [x for x in leaves if isinstance(x, jax.Array)]
        self._given = list(map(weakref.ref, arrays))
        return arrays

    def note_results(self, results: Sequence[object]) -> None:
        if not self._is_state:
            returned = self.undonated.returned.items()
            self._returned = {i: weakref.ref(results[output]) for i, output in returned}

    def settle(self) -> None:
        """Looks whether the last call's arrays are gone. One that isn't may yet be read."""
        if not self._given:
            return
        if all(ref() is None for ref in self._given):
            self._dropped += 1
        elif self._calls == 1:  # a program's first state often stays in a variable
            self.first_is_kept = True
        else:
            self.is_needed = True
        self._given = []


class Uses:
    """Marks an argument as needed when one of its arrays is used again."""

    def __init__(self) -> None:
        self._spent: dict[int, tuple[weakref.ref[jax.Array], Argument]] = {}

    def note_operands(self, operands: Sequence[object]) -> None:
        if self._spent:
            for key in self._spent.keys() & map(id, operands):
                self._spent[key][1].is_needed = True

    def note_call(self, argument: Argument, operands: Sequence[object]) -> None:
        if argument.is_needed:
            return
        arrays = argument.note_call(operands)
        ids = set(map(id, arrays))
        # JAX refuses to donate an array that the same call has twice.
        argument.is_needed |= sum(id(x) in ids for x in operands) > len(ids)
        for array in arrays:
            forget = functools.partial(self._spent.pop, id(array))  # it is given the dead ref
            self._spent[id(array)] = weakref.ref(array, forget), argument

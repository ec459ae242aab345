"""The successive states of a `Store`, kept so that a signal handler may advance it at any moment.

No one overwrites a state. A change adds a successor to the version that it started from, and the
current version is found by following those, so a pointer that is out of date does no harm.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence

from stateops._core.types import PyTree
from stateops._steps import ledger, packed
from stateops._steps.donation import Landing
from stateops._steps.loans import Loan
from stateops._steps.packed import Packed

# Makes a store's state of the states of a step that has several.
Join = Callable[[Sequence[PyTree]], PyTree]


@dataclasses.dataclass(slots=True, eq=False)
class Version:
    """One state of a store.

    Attributes:
        outputs: Those of the program that made it, until someone needs the pytree. While they are
            here, nobody else has seen its arrays, and the next step can take them unchecked.
        steps: How many steps the store had run by then.
        join: The kind of container that it is.
        successors: The first is the next version. A program adds its bare outputs, from C, and
            whoever comes by first then adds the `Version` that they make.
        is_lent: Whether anyone else may hold some of its arrays.
        loan: What `Store.state` has returned for it.
    """

    outputs: Packed | None
    steps: int
    join: Join
    successors: "list[Version | Packed]"
    is_lent: bool = False
    loan: Loan | None = None
    _state: PyTree = None

    @classmethod
    def of(cls, state: PyTree, steps: int, is_lent: bool = False) -> "Version":
        """The version that is `state`, whose containers nobody else may have."""
        join = getattr(type(state), "_make", type(state))
        return cls(None, steps, join, successors=[], is_lent=is_lent, _state=state)

    @property
    def state(self) -> PyTree:
        """The pytree."""
        outputs = self.outputs
        if outputs is not None:
            states, leaves = packed.unpack_states(outputs)
            if leaves:
                ledger.record(leaves, packed.label_of(outputs).signature)
            self._state = self._joined(states)
            self.outputs = None
        return self._state

    def latest(self) -> "Version":
        """The version that has no successor."""
        version = self
        while version.successors:
            version = version.next()
        return version

    def next(self) -> "Version":
        """The first successor, which there must be."""
        successors = self.successors
        if not isinstance(successors[0], Version):
            successors.append(Version(successors[0], self.steps + 1, self.join, []))
        for successor in successors:
            if isinstance(successor, Version):
                break
        return successor  # type: ignore[return-value]

    def landing(self) -> Landing:
        """Has a program run, and add its outputs, only if this is still the current version."""
        results: list[Packed] = []
        successors = self.successors
        then = map(successors.extend, [results])
        is_current = map(operator.not_, [successors])
        if self.is_lent:
            return Landing(results, then, is_current, 0)
        return Landing(results, then, is_current)

    def follow_with(self, states: Sequence[PyTree]) -> None:
        """Adds the version that a step has made, given the next value of each state argument."""
        state = self._joined(states)
        # Live objects stay the same ones, and keep any arrays that aren't in Variables.
        is_lent = self.is_lent and state is self._state
        self.successors.append(Version.of(state, self.steps + 1, is_lent))

    def _joined(self, states: Sequence[PyTree]) -> PyTree:
        if len(states) == 1:
            return states[0]
        return self.join(states)

"""The implementations of an operator, and the choice among them."""

import importlib
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stateops._dispatch.target import Target

ANY_PLATFORM = None
BY_NAME = ()  # the automatic choice never considers it


class HasTarget(Protocol):
    """An operator's `Case`: the types of the arguments of one call, and the target."""

    @property
    def target(self) -> Target: ...


CaseT = TypeVar("CaseT", bound=HasTarget)


class Implementation(Generic[CaseT]):
    """One way to compute an operator. It states its own limits and preferences."""

    def obstacle(self, case: CaseT) -> str | None:
        """Why it can't serve `case`, or `None` if it can."""
        return None

    def drawback(self, case: CaseT) -> str | None:
        """Why the automatic choice should pass it over, though users may ask for it by name."""
        return None


ImplementationT = TypeVar("ImplementationT", bound=Implementation[Any])


class Choice(NamedTuple):
    """The `name` of the implementation that a call gets, and the `reason`."""

    name: str
    reason: str


class Registry(Generic[ImplementationT]):
    """The implementations of one operator, each the `IMPLEMENTATION` of a module of its name.

    A module is imported only when a call may use it: Pallas is slow to import, and not every
    version of JAX has all of its back ends.

    Args:
        operator: The operator's public name, for messages.
        package: The package that holds the modules.
        platforms: For each name, the platforms on which the automatic choice considers it. The
            order is that of preference, and the last must serve every call.
    """

    def __init__(
        self, operator: str, package: str, platforms: Mapping[str, tuple[str, ...] | None]
    ) -> None:
        self._operator = operator
        self._package = package
        self._platforms = platforms
        self.names = tuple(platforms)

    def __getitem__(self, name: str) -> ImplementationT:
        return importlib.import_module(f"{self._package}.{name}").IMPLEMENTATION

    def obstacle(self, name: str, case: HasTarget, automatic: bool = False) -> str | None:
        """Why `name` can't serve `case` or, for the `automatic` choice, why it shouldn't."""
        try:
            implementation = self[name]
        except ImportError as error:
            return f"this jax can't import it ({error})"
        if automatic:
            return implementation.drawback(case) or implementation.obstacle(case)
        return implementation.obstacle(case)

    def choose(self, case: HasTarget) -> Choice:
        """The most preferred implementation that can serve `case`, and should."""
        platform = case.target.platform
        reasons = [f"The first that fits on {platform}."]
        for name, platforms in self._platforms.items():
            if platforms is not ANY_PLATFORM and platform not in platforms:
                continue
            why = self.obstacle(name, case, automatic=True)
            if not why:
                break
            reasons.append(f'Not "{name}": {why}.')
        return Choice(name, " ".join(reasons))

    def resolve(self, name: str | None, case: HasTarget) -> ImplementationT:
        """The implementation `name`, or for `None` the automatic choice."""
        name = name or self.choose(case).name
        why = self.obstacle(name, case)
        if why:
            raise ValueError(
                f'{self._operator} can\'t use implementation="{name}": {why}. '
                f'implementation="{self.names[-1]}" serves every input.'
            )
        return self[name]

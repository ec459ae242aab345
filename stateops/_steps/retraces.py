"""Noticing that a step is traced again and again for one static field."""

import collections
import warnings
from collections.abc import Mapping

import jax

from stateops._core.types import PyTree
from stateops._steps.account.survey import Outline, Survey, differences

# A field may well have a few values, as one that tells training from evaluation does.
_TOO_MANY_TRACES = 5


class Retraces:
    """Compares the arguments of each trace of the step called `step` with those of the last."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._outline: Outline = {}
        self._types: dict[str, object] | None = None
        self._changes: collections.Counter[str] = collections.Counter()

    def note(self, arguments: Mapping[str, PyTree]) -> None:
        """Warns, once for each field, of one whose changes alone have caused too many traces."""
        given = {name: _as_given(x) for name, x in arguments.items()}
        # Only an adapter sees a change inside a plain object, and so compiles again for it.
        is_adapted = any(given[name] is not x for name, x in arguments.items())
        survey = Survey(given, plain=is_adapted)
        types: dict[str, object] = {
            path: x.aval for path, x in survey.arrays.items() if isinstance(x, jax.core.Tracer)
        }
        changed: list[str] = []
        if types == self._types:  # otherwise a new shape or dtype explains this trace
            changed = list(differences(self._outline, survey.outline))
        self._outline = survey.outline
        self._types = types
        self._changes.update(changed)
        field = next((x for x in changed if self._changes[x] + 1 == _TOO_MANY_TRACES), None)
        if field is not None:
            warnings.warn(
                f"Step {self._step} has compiled {_TOO_MANY_TRACES} times because {field}, which "
                "is static, keeps changing. Make it an array if it is a number. If it is a "
                "function or an optimiser, create it once and reuse it: a new one is never equal.",
                RuntimeWarning,
                stacklevel=1,
            )


def _as_given(argument: PyTree) -> PyTree:
    """The user's objects, if `argument` is a pytree that an adapter has made of them."""
    as_objects = getattr(type(argument), "__stateops_objects__", None)
    if as_objects is None:
        return argument
    return as_objects(argument)

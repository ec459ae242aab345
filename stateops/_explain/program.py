"""A compiled program, read into a graph, with what every verdict asks of it."""

import functools
import itertools
from collections.abc import Iterable

import jax

from stateops._core import compat
from stateops._explain import sources
from stateops._explain.flow import Flow, Value, origin
from stateops._explain.follow import Held, Tracker
from stateops._explain.hlo import Module
from stateops._explain.thresholds import Options

_MOST_STACKS = 32  # to look through for a source line


class Unreadable(Exception):
    """The compiler's text isn't in a form that we know."""


class Program:
    """Compiles `lowered`, and runs nothing.

    Attributes:
        parameters: The arrays that go in, by `compat.parameter_numbers`.
        outputs: Those that come out, the final value of each `Ref` last.
        scratch: The compiler's own figure for all temporaries, in bytes.

    Raises:
        Unreadable: If its HLO can't be read.
    """

    def __init__(self, lowered: jax.stages.Lowered, options: Options) -> None:
        compiled = lowered.compile()
        self.lowered, self.options = lowered, options
        try:
            self.flow = Flow(Module(compiled.as_text() or ""))
            self.tracker = Tracker(self.flow.values, options.strict)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise Unreadable(f"{type(error).__name__}: {error}") from error
        # Ordered effects add tokens, which JAX doesn't count.
        self.parameters = [x for x in self.flow.parameters if x.shape.dtype != "token"]
        self._places = [i for i, x in enumerate(self.flow.outputs) if x.shape.dtype != "token"]
        self.outputs = [self.flow.outputs[i] for i in self._places]
        self.results = {origin(x, ("bitcast",)) for x in self.flow.outputs}
        self.scratch: int = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
        self._held: dict[Value, Held] = {}
        found, listed = (len(self.parameters), len(self.outputs)), _counts(lowered)
        if found != listed:
            raise Unreadable(f"it has {found} inputs and outputs, where JAX lists {listed}")

    def held(self, parameter: Value) -> Held:
        """The values that hold the data of `parameter`."""
        if parameter not in self._held:
            self._held[parameter] = self.tracker.holders(parameter)
        return self._held[parameter]

    def donor(self, output: int) -> Value | None:
        """The parameter whose buffer this output takes over."""
        return self.flow.donors.get(self._places[output])

    @functools.cached_property
    def strict_tracker(self) -> Tracker:
        """A tracker for which any sparse gradient leaves a buffer's values as they are."""
        return Tracker(self.flow.values, strict=True)

    def source(self, values: Iterable[Value]) -> sources.Source:
        """Where the first of `values` that says so is written."""
        nearest = itertools.islice(values, _MOST_STACKS)
        return sources.source_of(self.flow.module.stack(x.instruction) for x in nearest)

    def is_ours(self, values: Iterable[Value]) -> bool:
        """Whether one of our own operators makes any of `values`."""
        return any(sources.is_our_operator(self.flow.module.stack(x.instruction)) for x in values)


def _counts(lowered: jax.stages.Lowered) -> tuple[int, int]:
    """How many parameters and outputs there should be. A closed-over `Ref` adds one of each."""
    outputs = len(compat.result_types(lowered, refs=True))
    refs = outputs - len(compat.result_types(lowered))
    closed_over = refs - sum(map(compat.is_ref, jax.tree.leaves(lowered.args_info)))
    return compat.parameter_numbers(lowered)[1] + closed_over, outputs

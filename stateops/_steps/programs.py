"""The `jax.jit` functions that run a step, for one structure and placement of its state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.tree_util import keystr

from stateops._core.boxes import is_leaf
from stateops._core.placement import Placement
from stateops._core.types import PyTree
from stateops._steps import pairing, preparation, tracing
from stateops._steps.arguments import Args, Arguments
from stateops._steps.pairing import Place
from stateops._steps.preparation import Signature


class Shardings:
    """The `in_shardings` and `out_shardings` of a step, split between its state and the rest.

    The state must be placed before the step is traced. So without `state_outnums`, a tuple of
    `out_shardings` is taken to start with those of the state, and the trace confirms that.
    """

    def __init__(
        self,
        step: str,
        arguments: Arguments,
        places: tuple[Place, ...] | None,
        options: dict[str, Any],
    ) -> None:
        self._step, self.arguments = step, arguments
        self._inputs, others = arguments.split_in_shardings(options.get("in_shardings"))
        self.options: dict[str, Any] = options | arguments.donated
        if others is not None:
            self.options["in_shardings"] = others
        outputs, count = options.get("out_shardings"), len(arguments.state)
        self._places: Sequence[Place] | None = None
        self._outputs, self._rest = [outputs] * count, outputs
        if type(outputs) in (list, tuple):
            self._places, self._rest = places or [(i,) for i in range(count)], tuple(outputs)  # type: ignore[arg-type]
            try:
                self._outputs = [pairing.item_at(outputs, place) for place in self._places]
            except IndexError:
                raise ValueError(
                    f"out_shardings has {len(self._rest)} items, too few to reach the state. Give "
                    "one for each item that the step returns."
                ) from None
            self._rest = tracing.result_of([None] * count, self._rest, self._places)
        elif not is_leaf(outputs):
            self._rest = None  # a container that isn't a tuple is a state, returned alone

    def asked(self, states: Sequence[PyTree]) -> list[Placement | None]:
        """Where the options want each leaf of `states`."""
        parts = zip(self.arguments.names, states, self._inputs, self._outputs, strict=True)
        return [
            placement
            for name, state, inputs, outputs in parts
            for placement in preparation.asked_placements(
                name, state, in_shardings=inputs, out_shardings=outputs
            )
        ]

    def flat_outputs(self, leaves: list[Any] | None) -> tuple[Any, ...]:
        """The `out_shardings` of a function that returns `tracing.Flat`."""
        return leaves, None, self._rest

    def outputs(self, states: Sequence[PyTree], places: Sequence[Place], rest: PyTree) -> PyTree:
        """The `out_shardings` of a function that returns what the step does, such as `rest`."""
        given = self._rest

        def spread(part: PyTree, place: Place) -> PyTree:
            if place in places:
                return states[places.index(place)]
            if any(pairing.overlap(place, inner) for inner in places):
                items = [spread(item, (*place, i)) for i, item in enumerate(part)]
                return part._make(items) if hasattr(part, "_make") else tuple(items)
            return given if self._places is None else pairing.item_at(given, place)

        return spread(rest, ())

    def check(self, flat: tracing.Flat) -> tracing.Flat:
        """Returns `flat`, once its state is known to be where `out_shardings` was taken to say."""
        if self._places is not None and tuple(self._places) != flat[1][0].places:
            raise ValueError(
                f"Step {self._step} doesn't return its state first in a tuple, so out_shardings "
                "can't be matched with it. Give state_outnums, or place the state with "
                "in_shardings: it keeps its placement."
            )
        return flat


class Program:
    """A step for states of one structure, `tree`, and one `signature`."""

    def __init__(
        self,
        fun: Callable[..., Any],
        body: Callable[..., tracing.Flat],
        shardings: Shardings,
        tree: Any,
        signature: Signature,
    ) -> None:
        self._fun, self._body, self._shardings = fun, body, shardings
        self.tree, self.signature = tree, signature
        self._pins = [placement.pin for placement in signature.placements]
        self._first = shardings.arguments.state[0]

    def arguments(self, leaves: list[Array], args: Args) -> Args:
        """The positional arguments of `flat`."""
        return *args[: self._first], leaves, *args[self._first + 1 :]

    @functools.cached_property
    def names(self) -> list[str]:
        """What messages call each leaf."""
        states = self.tree.unflatten(range(self.tree.num_leaves))
        names = self._shardings.arguments.names
        return [names[p[0].idx] + keystr(p[1:]) for p, _ in jax.tree.leaves_with_path(states)]

    @functools.cached_property
    def flat(self) -> Any:
        """What a call runs. It takes the state as one list, since the call has flattened it."""
        body, shardings, tree, first = self._body, self._shardings, self.tree, self._first

        def step(*args: Any, **kwargs: Any) -> tracing.Flat:
            args = shardings.arguments.join(tree.unflatten(args[first]), args)
            return shardings.check(body(*args, **kwargs))

        return self._jit(step, shardings.flat_outputs(self._pins))

    @functools.cached_property
    def structured(self) -> Any:
        """The same program, which takes each state in its own structure."""
        body, shardings = self._body, self._shardings

        def step(*args: Any, **kwargs: Any) -> tracing.Flat:
            return shardings.check(body(*args, **kwargs))

        return self._jit(step, shardings.flat_outputs(self._pins))

    def natural(self, places: Sequence[Place], rest: PyTree) -> Any:
        """A program that also returns just what the function does, for a state that can't grow."""
        body, tree = self._body, self.tree

        def step(*args: Any, **kwargs: Any) -> PyTree:
            return tracing.result_of(*tracing.unflatten(tree, body(*args, **kwargs)))

        return self._jit(step, self._shardings.outputs(tree.unflatten(self._pins), places, rest))

    def _jit(self, step: Callable[..., Any], out_shardings: Any) -> Any:
        options = self._shardings.options | {"out_shardings": out_shardings}
        return jax.jit(tracing.looks_like(self._fun)(step), **options)

"""What the `in_shardings` and `out_shardings` of a step say of its state and of the rest."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import PartitionSpec, Sharding
from jax.tree_util import PyTreeDef, keystr

from stateops._core.placement import Placement, named
from stateops._core.trees import is_leaf
from stateops._core.types import PyTree
from stateops._steps import body, pairing
from stateops._steps.arguments import Arguments, JitOptions
from stateops._steps.pairing import Place
from stateops._steps.signature import Leaf

Pin = Sharding | Format | None  # the entry of `out_shardings` that keeps a leaf where it is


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
        options: JitOptions,
    ) -> None:
        self._step = step
        self.arguments = arguments
        self.options = options | arguments.donated
        self._inputs, other_inputs = arguments.split_in_shardings(options.get("in_shardings"))
        if other_inputs is not None:
            self.options["in_shardings"] = other_inputs

        outputs: PyTree = options.get("out_shardings")
        count = len(arguments.state)
        self._places: Sequence[Place] | None = None  # where the states are taken to be returned
        self._outputs = [outputs] * count  # for each state
        self._rest = outputs
        if type(outputs) in (list, tuple):
            self._split_outputs(outputs, places or [(i,) for i in range(count)])
        elif not is_leaf(outputs):
            self._rest = None  # a container that isn't a tuple is a state, returned alone

    def _split_outputs(self, outputs: Sequence[PyTree], places: Sequence[Place]) -> None:
        try:
            self._outputs = [pairing.item_at(outputs, place) for place in places]
        except IndexError:
            raise ValueError(
                f"out_shardings has {len(outputs)} items, too few to reach the state. Give "
                "one for each item that the step returns."
            ) from None
        self._places = places
        self._rest = pairing.with_items(tuple(outputs), places, [None] * len(places))

    def asked(self, states: Sequence[PyTree]) -> list[Placement | None]:
        """Where the options want each leaf of `states`."""
        parts = zip(self.arguments.names, states, self._inputs, self._outputs, strict=True)
        asked: list[Placement | None] = []
        for name, state, inputs, outputs in parts:
            asked += _asked_of(name, state, in_shardings=inputs, out_shardings=outputs)
        return asked

    def flat_outputs(self, leaves: Sequence[Pin] | None) -> tuple[PyTree, ...]:
        """The `out_shardings` of a function that returns `body.Flat`."""
        return leaves, None, self._rest

    def packed_outputs(self, leaves: Sequence[Pin]) -> tuple[tuple[PyTree, ...], PyTreeDef]:
        """The `out_shardings` of a function that returns `Packed`, and the groups of `pack`."""
        rest, groups = jax.tree.flatten(self._rest, is_leaf=lambda x: x is None)
        return (leaves, None, rest), groups

    def outputs(self, states: Sequence[PyTree], places: Sequence[Place], rest: PyTree) -> PyTree:
        """The `out_shardings` of a function that returns what the step does, such as `rest`."""

        def spread(part: PyTree, place: Place) -> PyTree:
            if place in places:
                return states[places.index(place)]
            if any(pairing.overlap(place, inner) for inner in places):
                items = [spread(item, (*place, i)) for i, item in enumerate(part)]
                if hasattr(part, "_make"):  # a named tuple
                    return part._make(items)
                return tuple(items)
            if self._places is None:
                return self._rest
            return pairing.item_at(self._rest, place)

        return spread(rest, ())

    def check(self, flat: body.Flat) -> body.Flat:
        """Returns `flat`, once its state is known to be where `out_shardings` was taken to say."""
        _, (recipe, _), _ = flat
        if self._places is not None and tuple(self._places) != recipe.places:
            raise ValueError(
                f"Step {self._step} doesn't return its state first in a tuple, so out_shardings "
                "can't be matched with it. Give state_outnums, or place the state with "
                "in_shardings: it keeps its placement."
            )
        return flat


def _asked_of(name: str, state: PyTree, **options: PyTree) -> list[Placement | None]:
    """Where `in_shardings` or `out_shardings`, given for this state, want each of its leaves."""
    leaves = jax.tree.leaves_with_path(state)
    asked: list[Placement | None] = [None] * len(leaves)
    for option, prefix in options.items():
        if prefix is None:
            continue
        prefix = jax.tree.map(_Spec, prefix, is_leaf=lambda x: x is None)
        specs = jax.tree.leaves(jax.tree.broadcast(prefix, state))
        for i, (path, leaf) in enumerate(leaves):
            placement = specs[i].placement(leaf, option)
            if placement is not None and asked[i] not in (None, placement):
                raise ValueError(
                    f"in_shardings and out_shardings differ for {name}{keystr(path)}, which keeps "
                    "its buffer and so its placement. Give just one of them for the state."
                )
            asked[i] = placement or asked[i]
    return asked


@dataclasses.dataclass(frozen=True)
class _Spec:
    """One entry of a shardings option, boxed so that `None` is a leaf."""

    value: Sharding | PartitionSpec | Format | None

    def placement(self, leaf: Leaf, option: str) -> Placement | None:
        if isinstance(self.value, PartitionSpec):
            return Placement(named(self.value, leaf, option))
        if isinstance(self.value, Format):
            layout = self.value.layout
            if not isinstance(layout, Layout | None):
                raise ValueError(f"{option} must give the state concrete layouts; got {layout}.")
            return Placement(self.value.sharding, layout)
        if self.value is None:
            return None
        return Placement(self.value)

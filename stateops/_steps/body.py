"""The one trace of a step function that all of its compiled programs share."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from stateops._core.types import PyTree
from stateops._steps import pairing, structure
from stateops._steps.account import boxes, writes
from stateops._steps.arguments import Args, Arguments, Kwargs, StepFunction, by_name, name_of
from stateops._steps.pairing import Place
from stateops._steps.retraces import Retraces
from stateops._steps.structure import Recipe

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])

# What a traced step returns: the next value of each leaf of the state, the recipe with any leaves
# that the state gained, and the result with `None` in place of the state.
Flat = tuple[list[Array], tuple[Recipe, list[Array]], PyTree]


@dataclasses.dataclass(slots=True)
class Outcome:
    """What a call of a step gives."""

    states: tuple[PyTree, ...]  # the next value of each state argument
    rest: PyTree  # the result, with `None` in their places
    places: tuple[Place, ...]
    failure: str | None = None  # what a check with `mode="raise"` found on the way

    def result(self) -> PyTree:
        """What the step function returned."""
        if self.failure is not None:
            raise self.error()
        return pairing.with_items(self.rest, self.places, self.states)

    def error(self) -> IndexError:
        """The error for the `failure`, to raise once the new state is safe."""
        return IndexError(
            f"{self.failure} The step left that copy out and ran to its end, so its state is "
            "whole: a Store or the modules hold it, and otherwise stateops.recover returns it."
        )


def looks_like(fun: StepFunction) -> Callable[[Wrapper], Wrapper]:
    """Gives a wrapper the name and signature of `fun`, from which JAX resolves argument names."""

    def decorate(wrapper: Wrapper) -> Wrapper:
        wrapper.__name__ = wrapper.__qualname__ = name_of(fun)
        vars(wrapper)["__wrapped__"] = fun
        return wrapper

    return decorate


class Body:
    """`fun` on boxed arguments, with its state found, checked and returned first.

    Args:
        fun: The step function.
        arguments: The roles of its arguments.
        places: Where it returns its states, if that is known.
        evaluates: Whether argument 1 is a `Store`'s state, in which nothing at all may change.
    """

    def __init__(
        self,
        fun: StepFunction,
        arguments: Arguments,
        places: tuple[Place, ...] | None,
        evaluates: bool,
    ) -> None:
        self._fun = fun
        self._name = name_of(fun)
        self._arguments = arguments
        self._places = places
        self._evaluates = evaluates
        self._retraces = Retraces(self._name)

        @looks_like(fun)
        def step(*args: object, **kwargs: object) -> tuple[Flat, writes.Suspects]:
            return self._run(args, kwargs)

        # Inlining it into each program would lose the source lines of `fun`.
        self._jitted = jax.jit(step, **arguments.static_options)

    def __call__(self, *args: object, **kwargs: object) -> Flat:
        flat, suspects = self._jitted(*args, **kwargs)
        if suspects:
            self._refuse(writes.confirmed(self.jaxpr(args, kwargs), list(suspects)))
        return flat

    def jaxpr(self, args: Args, kwargs: Kwargs) -> ClosedJaxpr:
        """The trace for these arguments."""
        return self._jitted.trace(*args, **kwargs).jaxpr

    def _run(self, args: Args, kwargs: Kwargs) -> tuple[Flat, writes.Suspects]:
        arguments = self._arguments
        before, args, kwargs = arguments.split(args, kwargs)
        args, kwargs = arguments.map_traced(_unboxed, args, kwargs)
        states = boxes.unbox(before)  # `fun` gets containers of its own, since it may mutate them
        if self._evaluates:
            args = (None, boxes.unbox_ties(args[1]), *args[2:])
            others = by_name((None, *args[2:]), kwargs) | {"state": args[1]}
        else:
            others = by_name(args, kwargs)
        if not jax.config.jax_disable_jit:
            self._retraces.note(dict(zip(arguments.names, states, strict=True)) | others)
        read_only = writes.ReadOnly(others, strict=("state",))

        result = self._fun(*arguments.join(states, args), **kwargs)

        lost = read_only.lost_writes(result)
        self._refuse(lost.certain)
        return self._state_first(before, result), lost.suspects

    def _state_first(self, before: Args, result: PyTree) -> Flat:
        name, names = self._name, self._arguments.names
        places = self._places or pairing.find_places(
            name, names, self._arguments.state, boxes.unbox(before), result
        )
        after = tuple(_item(name, result, place) for place in places)
        tied = boxes.has_ties(after)
        if tied:
            after = boxes.box_ties(after)
        boxed_after = list(map(boxes.box_statics, after, names))
        match = structure.match(name, names, before, after)
        rest = pairing.with_items(result, places, [None] * len(places))
        rest = boxes.box_statics(rest, "result")
        boxed = tied or boxes.has_boxes([rest, before, boxed_after])
        recipe = Recipe(places, boxed, match.tree, match.order)
        return match.kept, (recipe, match.added), rest

    def _refuse(self, paths: list[str]) -> None:
        if not paths:
            return
        if self._evaluates:
            raise ValueError(
                f"{self._name} writes to {paths[0]}, and Store.evaluate keeps no write. Make it "
                "with store.update, or in a step. For a change that only this call needs, such as "
                "eval(), work on a copy, as from nnx.view or nnx.clone."
            )
        raise ValueError(
            f"Step {self._name} writes to {paths[0]}, which isn't in its state, so the write "
            "would be lost. Move its module into the state, as in "
            "stateops.nnx.as_step(fun)((model, rngs), x), or write to an nnx.clone of it."
        )


def unflatten(tree: PyTreeDef, flat: Flat) -> Outcome:
    """The outcome of a call whose boxed states had the structure `tree`."""
    leaves, (recipe, added), rest = flat
    if recipe.tree is not None:
        tree = recipe.tree
        old_and_added = [*leaves, *added]
        leaves = [old_and_added[i] for i in recipe.order]
    states = tree.unflatten(leaves)
    if recipe.boxed:
        return Outcome(boxes.unbox(states), boxes.unbox_statics(rest), recipe.places)
    return Outcome(states, rest, recipe.places)


def _unboxed(argument: PyTree, name: str) -> PyTree:
    if boxes.has_boxes(argument):
        return boxes.unbox_statics(argument)
    return argument


def _item(step: str, result: PyTree, place: Place) -> PyTree:
    if place not in dict(pairing.tuple_parts(result)):
        got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise TypeError(
            f"state_outnums names item {place[0]} of a tuple, but step {step} returned {got}."
        )
    return pairing.item_at(result, place)

"""The one trace of a step function that all of its compiled programs share."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from stateops._core import boxes
from stateops._core.types import PyTree
from stateops._steps import pairing, structure
from stateops._steps.arguments import Arguments, name_of
from stateops._steps.pairing import Place
from stateops._steps.structure import Recipe

# What a traced step returns: the next value of each leaf of the state, the recipe with any leaves
# that the state gained, and the result with `None` in place of the state.
Flat = tuple[list[Array], tuple[Recipe, list[Array]], PyTree]


def looks_like(fun: Callable[..., Any]) -> Callable[[Any], Any]:
    """Gives a wrapper the name and signature of `fun`, from which JAX resolves argument names."""

    def decorate(wrapper: Any) -> Any:
        wrapper.__name__ = wrapper.__qualname__ = name_of(fun)
        wrapper.__wrapped__ = fun
        return wrapper

    return decorate


def checked(
    fun: Callable[..., Any], arguments: Arguments, given: tuple[Place, ...] | None
) -> Callable[..., Flat]:
    """`fun` on boxed arguments, with its state found, checked and returned first."""
    name, names = name_of(fun), arguments.names

    @looks_like(fun)
    def step(*args: Any, **kwargs: Any) -> Flat:
        before, args, kwargs = arguments.split(args, kwargs)
        args, kwargs = arguments.map_traced(_unboxed, args, kwargs)
        variables = structure.variables_in(args, kwargs)
        # `fun` gets containers of its own, since it may mutate them.
        result = fun(*arguments.join(unbox(before), args), **kwargs)
        structure.refuse_lost_writes(name, variables, structure.variables_in(args, kwargs), result)

        places = given or pairing.find_places(name, names, arguments.state, unbox(before), result)
        after = tuple(_item(name, result, place) for place in places)
        tied = boxes.has_ties(after)
        kept, added, tree, order = structure.match(
            name, names, before, boxes.box_ties(after) if tied else after
        )
        for place in places:
            result = pairing.with_item(result, place, None)
        rest = boxes.box_statics(result)
        boxed = tied or boxes.has_boxes([rest, before, boxes.box_statics(after)])
        return kept, (Recipe(places, boxed, tree, order), added), rest

    return step


def unbox(states: Sequence[PyTree]) -> tuple[PyTree, ...]:
    """New containers for the boxed `states`, with their static leaves and ties."""
    return boxes.unbox_ties(boxes.unbox_statics(tuple(states)))


def unflatten(tree: Any, flat: Flat) -> tuple[tuple[PyTree, ...], PyTree, tuple[Place, ...]]:
    """The states, the rest of the result and the states' places, for old states of `tree`."""
    leaves, (recipe, added), rest = flat
    if recipe.tree is not None:
        tree, leaves = recipe.tree, list(map([*leaves, *added].__getitem__, recipe.order))
    states = tree.unflatten(leaves)
    if recipe.boxed:
        return unbox(states), boxes.unbox_statics(rest), recipe.places
    return states, rest, recipe.places


def result_of(states: Sequence[PyTree], rest: PyTree, places: Sequence[Place]) -> PyTree:
    """What the step function returned."""
    for place, state in zip(places, states, strict=True):
        rest = pairing.with_item(rest, place, state)
    return rest


def _unboxed(argument: PyTree) -> PyTree:
    return boxes.unbox_statics(argument) if boxes.has_boxes(argument) else argument


def _item(step: str, result: PyTree, place: Place) -> PyTree:
    if place not in dict(pairing.tuple_parts(result)):
        got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise TypeError(
            f"state_outnums names item {place[0]} of a tuple, but step {step} returned {got}."
        )
    return pairing.item_at(result, place)

"""Lowering a call of any kind of step, and naming the inputs and outputs of its program."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, Literal

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES, nbytes
from stateops._core.types import PyTree
from stateops._steps import body, pairing
from stateops._steps.account import boxes, nnx_objects
from stateops._steps.arguments import Args, Kwargs, argument_name, name_of, positional_names
from stateops._steps.executor import Executor
from stateops._steps.protocol import Call, is_step

Compiler = Literal["jax.jit", "stateops.jit", "nnx.jit", "equinox.filter_jit"]
Key = tuple[KeyPath, int]  # as in `pairing.leaves_by_path`


@dataclasses.dataclass(frozen=True)
class Port:
    """One array that goes into or out of a program."""

    index: int  # among the inputs that JAX was given, or among the outputs
    shape: tuple[int, ...]
    dtype: np.dtype
    donated: bool = False
    is_ref: bool = False


@dataclasses.dataclass
class Argument:
    """One argument of a call, with a `Port` for each of its arrays."""

    name: str
    position: int | None  # None for a keyword argument
    ports: PyTree
    # The output for each leaf, if the kind of step says so. Otherwise it is looked for.
    returned: dict[Key, Port] | None = None
    declared: bool = False  # whether the user has said that it is state
    keeps_the_rest: bool = False  # whether a leaf that isn't returned stays where it is
    labels: dict[Key, str] = dataclasses.field(default_factory=dict)  # in place of leaves' paths


@dataclasses.dataclass(frozen=True)
class LoweredCall:
    """A lowered call. `result` has a `Port` for each output that no argument has claimed."""

    name: str
    compiler: Compiler
    traced: jax.stages.Traced
    lowered: jax.stages.Lowered
    arguments: list[Argument]
    result: PyTree
    first: int = 0  # the position of the first argument that the user gave to `explain`
    lent: frozenset[int] = frozenset()  # large arguments, donated on a guess that they are state
    is_plain: bool = False  # whether the user gave a function that isn't compiled


def lower(
    step: Callable[..., object], args: Args, kwargs: Kwargs, inputs: Collection[int] = ()
) -> LoweredCall:
    """Lowers `step(*args, **kwargs)` with the donation that `step` has.

    Compiling a partial or a method as a plain function would lend it a donation that it may lack.
    A plain function is lent donation for each argument that it seems to return, except `inputs`.
    """
    inner: Any = step
    bound: Args = ()
    keywords = kwargs
    if isinstance(inner, functools.partial):
        bound, keywords, inner = inner.args, inner.keywords | kwargs, inner.func
    if inspect.ismethod(inner):
        bound, inner = (inner.__self__, *bound), inner.__func__
    elif hasattr(inner, "keywords") and hasattr(getattr(inner, "func", None), "donate_rest"):
        bound, inner = (*inner.args, *bound), inner.func  # a method under `filter_jit`
    if isinstance(inner, jax.stages.Compiled):
        raise TypeError("Pass the jitted function itself, not the program compiled from it.")
    if is_step(inner):
        if min(inner.state_argnums) < len(bound):
            raise TypeError(
                "This partial or method binds the state of a stateops step. Pass the step itself, "
                "with its state and its other arguments."
            )
        call = _stateops_step(inner.__stateops_call__((*bound, *args), keywords), declared=True)
    elif hasattr(inner, "jitted_fn"):
        call = _nnx_step(inner, (*bound, *args), keywords)
    elif hasattr(inner, "donate_rest"):
        call = _equinox_step(inner, (*bound, *args), keywords)
    elif isinstance(inner, jax.stages.Wrapped):
        call = _jax_step(inner, (*bound, *args), keywords)
    elif hasattr(inner, "lower"):
        raise TypeError(
            "This step is compiled, but not by jax.jit, stateops.jit, nnx.jit or filter_jit, so "
            "its donation can't be read. In place of jax.pmap, use jax.jit of jax.shard_map."
        )
    else:
        return dataclasses.replace(_plain_step(step, args, kwargs, inputs), is_plain=True)
    return dataclasses.replace(call, first=len(bound))


def _ports(lowered: jax.stages.Lowered) -> tuple[PyTree, PyTree]:
    """The traced `(args, kwargs)` and the result of a program, with a `Port` for each array."""
    infos, tree = jax.tree.flatten(lowered.args_info)
    inputs = (Port(i, x.shape, x.dtype, x.donated, compat.is_ref(x)) for i, x in enumerate(infos))
    outputs = (Port(i, x.shape, x.dtype) for i, x in enumerate(compat.result_types(lowered)))
    return jax.tree.unflatten(tree, inputs), jax.tree.unflatten(lowered.out_tree, outputs)


def _arguments(
    fun: Callable[..., object], static: Collection[int], count: int, inputs: PyTree
) -> list[Argument]:
    """The traced arguments of `fun`, which was given `count` by position."""
    names, (args, kwargs) = positional_names(fun), inputs
    positions = [i for i in range(count) if i not in static and i - count not in static]
    positional = zip(positions, args, strict=True)
    return [Argument(argument_name(names, i), i, ports) for i, ports in positional] + [
        Argument(name, None, ports) for name, ports in kwargs.items()
    ]


def _jax_step(step: Any, args: Args, kwargs: Kwargs) -> LoweredCall:
    traced = step.trace(*args, **kwargs)
    inputs, result = _ports(lowered := traced.lower())
    static = compat.static_options(step).get("static_argnums", ())
    arguments = _arguments(step, static, len(args), inputs)
    return LoweredCall(name_of(step), "jax.jit", traced, lowered, arguments, result)


def _stateops_step(call: Call, declared: bool) -> LoweredCall:
    executor = call.executor
    (program, _, args, _), traced = executor.trace(call.args, call.kwargs)
    inputs, (kept, (recipe, added), rest) = _ports(lowered := traced.lower())
    flat = kept, (dataclasses.replace(recipe, boxed=False), added), rest
    states = body.unflatten(program.tree, flat).states
    arguments = _arguments(executor.fun, executor.arguments.static, len(args), inputs)
    returned = dict(zip(executor.arguments.state, states, strict=True))
    for argument in arguments:
        if argument.position in returned:
            argument.returned = pairing.leaves_by_path(returned[argument.position])
            argument.declared = declared
    return LoweredCall(executor.name, "stateops.jit", traced, lowered, arguments, rest)


def _plain_step(
    fun: Callable[..., object], args: Args, kwargs: Kwargs, inputs: Collection[int]
) -> LoweredCall:
    """As `stateops.jit` would compile it, with every argument that it returns as state."""

    def outline(args: Args, kwargs: Kwargs) -> PyTree:
        before = jax.tree.map(lambda x: None if isinstance(x, jax.Ref) else x, args)
        args, kwargs = boxes.unbox_statics((args, kwargs))
        return before, boxes.box_statics(fun(*args, **kwargs), "result")

    boxed = boxes.box_statics(args, "args"), boxes.box_statics(kwargs, "kwargs")
    types, result = jax.eval_shape(outline, *boxed)
    places = pairing.infer_states([() if i in inputs else x for i, x in enumerate(types)], result)
    if not places:
        # It may still have a `Ref` or a loop carry to judge, or a state that changes shape.
        donated = (0,) if jax.tree.leaves(types[0]) and 0 not in inputs else ()
        return _jax_step(jax.jit(fun, donate_argnums=donated), args, kwargs)
    executor = Executor(fun, tuple(places), tuple(places.values()), {})
    large = (i for i in places if sum(map(nbytes, jax.tree.leaves(types[i]))) >= LARGE_BYTES)
    call = _stateops_step(Call(executor, args, kwargs), declared=False)
    return dataclasses.replace(call, lent=frozenset(large))


def _equinox_step(step: Any, args: Args, kwargs: Kwargs) -> LoweredCall:
    """`filter_jit` passes the leaves of the first argument, and those of the rest, as tuples."""
    tracing_step = copy.copy(step)  # it has no `trace`, so have its `lower` stop there
    object.__setattr__(tracing_step, "_cached", SimpleNamespace(lower=step._cached.trace))
    lowered = (traced := tracing_step.lower(*args, **kwargs).lowered).lower()
    ((donated, kept), _), (_, result, _) = _ports(lowered)
    flat = donated | kept
    bound = inspect.signature(step).bind(*args, **kwargs)
    given = bound.args, bound.kwargs
    args, kwargs = jax.tree.unflatten(jax.tree.structure(given), [*flat["first"], *flat["rest"]])
    arguments = _arguments(step, (), len(args), (args, kwargs))
    return LoweredCall(name_of(step), "equinox.filter_jit", traced, lowered, arguments, result)


def _nnx_step(step: Any, args: Args, kwargs: Kwargs) -> LoweredCall:
    """`nnx.jit` passes each module as its Variables, and returns their next values."""
    lowered = (traced := step.trace(*args, **kwargs).traced).lower()
    inputs, outputs = _ports(lowered)
    static = compat.static_options(step.jitted_fn)["static_argnums"]
    arguments = _arguments(step, static, len(args), inputs)
    seen: set[int] = set()
    for argument in arguments:
        i, keys = argument.position, list(pairing.leaves_by_path(argument.ports))
        where = argument.name if i is None else i
        given = kwargs[argument.name] if i is None else args[i]
        if len(labels := list(boxes.array_names(given, seen))) == len(keys):
            argument.labels = dict(zip(keys, labels, strict=True))
        if len(outputs) == 3:
            by_position, by_keyword, _ = outputs
            returned = pairing.leaves_by_path(by_keyword[where] if i is None else by_position[i])
        else:  # without graph updates it returns only some Variables, each after its path
            returned = pairing.numbered(
                ((*path[2:], *inner), port)
                for updates in outputs[1]
                for path, variable in updates
                if getattr(path[1], "idx", None) == i
                and keystr(path[1:2], simple=True) == str(where)
                for inner, port in jax.tree.leaves_with_path(variable)
            )
            argument.keeps_the_rest = bool(returned)
        if nnx_objects.has_objects(given):
            argument.returned = returned
    result = outputs[2 if len(outputs) == 3 else 0]
    return LoweredCall(name_of(step), "nnx.jit", traced, lowered, arguments, result)

"""`explain` and `assert_in_place`: compiling a step, and matching its state with the program."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any, overload

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from stateops._core.arrays import describe, nbytes
from stateops._core.tracing import is_eager
from stateops._explain.judge import Slot, judge
from stateops._explain.report import Report
from stateops._steps.jit import Step, jit
from stateops._steps.structure import Growth

_MIN_BYTES = 64 << 10


@overload
def explain(step: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any) -> Report: ...
@overload
def explain(*, min_bytes: int = ..., strict: bool = ...) -> Callable[..., Report]: ...
def explain(*call: Any, **kwargs: Any) -> Any:
    """Says for each leaf of `state` whether `step(state, *args, **kwargs)` updates it in place.

    The step is compiled and not run, so nothing is consumed, and any array may be a
    `jax.ShapeDtypeStruct`. Every keyword beside a step goes to the step. To set the options, give
    them alone first: `explain(strict=True)(step, state, *args)`.

    Args:
        step: A `stateops.jit` step; a `jax.jit` function, or a method or `functools.partial` of
            one, judged with the donation that it has; or a plain step, judged as `stateops.jit`
            would compile it.
        state: The step's first argument.
        *args: Its other arguments.
        **kwargs: Its keyword arguments.

    Options:
        min_bytes: A leaf smaller than this on each device doesn't fail the report. 64 KiB.
        strict: Whether to fail a copy of a leaf that the step rewrites whole anyway. False.

    Returns:
        A `Report`: `report.ok` is the outcome, and it prints as a table.
    """
    return _bind("explain", _explain, call, kwargs)


@overload
def assert_in_place(
    step: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any
) -> Report: ...
@overload
def assert_in_place(*, min_bytes: int = ..., strict: bool = ...) -> Callable[..., Report]: ...
def assert_in_place(*call: Any, **kwargs: Any) -> Any:
    """As `explain`, but raises `AssertionError`, with the table, unless the report is ok."""
    __tracebackhide__ = True  # pytest then points at the caller
    return _bind("assert_in_place", _assert_in_place, call, kwargs)


def _bind(name: str, run: Callable[..., Report], call: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `call` with the default options or, if it is empty, takes `kwargs` as the options."""
    __tracebackhide__ = True
    options = {"min_bytes": _MIN_BYTES, "strict": False} | ({} if call else kwargs)
    min_bytes, strict = options.pop("min_bytes"), options.pop("strict")
    if options:
        raise TypeError(
            f"{name} takes the step and its state by position. Without them it takes only the "
            f"options min_bytes and strict; got {', '.join(options)}."
        )
    if isinstance(min_bytes, bool) or not isinstance(min_bytes, int | np.integer):
        raise TypeError(f"min_bytes must be an integer; got {min_bytes!r}.")
    if min_bytes < 0:
        raise ValueError(f"min_bytes must be 0 or more; got {min_bytes}.")

    def bound(*call: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        if len(call) < 2 or not callable(call[0]):
            got = ", ".join(type(x).__name__ for x in call)
            raise TypeError(f"Call {name}(step, state, *args), with a step function; got ({got}).")
        if not is_eager():
            raise ValueError(
                f"{name} was called under a JAX transformation, where nothing is donated. Call it "
                "from outside, on the outermost function."
            )
        return run(call[0], call[1:], kwargs, int(min_bytes), bool(strict))

    return bound(*call, **kwargs) if call else bound


def _assert_in_place(*args: Any) -> Report:
    __tracebackhide__ = True
    if not (report := _explain(*args)).ok:
        raise AssertionError(str(report))
    return report


def _explain(step: Any, args: Any, kwargs: Any, min_bytes: int, strict: bool) -> Report:
    name, text, slots, counts = read(step, args, kwargs)
    leaves, temporaries = judge(text, slots, counts, min_bytes, strict)
    return Report(name, tuple(leaves), tuple(temporaries))


def read(step: Any, args: Any, kwargs: Any) -> tuple[str, str, list[Slot], tuple[int, int]]:
    """Compiles `step`, for its name, its HLO, its leaves, and its counts of inputs and outputs."""
    step, bound, kwargs = _unbound(step, kwargs)
    if unadapted := getattr(step, "_unadapted", None):  # a Flax NNX step, whose state is modules
        step, args, kwargs = unadapted(*args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # as we report
        lowered = step.trace(*bound, *args, **kwargs).lower()
    compiled = lowered.compile()
    name = getattr(step, "__name__", type(step).__name__)

    given = list(lowered.args_info[0])
    skipped = 0
    for argument in bound:  # a static one isn't listed
        if given and _outline(given[0]) == _outline(argument):
            skipped += len(jax.tree.leaves(given.pop(0)))
    if not given or _outline(given[0]) != _outline(args[0]):
        raise TypeError(
            f"{name} doesn't compile its first argument as a pytree of arrays, so it can't be the "
            "state. Make it not static, and adapt a Flax NNX step with stateops.nnx.as_step."
        )
    # An input that was pruned has no sharding.
    kept = [x is not None for x in compiled.in_tree.flatten_up_to(compiled.input_shardings)]
    numbers = [n - 1 if k else None for k, n in zip(kept, itertools.accumulate(kept), strict=True)]
    inputs = dict(jax.tree.leaves_with_path(given[0]))
    results = jax.tree.leaves(lowered.out_info)
    if isinstance(step, Step):
        places = _places(*lowered.out_info)
    else:
        places = _find_state(name, inputs, lowered.out_info)

    def slot(path: KeyPath, number: int | None) -> Slot:
        before, place = inputs.get(path), places.get(path)
        after = None if place is None else results[place]
        types = (None if x is None else describe(x) for x in (before, after))
        donated = before is not None and before.donated
        return Slot(f"state{keystr(path)}", nbytes(before or after), donated, number, place, *types)

    slots = [slot(path, number) for path, number in zip(inputs, numbers[skipped:], strict=False)]
    slots += [slot(path, None) for path in places if path not in inputs]
    return name, compiled.as_text() or "", slots, (sum(kept), len(results))


def _unbound(step: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """The compiled function in `step`, the arguments bound before the state, and the keywords.

    Compiling its partial or its method as a plain step would lend it a donation that it may lack.
    """
    inner, keywords = step, kwargs
    bound: tuple[Any, ...] = ()
    if isinstance(inner, functools.partial):
        bound, keywords, inner = inner.args, inner.keywords | kwargs, inner.func
    if inspect.ismethod(inner):
        bound, inner = (inner.__self__, *bound), inner.__func__
    if isinstance(inner, jax.stages.Compiled):
        raise TypeError("Pass the jitted function itself, not the program compiled from it.")
    if bound and (isinstance(inner, Step) or hasattr(inner, "_unadapted")):
        raise TypeError(
            "A stateops step takes its state first, but this partial binds that place. Pass the "
            "step itself, with its state and then its other arguments."
        )
    if isinstance(inner, jax.stages.Wrapped) or hasattr(inner, "_unadapted"):
        return inner, bound, keywords
    if hasattr(inner, "lower"):
        raise TypeError(
            "This step is compiled, but not by jax.jit or stateops.jit, so its donation can't be "
            "read. In place of jax.pmap, use jax.jit of jax.shard_map."
        )
    return jit(step), (), kwargs


def _outline(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(leaf, "shape", ()) for leaf in leaves]


def _places(state: Any, growth: Any, *_: Any) -> dict[KeyPath, int]:
    """Which output of a `stateops.jit` program each leaf of the next state is."""
    if isinstance(growth, Growth):
        return dict(jax.tree.leaves_with_path(growth.tree.unflatten(growth.order)))
    return {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(state))}


def _find_state(name: str, inputs: dict[KeyPath, Any], result: Any) -> dict[KeyPath, int]:
    """The same for a `jax.jit` function, which returns its state alone or among other items."""
    outputs = jax.tree.leaves_with_path(result)
    candidates: dict[KeyPath, dict[KeyPath, int]] = {}  # by where the state would stand
    for i, (path, _) in enumerate(outputs):
        for depth in range(len(path), -1, -1):
            if path[depth:] in inputs:
                candidates.setdefault(path[:depth], {})[path[depth:]] = i

    def likeness(prefix: KeyPath) -> tuple[int, int, int]:
        alike = [inputs[k].shape == outputs[i][1].shape for k, i in candidates[prefix].items()]
        return len(alike), sum(alike), -len(prefix)

    if inputs and not candidates:
        raise TypeError(
            f"{name} returns nothing with the structure of its first argument. A step takes its "
            "state first, and returns the next one. Bind any earlier arguments of a jax.jit "
            "function with functools.partial."
        )
    return candidates[max(candidates, key=likeness)] if candidates else {}

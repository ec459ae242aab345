"""`explain` and `assert_in_place`: compiling a step, and matching its state with the program."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, overload

import jax
import numpy as np
from jax.tree_util import KeyPath, SequenceKey, keystr

from stateops._arrays import describe
from stateops._audit.judge import Slot, judge
from stateops._audit.report import Report
from stateops._steps.jit import Step, jit
from stateops._steps.structure import Growth
from stateops._tracing import is_eager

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
        step: A `stateops.jit` step; a `jax.jit` function, judged with the donation that it has; or
            a plain step, judged as `stateops.jit` would compile it.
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
    if isinstance(step, functools.partial) and isinstance(step.func, jax.stages.Wrapped):
        # Compiling the partial as a plain step would lend it a donation that it may not have.
        if step.args:
            raise TypeError(
                "A compiled step takes its state first, but this partial binds that place. Pass "
                "the step itself, with its state and then its other arguments."
            )
        step, kwargs = step.func, step.keywords | kwargs
    if not isinstance(step, jax.stages.Wrapped):
        step = jit(step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # as we report
        traced = step.trace(*args, **kwargs)
        compiled = traced.lower().compile()
    name = getattr(step, "__name__", traced.fun_name)
    slots, counts = _slots(name, compiled, args[0], ours=isinstance(step, Step))
    leaves, temporaries = judge(compiled.as_text() or "", slots, counts, min_bytes, strict)
    return Report(name, tuple(leaves), tuple(sorted(temporaries, key=lambda x: -x.nbytes)))


def _slots(name: str, compiled: Any, state: Any, ours: bool) -> tuple[list[Slot], tuple[int, int]]:
    """Each leaf's place in the program, and how many parameters and outputs that should have."""
    positional, _ = compiled.args_info
    if not positional or jax.tree.structure(positional[0]) != jax.tree.structure(state):
        raise TypeError(
            f"{name} doesn't compile its first argument as a pytree of arrays, so it can't be the "
            "state. Make it not static, and split a Flax NNX module with nnx.split."
        )
    inputs = dict(jax.tree.leaves_with_path(positional[0]))
    # An input that was pruned has no sharding.
    kept = [x is not None for x in compiled.in_tree.flatten_up_to(compiled.input_shardings)]
    numbers = [n - 1 if k else None for k, n in zip(kept, itertools.accumulate(kept), strict=True)]
    outputs = {p: (i, x) for i, (p, x) in enumerate(jax.tree.leaves_with_path(compiled.out_info))}
    prefix = (SequenceKey(0),) if ours else _find_state(name, inputs, outputs, compiled.out_info)
    replaced = _replaced(*compiled.out_info) if ours else {}

    slots = []
    for (path, before), number in zip(inputs.items(), numbers, strict=False):
        place, after = replaced.get(path) or outputs.get((*prefix, *path), (None, None))
        slots.append(
            Slot(
                f"state{keystr(path)}",
                _nbytes(before),
                before.donated,
                number,
                place,
                describe(before),
                None if after is None else describe(after),
            )
        )
    return slots, (sum(kept), len(outputs))


def _find_state(name: str, inputs: Any, outputs: Any, result: Any) -> KeyPath:
    """Where a `jax.jit` function returns its state: as an item of a tuple, or as the result."""
    items = range(len(result)) if isinstance(result, tuple | list) else ()

    def likeness(prefix: KeyPath) -> tuple[int, int]:
        pairs = [(x, outputs[p][1]) for k, x in inputs.items() if (p := (*prefix, *k)) in outputs]
        return len(pairs), sum(before.shape == after.shape for before, after in pairs)

    prefix = max([*((SequenceKey(i),) for i in items), ()], key=likeness)
    if inputs and not likeness(prefix)[0]:
        raise TypeError(
            f"{name} returns nothing with the structure of its first argument. A step takes its "
            "state first, and returns the next one, alone or in a tuple."
        )
    return prefix


def _replaced(state: Any, output: Any, *_: Any) -> dict[KeyPath, tuple[int, Any]]:
    """The outputs that hold added leaves, among them any variable that changed its type."""
    if not isinstance(output, Growth):
        return {}
    old = len(jax.tree.leaves(state))
    places = jax.tree.leaves_with_path(output.tree.unflatten(output.order))
    return {path: (i, output.added[i - old]) for path, i in places if i >= old}


def _nbytes(x: Any) -> int:
    bits = (
        jax.dtypes.itemsize_bits(x.dtype) if isinstance(x.dtype, np.dtype) else 8 * x.dtype.itemsize
    )
    return -(-math.prod(x.shape) * bits // 8)

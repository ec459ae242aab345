"""`explain` and `assert_in_place`."""

import warnings
from collections.abc import Callable
from typing import Any, overload

from stateops._core.arrays import LARGE_BYTES
from stateops._core.indices import static_int
from stateops._core.tracing import is_eager
from stateops._explain.advice import advise
from stateops._explain.calls import lower
from stateops._explain.judge import judge
from stateops._explain.report import Report
from stateops._steps.store import Store


@overload
def explain(step: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any) -> Report: ...
@overload
def explain(*, min_bytes: int = ..., strict: bool = ...) -> Callable[..., Report]: ...
def explain(*call: Any, **kwargs: Any) -> Any:
    """Says for each leaf of the state whether `step(*args, **kwargs)` updates it in place.

    The state is every argument that is donated, every large one that comes back updated, and every
    `jax.Ref`. Buffers that the step makes and then copies in a loop are judged too.

    The step is compiled and not run, so nothing is consumed, and any array may be a
    `jax.ShapeDtypeStruct`. Every keyword beside a step goes to the step. To set the options, give
    them alone first: `explain(strict=True)(step, state, *args)`.

    Args:
        *call: The step, and then its positional arguments. A step compiled by `stateops.jit`,
            `jax.jit`, `nnx.jit` or `equinox.filter_jit`, or a method or `functools.partial` of one,
            is judged with the donation that it has. A plain function is judged as `stateops.jit`
            would compile it, with each argument that it returns among the `state_argnums`.
        **kwargs: Its keyword arguments.

    Options:
        min_bytes: A leaf smaller than this on each device doesn't fail the report. 64 KiB.
        strict: Whether to fail a copy of a leaf that the step rewrites whole anyway, and a
            gradient that is zero in most, but not nearly all, of a table. False.

    Returns:
        A `Report`: `report.ok` is the outcome, and it prints as a table.

    Examples:
        >>> shift = lambda log, row: jnp.roll(log, 1, axis=0).at[0].set(row)
        >>> report = so.explain(shift, jnp.zeros((4096, 128)), jnp.ones(128))
        >>> report.ok, report.leaves[0].verdict
        (False, 'rewritten')
    """
    return _bind("explain", _explain, call, kwargs)


@overload
def assert_in_place(
    step: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any
) -> Report: ...
@overload
def assert_in_place(*, min_bytes: int = ..., strict: bool = ...) -> Callable[..., Report]: ...
def assert_in_place(*call: Any, **kwargs: Any) -> Any:
    """As `explain`, but raises `AssertionError`, with the table, unless the report is ok.

    Examples:
        >>> write = lambda log, i, row: log.at[i].set(row)
        >>> so.assert_in_place(write, jnp.zeros((4096, 128)), 7, jnp.ones(128)).ok
        True
    """
    __tracebackhide__ = True  # pytest then points at the caller
    return _bind("assert_in_place", _assert_in_place, call, kwargs)


def _bind(name: str, run: Callable[..., Report], call: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `call` with the default options or, if it is empty, takes `kwargs` as the options."""
    __tracebackhide__ = True
    options = {"min_bytes": LARGE_BYTES, "strict": False} | ({} if call else kwargs)
    min_bytes, strict = options.pop("min_bytes"), options.pop("strict")
    if options:
        raise TypeError(
            f"{name} takes the step and its state by position. Without them it takes only the "
            f"options min_bytes and strict; got {', '.join(options)}."
        )
    min_bytes = static_int(min_bytes, "min_bytes")

    def bound(*call: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        if len(call) < 2 or not callable(call[0]):
            got = ", ".join(type(x).__name__ for x in call)
            raise TypeError(
                f"Call {name}(step, state, *args), with a step function and "
                f"its arguments; got ({got})."
            )
        if any(isinstance(x, Store) for x in call):
            raise TypeError(f"{name} takes the state, and not the Store. Pass store.state.")
        if not is_eager():
            raise ValueError(
                f"{name} was called under a JAX transformation, where nothing is donated. Call it "
                "from outside, on the outermost function."
            )
        try:
            return run(call[0], call[1:], kwargs, min_bytes, bool(strict))
        except TypeError as error:
            if kwargs.keys() & {"min_bytes", "strict"}:
                error.add_note(f"Options come first, as in {name}(strict=True)(step, state).")
            raise

    return bound(*call, **kwargs) if call else bound


def _assert_in_place(*args: Any) -> Report:
    __tracebackhide__ = True
    if not (report := _explain(*args)).ok:
        raise AssertionError(str(report))
    return report


def _explain(step: Any, args: Any, kwargs: Any, min_bytes: int, strict: bool) -> Report:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # as we report
        call = lower(step, args, kwargs)
        leaves, temporaries, state = judge(call, min_bytes, strict)
        if inputs := call.lent.difference(state):  # they only look like an output
            call = lower(step, args, kwargs, inputs)
            leaves, temporaries, _ = judge(call, min_bytes, strict)
        leaves = advise(call, leaves, min_bytes, strict)
    if not leaves and call.compiler != "stateops.jit":
        raise TypeError(
            f"{call.name} returns nothing with the structure of any argument that isn't static, so "
            "it has no state to judge. A step takes its state and returns the next one. For one "
            "that updates Flax NNX modules, pass nnx.jit(step) or stateops.nnx.as_step(step)."
        )
    return Report(call.name, tuple(leaves), tuple(temporaries))

"""`explain` and `assert_in_place`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, overload

from stateops._core.arrays import LARGE_BYTES
from stateops._core.indices import static_int
from stateops._core.tracing import is_eager
from stateops._explain import causes
from stateops._explain.advice import report_on
from stateops._explain.calls import LoweredCall, lower
from stateops._explain.findings import Leaf
from stateops._explain.program import Program, Unreadable
from stateops._explain.report import Report
from stateops._explain.slots import slots_of, state_of
from stateops._explain.thresholds import Options
from stateops._steps.arguments import Args, Kwargs
from stateops._steps.store import Store


class Explainer(Protocol):
    """`explain` or `assert_in_place`, with its options set."""

    def __call__(
        self, step: Callable[..., object], state: object, /, *args: object, **kwargs: object
    ) -> Report: ...


@overload
def explain(
    step: Callable[..., object], state: object, /, *args: object, **kwargs: object
) -> Report: ...
@overload
def explain(*, min_bytes: int = LARGE_BYTES, strict: bool = False) -> Explainer: ...
def explain(*call: object, **kwargs: object) -> Report | Explainer:
    """Says for each leaf of the state whether `step(*args, **kwargs)` updates it in place.

    The state is every argument that is donated, every large one that comes back updated, and every
    `jax.Ref`. The buffers that its loops carry are judged too, so it needs no state at all.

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
    if call:
        return _Explainer("explain", Options())(*call, **kwargs)
    return _Explainer("explain", checked_options("explain", kwargs))


@overload
def assert_in_place(
    step: Callable[..., object], state: object, /, *args: object, **kwargs: object
) -> Report: ...
@overload
def assert_in_place(*, min_bytes: int = LARGE_BYTES, strict: bool = False) -> Explainer: ...
def assert_in_place(*call: object, **kwargs: object) -> Report | Explainer:
    """As `explain`, but raises `AssertionError`, with the table, unless the report is ok.

    Examples:
        >>> write = lambda log, i, row: log.at[i].set(row)
        >>> so.assert_in_place(write, jnp.zeros((4096, 128)), 7, jnp.ones(128)).ok
        True
    """
    __tracebackhide__ = True  # pytest then points at the caller
    if call:
        return _Explainer("assert_in_place", Options(), asserts=True)(*call, **kwargs)
    return _Explainer("assert_in_place", checked_options("assert_in_place", kwargs), asserts=True)


def checked_options(name: str, given: Kwargs) -> Options:
    """The options that the user gave to the function `name`."""
    if unknown := sorted(given.keys() - {"min_bytes", "strict"}):
        raise TypeError(
            f"{name} takes the step and its state by position. Without them it takes only the "
            f"options min_bytes and strict; got {', '.join(unknown)}."
        )
    min_bytes = static_int(given.get("min_bytes", LARGE_BYTES), "min_bytes")
    return Options(min_bytes, bool(given.get("strict")))


@contextlib.contextmanager
def quiet_about_donation() -> Iterator[None]:
    """Hides JAX's warning of an unusable donation, which a report explains."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield


@dataclasses.dataclass(frozen=True)
class _Explainer:
    name: str
    options: Options
    asserts: bool = False

    def __call__(self, /, *call: object, **kwargs: object) -> Report:
        __tracebackhide__ = True
        name = self.name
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
            with quiet_about_donation():
                report = _explain(call[0], call[1:], kwargs, self.options)
        except TypeError as error:
            if kwargs.keys() & {"min_bytes", "strict"}:
                error.add_note(f"Options come first, as in {name}(strict=True)(step, state).")
            raise
        if self.asserts and not report.ok:
            raise AssertionError(str(report))
        return report


def _explain(step: Callable[..., object], args: Args, kwargs: Kwargs, options: Options) -> Report:
    call = lower(step, args, kwargs)
    try:
        program = Program(call.lowered, options)
        state = state_of(call, program)
        if inputs := call.lent - {slot.argument for slot in state}:  # they only look like an output
            call = lower(step, args, kwargs, inputs)
            program = Program(call.lowered, options)
            state = state_of(call, program)
        report = report_on(call.name, program, call.traced, state)
    except Unreadable as error:
        return _unread(call, error)
    is_gradient = any(x.is_gradient for x in program.flow.values)
    if not report.leaves and call.compiler != "stateops.jit" and not is_gradient:
        raise TypeError(
            f"{call.name} returns nothing with the structure of any argument that isn't static, "
            "and has no large buffer in a loop, so there is nothing to judge. A step takes its "
            "state and returns the next one. For one that updates Flax NNX modules, pass "
            "nnx.jit(step) or stateops.nnx.as_step(step)."
        )
    return _without_idle_advice(report)


def _without_idle_advice(report: Report) -> Report:
    """Drops the small arguments, such as a key, of a function whose buffers are all its own."""
    inside = [x for x in report.leaves if x.path.startswith("<loop carry")]
    idle = [x for x in report.leaves if x.ok and x.verdict == "not donated"]
    if inside and len(inside) + len(idle) == len(report.leaves):
        return dataclasses.replace(report, leaves=tuple(inside))
    return report


def _unread(call: LoweredCall, error: Unreadable) -> Report:
    remedy = causes.UNREADABLE.remedy.format(error)
    sizes = {slot.path: slot.nbytes for slot in slots_of(call)} or {"<the program>": 0}
    leaves = (Leaf(path, n, "unknown", ok=False, remedy=remedy) for path, n in sizes.items())
    return Report(call.name, tuple(leaves), ())

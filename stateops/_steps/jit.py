"""`jit`: a compiled step that updates its state in place."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import jax
from jax import Array

from stateops._core import compat
from stateops._core.ownership import fresh, live_arrays, unshared
from stateops._core.tracing import embedded, is_eager
from stateops._steps import ledger, preparation, structure
from stateops._steps.interrupts import interruptible
from stateops._steps.preparation import Signature

State = TypeVar("State")
Output = TypeVar("Output")
Args = ParamSpec("Args")

_config: Any = jax.config
_DONATION = ("donate_argnums", "donate_argnames")
flatten = jax.tree_util.default_registry.flatten  # `jax.tree.flatten`, less two Python calls


@overload
def jit(
    fun: Callable[Concatenate[State, Args], tuple[State, Output]], /, **options: Any
) -> "Step[State, Args, Output]": ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], "Step[Any, ..., Any]"]: ...
def jit(fun: Any = None, /, **options: Any) -> Any:
    """Compiles a step `(state, *args) -> (state, output)` with its state donated.

    Unlike with `jax.jit(fun, donate_argnums=0)`, each returned leaf takes over the buffer, dtype,
    sharding and layout of the input leaf at the same path, and the step compiles once. A leaf that
    would change shape or dtype, or vanish, is refused before anything is donated. Leaves may be
    added under new mapping keys or in place of `None`, and a variable in `Resources` may change.

    Args:
        fun: The step. Leave it out to get a decorator.
        **options: Those of `jax.jit`. `donate_argnums` and `donate_argnames` add to the state.

    Returns:
        The compiled step, with `lower` and `trace`. Calling it consumes the state passed in, except
        under another transformation.
    """
    if fun is None:
        return functools.partial(jit, **options)
    return Step(fun, options)


class _Discovery(Exception):
    """A trace found arrays or a mesh inside the step, which bear on how the state is admitted."""


class NeedsCompile(Exception):
    """`call_compiled` would have had to compile, and has consumed nothing."""


# The step that mustn't trace, in `call_compiled`.
_compiled_only: contextvars.ContextVar[Any] = contextvars.ContextVar("compiled_only", default=None)


class _Programs(dict[Signature, Any]):
    """Programs by signature, each built when first asked for."""

    def __init__(self, build: Callable[[Signature], Any]) -> None:
        self._build = build

    def __missing__(self, signature: Signature) -> Any:
        return self.setdefault(signature, self._build(signature))


class Step(Generic[State, Args, Output]):
    """A step compiled by `stateops.jit`."""

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(fun):
            raise TypeError(f"jit needs a step function; got {fun!r}.")
        functools.update_wrapper(self, fun, updated=())
        self._name = name = name_of(fun)
        self._options = options
        self._donated = _with_state_donated(fun, options)
        self._programs = _Programs(functools.partial(self._build, flat=True, grows=True))
        self._growing = _Programs(functools.partial(self._build, flat=False, grows=True))
        self._steady = _Programs(functools.partial(self._build, flat=False, grows=False))
        # What traces have found in the step: the arrays it closes over, by id, and their home.
        self._captured: dict[int, Array] = {}
        self._home: Any = None
        self._half_prepared = False

        @_looks_like(fun, name)
        def checked(state: Any, /, *args: Any, **kwargs: Any) -> structure.Matched:
            before = jax.tree.flatten_with_path(state)  # first, since `fun` may mutate `state`
            return structure.match(name, before, fun(state, *args, **kwargs))

        @_looks_like(fun, name)
        def nested(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            return structure.rebuild(*self._checked(*args, **kwargs))

        # Every program shares this one trace of `fun`. Inlining it would lose its source lines.
        static = {k: v for k, v in options.items() if k in ("static_argnums", "static_argnames")}
        self._checked = jax.jit(checked, **static)
        self._nested = jax.jit(nested, **{k: v for k, v in options.items() if k not in _DONATION})

    def __repr__(self) -> str:
        return f"stateops.jit({self._name})"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(
        self, state: State, /, *args: Args.args, **kwargs: Args.kwargs
    ) -> tuple[State, Output]:
        """Runs the step on `state`, which it consumes."""
        return self._call(state, args, kwargs, is_eager())

    def _call(self, state: Any, args: Any, kwargs: Any, eager: bool = True) -> tuple[Any, Any]:
        # To find a NaN, JAX runs the step again, so it needs the state alive.
        if not eager or _config.jax_disable_jit or _config.jax_debug_nans or _config.jax_debug_infs:
            state, output = self._nested(self._check(state), *args, **kwargs)
            # Uncompiled, it could return an argument as state, which a later call would donate.
            return jax.tree.map(fresh, state) if eager else state, output
        leaves, tree = flatten(state)
        arguments = flatten((args, kwargs))[0] if args or kwargs else []
        # A state that a step returned, in a form that this one has run on, needs no inspection.
        entry = ledger.find(leaves)
        signature: Any = entry and entry.signature
        if entry and signature in self._programs and signature.tree == tree:
            others = [*arguments, *self._captured.values()] if self._captured else arguments
            try:
                if not others or not signature.shares(leaves, others):
                    return self._run(entry, signature, leaves, args, kwargs)
            except _Discovery:
                pass
            except (RuntimeError, ValueError) as error:
                if "deleted" not in str(error) or entry.consumer:  # else the checks below name it
                    raise
        while True:
            admitted, signature = self._admit(state, args, kwargs)
            admitted = unshared(admitted, live_arrays([*arguments, *self._captured.values()]))
            # Placing a leaf can wrap its buffer in a new array, so enter the caller's.
            entry = ledger.record([leaf for leaf in leaves if isinstance(leaf, Array)])
            with contextlib.suppress(_Discovery):
                return self._run(entry, signature, admitted, args, kwargs)

    def _run(
        self, entry: ledger.Entry, signature: Signature, leaves: list[Array], args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        try:
            leaves, growth, output = self._programs[signature](leaves, *args, **kwargs)
        except BaseException as error:
            compat.reset_dispatch(self._programs[signature])
            if "deleted" not in str(error) and any(leaf.is_deleted() for leaf in leaves):
                ledger.consume(entry, f"{self._name}, which then failed,")
            raise
        ledger.consume(entry, self._name)
        if growth is not None:
            return structure.rebuild(signature.tree.unflatten(leaves), growth, output)
        ledger.record(leaves, signature)
        return signature.tree.unflatten(leaves), output

    def trace(self, state: Any, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for `jax.jit`: traces the program that a call would run, and consumes nothing."""
        while True:
            # `jax.export` may want other devices, and can't differentiate a program tied to one.
            leaves, signature = self._admit(state, args, kwargs, commit=False)
            admitted = signature.tree.unflatten(leaves)
            with contextlib.suppress(_Discovery):
                traced = self._growing[signature].trace(admitted, *args, **kwargs)
                if traced.out_info[1] is None:
                    return self._steady[signature].trace(admitted, *args, **kwargs)
                return _Rebuilding(traced)  # type: ignore[return-value]

    def lower(self, state: Any, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`: lowers the program that a call would run, and consumes nothing."""
        return self.trace(state, *args, **kwargs).lower()

    def _check(self, state: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Refuses what no program could serve, and returns `state` strongly typed."""
        for name, tree in (("state", state), ("args", args), ("kwargs", kwargs)):
            ledger.refuse_stale(self._name, name, tree)
        structure.refuse_ties(state, f"the state of step {self._name}")
        return preparation.strong(state)

    def _admit(
        self, state: Any, args: Any, kwargs: Any, commit: bool = True
    ) -> tuple[list[Any], Signature]:
        strong = self._check(state, args, kwargs)
        return preparation.placed(strong, self._options, (args, kwargs, self._home), commit)

    def _build(self, signature: Signature, flat: bool, grows: bool) -> Any:
        """The donating `jax.jit` function for one signature.

        A call has flattened the state already, so its program takes and returns a `flat` list.
        One that `grows` returns the state's new leaves, if any, between the state and the output.
        """
        shaped = list if flat else signature.tree.unflatten
        options = self._options | self._donated
        options["keep_unused"] = True  # or a leaf that is only overwritten wouldn't be donated
        if isinstance(inputs := options.get("in_shardings"), list | tuple):
            options["in_shardings"] = None, *inputs[1:]  # the state has been placed
        if isinstance(output := options.get("out_shardings"), list | tuple):
            _, output = output
        pins = shaped(p.pin for p in signature.placements)
        options["out_shardings"] = (pins, None, output) if grows else (pins, output)

        @_looks_like(self.__wrapped__, self._name)  # type: ignore[attr-defined]
        def step(state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            if _compiled_only.get() is self:
                raise NeedsCompile
            state = signature.tree.unflatten(jax.tree.leaves(state))
            self._discover(self._checked.trace(state, *args, **kwargs).jaxpr)
            state, growth, output = self._checked(state, *args, **kwargs)
            state = shaped(jax.tree.leaves(state))
            return (state, growth, output) if grows else (state, output)

        return jax.jit(step, **options)

    def _discover(self, jaxpr: Any) -> None:
        found = list(embedded(jaxpr))
        arrays = {id(x): x for x in found if isinstance(x, Array)}
        home = self._home or preparation.default_sharding(found)
        if home != self._home or not arrays.keys() <= self._captured.keys():
            self._home, self._captured = home, self._captured | arrays
            raise _Discovery


def call_compiled(step: Step[Any, ..., Any], state: Any, args: Any, kwargs: Any) -> Any:
    """Calls `step` outside any transformation, or raises `NeedsCompile` if it isn't traced."""
    if step._half_prepared:
        raise NeedsCompile
    token = _compiled_only.set(step)
    try:
        return step._call(state, args, kwargs)
    finally:
        _compiled_only.reset(token)


def prepare(step: Step[Any, ..., Any], state: Any, args: Any, kwargs: Any) -> None:
    """Compiles what a call would run. It consumes nothing, and Ctrl-C ends it at once."""
    step._half_prepared = True  # once it is traced, a call wouldn't notice a missing compile
    while step._half_prepared:
        leaves, signature = step._admit(state, args, kwargs)
        # An interrupt just as JAX leaves its trace would otherwise leave this thread inside it.
        with contextlib.suppress(_Discovery), jax.core.eval_context():
            interruptible(step._programs[signature].lower(leaves, *args, **kwargs).compile)
            step._half_prepared = False


def name_of(fun: Callable[..., Any]) -> str:
    """What messages call a step function, which may be a partial or an object."""
    return getattr(getattr(fun, "func", fun), "__name__", type(fun).__name__)


def _looks_like(fun: Callable[..., Any], name: str) -> Callable[[Any], Any]:
    """Gives a wrapper the name and signature of `fun`, from which JAX resolves argument names."""

    def decorate(wrapper: Any) -> Any:
        wrapper.__name__ = wrapper.__qualname__ = name
        wrapper.__wrapped__ = fun
        return wrapper

    return decorate


def _with_state_donated(fun: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The donation options that add the state to what the user donates."""

    def listed(option: str) -> list[Any]:
        value = options.get(option)
        return [] if value is None else [value] if isinstance(value, int | str) else list(value)

    parameters = inspect.signature(fun).parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if 0 in listed("static_argnums") or {*positional[:1]} & {*listed("static_argnames")}:
        raise ValueError("The state can't be static. Pass what is static as a later argument.")
    numbers = {0, *listed("donate_argnums")}
    numbers |= {i for i, name in enumerate(positional) if name in listed("donate_argnames")}
    if not listed("donate_argnames"):
        return {"donate_argnums": sorted(numbers)}
    return {"donate_argnums": sorted(numbers), "donate_argnames": listed("donate_argnames")}


class _Rebuilding:
    """A traced, lowered or compiled step whose state grows. Calling it gives the grown state."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> "_Rebuilding":
        if getattr(options.get("_private_parameters"), "for_export", False):
            raise ValueError(
                f"Step {self._stage.fun_name} can't be exported for this state, because it adds "
                "or replaces leaves and so couldn't take what it returns. Export it for the state "
                "that it returns, such as jax.eval_shape(step, state, ...)[0]."
            )
        return _Rebuilding(self._stage.lower(**options))

    def compile(self, *args: Any, **kwargs: Any) -> "_Rebuilding":
        return _Rebuilding(self._stage.compile(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return structure.rebuild(*self._stage(*args, **kwargs))

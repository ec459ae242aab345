"""Running a step: preparing its state, and keeping a program for each form of it."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import Sharding
from jax.tree_util import KeyPath

from stateops._core.arrays import is_deleted
from stateops._core.interception import is_intercepted
from stateops._core.ownership import fresh, live_arrays, unshared
from stateops._core.primitives import depends_on
from stateops._core.tracing import embedded, is_eager
from stateops._core.types import PyTree
from stateops._steps import body, donation, ledger, preparation
from stateops._steps.account import boxes, closures, writes
from stateops._steps.arguments import (
    OMITTED,
    Args,
    Arguments,
    JitOptions,
    Kwargs,
    StepFunction,
    by_name,
    name_of,
)
from stateops._steps.body import Body, Flat, Outcome
from stateops._steps.donation import Landing, Prepared, blocking_setting
from stateops._steps.interrupts import interruptible
from stateops._steps.packed import Packed
from stateops._steps.pairing import Place
from stateops._steps.programs import Program, Programs, flatten
from stateops._steps.shardings import Shardings
from stateops._steps.structure import NumberChanged

Result = TypeVar("Result")


class _NeedsTrace(Exception):
    """`Executor.run_compiled` would have had to trace, and has consumed nothing."""


class _Retry(Exception):
    """A trace found arrays or a mesh inside the step, which change how the state is prepared."""


# The executor that mustn't trace, during `run_compiled`.
_compiled_only: contextvars.ContextVar[object] = contextvars.ContextVar("compiled", default=None)


class Executor:
    """Runs a step function with its state donated. `stateops.jit` documents the arguments.

    Each `run` method takes more kinds of call than the one before, and `protocol` chooses.
    """

    def __init__(
        self,
        fun: StepFunction,
        argnums: Sequence[int],
        places: tuple[Place, ...] | None,
        options: JitOptions,
        evaluates: bool = False,
    ) -> None:
        self.fun = fun
        self.name = name_of(fun)
        self.places = places
        self.options = options
        self.arguments = Arguments(fun, argnums, options)
        self.shardings = Shardings(self.name, self.arguments, places, options)
        self._body = Body(fun, self.arguments, places, evaluates)
        self._programs = Programs()
        # What calls and traces have found out about the step.
        self._has_statics = False
        self._has_ties = False
        self._changing_numbers: set[KeyPath] = set()
        self._captured: dict[int, weakref.ref[Array]] = {}
        self._default_sharding: Sharding | None = None
        self._last_compile_finished = False

    def run_on_outputs(
        self, outputs: Packed, args: Args, kwargs: Kwargs, landing: Landing
    ) -> Outcome | None:
        """As `run_cached`, for a state that is still packed. `args` has `None` in its places."""
        leaves, (label,), _ = outputs
        program = self._programs.get(label.signature, label.states)
        if program is None or label.recipe.tree is not None or not leaves:
            return None
        if program.failures.possible or blocking_setting():
            return None
        if self._has_statics:
            args, kwargs = self.arguments.map_traced(boxes.box_statics, args, kwargs)
        first = self.arguments.state[0]
        try:
            joined = *args[:first], leaves, *args[first + 1 :]
            return donation.donate_outputs(program, joined, kwargs, landing)
        except (RuntimeError, ValueError):
            if landing.results or not self._needs_inspection((program, leaves, args, kwargs)):
                raise
        return None

    def run_cached(
        self, args: Args, kwargs: Kwargs, landing: Landing | None = None
    ) -> Outcome | None:
        """Runs a state that a step returned, if JAX can dispatch that from C++.

        It can't under a transformation, so there is no need to look for one.
        """
        if blocking_setting():
            return None
        known = self._recognise(args, kwargs)
        if known is None:
            return None
        entry, call = known
        program, _, _, _ = call
        if program.failures.possible:
            return None
        try:
            return donation.donate_from_c(self.name, entry, call, landing)
        except (RuntimeError, ValueError):
            if entry.results or not self._needs_inspection(call):
                raise
        return None

    def run_compiled(self, args: Args, kwargs: Kwargs) -> Outcome | None:
        """Runs any state, if the step has been traced and compiled for these types."""
        if not self._last_compile_finished:  # once it is traced, a call wouldn't notice
            return None
        token = _compiled_only.set(self)
        try:
            return self.run(args, kwargs)
        except _NeedsTrace:
            return None
        finally:
            _compiled_only.reset(token)

    def run(self, args: Args, kwargs: Kwargs, prepared: Prepared | None = None) -> Outcome:
        """Runs any state. `prepared` is what `compile` returned for these very arguments."""
        known = self._recognise(args, kwargs)
        if known is not None:
            entry, call = known
            try:
                return donation.donate(self.name, entry, call)
            except (_Retry, NumberChanged):
                prepared = None
            except (RuntimeError, TypeError, ValueError):
                if not self._needs_inspection(call):
                    raise
        states, args, kwargs = self.arguments.split(args, kwargs)
        if prepared is not None:
            return self._run_prepared(states, prepared)
        return self._retrying(
            lambda: self._run_prepared(states, self._prepare(states, args, kwargs))
        )

    def run_nested(self, args: Args, kwargs: Kwargs) -> Outcome:
        """Makes the same checks, but donates nothing."""
        return self._retrying(self._run_nested, *self.arguments.split(args, kwargs))

    def compile(self, args: Args, kwargs: Kwargs) -> Prepared:
        """Compiles what `run` would run. It consumes nothing, and Ctrl-C ends it at once."""
        self._last_compile_finished = False
        intercepted = is_intercepted()
        # An interrupt just as JAX leaves its trace would otherwise leave this thread inside it.
        with jax.core.eval_context():
            call, traced = self._retrying(self._trace_flat, *self.arguments.split(args, kwargs))
            if not intercepted:
                program, _, _, _ = call
                with program.collecting_failures():
                    lowered = traced.lower()
                interruptible(lowered.compile)
        self._last_compile_finished = True
        return call

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Prepared, jax.stages.Traced]:
        """Traces the program that `run` would run, with each state in its own structure."""
        return self._retrying(self._trace_structured, *self.arguments.split(args, kwargs))

    def box_compiled(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The boxed arguments of an ahead-of-time program, which takes no static arguments."""
        states, args, kwargs = self.arguments.split(self.arguments.pad_static(args), kwargs)
        states, args, kwargs = self._box(states, args, kwargs)
        return tuple(x for x in self.arguments.join(states, args) if x is not OMITTED), kwargs

    def _retrying(self, attempt: Callable[..., Result], *call: object) -> Result:
        """Repeats `attempt` until its trace finds out nothing new about the step."""
        while True:
            try:
                return attempt(*call)
            except _Retry:
                continue
            except NumberChanged as changed:
                self._changing_numbers.add(changed.path)

    def _recognise(self, args: Args, kwargs: Kwargs) -> tuple[ledger.Entry, Prepared] | None:
        """The call, if a step returned its state, and this one has run on a state of that form."""
        states, args, kwargs = self.arguments.split(args, kwargs)
        if self._has_statics or self._has_ties:
            states, args, kwargs = self._box(states, args, kwargs)
        leaves, tree = self._programs.flatten(states)
        entry = ledger.find(leaves)
        if entry is None:
            return None
        program = self._programs.get(entry.signature, tree)
        if program is None:
            return None
        others = self._others(args, kwargs)
        try:
            if others and program.signature.shares(leaves, others):
                return None
        except RuntimeError:
            if not any(map(is_deleted, leaves)):
                raise
            return None
        return entry, (program, leaves, args, kwargs)

    def _needs_inspection(self, call: Prepared) -> bool:
        """Whether a recognised call failed unrun, for a deleted array or a new static leaf."""
        _, leaves, args, kwargs = call
        if leaves[0].is_deleted():  # it was alive, so the program has run
            return False
        if any(map(is_deleted, (*leaves, *self._others(args, kwargs)))):
            return True
        return not self._has_statics and self._finds_statics((), args, kwargs)

    def _run_prepared(self, states: Args, call: Prepared) -> Outcome:
        program, leaves, args, kwargs = call
        leaves = unshared(leaves, live_arrays(self._others(args, kwargs)))
        # Placing a leaf can wrap its buffer in a new array, so the ledger needs the caller's own.
        given, _ = flatten(self._box_states(states))
        return donation.donate(self.name, given, (program, leaves, args, kwargs))

    def _run_nested(self, states: Args, args: Args, kwargs: Kwargs) -> Outcome:
        states, args, kwargs = self._inspect(states, args, kwargs)
        flat = self._nested(*self.arguments.join(states, args), **kwargs)
        if is_eager():  # it may have returned an argument as state, which a later call would donate
            kept, gained, rest = flat
            flat = jax.tree.map(fresh, kept), jax.tree.map(fresh, gained), rest
        return body.unflatten(jax.tree.structure(states), flat)

    @functools.cached_property
    def _nested(self) -> Callable[..., Flat]:
        run, shardings = self._body, self.shardings
        options = {k: v for k, v in self.options.items() if not k.startswith("donate_")}
        options["out_shardings"] = shardings.flat_outputs(None)

        @body.looks_like(self.fun)
        def step(*args: object, **kwargs: object) -> Flat:
            return shardings.check(run(*args, **kwargs))

        return jax.jit(step, **options)

    def _trace_flat(
        self, states: Args, args: Args, kwargs: Kwargs
    ) -> tuple[Prepared, jax.stages.Traced]:
        call = self._prepare(states, args, kwargs)
        program, leaves, args, kwargs = call
        return call, program.flat.trace(*program.arguments(leaves, args), **kwargs)

    def _trace_structured(
        self, states: Args, args: Args, kwargs: Kwargs
    ) -> tuple[Prepared, jax.stages.Traced]:
        # `jax.export` may want other devices, and can't differentiate a program tied to one.
        program, leaves, args, kwargs = self._prepare(states, args, kwargs, commit=False)
        args = self.arguments.join(program.tree.unflatten(leaves), args)
        return (program, leaves, args, kwargs), program.structured.trace(*args, **kwargs)

    def _others(self, args: Args, kwargs: Kwargs) -> list[object]:
        """The leaves outside the state that must outlive a call."""
        others: list[object] = []
        if len(args) > 1:  # a lone argument is the state's place
            others, _ = flatten(args)
        if kwargs:
            others += flatten(kwargs)[0]
        if self._captured:
            others += [ref() for ref in self._captured.values()]
        return others

    def _box(self, states: Args, args: Args, kwargs: Kwargs) -> tuple[Args, Args, Kwargs]:
        """The parts of a call, with any kind of box that earlier calls have needed."""
        if self._has_statics:
            args, kwargs = self.arguments.map_traced(boxes.box_statics, args, kwargs)
        return self._box_states(states), args, kwargs

    def _box_states(self, states: Args) -> Args:
        if self._has_ties:
            states = boxes.box_ties(states)
        if self._has_statics:
            states = tuple(map(boxes.box_statics, states, self.arguments.names))
        return states

    def _finds_statics(self, states: Args, args: Args, kwargs: Kwargs) -> bool:
        boxed_states = list(map(boxes.box_statics, states, self.arguments.names))
        boxed_others = self.arguments.map_traced(boxes.box_statics, args, kwargs)
        return boxes.has_boxes([boxed_states, boxed_others])

    def _inspect(self, states: Args, args: Args, kwargs: Kwargs) -> tuple[Args, Args, Kwargs]:
        """Refuses what no program could serve, and returns the call boxed and strongly typed."""
        names = self.arguments.names
        named_states = dict(zip(names, states, strict=True))
        others = by_name(args, kwargs)
        for name, tree in (named_states | others).items():
            ledger.refuse_stale(self.name, name, tree)
        if all(map(boxes.is_lone_static, states)):
            raise self._not_a_pytree(states[0])
        for name, state in named_states.items():
            writes.refuse_shared(self.name, writes.variable_names(state, name), others)

        def strong(path: KeyPath, leaf: PyTree) -> object:
            if isinstance(leaf, boxes.Static):
                if path not in self._changing_numbers:
                    return leaf
                leaf = leaf.value
            return preparation.strong_leaf(names[path[0].idx], path[1:], leaf)

        self._has_ties |= boxes.has_ties(states)
        self._has_statics |= self._finds_statics(states, args, kwargs)
        states, args, kwargs = self._box(states, args, kwargs)
        return jax.tree.map_with_path(strong, states, is_leaf=boxes.is_box), args, kwargs

    def _not_a_pytree(self, state: object) -> TypeError:
        kind = type(state).__name__
        if kind == "Store":
            fix = "Call store.run(step, *args)."
        else:
            fix = "Register a class of your own with jax.tree_util.register_dataclass."
        return TypeError(
            f"Step {self.name} got a {kind} as its state, which must be a pytree of arrays. {fix}"
        )

    def _prepare(self, states: Args, args: Args, kwargs: Kwargs, commit: bool = True) -> Prepared:
        states, args, kwargs = self._inspect(states, args, kwargs)
        leaves, tree = flatten(states)
        hints = self.options, args, kwargs, self._default_sharding
        leaves, signature = preparation.placed(leaves, self.shardings.asked(states), hints, commit)
        program = self._programs.get(signature, tree)
        if program is None:
            program = Program(self.fun, self._trace, self.shardings, tree, signature)
            self._programs.add(program)
        return (program, leaves, args, kwargs)

    def _trace(self, *args: object, **kwargs: object) -> Flat:
        """The body of every program."""
        if _compiled_only.get() is self:
            raise _NeedsTrace
        found = list(embedded(self._body.jaxpr(args, kwargs)))
        sharding = self._default_sharding or preparation.default_sharding(found)
        arrays = [*found, *closures.referenced(self.fun)]
        captured = {id(x): weakref.ref(x) for x in arrays if _is_concrete(x)}
        known = {key: ref for key, ref in self._captured.items() if ref() is not None}
        if sharding != self._default_sharding or not captured.keys() <= known.keys():
            self._default_sharding = sharding
            self._captured = known | captured
            raise _Retry
        kept, gained, rest = self._body(*args, **kwargs)
        # A leaf that is only overwritten would be pruned, and so not donated. `keep_unused=True`
        # would prevent that too, but from jax 0.11 it keeps closed-over arrays alive for good.
        inputs = [x for x in flatten((args, kwargs))[0] if isinstance(x, Array)]
        return [depends_on(x, inputs) for x in kept[:1]] + kept[1:], gained, rest


def _is_concrete(x: object) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer)

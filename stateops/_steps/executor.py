"""Running a step: preparing its state, donating it, and keeping a program for each form of it."""

import contextvars
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import KeyPath

from stateops._core import boxes, compat
from stateops._core.ownership import fresh, live_arrays, unshared
from stateops._core.primitives import depends_on
from stateops._core.tracing import embedded, is_eager
from stateops._core.types import PyTree
from stateops._display.summary import byte_size
from stateops._steps import closures, ledger, preparation, tracing
from stateops._steps.arguments import OMITTED, Args, Arguments, Kwargs, name_of
from stateops._steps.interrupts import interruptible
from stateops._steps.pairing import Place
from stateops._steps.preparation import Signature
from stateops._steps.programs import Program, Shardings
from stateops._steps.structure import NumberChanged

flatten = jax.tree_util.default_registry.flatten  # `jax.tree.flatten`, less two Python calls

_REGISTER = "Register a class of your own with jax.tree_util.register_dataclass."

# The next state arguments, the result with `None` in their places, and those places.
Outcome = tuple[tuple[PyTree, ...], PyTree, tuple[Place, ...]]


def blocking_setting() -> str | None:
    """The JAX setting that is switching donation off, if any."""
    # To find a NaN, JAX runs the step again, so it needs the state alive.
    for name in ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs"):
        if getattr(jax.config, name):
            return name
    return None


class NeedsCompile(Exception):
    """`Executor.run_compiled` would have had to compile, and has consumed nothing."""


class _Retry(Exception):
    """A trace found arrays or a mesh inside the step, which change how the state is prepared."""


class Prepared(NamedTuple):
    """A call whose state is strongly typed, placed and flattened, and whose arguments are boxed."""

    program: Program
    leaves: list[Any]
    args: Args
    kwargs: Kwargs


# The executor that mustn't trace, during `run_compiled`.
_compiled_only: contextvars.ContextVar[Any] = contextvars.ContextVar("compiled_only", default=None)


class Executor:
    """Runs a step function with its state donated. `stateops.jit` documents the arguments."""

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Sequence[int],
        places: tuple[Place, ...] | None,
        options: dict[str, Any],
    ) -> None:
        self.fun, self.name, self.places, self.options = fun, name_of(fun), places, options
        self.arguments = Arguments(fun, argnums, options)
        self.shardings = Shardings(self.name, self.arguments, places, options)
        static = {k: v for k, v in options.items() if k in ("static_argnums", "static_argnames")}
        # Every program calls this one trace of `fun`. Inlining it would lose its source lines.
        self._checked = jax.jit(tracing.checked(fun, self.arguments, places), **static)
        self._programs: dict[Signature, list[Program]] = {}
        # What calls and traces have found out about the step.
        self._has_statics = self._has_ties = False
        self._changing_numbers: set[KeyPath] = set()
        self._captured: dict[int, weakref.ref[Array]] = {}
        self._default_sharding: Any = None
        self._compiling = False

    def run(self, args: Args, kwargs: Kwargs) -> Outcome:
        """Runs the step on `args`, and consumes the state among them."""
        states, args, kwargs = self.arguments.split(args, kwargs)
        if blocking_setting() or not is_eager():
            return self._retrying(self._run_nested, states, args, kwargs)
        return self._run_again(states, args, kwargs) or self._retrying(
            self._run_first, states, args, kwargs
        )

    def run_compiled(self, args: Args, kwargs: Kwargs) -> Outcome:
        """As `run`, but raises `NeedsCompile` if the step hasn't been traced for these types."""
        if self._compiling:
            raise NeedsCompile
        token = _compiled_only.set(self)
        try:
            return self.run(args, kwargs)
        finally:
            _compiled_only.reset(token)

    def compile(self, args: Args, kwargs: Kwargs) -> None:
        """Compiles what `run` would run. It consumes nothing, and Ctrl-C ends it at once."""

        def lower(*call: Any) -> jax.stages.Lowered:
            program, leaves, args, kwargs = self._prepare(*call)
            return program.flat.lower(*program.arguments(leaves, args), **kwargs)

        self._compiling = True  # once it is traced, a call wouldn't notice a missing compile
        # An interrupt just as JAX leaves its trace would otherwise leave this thread inside it.
        with jax.core.eval_context():
            interruptible(self._retrying(lower, *self.arguments.split(args, kwargs)).compile)
        self._compiling = False

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Prepared, jax.stages.Traced]:
        """Traces the program that `run` would run, with each state in its own structure."""

        def trace(states: Args, args: Args, kwargs: Kwargs) -> tuple[Prepared, jax.stages.Traced]:
            # `jax.export` may want other devices, and can't differentiate a program tied to one.
            prepared = program, leaves, args, kwargs = self._prepare(states, args, kwargs, False)
            args = self.arguments.join(program.tree.unflatten(leaves), args)
            return prepared._replace(args=args), program.structured.trace(*args, **kwargs)

        return self._retrying(trace, *self.arguments.split(args, kwargs))

    def box(self, states: Args, args: Args, kwargs: Kwargs) -> tuple[Args, Args, Kwargs]:
        """The parts of a call, with any kind of box that earlier calls have needed."""
        if self._has_ties:
            states = boxes.box_ties(states)
        if not self._has_statics:
            return states, args, kwargs
        return boxes.box_statics(states), *self.arguments.map_traced(
            boxes.box_statics, args, kwargs
        )

    def box_compiled(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The boxed arguments of an ahead-of-time program, which takes no static arguments."""
        states, args, kwargs = self.arguments.split(self.arguments.pad_static(args), kwargs)
        states, args, kwargs = self.box(states, args, kwargs)
        return tuple(x for x in self.arguments.join(states, args) if x is not OMITTED), kwargs

    def _retrying(self, attempt: Callable[..., Any], *call: Any) -> Any:
        """Repeats `attempt` until its trace finds out nothing new about the step."""
        while True:
            try:
                return attempt(*call)
            except _Retry:
                continue
            except NumberChanged as changed:
                self._changing_numbers.add(changed.args[0])

    def _run_again(self, states: Args, args: Args, kwargs: Kwargs) -> Outcome | None:
        """The fast path, for a state that a step returned, in a form that this one has run on."""
        if self._has_statics or self._has_ties:
            states, args, kwargs = self.box(states, args, kwargs)
        leaves, tree = flatten(states)
        entry = ledger.find(leaves)
        if (
            not entry
            or not entry.signature
            or not (program := self._program(entry.signature, tree))
        ):
            return None
        try:
            others = self._others(args, kwargs)
            if not others or not program.signature.shares(leaves, others):
                return self._donate(entry, Prepared(program, leaves, args, kwargs))
        except (_Retry, NumberChanged):
            pass
        except (RuntimeError, TypeError, ValueError) as error:
            # The slow path names a deleted array, and boxes a new static leaf among the arguments.
            statics = not self._has_statics and self._finds_statics(args, kwargs)
            if entry.consumer or not (statics or "deleted" in str(error)):
                raise
        return None

    def _run_first(self, states: Args, args: Args, kwargs: Kwargs) -> Outcome:
        prepared = self._prepare(states, args, kwargs)
        leaves = unshared(prepared.leaves, live_arrays(self._others(args, kwargs)))
        # Placing a leaf can wrap its buffer in a new array, so record the caller's own.
        entry = ledger.record([leaf for leaf in flatten(states)[0] if isinstance(leaf, Array)])
        return self._donate(entry, prepared._replace(leaves=leaves), owned=False)

    def _donate(self, entry: ledger.Entry, call: Prepared, owned: bool = True) -> Outcome:
        program, leaves, args, kwargs = call
        # A new state may sit in NumPy's memory, and is then copied once, which is no fault.
        watched = program.signature.viewable if owned else ()
        before = [leaves[i].unsafe_buffer_pointer() for i in watched]
        try:
            flat = program.flat(*program.arguments(leaves, args), **kwargs)
        except BaseException as error:
            compat.reset_dispatch(program.flat)
            if "deleted" not in str(error) and any(leaf.is_deleted() for leaf in leaves):
                ledger.consume(entry, f"{self.name}, which then failed,")
            raise
        ledger.consume(entry, self.name)
        if flat[1][0].tree is None:
            ledger.record(flat[0], program.signature)
        for i, address in zip(watched, before, strict=True):
            if flat[0][i].unsafe_buffer_pointer() != address:
                self._warn_of_copy(program.names[i], flat[0][i])
        return tracing.unflatten(program.tree, flat)

    def _warn_of_copy(self, name: str, leaf: Array) -> None:
        message = (
            f"Step {self.name} copied {name} ({byte_size(leaf.nbytes)}), because a NumPy view of "
            "it is still alive. Read values with np.array(x), which copies, or index them first."
        )
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        except RuntimeWarning:
            # The old state is gone by now, so raising would lose the new one.
            warnings.showwarning(message, RuntimeWarning, self.name, 0)

    def _run_nested(self, states: Args, args: Args, kwargs: Kwargs) -> Outcome:
        """Makes the same checks, but donates nothing."""
        states, args, kwargs = self._inspect(states, args, kwargs)
        flat = self._nested(*self.arguments.join(states, args), **kwargs)
        if is_eager():  # it may have returned an argument as state, which a later call would donate
            flat = *jax.tree.map(fresh, flat[:2]), flat[2]
        return tracing.unflatten(jax.tree.structure(states), flat)

    @functools.cached_property
    def _nested(self) -> Callable[..., tracing.Flat]:
        checked, shardings = self._checked, self.shardings
        options = {k: v for k, v in self.options.items() if not k.startswith("donate_")}
        options["out_shardings"] = shardings.flat_outputs(None)

        @tracing.looks_like(self.fun)
        def step(*args: Any, **kwargs: Any) -> tracing.Flat:
            return shardings.check(checked(*args, **kwargs))

        return jax.jit(step, **options)

    def _others(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """The leaves outside the state that must outlive a call."""
        others = flatten((args, kwargs))[0] if len(args) > 1 or kwargs else []
        return others + [ref() for ref in self._captured.values()] if self._captured else others

    def _finds_statics(self, args: Args, kwargs: Kwargs) -> bool:
        return boxes.has_boxes(self.arguments.map_traced(boxes.box_statics, args, kwargs))

    def _inspect(self, states: Args, args: Args, kwargs: Kwargs) -> tuple[Args, Args, Kwargs]:
        """Refuses what no program could serve, and returns the call boxed and strongly typed."""
        names = self.arguments.names
        for name, tree in (*zip(names, states, strict=True), ("args", args), ("kwargs", kwargs)):
            ledger.refuse_stale(self.name, name, tree)
        if all(map(boxes.is_lone_static, states)):
            kind = type(states[0]).__name__
            raise TypeError(
                f"Step {self.name} got a {kind} as its state, which must be a pytree of arrays. "
                + ("Call store.run(step, *args)." if kind == "Store" else _REGISTER)
            )

        def strong(path: KeyPath, leaf: Any) -> Any:
            if boxes.is_box(leaf) and path not in self._changing_numbers:
                return leaf
            leaf = leaf.value if boxes.is_box(leaf) else leaf
            return preparation.strong_leaf(names[path[0].idx], path[1:], leaf)

        self._has_ties |= boxes.has_ties(states)
        self._has_statics |= self._finds_statics(args, kwargs)
        self._has_statics |= boxes.has_boxes(boxes.box_statics(states))
        states, args, kwargs = self.box(states, args, kwargs)
        return jax.tree.map_with_path(strong, states, is_leaf=boxes.is_box), args, kwargs

    def _prepare(self, states: Args, args: Args, kwargs: Kwargs, commit: bool = True) -> Prepared:
        states, args, kwargs = self._inspect(states, args, kwargs)
        leaves, tree = flatten(states)
        hints = self.options, args, kwargs, self._default_sharding
        leaves, signature = preparation.placed(leaves, self.shardings.asked(states), hints, commit)
        if not (program := self._program(signature, tree)):
            program = Program(self.fun, self._trace, self.shardings, tree, signature)
            self._programs.setdefault(signature, []).append(program)
        return Prepared(program, leaves, args, kwargs)

    def _program(self, signature: Signature, tree: Any) -> Program | None:
        for program in self._programs.get(signature, ()):
            if program.tree == tree:
                return program
        return None

    def _trace(self, *args: Any, **kwargs: Any) -> tracing.Flat:
        """The body of every program."""
        if _compiled_only.get() is self:
            raise NeedsCompile
        found = list(embedded(self._checked.trace(*args, **kwargs).jaxpr))
        sharding = self._default_sharding or preparation.default_sharding(found)
        arrays = [*found, *closures.referenced(self.fun)]
        captured = {id(x): weakref.ref(x) for x in arrays if _is_concrete(x)}
        known = {key: ref for key, ref in self._captured.items() if ref() is not None}
        if sharding != self._default_sharding or not captured.keys() <= known.keys():
            self._default_sharding, self._captured = sharding, known | captured
            raise _Retry
        kept, gained, rest = self._checked(*args, **kwargs)
        # A leaf that is only overwritten would be pruned, and so not donated. `keep_unused=True`
        # would prevent that too, but from jax 0.11 it keeps closed-over arrays alive for good.
        inputs = [x for x in flatten((args, kwargs))[0] if isinstance(x, Array)]
        return [depends_on(x, inputs) for x in kept[:1]] + kept[1:], gained, rest


def _is_concrete(x: object) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer)

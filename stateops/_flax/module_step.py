"""A step whose state is live NNX modules."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

from stateops._core.placement import placement_of
from stateops._core.tracing import is_eager
from stateops._core.types import PyTree, Tree
from stateops._flax.graph import Graph, Values
from stateops._flax.import_nnx import nnx
from stateops._steps.account import writes
from stateops._steps.arguments import Args, JitOptions, Kwargs, StepFunction, name_of
from stateops._steps.body import Outcome
from stateops._steps.executor import Executor
from stateops._steps.interrupts import reraise_signal_errors, uninterrupted
from stateops._steps.jit import Stepping, Transform
from stateops._steps.preparation import default_sharding
from stateops._steps.protocol import Call, run_atomically, run_objects_cached

_CONSTANTS = "_module_arrays"  # the keyword that carries arrays which aren't in Variables


class ModuleStep(Stepping):
    """A step compiled by `stateops.nnx.as_step`."""

    def __init__(self, fun: StepFunction, options: JitOptions) -> None:
        if not callable(fun) or isinstance(fun, nnx.Pytree):
            raise TypeError(
                "as_step needs a function whose first arguments are the modules, such as "
                f"`lambda model, x: model(x)`; got a {type(fun).__name__}."
            )
        functools.update_wrapper(self, fun, updated=())
        self.__name__ = name_of(fun)
        self._fun = fun
        self._options = options
        self._executors: dict[int, Executor] = {}  # by the number of modules
        # By the ids of the modules, for as long as all of them live.
        self._graphs: dict[Hashable, tuple[Graph, list[weakref.ref[nnx.Pytree]]]] = {}

    def __repr__(self) -> str:
        return f"stateops.nnx.as_step({self.__name__})"

    def __call__(self, state: Tree, /, *args: object, **kwargs: object) -> tuple[Tree, PyTree]:
        """Runs the step, and returns `state`, whose Variables have new values, and the output."""
        args = state, *args
        earlier = sys.exception()
        try:
            outcome = run_objects_cached(self, args, kwargs)
            if outcome is None:
                outcome = run_atomically(functools.partial(self.__stateops_call__, args, kwargs))
        except Exception as error:
            reraise_signal_errors(error, earlier)
            raise
        return outcome.result()

    def __stateops_call__(self, args: Args, kwargs: Kwargs, consuming: bool = False) -> Call:
        state, args = args[0], args[1:]
        graph, executor, kwargs = self._prepare(state, args, kwargs)
        if consuming:
            graph.spare_held_arrays()
        return Call(executor, (graph.read(), *args), kwargs, _Modules(state, graph))

    def _transformed(self, transform: Transform) -> StepFunction:
        return ModuleStep(transform(self._fun), self._options)

    def _prepare(self, state: PyTree, args: Args, kwargs: Kwargs) -> tuple[Graph, Executor, Kwargs]:
        modules = _modules(state)
        key = type(state), *map(id, modules)
        graph, _ = self._graphs.get(key, (None, None))
        if graph is None or not graph.is_current():
            graph = self._survey(state, key)
        writes.refuse_shared(self.__name__, graph.names, (*args, *kwargs.values()), "a later")
        if len(modules) not in self._executors:
            pure = self._pure(len(modules))
            self._executors[len(modules)] = Executor(
                pure, argnums=(0,), places=((0,),), options=self._options
            )
        if graph.constants:
            if self._options.get("in_shardings") is not None:
                raise ValueError(
                    f"in_shardings can't place state{next(iter(graph.constants))}, an array that "
                    "isn't in a Variable. Leave the option out: a step keeps the shardings that it "
                    "is given."
                )
            kwargs = kwargs | {_CONSTANTS: list(graph.constants.values())}
        return graph, self._executors[len(modules)], kwargs

    def _survey(self, state: PyTree, key: Hashable) -> Graph:
        modules = _modules(state)
        if not modules or not all(isinstance(x, nnx.Pytree) for x in modules):
            got = ", ".join(type(x).__name__ for x in modules)
            raise TypeError(
                f"The state of step {self.__name__} must be an NNX module or a tuple of them, as "
                f"in step((model, optimizer), x); got ({got}). Keep other state in Variables, "
                "inside an nnx.Dict."
            )
        graph = Graph(state)
        if is_eager():  # traced modules last for one call
            forget = functools.partial(self._graphs.pop, key)
            self._graphs[key] = graph, [weakref.ref(x, forget) for x in modules]
        return graph

    def _pure(self, count: int) -> StepFunction:
        """The function as a step on `Values`. It works on copies, so a refusal harms nothing."""
        fun = self._fun
        name = self.__name__

        def pure(values: Values, /, *args: PyTree, **kwargs: PyTree) -> tuple[Values, PyTree]:
            state = values.layout.merge(values.values, kwargs.pop(_CONSTANTS, ()))
            before = Graph(state)
            output = fun(*_modules(state), *args, **kwargs)
            after = Graph(state)
            path = before.difference(after)
            if path is not None:
                raise ValueError(
                    f"Step {name} adds, removes or changes {path}, but a step can change only "
                    "the values of Variables. Hold what changes in a Variable, and make other "
                    "changes, such as model.eval() or init_cache, between calls. Take what it "
                    "sows with nnx.capture, and return that."
                )
            return Values(values.layout, after.read().values), output

        pure.__name__ = name
        pure.__signature__ = _step_signature(fun, count, name)  # type: ignore[attr-defined]
        return pure


class _Modules(NamedTuple):
    """The `LiveObjects` of one call."""

    state: PyTree
    graph: Graph

    def run_cached(self, call: Call) -> Outcome | None:
        landing = self.graph.landing_from_c(call.args[0])
        if landing is None:
            return uninterrupted(self._run_and_write, call)
        outcome = call.executor.run_cached(call.args, call.kwargs, landing)
        return self._as_objects(outcome) if outcome else None

    def _run_and_write(self, call: Call) -> Outcome | None:
        landing = self.graph.landing_in_python(call.args[0])
        if landing is None:
            return None
        outcome = call.executor.run_cached(call.args, call.kwargs, landing)
        return self.write(outcome) if outcome else None

    def write(self, outcome: Outcome) -> Outcome:
        self.graph.write(outcome.states[0])
        return self._as_objects(outcome)

    def describer(self) -> Callable[[PyTree], PyTree]:
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_own_sharding(x))
            for x in self.graph.constants.values()
        ]

        def describe(values: Values) -> PyTree:
            # A restored array is committed, so one that had no devices must join the Variables.
            shared = default_sharding(jax.tree.leaves(values))
            constants = [x if x.sharding else x.update(sharding=shared) for x in types]
            return values.layout.merge(values.values, constants)

        return describe

    def _as_objects(self, outcome: Outcome) -> Outcome:
        # Equal to the graph's, and the very object that the step will compare that with next time.
        self.graph.layout = outcome.states[0].layout
        outcome.states = (self.state,)
        return outcome


def _own_sharding(x: object) -> jax.sharding.Sharding | None:
    placement = placement_of(x)
    return placement.sharding if placement.committed else None


def _modules(state: PyTree) -> tuple[PyTree, ...]:
    return state if isinstance(state, tuple) else (state,)


def _step_signature(fun: StepFunction, count: int, name: str) -> inspect.Signature:
    """The signature of `fun` with one parameter for its `count` modules, to resolve names by."""
    signature = inspect.signature(fun)
    try:
        modules = signature.bind_partial(*range(count)).arguments
    except TypeError:
        raise TypeError(f"The state has {count} modules, more than {name} takes.") from None
    rest = [
        p
        for p in signature.parameters.values()
        if p.name not in modules or p.kind == p.VAR_POSITIONAL
    ]
    own = (
        inspect.Parameter("_state", inspect.Parameter.POSITIONAL_ONLY),
        inspect.Parameter(_CONSTANTS, inspect.Parameter.KEYWORD_ONLY, default=()),
    )
    return inspect.Signature(sorted([*own, *rest], key=lambda p: p.kind))

"""`Store`: the one mutable thing, for notebooks and host loops."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, Literal, NoReturn, Self, TypeVar, overload

import jax
from jax import Array
from jax.tree_util import KeyPath, keystr

from stateops._core import boxes, compat
from stateops._core.arrays import require_alive
from stateops._core.indices import check_option, static_int
from stateops._core.ownership import fresh
from stateops._core.placement import Placement, place, placement_of
from stateops._core.tracing import is_eager
from stateops._core.types import PyTree
from stateops._display.summary import Displayed, Summary, gauges_in, named_leaves
from stateops._steps import pairing, preparation
from stateops._steps.arguments import Args, Kwargs, name_of
from stateops._steps.executor import Executor, Outcome
from stateops._steps.interrupts import undisguised, uninterrupted
from stateops._steps.jit import Params, Step, jit
from stateops._steps.protocol import Call, StepLike, is_step, run_atomically

State = TypeVar("State")
Output = TypeVar("Output")


class Store(Displayed, Generic[State]):
    """Owns a state, and threads it through steps so that no interrupt can lose it.

    After Ctrl-C or any other signal, an error while tracing or a bad argument, the store holds the
    whole state of a finished step. Only a step that fails while it runs loses the state;
    `snapshot_every` bounds that loss. Several threads may share a store.

    Args:
        state: Any pytree. The store works on a copy. For a step with several `state_argnums`, it is
            a tuple with an item for each.
        snapshot_every: Keep a copy of the state from at most this many steps ago, for `restore()`.
            Each copy waits for the steps before it to finish.
        snapshot_on: Whether that copy is in the memory of the `"device"` or of the `"host"`.

    Examples:
        >>> store = so.Store({"total": 0.0, "rate": 1.0})
        >>> def add(state, x):
        ...     return state | {"total": state["total"] + state["rate"] * x}, state["total"]
        >>> print(store.run(add, 2.0))
        0.0
        >>> store.update(lambda state: state | {"rate": 0.5})
        >>> print(store.evaluate(lambda state: state["total"] * state["rate"]))
        1.0
    """

    def __init__(
        self,
        state: State,
        *,
        snapshot_every: int | None = None,
        snapshot_on: Literal["device", "host"] = "device",
    ) -> None:
        self._every: int | None = None
        if snapshot_every is not None:
            self._every = static_int(snapshot_every, "snapshot_every", 1)
        check_option(snapshot_on, "snapshot_on", ("device", "host"))
        self._snapshot_on = snapshot_on
        self._lock, self._busy = threading.RLock(), False
        self._compiled = functools.lru_cache(maxsize=64)(_compile)
        self._state = _copy(state, "state")
        self._saved: tuple[PyTree, list[Placement]] | None = None
        self._until_snapshot = 0

    @property
    def state(self) -> State:
        """The current state. Its arrays are the store's own, and **the next step deletes them**.

        To keep one, take `jnp.copy` of it, or use `snapshot`. To change the state, use `update`.
        """
        return boxes.map_arrays(lambda _, leaf: leaf, self._state)

    @overload
    def run(
        self,
        step: Callable[Concatenate[State, Params], tuple[State, Output]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Output: ...
    @overload
    def run(self, step: Step[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def run(
        self,
        step: Callable[Concatenate[State, Params], Any],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Any: ...
    def run(self, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `step` on the state and `args`, keeps the next state, and returns the rest.

        The state goes in at the step's `state_argnums`. What is returned is the step's result
        without the state: `None`, the one other item, or a tuple of the others. A function that
        isn't a `stateops.jit` step is compiled as one, once for each store.
        """
        return self._advance("run", step if is_step(step) else self._as("run", step), args, kwargs)

    def update(
        self,
        fun: Callable[Concatenate[State, Params], State],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> None:
        """Replaces the state with `fun(state, *args)`, in place, as to change a learning rate.

        `fun` is compiled and checked as a step is, once for each store.
        """
        self._advance("update", self._as("update", fun), args, kwargs)
        with self._locked("update"):
            jax.block_until_ready(self._state)  # it may be reading an argument in NumPy's memory

    def evaluate(
        self,
        fun: Callable[Concatenate[State, Params], Output],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Output:
        """Returns `fun(state, *args)`, which is compiled once for each store. Nothing is consumed.

        The state isn't copied, and no later step deletes the result.
        """
        call = self._as("evaluate", fun).__stateops_call__

        def bind() -> Call:
            # With an empty state of its own, the step takes ours as an ordinary argument.
            return call(((), boxes.box_ties(self._state), *args), kwargs)

        with self._locked("evaluate"):
            return run_atomically(bind, lambda outcome: outcome[1][1])

    def snapshot(self) -> State:
        """A copy of the state, which no step of the store consumes."""
        _refuse_in_callback("snapshot")
        with self._locked("snapshot"):
            return uninterrupted(lambda: _copy(self._state, "The store's state"))

    def restore(self, snapshot: State | None = None) -> None:
        """Replaces the state with a copy of `snapshot`, or else of the last automatic snapshot.

        A leaf with no device of its own, such as a NumPy array, goes where the one it replaces is.
        """
        with self._locked("restore", needs_state=False):
            if snapshot is not None:
                state = _placed_like(_copy(snapshot, "snapshot"), self._state)
                self._state, self._until_snapshot = state, 0
            elif self._saved is None:
                raise ValueError(
                    "There is no automatic snapshot: the first is taken by the first run of a "
                    "Store(state, snapshot_every=n). Pass a state to restore instead."
                )
            else:
                saved, placements = self._saved
                at = iter(placements)
                state = boxes.map_arrays(lambda _, x: fresh(place(x, next(at))), saved)
                self._state, self._until_snapshot = state, self._every or 0

    def __copy__(self) -> Self:
        options: Any = {"snapshot_every": self._every, "snapshot_on": self._snapshot_on}
        with self._locked("copy"):
            return type(self)(self._state, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Store can't be pickled. Save store.snapshot() instead.")

    def _summary(self) -> Summary:
        if compat.in_host_callback():
            return Summary("Store", [], {"running": True})
        facts = {"snapshot_every": self._every} if self._every else {}
        return Summary("Store", named_leaves(self._state), facts, gauges_in(self._state))

    def __repr__(self) -> str:
        with self._for_display():
            return super().__repr__()

    def _repr_html_(self) -> str:
        with self._for_display():
            return super()._repr_html_()

    def _for_display(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps another thread's step from consuming the arrays, unless that step waits for us."""
        return contextlib.nullcontext() if compat.in_host_callback() else self._lock

    def _as(self, method: str, fun: Any) -> StepLike:
        """`fun` compiled for `method`. A callable object that can't be hashed goes by identity."""
        try:
            hash(fun)
        except TypeError:
            _require_callable(method, fun)
            fun = fun.__call__
        return self._compiled(method, fun)

    @contextlib.contextmanager
    def _locked(self, method: str, needs_state: bool = True) -> Iterator[None]:
        _require_eager(method)
        _refuse_in_callback(method)
        with self._lock:
            try:
                yield
            except Exception as error:
                if needs_state:
                    self._explain_loss(error)
                raise

    def _advance(self, method: str, step: StepLike, args: Args, kwargs: Kwargs) -> Any:
        # This is `_locked` without the cost of a generator, or of a look at the stack.
        _require_eager(method)
        if self._busy:
            _refuse_in_callback(method)
        with self._lock:
            busy, self._busy = self._busy, True
            try:
                if self._every and self._until_snapshot <= 0:
                    undisguised(self._save, self._every)
                return run_atomically(lambda: self._bind(step, args, kwargs), self._commit)
            except Exception as error:
                self._explain_loss(error)
                if isinstance(error, TypeError) and "positional argument" in str(error):
                    error.add_note(
                        "The store passes its state itself, as one argument. To spread a tuple "
                        "over several, compile with stateops.jit(step, state_argnums=(0, 1))."
                    )
                raise
            finally:
                self._busy = busy

    def _bind(self, step: StepLike, args: Args, kwargs: Kwargs) -> Call:
        positions, state = step.state_argnums, self._state
        if positions == (0,):
            return step.__stateops_call__((state, *args), kwargs)
        states = [state] if len(positions) == 1 else state
        if not isinstance(states, tuple | list) or len(states) != len(positions):
            raise TypeError(
                f"This step has state_argnums={positions}, so the store's state must be a tuple "
                f"of {len(positions)} items, one for each; it is a {type(state).__name__}."
            )
        joined = list(args)
        for i, item in sorted(zip(positions, states, strict=True), key=lambda pair: pair[0]):
            if i > len(joined):
                raise TypeError(f"Give the step's arguments before number {i} by position.")
            joined.insert(i, item)
        return step.__stateops_call__(tuple(joined), kwargs)

    def _commit(self, outcome: Outcome) -> Any:
        states, rest, places = outcome
        if len(states) == 1:
            self._state = states[0]
        else:
            self._state = getattr(self._state, "_make", type(self._state))(states)
        self._until_snapshot -= 1
        if places == ((0,),) and len(rest) == 2:
            return rest[1]
        return pairing.without_items(rest, places)

    def _save(self, every: int) -> None:
        # Waiting shows a failure that is still in flight, before it can replace a good snapshot.
        jax.block_until_ready(self._state)
        placements: list[Placement] = []

        def keep(_: KeyPath, x: Array) -> Array:
            placements.append(placement_of(x))
            return _to_host(x) if self._snapshot_on == "host" else fresh(x)

        copy = uninterrupted(lambda: boxes.map_arrays(keep, self._state))
        self._saved, self._until_snapshot = (jax.block_until_ready(copy), placements), every

    def _explain_loss(self, error: Exception) -> None:
        if not any(map(_is_lost, jax.tree.leaves(self._state))):
            return
        fix = "Call store.restore(state); Store(state, snapshot_every=n) would keep one for you."
        if self._saved:
            fix = "Call store.restore() to go back to the last automatic snapshot."
        error.add_note(
            "The store's state is lost: a step failed while it ran, or an array from store.state "
            f"was donated or deleted. {fix}"
        )


def _require_callable(method: str, fun: Any) -> None:
    if not callable(fun):
        raise TypeError(f"Store.{method} needs a function of the state; got {fun!r}.")


def _compile(method: str, fun: Any) -> StepLike:
    """The step with which the store's `method` runs `fun`."""
    _require_callable(method, fun)
    if compat.has_shardings(fun):
        raise TypeError(
            "A Store can't apply the shardings of a jax.jit function to its state. Compile the "
            "step with stateops.jit instead, which takes the same options."
        )
    options = compat.static_options(fun)
    if method == "run":
        return jit(fun, **options)
    if method == "update":
        return fun if is_step(fun) else Step(Executor(fun, (0,), ((),), options))

    def evaluate(nothing: tuple[()], state: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        return nothing, fun(boxes.unbox_ties(state), *args, **kwargs)

    evaluate.__name__ = name_of(fun)
    if isinstance(fun, Step):
        options = fun.__stateops_call__((), {}).executor.arguments.static_options
    if options:
        options["static_argnums"] = [i + (i >= 0) for i in options["static_argnums"]]
    return Step(Executor(evaluate, (0,), ((0,),), options))


def _require_eager(method: str) -> None:
    if not is_eager():
        raise ValueError(
            f"Store.{method} was called under a JAX transformation, whose values a store can't "
            "hold. Put the transformation inside the step, and call the store from outside."
        )


def _refuse_in_callback(method: str) -> None:
    if compat.in_host_callback():
        raise RuntimeError(
            f"Store.{method} was called from a callback, and would wait for the step that is "
            "waiting for that callback. Pass the callback the arrays that it needs."
        )


def _copy(state: PyTree, name: str) -> PyTree:
    if boxes.is_lone_static(state):
        raise TypeError(
            f"{name} must be a pytree of arrays; got a {type(state).__name__}. Load a checkpoint "
            "first, and register a class of your own with jax.tree_util.register_dataclass."
        )

    def copy(path: KeyPath, leaf: Any) -> Array:
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name}{keystr(path)} is abstract, and a Store needs real arrays.")
        require_alive(leaf, f"{name}{keystr(path)}")
        return fresh(preparation.strong_leaf(name, path, leaf))

    return jax.block_until_ready(boxes.map_arrays(copy, state))


def _placed_like(state: PyTree, old: PyTree) -> PyTree:
    before = dict(jax.tree.leaves_with_path(old))

    def leaf(path: Any, x: Array) -> Array:
        if x.committed or getattr(before.get(path), "shape", None) != x.shape:
            return x
        return place(x, placement_of(before[path]))

    return boxes.map_arrays(leaf, state)


def _to_host(x: Array) -> Array:
    """A copy of `x` in host memory, sharded as `x` is: each process keeps its own part."""
    host = place(x, Placement(x.sharding.with_memory_kind("pinned_host")))
    return fresh(host) if host.sharding == x.sharding else host


def _is_lost(leaf: object) -> bool:
    try:
        jax.block_until_ready(leaf)
    except (RuntimeError, ValueError):
        return True
    return False

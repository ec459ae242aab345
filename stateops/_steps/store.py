"""`Store`: the one mutable thing, for notebooks and host loops."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, Literal, NoReturn, Self, TypeVar, overload

import jax

from stateops._core import compat
from stateops._core.indices import check_option, static_int
from stateops._core.tracing import is_eager
from stateops._core.types import PyTree
from stateops._display.summary import Displayed, Summary, gauges_in, named_leaves
from stateops._steps import pairing, sparing, store_steps
from stateops._steps.account import boxes, nnx_objects
from stateops._steps.arguments import Args, Kwargs, StepFunction
from stateops._steps.body import Outcome
from stateops._steps.history import Version
from stateops._steps.interrupts import reraise_signal_errors, uninterrupted
from stateops._steps.jit import Params, Step
from stateops._steps.loans import Loan, new_containers
from stateops._steps.protocol import Call, StepLike, is_step, run_atomically, run_objects_cached
from stateops._steps.recover import is_lost
from stateops._steps.snapshots import Snapshot, placed_like, private_copy

State = TypeVar("State")
Output = TypeVar("Output")

_MOST_STEPS = 64  # that a store keeps compiled: a loop may pass it a new lambda every time


class Store(Displayed, Generic[State]):
    """Owns a state, and threads it through steps so that no interrupt can lose it.

    After Ctrl-C or any other signal, an error while tracing, a bad argument or an error from
    `mode="raise"`, the store holds the whole state of a finished step. Only a program that fails
    while it runs loses the state; `snapshot_every` bounds that loss. Threads may share a store.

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
        self._lock = threading.RLock()
        self._busy = False  # whether a step is under way
        self._steps = functools.lru_cache(maxsize=_MOST_STEPS)(store_steps.step_for)
        self._version = Version.of(private_copy(state, "state"), steps=0)
        self._saved: Snapshot | None = None
        self._snapshot_due = 0  # a number of steps

    @property
    def state(self) -> State:
        """The current state, to read. To change it use `update`: an edit of this raises an error.

        Looking copies nothing. An array that you still hold at the next step is copied then, so
        `best = store.state` stays valid.
        """
        _refuse_in_callback("state")
        with self._lock:
            if self._busy:  # a signal handler is asking, and a step may be about to take the arrays
                return uninterrupted(self._copy_of_state)
            self._refuse_edits()
            loan = self._current().loan or uninterrupted(self._lend)
            return loan.view

    @overload
    def run(
        self,
        step: Callable[Concatenate[State, Params], tuple[State, Output]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Output: ...
    @overload
    def run(self, step: Step[..., PyTree], /, *args: object, **kwargs: object) -> PyTree: ...
    @overload
    def run(
        self,
        step: Callable[Concatenate[State, Params], object],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> PyTree: ...
    def run(self, step: StepFunction, /, *args: object, **kwargs: object) -> PyTree:
        """Runs `step` on the state and `args`, keeps the next state, and returns the rest.

        The state goes in at the step's `state_argnums`. What is returned is the step's result
        without the state: `None`, the one other item, or a tuple of the others. A function that
        isn't a `stateops.jit` step is compiled as one, once for each store.
        """
        if is_step(step):
            return self._advance("run", step, args, kwargs)
        return self._advance("run", self._step_for("run", step), args, kwargs)

    def update(
        self,
        fun: Callable[Concatenate[State, Params], object],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> None:
        """Changes the state by `fun(state, *args)`, which returns the next one or edits this one.

        `fun` is compiled and checked as a step is, once for each store, and runs in place. But if
        the state has NNX modules, `fun` runs as plain Python, and may do anything to them, as in
        `store.update(lambda model: model.eval())`. If it raises, the state is as it was.
        """
        if not is_step(fun) and nnx_objects.has_objects(self._current().state):
            store_steps.require_callable("update", fun)
            with self._locked("update"):
                self._update_objects(fun, args, kwargs)
            return
        self._advance("update", self._step_for("update", fun), args, kwargs)
        with self._locked("update"):
            _wait_for(self._current().state)  # it may be reading an argument in NumPy's memory

    def evaluate(
        self,
        fun: Callable[Concatenate[State, Params], Output],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Output:
        """Returns `fun(state, *args)`, which is compiled once for each store. Nothing is consumed.

        The state isn't copied, and no later step deletes the result. A write to the state raises
        an error: make it with `update`.
        """
        step = self._step_for("evaluate", fun)

        def bind(consuming: bool) -> Call:
            state = boxes.box_ties(self._current().state)
            return step.__stateops_call__(((), state, *args), kwargs)

        with self._locked("evaluate"):
            _, output = run_atomically(bind).result()
            return output

    def snapshot(self) -> State:
        """A copy of the state, which is yours to change and which no step of the store consumes."""
        with self._locked("snapshot"):
            return uninterrupted(self._copy_of_state)

    def restore(self, snapshot: State | None = None) -> None:
        """Replaces the state with a copy of `snapshot`, or else of the last automatic snapshot.

        A leaf with no device of its own, such as a NumPy array, goes where the one it replaces is.
        """
        with self._locked("restore", needs_state=False):
            if snapshot is not None:
                state = placed_like(private_copy(snapshot, "snapshot"), self._current().state)
                uninterrupted(self._replace, state)
                self._snapshot_due = 0
            elif self._saved is None:
                raise ValueError(
                    "There is no automatic snapshot: the first is taken by the first run of a "
                    "Store(state, snapshot_every=n). Pass a state to restore instead."
                )
            else:
                uninterrupted(self._replace, self._saved.restored())
                self._snapshot_due = self._current().steps + (self._every or 0)

    def __copy__(self) -> Self:
        with self._locked("copy"):
            state = self._current().state
            return type(self)(state, snapshot_every=self._every, snapshot_on=self._snapshot_on)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Store can't be pickled. Save store.snapshot() instead.")

    def _summary(self) -> Summary:
        if compat.in_host_callback():
            return Summary("Store", [], {"running": True})
        facts = {"snapshot_every": self._every} if self._every else {}
        state = self._current().state
        return Summary("Store", named_leaves(state), facts, gauges_in(state))

    def __repr__(self) -> str:
        with self._for_display():
            return super().__repr__()

    def _repr_html_(self) -> str:
        with self._for_display():
            return super()._repr_html_()

    def _for_display(self) -> contextlib.AbstractContextManager[object]:
        """Keeps another thread's step from consuming the arrays, unless that step waits for us."""
        if compat.in_host_callback():
            return contextlib.nullcontext()
        return self._lock

    def _step_for(self, method: str, fun: Any) -> StepLike:
        """`fun` compiled for `method`. A callable object that can't be hashed goes by identity."""
        try:
            hash(fun)
        except TypeError:
            store_steps.require_callable(method, fun)
            fun = fun.__call__
        return self._steps(method, fun)

    def _current(self) -> Version:
        version = self._version
        if version.successors:
            version = self._version = version.latest()
        return version

    def _replace(self, state: PyTree) -> None:
        version = self._current()
        version.successors.append(Version.of(state, version.steps))
        self._current()

    def _lend(self) -> Loan:
        version = self._current()
        version.is_lent, version.loan = True, Loan(version.state)
        return version.loan

    def _copy_of_state(self) -> State:
        return private_copy(self._current().state, "The store's state")

    def _refuse_edits(self) -> None:
        """Raises, once, if what `state` last returned has been edited."""
        version = self._current()
        loan = version.loan
        if loan is None:
            return
        error = loan.edit()
        if error is not None:
            version.loan = None
            raise error

    @contextlib.contextmanager
    def _locked(self, method: str, needs_state: bool = True) -> Iterator[None]:
        _require_eager(method)
        _refuse_in_callback(method)
        with self._lock:
            earlier = sys.exception()
            try:
                if needs_state:
                    self._refuse_edits()
                yield
            except Exception as error:
                reraise_signal_errors(error, earlier)
                if needs_state:
                    self._explain_loss(error)
                raise

    def _advance(self, method: str, step: StepLike, args: Args, kwargs: Kwargs) -> object:
        # This is `_locked` without the cost of a generator, or of a look at the stack.
        if self._busy:
            _refuse_in_callback(method)
        with self._lock:
            busy, earlier = self._busy, sys.exception()
            try:
                self._busy = True
                outcome = self._run(method, step, args, kwargs)
            except Exception as error:
                reraise_signal_errors(error, earlier)
                self._explain_loss(error)
                if not store_steps.fits_signature(step, args, kwargs):
                    error.add_note(
                        "The store passes its state itself, as one argument. To spread a tuple "
                        "over several, compile with stateops.jit(step, state_argnums=(0, 1))."
                    )
                raise
            finally:
                self._busy = busy
        if outcome.failure is not None:
            raise outcome.error()
        if outcome.places == ((0,),) and len(outcome.rest) == 2:  # the usual `(state, output)`
            return outcome.rest[1]
        return pairing.without_items(outcome.rest, outcome.places)

    def _run(self, method: str, step: StepLike, args: Args, kwargs: Kwargs) -> Outcome:
        version = self._version
        if (
            version.successors
            or version.loan
            or (self._every and version.steps >= self._snapshot_due)
        ):
            _require_eager(method)
            version = self._get_ready()
        if type(step) is not Step:
            joined = store_steps.with_state(step, version.state, args)
            outcome = run_objects_cached(step, joined, kwargs)
            if outcome is not None:
                version.follow_with(outcome.states)
        elif (outputs := version.outputs) is not None:
            joined = store_steps.without_state(step, args)
            outcome = step._executor.run_on_outputs(outputs, joined, kwargs, version.landing())
        else:
            joined = store_steps.with_state(step, version.state, args)
            outcome = step._executor.run_cached(joined, kwargs, version.landing())
        if outcome is None:
            return self._run_atomically(method, step, args, kwargs)
        self._version = version.next()
        return outcome

    def _run_atomically(self, method: str, step: StepLike, args: Args, kwargs: Kwargs) -> Outcome:
        def bind(consuming: bool) -> Call:
            if consuming and self._current().is_lent:
                self._spare_held_arrays()
            joined = store_steps.with_state(step, self._current().state, args)
            return step.__stateops_call__(joined, kwargs, consuming)

        def commit(outcome: Outcome) -> None:
            self._current().follow_with(outcome.states)
            self._current()  # lets go of the old version

        _require_eager(method)
        return run_atomically(bind, commit)

    def _get_ready(self) -> Version:
        """Does what must come before the next step."""
        self._refuse_edits()
        self._current().loan = None
        if self._every and self._current().steps >= self._snapshot_due:
            self._save(self._every)
        return self._current()

    def _spare_held_arrays(self) -> None:
        state = self._current().state
        copies = sparing.copies_of_held(jax.tree.leaves(state))
        if copies:
            state = boxes.map_arrays(lambda _, x: copies.get(id(x), x), state, "state")
        self._replace(state)

    def _update_objects(self, fun: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        def take() -> tuple[Version, PyTree]:
            version = self._current()
            version.is_lent = True  # `fun` may keep the arrays, even if it raises
            # Under a signal handler, the step that it interrupted may be about to take them.
            if self._busy:
                return version, self._copy_of_state()
            return version, new_containers(version.state)

        version, old = uninterrupted(take)
        new = store_steps.updated(fun, new_containers(old), args, kwargs)
        new = private_copy(new, "state", keep=set(map(id, jax.tree.leaves(old))))
        successor = Version.of(placed_like(new, old), version.steps, is_lent=True)
        version.successors.append(successor)
        if version.successors[0] is not successor:
            raise RuntimeError(
                "The store changed while Store.update ran its function, so the update wasn't made."
            )
        self._current()

    def _save(self, every: int) -> None:
        def take() -> Snapshot:
            return Snapshot.of(self._current().state, on_host=self._snapshot_on == "host")

        # Waiting shows a failure that is still in flight, before it can replace a good snapshot.
        _wait_for(self._current().state)
        snapshot = uninterrupted(take)
        jax.block_until_ready(snapshot.state)
        self._saved, self._snapshot_due = snapshot, self._current().steps + every

    def _explain_loss(self, error: Exception) -> None:
        if not any(map(is_lost, jax.tree.leaves(self._current().state))):
            return
        if self._saved:
            fix = "Call store.restore() to go back to the last automatic snapshot."
        else:
            fix = (
                "Call store.restore(state); Store(state, snapshot_every=n) would keep one for you."
            )
        error.add_note(
            "The store's state is lost: a step failed while it ran, or an array from store.state "
            f"was donated or deleted. {fix}"
        )


def _wait_for(state: PyTree) -> None:
    """Waits for the arrays, but for any that a signal handler has consumed meanwhile."""
    for leaf in jax.tree.leaves(state):
        try:
            jax.block_until_ready(leaf)
        except RuntimeError:
            if not leaf.is_deleted():
                raise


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

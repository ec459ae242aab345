"""`Store`: the one mutable thing, for notebooks and host loops."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Concatenate, Generic, Literal

import jax
from jax import Array
from jax.tree_util import keystr

from stateops._core import compat
from stateops._core.arrays import require_alive
from stateops._core.ownership import fresh
from stateops._core.placement import Placement, place, placement_of
from stateops._core.tracing import is_eager
from stateops._display.summary import Displayed, Summary, gauges_in, named_leaves
from stateops._steps import preparation, structure
from stateops._steps.interrupts import undisguised, uninterrupted
from stateops._steps.jit import Args, NeedsCompile, Output, State, Step, call_compiled, prepare


class Store(Displayed, Generic[State]):
    """Owns a state, and threads it through steps so that Ctrl-C can't lose it.

    After an interrupt, an error while tracing or a bad argument, the store holds the whole state of
    a finished step. Only a step that fails while it runs loses the state; `snapshot_every` bounds
    that loss. Several threads may share a store.

    Args:
        state: Any pytree of arrays and numbers. The store works on a copy.
        snapshot_every: Keep a copy of the state from at most this many steps ago, for `restore()`.
            Each copy waits for the steps before it to finish.
        snapshot_on: Whether that copy is in the memory of the `"device"` or of the `"host"`.
    """

    def __init__(
        self,
        state: State,
        *,
        snapshot_every: int | None = None,
        snapshot_on: Literal["device", "host"] = "device",
    ) -> None:
        if snapshot_every is not None and type(snapshot_every) is not int:
            raise TypeError(f"snapshot_every must be an int or None; got {snapshot_every!r}.")
        if snapshot_every is not None and snapshot_every < 1:
            raise ValueError(f"snapshot_every must be 1 or more; got {snapshot_every}.")
        if snapshot_on not in ("device", "host"):
            raise ValueError(f'snapshot_on must be "device" or "host"; got {snapshot_on!r}.')
        self._every, self._on_host = snapshot_every, snapshot_on == "host"
        self._lock = threading.RLock()
        self._as_step = functools.lru_cache(maxsize=64)(_as_step)
        self._state = _copy(state, "state")
        self._saved: tuple[Any, list[Placement]] | None = None
        self._until_snapshot = 0

    @property
    def state(self) -> State:
        """The current state. Its arrays are the store's own, and **the next `run` deletes them**.

        To keep one, take `jnp.copy` of it, or use `snapshot`. To change the state, use `restore`.
        """
        return jax.tree.map(lambda leaf: leaf, self._state)

    def run(
        self,
        step: Callable[Concatenate[State, Args], tuple[State, Output]],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Output:
        """Runs `step(state, *args, **kwargs)`, keeps the next state and returns the output.

        A function that isn't a `stateops.jit` step is compiled as one, once for each store.
        """
        _require_eager("run")
        compiled: Any = step
        if not isinstance(step, Step):
            by_identity = callable(step) and type(step).__hash__ is None
            compiled = self._as_step(compiled.__call__ if by_identity else step)
        with self._lock:
            try:
                if self._every and self._until_snapshot <= 0:
                    undisguised(self._save, self._every)
                try:
                    return uninterrupted(self._advance, call_compiled, compiled, args, kwargs)
                except NeedsCompile:
                    pass
                undisguised(prepare, compiled, self._state, args, kwargs)
                return uninterrupted(self._advance, Step._call, compiled, args, kwargs)
            except Exception as error:
                if any(map(_is_lost, jax.tree.leaves(self._state))):
                    error.add_note(self._remedy())
                raise

    def snapshot(self) -> State:
        """A copy of the state, which no step of the store consumes."""
        _require_eager("snapshot")
        with self._lock:
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(self._state)):
                raise RuntimeError(self._remedy())
            return jax.tree.map(fresh, self._state)

    def restore(self, snapshot: State | None = None) -> None:
        """Replaces the state with a copy of `snapshot`, or else of the last automatic snapshot.

        A leaf with no device of its own, such as a NumPy array, goes where the one it replaces is.
        """
        _require_eager("restore")
        with self._lock:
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
                tree: Any
                leaves, tree = jax.tree.flatten(saved)
                state = tree.unflatten(map(fresh, map(place, leaves, placements)))
                self._state, self._until_snapshot = state, self._every or 0

    def __repr__(self) -> str:
        with self._lock:  # or another thread's step could consume the arrays meanwhile
            return super().__repr__()

    def _repr_html_(self) -> str:
        with self._lock:
            return super()._repr_html_()

    def _summary(self) -> Summary:
        facts = {"snapshot_every": self._every} if self._every else {}
        return Summary("Store", named_leaves(self._state), facts, gauges_in(self._state))

    def _advance(self, call: Callable[..., Any], step: Any, args: Any, kwargs: Any) -> Any:
        self._state, output = call(step, self._state, args, kwargs)
        self._until_snapshot -= 1
        return output

    def _save(self, every: int) -> None:
        # Waiting shows a failure that is still in flight, before it can replace a good snapshot.
        jax.block_until_ready(self._state)
        copy = jax.tree.map(_to_host if self._on_host else fresh, self._state)
        placements = [placement_of(leaf) for leaf in jax.tree.leaves(self._state)]
        self._saved = jax.block_until_ready(copy), placements
        self._until_snapshot = every

    def _remedy(self) -> str:
        fix = "Call store.restore(state); Store(state, snapshot_every=n) would keep one for you."
        if self._saved:
            fix = "Call store.restore() to go back to the last automatic snapshot."
        return (
            "The store's state is lost: a step failed while it ran, or an array from store.state "
            f"was donated or deleted. {fix}"
        )


def _as_step(fun: Any) -> Step[Any, ..., Any]:
    if compat.has_shardings(fun):
        raise TypeError(
            "A Store can't apply the shardings of a jax.jit function to its state. Compile the "
            "step with stateops.jit instead, which takes the same options."
        )
    is_nnx = hasattr(fun, "_unadapted")
    return Step(fun, fun._options if is_nnx else compat.static_options(fun))


def _require_eager(method: str) -> None:
    if not is_eager():
        raise ValueError(
            f"Store.{method} was called under a JAX transformation, whose values a store can't "
            "hold. Put the transformation inside the step, and call the store from outside."
        )


def _copy(state: Any, name: str) -> Any:
    structure.refuse_ties(state, f"the {name} of a Store")
    for path, leaf in jax.tree.leaves_with_path(state):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name}{keystr(path)} is abstract, and a Store needs real arrays.")
        require_alive(leaf, f"{name}{keystr(path)}")
    return jax.tree.map(fresh, preparation.strong(state, name))


def _placed_like(state: Any, old: Any) -> Any:
    before = dict(jax.tree.leaves_with_path(old))

    def leaf(path: Any, x: Array) -> Array:
        if x.committed or path not in before or before[path].shape != x.shape:
            return x
        return place(x, placement_of(before[path]))

    return jax.tree.map_with_path(leaf, state)


def _to_host(x: Array) -> Array:
    """A copy of `x` in host memory, sharded as `x` is: each process keeps its own part."""
    host = place(x, Placement(x.sharding.with_memory_kind("pinned_host")))
    return fresh(host) if host.sharding == x.sharding else host


def _is_lost(leaf: Array) -> bool:
    try:
        leaf.block_until_ready()
    except (RuntimeError, ValueError):
        return True
    return False

"""The `jax.jit` functions that run a step, for one structure and placement of its state."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from stateops._core import checks, compat
from stateops._core.placement import Placement
from stateops._core.trees import is_leaf
from stateops._core.types import PyTree
from stateops._steps import body, packed, pairing, preparation
from stateops._steps.arguments import Args, Arguments
from stateops._steps.pairing import Place
from stateops._steps.preparation import Signature

flatten = jax.tree_util.default_registry.flatten  # `jax.tree.flatten`, less two Python calls

_CHEAP_TO_FETCH_BYTES = 64 << 20


class Shardings:
    """The `in_shardings` and `out_shardings` of a step, split between its state and the rest.

    The state must be placed before the step is traced. So without `state_outnums`, a tuple of
    `out_shardings` is taken to start with those of the state, and the trace confirms that.
    """

    def __init__(
        self,
        step: str,
        arguments: Arguments,
        places: tuple[Place, ...] | None,
        options: dict[str, Any],
    ) -> None:
        self._step, self.arguments = step, arguments
        self._inputs, others = arguments.split_in_shardings(options.get("in_shardings"))
        self.options: dict[str, Any] = options | arguments.donated
        if others is not None:
            self.options["in_shardings"] = others
        outputs, count = options.get("out_shardings"), len(arguments.state)
        self._places: Sequence[Place] | None = None
        self._outputs, self._rest = [outputs] * count, outputs
        if type(outputs) in (list, tuple):
            self._places, self._rest = places or [(i,) for i in range(count)], tuple(outputs)  # type: ignore[arg-type]
            try:
                self._outputs = [pairing.item_at(outputs, place) for place in self._places]
            except IndexError:
                raise ValueError(
                    f"out_shardings has {len(self._rest)} items, too few to reach the state. Give "
                    "one for each item that the step returns."
                ) from None
            self._rest = pairing.with_items(self._rest, self._places, [None] * count)
        elif not is_leaf(outputs):
            self._rest = None  # a container that isn't a tuple is a state, returned alone

    def asked(self, states: Sequence[PyTree]) -> list[Placement | None]:
        """Where the options want each leaf of `states`."""
        parts = zip(self.arguments.names, states, self._inputs, self._outputs, strict=True)
        return [
            placement
            for name, state, inputs, outputs in parts
            for placement in preparation.asked_placements(
                name, state, in_shardings=inputs, out_shardings=outputs
            )
        ]

    def flat_outputs(self, leaves: list[Any] | None) -> tuple[Any, ...]:
        """The `out_shardings` of a function that returns `body.Flat`."""
        return leaves, None, self._rest

    def packed_outputs(self, leaves: list[Any]) -> tuple[tuple[Any, ...], PyTreeDef]:
        """The `out_shardings` of a function that returns `Packed`, and the groups of `pack`."""
        rest, groups = jax.tree.flatten(self._rest, is_leaf=lambda x: x is None)
        return (leaves, None, rest), groups

    def outputs(self, states: Sequence[PyTree], places: Sequence[Place], rest: PyTree) -> PyTree:
        """The `out_shardings` of a function that returns what the step does, such as `rest`."""
        given = self._rest

        def spread(part: PyTree, place: Place) -> PyTree:
            if place in places:
                return states[places.index(place)]
            if any(pairing.overlap(place, inner) for inner in places):
                items = [spread(item, (*place, i)) for i, item in enumerate(part)]
                return part._make(items) if hasattr(part, "_make") else tuple(items)
            return given if self._places is None else pairing.item_at(given, place)

        return spread(rest, ())

    def check(self, flat: body.Flat) -> body.Flat:
        """Returns `flat`, once its state is known to be where `out_shardings` was taken to say."""
        if self._places is not None and tuple(self._places) != flat[1][0].places:
            raise ValueError(
                f"Step {self._step} doesn't return its state first in a tuple, so out_shardings "
                "can't be matched with it. Give state_outnums, or place the state with "
                "in_shardings: it keeps its placement."
            )
        return flat


class Program:
    """A step for states of one structure, `tree`, and one `signature`.

    Attributes:
        failures: What the checks with `mode="raise"` in `flat` have found, if it has any.
        later_firsts: The position of the first leaf of each state argument after the first.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        trace: Callable[..., body.Flat],
        shardings: Shardings,
        tree: PyTreeDef,
        signature: Signature,
    ) -> None:
        self._fun, self._trace, self._shardings = fun, trace, shardings
        self.tree, self.signature = tree, signature
        self.failures, self._lock = checks.HostFailures(), threading.RLock()
        self._pins = [placement.pin for placement in signature.placements]
        starts = itertools.accumulate(state.num_leaves for state in tree.children())
        self.later_firsts = [i for i in starts if i < tree.num_leaves]
        self._first = shardings.arguments.state[0]

    def arguments(self, leaves: list[Array], args: Args) -> list[object]:
        """The positional arguments of `flat`."""
        if self.signature.keys:
            leaves = packed.without_keys(leaves, self.signature.keys)
        joined = list(args)
        joined[self._first] = leaves
        return joined

    @functools.cached_property
    def names(self) -> list[str]:
        """What messages call each leaf."""
        states = self.tree.unflatten(range(self.tree.num_leaves))
        names = self._shardings.arguments.names
        return [names[p[0].idx] + keystr(p[1:]) for p, _ in jax.tree.leaves_with_path(states)]

    @functools.cached_property
    def flat(self) -> Any:
        """What a call runs. It takes the state as one list, and returns `Packed`."""
        trace, shardings, tree, first = self._trace, self._shardings, self.tree, self._first
        signature = self.signature
        pins = [placement.pin for placement in signature.data_placements]
        out_shardings, groups = shardings.packed_outputs(pins)

        def step(*args: Any, **kwargs: Any) -> packed.Packed:
            states = tree.unflatten(packed.with_keys(args[first], signature.keys))
            flat = trace(*shardings.arguments.join(states, args), **kwargs)
            return packed.pack(shardings.check(flat), tree, signature, groups)

        return self._jit(step, out_shardings)

    @functools.cached_property
    def flat_if_cached(self) -> Callable[..., packed.Packed | None]:
        """`flat` for a call that runs no Python once it has donated. Any other gives `None`."""
        return compat.cached_only(self.flat)

    @contextlib.contextmanager
    def collecting_failures(self) -> Iterator[None]:
        """Has `flat`, if it is lowered inside, report to `failures` in place of raising."""
        token = checks.collecting.set(self.failures)
        try:
            yield
        finally:
            checks.collecting.reset(token)

    def run(self, args: list[object], kwargs: dict[str, Any]) -> tuple[packed.Packed, str | None]:
        """Calls `flat`. Also returns what its first check to fail found, waiting for any checks."""
        with self._lock if self.failures.possible else contextlib.nullcontext():
            self.failures.messages.clear()
            with self.collecting_failures():
                result = self.flat(*args, **kwargs)
            if self.failures.possible:
                jax.block_until_ready(result)
            return result, next(iter(self.failures.messages), None)

    @functools.cached_property
    def structured(self) -> Any:
        """The same program, which takes each state in its own structure and returns `Flat`."""
        trace, shardings = self._trace, self._shardings

        def step(*args: Any, **kwargs: Any) -> body.Flat:
            return shardings.check(trace(*args, **kwargs))

        return self._jit(step, shardings.flat_outputs(self._pins))

    def natural(self, places: Sequence[Place], rest: PyTree) -> Any:
        """A program that also returns just what the function does, for a state that can't grow."""
        trace, tree = self._trace, self.tree

        def step(*args: Any, **kwargs: Any) -> PyTree:
            return body.unflatten(tree, trace(*args, **kwargs)).result()

        return self._jit(step, self._shardings.outputs(tree.unflatten(self._pins), places, rest))

    def _jit(self, step: Callable[..., Any], out_shardings: PyTree) -> Any:
        options = self._shardings.options | {"out_shardings": out_shardings}
        return jax.jit(body.looks_like(self._fun)(step), **options)


class Programs:
    """The programs of one step."""

    def __init__(self) -> None:
        self._by_signature: dict[Signature | None, list[Program]] = {}
        self._expected: PyTreeDef | None = None

    def add(self, program: Program) -> None:
        """Adds one for a new structure or signature."""
        is_first = not self._by_signature
        self._by_signature.setdefault(program.signature, []).append(program)
        # The error for an unexpected structure prints arrays, and so fetches them.
        is_small = program.signature.nbytes <= _CHEAP_TO_FETCH_BYTES
        is_same = self._expected is not None and self._expected == program.tree
        self._expected = program.tree if is_small and (is_first or is_same) else None

    def get(self, signature: Signature | None, tree: PyTreeDef) -> Program | None:
        """The one for this form of state, if there is one yet."""
        for program in self._by_signature.get(signature, ()):
            if program.tree is tree or program.tree == tree:
                return program
        return None

    def flatten(self, states: Args) -> tuple[list[Any], PyTreeDef]:
        """`jax.tree.flatten`, but quicker while all programs are for one structure.

        Where that structure has a leaf, this may give a whole subtree, which no ledger entry has.
        """
        expected = self._expected
        if expected is not None:
            try:
                return expected.flatten_up_to(states), expected
            except (RuntimeError, ValueError):
                if jax.tree.structure(states) == expected:  # so a signal handler has raised
                    raise
        return flatten(states)

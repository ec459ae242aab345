"""The `jax.jit` functions that run a step, for one structure and placement of its state."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import Array
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef, keystr

from stateops._core import checks, compat
from stateops._core.types import PyTree
from stateops._steps import body, packed
from stateops._steps.arguments import Args, Kwargs, StepFunction
from stateops._steps.pairing import Place
from stateops._steps.shardings import Shardings
from stateops._steps.signature import Signature

flatten = jax.tree_util.default_registry.flatten  # `jax.tree.flatten`, less two Python calls

# The error for an unexpected structure prints arrays, and so fetches them.
_CHEAP_TO_FETCH_BYTES = 64 << 20


class Program:
    """A step for states of one structure, `tree`, and one `signature`.

    Attributes:
        failures: What the checks with `mode="raise"` in `flat` have found, if it has any.
        later_firsts: The position of the first leaf of each state argument after the first.
    """

    def __init__(
        self,
        fun: StepFunction,
        trace: Callable[..., body.Flat],
        shardings: Shardings,
        tree: PyTreeDef,
        signature: Signature,
    ) -> None:
        self._fun = fun
        self._trace = trace
        self._shardings = shardings
        self.tree = tree
        self.signature = signature
        self.failures = checks.HostFailures()
        self._lock = threading.RLock()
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
        paths = [path for path, _ in jax.tree.leaves_with_path(states)]
        return [names[path[0].idx] + keystr(path[1:]) for path in paths]

    @functools.cached_property
    def flat(self) -> Wrapped:
        """What a call runs. It takes the state as one list, and returns `Packed`."""
        # `step` mustn't refer to `self`: that cycle would keep the programs alive.
        trace, shardings, tree, first = self._trace, self._shardings, self.tree, self._first
        signature = self.signature
        pins = [placement.pin for placement in signature.data_placements]
        out_shardings, groups = shardings.packed_outputs(pins)

        def step(*args: PyTree, **kwargs: PyTree) -> packed.Packed:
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

    def run(self, args: list[object], kwargs: Kwargs) -> tuple[packed.Packed, str | None]:
        """Calls `flat`. Also returns what its first check to fail found, waiting for any checks."""
        with self._lock if self.failures.possible else contextlib.nullcontext():
            self.failures.messages.clear()
            with self.collecting_failures():
                result = self.flat(*args, **kwargs)
            if self.failures.possible:
                jax.block_until_ready(result)
            return result, next(iter(self.failures.messages), None)

    @functools.cached_property
    def structured(self) -> Wrapped:
        """The same program, which takes each state in its own structure and returns `Flat`."""
        trace, shardings = self._trace, self._shardings

        def step(*args: PyTree, **kwargs: PyTree) -> body.Flat:
            return shardings.check(trace(*args, **kwargs))

        return self._jit(step, shardings.flat_outputs(self._pins))

    def natural(self, places: Sequence[Place], rest: PyTree) -> Wrapped:
        """A program that also returns just what the function does, for a state that can't grow."""
        trace, tree = self._trace, self.tree

        def step(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return body.unflatten(tree, trace(*args, **kwargs)).result()

        return self._jit(step, self._shardings.outputs(tree.unflatten(self._pins), places, rest))

    def _jit(self, step: StepFunction, out_shardings: PyTree) -> Wrapped:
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
        is_small = program.signature.nbytes <= _CHEAP_TO_FETCH_BYTES
        is_same = self._expected is not None and self._expected == program.tree
        if is_small and (is_first or is_same):
            self._expected = program.tree
        else:
            self._expected = None

    def get(self, signature: Signature | None, tree: PyTreeDef) -> Program | None:
        """The one for this form of state, if there is one yet."""
        for program in self._by_signature.get(signature, ()):
            if program.tree is tree or program.tree == tree:
                return program
        return None

    def flatten(self, states: Args) -> tuple[list[PyTree], PyTreeDef]:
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

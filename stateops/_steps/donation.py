"""Handing a prepared state to its program, and keeping account of what becomes of it."""

import dataclasses
import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Iterable, Iterator

from jax import Array, config, debug_infs, debug_nans

from stateops._core import compat
from stateops._core.arrays import is_deleted
from stateops._core.tracing import is_eager
from stateops._display.summary import byte_size
from stateops._steps import ledger, packed, sparing
from stateops._steps.arguments import Args, Kwargs
from stateops._steps.body import Outcome
from stateops._steps.interrupts import drain
from stateops._steps.packed import Packed
from stateops._steps.programs import Program

_FAILED = "{}, which then failed,"


def blocking_setting() -> str | None:
    """The JAX setting that is switching donation off, if any."""
    # To find a NaN, JAX runs the step again, so it needs the state alive.
    if debug_nans.value:
        return "jax_debug_nans"
    if debug_infs.value:
        return "jax_debug_infs"
    if config.jax_disable_jit:
        return "jax_disable_jit"
    return None


def can_donate() -> bool:
    """Whether a step that is called now consumes its state."""
    return is_eager() and not blocking_setting()


# A call whose state is strongly typed, placed and flattened, and whose arguments are boxed: its
# program, the leaves of its state, and its other arguments. Every call makes one, and a class would
# take Python to build.
Prepared = tuple[Program, list[Array], Args, Kwargs]


@dataclasses.dataclass(slots=True)
class Landing:
    """What a state's owner does in C around a call, so that no signal handler comes between."""

    results: list[Packed]  # an empty list, which gets what the program returns
    then: Iterable[object]  # drained just after that
    guard: Iterable[object] = (True,)  # the call is made only if this first yields true
    # If given, it is also made only if nobody but the owner holds a leaf. The owner has one
    # reference to each, and this many more in all.
    extra_references: int | None = None


def donate_from_c(
    step: str, entry: ledger.Entry, call: Prepared, landing: Landing | None
) -> Outcome | None:
    """Runs a state that a step returned, unless that would take Python or the guard forbids it."""
    program, leaves, args, kwargs = call
    run = program.flat_if_cached
    if kwargs:
        run = functools.partial(run, **kwargs)
    addresses = _addresses(program, leaves) if program.signature.viewable else None
    results = landing.results if landing else []
    entry.consumer, entry.tree, entry.results = step, program.tree, results
    calls: Iterable[list[object]] = [program.arguments(leaves, args)]
    try:
        if landing is None:
            results.extend(filter(None, itertools.starmap(run, calls)))
        else:
            calls = itertools.compress(calls, landing.guard)
            extra = landing.extra_references
            if extra is not None:
                calls = itertools.compress(calls, _are_private(entry, call, extra))
            returned = filter(None, itertools.starmap(run, calls))
            drain(itertools.chain(map(results.append, returned), landing.then))
    except BaseException:
        if not results:
            compat.reset_dispatch(program.flat)
            entry.consumer = _FAILED.format(step)  # which matters only if it did consume it
        raise
    if not results:
        return None
    return _finish(entry, call, results[0], addresses)


def donate_outputs(
    program: Program, args: Args, kwargs: Kwargs, landing: Landing
) -> Outcome | None:
    """As `donate_from_c`, for `args` that have a program's own outputs as the state.

    Those need no account, and the outcome leaves the new ones packed.
    """
    run = program.flat_if_cached
    if kwargs:
        run = functools.partial(run, **kwargs)
    results = landing.results
    returned = filter(None, itertools.starmap(run, itertools.compress([args], landing.guard)))
    try:
        drain(itertools.chain(map(results.append, returned), landing.then))
    except BaseException:
        if not results:
            compat.reset_dispatch(program.flat)
        raise
    if not results:
        return None
    result = results[0]
    _, (label,), others = result
    rest = packed.unpack_rest(result)
    others.clear()  # the owner keeps only the state
    return Outcome((), rest, label.recipe.places)


def _are_private(entry: ledger.Entry, call: Prepared, extra: int) -> Iterator[bool]:
    """Yields whether only the owner, the ledger and this call refer to the leaves."""
    program, leaves, _, _ = call
    total = len(leaves) + extra + len(entry.small)
    keys = program.signature.keys
    if not keys:
        return sparing.have_references(leaves, total)
    # Here `leaves` is one more reference to each. So is the program's own list, and so is a key
    # to its data, which takes its place in that list.
    arrays = leaves + [compat.key_data(leaves[i]) for i, _ in keys]
    return sparing.have_references(arrays, total + 2 * len(leaves) + len(keys))


def donate(step: str, entry: ledger.Entry | list[object], call: Prepared) -> Outcome:
    """Runs any state. `entry` is its entry in the ledger, or else the caller's own leaves."""
    program, leaves, args, kwargs = call
    # A new state may sit in NumPy's memory, and is then copied once, which is no fault.
    addresses = None
    if isinstance(entry, ledger.Entry):
        addresses = _addresses(program, leaves)
    was_whole = not any(x.is_deleted() for x in leaves)
    try:
        result, failure = program.run(program.arguments(leaves, args), kwargs)
    except BaseException:
        compat.reset_dispatch(program.flat)
        if was_whole and any(x.is_deleted() for x in leaves):
            ledger.note_consumed(_consumed(entry, _FAILED.format(step), program, []))
        raise
    outcome = _finish(_consumed(entry, step, program, [result]), call, result, addresses)
    outcome.failure = failure
    return outcome


def _consumed(
    entry: ledger.Entry | list[object], step: str, program: Program, results: list[Packed]
) -> ledger.Entry:
    if not isinstance(entry, ledger.Entry):
        entry = ledger.record_consumed(entry)
    entry.consumer, entry.tree, entry.results = step, program.tree, results
    return entry


def _addresses(program: Program, leaves: list[Array]) -> list[int]:
    """Where the leaves are that a NumPy view could keep in use. Empty if one has been deleted."""
    try:
        return [leaves[i].unsafe_buffer_pointer() for i in program.signature.viewable]
    except RuntimeError:
        if not any(map(is_deleted, leaves)):
            raise
        return []


def _finish(
    entry: ledger.Entry, call: Prepared, result: Packed, addresses: list[int] | None
) -> Outcome:
    program, consumed, _, _ = call
    outcome, leaves = packed.unpack(result)
    kept, _, others = result
    others.clear()  # the ledger keeps only the state
    if program.later_firsts:
        ledger.note_consumed(entry, [consumed[i] for i in program.later_firsts])
    else:
        ledger.note_consumed(entry)
    if leaves:
        ledger.record(leaves, program.signature, weakref.ref(entry))
    if addresses:
        moved = map(operator.ne, addresses, _addresses(program, kept))
        for i in itertools.compress(program.signature.viewable, moved):
            _warn_of_copy(str(entry.consumer), program.names[i], kept[i])
    return outcome


def _warn_of_copy(step: str, name: str, leaf: Array) -> None:
    message = (
        f"Step {step} copied {name} ({byte_size(leaf.nbytes)}), because a NumPy view of it is "
        "still alive. Read values with np.array(x), which copies, or index them first."
    )
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:
        # The old state is gone by now, so raising would keep the new one from the caller.
        warnings.showwarning(message, RuntimeWarning, step, 0)

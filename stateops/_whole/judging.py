"""`explain_all`."""

import collections
import contextlib
import dataclasses
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

from jax.extend.core import Jaxpr, Primitive
from jax.extend.core.primitives import jit_p

from stateops._core import compat
from stateops._core.arrays import LARGE_BYTES
from stateops._core.interception import Params, intercepting
from stateops._explain.api import checked_options
from stateops._explain.report import Report
from stateops._explain.sources import source_of
from stateops._explain.thresholds import Options
from stateops._rewrite.primitive import has_large_values, shardings_of
from stateops._whole.flat_call import is_single_operation, judge_call
from stateops._whole.left_out import LeftOut, noticing_left_out
from stateops._whole.reuse import Argument, Uses
from stateops._whole.survey import ProgramReport, Survey

_FIRST_IS_KEPT = " The first call's is still held elsewhere, so give that call a copy."


@contextlib.contextmanager
def explain_all(*, min_bytes: int = LARGE_BYTES, strict: bool = False) -> Iterator[Survey]:
    """Judges every program that runs inside the block, wherever its `jit` is, and counts its calls.

    Each is judged once, as by `explain`, with the donation that it has. An argument that isn't
    donated fails only if it comes back updated, and the calls show that its old value is never
    used again. The programs run as they would outside. Blocks may nest.

    It can't reach other threads, a program that was compiled ahead of time, or a `shard_map` with
    no `jit` around it. It lists those, and is then not ok.

    Args:
        min_bytes: As for `explain`. A program with no array this large isn't judged.
        strict: As for `explain`.

    Yields:
        What it finds, which is filled in when the block ends, even by an error. It prints the
        programs worst first, and has `ok`, `reports`, `programs`, `left_out` and `to_dict()`.

    Examples:
        >>> push = jax.jit(lambda log: jnp.roll(log, 1, axis=0).at[0].set(1), donate_argnums=0)
        >>> with so.explain_all() as found:
        ...     log = push(push(jnp.zeros((4096, 128))))
        >>> found.ok, found.programs[0].calls, found.reports[0].leaves[0].verdict
        (False, 2, 'rewritten')
    """
    options = checked_options("explain_all", {"min_bytes": min_bytes, "strict": strict})
    survey = Survey()
    surveyor = _Surveyor(options)
    with noticing_left_out("explain_all", surveyor.leave_out):
        try:
            with intercepting(observe=surveyor.observe):
                yield survey
        finally:
            surveyor.fill(survey)


@dataclasses.dataclass
class _Entry:
    """One program. It holds no jaxpr, whose constants would then stay alive."""

    report: Report
    arguments: list[Argument]
    source: str | None
    calls: int = 0

    def note_results(self, results: Sequence[object]) -> None:
        for argument in self.arguments:
            argument.note_results(results)


class _Surveyor:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._entries: list[_Entry] = []
        # For each placement and donation of a jaxpr, or None for a small one.
        self._known: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, _Entry] | None]
        self._known = weakref.WeakKeyDictionary()
        self._small = 0
        self._left_out: dict[str, None] = {}
        self._uses = Uses()

    def observe(
        self, primitive: Primitive, operands: Sequence[object], params: Params
    ) -> Callable[[Sequence[object]], None] | None:
        self._uses.note_operands(operands)
        if primitive is not jit_p:
            return None
        entry = self._entry(operands, params)
        if entry is None:
            return None
        entry.calls += 1
        for argument in entry.arguments:
            self._uses.note_call(argument, operands)
        return entry.note_results

    def leave_out(self, program: LeftOut) -> None:
        if program.params is None or self._is_worth_judging(program.params):
            self._left_out[f"{program.name} {program.reason}"] = None

    def fill(self, survey: Survey) -> None:
        # A function that is traced anew for each call is one program to its author.
        calls: collections.Counter[tuple[Report, str | None]] = collections.Counter()
        for entry in self._entries:
            calls[_with_proven_advice(entry), entry.source] += entry.calls
        programs = [ProgramReport(report, n, source) for (report, source), n in calls.items()]
        survey.programs = tuple(sorted(programs, key=lambda x: (x.report.ok, -x.wasted_bytes)))
        survey.small = self._small
        survey.left_out = tuple(self._left_out)

    def _is_worth_judging(self, params: Params) -> bool:
        is_large = has_large_values(params["jaxpr"], self._options.min_bytes)
        return is_large and not is_single_operation(params)

    def _entry(self, operands: Sequence[object], params: Params) -> _Entry | None:
        jaxpr = params["jaxpr"]
        if jaxpr not in self._known:
            if self._is_worth_judging(params):
                self._known[jaxpr] = {}
            else:
                self._known[jaxpr] = None
                self._small += 1
        entries = self._known[jaxpr]
        if entries is None:
            return None
        key = params["donated_invars"], params["out_shardings"], shardings_of(operands)
        entry = entries.get(key)
        if entry is None:
            with _progress(f"stateops: judging program {len(self._entries) + 1}, {params['name']}"):
                judged = judge_call(operands, params, self._options)
            arguments = list(map(Argument, judged.undonated))
            entry = entries[key] = _Entry(judged.report, arguments, _caller(jaxpr))
            self._entries.append(entry)
        return entry


def _with_proven_advice(entry: _Entry) -> Report:
    """The report without those undonated arguments that the calls haven't shown to be spare."""
    for argument in entry.arguments:
        argument.settle()
    arguments = {path: x for x in entry.arguments for path in x.undonated.paths}
    leaves = []
    for leaf in entry.report.leaves:
        owner = arguments.get(leaf.path)
        if owner and owner.first_is_kept:
            leaf = dataclasses.replace(leaf, remedy=f"{leaf.remedy}{_FIRST_IS_KEPT}")
        if owner is None or owner.could_be_donated:
            leaves.append(leaf)
    return dataclasses.replace(entry.report, leaves=tuple(leaves))


def _caller(jaxpr: Jaxpr) -> str | None:
    """The user's line that makes this call. In a step's own thread, that of the function."""
    frames = traceback.walk_stack(sys._getframe())
    stack = [(frame.f_code.co_filename, line) for frame, line in frames]
    info = compat.open_jaxpr(jaxpr).debug_info
    defined = [(info.func_filename, info.func_lineno or 0)] if info.func_filename else []
    return source_of([stack, defined], through_steps=True).line


@contextlib.contextmanager
def _progress(text: str) -> Iterator[None]:
    """Shows `text` meanwhile. In a log it stays."""
    is_live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    print(text, end="\r" if is_live else "\n", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if is_live:
            print(" " * len(text), end="\r", file=sys.stderr, flush=True)

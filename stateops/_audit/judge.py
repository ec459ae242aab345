"""Judging each leaf of a state by what the compiled program does with its buffer."""

import dataclasses
import itertools
import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from stateops._audit import causes, follow
from stateops._audit.causes import Cause
from stateops._audit.findings import Leaf, Temporary
from stateops._audit.flow import WRITES, Flow, Loop, Value, origin
from stateops._audit.follow import Held
from stateops._audit.hlo import Module

_OURS = tuple(f"{Path(file).parents[up]}/" for file, up in ((__file__, 1), (jax.__file__, 0)))
_INSTALLED = re.compile(
    rf"[\\/](site|dist)-packages[\\/]|^{re.escape(sysconfig.get_path('stdlib'))}"
)


@dataclasses.dataclass(frozen=True)
class Slot:
    """What JAX knows of a leaf: its types, and its place among the program's arrays."""

    path: str
    nbytes: int
    donated: bool
    parameter: int | None  # None if it was pruned
    output: int | None  # None if the step doesn't return it
    before: str
    after: str | None


def judge(
    text: str, slots: Sequence[Slot], counts: tuple[int, int], min_bytes: int, strict: bool
) -> tuple[list[Leaf], list[Temporary]]:
    """The findings for the HLO `text`, which should have `counts` parameters and outputs."""
    try:
        program = _Program(Flow(Module(text)), slots, counts, min_bytes, strict)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        remedy = causes.UNREADABLE.remedy.format(why=f"{type(error).__name__}: {error}")
        return [Leaf(s.path, s.nbytes, "unknown", False, remedy=remedy) for s in slots], []
    leaves = [program.leaf(slot) for slot in slots]
    return leaves, program.temporaries()


class _Program:
    def __init__(
        self, flow: Flow, slots: Sequence[Slot], counts: tuple[int, int], least: int, strict: bool
    ) -> None:
        self._flow, self._min_bytes, self._strict = flow, least, strict
        # Ordered effects add tokens, which JAX doesn't count.
        self._parameters = [x for x in flow.parameters if x.shape.dtype != "token"]
        self._outputs = [(i, x) for i, x in enumerate(flow.outputs) if x.shape.dtype != "token"]
        if (found := (len(self._parameters), len(self._outputs))) != counts:
            raise ValueError(f"it has {found} inputs and outputs, where JAX lists {counts}")
        self._paths = {
            self._parameters[s.parameter]: s.path for s in slots if s.parameter is not None
        }
        self._held = {parameter: follow.holders(parameter) for parameter in self._paths}
        self._results = {origin(x, ("bitcast",)) for x in flow.outputs}
        self._blamed: set[Value] = set()

    def leaf(self, slot: Slot) -> Leaf:
        parameter = None if slot.parameter is None else self._parameters[slot.parameter]
        place, output = (-1, None) if slot.output is None else self._outputs[slot.output]
        nbytes = parameter.shape.nbytes if parameter else slot.nbytes

        def found(cause: Cause, costs: Sequence[Value] = (), **words: object) -> Leaf:
            self._blamed.update(costs)
            trail = follow.lineage(output, self._held.get(parameter, {}))[0] if output else []  # type: ignore[arg-type]
            writes = [x for x in trail if x.op in WRITES]
            # XLA's own copies have no line, or that of a whole loop; the write is nearer the cause.
            near = [*(x for x in costs if x.op != "copy"), *writes, *costs, *trail]
            fresh = output.shape.nbytes if output and cause.verdict.startswith("not") else 0
            return Leaf(
                slot.path,
                nbytes,
                cause.verdict,
                ok=nbytes < self._min_bytes or (cause is causes.HARMLESS and not self._strict),
                extra_bytes=fresh or _bytes(costs),
                in_loop=any(x.loops for x in costs),
                source=self._source(near),
                remedy=cause.remedy.format(**words),
            )

        if not nbytes and slot.after == slot.before:
            return Leaf(slot.path, 0, "unchanged")
        held = self._held[parameter] if parameter else {}
        if not (
            slot.donated and output and parameter and self._flow.donors.get(place) is parameter
        ):
            self._blamed.update(follow.lineage(output, held)[0] if output else ())
            return found(_unpaired(slot, parameter, output), before=slot.before, after=slot.after)

        size = parameter.shape.size
        trail, ends = follow.lineage(output, held)
        for end in ends:
            if end.op in follow.COMPUTES or end.op in follow.MOVES:
                continue
            if end.op != "custom-call" or any(2 * held.get(x, 0) >= size for x in end.operands):
                target = end.instruction.find(r'custom_call_target="([^"]*)"')
                return found(causes.OPAQUE, [end], operation=target or end.op)

        kept = 2 * held.get(output, 0) >= size
        copies = [x for x in dict.fromkeys([*trail, *held]) if _is_plain_copy(x, size)]
        others = [x for x in ends if x is not parameter and x.shape.dtype == parameter.shape.dtype]
        if not kept and len(ends) == 1 and others and others[0] in self._paths:
            costs = [x for x in trail if x.stored]
            return found(causes.SWAPPED, costs, other=self._paths[others[0]])

        if (rewrites := _rewrites(trail, ends, held, size)) or not kept:
            # Copying in what exists elsewhere in its own right is the update itself.
            costs = [x for x in copies if x in held or not self._stands_alone(x.operands[0])]
            depths = {loops[:n] for loops in [(), *rewrites] for n in range(len(loops) + 1)}
            if any(x.loops not in depths for x in costs):
                return found(causes.OLD_VALUE_LIVES_IN_LOOP, costs)
            return found(causes.HARMLESS, costs) if costs else Leaf(slot.path, nbytes, "in place")

        path = follow.reach(output, lambda x: (y for y in follow.sources(x) if y in held))
        writes = [x for x in path if x.op in WRITES]
        costs = [x for x in dict.fromkeys([*path, *(copies if writes else ())]) if x.stored]
        extra = _bytes(costs)
        # A part that is cut out to be written to grows with the leaf, however small its share.
        cut_out = any(x.shape.size < size and x in held for w in writes for x in w.operands[:1])
        if 4 * extra >= nbytes or (cut_out and extra >= self._min_bytes):
            return found(_moved(path, costs, parameter), costs)
        if not writes and not costs and ends == [parameter]:
            return Leaf(slot.path, nbytes, "unchanged")
        return Leaf(slot.path, nbytes, "in place")

    def _stands_alone(self, value: Value) -> bool:
        value = origin(value, ("bitcast",))
        return value.op in ("parameter", "constant") or value in self._results

    def temporaries(self) -> list[Temporary]:
        """Call this after `leaf`, so that nothing is listed twice."""
        found: dict[Value, str | None] = {}
        for parameter, held in self._held.items():
            size = parameter.shape.size
            whole = (x for x, count in held.items() if 2 * count * x.turns >= size)
            found |= dict.fromkeys(whole, self._paths[parameter])
        loose = (x for x in self._flow.values if x.op == "copy" and x.loops and x not in found)
        found |= dict.fromkeys(loose)
        return [
            Temporary(path, x.op, _bytes([x]), bool(x.loops), self._source([x, *x.users]))
            for x, path in found.items()
            if x.stored and x.shape.nbytes >= self._min_bytes and not x.shape.space
            if x not in self._blamed and x not in self._results
        ]

    def _source(self, values: Iterable[Value]) -> str | None:
        """The first line of the caller's own code, or failing that of a library's but ours."""
        fallback = None
        for value in itertools.islice(values, 32):
            for file, line in self._flow.module.stack(value.instruction):
                if not file.startswith(_OURS):
                    if not _INSTALLED.search(file):
                        return f"{file}:{line}"
                    fallback = fallback or f"{file}:{line}"
        return fallback


def _bytes(values: Iterable[Value]) -> int:
    return sum(x.shape.nbytes * x.turns for x in values)


def _is_plain_copy(value: Value, size: int) -> bool:
    """Whether `value` duplicates a whole leaf, as XLA does to keep an old value from a write."""
    whole = 2 * value.shape.size >= size
    return value.op == "copy" and value.stored and whole and value.shape == value.operands[0].shape


def _unpaired(slot: Slot, parameter: Value | None, output: Value | None) -> Cause:
    """Why a leaf's new value isn't in its old buffer."""
    if not slot.donated:
        return causes.NOT_DONATED
    if output is None:
        return causes.DROPPED
    if slot.before != slot.after:
        return causes.DRIFTS
    if parameter is None:
        return causes.PRUNED
    return causes.MISPAIRED if parameter.shape == output.shape else causes.MISPLACED


def _rewrites(
    trail: list[Value], ends: list[Value], held: Held, size: int
) -> list[tuple[Loop, ...]]:
    """The loops around each place that gives most of a leaf new values."""
    blank = ("broadcast", "constant")
    found = [x.loops for x in ends if x not in held and x.op not in blank]
    for write in (x for x in trail if x.op == "dynamic-update-slice"):
        update = write.operands[1]
        new = update.shape.size - held.get(update, 0)
        if 2 * new * write.turns > size:
            found.append(write.loops if 2 * new > size else ())
    return found


def _moved(path: list[Value], costs: list[Value], parameter: Value) -> Cause:
    """Why a leaf that keeps most of its values is written whole, from the largest moves."""
    size = parameter.shape.size
    largest = max(x.shape.size for x in costs)
    large = [x for x in path if 4 * x.shape.size * x.turns >= size or x.shape.size >= largest]
    ops = {x.op for x in large}
    if ops & {*follow.COLLECTIVES, "all-reduce"}:
        return causes.GATHERED
    if ops & follow.CONVERTS:
        return causes.CONVERTED
    if any(x.op in WRITES and x.shape.size < size for x in path):
        return causes.RESTACKED
    if ops & {"select", "add", "subtract", "multiply"} and "gather" not in ops:
        return causes.MASKED
    if any(x.shape.space != parameter.shape.space for x in costs) and ops <= _STAGING:
        return causes.STAGED
    if ops & {*follow.CUTS, "concatenate"}:
        return causes.SHIFTED
    if not all(_is_plain_copy(x, size) for x in costs if x.shape.size >= largest):
        return causes.RELAID
    return causes.OLD_VALUE_LIVES_IN_LOOP if any(x.loops for x in costs) else causes.OLD_VALUE_LIVES


_STAGING = {"parameter", "bitcast", "join", "copy", "slice", *WRITES}

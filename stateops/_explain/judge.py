"""Judging each leaf of a state by what the compiled program does with its buffer."""

import dataclasses
import itertools
import os
import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from stateops._explain import causes, follow
from stateops._explain.causes import Cause
from stateops._explain.findings import Leaf, Temporary
from stateops._explain.flow import WRITES, Flow, Loop, Value, origin
from stateops._explain.follow import Held
from stateops._explain.hlo import Module

_PACKAGE = Path(__file__).parents[1]
_OURS = tuple(os.path.join(folder, "") for folder in (_PACKAGE, Path(jax.__file__).parent))
_CALLERS = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("_explain", "_steps"))
_INSTALLED = re.compile(
    rf"[\\/](site|dist)-packages[\\/]|^{re.escape(sysconfig.get_path('stdlib'))}"
)
_STAGING = {"parameter", "bitcast", "join", "copy", "slice", *WRITES}


@dataclasses.dataclass(frozen=True)
class Slot:
    """What JAX knows of a leaf: its types, and its place among the program's arrays."""

    path: str
    nbytes: int
    donated: bool
    parameter: int | None  # None if it was pruned, or is new
    output: int | None  # None if the step doesn't return it
    before: str | None
    after: str | None


class _Finding(NamedTuple):
    cause: Cause
    costs: Sequence[Value] = ()  # what is written that needn't be
    detail: str = ""  # for the remedy


def judge(
    text: str, slots: Sequence[Slot], counts: tuple[int, int], min_bytes: int, strict: bool
) -> tuple[list[Leaf], list[Temporary]]:
    """The findings for the HLO `text`, which should have `counts` parameters and outputs."""
    try:
        program = _Program(Flow(Module(text)), slots, counts, min_bytes)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        remedy = causes.UNREADABLE.remedy.format(f"{type(error).__name__}: {error}")
        return [Leaf(s.path, s.nbytes, "unknown", False, remedy=remedy) for s in slots], []
    leaves = [program.leaf(slot, strict) for slot in slots]
    return leaves, program.temporaries()


class _Program:
    def __init__(
        self, flow: Flow, slots: Sequence[Slot], counts: tuple[int, int], min_bytes: int
    ) -> None:
        self._flow, self._min_bytes = flow, min_bytes
        # Ordered effects add tokens, which JAX doesn't count.
        parameters = [x for x in flow.parameters if x.shape.dtype != "token"]
        places = [i for i, x in enumerate(flow.outputs) if x.shape.dtype != "token"]
        if (found := (len(parameters), len(places))) != counts:
            raise ValueError(f"it has {found} inputs and outputs, where JAX lists {counts}")
        self._old = {s: parameters[s.parameter] for s in slots if s.parameter is not None}
        self._new = {s: flow.outputs[places[s.output]] for s in slots if s.output is not None}
        self._donors = {s: flow.donors.get(places[s.output]) for s in slots if s.output is not None}
        self._slots = {parameter: slot for slot, parameter in self._old.items()}
        self._held = {slot: follow.holders(parameter) for slot, parameter in self._old.items()}
        self._lineage = {s: follow.lineage(x, self._held.get(s, {})) for s, x in self._new.items()}
        self._state = {origin(x, ("bitcast",)) for x in self._new.values()}
        self._results = {origin(x, ("bitcast",)) for x in flow.outputs}
        self._blamed: set[Value] = set()

    def leaf(self, slot: Slot, strict: bool) -> Leaf:
        old, new = self._old.get(slot), self._new.get(slot)
        trail, _ = self._lineage.get(slot, ([], []))
        nbytes = old.shape.nbytes if old else slot.nbytes
        if not nbytes and slot.after == slot.before:
            return Leaf(slot.path, 0, "unchanged")
        if slot.donated and old and new and self._donors[slot] is old:
            cause, costs, detail = self._update(slot)
            extra = _bytes(costs)
            self._blamed.update(costs)
        else:
            cause, costs, detail = _unpaired(slot, old, new)
            extra = new.shape.nbytes if new else 0
            self._blamed.update(trail)
        if not cause.remedy:
            return Leaf(slot.path, nbytes, cause.verdict)
        excused = cause is causes.CREATED or (cause is causes.HARMLESS and not strict)
        # XLA's own copies have no line, or that of a whole loop; the write is nearer the cause.
        near = [*(x for x in costs if x.op != "copy"), *(x for x in trail if x.op in WRITES)]
        return Leaf(
            slot.path,
            nbytes,
            cause.verdict,
            ok=excused or nbytes < self._min_bytes,
            extra_bytes=extra,
            in_loop=any(x.loops for x in costs),
            source=self._source([*near, *costs, *trail]),
            remedy=cause.remedy.format(detail),
        )

    def _update(self, slot: Slot) -> _Finding:
        """What is done to a leaf whose new value does end in its old buffer."""
        old, new, held = self._old[slot], self._new[slot], self._held[slot]
        trail, ends = self._lineage[slot]
        size = old.shape.size
        for end in ends:
            if end.op in follow.COMPUTES or end.op in follow.MOVES:
                continue
            if end.op != "custom-call" or any(2 * held.get(x, 0) >= size for x in end.operands):
                target = end.instruction.find(r'custom_call_target="([^"]*)"')
                return _Finding(causes.OPAQUE, [end], target or end.op)
        if (other := self._filler(slot)) and self._filler(other):
            return _Finding(causes.SWAPPED, [x for x in trail if x.stored], other.path)

        # A copy that becomes another leaf is that leaf's update, and one in a loop that only reads
        # this leaf is a temporary.
        carried = {(), *(x.loops for x in trail)}
        spare = (x for x in held if x not in self._state and x.loops in carried)
        copies = [x for x in dict.fromkeys([*trail, *spare]) if _is_plain_copy(x, size)]
        rewrites = _rewrites(trail, ends, held, size)
        if 2 * held.get(new, 0) >= size:
            path = follow.reach(new, lambda x: (y for y in follow.sources(x) if y in held))
            if not rewrites:
                return self._partial_update(slot, path, copies)
            # A branch that rewrites it whole doesn't excuse the calls that only write a row.
            edited = any(x.op in WRITES or x.op in follow.MASKS for x in path)
            if edited and _branches(path) and not _rewrites(path, [], held, size):
                finding = self._partial_update(slot, path, [])
                if finding.costs:
                    return finding

        # Copying in what exists elsewhere in its own right is the update itself.
        costs = [x for x in copies if x in held or not self._stands_alone(x.operands[0])]
        depths = {loops[:n] for loops in [(), *rewrites] for n in range(len(loops) + 1)}
        if any(x.loops not in depths for x in costs):
            return _Finding(causes.OLD_VALUE_LIVES_IN_LOOP, costs)
        if costs and old.shape.nbytes >= self._min_bytes:
            return _Finding(causes.HARMLESS, costs)
        return _Finding(causes.IN_PLACE)

    def _partial_update(self, slot: Slot, path: list[Value], copies: list[Value]) -> _Finding:
        """What is done to a leaf most of whose values come through `path` as they were."""
        old, new, held = self._old[slot], self._new[slot], self._held[slot]
        writes = [x for x in path if x.op in WRITES]
        returned = [x for x in copies if x in self._results and x not in self._state]
        costs = [x for x in dict.fromkeys([*path, *(copies if writes else returned)]) if x.stored]
        extra = _bytes(costs)
        # A part that is cut out to be written to grows with the leaf, however small its share.
        cut_out = any(w.shape.size < old.shape.size and w.operands[0] in held for w in writes)
        if 2 * extra > old.shape.nbytes or (cut_out and extra >= max(self._min_bytes, 1)):
            return _Finding(causes.RETURNED if returned else _moved(path, costs, old), costs)
        if not writes:
            return _Finding(
                causes.IN_PLACE if self._lineage[slot][1] != [old] else causes.UNCHANGED
            )
        # An indexed write reads its rows first, in case they are out of bounds.
        if gathers := [x for x in held if x.op == "all-gather" and x.shape.size > old.shape.size]:
            needed = set(follow.reach(new, lambda x: x.operands))
            if gathers := [x for x in gathers if x in needed and held[x] > old.shape.size]:
                return _Finding(causes.GATHERED, gathers)
        return _Finding(causes.IN_PLACE)

    def _filler(self, slot: Slot) -> Slot | None:
        """The other leaf whose old value becomes the new value of this one, if any."""
        _, ends = self._lineage.get(slot, ([], []))
        other = self._slots.get(ends[0]) if len(ends) == 1 else None
        return None if other == slot else other

    def _stands_alone(self, value: Value) -> bool:
        value = origin(value, ("bitcast",))
        return value.op in ("parameter", "constant") or value in self._results

    def temporaries(self) -> list[Temporary]:
        """Largest first. Call this after `leaf`, so that nothing is listed twice."""
        paths: dict[Value, str | None] = {
            x: None for x in self._flow.values if x.op == "copy" and x.loops
        }
        for slot, old in self._old.items():
            if old.shape.nbytes >= self._min_bytes:
                held = self._held[slot]
                large = (x for x, n in held.items() if 2 * n * x.turns >= old.shape.size)
                paths |= {x: slot.path for x in large if not _is_lookup(x, held, old)}
        found = [
            Temporary(path, x.op, _bytes([x]), bool(x.loops), self._source([x, *x.users]))
            for x, path in paths.items()
            if x.stored and x.shape.nbytes >= self._min_bytes and not x.shape.space
            if x not in self._blamed and x not in self._results
        ]
        return sorted(found, key=lambda x: -x.nbytes)

    def _source(self, values: Iterable[Value]) -> str | None:
        """The first line of the step's own code, or failing that of a library's but ours."""
        fallback = None
        for value in itertools.islice(values, 32):
            for file, line in self._flow.module.stack(value.instruction):
                if file.startswith(_CALLERS):
                    break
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


def _is_lookup(value: Value, held: Held, table: Value) -> bool:
    """Whether `value` is more rows gathered from `table` than it has: a batch of embeddings."""
    trail = follow.reach(value, lambda x: (y for y in follow.sources(x) if y in held))
    return any(x.op == "gather" and x.shape.size > table.shape.size for x in trail)


def _extents(value: Value) -> list[int]:
    return [n for n in value.shape.dims if n > 1]


def _branches(path: list[Value]) -> bool:
    return any(x.instruction.opcode == "conditional" for x in path)


def _unpaired(slot: Slot, old: Value | None, new: Value | None) -> _Finding:
    """Why a leaf's new value isn't in its old buffer."""
    if slot.before is None:
        return _Finding(causes.CREATED)
    if not slot.donated:
        return _Finding(causes.NOT_DONATED)
    if new is None:
        return _Finding(causes.DROPPED)
    if slot.before != slot.after:
        cause = causes.DRIFTS if old is None or new.shape.dims == old.shape.dims else causes.GROWS
        return _Finding(cause, detail=f"{slot.before} and comes out as {slot.after}")
    if old is None:
        return _Finding(causes.PRUNED)
    return _Finding(causes.MISPAIRED if old.shape == new.shape else causes.MISPLACED)


def _rewrites(
    trail: list[Value], ends: list[Value], held: Held, size: int
) -> list[tuple[Loop, ...]]:
    """The loops around each place that gives most of a leaf new values."""
    blank = ("broadcast", "constant")
    found = [x.loops for x in ends if x not in held and x.op not in blank]
    for write in (x for x in trail if x.op in ("dynamic-update-slice", "scatter")):
        _, update = follow.sources(write)
        if 2 * held.get(update, 0) > size and not write.loops and write.operands[0] not in held:
            return []  # whatever it lands on, most of that is overwritten by old values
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
        return causes.SUMMED if any(map(follow.is_on_one_device, path)) else causes.GATHERED
    if ops & follow.CONVERTS:
        return causes.CONVERTED
    if any(x.op in WRITES and x.shape.size < size for x in path):
        return causes.RESTACKED
    if ops & follow.MASKS and "gather" not in ops:
        return causes.MASKED
    if any(x.shape.space != parameter.shape.space for x in costs) and ops <= _STAGING:
        return causes.STAGED
    if ops & {*follow.CUTS, "concatenate"}:
        return causes.SHIFTED
    if not all(_is_plain_copy(x, size) for x in costs if x.shape.size >= largest):
        return causes.RELAID
    if _branches(path):
        return causes.BRANCHED
    if any(x.op in WRITES and _extents(x) != _extents(parameter) for x in path):
        return causes.RESHAPED
    return causes.OLD_VALUE_LIVES_IN_LOOP if any(x.loops for x in costs) else causes.OLD_VALUE_LIVES

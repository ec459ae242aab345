"""Judging each leaf of a state by what the compiled program does with its buffer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stateops._core.arrays import LARGE_BYTES
from stateops._explain import causes, diagnose, follow
from stateops._explain.calls import LoweredCall
from stateops._explain.diagnose import Finding
from stateops._explain.findings import Leaf, Temporary
from stateops._explain.flow import WRITES, Flow, Loop, Value, origin
from stateops._explain.follow import Held, Tracker
from stateops._explain.hlo import Module
from stateops._explain.slots import Slot, slots_of
from stateops._explain.source_lines import source_line
from stateops._explain.temporaries import find_temporaries
from stateops._steps.donation import blocking_setting


class Findings(NamedTuple):
    """The verdicts on a call, and the positions or keywords of the arguments that are state."""

    leaves: list[Leaf]
    temporaries: list[Temporary]
    arguments: set[int | str]


def judge(call: LoweredCall, min_bytes: int, strict: bool) -> Findings:
    """Compiles `call`, and judges its buffers."""
    compiled = call.lowered.compile()
    try:
        program = _Program(call, Flow(Module(compiled.as_text() or "")), min_bytes, strict)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        remedy = causes.UNREADABLE.remedy.format(f"{type(error).__name__}: {error}")
        slots, _ = slots_of(call, lambda parameter, output: False)
        leaves = [Leaf(s.path, s.nbytes, "unknown", False, remedy=remedy) for s in slots]
        return Findings(leaves, [], {slot.argument for slot in slots})
    leaves = [program.leaf(slot) for slot in program.state]
    leaves += [x for x in program.local_buffers() if x.remedy or not leaves]
    scratch = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
    return Findings(leaves, program.temporaries(scratch), {slot.argument for slot in program.state})


class _Program:
    def __init__(self, call: LoweredCall, flow: Flow, min_bytes: int, strict: bool) -> None:
        self._call, self._flow, self._min_bytes, self._strict = call, flow, min_bytes, strict
        # Ordered effects add tokens, which JAX doesn't count.
        parameters = [x for x in flow.parameters if x.shape.dtype != "token"]
        places = [i for i, x in enumerate(flow.outputs) if x.shape.dtype != "token"]
        slots, counts = slots_of(
            call, lambda i, k: follow.feeds_elementwise(parameters[i], flow.outputs[places[k]])
        )
        if (found := (len(parameters), len(places))) != counts:
            raise ValueError(f"it has {found} inputs and outputs, where JAX lists {counts}")
        self._tracker = Tracker(flow.values, strict)
        self._old = {s: parameters[s.parameter] for s in slots if s.parameter is not None}
        self._new = {s: flow.outputs[places[s.output]] for s in slots if s.output is not None}
        self._donors = {s: flow.donors.get(places[s.output]) for s in slots if s.output is not None}
        self._held = {slot: self._tracker.holders(old) for slot, old in self._old.items()}
        arguments = (
            list(group) for _, group in itertools.groupby(slots, lambda s: (s.argument, s.role))
        )
        self.state = [
            slot for group in arguments if any(map(self._is_state, group)) for slot in group
        ]
        if all(slot.role == "spare" for slot in self.state):
            self.state = []
        self._slots = {self._old[s]: s for s in self.state if s in self._old}
        new = {s: self._new[s] for s in self.state if s in self._new}
        self._lineage = {s: follow.lineage(x, self._held.get(s, {})) for s, x in new.items()}
        self._state = {origin(x, ("bitcast",)) for x in new.values()}
        self._results = {origin(x, ("bitcast",)) for x in flow.outputs}
        self._blamed: set[Value] = set()

    def _is_state(self, slot: Slot) -> bool:
        """Whether this leaf shows that its argument is state, and not an input of a like shape."""
        old, new = self._old.get(slot), self._new.get(slot)
        if slot.role == "state":
            return True
        if slot.nbytes < (0 if slot.donated and new else min(self._min_bytes, LARGE_BYTES)):
            return False
        if slot.role == "spare":
            return old not in self._flow.donors.values()
        if old is None or new is None:
            return False
        if 2 * self._held[slot].get(new, 0) >= old.shape.size:
            return slot.role != "array" or origin(new) is not old
        if not follow.feeds_elementwise(old, new):
            return False
        # `x + layer(x)` is an activation, and `x - gradient` a weight.
        earlier = follow.reach(new, lambda x: x.operands) if slot.role == "array" else []
        return slot.role != "array" or any(x.is_gradient for x in earlier)

    def leaf(self, slot: Slot) -> Leaf:
        """The verdict on one leaf of the state."""
        old, new = self._old.get(slot), self._new.get(slot)
        trail, _ = self._lineage.get(slot, ([], []))
        nbytes = old.shape.nbytes if old else slot.nbytes
        if not nbytes and slot.after == slot.before:
            return Leaf(slot.path, 0, "unchanged")
        reused = slot.donated and old and new and self._donors[slot] is old
        if reused and not blocking_setting():
            finding = self._update(slot)
            return self._leaf(slot.path, nbytes, finding, _bytes(finding.costs), trail)
        self._blamed.update(trail)
        finding = diagnose.unpaired(self._call, slot, old, new)
        return self._leaf(slot.path, nbytes, finding, new.shape.nbytes if new else 0, trail)

    def _leaf(
        self, path: str, nbytes: int, finding: Finding, extra: int, trail: list[Value]
    ) -> Leaf:
        cause, costs, detail = finding
        self._blamed.update(costs)
        if not cause.remedy:
            return Leaf(path, nbytes, cause.verdict)
        excused = cause in causes.NOTES or (cause is causes.HARMLESS and not self._strict)
        # XLA's own copies have no line, or that of a whole loop; the write is nearer the cause.
        near = [*(x for x in costs if x.op != "copy"), *(x for x in trail if x.op in WRITES)]
        return Leaf(
            path,
            nbytes,
            cause.verdict,
            ok=excused or nbytes < self._min_bytes,
            extra_bytes=extra,
            in_loop=any(x.loops for x in costs),
            source=source_line(self._flow.module, [*near, *costs, *trail]),
            remedy=cause.remedy.format(detail),
        )

    def local_buffers(self) -> Iterator[Leaf]:
        """The verdicts on large loop carries that are written to, and aren't part of the state."""
        seen = {x for trail, _ in self._lineage.values() for x in trail}
        for old in self._flow.values:
            size, nbytes = old.shape.size, old.shape.nbytes
            if old.op != "join" or old.instruction.opcode != "while" or old in seen:
                continue
            new = old.operands[-1]
            if nbytes < max(self._min_bytes, LARGE_BYTES) or not new.loops[len(old.loops) :]:
                continue
            held = self._tracker.holders(old, within=new.loops[len(old.loops)])
            path = follow.moves_into(new, {x: n for x, n in held.items() if x is not old})
            edited = any(
                x.op in WRITES or x.op in follow.MASKS or x.op == "concatenate" for x in path
            )
            if 2 * held.get(new, 0) < size or not edited:
                continue
            seen.update(path)
            copies = (x for x in held if follow.is_plain_copy(x, size))
            costs = [
                x for x in dict.fromkeys([*path, *copies]) if x.stored and x not in self._blamed
            ]
            finding = Finding(causes.IN_PLACE)
            if 2 * _bytes(costs) > nbytes * new.runs:
                finding = Finding(diagnose.moved(self._tracker, path, costs, old), costs)
            name = f"<loop carry {old.shape.dtype}{list(old.shape.dims)}>"
            yield self._leaf(name, nbytes, finding, _bytes(finding.costs), path)

    def _update(self, slot: Slot) -> Finding:
        """What is done to a leaf whose new value does end in its old buffer."""
        old, new, held = self._old[slot], self._new[slot], self._held[slot]
        trail, ends = self._lineage[slot]
        size = old.shape.size
        for end in ends:
            if end.op in follow.COMPUTES or end.op in follow.MOVES:
                continue
            if end.op != "custom-call" or any(2 * held.get(x, 0) >= size for x in end.operands):
                target = end.instruction.find(r'custom_call_target="([^"]*)"')
                return Finding(causes.OPAQUE, [end], target or end.op)
        if (other := self._filler(slot)) and self._filler(other):
            return Finding(causes.SWAPPED, [x for x in trail if x.stored], other.path)

        # A copy that becomes another leaf is that leaf's update, and one in a loop that only reads
        # this leaf is a temporary.
        carried = {(), *(x.loops for x in trail)}
        spare = (x for x in held if x not in self._state and x.loops in carried)
        copies = [x for x in dict.fromkeys([*trail, *spare]) if follow.is_plain_copy(x, size)]
        rewrites = _rewrites(trail, ends, held, size)
        if 2 * held.get(new, 0) >= size:
            path = follow.moves_into(new, held)
            if not rewrites:
                return self._partial_update(slot, path, copies)
            # A branch that rewrites it whole doesn't excuse the calls that only write a row.
            edited = any(x.op in WRITES or x.op in follow.MASKS for x in path)
            if edited and follow.branches(path) and not _rewrites(path, [], held, size):
                finding = self._partial_update(slot, path, [])
                if finding.costs:
                    return finding

        # Copying in what exists elsewhere in its own right is the update itself.
        costs = [x for x in copies if x in held or not self._stands_alone(x.operands[0])]
        depths = {loops[:n] for loops in [(), *rewrites] for n in range(len(loops) + 1)}
        if any(x.loops not in depths for x in costs):
            return Finding(diagnose.copied_in_loop(trail), costs)
        if costs and old.shape.nbytes >= self._min_bytes:
            return Finding(causes.HARMLESS, costs)
        return Finding(causes.IN_PLACE)

    def _partial_update(self, slot: Slot, path: list[Value], copies: list[Value]) -> Finding:
        """What is done to a leaf most of whose values come through `path` as they were."""
        old, new, held = self._old[slot], self._new[slot], self._held[slot]
        writes = [x for x in path if x.op in WRITES]
        returned = [x for x in copies if x in self._results and x not in self._state]
        costs = [x for x in dict.fromkeys([*path, *(copies if writes else returned)]) if x.stored]
        costs += [x for x in writes if self._tracker.rewrites_old_rows(x, held)]
        extra = _bytes(costs)
        # A part that is cut out to be written to grows with the leaf, however small its share.
        cut_out = any(
            w.shape.size < old.shape.size and follow.writes_onto(w, old, held) for w in writes
        )
        if 2 * extra > old.shape.nbytes or (cut_out and extra >= max(self._min_bytes, 1)):
            cause = causes.RETURNED if returned else diagnose.moved(self._tracker, path, costs, old)
            return Finding(cause, costs)
        if not writes:
            return Finding(causes.IN_PLACE if self._lineage[slot][1] != [old] else causes.UNCHANGED)
        # An indexed write reads its rows first, in case they are out of bounds.
        if gathers := [x for x in held if x.op == "all-gather" and x.shape.size > old.shape.size]:
            needed = set(follow.reach(new, lambda x: x.operands))
            if gathers := [x for x in gathers if x in needed and held[x] > old.shape.size]:
                return Finding(causes.GATHERED, gathers)
        return Finding(causes.IN_PLACE)

    def _filler(self, slot: Slot) -> Slot | None:
        """The other leaf whose old value becomes the new value of this one, if any."""
        _, ends = self._lineage.get(slot, ([], []))
        other = self._slots.get(ends[0]) if len(ends) == 1 else None
        return None if other == slot else other

    def _stands_alone(self, value: Value) -> bool:
        value = origin(value, ("bitcast",))
        return value.op in ("parameter", "constant") or value in self._results

    def temporaries(self, scratch: int) -> list[Temporary]:
        """Call this after the verdicts, so that nothing is listed twice."""
        leaves = {s.path: (self._old[s], self._held[s]) for s in self.state if s in self._old}
        return find_temporaries(
            self._flow, self._tracker, leaves, self._blamed, self._min_bytes, scratch
        )


def _bytes(values: Iterable[Value]) -> int:
    return sum(x.written for x in values)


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
        if 2 * new * write.runs > size:
            found.append(write.loops if 2 * new > size else ())
    return found

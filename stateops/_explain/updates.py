"""What a program does with each leaf of its state."""

import jax

from stateops._explain import causes, diagnose, follow
from stateops._explain.carries import Carry
from stateops._explain.causes import Finding
from stateops._explain.flow import WRITES, Loop, Value, origin
from stateops._explain.follow import Held
from stateops._explain.program import Program
from stateops._explain.slots import Slot
from stateops._explain.thresholds import is_a_pass, is_most
from stateops._steps.donation import blocking_setting


class Update:
    """A leaf whose new value ends in its old buffer.

    Attributes:
        trail: The whole arrays that the new value is moved or written from.
        ends: Those among them where data is made, or comes in.
    """

    def __init__(self, program: Program, old: Value, new: Value) -> None:
        self.old, self.new, self.held = old, new, program.held(old)
        self.trail, self.ends = follow.lineage(new, self.held)


def is_reused(program: Program, slot: Slot) -> bool:
    """Whether the new value of a leaf takes over its buffer."""
    if not slot.donated or slot.parameter is None or slot.output is None or blocking_setting():
        return False
    return program.donor(slot.output) is slot.old(program)


def why_not_reused(program: Program, slot: Slot, donates_inside: bool) -> Finding:
    """Why a leaf's new value isn't in its old buffer."""
    old, new = slot.old(program), slot.new(program)
    if slot.before is None:
        return Finding(causes.CREATED)
    if setting := blocking_setting():
        return Finding(causes.DONATION_OFF, details=(setting,))
    if not slot.donated:
        cause = causes.DONATED_INSIDE if donates_inside else causes.NOT_DONATED
        return Finding(cause, details=(slot.how_to_donate,))
    if new is None:
        return Finding(causes.SPARE if slot.role == "spare" else causes.DROPPED)
    if slot.before != slot.after:
        cause = causes.DRIFTS
        if old is not None and new.shape.dims != old.shape.dims:
            cause = causes.GROWS
        elif jax.enable_x64.value and new.shape.dtype in ("f64", "s64", "u64", "c128"):
            cause = causes.WIDENED
        return Finding(cause, details=(slot.before, slot.after))
    if old is None:
        return Finding(causes.PRUNED)
    return Finding(causes.MISPAIRED if old.shape == new.shape else causes.MISPLACED)


class Updates:
    """Judges the leaves that keep their buffers, given by path."""

    def __init__(
        self, program: Program, updates: dict[str, Update], carries: list[Carry], state: set[Value]
    ) -> None:
        self._program, self._updates, self._state = program, updates, state
        self._paths = {update.old: path for path, update in updates.items()}
        self._faulty = {carry.value: carry.finding for carry in carries if carry.finding.costs}
        self._within_carries = {x for carry in carries for x in carry.path if x.loops}

    def finding(self, update: Update) -> Finding:
        return (
            self._opaque(update)
            or self._swapped(update)
            or self._in_loops(update)
            or self._over_the_call(update)
        )

    def _opaque(self, update: Update) -> Finding | None:
        for end in update.ends:
            if end.op in follow.COMPUTES or end.op in follow.MOVES:
                continue
            sizes = (update.held.get(x, 0) for x in end.operands)
            if end.op != "custom-call" or any(is_most(n, update.old.shape.size) for n in sizes):
                target = end.instruction.find(r'custom_call_target="([^"]*)"')
                return Finding(causes.OPAQUE, [end], (target or end.op,))
        return None

    def _swapped(self, update: Update) -> Finding | None:
        if (other := self._filler(update)) and self._filler(self._updates[other]):
            return Finding(causes.SWAPPED, [x for x in update.trail if x.stored], (other,))
        return None

    def _filler(self, update: Update) -> str | None:
        """The other leaf whose old value becomes the new value of this one, if any."""
        if len(update.ends) != 1 or update.ends[0] is update.old:
            return None
        return self._paths.get(update.ends[0])

    def _in_loops(self, update: Update) -> Finding | None:
        findings = [self._faulty[x] for x in update.trail if x in self._faulty]
        if not findings:
            return None
        costs = dict.fromkeys(x for finding in findings for x in finding.costs)
        return max(findings, key=lambda x: x.extra_bytes)._replace(costs=list(costs))

    def _over_the_call(self, update: Update) -> Finding:
        old, trail, held = update.old, update.trail, update.held
        size = old.shape.size
        # A copy that becomes another leaf is that leaf's update, and one in a loop that only reads
        # this leaf is a temporary.
        carried = {(), *(x.loops for x in trail)}
        spare = (x for x in held if x not in self._state and x.loops in carried)
        copies = [x for x in dict.fromkeys([*trail, *spare]) if follow.is_plain_copy(x, size)]
        rewrites = _rewrites(trail, update.ends, held, size)
        if is_most(held.get(update.new, 0), size):
            path = follow.moves_into(update.new, held)
            if not rewrites:
                return self._partial(update, path, copies)
            # A branch that rewrites it whole doesn't excuse the calls that only write a row.
            is_edited = any(x.op in WRITES or x.op in follow.MASKS for x in path)
            if is_edited and follow.branches(path) and not _rewrites(path, [], held, size):
                finding = self._partial(update, path, [])
                if finding.costs:
                    return finding

        # Copying in what exists elsewhere in its own right is the update itself.
        costs = [x for x in copies if x in held or not self._stands_alone(x.operands[0])]
        depths = {loops[:n] for loops in [(), *rewrites] for n in range(len(loops) + 1)}
        if any(x.loops not in depths for x in costs):
            return diagnose.copied(self._program, old, trail, costs)
        if costs and old.shape.nbytes >= self._program.options.min_bytes:
            return Finding(causes.HARMLESS, costs)
        return Finding(causes.IN_PLACE)

    def _partial(self, update: Update, path: list[Value], copies: list[Value]) -> Finding:
        """What is done to a leaf most of whose values come through `path` as they were."""
        program, old, held = self._program, update.old, update.held
        writes = [x for x in path if x.op in WRITES]
        returned = [x for x in copies if x in program.results and x not in self._state]
        costs = [x for x in dict.fromkeys([*path, *(copies if writes else returned)]) if x.stored]
        # A part that is cut out to be written to grows with the leaf, however small its share.
        parts = (x for x in writes if x.shape.size < old.shape.size)
        is_cut_out = any(follow.writes_onto(x, old, held) for x in parts)
        if not is_cut_out:  # a row for each iteration would add up, in a long enough loop
            costs = [x for x in costs if x not in self._within_carries]
        costs += [x for x in writes if program.tracker.rewrites_old_rows(x, held)]
        extra = sum(x.written for x in costs)
        if is_a_pass(extra, old.shape.nbytes) or (
            is_cut_out and extra >= max(program.options.min_bytes, 1)
        ):
            if returned:
                return Finding(causes.RETURNED, costs)
            return diagnose.moved(program, old, path, costs)
        if not writes:
            return Finding(causes.UNCHANGED if update.ends == [old] else causes.IN_PLACE)
        # An indexed write reads its rows first, in case they are out of bounds.
        if gathers := [x for x in held if x.op == "all-gather" and x.shape.size > old.shape.size]:
            needed = set(follow.reach(update.new, lambda x: x.operands))
            if gathers := [x for x in gathers if x in needed and held[x] > old.shape.size]:
                return Finding(causes.GATHERED, gathers)
        return Finding(causes.IN_PLACE)

    def _stands_alone(self, value: Value) -> bool:
        value = origin(value, ("bitcast",))
        return value.op in ("parameter", "constant") or value in self._program.results


def _rewrites(
    trail: list[Value], ends: list[Value], held: Held, size: int
) -> list[tuple[Loop, ...]]:
    """The loops around each place that gives most of a leaf new values."""
    blank = ("broadcast", "constant")
    found = [x.loops for x in ends if x not in held and x.op not in blank]
    for write in (x for x in trail if x.op in ("dynamic-update-slice", "scatter")):
        _, update = follow.sources(write)
        old_values = held.get(update, 0)
        if is_a_pass(old_values, size) and not write.loops and write.operands[0] not in held:
            return []  # whatever it lands on, most of that is overwritten by old values
        new_values = update.shape.size - old_values
        if is_a_pass(new_values, size):
            found.append(write.loops)
        elif is_a_pass(new_values * write.runs, size):
            found.append(())
    return found

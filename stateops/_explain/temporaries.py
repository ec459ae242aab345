"""The large temporaries of a program that no verdict accounts for."""

from stateops._core.arrays import LARGE_BYTES
from stateops._explain import causes, follow
from stateops._explain.findings import Temporary
from stateops._explain.flow import WRITES, Value
from stateops._explain.follow import Held
from stateops._explain.judge import Verdicts
from stateops._explain.program import Program
from stateops._explain.slots import Slot
from stateops._explain.thresholds import FEW, is_most


def find_temporaries(program: Program, verdicts: Verdicts) -> list[Temporary]:
    """Largest first."""
    min_bytes, blamed = program.options.min_bytes, verdicts.blamed
    state = {slot: old for slot in verdicts.state if (old := slot.old(program))}
    stored = [x for x in program.flow.values if x.stored and not x.shape.space]
    stored = [x for x in stored if x not in program.results]
    large = [x for x in stored if x.shape.nbytes >= min_bytes and x not in blamed]
    found = {x: _temporary(program, x) for x in large if x.op == "copy" and x.loops}
    listable = set(large)
    for slot, old in state.items():
        if old.shape.nbytes >= min_bytes:
            found |= _holding(program, slot, old, listable)
    found |= _gradients(program, state, large)

    # As a backstop, show scratch as large as a leaf even if nothing above explains it.
    listed = [found[x] for x in sorted(found, key=lambda x: x.number)]
    rest = program.scratch - sum(x.shape.nbytes for x in stored if x in blamed or x in found)
    sizes = (old.shape.nbytes for old in state.values())
    if any(max(min_bytes, LARGE_BYTES) <= nbytes <= rest for nbytes in sizes):
        others = sorted((x for x in large if x not in found), key=lambda x: -x.shape.nbytes)
        line, library = program.source(others)
        listed.append(Temporary(None, "other scratch", rest, False, line, library=library))
    return sorted(listed, key=lambda x: -x.nbytes)


def _temporary(
    program: Program, value: Value, path: str | None = None, remedy: str | None = None
) -> Temporary:
    line, library = program.source([value, *value.users])
    nbytes, in_loop = value.written, bool(value.loops)
    return Temporary(path, value.op, nbytes, in_loop, line, remedy, library, not value.is_counted)


def _holding(program: Program, slot: Slot, old: Value, large: set[Value]) -> dict[Value, Temporary]:
    """Those of `large` that hold most of a leaf's data."""
    held, new = program.held(old), slot.new(program)
    is_cache = new in held and any(x.op in WRITES for x in follow.moves_into(new, held))
    found = {}
    for value, count in held.items():
        is_whole = value in large and is_most(count * value.runs, old.shape.size)
        if is_whole and not _is_lookup(value, held, old):
            is_turned = is_cache and follow.is_transposed(value, held)
            remedy = causes.TRANSPOSED_FOR_A_READ if is_turned else None
            found[value] = _temporary(program, value, slot.path, remedy)
    return found


def _is_lookup(value: Value, held: Held, table: Value) -> bool:
    """Whether `value` is more rows gathered from `table` than it has: a batch of embeddings."""
    trail = follow.moves_into(value, held)
    return any(x.op == "gather" and x.shape.size > table.shape.size for x in trail)


def _gradients(
    program: Program, state: dict[Slot, Value], large: list[Value]
) -> dict[Value, Temporary]:
    """The gradients of tables of which a batch touches a few rows."""
    shapes = {old.shape.dims for old in state.values()}
    alone = [x for x in large if x.shape.dims in shapes and program.tracker.is_sparse_gradient(x)]
    merged = [x for x in program.flow.values if x.shape.dims in shapes and _is_added_to_a_moment(x)]
    found = {}
    for value in alone or [x for x in merged if x.shape.nbytes >= program.options.min_bytes]:
        alike = [slot for slot, old in state.items() if old.shape.dims == value.shape.dims]
        tables = [slot for slot in alike if _is_looked_up(state[slot], program)] or alike
        old, new = state[tables[0]], tables[0].new(program)
        keeps_rows = new in program.strict_tracker.holders(old)
        remedy = causes.DENSE_GRADIENT.remedy if keeps_rows else causes.LAZY_OPTIMISER
        line, library = program.source([*value.users, value])
        found[value] = Temporary(
            tables[0].path,
            "gradient",
            value.shape.nbytes * value.runs,
            bool(value.loops),
            line,
            remedy,
            library,
            not value.is_counted,
        )
    return found


def _is_added_to_a_moment(write: Value) -> bool:
    """Whether XLA has merged a sparse gradient into a sum with some decayed state."""
    if write.op != "scatter" or write.operands[-1].shape.size > FEW * write.shape.size:
        return False
    sources = {x.op for x in follow.elementwise_sources(write.operands[0])}
    is_decayed = {"multiply", "parameter"} <= sources <= {"multiply", "parameter", "broadcast"}
    return is_decayed and any(x.is_gradient for x in (write, write.operands[-1]))


def _is_looked_up(table: Value, program: Program) -> bool:
    return any(x.op == "gather" for x in program.held(table))

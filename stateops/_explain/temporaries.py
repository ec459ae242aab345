"""The large temporaries of a program that no verdict accounts for."""

from collections.abc import Mapping, Set

from stateops._core.arrays import LARGE_BYTES
from stateops._explain import causes, follow
from stateops._explain.findings import Temporary
from stateops._explain.flow import Flow, Value, origin
from stateops._explain.follow import Held, Tracker
from stateops._explain.source_lines import source_line


def find_temporaries(
    flow: Flow,
    tracker: Tracker,
    leaves: Mapping[str, tuple[Value, Held]],
    blamed: Set[Value],
    min_bytes: int,
    scratch: int,
) -> list[Temporary]:
    """Largest first.

    Args:
        flow: The program.
        tracker: Its data flow.
        leaves: For each path, the parameter and the values that hold its data.
        blamed: The values that some verdict has counted.
        min_bytes: The size of the smallest temporary to list.
        scratch: The compiler's own figure for all temporaries, in bytes.
    """
    results = {origin(x, ("bitcast",)) for x in flow.outputs}
    stored = [x for x in flow.values if x.stored and not x.shape.space and x not in results]
    large = [x for x in stored if x.shape.nbytes >= min_bytes and x not in blamed]
    paths: dict[Value, str | None] = {x: None for x in large if x.op == "copy" and x.loops}
    by_shape = {old.shape.dims: path for path, (old, _) in reversed(list(leaves.items()))}
    gradients = {x for x in large if x.shape.dims in by_shape and tracker.is_sparse_gradient(x)}
    paths |= {x: by_shape[x.shape.dims] for x in large if x in gradients}
    for path, (old, held) in leaves.items():
        if old.shape.nbytes >= min_bytes:
            most = (x for x, n in held.items() if 2 * n * x.runs >= old.shape.size)
            paths |= {x: path for x in most if not _is_lookup(x, held, old)}

    def temporary(x: Value) -> Temporary:
        source = source_line(flow.module, [*x.users, x] if x in gradients else [x, *x.users])
        operation, remedy = ("gradient", causes.SPARSE_GRADIENT) if x in gradients else (x.op, None)
        return Temporary(paths[x], operation, x.written, bool(x.loops), source, remedy)

    found = [temporary(x) for x in large if x in paths]
    # As a backstop, show scratch as large as a leaf even if nothing above explains it.
    rest = scratch - sum(x.shape.nbytes for x in stored if x in blamed or x in paths)
    sizes = [old.shape.nbytes for old, _ in leaves.values()]
    if rest >= min((n for n in sizes if n >= max(min_bytes, LARGE_BYTES)), default=rest + 1):
        others = sorted((x for x in large if x not in paths), key=lambda x: -x.shape.nbytes)
        found.append(
            Temporary(None, "other scratch", rest, False, source_line(flow.module, others))
        )
    return sorted(found, key=lambda x: -x.nbytes)


def _is_lookup(value: Value, held: Held, table: Value) -> bool:
    """Whether `value` is more rows gathered from `table` than it has: a batch of embeddings."""
    trail = follow.moves_into(value, held)
    return any(x.op == "gather" and x.shape.size > table.shape.size for x in trail)

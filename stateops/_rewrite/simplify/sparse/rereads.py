"""A version of a buffer that is only looked up is never made, if the buffer lives on without it.

The write is done on just the rows that it and the lookup name, so repeats meet as they did.
"""

from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Value
from stateops._rewrite.ir.reads import READS, Read, reads_little
from stateops._rewrite.ir.thresholds import is_large
from stateops._rewrite.ir.versions import is_buffer, is_returned
from stateops._rewrite.ir.writes import WRITES, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule
from stateops._rewrite.simplify.sparse.background import Backgrounds, Patch
from stateops._rewrite.simplify.sparse.rows import is_worth_it, look_up, reads_rows, row_count


@rule(READS, Stage.SIMPLIFY, done="a lookup doesn't need the written copy")
def look_up_write(result: Value, context: Context) -> Rewrite | None:
    """Matches a lookup of rows in the result of a write that nothing uses whole."""
    read = Read.of(result)
    write = Write.of(read.buffer) if read and is_large(read.buffer) else None
    if read is None or write is None or not reads_rows(read, tuple(write.indexed)):
        return None
    buffer, patches = write.buffer, [Patch(write, tuple(write.indexed))]
    if not all(reads_little(write.result, user) for user in write.result.users):
        return None
    is_rewritten = any(x.name in WRITES and x is not write.node for x in buffer.users)
    if not is_buffer(buffer) or not (is_rewritten or is_returned(buffer)):
        return None
    if not is_worth_it(write, read.count + row_count(patches), merges=True):
        return None

    def replace() -> None:
        partitioned = context.target.partitioned
        new = emit(read.node, lambda: look_up(read, Backgrounds(), patches, partitioned))
        result.graph.replace(result, new)

    return Rewrite(buffer, replace)

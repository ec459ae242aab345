"""Finding what a sparse value is used for in the end."""

from stateops._rewrite.ir.axes import REDUCTIONS
from stateops._rewrite.ir.constants import same_number
from stateops._rewrite.ir.control import branch_outputs
from stateops._rewrite.ir.graph import Node, Value
from stateops._rewrite.ir.reads import Read
from stateops._rewrite.ir.values import PLACEMENTS, is_narrow_float
from stateops._rewrite.ir.versions import is_returned
from stateops._rewrite.ir.writes import WRITES, Write
from stateops._rewrite.simplify.sparse.background import ROW_LOCAL, Backgrounds, is_kept_by
from stateops._rewrite.simplify.sparse.rows import may_repeat, reads_rows, row_count


class Uses:
    """The values that must be computed from the rows of one write, for its result not to be stored.

    Attributes:
        updates: Those that equal a buffer elsewhere.
        reductions: The results of reductions over all the rows.
        reads: The lookups of rows.
        results: The results of a `cond` that are still sparse.
        is_needed_whole: Whether something uses the whole result all the same. A `scan` that only
            saves it doesn't count, since the stack may go once the updates are writes.
    """

    def __init__(self, backgrounds: Backgrounds, write: Write) -> None:
        self._backgrounds, self._write = backgrounds, write
        self.updates: list[Value] = []
        self.reductions: list[Value] = []
        self.reads: list[Read] = []
        self.results: list[Value] = []
        self.is_needed_whole = False
        self._reached = {write.result}
        self._whole: set[Value] = set()
        pending = [write.result]
        for value in pending:
            if backgrounds.is_needed_whole(value):
                self._need_whole(value)
                continue
            for user in value.users:
                for later in self._follow(value, user):
                    if later not in self._reached:
                        self._reached.add(later)
                        pending.append(later)

    def most_rows(self) -> int:
        """The most rows that any of them is computed on."""
        looked_up = max((read.count for read in self.reads), default=0)
        return looked_up + max(row_count(self._backgrounds.of(x).patches) for x in self._reached)

    def may_repeat(self) -> bool:
        """Whether some of those must be merged first."""
        patches = (self._backgrounds.of(x).patches for x in self._reached)
        return bool(self.reads) or any(map(may_repeat, patches))

    def _has_its_rows(self, value: Value) -> bool:
        return any(patch.write == self._write for patch in self._backgrounds.of(value).patches)

    def _follow(self, value: Value, user: Node) -> list[Value]:
        """The sparse values that `user` makes of `value`. Any other use is recorded."""
        positions = user.positions(value)
        if user.name == "cond":
            later = [body.inputs[i] for body in user.bodies for i in positions]
        elif user.name in ROW_LOCAL | PLACEMENTS or _is_only_buffer(value, user):
            later = user.results[-1:]
        else:
            later = []
        if later and all(map(self._has_its_rows, later)):
            return later
        if not self._is_only_saved(value, user) and not self._is_sparse_use(value, user):
            self._need_whole(value)
        return []

    def _is_only_saved(self, value: Value, user: Node) -> bool:
        scan = user.graph.parent
        if user.name != "output" or scan is None or scan.name != "scan":
            return False
        return not is_returned(value) and not self._backgrounds.is_update(value)

    def _is_sparse_use(self, value: Value, user: Node) -> bool:
        background, parent = self._backgrounds.of(value), user.graph.parent
        if user.name == "output":
            if parent is None or parent.name != "cond":
                return False
            results = [parent.results[i] for i in user.positions(value)]
            if not all(self._stays_sparse(parent, x) for x in results):
                return False
            self.results += [x for x in results if x not in self.results]
            return True
        if not background.is_uniform or not user.results:
            return False
        if user.name in REDUCTIONS and set(background.axes) <= set(user.params["axes"]):
            is_ordered = user.name in ("reduce_sum", "reduce_prod") and is_narrow_float(value.dtype)
            if is_ordered or not is_kept_by(user, background):
                return False
            self.reductions.append(user.results[0])
            return True
        read = Read.of(user.results[0])
        if read is None or user.positions(value) != [0] or not reads_rows(read, background.axes):
            return False
        self.reads.append(read)
        return True

    def _stays_sparse(self, cond: Node, result: Value) -> bool:
        """Whether every branch returns one constant but for its rows, and that is of use."""
        found = [self._backgrounds.of(x) for x in branch_outputs(cond, result)]
        if not all(same_number(x.constant, found[0].constant) for x in found):
            return False
        if len({x.axes for x in found if x.patches}) > 1:
            return False
        if result.dtype == bool and any(x.poisons for x in found):
            return False
        return all(
            user.name in ROW_LOCAL or user.name == "cond" or _leaves_branch(user)
            for user in result.users
        )

    def _need_whole(self, value: Value) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            if value in self._whole or not self._has_its_rows(value):
                continue
            self._whole.add(value)
            if self._backgrounds.is_update(value):
                self.updates.append(value)
            elif value.node is None or value.made_by in WRITES:
                self.is_needed_whole = True
            else:
                pending += value.node.operands


def _is_only_buffer(value: Value, user: Node) -> bool:
    write = Write.of(user.results[-1]) if user.results else None
    if write is None or write.buffer is not value or value.users[user] > 1:
        return False
    return not any(x.users for x in user.results[:-1])


def _leaves_branch(user: Node) -> bool:
    return (
        user.name == "output" and user.graph.parent is not None and user.graph.parent.name == "cond"
    )

"""Selects become masked writes: `where(p, x.at[i].set(row), x)` writes the row only where `p`.

This is safe when every case of the select is the same buffer after some writes. Outside the
windows of those writes the cases agree, so nothing need be done there. Inside them, a write is
either left out or undone wherever its case isn't chosen. Neither does arithmetic on an old value,
so repeated indices, NaN and the bits of what stays are all as before.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from stateops._core import bits
from stateops._rewrite.ir.axes import reshaped_axis
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.graph import Missed, Node, Shape, Value
from stateops._rewrite.ir.lanes import is_chosen
from stateops._rewrite.ir.thresholds import is_large, is_minor, is_sparse
from stateops._rewrite.ir.values import spelled_out, varies, views
from stateops._rewrite.ir.versions import common_version, is_returned, writes_in
from stateops._rewrite.ir.windows import Windows, reshaped_sizes
from stateops._rewrite.ir.writes import RaggedWrite, Write
from stateops._rewrite.rule import Context, Rewrite, Stage, rule


@rule(["select_n"], Stage.SIMPLIFY, done="a select between buffers became a masked write")
def mask_writes(result: Value, context: Context) -> Rewrite | None:
    """Matches a select between versions of one buffer that only writes set apart."""
    node = result.node
    if node is None or not is_large(result) or not (found := common_version(node.operands[1:])):
        return None
    base, steps = found
    if not all(step.write for arm in steps for step in arm):
        return None
    arms = [writes_in(arm) for arm in steps]
    if not is_minor(sum(write.touched for arm in arms for write in arm), base.size):
        return None
    if is_returned(base):
        raise Missed("the old value is returned too", base)
    # A case that something else reads must be written in full, and then undone.
    own = {node, *(write.node for arm in arms for write in arm)}
    read = [case for case, arm in enumerate(arms) if any(_is_read(x.result, own) for x in arm)]
    if len(read) > 1:
        raise Missed("two cases of the select are each read elsewhere", base)
    if not all(is_sparse(base, x.count, x.sizes) for case in read for x in arms[case]):
        return None  # to undo a write takes two more visits to each of its windows
    select = _Select(node, varies(node.operands[0]))
    for case, arm in enumerate(arms):
        for write in arm:
            if case in read or not select.masks_segments(write):
                write.require_windows(select.shape_for(write), base)

    def rewritten() -> Array:
        x = node.operands[1 + read[0]].load() if read else base.load()
        for case in read:
            for write in reversed(arms[case]):
                x = select.undone(x, write, case)
        for case, arm in enumerate(arms):
            for write in arm if case not in read else ():
                x = select.masked(x, write, case)
        return lax.reshape(x, result.shape)

    return Rewrite(base, lambda: result.graph.replace(result, emit(node, rewritten)))


@rule(["select_n"], Stage.SIMPLIFY, done=None)
def join_selects(inner: Value, context: Context) -> Rewrite | None:
    """Matches `where(p, where(q, new, x), x)`, which as two selects would undo each write twice."""
    node = inner.node
    if node is None or not is_large(inner) or len(inner.users) != 1:
        return None
    (outer,) = inner.users
    if outer.name != "select_n" or len(outer.operands) != 3 or len(node.operands) != 3:
        return None
    cases, outer_cases = node.operands[1:], outer.operands[1:]
    old = next((x for x in cases if x in outer_cases), None)
    if old is None or inner not in outer_cases or not common_version(cases):
        return None
    new_case = 1 - cases.index(old)

    def joined() -> Array:
        here = is_chosen(spelled_out(node.operands[0]), new_case, 2)
        there = is_chosen(spelled_out(outer.operands[0]), outer_cases.index(inner), 2)
        both = jnp.broadcast_to(here & there, inner.shape)
        return lax.select_n(both, old.load(), cases[new_case].load())

    return Rewrite(old, lambda: inner.graph.replace(outer.results[0], emit(outer, joined)))


def _is_read(version: Value, own: set[Node]) -> bool:
    """Whether anything but reshapes and the `own` nodes uses `version`."""
    reshapes = views(version)
    allowed = own | {view.node for view in reshapes}
    return any(user not in allowed for view in reshapes for user in view.users)


@dataclasses.dataclass(frozen=True)
class _Select:
    """A select, and the `axes` along which its choice varies."""

    node: Node
    axes: set[int]

    @property
    def shape(self) -> Shape:
        return self.node.results[0].shape

    def shape_for(self, write: Write) -> Shape:
        """The shape in which to repeat `write`. Any will do if the choice is uniform."""
        if self.axes or reshaped_sizes(write.buffer.shape, write.sizes, self.shape):
            return self.shape
        return write.buffer.shape

    def masks_segments(self, write: Write) -> bool:
        """Whether `write` is a ragged copy that can stay one, with some of its lengths zero."""
        axes = [reshaped_axis(self.shape, axis, write.buffer.shape) for axis in self.axes]
        return isinstance(write, RaggedWrite) and write.can_mask(axes)

    def masked(self, x: Array, write: Write, case: int) -> Array:
        """`x` after `write`, wherever `case` is chosen."""
        if isinstance(write, RaggedWrite) and self.masks_segments(write):
            return write.masked(x, self._chosen_in_batch(write, case))
        windows, updates = write.load(self.shape_for(write))
        x = lax.reshape(x, windows.shape)
        if all(windows.sizes[axis] == 1 for axis in self.axes):
            wanted = lax.reshape(self._chosen(windows.corners(), case), [write.count])
            return windows.only(wanted).write(x, updates, like=write.node)
        if write.sets:
            return self._either(x, windows, case, updates, windows.read(x))
        written = windows.write(x, updates, like=write.node)
        return self._either(written, windows, case, windows.read(written), windows.read(x))

    def undone(self, x: Array, write: Write, case: int) -> Array:
        """`x`, which has had `write`, without it wherever `case` isn't chosen."""
        windows, _ = write.load(self.shape_for(write))
        x = lax.reshape(x, windows.shape)
        old = windows.read(lax.reshape(write.buffer.load(), windows.shape))
        return self._either(x, windows, case, windows.read(x), old)

    def _either(self, x: Array, windows: Windows, case: int, new: Array, old: Array) -> Array:
        return windows.write(x, bits.select(self._chosen(windows, case), new, old))

    def _chosen(self, windows: Windows, case: int) -> Array:
        which, *cases = self.node.operands
        if windows.shape == self.shape:
            return is_chosen(windows.sample(which), case, len(cases))
        everywhere = self._chosen(Windows.along(self.shape, ()), case).reshape(())
        return lax.broadcast(everywhere, (windows.count, *windows.sizes))

    def _chosen_in_batch(self, write: RaggedWrite, case: int) -> Array:
        """Whether `case` is chosen, for each element of the batch of `write`."""
        chosen = self._chosen(Windows.along(self.shape, self.axes), case)
        axes = {reshaped_axis(self.shape, axis, write.buffer.shape) for axis in self.axes}
        batch = write.buffer.shape[: write.batch_axes]
        return chosen.reshape([n if axis in axes else 1 for axis, n in enumerate(batch)])

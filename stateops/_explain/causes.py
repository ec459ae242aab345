"""Each way in which a buffer can miss being updated in place: its verdict, and the remedy.

A remedy describes only what the program was seen to do.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stateops._explain.findings import Verdict
from stateops._explain.flow import Value


class Cause(NamedTuple):
    verdict: Verdict
    remedy: str  # a format string


class Finding(NamedTuple):
    """What is done to one buffer."""

    cause: Cause
    costs: Sequence[Value] = ()  # what is written that needn't be
    details: tuple[object, ...] = ()  # the fields of the remedy
    blamed: Sequence[Value] = ()  # whose line to give, if not that of the costs

    @property
    def extra_bytes(self) -> int:
        return sum(x.written for x in self.costs)


IN_PLACE = Cause("in place", "")
UNCHANGED = Cause("unchanged", "")
CREATED = Cause(
    "created", "This call makes it: to judge later calls, explain the state that this one returns."
)
NOT_DONATED = Cause("not donated", "Each call allocates it anew. {}.")
DONATED_INSIDE = Cause(
    "not donated", "Only a nested jit donates, which has no effect. {}, on the outermost function."
)
DONATION_OFF = Cause("not donated", "JAX donates nothing while {} is on: turn it off.")
SPARE = Cause("not reused", "It is donated, but no output takes its buffer. It needn't be donated.")
DROPPED = Cause("not reused", "The step doesn't return it: return it, or pass it as an argument.")
DRIFTS = Cause("not reused", "It goes in as {} and comes out as {}: return the type it came in.")
WIDENED = Cause(
    "not reused",
    "It goes in as {} and comes out as {}, because with jax_enable_x64 on, a 64-bit operand "
    "widens it: cast that operand.",
)
GROWS = Cause(
    "not reused",
    "It goes in as {} and comes out as {}: make it at its largest size, and write to it by index.",
)
PRUNED = Cause(
    "not reused",
    "The compiler drops an input that the step never reads: use stateops.jit, or keep_unused=True.",
)
MISPLACED = Cause(
    "not reused",
    "It comes out with another sharding or layout: use stateops.jit, or make out_shardings the "
    "same as the input's.",
)
MISPAIRED = Cause(
    "not reused",
    "jax.jit pairs donated buffers with outputs by order, and gave this leaf's to another "
    "output of its shape: use stateops.jit, which pairs them by path.",
)
SWAPPED = Cause(
    "copied",
    "It is filled from {}, and a buffer can't change path: swap the leaves outside the step.",
)
RETURNED = Cause(
    "copied", "The step's output holds it too, in a second buffer: read it from the state instead."
)
OLD_VALUE_LIVES = Cause(
    "copied",
    "The old value is still needed when the new one is written: read or return only the updated "
    "array, and keep any row that you need from before in the state.",
)
OLD_VALUE_LIVES_IN_LOOP = Cause(
    "copied",
    "Each iteration of a loop needs the old value after writing the new one: read only the updated "
    "array.",
)
BRANCHED = Cause(
    "copied",
    "A cond makes XLA keep two versions: write outside it, skipping with an index past the end "
    'and mode="drop"{}.',
)
RESHAPED = Cause(
    "copied", "A reshape makes XLA keep two versions: write in the shape that it is stored in{}."
)
RELAID = Cause(
    "copied",
    "It is moved to another layout and back: store it in the shape and axis order that the write "
    "uses.",
)
TRANSPOSED = Cause(
    "copied",
    "Each iteration of a loop transposes all of it for {}: store it in the axis order that this "
    "reads, with the axes that are batched first.",
)
STAGED = Cause(
    "copied",
    "XLA moves it to another kind of memory and back; on a TPU it does so only with leaves that "
    "fit on the chip, so check the step at its real size.",
)
HARMLESS = Cause(
    "copied",
    "XLA copies a leaf that the step rewrites whole anyway, since the old value is read after "
    "the new one is written. Only strict=True fails it: don't return or keep the old value.",
)
UNEXPLAINED_COPY = Cause("copied", "XLA copies all of it around {} at {}. The cause isn't known.")
UNEXPLAINED_PASS = Cause("rewritten", "All of it is written by {} at {}. The cause isn't known.")
CAST = Cause("converted", "All of it is cast to write a part: cast the rows, and not the buffer.")
CONVERTED = Cause(
    "converted",
    "XLA converts all of it to write a part, as it does for narrow types on a CPU: write with "
    "stateops.at or stateops.sequence_slice.",
)
CONVERTED_BY_KERNEL = Cause(
    "converted",
    "This implementation of sequence_slice makes XLA convert all of it: use implementation=None, "
    "and explicit mesh axes if it is sharded.",
)
MASKED = Cause(
    "rewritten",
    "A mask rewrites all of it: write by index, and give any condition to stateops.at as where=.",
)
MASKED_BY_VMAP = Cause(
    "rewritten",
    "Under vmap, a condition is a mask that rewrites all of it: write by index, and give the "
    "condition to stateops.at as where=.",
)
SPREAD = Cause(
    "rewritten",
    "A few values are spread into a full-size array, which {} combines with all of it: read those "
    "rows, compute on them, and set them.",
)
VISITS_EVERY_ROW = Cause(
    "rewritten", "A loop writes every row to change a few: write those rows by index, with no loop."
)
RESTACKED = Cause(
    "rewritten",
    "It is taken apart and put together again: carry the whole array, and write to it with one "
    "index for the part and the row.",
)
SHIFTED = Cause(
    "rewritten",
    "Its rows are only moved: leave them where they are and move an index, as a ring buffer does.",
)
REORDERED = Cause(
    "rewritten",
    "A gather reorders all of it: leave the rows where they are, keep a table of each one's "
    "origin, and read through that table.",
)
_BY_ROWS = (
    "merge repeated ids with jnp.unique, differentiate with respect to those rows, update them and "
    "their rows of any optimiser state, and set them back."
)
DENSE_GRADIENT = Cause(
    "rewritten",
    f"The gradient is as large as the table, though a batch touches a few rows: {_BY_ROWS}",
)
REDUCED_GRADIENT = Cause(
    "gathered",
    "A gradient as large as the table is summed across devices, though a batch touches a few rows: "
    f"replicate the ids, {_BY_ROWS}",
)
STACKED = Cause(
    "stacked",
    "The gradient of the loop at {} saves all of it in every iteration, because {} at {} needs "
    "it: read only the rows that are used.",
)
STACKED_RESULT = Cause(
    "stacked",
    "The gradient of the loop at {} saves a function of all of it in every iteration, because {} "
    "at {} needs that: compute only on the rows that are used.",
)
GRADIENT_OF_WRITES = Cause(
    "copied",
    "The backward pass of a loop reads each row that was written and then clears it, which makes "
    "XLA copy: write with stateops.at or stateops.sequence_slice.",
)
GRADIENT_OF_MASK = Cause(
    "rewritten",
    "The backward pass of the loop at {} goes over all of it in every iteration, for a choice "
    "between two versions: give the condition to stateops.at as where=.",
)
GRADIENT_PASS = Cause(
    "rewritten",
    "The gradient of the loop at {} goes over all of it in every iteration, for {} at {}: "
    "read and write it with stateops.at, whose derivatives touch only their rows.",
)
GATHERED = Cause(
    "gathered",
    "Its shards are sent between devices for the write: scatter with an array of indices, and "
    "don't slice or reshape across a sharded axis.",
)
SUMMED = Cause(
    "gathered",
    "Each device adds its own rows, and all of it is then summed across them: replicate the rows "
    "and their indices before the write.",
)
OPAQUE = Cause(
    "unknown",
    "It comes out of {}, which can't be seen into; if that is your kernel or callback, "
    "give it input_output_aliases.",
)
UNREADABLE = Cause(
    "unknown", "The compiled program couldn't be read ({}); look at its as_text() yourself."
)

NOTES = (CREATED, SPARE)  # these never fail a report

# Remedies for temporaries.
LAZY_OPTIMISER = (
    "A batch touches a few rows of the table, but the optimiser moves them all. With "
    "stateops.optax.lazy around the optimiser and stateops.in_place around the step, it costs only "
    "the rows touched. That changes the arithmetic: a row no longer moves, by momentum or decay, "
    "between the batches that use it."
)
TRANSPOSED_FOR_A_READ = (
    "Each call transposes it for a read: store it in the axis order that the read uses."
)
